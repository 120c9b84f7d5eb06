"""Turns building blocks into a graph, by running them on variables instead of values.

Placement leaves no trace: a broadcast, a zip or a map just passes its variables on. What depends
on a per-client argument is per client, and everything else is computed once.
"""

from collections import ChainMap
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import federated_language as fl
import jax.numpy as jnp
import numpy as np

from tff_jax_executor.plan import graph
from tff_jax_executor.plan.builder import (
    INT32,
    SECURE_SUM,
    Builder,
    Graph,
    Mapped,
    tensors_of,
    with_dtype,
)
from tff_jax_executor.plan.graph import Unfusable, Var, Vars, variables
from tff_jax_executor.plan.interpreter import Rule
from tff_jax_executor.plan.rows import Rows
from tff_jax_executor.values import arithmetic
from tff_jax_proto import structs


def plan(function: fl.framework.ComputationBuildingBlock) -> Graph:
    """Returns the graph of `function`, or raises `Unfusable`."""
    builder = Builder(_RULES)
    type_spec = function.type_signature
    parameter = None if type_spec.parameter is None else builder.parameter(type_spec.parameter)
    returned = builder.evaluate(function, ChainMap())(parameter)
    result = builder.result(returned, type_spec.result)
    return Graph(
        parameter=parameter,
        per_client=builder.per_client,
        client_index=builder.client_index,
        constants=builder.constants,
        ops=builder.ops,
        checks=builder.checks,
        result=result,
    )


def _dtypes(type_spec: fl.Type) -> list[np.dtype]:
    return [leaf.dtype for leaf in structs.leaf_types(type_spec)]


def _wide_dtypes(type_spec: fl.Type) -> list[np.dtype]:
    return list(map(arithmetic.accumulator_dtype, _dtypes(type_spec)))


def _sum(builder: Builder, value: Vars, member: fl.Type, label: str = "sum") -> Vars:
    values = builder.cast(structs.flatten(value), _wide_dtypes(member))
    totals = builder.fold(label, jnp.add, values, structs.leaf_names(member))
    return structs.unflatten(member, builder.cast(totals, _dtypes(member)))


def _mean(builder: Builder, value: Vars, weight: Var | None, member: fl.Type) -> Vars:
    """Sums the weighted values and the weights in one fold, and then divides at the server."""
    dtypes = _wide_dtypes(member)
    values = builder.cast(structs.flatten(value), dtypes)
    # The weight is summed once in each dtype that the values have.
    weight_dtypes = list(dict.fromkeys(dtypes))
    weight_indexes = [weight_dtypes.index(dtype) for dtype in dtypes]
    weight_or_one = weight or builder.constant(np.int32(1), INT32)
    weights = builder.cast([weight_or_one] * len(weight_dtypes), weight_dtypes)
    if weight is not None:
        scales = [weights[index] for index in weight_indexes]
        outputs = list(map(with_dtype, values, dtypes))
        values = builder.apply("weigh", lambda x, scale, _: x * scale, outputs, values, scales)
    names = structs.leaf_names(member) + ["the mean's weight"] * len(weights)
    totals = builder.fold("mean", jnp.add, values + weights, names)
    value_totals = totals[: len(values)]
    weight_totals = totals[len(values) :]
    divisors = [weight_totals[index] for index in weight_indexes]
    means = builder.apply("divide", arithmetic.divide, variables(member), value_totals, divisors)
    return structs.unflatten(member, means)


def _extreme(
    label: str, ufunc: Any, builder: Builder, value: Vars, type_spec: fl.FunctionType
) -> Vars:
    member = type_spec.result.member
    found = builder.fold(label, ufunc, structs.flatten(value), structs.leaf_names(member))
    return structs.unflatten(member, found)


def _aggregate(builder: Builder, argument: Vars, type_spec: fl.FunctionType) -> Vars:
    value, zero, accumulate, merge, report = argument
    member = type_spec.parameter[0].member
    state = type_spec.parameter[2].result  # That of `accumulate`, which may be wider than `zero`.
    role = "a federated_aggregate"
    values = tensors_of(value, role)
    initial = tensors_of(zero, role)
    accumulate_body = builder.body([state, member], lambda *pair: accumulate(pair), role)
    merge_body = builder.body([state, state], lambda *pair: merge(pair), role)
    names = structs.leaf_names(state)
    totals = builder.aggregate(values, initial, accumulate_body, merge_body, names)
    return report(structs.unflatten(state, totals))


def _secure_sum(uri: str, builder: Builder, argument: Vars, type_spec: fl.FunctionType) -> Vars:
    value, bounds = argument
    member = type_spec.result.member
    builder.check(uri, value, bounds, member)
    return _sum(builder, value, member, SECURE_SUM)


def _modular_sum(builder: Builder, argument: Vars, type_spec: fl.FunctionType) -> Vars:
    """Reduces each value to its residue, and adds those so that no sum overflows."""
    value, modulus = argument
    member = type_spec.result.member
    builder.check("federated_secure_modular_sum", value, modulus, member)
    values = structs.flatten(value)
    moduli = arithmetic.bound_for_each(structs.flatten(modulus), values)
    residues = [
        with_dtype(x, arithmetic.residue_dtype(x.type_signature.dtype, m.type_signature.dtype))
        for x, m in zip(values, moduli)
    ]
    builder.apply("residue", lambda x, m, _: arithmetic.residue(x, m), residues, values, moduli)
    state = fl.StructType([var.type_signature for var in residues])

    def add_leaves(a: Any, b: Any, modulus: Any, dtype: np.dtype) -> Any:
        return arithmetic.add_residues(a, b, modulus)

    def add(a: Sequence[Var], b: Sequence[Var]) -> Vars:
        return tuple(builder.apply("add", add_leaves, variables(state), a, b, moduli))

    body = builder.body([state, state], add, "a modular sum")
    zero = list(_static_zeros(builder, state))
    totals = builder.aggregate(residues, zero, body, body, structs.leaf_names(member), moduli)
    return structs.unflatten(member, builder.cast(totals, _dtypes(member)))


