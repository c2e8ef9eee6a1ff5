"""Robust standardisation of raw features, which may have missing values and outliers."""

from typing import ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from egowatch.models.baed.stored_keys import StoredKeys

MAX_SAMPLED_VALUES = 2_000_000
MAX_SCALED_MAGNITUDE = 6.0
MAX_CONTINUOUS_TIE_RATE = 0.05
# A rarely set flag has a very small standard deviation. Dividing by it would let the flag dominate.
MIN_STANDARD_DEVIATION = 0.2


class FeatureScaler(nn.Module):
    """Centres each column on its median, applies a signed logarithm, and standardises the result.

    A missing value is scaled to 0, and each column that had missing values in training gets an
    additional indicator column. A column that was constant in training is always scaled to 0,
    because the network has learned nothing about it.
    """

    STORED_KEYS: ClassVar[StoredKeys] = {
        "column_statistics": "columns",
        "nullable_columns": "gappy",
    }

    column_statistics: Tensor  # [4, F] median, 1 / spread, and gain and offset after the logarithm
    nullable_columns: Tensor  # [G] indices of the columns that had missing values

    def __init__(
        self, column_statistics: NDArray[np.float32], nullable_columns: NDArray[np.int64]
    ) -> None:
        super().__init__()
        self.register_buffer("column_statistics", torch.tensor(column_statistics))
        self.register_buffer("nullable_columns", torch.tensor(nullable_columns))

    @classmethod
    def fit(cls, features: NDArray[np.float32]) -> Self:
        row_stride = 1 + features.size // MAX_SAMPLED_VALUES
        columns = features[::row_stride].T.astype(np.float64, order="C")
        statistics = np.array([_compute_statistics(column) for column in columns], np.float32)
        return cls(statistics.reshape(-1, 4).T.copy(), np.flatnonzero(np.isnan(columns).any(1)))

    def get_output_keys(self, feature_keys: tuple[str, ...]) -> list[tuple[str, bool]]:
        """Return each output column's feature key, and whether it is a missing-value indicator."""
        indicator_keys = [(feature_keys[column], True) for column in self.nullable_columns.tolist()]
        return [(key, False) for key in feature_keys] + indicator_keys

    def forward(self, features: Tensor) -> Tensor:
        median, inverse_spread, gain, offset = self.column_statistics
        centred = (features - median).mul_(inverse_spread)
        magnitude = centred.abs()
        # `log_` is slow on NaN, so NaN is replaced first. log1p(x) <= x, so `minimum` changes
        # nothing except to restore NaN.
        logarithm = magnitude.nan_to_num(0.0, posinf=torch.inf).add_(1).log_().minimum(magnitude)
        signed_log = logarithm.copysign_(centred)
        scaled: Tensor = signed_log.mul_(gain).add_(offset).nan_to_num_(0.0)
        scaled.clamp_(-MAX_SCALED_MAGNITUDE, MAX_SCALED_MAGNITUDE)
        if not len(self.nullable_columns):
            return scaled
        missing_indicators = features.index_select(1, self.nullable_columns).isnan().float()
        return torch.cat([scaled, missing_indicators], 1)


def compute_continuous_mask(features: Tensor) -> Tensor:
    """Return [F] with 1 for columns whose values rarely repeat, and 0 for counts and flags."""
    sample = features[:: 1 + len(features) // 5000]
    tie_rates = sample.eq(sample.roll(len(sample) // 2, 0)).float().mean(0)
    return tie_rates.lt(MAX_CONTINUOUS_TIE_RATE).float()


def _compute_statistics(column: NDArray[np.float64]) -> tuple[float, float, float, float]:
    """Return one column of `FeatureScaler.column_statistics`."""
    values = column[np.isfinite(column)]
    if not len(values) or values.min() == values.max():
        return 0.0, 0.0, 0.0, 0.0
    median = np.median(values)
    centred = values - median
    spread = np.clip(np.median(np.abs(centred[centred != 0])), 1e-30, 1e30)
    signed_log = np.sign(centred) * np.log1p(np.abs(centred) / spread)
    gain = 1 / max(signed_log.std(), MIN_STANDARD_DEVIATION)
    return median, 1 / spread, gain, -gain * signed_log.mean()
