"""Single CPU instructions, for use inside kernels."""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.kernels.compilation import inline_kernel


def _define_prefetch(_: Any, array: Any, index: Any) -> Any:
    """Prefetch `array[index]` into the CPU cache. Nothing is read, so any `index` is safe."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, arguments[1:]), cgutils.voidptr_t)
        # Read access, maximum temporal locality, data cache.
        hints = [cgutils.int32_t(hint) for hint in (0, 3, 1)]
        function_type = ir.FunctionType(ir.VoidType(), [value.type for value in (address, *hints)])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], function_type)
        builder.call(function, [address, *hints])

    return numba.void(array, numba.int64), generate_code


prefetch = cast(Callable[[Array, Any], None], intrinsic(_define_prefetch))


@inline_kernel
def find_lowest_bit(bits: Any) -> Any:
    """Return the index of the lowest set bit. `bits & (bits - 1)` clears that bit."""
    return trailing_zeros(np.int64(bits))


@inline_kernel
def count_bits(bits: Any) -> int:
    count = 0
    while bits:  # LLVM compiles this loop to one `popcnt` instruction
        bits &= bits - 1
        count += 1
    return count
