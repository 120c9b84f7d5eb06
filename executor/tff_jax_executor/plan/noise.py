"""Randomness that must be secret: a private simulation's key, and the noise added for real sites.

A program asks for it with a *marked* local computation, which is known by the field names of its
parameter:

- If the only field is `SECRET`, the result is replaced by bits from the operating system.
- If there are values under `INDEPENDENT` or `CORRELATED`, and a `deviation`, the computation adds
  Gaussian noise from a key. A simulation keeps that result. The server of real sites draws the
  noise again, from the operating system.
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

from tff_jax_executor.plan.graph import Apply, Env, Op, TraceContext, Var, Vars
from tff_jax_proto import structs

# Saved computations hold these names, so they can't change.
INDEPENDENT = "to_get_gaussian_noise"
CORRELATED = "to_get_correlated_noise"
SECRET = "to_get_secret_bits"

TREE_REFUSAL = (
    "Tree aggregation's noise follows from a key, and a server of sites keeps none. Use "
    "independent noise: aggregators.gaussian, or leave --tree out."
)


@dataclasses.dataclass(eq=False)
class Noise(Op):
    """Gives values with Gaussian noise, which is secret if the context asks for that.

    Its inputs are the standard deviation, the values, and the values with their seeded noise.
    """

    is_independent: bool

    def trace(self, env: Env, context: TraceContext) -> Sequence[Any]:
        deviation, *rest = (env[var] for var in self.inputs)
        values = rest[: len(self.outputs)]
        with_seeded_noise = rest[len(self.outputs) :]
        if not context.has_secret_noise:
            return with_seeded_noise
        if not self.is_independent:
            raise ValueError(TREE_REFUSAL)
        return [_noised(x, deviation) for x in values]


def recognized(type_spec: fl.FunctionType, argument: Vars, result: Vars) -> Op | None:
    """Returns the operation that replaces a computation's `result`, if it is a marked one."""
    if asks_for_secret(type_spec):
        outputs = [Var(result.type_signature)]
        return Apply("secret", [result], outputs, lambda given: [secret(given[0].shape)])
    parameter = type_spec.parameter
    names = [name for name, _ in parameter.items()] if isinstance(parameter, fl.StructType) else []
    marks = [name for name in (INDEPENDENT, CORRELATED) if name in names]
    if not marks or "deviation" not in names:
        return None
    fields = dict(zip(names, argument))
    seeded = structs.flatten(result)
    inputs = [fields["deviation"], *structs.flatten(fields[marks[0]]), *seeded]
    outputs = [Var(x.type_signature) for x in seeded]
    return Noise("noise", inputs, outputs, is_independent=marks == [INDEPENDENT])


def asks_for_secret(type_spec: fl.FunctionType) -> bool:
    """Whether a local computation of this type is marked with `SECRET`."""
    parameter = type_spec.parameter
    result = type_spec.result
    if not isinstance(parameter, fl.StructType) or not isinstance(result, fl.TensorType):
        return False
    return [name for name, _ in parameter.items()] == [SECRET] and result.dtype == np.uint32


def _noised(x: jax.Array, deviation: jax.Array) -> jax.Array:
    """Adds secret noise, in float64 until the end so that gaps between floats don't reveal `x`."""
    normal = _normal(x.shape) + 1j * _normal(x.shape) if jnp.iscomplexobj(x) else _normal(x.shape)
    return (x.astype(normal.dtype) + deviation.astype(np.float64) * normal).astype(x.dtype)


def _normal(shape: tuple[int, ...]) -> jax.Array:
    """Draws secret standard normal values, by inverting the CDF at 52 random bits."""
    # The bits come as pairs of 32, since a callback may run on a thread with 64 bits turned off.
    steps = jax.lax.bitcast_convert_type(secret((*shape, 2)), np.uint64) >> 12
    return ndtri((steps.astype(np.float64) + 0.5) * 2.0**-52)


def secret(shape: tuple[int, ...]) -> jax.Array:
    """Returns random uint32s from the operating system, which are new each time the code runs."""
    return io_callback(functools.partial(_random, shape), jax.ShapeDtypeStruct(shape, np.uint32))


def _random(shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(os.urandom(4 * int(np.prod(shape))), np.uint32).reshape(shape)
