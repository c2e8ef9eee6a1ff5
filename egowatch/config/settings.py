"""Loads and validates settings. Options override a config file, which overrides the defaults."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from egowatch.config.alerting import AlertSettings
from egowatch.config.detector import DetectorSettings
from egowatch.config.kafka import KafkaSettings
from egowatch.config.oidc import OidcSettings
from egowatch.config.pipeline import PipelineSettings
from egowatch.config.reading import ReadSettings
from egowatch.config.service import ServiceSettings
from egowatch.config.units import Budget, Duration
from egowatch.errors import EgowatchError

Options = dict[str, Any]
"""Settings by their flat names, as users write them: {"slice": "1d", "seed": 3}."""


class Settings(msgspec.Struct, frozen=True):
    reading: ReadSettings
    pipeline: PipelineSettings
    detector: DetectorSettings
    alerting: AlertSettings
    kafka: KafkaSettings
    service: ServiceSettings
    oidc: OidcSettings


_GROUP_TYPES: dict[str, type[msgspec.Struct]] = get_type_hints(Settings)
_GROUP_BY_SETTING = {
    name: group_name
    for group_name, group_type in _GROUP_TYPES.items()
    for name in group_type.__struct_fields__
}


def read_config(path: Path) -> Options:
    try:
        table = tomllib.loads(path.expanduser().read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise EgowatchError(f"cannot read the config file {path}: {error}") from error
    return {_validate_name(name.replace("-", "_")): value for name, value in table.items()}


def load_settings(*layers: Mapping[str, Any], **options: Any) -> Settings:
    """Merge and validate `layers` and `options`. The last value that is not None wins."""
    options_by_group: dict[str, Options] = {group_name: {} for group_name in _GROUP_TYPES}
    for layer in (*layers, options):
        for name, value in layer.items():
            group_options = options_by_group[_GROUP_BY_SETTING[_validate_name(name)]]
            if value is not None:
                group_options[name] = _to_builtin(name, value)
    try:
        settings: Settings = _convert_value(options_by_group, Settings)
    except msgspec.ValidationError as error:
        # The error has no attribute that identifies the invalid option, so search for it.
        for group_name, group_options in options_by_group.items():
            _validate_group(_GROUP_TYPES[group_name], group_options)
        raise EgowatchError(str(error)) from error
    return settings


def dump_options(*groups: msgspec.Struct) -> Options:
    """Return JSON-serialisable options from which `load_settings` rebuilds `groups`."""
    return {
        name: _to_builtin(name, value)
        for group in groups
        for name, value in msgspec.structs.asdict(group).items()
    }


def get_option_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _validate_name(name: str) -> str:
    if name not in _GROUP_BY_SETTING:
        closest_name = difflib.get_close_matches(name, _GROUP_BY_SETTING, n=1, cutoff=0)[0]
        raise EgowatchError(f"there is no setting {name!r}; did you mean {closest_name!r}?")
    return name


def _to_builtin(name: str, value: Any) -> Any:
    """Convert the `value` of the setting `name` to JSON types. A repeatable one becomes a list."""
    if isinstance(value, Duration | Budget | Path):
        return str(value)
    if isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()]
    default = getattr(_GROUP_TYPES[_GROUP_BY_SETTING[name]](), name)
    return [value] if isinstance(default, tuple) and isinstance(value, str) else value


def _validate_group(group_type: type[msgspec.Struct], options: Options) -> None:
    field_types = {field.name: field.type for field in msgspec.structs.fields(group_type)}
    for name, value in options.items():
        _validate_option(name, value, field_types[name])
    try:
        _convert_value(options, group_type)
    except msgspec.ValidationError as error:
        # Every value is valid, so this is from `__post_init__`, whose messages name their options.
        raise EgowatchError(str(error)) from error


def _validate_option(name: str, value: Any, field_type: Any) -> None:
    try:
        _convert_value(value, field_type)
    except msgspec.ValidationError as error:
        message = f"{get_option_flag(name)}: {error}"
        value_type, *_ = get_args(field_type)
        if get_origin(value_type) is Literal:
            message += f"; choose from {', '.join(get_args(value_type))}"
        raise EgowatchError(message) from error


def _convert_value(value: Any, target_type: Any) -> Any:
    return msgspec.convert(value, target_type, strict=False, dec_hook=_parse_unit)


def _parse_unit(unit_type: type[Duration | Budget], value: Any) -> Duration | Budget:
    return unit_type.parse(str(value))
