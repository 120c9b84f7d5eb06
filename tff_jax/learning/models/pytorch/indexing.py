"""PyTorch's operators that pick, place and reorder elements, in JAX."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tff_jax.learning.models.pytorch.context import Context, Result, Rules, Sizes


def _embedding(
    table: Array, indexes: Array, padding_idx: int = -1, scale_grad_by_freq: bool = False, *_: Any
) -> Result:
    """The padding's row gets no gradient. An index out of range gives NaN."""
    if scale_grad_by_freq:
        raise NotImplementedError("an embedding with scale_grad_by_freq")
    rows = table.at[indexes].get(mode="fill", wrap_negative_indices=False)
    return jnp.where((indexes == padding_idx)[..., None], lax.stop_gradient(rows), rows)


def _concatenate(parts: list[Array], dim: int = 0) -> Result:
    """PyTorch skips a part of the shape [0], whatever the rank of the others."""
    return jnp.concatenate([part for part in parts if part.shape != (0,)] or parts, dim)


def _slice(x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Result:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return lax.slice_in_dim(x, start, max(start, end), step, dim % x.ndim)


def _pad(x: Array, widths: Sizes, value: Any = 0) -> Result:
    """PyTorch gives the widths before and after each axis, starting from the last axis."""
    padded = [(before, after, 0) for before, after in zip(widths[::2], widths[1::2])]
    unpadded = [(0, 0, 0)] * (x.ndim - len(padded))
    return lax.pad(x, jnp.asarray(value, x.dtype), unpadded + padded[::-1])


def _numpy_index(indexes: list[Array | None]) -> tuple[Any, ...]:
    """Turns PyTorch's list of indexes, with `None` for a whole axis, into NumPy's tuple."""
    if any(index is not None and index.dtype == bool for index in indexes):
        raise NotImplementedError("indexing by a mask; torch.where does it with fixed shapes")
    return tuple(slice(None) if index is None else index for index in indexes)


def _index_put(x: Array, indexes: list[Any], values: Array, accumulate: bool = False) -> Result:
    *leading, last = indexes
    if last.dtype == bool and values.size == 1 and all(index is None for index in leading):
        # `x[mask] = number` is the one use of a mask whose shapes don't depend on the data.
        later_axes = x.ndim - len(leading) - last.ndim
        mask = last.reshape(*last.shape, *[1] * later_axes)
        return jnp.where(mask, values.reshape(()) + (x if accumulate else 0), x)
    places = x.at[_numpy_index(indexes)]
    values = values.astype(x.dtype)
    return places.add(values) if accumulate else places.set(values)


def _along(dim: int, index: Array) -> tuple[Any, ...]:
    """The places that `gather` reads and `scatter` writes."""
    places: list[Any] = list(np.indices(index.shape, np.int32, sparse=True))
    places[dim] = index
    return tuple(places)


def _gather(x: Array, dim: int, index: Array, **_: Any) -> Result:
    x, index = jnp.atleast_1d(x, index)
    return x.at[_along(dim, index)].get(mode="fill")


def _scatter(method: str) -> Callable[..., Result]:
    """Makes a rule that scatters with that method of `x.at[...]`: "set" or "add"."""

    def rule(x: Array, dim: int, index: Array, source: Any, reduce: Any = None) -> Result:
        if reduce:
            raise NotImplementedError("scatter with reduce=")
        x, index = jnp.atleast_1d(x, index)
        source = jnp.asarray(source, x.dtype)
        if source.ndim:  # It may be larger than the index, and the rest is unused.
            source = source[tuple(slice(size) for size in index.shape)]
        return getattr(x.at[_along(dim, index)], method)(source)

    return rule


def _slice_scatter(
    x: Array, part: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Result:
    index = [slice(None)] * (dim % x.ndim) + [slice(start, end, step)]
    return x.at[tuple(index)].set(part.astype(x.dtype))


def _sort(x: Array, dim: int = -1, descending: bool = False, stable: Any = None) -> Result:
    x = jnp.atleast_1d(x)
    order = jnp.argsort(lax.stop_gradient(x), dim, descending=descending)
    return jnp.take_along_axis(x, order, dim), order


def _top_k(x: Array, k: int, dim: int = -1, largest: bool = True, *_: Any) -> Result:
    values, order = _sort(x, dim, descending=largest)
    return _slice(values, dim, 0, k), _slice(order, dim, 0, k)


def _unfold(x: Array, dim: int, size: int, step: int) -> Result:
    """Sliding windows along an axis, with each window's elements on a new last axis."""
    x = jnp.atleast_1d(x)
    dim %= x.ndim
    starts = np.arange(0, x.shape[dim] - size + 1, step)
    windows = jnp.take(x, starts[:, None] + np.arange(size), dim)
    return jnp.moveaxis(windows, dim + 1, -1)


def _strided(context: Context, x: Array, sizes: Sizes, strides: Sizes, start: Any = None) -> Result:
    """`as_strided` reads a tensor's storage. That works only if `x` is the whole of it."""
    source = context.node.args[0].meta["val"]
    storage_order = sorted(range(x.ndim), key=source.stride, reverse=True)
    places: Any = sum(i * stride for i, stride in zip(np.indices(sizes, sparse=True), strides))
    if start is not None:
        places += start - source.storage_offset()

    innermost_first = storage_order[::-1]
    dense_strides = np.cumprod([1, *(x.shape[axis] for axis in innermost_first)])
    is_dense = all(
        x.shape[axis] == 1 or source.stride(axis) == stride
        for axis, stride in zip(innermost_first, dense_strides)
    )
    is_inside = np.min(places, initial=0) >= 0 and np.max(places, initial=0) < x.size
    if not (is_dense and is_inside):
        raise NotImplementedError("as_strided on a part of a tensor")
    return x.transpose(storage_order).ravel()[places]


PLAIN: Rules = {
    "cat": _concatenate,
    "constant_pad_nd": _pad,
    "diagonal": jnp.diagonal,
    "embedding": _embedding,
    "flip": jnp.flip,
    "gather": _gather,
    "index": lambda x, indexes: x.at[_numpy_index(indexes)].get(mode="fill"),
    "index_put": _index_put,
    "index_select": lambda x, dim, index: jnp.take(jnp.atleast_1d(x), index, dim),
    "permute": jnp.transpose,
    "repeat": jnp.tile,
    "scatter": _scatter("set"),
    "scatter_add": _scatter("add"),
    "select": lambda x, dim, index: lax.index_in_dim(x, index, dim % x.ndim),
    "slice": _slice,
    "slice_scatter": _slice_scatter,
    "sort": _sort,
    "split_with_sizes": lambda x, sizes, dim=0: jnp.split(x, np.cumsum(sizes)[:-1], dim),
    "topk": _top_k,
    "unfold": _unfold,
}

IN_CONTEXT: Rules = {"as_strided": _strided}
