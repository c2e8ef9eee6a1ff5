"""Maps columns to finite coordinates of comparable scale, with the baseline value at zero."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import hardshrink

from egowatch.models.adaen.columns import ColumnSchema

_MAX_MAGNITUDE = 1e150  # its square is a finite float64
MAX_Z_SCORE = 1e15  # its square is a finite float32
ROUNDING_TOLERANCE = 2e-7  # the relative error of converting a float64 to float32
LINEAR_RANGE = 3.0  # in standard deviations; robust scaling is logarithmic beyond it
_MAX_DEVIATION_RATIO = 8  # absolute deviations are clipped to this multiple of their upper quartile
_UNSEEN_PSEUDOCOUNT = 0.1  # the row count that is assumed for an unseen category
_MAX_INDICATORS = 8  # one-hot coordinates per categorical column
_EMBEDDING_WIDTH = _MAX_INDICATORS + 1  # the rarity, then the indicators


@dataclass(frozen=True)
class Scaler:
    """The coordinates are scaled numbers, then missing-value flags, then category embeddings."""

    baseline: Tensor  # [columns] the median, or 0, the code of the most frequent category
    numeric_columns: Tensor
    centres: Tensor  # [numeric columns]
    scales: Tensor  # [numeric columns]
    constant_indices: Tensor  # in `numeric_columns`, of those that were constant in training
    constant_column_penalty: Tensor  # [1] standard deviations added for any change in one of those
    nullable_columns: Tensor  # the numeric columns that had missing values in training
    missing_flag_values: Tensor  # [2, nullable columns] for a present and for a missing value
    categorical_columns: Tensor
    embeddings: Tensor  # [categorical columns, largest vocabulary + 1, _EMBEDDING_WIDTH]
    nonzero_embedding_indices: Tensor  # the embedding coordinates that are non-zero for some code

    @classmethod
    def fit(cls, values: NDArray[np.floating], schema: ColumnSchema, robust: bool) -> Self:
        categorical_columns = np.array(sorted(schema.vocabularies), np.int64)
        numeric_columns = np.setdiff1d(np.arange(values.shape[1]), categorical_columns)
        numbers = values[:, numeric_columns].astype(np.float64)
        medians, centres, scales = _compute_column_statistics(numbers, robust)
        constant_indices = np.flatnonzero(scales == 0)
        scales[constant_indices] = np.where(medians == 0, 1.0, np.abs(medians))[constant_indices]
        # Four times the z-score that a single differing training row would have.
        constant_column_penalty = np.array([4 * len(values) ** 0.5], np.float32)
        baseline = np.zeros(values.shape[1])
        baseline[numeric_columns] = medians
        missing_counts = np.isnan(numbers).sum(axis=0)
        is_nullable = missing_counts > 0
        presence_counts = np.stack([len(values) - missing_counts, missing_counts])[:, is_nullable]
        code_count = max(map(len, schema.vocabularies.values()), default=0) + 1
        embeddings = np.zeros((len(categorical_columns), code_count, _EMBEDDING_WIDTH))
        for embedding, column in zip(embeddings, categorical_columns, strict=True):
            codes = values[:, column].astype(np.int64)
            _fill_embedding(embedding, codes, len(schema.vocabularies[column]))
        return cls(
            baseline=_to_tensor(baseline),
            numeric_columns=_to_tensor(numeric_columns),
            centres=_to_tensor(centres),
            scales=_to_tensor(scales),
            constant_indices=_to_tensor(constant_indices),
            constant_column_penalty=_to_tensor(constant_column_penalty),
            nullable_columns=_to_tensor(numeric_columns[is_nullable]),
            missing_flag_values=_to_tensor(_compute_rarity(presence_counts)),
            categorical_columns=_to_tensor(categorical_columns),
            embeddings=_to_tensor(embeddings.astype(np.float32)),
            nonzero_embedding_indices=_to_tensor(np.flatnonzero(embeddings.any(axis=1))),
        )

    @property
    def source_columns(self) -> Tensor:
        """The index of the column that each coordinate is derived from."""
        embedding_columns = self.categorical_columns.repeat_interleave(_EMBEDDING_WIDTH)
        nonzero_embedding_columns = embedding_columns[self.nonzero_embedding_indices]
        return torch.cat([self.numeric_columns, self.nullable_columns, nonzero_embedding_columns])

    def scale_rows(self, values: Tensor, robust: bool) -> Tensor:
        """Map float64 `values` [rows, columns] to float32 [rows, coordinates]."""
        numbers = values[:, self.numeric_columns] if len(self.categorical_columns) else values
        # Centre before converting to float32, which has too few digits for a timestamp in seconds.
        z_scores = (numbers - self.centres).mul_(1 / self.scales).float().nan_to_num_(0.0)
        if len(self.constant_indices):
            changes = z_scores[:, self.constant_indices]
            signs = hardshrink(changes, ROUNDING_TOLERANCE).sign()
            z_scores[:, self.constant_indices] = changes + self.constant_column_penalty * signs
        blocks = [_apply_asinh(z_scores) if robust else z_scores.clamp_(-MAX_Z_SCORE, MAX_Z_SCORE)]
        if len(self.nullable_columns):
            present_flags, missing_flags = self.missing_flag_values
            is_missing = values[:, self.nullable_columns].isnan()
            blocks.append(torch.where(is_missing, missing_flags, present_flags))
        if len(self.categorical_columns):
            embedding_indices = torch.arange(len(self.categorical_columns), device=values.device)
            vectors = self.embeddings[embedding_indices, values[:, self.categorical_columns].long()]
            blocks.append(vectors.flatten(1)[:, self.nonzero_embedding_indices])
        return torch.cat(blocks, dim=1) if len(blocks) > 1 else blocks[0]

    def limit_scales(self, min_scales: list[float]) -> Self:
        """Apply a minimum scale per column. A constant column that has one loses its penalty."""
        limits = self.scales.new_tensor(min_scales)[self.numeric_columns]
        constant_indices = self.constant_indices[limits[self.constant_indices] == 0]
        return replace(self, scales=self.scales.maximum(limits), constant_indices=constant_indices)

    def to_device(self, device: torch.device) -> Self:
        tensors = self.get_stored_tensors()
        return self.from_stored_tensors(lambda key: tensors[key].to(device))

    def get_stored_tensors(self) -> dict[str, Tensor]:
        """Return every tensor by its key in a model file."""
        return {
            "usual": self.baseline,
            "numeric": self.numeric_columns,
            "centre": self.centres,
            "spread": self.scales,
            "constant": self.constant_indices,
            "surprise": self.constant_column_penalty,
            "gappy": self.nullable_columns,
            "gap_size": self.missing_flag_values,
            "categorical": self.categorical_columns,
            "embedding": self.embeddings,
            "used": self.nonzero_embedding_indices,
        }

    @classmethod
    def from_stored_tensors(cls, get_tensor: Callable[[str], Tensor]) -> Self:
        """Call `get_tensor` once with each key of `get_stored_tensors`, and build a scaler."""
        return cls(
            baseline=get_tensor("usual"),
            numeric_columns=get_tensor("numeric"),
            centres=get_tensor("centre"),
            scales=get_tensor("spread"),
            constant_indices=get_tensor("constant"),
            constant_column_penalty=get_tensor("surprise"),
            nullable_columns=get_tensor("gappy"),
            missing_flag_values=get_tensor("gap_size"),
            categorical_columns=get_tensor("categorical"),
            embeddings=get_tensor("embedding"),
            nonzero_embedding_indices=get_tensor("used"),
        )


def _to_tensor(array: NDArray[Any]) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array))


def _apply_asinh(z_scores: Tensor) -> Tensor:
    """Return 3 asinh(z_scores / 3): linear near zero and logarithmic beyond, so never saturating.

    It avoids torch.asinh and torch.sqrt: the first, and on some CPUs the second, is several times
    slower than log and rsqrt.
    """
    magnitudes = z_scores.abs().mul_(1 / LINEAR_RANGE)
    radicands = magnitudes.clamp_max(MAX_Z_SCORE).square_().add_(1)
    asinh_values = magnitudes.addcmul_(radicands, radicands.rsqrt()).log_()
    return asinh_values.mul_(LINEAR_RANGE).copysign_(z_scores)


def _compute_column_statistics(
    numbers: NDArray[np.float64], robust: bool
) -> tuple[NDArray[np.float64], ...]:
    """Return the median, centre and scale of each column's finite values.

    The centre is the median if `robust`, and otherwise the mean. A constant column has scale 0.
    """
    is_finite = np.isfinite(numbers)
    finite_counts = np.maximum(is_finite.sum(axis=0), 1)
    clipped_numbers = np.clip(numbers, -_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    sorted_numbers = np.sort(np.where(is_finite, clipped_numbers, np.nan), axis=0)
    column_indices = np.arange(numbers.shape[1])
    medians = np.nan_to_num(sorted_numbers[(finite_counts - 1) // 2, column_indices])
    centres = medians
    if not robust:
        centres = medians + np.nansum(sorted_numbers - medians, axis=0) / finite_counts
    deviations = np.nan_to_num(np.abs(sorted_numbers - centres))
    if robust:
        # Clipping stops one sentinel value such as 1e9 from dominating its column's scale. The
        # quartile excludes zero deviations, or a rare flag would have scale 0.
        quartile_indices = len(numbers) - 1 - np.count_nonzero(deviations, axis=0) // 4
        upper_quartiles = np.sort(deviations, axis=0)[quartile_indices, column_indices]
        deviations = np.minimum(deviations, _MAX_DEVIATION_RATIO * upper_quartiles)
    scales = np.sqrt(np.square(deviations).sum(axis=0) / finite_counts)
    is_varying = scales > 1e-14 * np.abs(medians) + 1 / _MAX_MAGNITUDE
    return medians, centres, np.where(is_varying, scales, 0.0)


def _compute_rarity(counts: NDArray[np.number]) -> NDArray[np.float32]:
    """Return log(largest count / count) along axis 0, which is comparable to a scaled number."""
    count_ratios = counts.max(axis=0, initial=1) / np.maximum(counts, _UNSEEN_PSEUDOCOUNT)
    return np.asarray(np.log(count_ratios), np.float32)


def _fill_embedding(
    embedding: NDArray[np.float64], codes: NDArray[np.int64], vocabulary_size: int
) -> None:
    """Write each category's rarity, and an indicator for each frequent one, into `embedding`.

    The indicators expose correlations with other columns. Code `vocabulary_size` means unseen.
    """
    unseen_code = vocabulary_size
    counts = np.bincount(codes, minlength=vocabulary_size + 1).astype(np.float64)
    # Good-Turing estimate: if many values occur once, as ids do, an unseen value is likely.
    unseen_count = min(1.0, 20 * np.count_nonzero(counts == 1) / len(codes))
    counts[unseen_code] = min(max(counts[unseen_code], unseen_count), counts[unseen_code - 1])
    embedding[: vocabulary_size + 1, 0] = _compute_rarity(counts)
    indicator_codes = np.flatnonzero(counts[1:vocabulary_size][:_MAX_INDICATORS] > 1) + 1
    embedding[indicator_codes, indicator_codes] = 1
