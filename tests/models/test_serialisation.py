import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load, save

from egowatch.errors import EgowatchError
from egowatch.models.serialisation import MODEL_FORMAT_VERSION, deserialise_model, serialise_model


def build_model_file(metadata):
    """Return a file with exactly this `metadata`, to which no format version is added."""
    return save({"metadata.json": np.frombuffer(json.dumps(metadata).encode(), np.uint8)})


def test_arrays_tensors_and_metadata_round_trip():
    matrix = np.arange(6.0).reshape(2, 3).T
    tensors = {
        "array": matrix,
        "tensor": torch.tensor(matrix, requires_grad=True),
        "empty": matrix[:0],
    }
    arrays, metadata = deserialise_model(serialise_model(tensors, {"names": ["é"]}))
    np.testing.assert_equal(arrays, {"array": matrix, "tensor": matrix, "empty": matrix[:0]})
    assert metadata == {"names": ["é"]}


def test_file_truncated_at_any_length_is_rejected():
    data = serialise_model({"a": np.ones(3)}, {})
    for length in range(len(data)):
        with pytest.raises(EgowatchError, match="truncated"):
            deserialise_model(data[:length])


def test_format_version_is_stored_in_metadata():
    arrays = load(serialise_model({}, {"names": []}))
    assert json.loads(arrays["metadata.json"].tobytes()) == {"format_version": 2, "names": []}


def test_file_without_format_version_is_loaded():
    assert deserialise_model(build_model_file({"names": []})) == ({}, {"names": []})


def test_newer_format_version_is_rejected_with_both_versions():
    newer_version = MODEL_FORMAT_VERSION + 1
    expected_message = f"format version {newer_version}, .* up to {MODEL_FORMAT_VERSION}:"
    with pytest.raises(EgowatchError, match=expected_message):
        deserialise_model(build_model_file({"format_version": newer_version}))


@pytest.mark.parametrize("metadata", [[], {"format_version": "1"}, {"format_version": 0}])
def test_malformed_metadata_is_rejected(metadata):
    with pytest.raises(EgowatchError, match="corrupt"):
        deserialise_model(build_model_file(metadata))
