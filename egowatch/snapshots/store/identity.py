"""The id that links a store's files to its catalogue, and the store's format version."""

import json
import uuid
from pathlib import Path
from typing import NamedTuple

from egowatch.errors import EgowatchError
from egowatch.snapshots.store.catalogue.tables import FORMAT_VERSION
from egowatch.snapshots.store.catalogue.transaction import Reader
from egowatch.snapshots.store.commit import Commit
from egowatch.snapshots.store.data_files import DIRECTORIES
from egowatch.snapshots.store.repositories import metadata
from egowatch.snapshots.store.storage import FileStorage

MARKER_FILE = "store.json"
SQLITE_FILE = "catalogue.sqlite"

# Every release reads this key to learn the format version, so its layout never changes.
_IDENTITY_KEY = "identity"
_MARKER_WRITTEN_KEY = "marked"


class Identity(NamedTuple):
    id: str
    format_version: int


def read_identity(reader: Reader) -> Identity:
    value = metadata.get_value(reader, _IDENTITY_KEY)
    return Identity(value["id"], value["format_version"])


def write_identity(commit: Commit, identity: Identity) -> None:
    commit.set_metadata(_IDENTITY_KEY, identity._asdict())


def check_identity(storage: FileStorage, reader: Reader) -> Identity:
    """Reject another store's catalogue, with which every file would count as an orphan."""
    is_initialised = metadata.has_table(reader) and metadata.get_value(reader, _IDENTITY_KEY)
    identity = read_identity(reader) if is_initialised else None
    if not identity or identity.id.encode() not in storage.read_buffer(MARKER_FILE).to_pybytes():
        raise EgowatchError(
            f"the catalogue is not that of the store at {storage.location}, "
            f"or its {MARKER_FILE} is damaged"
        )
    if identity.format_version > FORMAT_VERSION:
        raise EgowatchError(
            f"the store at {storage.location} has format version {identity.format_version}, and "
            f"this egowatch reads versions up to {FORMAT_VERSION}: upgrade egowatch"
        )
    return identity


def prepare_sqlite_path(storage: FileStorage, has_marker: bool) -> Path:
    directory = storage.directory
    if directory is None or (has_marker and not (directory / SQLITE_FILE).exists()):
        raise EgowatchError(
            f"the store at {storage.location} has no {SQLITE_FILE}: give its --catalogue"
        )
    directory.mkdir(parents=True, exist_ok=True)
    return directory / SQLITE_FILE


def check_location_unused(storage: FileStorage) -> None:
    """Reject a location with a user's files in the store's directories: they would be orphans."""
    existing = [directory for directory in DIRECTORIES if storage.has_path(directory)]
    if existing and not storage.has_path(MARKER_FILE):
        raise EgowatchError(f"{storage.location} is not a store but has {existing[0]}")


def create_catalogue(commit: Commit, storage: FileStorage) -> None:
    """The first of the two commits that create a store. Several processes may run them at once."""
    if not storage.has_path(MARKER_FILE) and not metadata.has_table(commit):
        commit.create_tables()
        write_identity(commit, Identity(uuid.uuid4().hex, FORMAT_VERSION))


def write_marker(commit: Commit, storage: FileStorage) -> None:
    """The second commit, so that a marker file implies a durable catalogue."""
    if storage.has_path(MARKER_FILE):
        return
    # Any other key means that the catalogue is in use. `_MARKER_WRITTEN_KEY` alone is insufficient:
    # it is missing if the store's creator crashed between publishing the marker and committing.
    if metadata.list_keys(commit) != [_IDENTITY_KEY]:
        raise EgowatchError("the catalogue belongs to another store, or its files are missing")
    marker = json.dumps({"id": read_identity(commit).id}).encode()
    storage.stage_file(MARKER_FILE, lambda file: file.write(marker))
    commit.obsolete_paths += storage.publish_file(MARKER_FILE)
    commit.set_metadata(_MARKER_WRITTEN_KEY, True)
