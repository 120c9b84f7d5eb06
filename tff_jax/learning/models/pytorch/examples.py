"""Follows a batch's examples through a graph, so that their statistics leave out its padding."""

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
_REDUCTIONS = "amax amin any argmax argmin max mean min prod select sum".split()
_REDUCTIONS += "linalg_vector_norm std std_mean var var_mean".split()
_PRODUCTS = "addmm", "bmm", "mm"


class Axis(NamedTuple):
    """Along the axis at `place`, each example comes `run` times; then the batch may repeat."""

    place: int
    run: int = 1


class Tracker:
    def __init__(self, mask: jax.Array) -> None:
        self._mask, self._size = mask, len(mask)
        self._axes: dict[Node, Axis | None] = {}  # Of what depends on the inputs. None if lost.

    def start(self, node: Node) -> None:
        if self._size > 1:
            self._axes[node] = Axis(0)

    def follow(self, node: Node) -> None:
        sources = [source for source in node.all_input_nodes if source in self._axes]
        if sources and _shape(node) is not None:
            found = (self._moved(node, source, self._axes[source]) for source in sources)
            self._axes[node] = next(filter(None, found), None)

    def real(self, node: Node, axes: Sizes) -> jax.Array | None:
        """Where the first argument has real examples, if they lie along one of `axes`."""
        source = node.args[0]
        axis, shape = self._axes.get(source), _shape(source)
        if axis is None and source in self._axes and "batch_norm" in name_of(node.target):
            raise NotImplementedError(
                "a batch norm where it can't tell the examples from a short batch's padding"
            )
        if axis is None or axis.place not in axes:
            return None
        owners = np.arange(shape[axis.place]) // axis.run % self._size
        return self._mask[owners].reshape(-1, *[1] * (len(shape) - axis.place - 1))

    def mixes(self, node: Node) -> bool:
        """Whether it adds examples up in a way from which no padding is left out."""
        name, found = name_of(node.target), [self._axes.get(x) for x in node.all_input_nodes]
        if name in _PRODUCTS:
            left, right = node.args[-2:]
            summed = {left: len(_shape(left)) - 1, right: len(_shape(right)) - 2}
            return any((axis := self._axes.get(x)) and axis.place == i for x, i in summed.items())
        is_sum = name in ("_log_softmax", "_softmax", "linalg_vector_norm", "prod", "sum")
        return bool(is_sum and found[0] and found[0].place in _reduced(node))

    def _moved(self, node: Node, source: Node, axis: Axis | None) -> Axis | None:
        name, old, new = name_of(node.target), _shape(source), _shape(node)
        if axis is None or (name in _RESHAPES and math.prod(old) == math.prod(new)):
            return axis and self._reshaped(axis, old, new)
        index = axis.place
        if name == "permute":
            index = [each % len(old) for each in node.args[1]].index(index)
        elif name in _REDUCTIONS:
            if index in _reduced(node):
                return None
            index -= sum(each < index for each in _reduced(node)) * (len(new) < len(old))
        elif name in _PRODUCTS and self.mixes(node):
            return None
        elif name in ("expand", "repeat") or torch.Tag.pointwise in getattr(
            node.target, "tags", ()
        ):
            index += len(new) - len(old)
        is_stacked = name in ("cat", "repeat")
        is_kept = index < len(new) and (is_stacked or new[index] == old[axis.place])
        return (
            Axis(index, axis.run) if is_kept and not new[index] % (axis.run * self._size) else None
        )

    def _reshaped(self, axis: Axis, old: Sizes, new: Sizes) -> Axis | None:
        step = axis.run * math.prod(old[axis.place + 1 :])  # In elements, to the next example.
        for index, size in enumerate(new if step else ()):
            inner = math.prod(new[index + 1 :])
            if inner and step % inner == 0 and size % (step // inner * self._size) == 0:
                return Axis(index, step // inner)
        return None


def _shape(node: Node) -> Any:
    """That of the first result."""
    result = node.meta.get("val")
    return getattr(result[0] if isinstance(result, tuple | list) else result, "shape", None)


def _reduced(node: Node) -> Sequence[int]:
    count, at = len(_shape(node.args[0])), 2 if "norm" in name_of(node.target) else 1
    dim = node.args[at] if len(node.args) > at else None
    chosen = [dim] if isinstance(dim, int) else dim or range(count)
    return [axis % count for axis in chosen]
