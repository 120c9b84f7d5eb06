"""What a traced group of clients will need, found without compiling it."""

import collections
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend import core

from tff_jax_executor.modules import groups

# XLA gives these no memory of their own: whatever reads one reads its operand.
_VIEWS = frozenset(
    "broadcast_in_dim convert_element_type iota pad reshape rev slice split squeeze transpose "
    "unstack".split()
)


class Footprint(NamedTuple):
    bytes: int = 0  # Of working memory, at its peak.
    looped: tuple[str, ...] = ()  # What still runs for one client at a time.
    refusal: str | None = None  # Why the clients can't be vectorized at all.


def of(stage: core.Jaxpr, name: str) -> Footprint:
    """The memory is that of the function `name`, which holds all that grows with the group."""
    (group,) = _calls(stage, name)
    return Footprint(peak_bytes(group), tuple(dict.fromkeys(groups.looped(stage))))


def _calls(jaxpr: core.Jaxpr, name: str) -> Iterator[core.Jaxpr]:
    for equation in jaxpr.eqns:
        for inner in core.jaxprs_in_params(equation.params):
            yield from [inner] if equation.params.get("name") == name else _calls(inner, name)


def peak_bytes(jaxpr: core.Jaxpr) -> int:
    """The most that is live at once, beside the arguments. Fusion makes the true peak lower."""
    holders: dict[Any, list[Any]] = collections.defaultdict(list)  # Of each value's memory.
    last_use = {}
    for step, equation in enumerate(jaxpr.eqns):
        read = [holder for var in _variables(equation.invars) for holder in holders[var]]
        is_view = equation.primitive.name in _VIEWS
        holders.update({var: read if is_view else [var] for var in equation.outvars})
        last_use.update(dict.fromkeys(read if is_view else [*read, *equation.outvars], step))
    for var in _variables(jaxpr.outvars):
        last_use.update(dict.fromkeys(holders[var], len(jaxpr.eqns)))

    freed: collections.Counter[int] = collections.Counter()
    for var, step in last_use.items():
        freed[step] += _bytes(var)
    live = peak = 0
    for step, equation in enumerate(jaxpr.eqns):
        made = sum(_bytes(var) for var in equation.outvars if var in last_use)
        inside = max(map(peak_bytes, core.jaxprs_in_params(equation.params)), default=0)
        # A loop holds its state beside its body's values. A call's results are its body's.
        is_loop = equation.primitive.name in ("while", "scan")
        peak = max(peak, live + (made + inside if is_loop else max(made, inside)))
        live += made - freed[step]
    return peak


def _variables(atoms: Any) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _bytes(var: Any) -> int:
    return math.prod(var.aval.shape) * var.aval.dtype.itemsize
