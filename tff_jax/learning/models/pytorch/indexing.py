"""PyTorch's operators that pick, place and reorder elements, in JAX."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tff_jax.learning.models.pytorch.context import Context, Result, Rules, Sizes


def _embedding(
    table: Array, indexes: Array, padding: int = -1, scaled: bool = False, *_: Any
) -> Result:
    if scaled:
        raise NotImplementedError("an embedding with scale_grad_by_freq")
    rows = table.at[indexes].get(mode="fill", wrap_negative_indices=False)
    return jnp.where((indexes == padding)[..., None], lax.stop_gradient(rows), rows)


def _slice(x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Result:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return lax.slice_in_dim(x, start, max(start, end), step, dim % x.ndim)


def _pad(x: Array, widths: Sizes, value: Any = 0) -> Result:
    pairs = [(widths[i], widths[i + 1], 0) for i in range(0, len(widths), 2)][::-1]
    return lax.pad(x, jnp.asarray(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(pairs)) + pairs)


def _places(indexes: list[Array | None]) -> tuple[Any, ...]:
    if any(index is not None and index.dtype == bool for index in indexes):
        raise NotImplementedError("indexing by a mask; torch.where does it with fixed shapes")
    return tuple(slice(None) if index is None else index for index in indexes)


def _index_put(x: Array, indexes: list[Any], values: Array, accumulate: bool = False) -> Result:
    *lead, mask = indexes
    if mask.dtype == bool and values.size == 1 and all(index is None for index in lead):
        mask = mask.reshape(*mask.shape, *[1] * (x.ndim - len(lead) - mask.ndim))
        return jnp.where(mask, values.reshape(()) + (x if accumulate else 0), x)
    at, values = x.at[_places(indexes)], values.astype(x.dtype)
    return at.add(values) if accumulate else at.set(values)


def _along(dim: int, index: Array) -> tuple[Any, ...]:
    """The places that `gather` reads and `scatter` writes."""
    places: list[Any] = list(np.indices(index.shape, np.int32, sparse=True))
    places[dim] = index
    return tuple(places)


def _gather(x: Array, dim: int, index: Array, **_: Any) -> Result:
    x, index = jnp.atleast_1d(x, index)
    return x.at[_along(dim, index)].get(mode="fill")


def _scatter(how: str) -> Callable[..., Result]:
    def scatter(x: Array, dim: int, index: Array, source: Any, reduce: Any = None) -> Result:
        if reduce:
            raise NotImplementedError("scatter with reduce=")
        x, index, source = *jnp.atleast_1d(x, index), jnp.asarray(source, x.dtype)
        source = source[tuple(map(slice, index.shape))] if source.ndim else source
        return getattr(x.at[_along(dim, index)], how)(source)

    return scatter


def _slice_scatter(
    x: Array, part: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Result:
    return x.at[(*[slice(None)] * (dim % x.ndim), slice(start, end, step))].set(
        part.astype(x.dtype)
    )


def _sort(x: Array, dim: int = -1, descending: bool = False, stable: Any = None) -> Result:
    x = jnp.atleast_1d(x)
    order = jnp.argsort(lax.stop_gradient(x), dim, descending=descending)
    return jnp.take_along_axis(x, order, dim), order


def _top_k(x: Array, k: int, dim: int = -1, largest: bool = True, *_: Any) -> Result:
    return tuple(_slice(each, dim, 0, k) for each in _sort(x, dim, largest))


def _unfold(x: Array, dim: int, size: int, step: int) -> Result:
    dim %= (x := jnp.atleast_1d(x)).ndim
    places = np.arange(0, x.shape[dim] - size + 1, step)[:, None] + np.arange(size)
    return jnp.moveaxis(jnp.take(x, places, dim), dim + 1, -1)


def _strided(context: Context, x: Array, sizes: Sizes, strides: Sizes, start: Any = None) -> Result:
    source = context.node.args[0].meta["val"]
    order = sorted(range(x.ndim), key=source.stride, reverse=True)
    places: Any = sum(i * s for i, s in zip(np.indices(sizes, sparse=True), strides))
    places += 0 if start is None else start - source.storage_offset()
    dense = np.cumprod([1, *(x.shape[axis] for axis in order[::-1])])
    is_dense = all(x.shape[a] == 1 or source.stride(a) == s for a, s in zip(order[::-1], dense))
    if not is_dense or not 0 <= np.min(places, initial=0) <= np.max(places, initial=0) < x.size:
        raise NotImplementedError("as_strided on a part of a tensor")
    return x.transpose(order).ravel()[places]


PLAIN: Rules = {
    "cat": lambda parts, dim=0: jnp.concatenate(
        [p for p in parts if p.shape != (0,)] or parts, dim
    ),
    "constant_pad_nd": _pad,
    "diagonal": jnp.diagonal,
    "embedding": _embedding,
    "flip": jnp.flip,
    "gather": _gather,
    "index": lambda x, indexes: x.at[_places(indexes)].get(mode="fill"),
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
