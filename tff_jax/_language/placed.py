"""Shorthands for writing federated computations out of plain JAX functions."""

from collections.abc import Callable

import federated_language as fl

from tff_jax._language.intrinsics import federated_broadcast, federated_map, federated_value
from tff_jax._language.tracing import tracer
from tff_jax._language.tracing.decorators import jax_computation
from tff_jax._support.aliases import Placed, Tree
from tff_jax_executor import api
from tff_jax_proto import structs


def apply(function: Callable[..., Tree], first: Placed, *others: Placed | Tree) -> Placed:
    """Runs a JAX function at the place of its first argument: at the server, or at each client.

    The other arguments are brought there. One at the server is broadcast, and a constant is placed.
    """
    if not others:
        return federated_map(jax_computation(function), first)
    place = first.type_signature.placement
    return federated_map(jax_computation(function), (first, *(_at(place, x) for x in others)))


def _at(place: fl.framework.PlacementLiteral, value: Placed | Tree) -> Placed:
    """Brings a value to `place`."""
    if not isinstance(value, fl.Value):
        return federated_value(value, place)
    return value if value.type_signature.placement is place else federated_broadcast(value)


def zeros(type_spec: fl.Type) -> Tree:
    """A zero of `type_spec`, or of its member, in its Python containers."""
    member = structs.member(type_spec)
    return tracer.build(member, list(map(api.zeros, structs.leaf_types(member))))
