"""Device selection, torch's execution modes, and batching within the device's memory."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray

from egowatch.errors import EgowatchError

T = TypeVar("T")


def resolve_device(name: str) -> torch.device:
    """Return the device for a `--device` value. `auto` selects a GPU if one is available."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if not match:
        raise EgowatchError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    device_index, device_count = int(match[1] or 0), torch.cuda.device_count()
    if device_index >= device_count:
        raise EgowatchError(f"--device {name} is not available: found {device_count} CUDA devices")
    return torch.device("cuda", device_index)


def to_device(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copy `array` to `device` asynchronously. A CPU tensor shares the array's memory if it can."""
    # torch rejects negative strides, which a contiguous NumPy array can have on an axis of size 1.
    can_share_memory = array.flags.writeable and min(array.strides, default=0) >= 0
    tensor = torch.from_numpy(array if can_share_memory else array.copy())
    if device.type == "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Limit torch to one thread.

    The rounding of a parallel sum depends on the thread count, and training amplifies the
    difference. Scoring batches are too small to parallelise, so other threads would only busy-wait.
    """
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous_thread_count)


@contextmanager
def enable_gradients() -> Iterator[None]:
    """Enable autograd on a single thread, even if the caller has disabled it."""
    with use_single_thread(), torch.inference_mode(False), torch.enable_grad():
        yield


class AdaptiveBatchSize:
    """A batch size that is permanently halved after every out-of-memory error."""

    def __init__(self, size: int) -> None:
        self.size = max(size, 1)

    def retry_on_oom(self, run_batch: Callable[[int], T]) -> T:
        """Return `run_batch(size)`, halving `size` until the call has enough device memory."""
        while True:
            try:
                return run_batch(self.size)
            except torch.OutOfMemoryError:
                if self.size == 1:
                    raise EgowatchError(
                        "the GPU is out of memory at batch size 1; try --device cpu"
                    ) from None
                self.size //= 2

    def map_batches(self, item_count: int, process_batch: Callable[[slice], T]) -> list[T]:
        """Call `process_batch` on consecutive slices of `range(item_count)`; return the results."""
        results: list[T] = []
        start = 0

        def process_next_batch(size: int) -> T:
            return process_batch(slice(start, min(start + size, item_count)))

        while start < item_count:
            results.append(self.retry_on_oom(process_next_batch))
            start += self.size
        return results
