"""Stores of format version 1, each with a recording of what commit 7295367 read from it.

`recordings-1.tar.xz` never changes. It contains the scripts that wrote it, and three directories:

- `sqlite` and `postgresql`: the store of an `egowatch run` that received SIGKILL while it had
  unpublished alerts, rejects and scores. The PostgreSQL catalogue is in `catalogue.sql`.
- `replay`: the recording of `store-1.zip`.

In each, `expected.json` has the status, every catalogue row and a digest of each kind of data file.
`continuation/` has further events, and the scores and catalogue rows that resulted from processing
them. The trainer did not run for those events, because training results differ between machines.
"""

import json
import shutil
import tarfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import psycopg
import pytest
import sqlalchemy as sa

from egowatch.snapshots.event_ids import get_event_ids
from egowatch.snapshots.slices import MIN_SLICE
from egowatch.snapshots.store import Store
from tools.servers import Postgres, find_missing_servers

POSTGRESQL = pytest.param("postgresql", marks=pytest.mark.cluster)

_DETECTOR_BY_KIND = {"node_scores": "graph", "event_scores": "tabular"}


@dataclass(frozen=True)
class RecordedStore:
    """A copy of a version 1 store. `catalogue_url` is None for SQLite."""

    path: Path
    catalogue_url: str | None
    recording_directory: Path

    @property
    def options(self):
        catalogue_options = ["--catalogue", self.catalogue_url] if self.catalogue_url else []
        return ["--store", self.path, *catalogue_options]

    def read_recording(self, file_name="expected.json"):
        return json.loads((self.recording_directory / file_name).read_text())

    def open_store(self):
        return Store(self.path, self.catalogue_url)

    @contextmanager
    def connect_catalogue(self):
        """Yield an autocommit connection that bypasses `Store`, and so migrates nothing."""
        if self.catalogue_url:
            url = sa.make_url(self.catalogue_url).set(drivername="postgresql+psycopg")
        else:
            url = sa.URL.create("sqlite", database=str(self.path / "catalogue.sqlite"))
        engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
        with engine.connect() as connection:
            yield connection

    def execute_sql(self, statement, **parameters):
        with self.connect_catalogue() as connection:
            connection.execute(sa.text(statement), parameters)


def read_indexed_event_scores(store, first_slice=MIN_SLICE):
    """Return the event scores in the layout of version 1: by row index within their slice."""
    scores = (
        read_stored_table(store, "event_scores", first_slice).to_pandas().dropna(subset="score")
    )
    frames = []
    for name, id_columns in (("edges", ["src", "dst"]), ("nodes", ["id"])):
        table = read_stored_table(store, name, first_slice)
        events = table.select([*id_columns, "ts", "slice"]).to_pandas()
        events["event_id"] = get_event_ids(table).to_pylist()
        indexed = events.assign(row=events.groupby("slice").cumcount(), is_edge=name == "edges")
        frames.append(indexed.merge(scores, on=list(events), validate="one_to_one"))
    frame = pd.concat(frames).sort_values("slice", kind="stable", ignore_index=True)
    assert len(frame) == len(scores)
    return frame[["is_edge", "row", "score", "slice"]].astype({"row": "int32"})


def read_stored_table(store, kind, first_slice=MIN_SLICE):
    return store.files.read_slices(kind, int(first_slice), detector=_DETECTOR_BY_KIND.get(kind, ""))


@pytest.fixture(scope="session")
def postgres_server():
    if missing := find_missing_servers():
        pytest.skip(f"{missing[0]} is not installed: run tools/install_test_servers.sh")
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def recordings_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("recordings")
    with tarfile.open(Path(__file__).with_name("recordings-1.tar.xz")) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python 3.11.4 and later
        archive.extractall(directory)
    return directory


@pytest.fixture
def recorded_store(request, recordings_directory, tmp_path):
    """Parametrise it indirectly with `replay`, `sqlite` or `POSTGRESQL`."""
    recording_directory, store_path = recordings_directory / request.param, tmp_path / "store"
    catalogue_url = None
    if request.param == "replay":
        shutil.unpack_archive(Path(__file__).with_name("store-1.zip"), store_path)
    else:
        shutil.copytree(recording_directory / "store", store_path)
    if request.param == "postgresql":
        catalogue_url = request.getfixturevalue("postgres_server").create_catalogue()
        with psycopg.connect(catalogue_url) as connection:
            connection.execute((recording_directory / "catalogue.sql").read_text())
    return RecordedStore(store_path, catalogue_url, recording_directory)
