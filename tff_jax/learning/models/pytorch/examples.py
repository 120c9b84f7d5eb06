"""Follows a batch's examples through a graph, so that its statistics can leave out the padding.

A short batch is padded to the full size, and a mask says which examples are real. A module knows
nothing of that mask, and may move the batch's axis or fold other axes into it before it takes a
mean. So this works out, for each node, where the examples lie.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch.fx import Node

from tff_jax.learning.models.pytorch.backward import name_of
from tff_jax.learning.models.pytorch.context import Sizes

_RESHAPES = "_unsafe_view reshape squeeze unsqueeze view".split()
_REDUCTIONS = """amax amin any argmax argmin max mean min prod select sum linalg_vector_norm std
    std_mean var var_mean""".split()
_PRODUCTS = "addmm", "bmm", "mm"
_UNMASKED_SUMS = "_log_softmax", "_softmax", "linalg_vector_norm", "prod", "sum"


class Axis(NamedTuple):
    """Where the examples lie in a tensor.

    Along the axis at `place`, each example fills `run` positions in a row. After the last example,
    the whole batch may repeat.
    """

    place: int
    run: int = 1


class Tracker:
    """Knows the `Axis` of each node that it has been shown, in the graph's order."""

    def __init__(self, mask: jax.Array) -> None:
        self._mask = mask
        self._batch_size = len(mask)
        # It has each node that depends on the inputs, with `None` if the examples can't be found.
        self._axes: dict[Node, Axis | None] = {}

    def start(self, node: Node) -> None:
        """Notes an input, whose examples are on its first axis. A batch of one has no padding."""
        if self._batch_size > 1:
            self._axes[node] = Axis(0)

    def follow(self, node: Node) -> None:
        """Notes where an operator puts the examples, going by the first source that shows it."""
        sources = [source for source in node.all_input_nodes if source in self._axes]
        if sources and _shape(node) is not None:
            moved = (self._moved(node, source) for source in sources)
            self._axes[node] = next(filter(None, moved), None)

    def real(self, node: Node, axes: Sizes) -> jax.Array | None:
        """As `Context.real`, for this node."""
        source = node.args[0]
        axis = self._axes.get(source)
        if axis is None and source in self._axes and "batch_norm" in name_of(node.target):
            raise NotImplementedError(
                "a batch norm where it can't tell the examples from a short batch's padding"
            )
        if axis is None or axis.place not in axes:
            return None
        shape = _shape(source)
        example_at = np.arange(shape[axis.place]) // axis.run % self._batch_size
        later_axes = len(shape) - axis.place - 1
        return self._mask[example_at].reshape(-1, *[1] * later_axes)

    def mixes(self, node: Node) -> bool:
        """Whether an operator adds examples up without leaving out the padding."""
        name = name_of(node.target)
        if name in _PRODUCTS:
            left, right = node.args[-2:]
            summed_axes = {left: len(_shape(left)) - 1, right: len(_shape(right)) - 2}
            return any(self._lies_along(x, place) for x, place in summed_axes.items())
        if name not in _UNMASKED_SUMS:
            return False
        axis = self._axes.get(node.all_input_nodes[0])
        return axis is not None and axis.place in _reduced(node)

    def _lies_along(self, node: Node, place: int) -> bool:
        axis = self._axes.get(node)
        return axis is not None and axis.place == place

    def _moved(self, node: Node, source: Node) -> Axis | None:
        """Where the examples of `source` lie in the result of `node`, if that can be told."""
        axis = self._axes[source]
        if axis is None:
            return None
        name = name_of(node.target)
        old_shape = _shape(source)
        new_shape = _shape(node)
        if name in _RESHAPES and math.prod(old_shape) == math.prod(new_shape):
            return self._reshaped(axis, old_shape, new_shape)

        place = axis.place
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        if name == "permute":
            place = [each % len(old_shape) for each in node.args[1]].index(place)
        elif name in _REDUCTIONS:
            reduced = _reduced(node)
            if place in reduced:
                return None
            if len(new_shape) < len(old_shape):  # The reduced axes are gone.
                place -= sum(each < place for each in reduced)
        elif name in _PRODUCTS and self.mixes(node):
            return None
        elif name in ("expand", "repeat") or is_pointwise:  # They add any new axes in front.
            place += len(new_shape) - len(old_shape)

        # The axis must keep its length, unless whole batches are stacked along it.
        if place >= len(new_shape):
            return None
        is_kept = name in ("cat", "repeat") or new_shape[place] == old_shape[axis.place]
        has_whole_batches = new_shape[place] % (axis.run * self._batch_size) == 0
        return Axis(place, axis.run) if is_kept and has_whole_batches else None

    def _reshaped(self, axis: Axis, old_shape: Sizes, new_shape: Sizes) -> Axis | None:
        """Finds the first new axis along which whole examples follow one another."""
        example_stride = axis.run * math.prod(old_shape[axis.place + 1 :])  # In elements.
        if example_stride == 0:
            return None
        for place, size in enumerate(new_shape):
            stride = math.prod(new_shape[place + 1 :])
            if stride and example_stride % stride == 0:
                run = example_stride // stride
                if size % (run * self._batch_size) == 0:
                    return Axis(place, run)
        return None


def _shape(node: Node) -> Any:
    """The shape of a node's first result, or `None` if that is no tensor."""
    result = node.meta.get("val")
    return getattr(result[0] if isinstance(result, tuple | list) else result, "shape", None)


def _reduced(node: Node) -> Sequence[int]:
    """The axes that a reduction or a softmax works along."""
    rank = len(_shape(node.args[0]))
    position = 2 if "norm" in name_of(node.target) else 1  # A norm takes its order before `dim`.
    dim = node.args[position] if len(node.args) > position else None
    chosen = [dim] if isinstance(dim, int) else dim or range(rank)
    return [axis % rank for axis in chosen]
