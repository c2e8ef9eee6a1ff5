"""Makes Python's cyclic garbage collector run less often."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATION_THRESHOLD = 200_000


@contextmanager
def raise_gc_threshold() -> Iterator[None]:
    """Messages and alerts allocate many objects, and a full collection traverses all of torch's."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_ALLOCATION_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
