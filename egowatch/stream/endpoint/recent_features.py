"""The features of the events read last, which the state no longer gives once it includes them."""

import numpy as np
from numpy.typing import NDArray

_MAX_BYTES = 64 << 20
_MAX_ROWS = 100_000  # a lookup scans the hashes


class RecentFeatures:
    """A ring buffer, searched by content hash. Its pages are allocated at their first write."""

    def __init__(self, feature_count: int) -> None:
        capacity = min(_MAX_BYTES // (4 * feature_count + 1), _MAX_ROWS)
        self._hashes = np.empty(capacity, np.uint64)
        self._features = np.empty((capacity, feature_count), np.float32)
        self._added_count = 0

    @property
    def hashes(self) -> NDArray[np.uint64]:
        return self._hashes[: self._added_count]

    def add_rows(self, hashes: NDArray[np.uint64], features: NDArray[np.float32]) -> None:
        indices = (self._added_count + np.arange(len(hashes))) % len(self._hashes)
        self._hashes[indices], self._features[indices] = hashes, features
        self._added_count += len(hashes)

    def find_features(self, content_hash: np.uint64) -> NDArray[np.float32] | None:
        """Return a [1, K] copy."""
        indices = (self.hashes == content_hash).nonzero()[0]
        return self._features[indices[:1]] if len(indices) else None
