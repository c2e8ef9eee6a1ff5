"""The settings that later commands on a store inherit."""

from egowatch.config.reading import ReadSettings
from egowatch.config.settings import Options, Settings, dump_options, load_settings
from egowatch.errors import EgowatchError
from egowatch.snapshots.store.catalogue.transaction import Reader, Transaction
from egowatch.snapshots.store.repositories import metadata

_SETTINGS_KEY = "settings"
_READING_KEY = "reading"
# These define the meaning of stored snapshots, scores and alert ids.
_IMMUTABLE_SETTINGS = ("name", "slice", "retention", "ego_nodes")


def read_settings(reader: Reader, overrides: Options) -> Settings:
    stored = metadata.get_value(reader, _SETTINGS_KEY) or {}
    settings = load_settings(stored, overrides)
    requested = dump_options(settings.pipeline)
    for name in _IMMUTABLE_SETTINGS if stored else ():
        if requested[name] != stored[name]:
            raise EgowatchError(
                f"this store was made with {name} {stored[name] or 'unset'}, "
                f"which cannot change to {requested[name]}: use a new store"
            )
    if stored:
        _check_entities(load_settings(stored), settings)
    return settings


def write_settings(commit: Transaction, settings: Settings) -> None:
    """Kafka's settings are not stored, since they refer to secrets."""
    options = dump_options(settings.pipeline, settings.detector, settings.alerting)
    options["entity"] = settings.reading.entity_kinds.format_entries()
    # Validates again, since another worker may have stored different immutable settings.
    read_settings(commit, options)
    overrides = {"label_side": settings.reading.label_side, "segments": None, "device": None}
    metadata.set_value(commit, _SETTINGS_KEY, options | overrides)


def read_reading_options(reader: Reader) -> Options:
    """Return the reading options of the last run that ingested, for decoding as it did.

    Commands do not inherit them, since a topic may name its fields differently from a file.
    """
    return dict(metadata.get_value(reader, _READING_KEY) or {})


def write_reading_options(commit: Transaction, reading: ReadSettings) -> None:
    metadata.set_value(commit, _READING_KEY, dump_options(reading))


def _check_entities(stored: Settings, requested: Settings) -> None:
    """Raise if the kinds of an edge's fields differ, since they are part of the stored ids."""
    stored_options, requested_options = (
        " ".join(
            f"--entity {entry}"
            for entry in settings.reading.entity_kinds.format_entries(include_ids=False)
        )
        or "no --entity"
        for settings in (stored, requested)
    )
    if stored_options != requested_options:
        raise EgowatchError(
            f"this store was made with {stored_options}, which cannot change to"
            f" {requested_options}, because kinds are part of the stored ids: use a new store"
        )
