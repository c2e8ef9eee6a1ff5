from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from egowatch.errors import (
    CorruptFileError,
    EgowatchError,
    FencedError,
    InfrastructureError,
    UnavailableError,
)
from egowatch.models.detectors import get_trainers
from egowatch.models.detectors.graph import fitting
from egowatch.models.protocol import TrainingResult
from egowatch.snapshots.graph_loader import GraphLoader
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.models import PROMOTED, list_models
from egowatch.snapshots.store.repositories.training_jobs import (
    DONE,
    FAILED,
    PENDING,
    insert_job,
    list_training_jobs,
)
from egowatch.stream.slicing.snapshot_writer import SnapshotWriter
from egowatch.stream.training.registry import ModelRegistry
from egowatch.stream.training.worker import TrainingWorker
from tests.stream.event_builders import generate_background_events
from tests.streams import (
    create_store,
    generate_transfers,
    read_scores,
    replay_frames,
    skip_training,
)

JOB_SLICE = 5
STUB_RESULT = TrainingResult(SimpleNamespace(to_bytes=lambda: b"model"), "stub", {})


@pytest.fixture
def store_with_job(tmp_path):
    with create_store(tmp_path)[0] as store:
        with store.commit() as commit:
            insert_job(commit, JOB_SLICE, segment=1, starts_segment=True)
        yield store


def run_training_step(store):
    settings = store.get_settings()
    graph_loader = GraphLoader(store, settings.pipeline)
    worker = TrainingWorker(store, settings, ModelRegistry(store), graph_loader, run_every_job=True)
    return worker.run_step()


def stub_trainers(monkeypatch, **errors):
    """Make the trainer of each detector in `errors` raise, and the others return `STUB_RESULT`."""
    for name, trainer in get_trainers().items():
        train_model = Mock(return_value=STUB_RESULT, side_effect=errors.get(name))
        monkeypatch.setattr(type(trainer), "train_model", train_model)


@pytest.mark.parametrize(("failing", "succeeding"), [("graph", "tabular"), ("tabular", "graph")])
def test_trainer_error_fails_the_job_and_the_other_model_is_committed(
    store_with_job, monkeypatch, failing, succeeding
):
    stub_trainers(monkeypatch, **{failing: EgowatchError("the loss is not finite")})
    assert run_training_step(store_with_job)
    (job,) = list_training_jobs(store_with_job)
    assert job.state == FAILED
    assert job.note == (
        f"{failing} training failed, and the previous model keeps serving: the loss is not finite"
    )
    (record,) = list_models(store_with_job)
    assert (record.detector, record.state) == (succeeding, PROMOTED)
    assert record.training_slice == JOB_SLICE
    (file,) = store_with_job.files.list_files("models")
    assert bytes(store_with_job.files.read_bytes(file)) == b"model"
    assert not run_training_step(store_with_job)


@pytest.mark.parametrize("failing", ["graph", "tabular"])
@pytest.mark.parametrize("error_type", [InfrastructureError, UnavailableError, CorruptFileError])
def test_infrastructure_error_propagates_and_the_job_stays_pending(
    store_with_job, monkeypatch, failing, error_type
):
    stub_trainers(monkeypatch, **{failing: error_type("the store failed")})
    with pytest.raises(error_type, match="the store failed"):
        run_training_step(store_with_job)
    assert [(job.state, job.note) for job in list_training_jobs(store_with_job)] == [(PENDING, "")]
    assert list_models(store_with_job) == store_with_job.files.list_files("models") == []

    stub_trainers(monkeypatch)
    assert run_training_step(store_with_job)
    assert [job.state for job in list_training_jobs(store_with_job)] == [DONE]
    assert [record.detector for record in list_models(store_with_job)] == ["graph", "tabular"]


def test_diverging_supervised_training_fails_the_job_and_scoring_continues(tmp_path, monkeypatch):
    def raise_divergence(*_, **__):
        raise EgowatchError("the loss is not finite")

    skip_training(monkeypatch, "tabular")
    monkeypatch.setattr(fitting, "fit_supervised_model", raise_divergence)
    run = replay_frames(tmp_path, *generate_transfers(day_count=10), segment="8d")
    with Store(run) as store:
        failed_jobs = [job for job in list_training_jobs(store) if job.state == FAILED]
    assert "the loss is not finite" in failed_jobs[0].note
    assert read_scores(run).query("segment == 1").score.notna().all()


def test_live_trainer_runs_the_newest_job_whose_earlier_slices_are_scored(
    create_harness, monkeypatch
):
    skip_training(monkeypatch, "tabular", "unsupervised", "supervised")
    harness = create_harness(segment="1d").add_events(generate_background_events(range(4)))
    writer, pipeline = SnapshotWriter(harness.store, harness.settings), harness.pipeline
    while writer.close_slices(4):
        pass
    assert not pipeline.training_worker.run_step()
    for _ in range(2):
        assert pipeline.scoring_workers["graph"].run_step()
    assert pipeline.training_worker.run_step()
    assert [job.state for job in list_training_jobs(harness.store)] == ["overtaken", "done", "due"]


def test_fenced_trainer_saves_no_behaviour_checkpoint(create_harness, monkeypatch):
    """A trainer that outlives an erasure has the erased entity in its behaviour state."""
    skip_training(monkeypatch, "unsupervised", "supervised")
    harness = create_harness(segment="1d").add_events(generate_background_events(range(2)))
    harness.score_slices(1)
    SnapshotWriter(harness.store, harness.settings).close_slices(2)
    lost_lease = harness.store.acquire_lease("the trainer")
    harness.store.acquire_lease("the trainer")
    with pytest.raises(FencedError):
        harness.pipeline.training_worker.run_step(lost_lease)
    assert not harness.store.files.list_files("behaviour")
