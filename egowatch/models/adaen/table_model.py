"""A column schema, a scaler and a score model, which are trained, applied and stored together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from egowatch.models.adaen.columns import ColumnSchema
from egowatch.models.adaen.recipe import Recipe
from egowatch.models.adaen.scaling import Scaler
from egowatch.models.adaen.score_model import ScoreModel
from egowatch.models.adaen.stored_tensors import copy_tensors, prefix_keys
from egowatch.models.adaen.training import train_networks
from egowatch.models.device import AdaptiveBatchSize, enable_gradients, to_device, use_single_thread

_VALUES_PER_CHUNK = {"cpu": 2**18, "cuda": 2**24}  # a CPU chunk fits in the cache
_INTERMEDIATE_VALUES_PER_ROW = 100  # approximate, in addition to the row's columns
_SCALER_PREFIX = "scaler"  # of the scaler's keys in a model file

EncodedTable = NDArray[np.floating]
"""The result of `ColumnSchema.encode_table`."""


@dataclass(frozen=True)
class TableModel:
    schema: ColumnSchema
    scaler: Scaler
    score_model: ScoreModel

    @classmethod
    def create_untrained(
        cls, schema: ColumnSchema, scaler: Scaler, recipe: Recipe, rng: torch.Generator
    ) -> Self:
        """Return a model with random weights, on the device of `rng`."""
        coordinate_count = len(scaler.source_columns)
        return cls(schema, scaler.to_device(rng.device), ScoreModel(coordinate_count, recipe, rng))

    def fit(
        self, shuffled_values: EncodedTable, rng: torch.Generator, previous: "TableModel | None"
    ) -> Tensor:
        """Train and calibrate `score_model`, and return the scores of held-out rows."""
        warm_start = previous is not None and previous._warm_start_key == self._warm_start_key
        if previous and warm_start:
            self.score_model.load_state_dict(previous.score_model.state_dict())
        rows = self._map_scaled_chunks(lambda rows: rows, shuffled_values)
        train_networks(self.score_model, rows, rng, warm_start)
        with torch.no_grad():
            return self.score_model.calibrate_scores(rows, rng)

    @use_single_thread()
    @torch.no_grad()
    def score_rows(self, values: EncodedTable) -> NDArray[np.float32]:
        return self._map_scaled_chunks(self.score_model.forward, values).numpy(force=True)

    @enable_gradients()
    def compute_contributions(self, values: EncodedTable) -> NDArray[np.float32]:
        """Return [rows, columns] contributions to the scores, summed over column coordinates."""
        by_coordinate = self._map_scaled_chunks(
            self.score_model.compute_contributions, values
        ).cpu()
        by_column = by_coordinate.new_zeros(values.shape)
        return by_column.index_add_(1, self.scaler.source_columns.cpu(), by_coordinate).numpy()

    def to_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the tensors and the JSON metadata to store in a model file."""
        tensors = prefix_keys(_SCALER_PREFIX, self.scaler.get_stored_tensors())
        tensors |= self.score_model.get_stored_tensors()
        metadata = {"recipe": self.score_model.recipe, "columns": self.schema}
        return tensors, msgspec.to_builtins(metadata, str_keys=True)

    @classmethod
    def from_state(
        cls, arrays: dict[str, NDArray[Any]], metadata: dict[str, Any], device: torch.device
    ) -> Self:
        with torch.inference_mode(False):
            tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
            table_model = cls.create_untrained(
                msgspec.convert(metadata["columns"], ColumnSchema, str_keys=True),
                Scaler.from_stored_tensors(lambda key: tensors.pop(f"{_SCALER_PREFIX}.{key}")),
                msgspec.convert(metadata["recipe"], Recipe),
                torch.Generator(device),
            )
            copy_tensors(tensors, table_model.score_model.get_stored_tensors())
        return table_model

    def _map_scaled_chunks(
        self, function: Callable[[Tensor], Tensor], values: EncodedTable
    ) -> Tensor:
        """Scale `values` in chunks of rows, apply `function` to each, and concatenate."""
        device = self.score_model.intensity.device
        robust_scaling = self.score_model.recipe.robust_scaling

        def process_chunk(row_range: slice) -> Tensor:
            chunk = to_device(np.ascontiguousarray(values[row_range], np.float64), device)
            return function(self.scaler.scale_rows(chunk, robust_scaling))

        values_per_row = values.shape[1] + _INTERMEDIATE_VALUES_PER_ROW
        chunk_size = AdaptiveBatchSize(_VALUES_PER_CHUNK[device.type] // values_per_row)
        return torch.cat(chunk_size.map_batches(max(len(values), 1), process_chunk))

    @property
    def _warm_start_key(self) -> object:
        """One model can start from the weights of another only if their keys are equal."""
        return self.score_model.recipe, self.schema.names, self.scaler.source_columns.tolist()
