"""`egowatch.replay`, which the `replay` and `demo` commands call too."""

import re
import time
from pathlib import Path
from typing import Any

from egowatch.config.settings import Options, dump_options, load_settings, read_config
from egowatch.console.progress import show_progress_bars
from egowatch.console.report import write_report
from egowatch.errors import EgowatchError
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.settings import write_reading_options
from egowatch.stream import output_directory
from egowatch.stream.ingest.sources import open_source
from egowatch.stream.replay import MostlyRejectedError, run_replay
from egowatch.stream.training.registry import ModelRegistry

_INHERITED_SETTINGS = ("slice", "retention", "ego_nodes", "label_delay", "detector", "backbone")


def replay(
    source: str | Path,
    out: str | Path,
    *,
    model: str | Path | None = None,
    train: bool = True,
    overwrite: bool = False,
    config: str | Path | None = None,
    progress: bool = True,
    **options: Any,
) -> dict[str, Any]:
    """Replay a stream into the directory `out`, and return its report.

    `options` are the command's settings, such as `slice="1d"` or `map={"src": "From"}`. `model`
    is another run, whose serving models are imported. An interrupted replay resumes when it is
    called again in the same way; anything else in `out` is replaced only with `overwrite`.
    """
    start_time, directory = time.perf_counter(), Path(out).expanduser()
    if not isinstance(source, str | Path):
        raise EgowatchError(
            f"source must be a path, not a {type(source).__name__}: save a table with to_parquet"
        )
    # `Path` collapses the two slashes of a URL into one.
    if re.match(r"\w{2,}:/", str(out)):
        raise EgowatchError("--out must be a local directory, not a URL")
    if model is None and not train:
        raise EgowatchError("--no-train needs --model: the run whose models score the stream")
    if model is not None and Path(model).expanduser().resolve() == directory.resolve():
        raise EgowatchError("--model and --out must be different runs")
    option_layers = (read_config(Path(config)) if config else {}, options)
    stream = open_source(source, load_settings(*option_layers).reading)
    settings = load_settings(_read_inherited_options(model), stream.default_options, *option_layers)
    _check_device(settings.detector.device)
    output_directory.check_source(directory, stream.paths)
    groups = (settings.reading, settings.pipeline, settings.detector, settings.alerting)
    request = {
        "files": [
            (path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in stream.paths
        ],
        "options": dump_options(*groups) | {"device": None, "model": str(model), "train": train},
    }
    with output_directory.open_run(directory, request, overwrite) as store:
        store.save_settings(settings)
        with store.commit() as commit:
            write_reading_options(commit, settings.reading)
        if model is not None and not ModelRegistry(store).list_records():
            with Store(model) as model_store:
                ModelRegistry(store).import_models(ModelRegistry(model_store))
        try:
            with show_progress_bars(progress) as on_progress:
                run_replay(store, stream, settings, train, on_progress)
        except MostlyRejectedError as error:
            output_directory.export_results(store, directory)
            rejects_path = directory / output_directory.REJECTS_FILE
            raise EgowatchError(f"{error} (all are in {rejects_path})") from None
        output_directory.export_results(store, directory)
        report = write_report(store, directory, Path(source).name, time.perf_counter() - start_time)
        output_directory.mark_finished(store)
    return report


def _check_device(name: str) -> None:
    """Fail early: a training job would only record the error, and leave the rows unscored."""
    if name not in ("auto", "cpu"):
        from egowatch.models.device import resolve_device

        resolve_device(name)


def _read_inherited_options(run: str | Path | None) -> Options:
    if run is None:
        return {}
    with Store(run) as store:
        if not ModelRegistry(store).has_node_model():
            raise EgowatchError(f"the run at {store.storage.location} has no model")
        settings = store.get_settings()
    stored = dump_options(settings.pipeline, settings.detector)
    return {name: stored[name] for name in _INHERITED_SETTINGS}
