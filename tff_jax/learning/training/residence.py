"""Keeps a run's state on the device from round to round, and fetches it for those who read it."""

import contextlib

import jax
import numpy as np

from tff_jax._language.running import contexts
from tff_jax._support.aliases import Tree
from tff_jax.learning.algorithms.records import State
from tff_jax_executor import api


class DeviceState:
    """For the context that is current when it is made. One of another library is left to itself."""

    def __init__(self, usual_cohort: int | None) -> None:
        context = contexts.current()
        self.keeping: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        self._fetches = self._is_on_host = False
        if isinstance(context, contexts.LocalContext):
            runtime = contexts.current_runtime()
            self.keeping = contexts.LocalContext(runtime.for_rounds(usual_cohort))
            self._fetches = not runtime.keep_on_device
            self._is_on_host = self._fetches and runtime.target.is_cpu

    def fetched(self, state: State) -> State:
        """As a call in the user's context would give it."""
        return jax.tree.map(_copy, state) if self._fetches else state

    def lent(self, state: State, before: State) -> State:
        """The state for a callback. On an accelerator, it fetches only the arrays that it reads.

        On the CPU it has NumPy arrays: copies, or views of what is the same as `before` the round.
        """
        if not self._is_on_host:
            return state
        unchanged = set(map(id, jax.tree.leaves(before)))
        return jax.tree.map(lambda x: _view(x) if id(x) in unchanged else _copy(x), state)

    def returned(self, lent: State, state: State) -> State:
        """`state`, with whatever a callback changed in the one that it was lent."""
        if lent is state:
            return state
        return jax.tree.map(lambda new, old: old if _is_same(new, old) else new, lent, state)


def _view(leaf: Tree) -> Tree:
    return leaf if api.is_prng_key(leaf) or api.held.of(leaf) else np.asarray(leaf)[()]


def _copy(leaf: Tree) -> Tree:
    return leaf if api.is_prng_key(leaf) or api.held.of(leaf) else np.array(leaf)[()]


def _is_same(new: Tree, old: Tree) -> bool:
    if new is old or api.is_prng_key(old):
        return new is old
    new, old = np.asarray(new), np.asarray(old)
    is_view = new.__array_interface__ == old.__array_interface__
    return is_view or (new.dtype == old.dtype and np.array_equal(new, old))
