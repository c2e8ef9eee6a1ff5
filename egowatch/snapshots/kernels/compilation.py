"""The decorators that compile numba kernels, and the key of their disk cache."""

import re
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
_PACKAGE_IMPORT = re.compile(r"^from egowatch([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def kernel(function: Function) -> Function:
    """Compile `function` at its first call and cache it on disk. A kernel must not allocate.

    Without numba's runtime there is no reference counting, which halves compile and call times.
    """
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
    function.__qualname__ += "_" + _compute_source_checksum(Path(function.__code__.co_filename))
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # neither the package directory nor the user's cache is writable
        return cast(Function, numba.njit(**options)(function))


def inline_kernel(function: Function) -> Function:
    """Compile `function` into the kernels that call it. It cannot be called from Python."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(Function, numba.njit(error_model="numpy", forceinline=True, **options)(function))


@cache
def _compute_source_checksum(path: Path) -> str:
    """Return a checksum of `path` and of the package's modules that it imports, transitively.

    numba invalidates a cached kernel only when the kernel's own file changes, but the machine code
    also contains inline kernels and constants from other modules.
    """
    checksums, pending = {}, [path]
    while pending:
        if (path := pending.pop()) not in checksums:
            checksums[path], imported_paths = _scan_module(path)
            pending += imported_paths
    return f"{sum(checksums.values()) % 2**32:08x}"


@cache
def _scan_module(path: Path) -> tuple[int, list[Path]]:
    """Return the module's checksum, and the files of the package that it imports."""
    source = path.read_text(encoding="utf-8")
    candidates: list[Path] = []
    for module, names in _PACKAGE_IMPORT.findall(source):
        base = _PACKAGE_DIRECTORY.joinpath(*module.split("."))
        # An imported name may itself be a module.
        for stem in (base, *(base / name for name in re.findall(r"\b[a-z_]+\b", names))):
            candidates += [stem.with_suffix(".py"), stem / "__init__.py"]
    return zlib.crc32(source.encode()), list(filter(Path.is_file, candidates))
