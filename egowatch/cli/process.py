"""Process-wide performance settings, which the command applies and the library must not."""

import atexit
import gc
import os

_MMAP_THRESHOLD_BYTES = 31 << 20  # just below glibc's maximum of 32 MiB


def tune_process() -> None:
    # OpenBLAS starts one thread per core, and by default an idle one busy-waits before it sleeps.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    # Freeing a block this large raises glibc's dynamic mmap threshold, so smaller blocks are
    # reused. Otherwise each batch's tensors may be unmapped, and their pages fault again.
    bytes(_MMAP_THRESHOLD_BYTES)
    # Garbage collection at exit would traverse all of torch, to free memory that the OS reclaims.
    atexit.register(gc.freeze)
