import shutil

import pytest

from tests.live import ProcessLauncher
from tests.live_streams import DETECTOR_OPTIONS, WARM_UP_DAYS, write_payment_days


@pytest.fixture(scope="session")
def replay_store(tmp_path_factory, broker):
    """The store of a replay of the warm-up days, which contains trained models."""
    directory = tmp_path_factory.mktemp("replay")
    source = write_payment_days(directory, range(WARM_UP_DAYS), ["not an event"])
    with ProcessLauncher(directory) as egowatch:
        egowatch("replay", source, "--out", directory / "run", *DETECTOR_OPTIONS).assert_success()
    return directory / "run"


@pytest.fixture
def trained_store(replay_store, tmp_path):
    """A writable copy of `replay_store`, on which a service can score without training first."""
    return shutil.copytree(replay_store, tmp_path / "trained")


@pytest.fixture
def start_service(egowatch, topics):
    def start_process(store_path, *options, **launch_options):
        return egowatch("run", "--store", store_path, *topics.options, *options, **launch_options)

    return start_process
