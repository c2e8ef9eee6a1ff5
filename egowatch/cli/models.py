"""`egowatch models`: list, pin, promote and roll back, on a running service too."""

from typing import Annotated, Literal

import typer

from egowatch.cli.options import CatalogueOption, StoreOption
from egowatch.config.detector_names import GRAPH_DETECTOR, DetectorName
from egowatch.errors import EgowatchError

Action = Literal["list", "pin", "unpin", "promote", "rollback"]


def manage_models(
    store: StoreOption,
    action: Annotated[
        Action,
        typer.Argument(
            help="pin serves a version until unpin; promote, until a retrain replaces it; "
            "rollback promotes the one before the serving one."
        ),
    ] = "list",
    version: Annotated[int | None, typer.Argument(help="For pin and promote.")] = None,
    detector: Annotated[
        DetectorName, typer.Option(help="For unpin and rollback.")
    ] = GRAPH_DETECTOR,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object per model.")] = False,
    catalogue: CatalogueOption = None,
) -> None:
    """List models, or choose the one that serves from the next slice on."""
    import msgspec
    from rich.console import Console
    from rich.table import Table

    from egowatch.snapshots.slices import MIN_SLICE
    from egowatch.snapshots.store import Store
    from egowatch.snapshots.times import get_slice_start
    from egowatch.stream.training.registry import ModelRegistry

    if (version is None) == (action in ("pin", "promote")):
        raise EgowatchError(f"{action} takes {'a' if version is None else 'no'} model version")
    with Store(store, catalogue) as opened_store:
        registry = ModelRegistry(opened_store)
        slice_width = opened_store.get_settings().pipeline.slice
        if version is not None:
            (registry.pin_model if action == "pin" else registry.promote_model)(version)
        elif action != "list":
            (registry.unpin_model if action == "unpin" else registry.roll_back)(detector)
        records, states = registry.list_records(), registry.get_states()

    def format_slice(slice_number: int | None) -> str | None:
        if slice_number is None or slice_number == MIN_SLICE:
            return None
        timestamp = get_slice_start(slice_number, slice_width).isoformat().removesuffix("+00:00")
        # A narrow table wraps at a space, and would otherwise truncate the time of day.
        return timestamp.removesuffix("T00:00:00").replace("T", "T" if as_json else " ")

    rows = [
        {
            "version": record.version,
            "detector": record.detector,
            "method": record.method,
            "state": states[record.version],
            "trained_before": format_slice(record.training_slice),
            "first_served": format_slice(record.first_served),
            "decision": record.decision,
        }
        for record in records
    ]
    if as_json:
        typer.echo(msgspec.json.Encoder().encode_lines(rows), nl=False)
    elif rows:
        table = Table(*(name.replace("_", " ") for name in rows[0]), box=None)
        for row in rows:
            table.add_row(*(str(value or "") for value in row.values()))
        Console(markup=False).print(table)
    else:
        typer.echo("No model has been fitted yet.")
