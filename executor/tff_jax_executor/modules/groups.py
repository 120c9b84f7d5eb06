"""Control flow for a group of clients that `vmap` runs in step.

Left to itself, `vmap` takes every branch for every client, and keeps stepping a client whose loop
has ended. It throws those results away, but a loop on such values may never end. So the functions
here take `active`: whether this client's result counts. At least one client of a group is always
active, which makes a loop safe if it is the same for all. Where clients are not vectorized,
`active` is `None`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend import core

Active = jax.Array | np.bool_ | None
Tensors = list[Any]

_ONE_BY_ONE = "one client at a time: "


@custom_vmap
def largest(value: Any) -> Any:
    """Returns the largest `value` in the group, as one value that its clients share."""
    return value


@largest.def_vmap
def _largest_of_group(size: int, varies: Sequence[bool], value: Any) -> tuple[Any, bool]:
    return value.max(axis=0) if varies[0] else value, False


@custom_vmap
def _proceeds(condition: Any, active: Any) -> Any:
    """Whether a client takes another step of a loop. In a group, only an active one does."""
    return condition


@_proceeds.def_vmap
def _group_proceeds(size: int, varies: Sequence[bool], condition: Any, active: Any) -> Any:
    """A shared condition stays shared, so that its loop selects nothing."""
    return condition & active if varies[0] else condition, varies[0]


def while_loop(
    condition: Callable[[Tensors, Active], Any],
    body: Callable[[Tensors, Active], Tensors],
    state: Tensors,
    active: Active,
) -> Tensors:
    """Runs `lax.while_loop`, and tells the condition and the body whether the client is active."""
    if active is None:
        return lax.while_loop(lambda s: condition(s, None), lambda s: body(s, None), state)
    return lax.while_loop(
        lambda s: _proceeds(condition(s, active), active),
        lambda s: body(s, active & condition(s, active)),
        state,
    )


def switch(
    index: Any,
    branches: Sequence[Callable[[Active], Tensors]],
    like: Tensors,
    active: Active,
    *,
    cheap: bool = False,
) -> Tensors:
    """Takes the branch at `index`, which is in range. `like` has the shapes of its results.

    A group skips a branch that none of its clients takes, unless the branches are `cheap`: they
    hold no loop, and cost less than finding out.
    """
    if active is None:
        return lax.switch(index, [lambda branch=branch: branch(None) for branch in branches])

    def take(number: int, others: Tensors) -> Tensors:
        chosen = index == np.int32(number)

        def run() -> Tensors:
            results = branches[number](active & chosen)
            return [lax.select(chosen, new, old) for new, old in zip(results, others)]

        return run() if cheap else lax.cond(largest(active & chosen), run, lambda: others)

    results = like
    for number in range(len(branches)):
        results = take(number, results)
    return results


def one_by_one(
    name: str,
    function: Callable[..., Tensors],
    arguments: Sequence[Any],
    varies: Sequence[bool],
    active: Any = None,
) -> Tensors:
    """Stacks `function`'s results for each client. The arguments that vary are stacked too.

    With `active`, a flag for each client, the others get zeros.
    """

    def client(own: Any) -> Tensors:
        slices, is_active = own
        mine = [shared if x is None else x for x, shared in zip(slices, arguments)]
        if is_active is None:
            return function(*mine)
        shapes = jax.eval_shape(function, *mine)
        zeros = [jnp.zeros(shape.shape, shape.dtype) for shape in shapes]
        return lax.cond(is_active, lambda: function(*mine), lambda: zeros)

    stacked = [x if own else None for x, own in zip(arguments, varies)]
    return marked_as_looped(name, lambda: lax.map(client, (stacked, active)))


def marked_as_looped(name: str, loop: Callable[[], Tensors]) -> Tensors:
    """Calls `loop`, which goes over a group's clients, so that `looped` finds it by `name`."""

    def marked() -> Tensors:
        return loop()

    marked.__name__ = _ONE_BY_ONE + name
    return jax.jit(marked)()


def looped(jaxpr: core.Jaxpr) -> Iterator[str]:
    """Names what a traced group still does for one client at a time."""
    for equation in jaxpr.eqns:
        name = str(equation.params.get("name"))
        if name.startswith(_ONE_BY_ONE):
            yield name.removeprefix(_ONE_BY_ONE)
        for inner in core.jaxprs_in_params(equation.params):
            yield from looped(inner)
