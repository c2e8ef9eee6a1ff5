import sys

import numpy as np
import pytest

from egowatch.config.detector_names import DETECTOR_NAMES
from egowatch.models import detectors
from egowatch.models.protocol import Scores
from egowatch.stream.scoring import assignment
from egowatch.stream.training import registry
from tests.models.detectors.examples import amount, fan_in
from tests.stream.event_builders import generate_background_events
from tests.stream.pipeline_harness import PipelineHarness


@pytest.fixture
def create_harness(tmp_path):
    harnesses = []

    def create_in_new_store(**options):
        store_directory = tmp_path / str(len(harnesses))
        harnesses.append(PipelineHarness(store_directory, **{"alert_budget": "6/1d"} | options))
        return harnesses[-1]

    yield create_in_new_store
    for harness in harnesses:
        harness.store.close()


@pytest.fixture(scope="session")
def event_model():
    """A `tabular` model with real explanations, and scores that are bit-identical in any batch."""
    from egowatch.models.detectors.tabular.model import EventModel
    from tests.event_models import train_on_fields

    class RoundedAmountModel(EventModel):
        def score_batch(self, batch):
            if batch.table_name == "nodes":
                return Scores(np.full(len(batch), np.nan, np.float32))
            return Scores(np.asarray(batch.rows["num_amount"], np.float32).round() / 50)

    model = train_on_fields(generate_background_events(range(2)).edges)
    return RoundedAmountModel(None, model.kind_models)


@pytest.fixture
def install_detectors(monkeypatch):
    """A function that sets which example detectors are installed besides the built-in ones.

    It affects the pipelines that are created or restarted after the call.
    """
    for name, module in {"amount": amount, "fan_in": fan_in}.items():
        monkeypatch.setitem(sys.modules, f"{detectors.__name__}.{name}", module)

    def set_detector_names(*example_names):
        names = tuple(sorted(DETECTOR_NAMES + example_names))
        for module in (detectors, assignment, registry):
            monkeypatch.setattr(module, "DETECTOR_NAMES", names)
        detectors.get_trainers.cache_clear()

    yield set_detector_names
    detectors.get_trainers.cache_clear()


@pytest.fixture
def example_models(install_detectors):
    """A model of each example detector, with both detectors installed."""
    install_detectors("amount", "fan_in")
    return [amount.AmountModel(np.float32([20])), fan_in.FanInModel(np.float32([1]))]
