"""Keeps a run's state on the device from round to round, and fetches it for those who read it."""

import contextlib

import jax
import numpy as np

from tff_jax._language.running import contexts
from tff_jax._support.aliases import Tree
from tff_jax.learning.algorithms.records import State
from tff_jax_executor import api


class DeviceState:
    """Moves a run's state between the user and the context that is current when this is made.

    If that context is another library's, the state is left as that context gives it.

    Attributes:
        context: A call inside it leaves its results on the device.
        usual_cohort_size: The size for which that context groups clients, if one is known.
    """

    def __init__(self, usual_cohort_size: int | None) -> None:
        self.context: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        self.usual_cohort_size = usual_cohort_size
        self._user_expects_numpy = False
        self._lends_numpy = False
        if isinstance(contexts.current(), contexts.LocalContext):
            runtime = contexts.current_runtime()
            self.context = contexts.LocalContext(runtime.for_rounds(usual_cohort_size))
            self._runtime = runtime
            self._user_expects_numpy = not runtime.keep_on_device
            self._lends_numpy = self._user_expects_numpy and runtime.target.is_cpu

    def as_results(self, state: State) -> State:
        """Returns a state from a pool with JAX's arrays, if the user's context gives those."""
        if self._user_expects_numpy:
            return state
        with jax.enable_x64(True):
            return jax.tree.map(self._runtime.to_device, state)

    def fetch(self, state: State) -> State:
        """Returns the state as a call in the user's own context would give it."""
        return jax.tree.map(_copy, state) if self._user_expects_numpy else state

    def lend(self, state: State, before: State) -> State:
        """Returns the state as a callback gets it.

        On an accelerator the arrays stay there, so only those that the callback reads are fetched.
        On the CPU they are NumPy arrays: copies, or views of those that the round left as they
        were `before` it.
        """
        if not self._lends_numpy:
            return state
        unchanged = {id(leaf) for leaf in jax.tree.leaves(before)}
        return jax.tree.map(lambda x: _view(x) if id(x) in unchanged else _copy(x), state)

    def take_back(self, lent: State, state: State) -> State:
        """Returns `state`, with whatever a callback changed in the one that it was lent."""
        if lent is state:
            return state
        return jax.tree.map(lambda new, old: old if _is_same(new, old) else new, lent, state)


def _stays_as_it_is(leaf: Tree) -> bool:
    """Whether it is a key, which NumPy can't hold, or a large frozen array, which is held once."""
    return bool(api.is_prng_key(leaf) or api.held.of(leaf))


def _view(leaf: Tree) -> Tree:
    return leaf if _stays_as_it_is(leaf) else np.asarray(leaf)[()]


def _copy(leaf: Tree) -> Tree:
    return leaf if _stays_as_it_is(leaf) else np.array(leaf)[()]


def _is_same(new: Tree, old: Tree) -> bool:
    if new is old:
        return True
    if api.is_prng_key(old):
        return False
    new = np.asarray(new)
    old = np.asarray(old)
    is_view = new.__array_interface__ == old.__array_interface__
    return is_view or (new.dtype == old.dtype and np.array_equal(new, old))
