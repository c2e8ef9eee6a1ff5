"""`egowatch explain`."""

import math
from typing import Annotated

import typer

from egowatch.cli.options import CatalogueOption, StoreOption
from egowatch.errors import EgowatchError

_TOLERANCE = 1e-3  # the alert may have been scored on another kind of device


def explain_alert(
    alert_id: Annotated[str, typer.Argument(help="The alert's alert_id.", metavar="ALERT_ID")],
    store: StoreOption,
    catalogue: CatalogueOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the alert as JSON.")] = False,
) -> None:
    """Recompute an alert's score with the model that raised it, and print its reasons."""
    import msgspec

    from egowatch.snapshots.store import Store
    from egowatch.stream.alerting.alert import ERASED
    from egowatch.stream.alerting.reader import find_alert
    from egowatch.stream.alerting.recompute import recompute_alert
    from egowatch.stream.alerting.text import render_alert

    with Store(store, catalogue) as opened_store:
        stored = find_alert(opened_store, alert_id)
        recomputed = recompute_alert(opened_store, stored)
    typer.echo(msgspec.json.encode(recomputed).decode() if as_json else render_alert(recomputed))
    outcome = f"recomputed score {recomputed.score:.6g}, stored score {stored.score:.6g}"
    if not math.isclose(
        recomputed.score, stored.score, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE / 10
    ):
        if ERASED not in msgspec.json.encode(stored).decode():
            raise EgowatchError(f"the alert does not reproduce: {outcome}")
        outcome += "; some of its inputs have since been erased"
    typer.echo(f"  {outcome}", err=as_json)
