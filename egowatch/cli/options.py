"""Generates command-line options from groups of settings, so that each is defined once."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
import typer

from egowatch.config.settings import get_option_flag, read_config
from egowatch.config.units import Budget, Duration

Command = Callable[..., None]

SourceArgument = Annotated[
    str,
    typer.Argument(
        help="A stream directory, an edges file, or Elliptic or DGraph.", metavar="SOURCE"
    ),
]
StoreOption = Annotated[
    str, typer.Option("--store", help="A run's directory, or s3://bucket/prefix.", metavar="DIR")
]
CatalogueOption = Annotated[
    str | None,
    typer.Option(
        "--catalogue",
        help="postgresql://... Default: SQLite in the store's directory.",
        envvar="EGOWATCH_CATALOGUE",
        metavar="URL",
    ),
]

_METAVARS = {Duration: "DURATION", Budget: "N/PERIOD", int: "N", float: "NUMBER"}


def add_settings_options(*groups: type[msgspec.Struct]) -> Callable[[Command], Command]:
    """Return a decorator that adds --config, and an option per setting in `groups`, to a command.

    The command's `options` argument receives only the values that the user set. Defaults are
    omitted, because a store or a source may supply different ones.
    """
    setting_parameters = [
        _build_setting_parameter(field)
        for group in groups
        for field in msgspec.structs.fields(group)
    ]
    config_annotation = Annotated[Path | None, typer.Option(help="A TOML file of settings.")]

    def decorate_command(command: Command) -> Command:
        @functools.wraps(command)
        def run_command(*, config: Path | None, **arguments: Any) -> None:
            values = {
                parameter.name: arguments.pop(parameter.name) for parameter in setting_parameters
            }
            cli_options = {name: value for name, value in values.items() if value not in (None, [])}
            command(options=(read_config(config) if config else {}) | cli_options, **arguments)

        command_parameters = inspect.signature(command).parameters.values()
        parameters = [
            *(parameter for parameter in command_parameters if parameter.name != "options"),
            _build_keyword_parameter("config", config_annotation),
            *setting_parameters,
        ]
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {
            parameter.name: parameter.annotation for parameter in parameters
        }
        return run_command

    return decorate_command


def _build_setting_parameter(field: msgspec.structs.FieldInfo) -> inspect.Parameter:
    value_type, meta = get_args(field.type)
    is_boolean, is_repeatable = value_type is bool, get_origin(value_type) is tuple
    flag = get_option_flag(field.name)
    help_suffix = " Repeatable." if is_repeatable else _format_default(field.default)
    option = typer.Option(
        f"{flag}/--no-{flag[2:]}" if is_boolean else flag,
        help=meta.description + help_suffix,
        metavar=None if is_boolean else _get_metavar(value_type),
    )
    cli_type = bool | None if is_boolean else list[str] | None if is_repeatable else str | None
    return _build_keyword_parameter(field.name, Annotated[cli_type, option])


def _format_default(value: object) -> str:
    if value is None:
        return ""
    return f" Default: {('off', 'on')[value] if isinstance(value, bool) else value}."


def _get_metavar(value_type: Any) -> str:
    if get_origin(value_type) is Literal:
        return "|".join(get_args(value_type))
    if type_arguments := get_args(value_type):
        return _get_metavar(type_arguments[0])
    return _METAVARS.get(value_type, "TEXT")


def _build_keyword_parameter(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
