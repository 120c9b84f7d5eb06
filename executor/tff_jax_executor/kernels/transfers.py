"""Sends a chunk's many small arrays of indexes to an accelerator as one."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

_MAX_BYTES = 4 << 20  # Copying a larger array costs more than a transfer of its own.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bundle:
    """A pytree whose small integer and boolean arrays on the host are joined in `words`."""

    words: Any  # One flat array of int32.
    others: list[Any]  # The remaining leaves, in order.
    structure: Any = dataclasses.field(metadata={"static": True})
    # For each leaf its start in `words`, its shape and its dtype, or `None` if it is in `others`.
    places: tuple[Any, ...] = dataclasses.field(metadata={"static": True})


def bundle(tree: Any) -> Bundle:
    """Joins the small arrays of `tree`. One that is in it twice is sent once."""
    leaves, structure = jax.tree.flatten(tree)
    small = {id(leaf): leaf for leaf in leaves if _is_small(leaf)}
    starts = np.cumsum([0, *(leaf.size for leaf in small.values())]).tolist()
    places = {id(x): (start, x.shape, x.dtype) for x, start in zip(small.values(), starts)}
    words = np.concatenate([leaf.ravel() for leaf in small.values()], dtype=np.int32)
    others = [leaf for leaf in leaves if id(leaf) not in small]
    return Bundle(words, others, structure, tuple(places.get(id(leaf)) for leaf in leaves))


def unbundle(sent: Any) -> Any:
    """Returns the tree that a `Bundle` stands for. Anything else is returned as it is."""
    if not isinstance(sent, Bundle):
        return sent

    def cut(start: int, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        return sent.words[start : start + math.prod(shape)].reshape(shape).astype(dtype)

    others = iter(sent.others)
    return sent.structure.unflatten(cut(*place) if place else next(others) for place in sent.places)


def _is_small(leaf: Any) -> bool:
    is_on_host = isinstance(leaf, np.ndarray | np.generic)
    return is_on_host and leaf.dtype in (np.int32, np.bool_) and leaf.nbytes <= _MAX_BYTES
