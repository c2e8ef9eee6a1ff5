"""The description of a stored array's memory layout, and the conversion between two layouts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import Struct, field

from egowatch.snapshots.graph.checkpoint.stored_names import ADDED_FIELDS
from egowatch.snapshots.kernels.arrays import Array


class FieldLayout(Struct, frozen=True):
    """One field of a structured dtype."""

    stored_name: str = field(name="name")
    element_type: str = field(name="type")  # with its byte order, such as "<i8"
    shape: tuple[int, ...] = field(name="shape")
    offset: int = field(name="offset")


class ArrayLayout(Struct, frozen=True):
    """One stored array. `fields` is empty unless its dtype is structured."""

    key: str = field(name="key")
    element_type: str = field(name="type")  # "|V<size>" if structured
    fields: tuple[FieldLayout, ...] = field(name="fields")


def describe_layout(
    key: str, dtype: np.dtype[Any], stored_names: Mapping[str, str] | None = None
) -> ArrayLayout:
    """`stored_names` maps each field of `dtype` to its stored name. None keeps the names."""
    fields = tuple(
        FieldLayout(
            stored_name=name if stored_names is None else stored_names[name],
            element_type=field_dtype.base.str,
            shape=field_dtype.shape,
            offset=offset,
        )
        for name, (field_dtype, offset, *_) in (dtype.fields or {}).items()
    )
    return ArrayLayout(key, dtype.str, fields)


def copy_block(
    block: memoryview, stored_layout: ArrayLayout, dtype: np.dtype[Any], layout: ArrayLayout
) -> Array:
    """Copy `block`, which has `stored_layout`, to a new array of `dtype`, which has `layout`.

    Fields are matched by stored name. Raise ValueError or TypeError if the block cannot be
    converted without loss.
    """
    if stored_layout == layout:
        source = np.frombuffer(block, dtype)
        array = np.empty(len(source), dtype)
        array.view(np.uint8)[:] = source.view(np.uint8)  # faster than a copy field by field
        return array
    stored_shapes, shapes = _get_field_shapes(stored_layout), _get_field_shapes(layout)
    absent_names = ADDED_FIELDS.get(layout.key, set()) - stored_shapes.keys()
    if stored_shapes != {name: shapes[name] for name in shapes.keys() - absent_names}:
        raise ValueError(f"its fields and shapes are {stored_shapes}; expected {shapes}")
    source = np.frombuffer(block, _build_dtype(stored_layout))
    array = np.zeros(len(source), dtype)
    if not layout.fields:
        np.copyto(array, source, casting="safe")
    for name, field_layout in zip(dtype.names or (), layout.fields, strict=True):
        if field_layout.stored_name not in absent_names:
            np.copyto(array[name], source[field_layout.stored_name], casting="safe")
    return array


def _get_field_shapes(layout: ArrayLayout) -> dict[str, tuple[int, ...]]:
    return {field_layout.stored_name: field_layout.shape for field_layout in layout.fields}


def _build_dtype(layout: ArrayLayout) -> np.dtype[Any]:
    """Return the dtype that `layout` describes, with stored names as its field names."""
    element_dtype: np.dtype[Any] = np.dtype(layout.element_type)
    if not layout.fields:
        return element_dtype
    fields = layout.fields
    return np.dtype(
        {
            "names": [field_layout.stored_name for field_layout in fields],
            "formats": [(field_layout.element_type, field_layout.shape) for field_layout in fields],
            "offsets": [field_layout.offset for field_layout in fields],
            "itemsize": element_dtype.itemsize,
        }
    )
