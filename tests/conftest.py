import os
from pathlib import Path

import pytest
from hypothesis import settings

pytest_plugins = ["tests.live"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_directory():
    """The directory of real data sets, which may not be redistributed."""
    directory = os.environ.get("EGOWATCH_DATA")
    if not directory:
        pytest.skip("EGOWATCH_DATA is not set to the directory of real data sets")
    return Path(directory).resolve()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Fail a test that is skipped in CI, which has every dependency except a GPU."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr}"
    return report
