"""The model file format: named arrays and JSON metadata in one safetensors file.

This module does not import torch.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from egowatch.errors import EgowatchError
from egowatch.models.arrays import to_numpy_array

MODEL_FORMAT_VERSION = 2
"""Increment this when a stored key of any model, or the meaning of its value, changes."""

_VERSION_KEY = "format_version"
_DEFAULT_VERSION = 1  # of a file whose metadata has no `_VERSION_KEY`

# safetensors reads its header metadata only from a path, not from bytes, so the JSON metadata is
# stored as a uint8 array under this key.
_METADATA_KEY = "metadata.json"


def serialise_model(tensors: Mapping[str, Any], metadata: Mapping[str, Any]) -> bytes:
    """Return a model file. `tensors` contains NumPy arrays, or torch tensors on any device."""
    arrays = {key: np.array(to_numpy_array(tensor), order="C") for key, tensor in tensors.items()}
    metadata_json = json.dumps({**metadata, _VERSION_KEY: MODEL_FORMAT_VERSION}, sort_keys=True)
    arrays[_METADATA_KEY] = np.frombuffer(metadata_json.encode(), np.uint8)
    return save(arrays)


def deserialise_model(data: bytes) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    """Return the `tensors`, as NumPy arrays, and the `metadata` passed to `serialise_model`.

    Raises EgowatchError if `data` is corrupt or its format is newer than `MODEL_FORMAT_VERSION`.
    """
    try:
        arrays = load(bytes(data))
        metadata = json.loads(arrays.pop(_METADATA_KEY).tobytes())
    except (SafetensorError, KeyError, ValueError) as error:
        raise EgowatchError(f"the model file is truncated or corrupt ({error})") from error
    if not isinstance(metadata, dict):
        raise EgowatchError(f"the model file is corrupt: {_METADATA_KEY} is not a JSON object")
    _check_format_version(metadata.pop(_VERSION_KEY, _DEFAULT_VERSION))
    return arrays, metadata


def _check_format_version(version: object) -> None:
    if type(version) is not int or version < 1:
        raise EgowatchError(
            f"the model file is corrupt: {_VERSION_KEY} must be a positive integer; got {version!r}"
        )
    if version > MODEL_FORMAT_VERSION:
        raise EgowatchError(
            f"the model file has format version {version}, but this egowatch supports versions up "
            f"to {MODEL_FORMAT_VERSION}: upgrade egowatch"
        )
