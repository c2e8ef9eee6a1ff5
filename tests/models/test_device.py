import numpy as np
import pytest
import torch

from egowatch.errors import EgowatchError
from egowatch.models.device import AdaptiveBatchSize, resolve_device, to_device


@pytest.mark.parametrize(
    ("name", "expected_message"), [("gpu", "must be auto"), ("cuda:99", "not available")]
)
def test_invalid_or_unavailable_device_is_rejected(name, expected_message):
    with pytest.raises(EgowatchError, match=expected_message):
        resolve_device(name)


def test_to_device_accepts_single_row_with_negative_stride():
    row = np.arange(6.0).reshape(3, 2)[::-1][:1]
    assert to_device(row, torch.device("cpu")).tolist() == [[4, 5]]


def build_memory_limited_function(max_row_count):
    def process_batch(rows):
        if rows.stop - rows.start > max_row_count:
            raise torch.OutOfMemoryError
        return list(range(100))[rows]

    return process_batch


def test_out_of_memory_halves_batch_size_without_losing_rows():
    batch_size = AdaptiveBatchSize(256)
    batches = batch_size.map_batches(100, build_memory_limited_function(20))
    assert [row for batch in batches for row in batch] == list(range(100))
    assert batch_size.size == 16


def test_out_of_memory_at_batch_size_one_raises_error():
    with pytest.raises(EgowatchError, match="--device cpu"):
        AdaptiveBatchSize(8).map_batches(100, build_memory_limited_function(0))
