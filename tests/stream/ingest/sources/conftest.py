import pytest

from benchmarks.synthetic_datasets import write_elliptic
from egowatch.config.reading import ReadSettings
from egowatch.snapshots.events import Events
from egowatch.stream.ingest.sources import open_source


@pytest.fixture(scope="session")
def read_events():
    return lambda path, **options: Events.concat(
        open_source(path, ReadSettings(**options)).read_batches()
    )


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="edges.csv"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture(scope="module")
def elliptic_directory(tmp_path_factory):
    return write_elliptic(tmp_path_factory.mktemp("Elliptic") / "raw", node_count=200)
