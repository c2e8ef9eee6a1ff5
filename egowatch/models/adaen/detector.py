"""The public `ADAEN` class, which follows PyOD's interface."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from egowatch.errors import EgowatchError
from egowatch.models.adaen.columns import ColumnSchema, InputError, infer_schema
from egowatch.models.adaen.recipe import VARIANTS, Recipe
from egowatch.models.adaen.scaling import Scaler
from egowatch.models.adaen.table_model import TableModel
from egowatch.models.device import enable_gradients, resolve_device
from egowatch.models.serialisation import deserialise_model, serialise_model

_MAX_TRAINING_ROWS = 20_000  # larger tables are sampled
_THRESHOLD_TOLERANCE = 1e-4  # a score equal to the threshold is not flagged, despite rounding


@dataclass(frozen=True)
class Explanation:
    """The result of `ADAEN.explain`, for B rows and K columns. The field names are public."""

    names: tuple[str, ...]
    value: NDArray[np.float32]  # [B, K]
    usual: NDArray[np.float32]  # [K] the training median, or 0 for the most frequent category
    weight: NDArray[np.float32]  # [B, K] positive where the column raised the score


class ADAEN:
    """Scores the rows of a table without labels. Higher is more anomalous, as in PyOD.

    A table is an array, a list of rows, a data frame or an Arrow table. Values may be missing,
    and text columns are categorical.

    >>> rows = np.random.default_rng(0).normal(size=(500, 4))
    >>> ADAEN(seed=0).fit(rows).predict([[0, 0, 0, 0], [0, 9, 0, 0]]).tolist()
    [0, 1]

    Args:
        variant: "default", "paper", or a `Recipe`.
        contamination: the fraction of new rows from the training distribution that `predict` flags.
        seed: the same rows and seed give the same model.
        device: "cpu", "cuda" or "cuda:N"; "auto" selects a GPU if one is available.
    """

    decision_scores_: NDArray[np.float32]
    labels_: NDArray[np.int64]
    threshold_: float

    def __init__(
        self,
        variant: str | Recipe = "default",
        *,
        contamination: float = 0.1,
        seed: int = 0,
        device: str = "auto",
    ) -> None:
        if not isinstance(variant, Recipe) and variant not in VARIANTS:
            raise InputError(f"variant must be 'default', 'paper' or a Recipe; got {variant!r}")
        if not 0 < contamination <= 0.5:
            raise InputError(f"contamination must be above 0 and at most 0.5; got {contamination}")
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise InputError(f"seed must be a non-negative integer; got {seed!r}")
        self.variant = variant
        self.contamination = float(contamination)
        self.seed = int(seed)
        self.device = str(device)
        self._table_model: TableModel | None = None

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        previous: "ADAEN | None" = None,
        min_scales: Mapping[str, float] | None = None,
    ) -> Self:
        """Fit the model to the rows of `X`. `y` is ignored.

        If `previous` has the same variant and columns, training starts from its weights and runs
        fewer steps. `min_scales` gives, by column name, the least spread to standardise it by.
        """
        recipe = self.variant if isinstance(self.variant, Recipe) else VARIANTS[self.variant]
        schema, values = infer_schema(X)
        rng = np.random.default_rng(self.seed)
        sample_size = min(len(values), _MAX_TRAINING_ROWS)
        sample = values[rng.choice(len(values), sample_size, replace=False)]
        torch_seed = int(rng.integers(2**63))
        torch_rng = torch.Generator(resolve_device(self.device)).manual_seed(torch_seed)
        with enable_gradients():
            scaler = Scaler.fit(sample, schema, recipe.robust_scaling)
            if min_scales:
                scaler = scaler.limit_scales([min_scales.get(name, 0) for name in schema.names])
            table_model = TableModel.create_untrained(schema, scaler, recipe, torch_rng)
            previous_model = previous.table_model if previous else None
            holdout_scores = table_model.fit(sample, torch_rng, previous_model)
        self._table_model = table_model
        self.threshold_ = float(holdout_scores.quantile(1 - self.contamination))
        self.decision_scores_ = table_model.score_rows(values)
        self.labels_ = self._apply_threshold(self.decision_scores_)
        return self

    def decision_function(self, X: Any) -> NDArray[np.float32]:
        """Return one score per row of `X`. A typical row scores about 0."""
        return self.table_model.score_rows(self.columns.encode_table(X))

    def predict(self, X: Any) -> NDArray[np.int64]:
        """Return 1 for each row of `X` that scores above `threshold_`, and 0 for the others."""
        return self._apply_threshold(self.decision_function(X))

    def explain(self, X: Any) -> Explanation:
        """Return each column's contribution to each row's score.

        The `value` of a category is its rank by frequency, from 0.
        """
        table_model = self.table_model
        values = table_model.schema.encode_table(X)
        with np.errstate(over="ignore"):
            float32_values = values.astype(np.float32)
        return Explanation(
            names=table_model.schema.names,
            value=float32_values,
            usual=table_model.scaler.baseline.float().numpy(force=True),
            weight=table_model.compute_contributions(values),
        )

    @property
    def columns(self) -> ColumnSchema:
        return self.table_model.schema

    def to_bytes(self) -> bytes:
        """Serialise the model as safetensors, without `decision_scores_` and `labels_`."""
        return serialise_adaen_models([self], None)

    @staticmethod
    def from_bytes(data: bytes, device: str = "auto") -> "ADAEN":
        models, _ = deserialise_adaen_models(data, device)
        return models[0]

    def _apply_threshold(self, scores: NDArray[np.float32]) -> NDArray[np.int64]:
        return (scores > self.threshold_ + _THRESHOLD_TOLERANCE).astype(np.int64)

    @property
    def table_model(self) -> TableModel:
        if self._table_model is None:
            raise InputError("this ADAEN is not fitted yet: call fit first")
        return self._table_model


def serialise_adaen_models(models: Sequence[ADAEN], extra_metadata: Any) -> bytes:
    """Serialise the fitted `models` and the JSON value `extra_metadata` into one model file."""
    tensors: dict[str, torch.Tensor] = {}
    metadata_entries = []
    for index, model in enumerate(models):
        model_tensors, model_metadata = model.table_model.to_state()
        tensors |= {f"{index}/{key}": tensor for key, tensor in model_tensors.items()}
        arguments = {"contamination": model.contamination, "seed": model.seed}
        metadata_entries.append(
            model_metadata | {"arguments": arguments, "threshold": model.threshold_}
        )
    return serialise_model(tensors, {"adaen": metadata_entries, "note": extra_metadata})


def deserialise_adaen_models(data: bytes, device: str) -> tuple[list[ADAEN], Any]:
    """Return the models of the model file `data`, loaded on `device`, and its `extra_metadata`."""
    arrays, metadata = deserialise_model(data)
    if "adaen" not in metadata:
        raise EgowatchError("the model file is not an ADAEN model: its metadata has no key 'adaen'")
    models = []
    for index, model_metadata in enumerate(metadata["adaen"]):
        prefix = f"{index}/"
        model_arrays = {
            key.removeprefix(prefix): array
            for key, array in arrays.items()
            if key.startswith(prefix)
        }
        table_model = TableModel.from_state(model_arrays, model_metadata, resolve_device(device))
        arguments = model_metadata["arguments"]
        model = ADAEN(
            table_model.score_model.recipe,
            contamination=arguments["contamination"],
            seed=arguments["seed"],
            device=device,
        )
        model._table_model, model.threshold_ = table_model, model_metadata["threshold"]
        models.append(model)
    return models, metadata["note"]
