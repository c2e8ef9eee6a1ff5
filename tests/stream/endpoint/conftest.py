import shutil

import numpy as np
import pytest

from tests.streams import generate_card_payments, replay_frames

READING_OPTIONS = {
    "map": {"src": "card", "dst": "shop", "ts": "when", "label": "fraud"},
    "entity": ["card=card", "shop=shop", "device=device"],
}
HELD_BACK_COUNT = 30


@pytest.fixture(scope="session")
def payments():
    frame = generate_card_payments(day_count=12, daily_count=100).rename(
        columns={"src": "card", "dst": "shop", "ts": "when", "label": "fraud"}
    )
    rng = np.random.default_rng(0)
    return frame.assign(
        when=frame["when"] + 1_735_689_600 + np.arange(len(frame)) / 1e4,
        device=rng.integers(80, size=len(frame)),
        channel=rng.choice(["web", "shop"], len(frame)),
    )


@pytest.fixture(scope="session")
def later_events(payments):
    """The events that `prefix_run` has not read, without their labels."""
    return payments[-HELD_BACK_COUNT:].drop(columns="fraud").to_dict("records")


@pytest.fixture(scope="session")
def prefix_run(tmp_path_factory, payments):
    """A replay that ends in the middle of a slice. Its last event model has trees."""
    return replay_frames(
        tmp_path_factory.mktemp("prefix"),
        payments[:-HELD_BACK_COUNT],
        segment="9d",
        label_delay="12h",
        **READING_OPTIONS,
    )


@pytest.fixture
def run_copy(prefix_run, tmp_path):
    return shutil.copytree(prefix_run, tmp_path / "run")
