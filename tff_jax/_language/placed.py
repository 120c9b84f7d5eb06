"""Shorthands for writing federated computations out of plain JAX functions."""

from collections.abc import Callable
from typing import Any

import federated_language as fl

from tff_jax._language.decorators import jax_computation
from tff_jax._language.intrinsics import federated_broadcast, federated_map, federated_value


def apply(function: Callable[..., Any], first: Any, *others: Any) -> fl.Value:
    """`function` of placed values, where `first` is. Values from the server are broadcast."""
    if not others:
        return federated_map(jax_computation(function), first)
    place = first.type_signature.placement
    return federated_map(jax_computation(function), (first, *(_at(place, x) for x in others)))


def _at(place: Any, value: Any) -> fl.Value:
    if not isinstance(value, fl.Value):
        return federated_value(value, place)
    return value if value.type_signature.placement is place else federated_broadcast(value)
