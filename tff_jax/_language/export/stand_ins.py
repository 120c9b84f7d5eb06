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
    """A local computation from a JAX function of its parameter's tensors to its result's."""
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
    return bb.Call(_local(lambda: values, None, type_spec))


def constant(value: Any, type_spec: fl.TensorType) -> Block:
    return _constants([np.asarray(value, type_spec.dtype)], type_spec)


def _weighted_mean(type_spec: fl.FunctionType) -> Block:
    member, argument = type_spec.result.member, bb.Reference("argument", type_spec.parameter)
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
    """The state's flag says whether it has seen a client, since TFF's identity is finite."""
    member, argument = type_spec.result.member, bb.Reference("argument", type_spec.parameter)
    leaves = structs.leaf_types(member)
    state, count = fl.StructType([*leaves, np.bool_]), len(leaves)
    limits = [api.extreme(t.dtype, largest=ufunc is jnp.minimum, finite=True) for t in leaves]

    def merge(*tensors: Any) -> list[jax.Array]:
        (*ours, has_ours), (*theirs, has_theirs) = tensors[: count + 1], tensors[count + 1 :]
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
    element, argument = type_spec.result, bb.Reference("argument", type_spec.parameter)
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
