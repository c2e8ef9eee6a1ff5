"""`egowatch forget`."""

from typing import Annotated

import typer

from egowatch.cli.options import CatalogueOption, StoreOption

_LIMITATIONS = """\
Not erased: Kafka topics, your source files, backups and earlier exports; trained weights, until
they are retrained; and the totals that the entity added to other nodes' past scores and alerts."""


def forget_entity(
    entity: Annotated[str, typer.Argument(help="The node's id.", metavar="ID")],
    store: StoreOption,
    catalogue: CatalogueOption = None,
) -> None:
    """Erase an entity from a store. Stop the service first."""
    from egowatch.snapshots.store import Store
    from egowatch.stream import output_directory
    from egowatch.stream.maintenance.erasure import erase_entity

    with Store(store, catalogue) as opened_store:
        opened_store.acquire_exclusive_lease()
        erased_counts = erase_entity(opened_store, entity)
        directory = opened_store.storage.directory
        if directory and (directory / output_directory.ALERTS_FILE).exists():
            output_directory.export_results(opened_store, directory)
    counts = ", ".join(f"{name}: {count}" for name, count in erased_counts.items() if count)
    typer.echo(f"Erased {counts}." if counts else "The store has no data for that id.")
    typer.echo(_LIMITATIONS)
