"""Estimates what a group of clients will need from its jaxpr, without compiling it."""

import collections
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.extend import core

from tff_jax_executor.modules import groups

# XLA gives these no memory of their own: whatever reads one reads its operand.
_VIEWS = frozenset(
    "broadcast_in_dim convert_element_type iota pad reshape rev slice split squeeze transpose "
    "unstack".split()
)


class Footprint(NamedTuple):
    """What tracing a vectorized group showed."""

    bytes: int = 0  # The peak of its working memory.
    looped: tuple[str, ...] = ()  # The operations that still run for one client at a time.
    refusal: str | None = None  # Why the clients can't be vectorized at all, if they can't.


def traced(jitted: jax.stages.Wrapped, *arguments: Any) -> Footprint:
    """Traces a kernel, and returns the footprint of its largest client stage.

    Only the memory of the jitted function `client` counts, which holds all that grows with a group.
    """
    try:
        kernel = jitted.trace(*arguments).jaxpr.jaxpr
    except NotImplementedError as error:
        return Footprint(refusal=str(error).partition("\n")[0])
    largest = max(map(peak_bytes, _calls(kernel, "client")))
    return Footprint(largest, tuple(dict.fromkeys(groups.looped(kernel))))


def _calls(jaxpr: core.Jaxpr, name: str) -> Iterator[core.Jaxpr]:
    """Yields the jaxpr of each call of the jitted function `name`, at any depth."""
    for equation in jaxpr.eqns:
        for inner in core.jaxprs_in_params(equation.params):
            if equation.params.get("name") == name:
                yield inner
            else:
                yield from _calls(inner, name)


def peak_bytes(jaxpr: core.Jaxpr) -> int:
    """Returns the most bytes that are live at once, not counting the arguments.

    XLA's fusion makes the true peak lower.
    """
    last_use = _last_uses(jaxpr)
    freed: collections.Counter[int] = collections.Counter()
    for var, step in last_use.items():
        freed[step] += _bytes(var)
    live = 0
    peak = 0
    for step, equation in enumerate(jaxpr.eqns):
        made = sum(_bytes(var) for var in equation.outvars if var in last_use)
        inside = max(map(peak_bytes, core.jaxprs_in_params(equation.params)), default=0)
        # A loop holds its state beside its body's values. A call's results are its body's.
        is_loop = equation.primitive.name in ("while", "scan")
        needed = made + inside if is_loop else max(made, inside)
        peak = max(peak, live + needed)
        live += made - freed[step]
    return peak


def _last_uses(jaxpr: core.Jaxpr) -> dict[Any, int]:
    """Returns the index of the last equation that needs each variable that owns memory."""
    # The variables whose memory each value uses: its own, or for a view those of its operands.
    owners: dict[Any, list[Any]] = collections.defaultdict(list)
    last_use = {}
    for step, equation in enumerate(jaxpr.eqns):
        read = [owner for var in _variables(equation.invars) for owner in owners[var]]
        last_use.update(dict.fromkeys(read, step))
        for var in equation.outvars:
            if equation.primitive.name in _VIEWS:
                owners[var] = read
            else:
                owners[var] = [var]
                last_use[var] = step
    for var in _variables(jaxpr.outvars):
        last_use.update(dict.fromkeys(owners[var], len(jaxpr.eqns)))
    return last_use


def _variables(atoms: Any) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _bytes(var: Any) -> int:
    return math.prod(var.aval.shape) * var.aval.dtype.itemsize
