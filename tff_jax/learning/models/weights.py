"""A model's weights by their roles, and how its trees are taken apart by name and put together."""

import fnmatch
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from tff_jax._support import checks, trees
from tff_jax._support.aliases import ModelState, Params, Tree
from tff_jax_executor import api
from tff_jax_executor.api import held

Selector = str | Iterable[str] | Callable[[str], bool] | None


class Weights(NamedTuple):
    """Each field has the shape of the model's parameters or state, with `None` for the rest."""

    params: Params = None  # Those that are trained.
    frozen: Params = None
    state: ModelState = None


class Personal(NamedTuple):
    """As an algorithm's part of a client's memory, parameters that stand for the server's."""

    personal: Params


def personal_in(memory: Tree) -> Params:
    """`None` if it has none."""
    own = getattr(memory, "client", None)
    return own.personal if isinstance(own, Personal) else None


def joined(shared: Weights, local: Weights) -> tuple[Params, ModelState]:
    """The parameters and the state, whole, as the model takes them."""
    return _merge(shared.params, shared.frozen, local.params), _merge(shared.state, local.state)


def owned(weights: Weights) -> Weights:
    """Copies of the caller's arrays. Frozen ones are held, if they are large together."""

    def copy(x: Tree) -> Tree:
        return x if api.is_prng_key(x) else np.array(x)

    def hold(x: Tree) -> Tree:
        return x if api.is_prng_key(x) else held.hold(x)

    size = trees.size_in_bytes(weights.frozen)
    frozen = jax.tree.map(hold if size >= held.LEAST_BYTES else copy, weights.frozen)
    return jax.tree.map(copy, weights._replace(frozen=None))._replace(frozen=frozen)


def held_like(first: Weights, given: Weights) -> Weights:
    """`given`, whose frozen weights are held again if they were copied, as by storing them."""

    def again(known: Tree, x: Tree) -> Tree:
        return held.reusing(known, x) if held.of(known) and isinstance(x, np.ndarray) else x

    is_alike = len({jax.tree.structure(each.frozen) for each in (first, given)}) == 1
    if not (is_alike and any(map(held.of, jax.tree.leaves(first.frozen)))):
        return given
    return given._replace(frozen=jax.tree.map(again, first.frozen, given.frozen))


def weights_in(holder: Tree) -> Weights:
    """Those of a state or a memory, which is a dict if a loaded computation gave it."""
    return holder["weights"] if isinstance(holder, Mapping) else holder.weights


def named_leaves(tree: Tree) -> dict[str, Any]:
    """The arrays of a tree by their paths, such as `Dense_0/kernel`."""
    return {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def name_of(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def predicate(option: str, selector: Selector, names: list[str]) -> Callable[[str], bool]:
    if callable(selector):
        return selector
    chosen: set[str] = set()
    for pattern in [selector] if isinstance(selector, str) else selector or ():
        forms = pattern, f"{pattern}/*", f"{pattern}.*"  # A layer's name takes all that it holds.
        found = [n for n in names if any(fnmatch.fnmatchcase(n, form) for form in forms)]
        if not found:
            raise ValueError(
                f"{option}={pattern!r} matches no weight of the model. "
                + checks.choices(pattern, names)
            )
        chosen.update(found)
    return chosen.__contains__


def frozen_state(
    params: Params, statistics: dict[str, str], is_frozen: Callable[[str], bool], by_name: bool
) -> dict[str, str]:
    """Those of `statistics` whose layer is frozen, each with that layer's name.

    A layer is frozen if all its parameters are; one without any goes by the layer around it. With
    `by_name`, a statistic that `is_frozen` chooses counts too.
    """
    is_whole: dict[str, bool] = {}
    for name in named_leaves(params) if statistics else ():
        for layer in _layers(name):
            is_whole[layer] = is_whole.get(layer, True) and is_frozen(name)

    def stays(name: str, alias: str) -> bool:
        nearest = next((is_whole[layer] for layer in _layers(alias) if layer in is_whole), False)
        return nearest or (by_name and (is_frozen(name) or is_frozen(alias)))

    return {name: _layers(alias)[0] for name, alias in statistics.items() if stays(name, alias)}


def _layers(name: str) -> list[str]:
    """Those that hold it, from the innermost to the whole model, which has no name."""
    return [name[:end] for end in reversed(range(len(name))) if name[end] in "/."] + [""]


def updated(whole: Tree, part: Tree) -> Tree:
    """`whole`, with the leaves that `part` has in place of its own."""
    return _merge(part, whole)


def partition(tree: Tree, chosen: Callable[[str, jax.Array], bool]) -> tuple[Tree, Tree]:
    """The leaves that are chosen, and the others. A part with no leaves is `None`."""
    taken = jax.tree.map_with_path(lambda path, x: x if chosen(name_of(path), x) else None, tree)
    left = jax.tree.map_with_path(lambda path, x: None if chosen(name_of(path), x) else x, tree)
    return taken if jax.tree.leaves(taken) else None, left if jax.tree.leaves(left) else None


def like(part: Tree, whole: Tree) -> Tree:
    """The leaves of `whole` that `part` has."""
    return jax.tree.map(lambda x, y: None if x is None else y, part, whole, is_leaf=_is_none)


def _merge(*parts: Tree) -> Tree:
    def first(*leaves: Tree) -> Tree:
        return next((x for x in leaves if x is not None), None)

    given = [part for part in parts if part is not None] or [None]
    return jax.tree.map(first, *given, is_leaf=_is_none)


def _is_none(x: object) -> bool:
    return x is None
