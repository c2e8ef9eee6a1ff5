import pytest

from egowatch.config.settings import load_settings
from egowatch.snapshots.store import Store


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "store", create=True) as store:
        store.save_settings(load_settings())
        yield store
