"""The Python interface to the supervised graph detector, for one static graph."""

from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from egowatch.config.detector import DetectorSettings
from egowatch.errors import EgowatchError
from egowatch.models.arrays import to_dense_array, to_numpy_array
from egowatch.models.detectors.graph.fitting import fit_supervised_model
from egowatch.models.detectors.graph.supervised import SupervisedNodeModel
from egowatch.models.examples import TrainingExamples
from egowatch.snapshots.graph import TemporalGraph

SCORING_BATCH_SIZE = 65_536


class GraphDetector:
    """Scores each node of a PyG `Data`, or of any object with `x`, `edge_index` and `y`.

    Its keyword arguments are the fields of `DetectorSettings`, such as `detector`, `backbone`,
    `augment` and `seed`. It is inductive: it can score a graph that it was not fitted on.
    """

    def __init__(self, **settings: Any) -> None:
        if unknown_names := sorted(settings.keys() - set(DetectorSettings.__struct_fields__)):
            raise EgowatchError(f"GraphDetector has no setting {', '.join(unknown_names)}")
        builtin_values = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in settings.items()
        }
        if "device" in builtin_values:
            builtin_values["device"] = str(builtin_values["device"])
        try:
            self.settings = msgspec.convert(builtin_values, DetectorSettings)
        except msgspec.ValidationError as error:
            raise EgowatchError(f"GraphDetector: {error}") from error
        self.detector_: SupervisedNodeModel | None = None
        self.summary_: dict[str, Any] = {}

    def fit(self, data: Any, train_mask: Any, val_mask: Any = None) -> Self:
        """Train on the labels in `data.y` that `train_mask` or `val_mask` selects, and no others.

        The validation nodes set the blend's weights and calibration, after which the network and
        the trees are refitted on all selected nodes. Without `val_mask`, a fifth of the training
        nodes are used for validation.
        """
        graph, x = _build_graph(data)
        is_training = _read_mask(train_mask, "train_mask", len(x))
        is_validation = np.zeros_like(is_training)
        if val_mask is not None:
            is_validation = _read_mask(val_mask, "val_mask", len(x))
        nodes = np.flatnonzero(is_training | is_validation)
        labels = _read_labels(data, nodes, len(x))
        slices = np.zeros_like(nodes)
        graphs = graph.extract(nodes, slices, graph.get_feature_keys(0))
        examples = TrainingExamples(graphs, labels, slices, np.ones(len(nodes), bool))
        holdout_indices = np.flatnonzero((is_validation & ~is_training)[nodes])
        result = fit_supervised_model(
            examples,
            self.settings,
            holdout_indices=holdout_indices if len(holdout_indices) else None,
        )
        self.detector_, self.summary_ = result.model, result.summary
        self._column_count = x.shape[1]
        return self

    def decision_function(self, data: Any) -> NDArray[np.float32]:
        """Return each node's probability of being anomalous."""
        if self.detector_ is None:
            raise EgowatchError("call fit before decision_function")
        graph, x = _build_graph(data)
        if x.shape[1] != self._column_count:
            raise EgowatchError(
                f"x has {x.shape[1]} columns, but the detector was fitted on {self._column_count}"
            )
        batch_starts = range(SCORING_BATCH_SIZE, len(x), SCORING_BATCH_SIZE)
        scores = []
        for nodes in np.split(np.arange(len(x)), batch_starts):
            graphs = graph.extract(nodes, np.zeros_like(nodes), self.detector_.required_features)
            scores.append(self.detector_.score_batch(graphs).score)
        return np.concatenate(scores)


def _build_graph(data: Any) -> tuple[TemporalGraph, NDArray[np.float32]]:
    """Validate `data`, and return its graph and its `x`, which has no columns if it is absent."""
    edge_index = to_numpy_array(getattr(data, "edge_index", None))
    has_integer_values = not edge_index.size or edge_index.dtype.kind in "iu"
    if edge_index.ndim != 2 or len(edge_index) != 2 or not has_integer_values:
        raise EgowatchError(
            "edge_index must be integers of shape (2, E), "
            f"not {edge_index.dtype} {edge_index.shape}"
        )
    if getattr(data, "x", None) is not None:
        x = _read_features(data.x)
    elif getattr(data, "y", None) is not None:
        x = np.zeros((len(data.y), 0), np.float32)
    else:
        node_count = getattr(data, "num_nodes", None) or edge_index.max(initial=-1) + 1
        x = np.zeros((node_count, 0), np.float32)
    if x.ndim != 2 or not len(x):
        raise EgowatchError(f"x must have one row for each node, not shape {x.shape}")
    if edge_index.size and (edge_index.min() < 0 or edge_index.max() >= len(x)):
        raise EgowatchError(
            f"edge_index has node indices outside 0..{len(x) - 1}: "
            f"its range is {edge_index.min()}..{edge_index.max()}"
        )
    return TemporalGraph.from_static(x, edge_index.astype(np.int64, copy=False)), x


def _read_features(x: Any) -> NDArray[np.float32]:
    try:
        with np.errstate(over="ignore"):  # TemporalGraph clips values that overflow to infinity
            if hasattr(x, "iloc"):
                return np.asarray(x.to_numpy(np.float32, na_value=np.nan))
            return to_dense_array(x).astype(np.float32, copy=False)
    except (TypeError, ValueError) as error:
        raise EgowatchError(f"cannot read x as numbers: {error}") from error


def _read_mask(value: Any, parameter_name: str, node_count: int) -> NDArray[np.bool_]:
    mask = to_numpy_array(value)
    if mask.dtype != bool or mask.shape != (node_count,):
        raise EgowatchError(
            f"{parameter_name} must be {node_count} booleans, one for each node, "
            f"not {mask.dtype} {mask.shape}"
        )
    return mask


def _read_labels(data: Any, nodes: NDArray[np.int64], node_count: int) -> NDArray[np.int8]:
    y = to_numpy_array(getattr(data, "y", None))
    if y.shape not in ((node_count,), (node_count, 1)):
        raise EgowatchError(
            f"y must have one label for each of the {node_count} nodes, not shape {y.shape}"
        )
    labels = y.reshape(-1)[nodes]
    if len(invalid_labels := labels[~np.isin(labels, (0, 1))]):
        raise EgowatchError(
            "y must be 1 (anomalous) or 0 (normal) where train_mask or val_mask is true, "
            f"not {invalid_labels[0]}"
        )
    return labels.astype(np.int8)
