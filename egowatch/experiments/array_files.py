"""Reads named arrays from npz and MATLAB files, the formats of published benchmark data sets."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from egowatch.errors import EgowatchError

ARRAY_FILE_SUFFIXES = (".npz", ".mat")


def read_arrays(path: Path, *alias_groups: tuple[str, ...]) -> list[Any]:
    """Return one array per group of lower-case aliases: the first that `path` has, in any case."""
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        with path.open("rb") as file:
            is_matlab = path.suffix.lower() == ".mat"
            arrays = loadmat(file) if is_matlab else np.lib.npyio.NpzFile(file)
            names = {name.lower(): name for name in arrays if not name.startswith("__")}
            matches = [
                next((names[alias] for alias in aliases if alias in names), "")
                for aliases in alias_groups
            ]
            if all(matches):
                return [arrays[name] for name in matches]
    except NotImplementedError:
        raise EgowatchError(f"{path} is a MATLAB 7.3 file; save it with -v7, or as npz") from None
    except (ValueError, IndexError, MatReadError, zipfile.BadZipFile, zlib.error) as error:
        raise EgowatchError(f"cannot read {path} as npz or MATLAB arrays: {error}") from error
    missing = " or ".join(alias_groups[matches.index("")])
    raise EgowatchError(f"{path} has no array named {missing}; it has {', '.join(names.values())}")
