"""The `egowatch` command."""

import sys

import typer

from egowatch.cli import (
    alerts,
    audit,
    console,
    experiment,
    explain,
    forget,
    inspect,
    models,
    publish,
    replay,
    run,
    sessions,
    status,
)
from egowatch.cli.process import tune_process
from egowatch.errors import EgowatchError

app = typer.Typer(
    help="Streaming anomaly and fraud detection for graphs that change.",
    no_args_is_help=True,
    add_completion=False,
    # Rich's help doubles the start-up time, and its tracebacks print locals, including secrets.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command("demo")(replay.run_demo)
app.command("inspect")(inspect.inspect_source)
app.command("replay")(replay.replay_history)
app.command("run")(run.run_live_service)
app.command("publish")(publish.publish_source)
app.command("alerts")(alerts.print_alerts)
app.command("explain")(explain.explain_alert)
app.command("status")(status.print_status)
app.command("console")(console.run_console)
app.command("sessions")(sessions.manage_sessions)
app.command("audit")(audit.print_audit_log)
app.command("models")(models.manage_models)
app.command("forget")(forget.forget_entity)
app.add_typer(experiment.app, name="experiment")


def main() -> None:
    tune_process()
    try:
        app()
    except (EgowatchError, OSError) as error:
        sys.exit(f"egowatch: {error}")