def _static_zeros(builder: Builder, type_spec: fl.Type) -> Vars:
    if not all(fl.array_shape_is_fully_defined(t.shape) for t in structs.leaf_types(type_spec)):
        raise Unfusable("a sequence_sum or a modular sum has tensors of unknown shape")
    return builder.zeros(type_spec)


def _select(uri: str, builder: Builder, argument: Vars, type_spec: fl.FunctionType) -> Vars:
    """Treats each client's keys as a sequence, over which the lookup is mapped."""
    keys, max_key, table, select = argument
    builder.check(uri, keys, max_key, INT32)
    (count,) = type_spec.parameter[0].member.shape
    if count is None:
        raise Unfusable("a federated_select has an unknown number of keys")
    sequence = Var(fl.SequenceType(INT32), count)
    builder.emit(
        graph.Apply("keys", [keys], [sequence], lambda part: [Rows.of(tuple(part), count)])
    )
    return Mapped(sequence, lambda key: select((table, key)))


def _sequence_map(builder: Builder, argument: Vars, type_spec: fl.FunctionType) -> Vars:
    outer, sequence = argument
    source, inner = Mapped.of(sequence)
    return Mapped(source, lambda element: outer(inner(element)))


def _sequence_sum(builder: Builder, sequence: Vars, type_spec: fl.FunctionType) -> Vars:
    element = type_spec.result
    state = fl.StructType(arithmetic.widened(element))

    def add_leaves(total: Any, x: Any, dtype: np.dtype) -> Any:
        return total + arithmetic.widen(x)

    def add(pair: Vars) -> Vars:
        totals, leaves = map(structs.flatten, pair)
        return tuple(builder.apply("add", add_leaves, variables(state), totals, leaves))

    totals = builder.reduce(sequence, _static_zeros(builder, state), add, state)
    return structs.unflatten(element, builder.cast(list(totals), _dtypes(element)))


def _generic(label: str, function: Callable[[Any, Any, np.dtype], Any]) -> Rule:
    """Returns the rule of an intrinsic that applies `function` to two values, leaf by leaf."""

    def apply(builder: Builder, a: Vars, b: Vars, type_spec: fl.Type) -> Vars:
        type_spec = structs.member(type_spec)
        if isinstance(type_spec, fl.StructType):
            return tuple(map(partial(apply, builder), a, b, type_spec))
        return builder.apply(label, function, [Var(type_spec)], [a], [b])[0]

    return lambda builder, pair, type_spec: apply(builder, pair[0], pair[1], type_spec.result)


def _same(builder: Builder, value: Vars, type_spec: fl.FunctionType) -> Vars:
    return value


def _call(builder: Builder, argument: Vars, type_spec: fl.FunctionType) -> Vars:
    function, value = argument
    return function(value)


def _eval(builder: Builder, function: Vars, type_spec: fl.FunctionType) -> Vars:
    return function(None)


def _federated_sum(builder: Builder, value: Vars, type_spec: fl.FunctionType) -> Vars:
    return _sum(builder, value, type_spec.result.member)


def _plain_mean(builder: Builder, value: Vars, type_spec: fl.FunctionType) -> Vars:
    return _mean(builder, value, None, type_spec.result.member)


def _weighted_mean(builder: Builder, argument: Vars, type_spec: fl.FunctionType) -> Vars:
    value, weight = argument
    return _mean(builder, value, weight, type_spec.result.member)


def _sequence_reduce(builder: Builder, argument: Vars, type_spec: fl.FunctionType) -> Vars:
    sequence, zero, op = argument
    return builder.reduce(sequence, zero, op, type_spec.result)


_RULES: dict[str, Rule] = {
    "federated_aggregate": _aggregate,
    "federated_apply": _call,
    "federated_broadcast": _same,
    "federated_eval_at_clients": _eval,
    "federated_eval_at_server": _eval,
    "federated_map": _call,
    "federated_map_all_equal": _call,
    "federated_max": partial(_extreme, "max", jnp.maximum),
    "federated_mean": _plain_mean,
    "federated_min": partial(_extreme, "min", jnp.minimum),
    "federated_secure_modular_sum": _modular_sum,
    "federated_secure_select": partial(_select, "federated_secure_select"),
    "federated_secure_sum": partial(_secure_sum, "federated_secure_sum"),
    "federated_secure_sum_bitwidth": partial(_secure_sum, "federated_secure_sum_bitwidth"),
    "federated_select": partial(_select, "federated_select"),
    "federated_sum": _federated_sum,
    "federated_value_at_clients": _same,
    "federated_value_at_server": _same,
    "federated_weighted_mean": _weighted_mean,
    "federated_zip_at_clients": _same,
    "federated_zip_at_server": _same,
    "generic_divide": _generic("divide", arithmetic.divide),
    "generic_multiply": _generic("multiply", lambda a, b, _: a * b),
    "generic_plus": _generic("add", lambda a, b, _: a + b),
    "sequence_map": _sequence_map,
    "sequence_reduce": _sequence_reduce,
    "sequence_sum": _sequence_sum,
}
