"""The interface between the pipeline and a detector. docs/contributing.md shows how to add one."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from egowatch.config.detector import DetectorSettings
from egowatch.errors import EgowatchError
from egowatch.models.examples import TrainingExamples
from egowatch.snapshots.ego import EgoGraphs
from egowatch.snapshots.events import Events, TableName
from egowatch.snapshots.features.behaviour.layout import BehaviourLayout
from egowatch.snapshots.features.feature import Feature

Subject = Literal["node", "event"]

Batch = TypeVar("Batch", contravariant=True)


@dataclass(frozen=True)
class EventBatch:
    """Rows of the edges or the nodes table: the batch of a detector whose subject is `event`."""

    table_name: TableName
    rows: pa.Table
    behaviour: NDArray[np.float32] | None = None
    """[B, K] The behaviour features, if the detector has a `behaviour_layout`."""

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: NDArray[np.integer[Any]]) -> "EventBatch":
        behaviour = None if self.behaviour is None else self.behaviour[indices]
        return EventBatch(self.table_name, self.rows.take(indices), behaviour)


@dataclass(frozen=True)
class Scores:
    score: NDArray[np.float32]
    """[B] Higher is more anomalous. NaN leaves a row unscored."""
    trees: NDArray[np.float32] | None = None
    """[B] The probability from the trees alone, which reports compare `score` with."""
    is_probability: NDArray[np.bool_] | None = None
    """[B] For a model that has labels for only some kinds. Default: its `is_calibrated`."""


@dataclass(frozen=True)
class Attribution:
    """The contributions of K features to the scores of B rows."""

    features: tuple[Feature, ...]
    value: NDArray[np.floating[Any]]
    """[B, K] In the units of the input. With float64, alerts show its exact figures."""
    baseline: NDArray[np.floating[Any]]
    """[K] or [B, K] The usual value: by default, the median over the normal training rows."""
    weight: NDArray[np.float32]
    """[B, K] Positive where the feature raised the score."""
    member_weight: NDArray[np.float32] | None = None
    """[N] The contribution of each ego-graph member."""
    baseline_owners: NDArray[np.object_] | None = None
    """[B, K] Whose own history each baseline is from, such as "this card", or else None."""


class Detector(Protocol[Batch]):
    """A trained model. `Batch` is `EgoGraphs` if `subject` is `node`, and otherwise `EventBatch`.

    A row's score and explanation must not depend on the other rows of its batch, and several
    threads may call one detector at once.
    """

    @property
    def name(self) -> str: ...

    @property
    def subject(self) -> Subject: ...

    @property
    def required_features(self) -> tuple[str, ...]:
        """The keys of the node features, or the `num_` and `text_` columns, that it reads.

        Their values are stored with each alert, so that its score can be recomputed.
        """

    @property
    def is_calibrated(self) -> bool:
        """Whether it was trained on labels, and its scores are probabilities."""

    def score_batch(self, batch: Batch, /) -> Scores: ...

    def explain_batch(self, batch: Batch, /) -> Attribution:
        """The rows of an `EventBatch` have one `kind` and a score."""

    def to_bytes(self) -> bytes: ...


def get_behaviour_layout(model: Detector[Any] | None) -> BehaviourLayout | None:
    """An event detector that reads behaviour features has the attribute `behaviour_layout`."""
    return getattr(model, "behaviour_layout", None)


@dataclass(frozen=True)
class LabelledEvents:
    batch: EventBatch
    labels: NDArray[np.int8]
    """[B] 1 for anomalous, 0 for normal."""
    times: NDArray[np.int64]
    """[B] Effective times, ascending."""
    is_new: NDArray[np.bool_]
    """[B] True if the label became known after the serving model was trained."""
    weights: NDArray[np.float32]
    """[B] Inverse sampling probabilities."""


@dataclass(frozen=True)
class EventExamples:
    """Events with their behaviour features as of their own time."""

    recent: dict[TableName, EventBatch]
    """A sample of each kind, with or without labels."""
    labelled: dict[TableName, LabelledEvents]
    """A table is absent within a segment, or if it has too few labels or no new ones."""


class TrainingSet(Protocol):
    """What was known before a training job's slice. Each method loads a bounded sample."""

    @property
    def settings(self) -> DetectorSettings: ...

    def load_labelled_nodes(self) -> TrainingExamples | None:
        """Return None within a segment, or if there are too few labels or no new ones."""

    def load_active_nodes(self) -> EgoGraphs | None:
        """Return the ego-graphs of recently active nodes, or None if there are too few."""

    def load_recent_events(self) -> Events: ...

    def load_event_examples(self, layout: BehaviourLayout) -> EventExamples: ...

    def report_progress(self, fraction: float) -> None: ...

    def record_failure(self, error: EgowatchError) -> None:
        """Mark the job as failed, for a trainer that handles `error` and continues."""


@dataclass(frozen=True)
class Holdout:
    """Scores of some labelled examples from a model that was not trained on them."""

    indices: NDArray[np.int64]
    """Into the result of `TrainingSet.load_labelled_nodes`, or into the labelled edges."""
    scores: NDArray[np.float32]


@dataclass(frozen=True)
class TrainingResult:
    model: Detector[Any]
    method: str
    """The algorithm's name. It is shown to users, and passed to `Trainer.load_model`."""
    summary: dict[str, Any]
    """JSON values, shown in the report."""
    holdout: Holdout | None = None
    """With it, a model that is clearly worse than the serving one is not promoted."""


class Trainer(Protocol):
    """Each module of `egowatch.models.detectors` defines one, as `TRAINER`."""

    @property
    def subject(self) -> Subject: ...

    def train_model(self, training_set: TrainingSet, previous: Any) -> TrainingResult | None:
        """Return None to keep `previous`, which is the serving model or None.

        An `EgowatchError` fails the job for this detector only, and `previous` continues to serve.
        """

    def load_model(self, data: bytes, method: str, device: str) -> Detector[Any]:
        """The inverse of `Detector.to_bytes`."""
