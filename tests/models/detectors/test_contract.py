"""What the pipeline requires of a model, checked for every detector with and without labels."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import logit

from egowatch.config.reading import ReadSettings
from egowatch.models.detectors import get_trainers
from egowatch.models.protocol import EventBatch, get_behaviour_layout
from egowatch.snapshots.behaviour_loader import BehaviourLoader
from egowatch.snapshots.event_reader import read_ordered_events
from egowatch.snapshots.graph_loader import GraphLoader
from egowatch.snapshots.store.repositories.spans import get_last_span
from egowatch.stream.ingest.event_buffer import EventBuffer
from egowatch.stream.ingest.sources import open_source
from egowatch.stream.slicing.snapshot_writer import SnapshotWriter
from egowatch.stream.training.training_set import JobContext, StoreTrainingSet
from tests.models.detectors.examples import amount, fan_in
from tests.streams import (
    DAY,
    create_store,
    generate_card_payments,
    generate_transfers,
    write_stream,
)

TRAINERS = {**get_trainers(), "amount": amount.TRAINER, "fan_in": fan_in.TRAINER}
TRAINING_DAYS, TEST_DAYS = 10, 2
# Rows of different batches may be summed in a different order.
TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}

pytestmark = pytest.mark.xdist_group("detector-contract")


@pytest.fixture(scope="module")
def node_store(tmp_path_factory):
    edges, labels = generate_transfers(day_count=TRAINING_DAYS + TEST_DAYS)
    yield from create_sliced_store(tmp_path_factory.mktemp("nodes"), edges, labels)


@pytest.fixture(scope="module")
def event_store(tmp_path_factory):
    payments = generate_card_payments(day_count=TRAINING_DAYS + TEST_DAYS)
    yield from create_sliced_store(
        tmp_path_factory.mktemp("events"), payments, map=("label=label",)
    )


def create_sliced_store(directory, edges, labels=None, **read_options):
    edges["channel"] = np.random.default_rng(0).choice(["card", "web"], len(edges), p=[0.95, 0.05])
    store, settings = create_store(directory / "store", device="cpu")
    with store:
        stream_directory = write_stream(directory / "stream", edges, labels)
        source = open_source(stream_directory, ReadSettings(**read_options))
        for events in source.read_batches():
            EventBuffer(store, settings.pipeline).add_events(events)
        writer = SnapshotWriter(store, settings)
        for before_slice in (TRAINING_DAYS, TRAINING_DAYS + TEST_DAYS):
            while writer.close_slices(before_slice):
                pass
        yield store, settings, GraphLoader(store, settings.pipeline)


@pytest.fixture(scope="module", params=TRAINERS)
def detector_name(request):
    return request.param


@pytest.fixture(scope="module")
def stream_store(request, detector_name):
    """A stream whose labels are on the detector's subject."""
    return request.getfixturevalue(f"{TRAINERS[detector_name].subject}_store")


@pytest.fixture(scope="module", params=[False, True], ids=["without_labels", "with_labels"])
def training_result(request, detector_name, stream_store):
    job = JobContext(*stream_store, TRAINING_DAYS, starts_segment=request.param, on_progress=None)
    result = TRAINERS[detector_name].train_model(StoreTrainingSet(job, detector_name, None), None)
    assert not job.has_failed
    if detector_name in get_trainers():
        assert result.model.is_calibrated == request.param
    return result


@pytest.fixture(scope="module")
def model(training_result):
    return training_result.model


@pytest.fixture(scope="module")
def batch(model, stream_store):
    """The subjects of the days after training."""
    store, _, graph_loader = stream_store
    if model.subject == "event":
        times = (TRAINING_DAYS * DAY, (TRAINING_DAYS + TEST_DAYS) * DAY)
        return build_event_batch(model, stream_store, read_ordered_events(store, DAY, *times).edges)
    span = get_last_span(store)
    graph = graph_loader.load_span(span)
    nodes, slices = graph.get_active_nodes(span.first_slice, span.last_slice)
    # Only recipients have labels, so a supervised model may leave the other nodes unscored.
    is_recipient = graph.extract(nodes, slices, ["edges in"]).centre_inputs[:, 0] > 0
    return graph.extract(nodes[is_recipient], slices[is_recipient], model.required_features)


def build_event_batch(model, stream_store, edges):
    """Add the behaviour features that `edges` have as the events of the days after training."""
    if (layout := get_behaviour_layout(model)) is None:
        return EventBatch("edges", edges)
    store, settings, _ = stream_store
    loader = BehaviourLoader(store, settings.pipeline, layout)
    loader.seek_time(TRAINING_DAYS * DAY)
    updates = loader.read_updates((TRAINING_DAYS + TEST_DAYS) * DAY).updates
    features = loader.state.apply_updates(replace(updates, edges=edges))
    return EventBatch("edges", edges, features["edges"])


def test_model_declares_name_and_subject_of_its_trainer(model, detector_name):
    assert (model.name, model.subject) == (detector_name, TRAINERS[detector_name].subject)
    assert len(set(model.required_features)) == len(model.required_features) > 0


