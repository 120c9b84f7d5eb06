"""Arrow's typed columns as NumPy's arrays."""

import io
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tff_jax.data.readers.datasets import images

types = pa.types


def column_of(values: Any) -> pa.Array:
    """Values of several kinds, such as numbers and "?", become the texts that a CSV would have."""
    if getattr(values, "ndim", 1) > 1:
        return pa.FixedShapeTensorArray.from_numpy_ndarray(np.ascontiguousarray(values))
    try:
        column = (
            values if isinstance(values, pa.ChunkedArray) else pa.array(values, from_pandas=True)
        )
    except (pa.ArrowException, OverflowError):
        column = pa.array([x if x is None else str(x) for x in values], pa.string())
    if isinstance(column, pa.ChunkedArray):
        return pa.concat_arrays(list(map(decoded, column.chunks)))
    return column


def decoded(column: pa.Array) -> pa.Array:
    if not types.is_dictionary(column.type):
        return column
    values = column.dictionary
    return (values.cast(pa.string()) if is_text(values.type) else values).take(column.indices)


def is_text(kind: pa.DataType) -> bool:
    """Dates count, as they would in a CSV."""
    return kind in (pa.string(), pa.large_string(), pa.string_view()) or types.is_temporal(kind)


def is_scalar(kind: pa.DataType) -> bool:
    tests = is_text, types.is_integer, types.is_floating, types.is_decimal, types.is_boolean
    return types.is_null(kind) or any(test(kind) for test in tests)


def numbers(column: pa.Array) -> np.ndarray:
    """NaN stands for null."""
    is_widened = column.null_count or types.is_decimal(column.type)
    return (column.cast(pa.float64(), False) if is_widened else column).to_numpy(False)


def array(
    name: str, column: pa.Array, first: int, per_row: int = 1, is_raw: bool = False
) -> np.ndarray:
    """A column of lists, tensors, images or bytes, whose first row has the number `first`.

    If it `is_raw`, images stay the bytes of their files.
    """

    def refuse(item: int, problem: str) -> ValueError:
        return ValueError(f"Row {first + item // per_row}, column {name!r} {problem}.")

    column = decoded(column)
    kind = column.type
    is_image = types.is_struct(kind) and kind.get_field_index("bytes") >= 0
    if (types.is_struct(kind) and not is_image) or types.is_map(kind):
        raise refuse(0, "has fields of its own. Give each a column, or name it in --ignore-column")
    if column.null_count:
        empty = column.is_null().index(True).as_py()
        raise refuse(empty, "is empty. Fill it in, remove the row, or ignore the column")
    if isinstance(column, pa.ExtensionArray):
        stored = array(name, column.storage, first, per_row)
        stored = stored.reshape(len(stored), *getattr(kind, "shape", stored.shape[1:]))
        axes = getattr(kind, "permutation", None) or range(stored.ndim - 1)
        return stored.transpose(0, *(axis + 1 for axis in axes))
    if is_image and is_raw:
        files = column.field("bytes").to_pylist()
        for item, file in enumerate(files):
            if images.pixels(io.BytesIO(file or b"")) is None:
                raise refuse(item, "is no readable image")
        return np.array(files, object)
    if is_image:
        found = [images.pixels(io.BytesIO(x or b"")) for x in column.field("bytes").to_pylist()]
        for item, image in enumerate(found):
            if image is None or image.shape != getattr(found[0], "shape", None):
                raise refuse(item, "is no readable image of the first one's size and colours")
        return np.array(found)
    if hasattr(column, "value_lengths") or types.is_fixed_size_list(kind):
        lengths = pc.list_value_length(column).to_numpy()
        length = int(lengths[0]) if len(lengths) else 0
        if (lengths != length).any():
            item = int(np.argmax(lengths != length))
            raise refuse(item, f"has {lengths[item]} values, not {length}. Pad them to one length")
        inner = array(name, column.flatten(), first, per_row * max(length, 1))
        return inner.reshape(len(column), length, *inner.shape[1:])
    return column.cast(pa.string()).to_numpy(False) if is_text(kind) else numbers(column)
