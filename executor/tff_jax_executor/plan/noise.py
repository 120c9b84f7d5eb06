"""The secrets of privacy: a simulation's key, and the noise that the server of real sites draws.

A program marks each with a local computation, by the names in its parameter. One that has `SECRET`
gets bits from the operating system in place of its result. One that has values under another of the
names here, and their `deviation`, gives those values with noise from a key.
"""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.scipy.special import ndtri

from tff_jax_executor.plan.graph import Apply, Env, Op, Tracer, Var, Vars
from tff_jax_proto import structs

INDEPENDENT, CORRELATED = "to_get_gaussian_noise", "to_get_correlated_noise"
SECRET = "to_get_secret_bits"


@dataclasses.dataclass(eq=False)
class Noise(Op):
    """Its inputs are the deviation, the values, and the values with their seeded noise."""

    is_independent: bool

    def trace(self, env: Env, tracer: Tracer) -> Sequence[Any]:
        (deviation, *rest), count = [env[var] for var in self.inputs], len(self.outputs)
        if not tracer.has_secret_noise:
            return rest[count:]
        if not self.is_independent:
            raise ValueError(TREE_REFUSAL)
        return [_noised(x, deviation) for x in rest[:count]]


TREE_REFUSAL = (
    "Tree aggregation's noise follows from a key, and a server of sites keeps none. Use "
    "independent noise: aggregators.gaussian, or leave --tree out."
)


def recognized(type_spec: fl.FunctionType, argument: Vars, result: Vars) -> Op | None:
    if asks_for_secret(type_spec):
        outputs = [Var(result.type_signature)]
        return Apply("secret", [result], outputs, lambda given: [secret(given[0].shape)])
    parameter = type_spec.parameter
    names = [name for name, _ in parameter.items()] if isinstance(parameter, fl.StructType) else []
    marks = [name for name in (INDEPENDENT, CORRELATED) if name in names]
    if not marks or "deviation" not in names:
        return None
    fields, seeded = dict(zip(names, argument)), structs.flatten(result)
    inputs = [fields["deviation"], *structs.flatten(fields[marks[0]]), *seeded]
    return Noise("noise", inputs, [Var(x.type_signature) for x in seeded], marks == [INDEPENDENT])


def asks_for_secret(type_spec: fl.FunctionType) -> bool:
    parameter = type_spec.parameter
    result = type_spec.result
    if not isinstance(parameter, fl.StructType) or not isinstance(result, fl.TensorType):
        return False
    return [name for name, _ in parameter.items()] == [SECRET] and result.dtype == np.uint32


def _noised(x: jax.Array, deviation: jax.Array) -> jax.Array:
    """In float64 until the end, so that the gaps between floats don't give `x` away."""
    normal = _normal(x.shape) + 1j * _normal(x.shape) if jnp.iscomplexobj(x) else _normal(x.shape)
    return (x.astype(normal.dtype) + deviation.astype(np.float64) * normal).astype(x.dtype)


def _normal(shape: tuple[int, ...]) -> jax.Array:
    # In halves, since a callback may run on a thread that has 64 bits turned off.
    steps = jax.lax.bitcast_convert_type(secret((*shape, 2)), np.uint64) >> 12
    return ndtri((steps.astype(np.float64) + 0.5) * 2.0**-52)


def secret(shape: tuple[int, ...]) -> jax.Array:
    """Words of 32 bits from the operating system, which are new each time that the code runs."""
    return io_callback(functools.partial(_random, shape), jax.ShapeDtypeStruct(shape, np.uint32))


def _random(shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(os.urandom(4 * int(np.prod(shape))), np.uint32).reshape(shape)