def test_scores_are_finite_and_calibrated_ones_are_probabilities(model, batch):
    scores = model.score_batch(batch).score
    assert (scores.dtype, scores.shape) == (np.float32, (len(batch),))
    assert np.isfinite(scores).all()
    assert len(np.unique(scores)) > 1
    assert not model.is_calibrated or ((scores > 0) & (scores < 1)).all()


def test_row_alone_equals_row_in_batch(model, batch):
    scores, attribution = model.score_batch(batch).score, model.explain_batch(batch)
    keys = [feature.key for feature in attribution.features]
    for row in [*np.argsort(-scores)[:5], *range(0, len(batch), 40)]:
        single = batch.take(np.array([row]))
        np.testing.assert_allclose(model.score_batch(single).score, scores[[row]], **TOLERANCE)
        single_attribution = model.explain_batch(single)
        columns = [keys.index(feature.key) for feature in single_attribution.features]
        expected = attribution.weight[row]
        np.testing.assert_allclose(single_attribution.weight[0], expected[columns], 1e-3, 1e-3)
        assert not np.delete(expected, columns).any()


def test_scores_do_not_depend_on_row_order_or_threads(model, batch):
    order = np.random.default_rng(0).permutation(len(batch))
    expected = model.score_batch(batch).score[order]
    with ThreadPoolExecutor(2) as executor:
        for scores in executor.map(model.score_batch, [batch.take(order)] * 4):
            np.testing.assert_allclose(scores.score, expected, **TOLERANCE)


def test_saved_model_gives_equal_scores_and_explanations(training_result, detector_name, batch):
    model = training_result.model
    loaded = TRAINERS[detector_name].load_model(model.to_bytes(), training_result.method, "cpu")
    for name in ("name", "required_features", "is_calibrated"):
        assert getattr(loaded, name) == getattr(model, name)
    np.testing.assert_array_equal(loaded.score_batch(batch).score, model.score_batch(batch).score)
    expected_weights = model.explain_batch(batch).weight
    np.testing.assert_allclose(loaded.explain_batch(batch).weight, expected_weights, atol=1e-6)


def test_required_features_suffice_to_recompute_scores(model, batch):
    stored = batch
    if model.subject == "event":
        stored = replace(batch, rows=batch.rows.select(["kind", *model.required_features]))
    np.testing.assert_array_equal(model.score_batch(stored).score, model.score_batch(batch).score)


def test_explanation_declares_its_features_and_shows_input_values(model, batch):
    attribution = model.explain_batch(batch)
    keys = [feature.key for feature in attribution.features]
    assert len(set(keys)) == len(keys)
    assert all(feature.display_name and feature.description for feature in attribution.features)
    assert attribution.value.shape == attribution.weight.shape == (len(batch), len(keys))
    assert attribution.baseline.shape in ((len(keys),), (len(batch), len(keys)))
    if model.subject == "event":
        inputs = {"num_amount": np.asarray(batch.rows["num_amount"], attribution.value.dtype)}
    else:
        inputs = dict(zip(batch.feature_keys, batch.centre_inputs.T, strict=True))
    shared_keys = inputs.keys() & keys
    assert shared_keys
    for key in shared_keys:
        np.testing.assert_array_equal(attribution.value[:, keys.index(key)], inputs[key])


def test_total_weight_correlates_with_score(model, batch):
    """They are not equal: a network's weights are first-order, and omit the graph's structure."""
    scores = model.score_batch(batch).score
    totals = model.explain_batch(batch).weight.sum(axis=1)
    assert np.corrcoef(totals, logit(scores) if model.is_calibrated else scores)[0, 1] > 0.7
    top_rows = np.argsort(-scores)[:5]
    assert (totals[top_rows] > np.quantile(totals, 0.9)).all()


def test_resetting_the_top_feature_to_its_baseline_lowers_the_score(model, batch, stream_store):
    for row in np.argsort(-model.score_batch(batch).score)[:5]:
        single = batch.take(np.array([row]))
        attribution = model.explain_batch(single)
        inputs = [
            (weight, feature.key, baseline)
            for feature, weight, baseline in zip(
                attribution.features,
                attribution.weight[0],
                attribution.baseline.ravel(),
                strict=True,
            )
            if feature.category or feature.key in model.required_features
        ]
        _, key, baseline = max(inputs)
        if model.subject == "node":
            features = single.features.copy()
            features[single.row_index[0], single.feature_keys.index(key)] = baseline
            reset = replace(single, features=features)
        else:
            # A text feature's key is COLUMN=VALUE, and the stream's most frequent value is "card".
            column, is_text, _ = key.partition("=")
            values = batch.rows[column].to_pylist()
            values[row] = "card" if is_text else baseline
            edges = batch.rows.drop_columns(column).append_column(column, [values])
            reset = build_event_batch(model, stream_store, edges).take(np.array([row]))
        assert model.score_batch(reset).score[0] < model.score_batch(single).score[0]
