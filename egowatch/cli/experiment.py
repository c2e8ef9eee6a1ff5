"""`egowatch experiment`: runs the BAED and ADAEN papers' experiments over several seeds."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from egowatch.cli.options import add_settings_options
from egowatch.config.detector import AlgorithmName, AugmentName, BackboneName, DetectorSettings
from egowatch.config.pipeline import PipelineSettings
from egowatch.config.reading import ReadSettings
from egowatch.config.settings import Options
from egowatch.errors import EgowatchError

if TYPE_CHECKING:
    from egowatch.experiments.grid import Grid
    from egowatch.experiments.reports import Report

app = typer.Typer(
    help="Rerun the papers' experiments. To resume one, run it again with the same --out.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

_DEFAULT_SEEDS = "15,42,63,87,94"
# The valid values of each list option, keyed by the option's name without its final "s".
_CHOICES = {
    "detector": get_args(AlgorithmName),
    "backbone": get_args(BackboneName),
    "augment": get_args(AugmentName),
    # "curriculum" requires a detector's losses, and the generator is evaluated without one.
    "guidance": ("unguided", "random", "average"),
    "method": ("adaen", "paper", "iforest", "knn", "ecod", "lof"),
    "protocol": ("one-class", "contaminated"),
    "part": (
        *("comparison", "components", "modules", "losses"),
        *("schedules", "intensity", "additions", "boundaries"),
    ),
}
_MIN_ANOMALIES = 6  # ensures that the validation set contains an anomaly


def _build_list_option(name: str) -> Any:
    help_text = f"The values to run, from: {', '.join(_CHOICES[name])}."
    return typer.Option(f"--{name}s", help=help_text, metavar="A,B")


OutputOption = Annotated[
    Path, typer.Option("--out", help="The directory for results, tables and plots.", metavar="DIR")
]
SeedsOption = Annotated[str | None, typer.Option(help=f"Default: {_DEFAULT_SEEDS}.", metavar="N,N")]
JobsOption = Annotated[
    int, typer.Option("--jobs", min=1, help="The number of cells to run in parallel.", metavar="N")
]
RunOption = Annotated[
    bool, typer.Option("--run/--no-run", help="With --no-run, only report the finished cells.")
]
DetectorsOption = Annotated[str | None, _build_list_option("detector")]
BackbonesOption = Annotated[str | None, _build_list_option("backbone")]
AugmentsOption = Annotated[str | None, _build_list_option("augment")]
GraphArgument = Annotated[
    str, typer.Argument(help="An npz or .mat graph, Elliptic, DGraph or a stream directory.")
]


@app.command("dynamic")
@add_settings_options(ReadSettings, PipelineSettings, DetectorSettings)
def run_dynamic_experiment(
    source: Annotated[str, typer.Argument(help="Any labelled source that replay reads.")],
    options: Options,
    output_directory: OutputOption = Path("results"),
    seeds: SeedsOption = None,
    job_count: JobsOption = 1,
    run_missing: RunOption = True,
    detectors: DetectorsOption = None,
    backbones: BackbonesOption = None,
    augments: AugmentsOption = None,
) -> None:
    """BAED Table 2: segments T=1..4 of a stream, for the blend, the network and the trees."""
    from egowatch.experiments import dynamic

    defaults = DetectorSettings()
    report = dynamic.run_experiment(
        _build_grid(output_directory, seeds, job_count, run_missing, options),
        source,
        options,
        detectors=_parse_choices("detector", detectors, options, ["blend", "baed"]),
        backbones=_parse_choices("backbone", backbones, options, [defaults.backbone]),
        augments=_parse_choices("augment", augments, options, [defaults.augment]),
    )
    _write_report(report)


@app.command("features")
@add_settings_options(ReadSettings, PipelineSettings, DetectorSettings)
def run_feature_experiment(
    source: Annotated[str, typer.Argument(help="A run, or a stream with labels on its edges.")],
    options: Options,
    output_directory: OutputOption = Path("results"),
    seeds: SeedsOption = None,
    job_count: JobsOption = 1,
    run_missing: RunOption = True,
    last_segments: Annotated[
        int, typer.Option(min=1, help="Evaluate the last N segments.", metavar="N")
    ] = 3,
) -> None:
    """What each group of features, the graph scores included, adds to transaction AUPRC."""
    from egowatch.experiments import feature_groups

    grid = _build_grid(output_directory, seeds, job_count, run_missing, options)
    _write_report(feature_groups.run_experiment(grid, source, options, last_segments))


@app.command("inductive")
@add_settings_options(DetectorSettings)
def run_inductive_experiment(
    source: GraphArgument,
    options: Options,
    output_directory: OutputOption = Path("results"),
    seeds: SeedsOption = None,
    job_count: JobsOption = 1,
    run_missing: RunOption = True,
    detectors: DetectorsOption = None,
    backbones: BackbonesOption = None,
    augments: AugmentsOption = None,
    anomalies: Annotated[
        int | None,
        typer.Option(min=_MIN_ANOMALIES, help="Label at most N anomalies.", metavar="N"),
    ] = None,
) -> None:
    """BAED Table 1: a static graph split 70/15/15; each backbone with and without BAED."""
    from egowatch.experiments import inductive

    report = inductive.run_experiment(
        _build_grid(output_directory, seeds, job_count, run_missing, options),
        source,
        options,
        detectors=_parse_choices("detector", detectors, options),
        backbones=_parse_choices("backbone", backbones, options),
        augments=_parse_choices("augment", augments, options, ["none", "curriculum"]),
        anomaly_limit=anomalies,
    )
    _write_report(report)


@app.command("augmentation")
@add_settings_options(DetectorSettings)
def run_augmentation_experiment(
    source: GraphArgument,
    options: Options,
    output_directory: OutputOption = Path("results"),
    seeds: SeedsOption = None,
    job_count: JobsOption = 1,
    run_missing: RunOption = True,
    backbones: BackbonesOption = None,
    augments: AugmentsOption = None,
    anomalies: Annotated[
        str, typer.Option(help="The numbers of labelled anomalies to run with.", metavar="all,N")
    ] = "all,50",
    guidances: Annotated[str | None, _build_list_option("guidance")] = None,
    pictures: Annotated[bool, typer.Option(help="Compare generated with real graphs.")] = True,
) -> None:
    """BAED Table 3 and Figures 3-6: each class-balancing method, and the generator's output."""
    from egowatch.experiments import augmentation

    anomaly_limits = [
        None if item == "all" else _parse_integer("--anomalies", item, _MIN_ANOMALIES)
        for item in _split_list(anomalies)
    ]
    report = augmentation.run_experiment(
        _build_grid(output_directory, seeds, job_count, run_missing, options),
        source,
        options,
        backbones=_parse_choices("backbone", backbones, options, [DetectorSettings().backbone]),
        augments=_parse_choices("augment", augments, options),
        anomaly_limits=anomaly_limits,
        guidances=_parse_choices("guidance", guidances, {}) if pictures else [],
    )
    _write_report(report)


