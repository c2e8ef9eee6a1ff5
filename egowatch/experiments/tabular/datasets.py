"""Finds, loads and validates tabular data sets: files with a feature matrix X and labels y."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from egowatch.errors import EgowatchError
from egowatch.experiments.array_files import ARRAY_FILE_SUFFIXES, read_arrays
from egowatch.experiments.grid import Dataset
from egowatch.models.arrays import to_dense_array

_MIN_NORMAL_ROWS = 50
_MIN_ANOMALOUS_ROWS = 2

FloatArray = NDArray[np.float64]


def find_datasets(paths: Sequence[Path]) -> list[Dataset]:
    """Return a data set for each file in `paths`, and for each array file in its directories."""
    files = [path for path in paths if not path.is_dir()]
    for directory in filter(Path.is_dir, paths):
        files += sorted(
            file for file in directory.iterdir() if file.suffix.lower() in ARRAY_FILE_SUFFIXES
        )
    datasets = list(dict.fromkeys(Dataset.from_files(file, [file]) for file in files))
    for name, count in Counter(dataset.base_name for dataset in datasets).items():
        if count > 1:
            raise EgowatchError(f"TABLES has {count} files named {name!r}; rename all but one")
    for dataset in datasets:
        load_dataset(dataset)  # reject an invalid file before any cell runs
    return datasets


@lru_cache(maxsize=1)
def load_dataset(dataset: Dataset) -> tuple[FloatArray, NDArray[np.int8]]:
    X, y = map(to_dense_array, read_arrays(dataset.path, ("x",), ("y",)))
    y = y.ravel()
    if X.ndim != 2 or X.dtype.kind not in "biuf" or len(X) != len(y):
        raise EgowatchError(
            f"X in {dataset.path} must be a numeric matrix with a row for each of the "
            f"{len(y)} labels; got dtype {X.dtype} and shape {X.shape}"
        )
    normal_count, anomaly_count = np.count_nonzero(y == 0), np.count_nonzero(y == 1)
    other_count = len(y) - normal_count - anomaly_count
    if other_count or normal_count < _MIN_NORMAL_ROWS or anomaly_count < _MIN_ANOMALOUS_ROWS:
        raise EgowatchError(
            f"y in {dataset.path} must be 0 in at least {_MIN_NORMAL_ROWS} rows, 1 in at least "
            f"{_MIN_ANOMALOUS_ROWS}, and nothing else; got {normal_count} zeros, "
            f"{anomaly_count} ones and {other_count} other values"
        )
    return X.astype(np.float64), y.astype(np.int8)
