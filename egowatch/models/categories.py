"""Encodes a text field of any cardinality as two numbers, for models that have labels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from egowatch.snapshots.ids import Strings, hash_strings, hash_texts

MIN_CATEGORY_ROWS = 2
"""A rarer value is encoded like an unseen one, so that no single event's text is in a model."""

_FOLD_COUNT = 5
_PRIOR_ANOMALY_COUNT = 1.0
_NULL_HASH = np.uint64(0)
_UNSEEN_CODE = (0.0, 1.0)


@dataclass(frozen=True)
class CategoryEncoding:
    """Maps a value to its frequency and its relative risk. Null is a category like any other.

    The frequency is the fraction of rows with the value. The relative risk is the ratio of the
    value's anomalies to the number expected at the base rate, smoothed towards 1.
    """

    hashes: NDArray[np.uint64]  # [C] ascending; the text itself is not stored
    codes: NDArray[np.float32]  # [C, 2] the frequency and the relative risk

    @classmethod
    def fit(cls, cells: Strings, labels: NDArray[np.int8], weights: NDArray[Any]) -> Self:
        """`weights` are inverse sampling probabilities."""
        return cls._fit_hashes(_hash_cells(cells), labels, weights)

    @classmethod
    def encode_out_of_fold(
        cls, cells: Strings, labels: NDArray[np.int8], weights: NDArray[Any]
    ) -> NDArray[np.float32]:
        """Return the [rows, 2] codes to train on, in which no row's own label has any effect.

        The rows must be in time order. Folds are contiguous, so a burst of related events is in one
        fold, and a value that occurs only in that burst is encoded as unseen.
        """
        hashes = _hash_cells(cells)
        folds = np.arange(len(hashes)) * _FOLD_COUNT // max(len(hashes), 1)
        codes = np.empty((len(hashes), 2), np.float32)
        for fold in range(_FOLD_COUNT):
            is_other = folds != fold
            encoding = cls._fit_hashes(hashes[is_other], labels[is_other], weights[is_other])
            codes[~is_other] = encoding._encode_hashes(hashes[~is_other])
        # Frequencies use no labels. Those of all rows are the ones that scoring sees.
        codes[:, 0] = cls._fit_hashes(hashes, labels, weights)._encode_hashes(hashes)[:, 0]
        return codes

    def encode_cells(self, cells: Strings) -> NDArray[np.float32]:
        """Return [rows, 2] codes. An unseen value has frequency 0 and relative risk 1."""
        return self._encode_hashes(_hash_cells(cells))

    def encode_text(self, text: str | None) -> NDArray[np.float32]:
        """Return the [1, 2] codes of one value, without Arrow."""
        text_hash = _NULL_HASH if text is None else hash_texts([text])[0]
        index = self.hashes.searchsorted(text_hash)
        if index < len(self.hashes) and self.hashes[index] == text_hash:
            return self.codes[index : index + 1]
        return np.array([_UNSEEN_CODE], np.float32)

    def to_arrays(self, prefix: str) -> dict[str, NDArray[Any]]:
        return {f"{prefix}.hashes": self.hashes.view(np.int64), f"{prefix}.codes": self.codes}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]], prefix: str) -> Self:
        return cls(arrays[f"{prefix}.hashes"].view(np.uint64), arrays[f"{prefix}.codes"])

    @classmethod
    def _fit_hashes(
        cls, row_hashes: NDArray[np.uint64], labels: NDArray[np.int8], weights: NDArray[Any]
    ) -> Self:
        hashes, indices, counts = np.unique(row_hashes, return_inverse=True, return_counts=True)
        total_weights = np.bincount(indices, weights, len(hashes))
        frequencies = total_weights / total_weights.sum()
        # Anomalies are counted unweighted, since the smoothing must reflect the evidence.
        anomaly_counts = np.bincount(indices, labels, len(hashes))
        expected_counts = frequencies * anomaly_counts.sum()
        risks = (anomaly_counts + _PRIOR_ANOMALY_COUNT) / (expected_counts + _PRIOR_ANOMALY_COUNT)
        is_kept = counts >= MIN_CATEGORY_ROWS
        codes = np.stack([frequencies, risks], axis=1).astype(np.float32)
        return cls(hashes[is_kept], codes[is_kept])

    def _encode_hashes(self, row_hashes: NDArray[np.uint64]) -> NDArray[np.float32]:
        if not len(self.hashes):
            return np.full((len(row_hashes), 2), _UNSEEN_CODE, np.float32)
        indices = np.searchsorted(self.hashes, row_hashes).clip(max=len(self.hashes) - 1)
        codes: NDArray[np.float32] = self.codes[indices]
        codes[self.hashes[indices] != row_hashes] = _UNSEEN_CODE
        return codes


def _hash_cells(cells: Strings) -> NDArray[np.uint64]:
    hashes = hash_strings(cells)
    if cells.null_count:
        hashes[np.asarray(cells.is_null())] = _NULL_HASH
    return hashes