@app.command("tabular")
def run_tabular_experiment(
    tables: Annotated[
        list[Path] | None,
        typer.Argument(help="npz or .mat files with X and y, or their directory."),
    ] = None,
    output_directory: OutputOption = Path("results"),
    seeds: SeedsOption = None,
    job_count: JobsOption = 1,
    run_missing: RunOption = True,
    studies: Annotated[str | None, _build_list_option("part")] = None,
    methods: Annotated[str | None, _build_list_option("method")] = None,
    protocols: Annotated[str | None, _build_list_option("protocol")] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=1, help="The maximum training steps of the paper variant.", metavar="N"),
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda, cuda:N or auto.")] = "auto",
) -> None:
    """ADAEN Tables 4-9 and Figure 10: comparison with PyOD, ablations and decision boundaries."""
    from egowatch.experiments import tabular

    report = tabular.run_experiment(
        _build_grid(output_directory, seeds, job_count, run_missing, {}),
        tables or [],
        studies=_parse_choices("part", studies, {}),
        methods=_parse_choices("method", methods, {}),
        protocols=_parse_choices("protocol", protocols, {}),
        max_steps=steps,
        device=device,
    )
    _write_report(report)


def _build_grid(
    output_directory: Path, seeds: str | None, job_count: int, run_missing: bool, options: Options
) -> "Grid":
    from egowatch.experiments.grid import Grid

    items = _split_list(seeds or str(options.get("seed", _DEFAULT_SEEDS)))
    unique_seeds = dict.fromkeys(_parse_integer("--seeds", item, 0) for item in items)
    return Grid(output_directory.expanduser(), list(unique_seeds), job_count, run_missing)


def _parse_choices(
    name: str, text: str | None, options: Options, defaults: Sequence[str] = ()
) -> list[str]:
    """Return the validated values of the list option --NAMEs, whose argument is `text`.

    Without `text`, fall back to the setting --NAME in `options`, then `defaults`, then all choices.
    """
    choices = _CHOICES[name]
    values = _split_list(text or str(options.get(name) or ",".join(defaults or choices)))
    if invalid_values := [value for value in values if value not in choices]:
        raise EgowatchError(f"--{name}s: {invalid_values[0]!r} is not one of {', '.join(choices)}")
    return values


def _split_list(text: str) -> list[str]:
    """Split `text` at commas into distinct lower-case items, in their original order."""
    return list(dict.fromkeys(item.strip().lower() for item in text.split(",")))


def _parse_integer(flag: str, text: str, minimum: int) -> int:
    if not text.isdecimal() or int(text) < minimum:
        raise EgowatchError(f"{flag}: {text!r} is not an integer of at least {minimum}")
    return int(text)


def _write_report(report: "Report") -> None:
    """Write the report's files, and print its tables and its path."""
    typer.echo(f"{report.write_files()}\n\nWith plots and CSV files: {report.path}".lstrip())
