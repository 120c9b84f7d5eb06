"""The intrinsics and constants that TFF 0.52 lacks, written with those that it has."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
from federated_language import framework as bb

from tff_jax._language import xla
from tff_jax._language.values import Block
from tff_jax_executor import api
from tff_jax_proto import structs


def _local(function: Callable[..., Sequence[Any]], parameter: fl.Type, result: fl.Type) -> Block:
    """Makes a local computation. `function` takes and gives flat lists of tensors."""
    leaves = structs.leaf_types(parameter)
    if not all(fl.array_shape_is_fully_defined(leaf.shape) for leaf in leaves):
        raise ValueError(f"HLO needs static shapes, but the program aggregates {parameter}.")
    with jax.enable_x64(True):
        specs = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
        traced = jax.jit(lambda *xs: list(function(*xs)), keep_unused=True).trace(*specs)
        lowered = traced.lower(lowering_platforms=("cpu",))
    type_spec = fl.FunctionType(parameter, result)
    return bb.CompiledComputation(xla.create_xla_tff_computation(lowered, type_spec))


def _constants(values: Sequence[Any], type_spec: fl.Type) -> Block:
    """A call of a local computation that gives `values`, as the tensors of `type_spec`."""
    return bb.Call(_local(lambda: values, None, type_spec))


def constant(value: Any, type_spec: fl.TensorType) -> Block:
    """Stands in for a literal."""
    return _constants([np.asarray(value, type_spec.dtype)], type_spec)


def _weighted_mean(type_spec: fl.FunctionType) -> Block:
    """Sums the weighted tensors, and the weight in each one's dtype, and then divides."""
    member = type_spec.result.member
    argument = bb.Reference("argument", type_spec.parameter)
    wide = api.widened(member)
    totals = fl.StructType([*wide, *(fl.TensorType(leaf.dtype) for leaf in wide)])

    def weigh(*leaves: jax.Array) -> list[jax.Array]:
        weights = [leaves[-1].astype(leaf.dtype) for leaf in wide]
        return [*(api.widen(x) * weight for x, weight in zip(leaves, weights)), *weights]

    def divide(*sums: jax.Array) -> list[jax.Array]:
        dtypes = [leaf.dtype for leaf in structs.leaf_types(member)]
        return list(map(api.divide, sums, sums[len(wide) :], dtypes))

    pairs = bb.create_federated_zip(argument)
    weighted = bb.create_federated_map(_local(weigh, pairs.type_signature.member, totals), pairs)
    sums = bb.create_federated_sum(weighted)
    mean = bb.create_federated_apply(_local(divide, totals, member), sums)
    return bb.Lambda(argument.name, type_spec.parameter, mean)


def _extreme(ufunc: Callable[..., jax.Array], type_spec: fl.FunctionType) -> Block:
    """A minimum or a maximum, as an aggregate.

    The result for no clients is finite, so it is no identity. The state therefore ends in a flag
    that says whether it has seen a client.
    """
    member = type_spec.result.member
    argument = bb.Reference("argument", type_spec.parameter)
    leaves = structs.leaf_types(member)
    count = len(leaves)
    state = fl.StructType([*leaves, np.bool_])
    limits = [api.extreme(t.dtype, largest=ufunc is jnp.minimum, finite=True) for t in leaves]

    def merge(*tensors: Any) -> list[jax.Array]:
        *ours, has_ours = tensors[: count + 1]
        *theirs, has_theirs = tensors[count + 1 :]
        merged = [
            jnp.where(has_ours & has_theirs, ufunc(a, b), jnp.where(has_ours, a, b))
            for a, b in zip(ours, theirs)
        ]
        return [*merged, has_ours | has_theirs]

    accumulate = _local(lambda *xs: merge(*xs, np.True_), fl.StructType([state, member]), state)
    zero = _constants([*(np.full(t.shape, x) for t, x in zip(leaves, limits)), np.False_], state)
    join = _local(merge, fl.StructType([state, state]), state)
    report = _local(lambda *tensors: tensors[:count], state, member)
    result = bb.create_federated_aggregate(argument, zero, accumulate, join, report)
    return bb.Lambda(argument.name, type_spec.parameter, result)


def _sequence_sum(type_spec: fl.FunctionType) -> Block:
    """A sum of a sequence, as a reduction in wide dtypes."""
    element = type_spec.result
    argument = bb.Reference("argument", type_spec.parameter)
    state = fl.StructType(api.widened(element))

    def add(*leaves: jax.Array) -> list[jax.Array]:
        return [total + api.widen(x) for total, x in zip(leaves, leaves[len(state) :])]

    def narrow(*totals: jax.Array) -> list[jax.Array]:
        return [x.astype(leaf.dtype) for x, leaf in zip(totals, structs.leaf_types(element))]

    step = _local(add, fl.StructType([state, element]), state)
    parts = bb.Struct([argument, _constants(list(map(api.zeros, state)), state), step])
    reduce = bb.Intrinsic("sequence_reduce", fl.FunctionType(parts.type_signature, state))
    result = bb.Call(_local(narrow, state, element), bb.Call(reduce, parts))
    return bb.Lambda(argument.name, type_spec.parameter, result)


# For each intrinsic, a function from its type to a lambda that does the same.
INTRINSICS: dict[str, Callable[[fl.FunctionType], Block]] = {
    "federated_max": functools.partial(_extreme, jnp.maximum),
    "federated_min": functools.partial(_extreme, jnp.minimum),
    "federated_weighted_mean": _weighted_mean,
    "sequence_sum": _sequence_sum,
}
