import pytest

from egowatch.errors import EgowatchError
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.catalogue.tables import metadata
from egowatch.snapshots.store.identity import MARKER_FILE, SQLITE_FILE
from tests.streams import create_store


def test_foreign_or_missing_catalogue_is_rejected(tmp_path):
    for name in "ab":
        create_store(tmp_path / name)[0].close()
    (tmp_path / "a" / SQLITE_FILE).replace(tmp_path / "b" / SQLITE_FILE)
    with pytest.raises(EgowatchError, match="not that of the store"):
        Store(tmp_path / "b")
    with pytest.raises(EgowatchError, match="give its --catalogue"):
        Store(tmp_path / "a", create=True)


def test_used_catalogue_is_rejected_after_a_crash_in_the_marker_commit(tmp_path):
    # The crash leaves the marker file, so the store is usable, but not the `marked` key.
    with create_store(tmp_path / "a")[0] as store, store.commit() as commit:
        assert commit.execute(metadata.delete().filter_by(name="marked")).rowcount == 1
    (tmp_path / "b").mkdir()
    (tmp_path / "a" / SQLITE_FILE).replace(tmp_path / "b" / SQLITE_FILE)
    with pytest.raises(EgowatchError, match="belongs to another store"):
        Store(tmp_path / "b", create=True)
    assert not (tmp_path / "b" / MARKER_FILE).exists()


def test_creation_resumes_after_a_crash_before_the_marker_commit(tmp_path):
    with Store(tmp_path, create=True) as store, store.commit() as commit:
        commit.execute(metadata.delete().filter_by(name="marked"))
    (tmp_path / MARKER_FILE).unlink()
    with Store(tmp_path, create=True) as resumed_store:
        assert resumed_store.id == store.id


def test_store_is_not_created_over_a_user_directory_with_a_reserved_name(tmp_path):
    (tmp_path / "models").mkdir()
    with pytest.raises(EgowatchError, match="is not a store but has models"):
        Store(tmp_path, create=True)
    assert [path.name for path in tmp_path.iterdir()] == ["models"]


def test_newer_format_version_is_rejected(tmp_path):
    with create_store(tmp_path)[0] as store, store.commit() as commit:
        commit.set_metadata("identity", commit.get_metadata("identity") | {"format_version": 99})
    with pytest.raises(EgowatchError, match="format version 99"):
        Store(tmp_path)
