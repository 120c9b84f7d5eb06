"""The reference engine: one client at a time, and each module called unchanged.

It works on values in row form (see `values.columns`), and is the oracle for the compiled engine.
"""

import contextvars
import functools
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

import federated_language as fl
import numpy as np

import tff_jax_proto.programs
from tff_jax_executor.modules import primitive
from tff_jax_executor.plan import noise
from tff_jax_executor.plan.interpreter import Interpreter, Rule
from tff_jax_executor.values import arithmetic, columns, tracing
from tff_jax_executor.values.columns import PerClient, Value
from tff_jax_executor.values.devices import Target
from tff_jax_executor.values.tensors import Tensor
from tff_jax_proto import structs
from tff_jax_proto.dimensions import ShapeError
from tff_jax_proto.local import LocalComputation
from tff_jax_proto.module import Module

# This is no attribute of the engine, since a function that one call returns may be called later
# with another cohort.
_num_clients: contextvars.ContextVar[int] = contextvars.ContextVar("num_clients")


def run(
    function: Any, type_spec: fl.FunctionType, argument: Value, count: int, target: Target | None
) -> Value:
    """Calls a building block, or a function that an earlier call returned, with `count` clients."""
    engine = _Reference(target)
    token = _num_clients.set(count)
    try:
        with np.errstate(all="ignore"):
            result = engine.load(function)(engine.load(columns.to_rows(argument)))
    finally:
        _num_clients.reset(token)
    return columns.from_rows(result, type_spec.result, count)


def _members(value: Value) -> Sequence[Value]:
    """Returns each client's member. A value that all clients share is repeated."""
    return value if isinstance(value, PerClient) else [value] * _num_clients.get()


def _for_each_client(function: Callable[[Value], Value], value: Value) -> PerClient:
    results = PerClient()
    for client, member in enumerate(_members(value)):
        try:
            results.append(function(member))
        except ShapeError as error:
            raise ShapeError(f"At client {client}: {error}") from None
    return results


def _zip(value: Value) -> Value:
    """Turns a struct of per-client values into a struct for each client."""
    if type(value) is tuple and any(isinstance(x, PerClient) for x in structs.flatten(value)):
        return PerClient(zip(*(_members(_zip(child)) for child in value)))
    return value


def _leafwise(values: Sequence[Value], type_spec: fl.Type, reduce: Callable[..., Any]) -> Value:
    """Calls `reduce(tensors, type)` on each tensor of `type_spec`, gathered from all `values`."""
    rows = [structs.flatten(value) for value in values]
    leaves = []
    for index, leaf_type in enumerate(structs.leaf_types(type_spec)):
        gathered = [row[index] for row in rows]
        for tensor in gathered:
            arithmetic.require_same_shape(gathered[0], tensor)
        leaves.append(reduce(gathered, leaf_type))
    return structs.unflatten(type_spec, leaves)


def _total(tensors: Sequence[Value], type_spec: fl.TensorType) -> Value:
    """Sums `tensors` in their accumulator's dtype. The sum of none is zero."""
    wide = [arithmetic.widen(tensor) for tensor in tensors or [arithmetic.zeros(type_spec)]]
    return functools.reduce(tracing.array_module().add, wide)


def _sum(values: Sequence[Value], type_spec: fl.Type) -> Value:
    return _leafwise(values, type_spec, lambda tensors, t: _total(tensors, t).astype(t.dtype))


def _mean(values: Value, weights: Value, type_spec: fl.FunctionType) -> Value:
    def mean(tensors: Sequence[Tensor], leaf: fl.TensorType) -> Tensor:
        dtype = arithmetic.accumulator_dtype(leaf.dtype)
        scales = [weight.astype(dtype) for weight in _members(weights)]
        weighted = [arithmetic.widen(tensor) * scale for tensor, scale in zip(tensors, scales)]
        total = _total(weighted, leaf)
        total_weight = _total(scales, fl.TensorType(dtype))
        return arithmetic.divide(total, total_weight, leaf.dtype)

    return _leafwise(_members(values), type_spec.result.member, mean)


def _extreme(name: str) -> Rule:
    """Returns the rule that reduces the clients' values by "minimum" or "maximum"."""

    def reduce(tensors: Sequence[Tensor], t: fl.TensorType) -> Tensor:
        if tensors:
            return functools.reduce(getattr(tracing.array_module(), name), tensors)
        limit = arithmetic.extreme(t.dtype, largest=name == "minimum", finite=True)
        return np.full_like(arithmetic.zeros(t), limit)

    return lambda _, value, t: _leafwise(_members(value), t.result.member, reduce)


def _reduce(elements: Sequence[Value], state: Value, op: Callable[[Value], Value]) -> Value:
    for element in elements:
        state = op((state, element))
    return state


def _aggregate(_: Interpreter, argument: Value, type_spec: fl.FunctionType) -> Value:
    value, zero, accumulate, _merge, report = argument
    return report(_reduce(_members(value), zero, accumulate))


def _check(uri: str, value: Value, bounds: Value, type_spec: fl.FunctionType) -> None:
    """Raises a `ValueError` for the first client whose value fails the intrinsic's check."""
    name = arithmetic.check_name(uri, type_spec.parameter[0].member)
    limits = structs.flatten(bounds)
    for client, member in enumerate(_members(value)):
        offender = arithmetic.first_offender(uri, np.int32(client), structs.flatten(member), limits)
        arithmetic.raise_for_offender(name, offender)


def _secure_sum(uri: str) -> Rule:
    def rule(_: Interpreter, argument: Value, type_spec: fl.FunctionType) -> Value:
        value, bounds = argument
        _check(uri, value, bounds, type_spec)
        return _sum(_members(value), type_spec.result.member)

    return rule


def _modular_sum(_: Interpreter, argument: Value, type_spec: fl.FunctionType) -> Value:
    value, bounds = argument
    _check("federated_secure_modular_sum", value, bounds, type_spec)
    member = type_spec.result.member
    moduli = iter(arithmetic.bound_for_each(structs.flatten(bounds), structs.leaf_types(member)))

    def reduce(tensors: Sequence[Tensor], leaf: fl.TensorType) -> Tensor:
        modulus = next(moduli)
        residues = [arithmetic.residue(x, modulus) for x in tensors or [arithmetic.zeros(leaf)]]
        total = functools.reduce(lambda a, b: arithmetic.add_residues(a, b, modulus), residues)
        return total.astype(leaf.dtype)

    return _leafwise(_members(value), member, reduce)


def _select(uri: str) -> Rule:
    def rule(_: Interpreter, argument: Value, type_spec: fl.FunctionType) -> Value:
        keys, max_key, table, select = argument
        _check(uri, keys, max_key, type_spec)
        return _for_each_client(lambda mine: [select((table, key)) for key in mine], keys)

    return rule


def _generic(op: Callable[[Any, Any, np.dtype], Any]) -> Rule:
    """Returns the rule of an intrinsic that applies `op` to two values, leaf by leaf."""

    def apply(a: Value, b: Value, type_spec: fl.Type) -> Value:
        if structs.is_per_client(type_spec):
            return _for_each_client(lambda x: apply(x[0], x[1], type_spec.member), _zip((a, b)))
        type_spec = structs.member(type_spec)
        if isinstance(type_spec, fl.StructType):
            return tuple(map(apply, a, b, type_spec))
        return op(a, b, type_spec.dtype)

    return lambda _, pair, type_spec: apply(pair[0], pair[1], type_spec.result)


def _same(_: Interpreter, value: Value, type_spec: fl.FunctionType) -> Value:
    return value


# A rule takes the engine, the argument `x` or function `f`, and the intrinsic's type `t`.
_RULES: dict[str, Rule] = {
    "federated_aggregate": _aggregate,
    "federated_apply": lambda _, x, t: x[0](x[1]),
    "federated_broadcast": _same,
    "federated_eval_at_clients": lambda _, f, t: _for_each_client(f, None),
    "federated_eval_at_server": lambda _, f, t: f(None),
    "federated_map": lambda _, x, t: _for_each_client(*x),
    "federated_map_all_equal": lambda _, x, t: x[0](x[1]),
    "federated_max": _extreme("maximum"),
    "federated_mean": lambda _, x, t: _mean(x, np.int32(1), t),
    "federated_min": _extreme("minimum"),
    "federated_secure_modular_sum": _modular_sum,
    "federated_secure_select": _select("federated_secure_select"),
    "federated_secure_sum": _secure_sum("federated_secure_sum"),
    "federated_secure_sum_bitwidth": _secure_sum("federated_secure_sum_bitwidth"),
    "federated_select": _select("federated_select"),
    "federated_sum": lambda _, x, t: _sum(_members(x), t.result.member),
    "federated_value_at_clients": _same,
    "federated_value_at_server": _same,
    "federated_weighted_mean": lambda _, x, t: _mean(x[0], x[1], t),
    "federated_zip_at_clients": lambda _, x, t: _zip(x),
    "federated_zip_at_server": _same,
    "generic_divide": _generic(arithmetic.divide),
    "generic_multiply": _generic(lambda a, b, _: a * b),
    "generic_plus": _generic(lambda a, b, _: a + b),
    "sequence_map": lambda _, x, t: [x[0](element) for element in x[1]],
    "sequence_reduce": lambda _, x, t: _reduce(*x),
    "sequence_sum": lambda _, x, t: _sum(x, t.result),
}


class _Reference(Interpreter):
    """Interprets building blocks on real values."""

    def __init__(self, target: Target | None) -> None:
        super().__init__(_RULES)
        self._target = target

    def load(self, value: Value) -> Value:
        """Turns the computations in an argument into Python functions."""
        if type(value) is tuple:
            return tuple(map(self.load, value))
        if isinstance(value, fl.framework.ConcreteComputation):
            value = tff_jax_proto.programs.read(value.to_proto())
        if isinstance(value, fl.framework.ComputationBuildingBlock):
            return self.evaluate(value, ChainMap())
        return value

    def constant(self, value: Value, type_spec: fl.TensorType) -> Value:
        return value

    def call_local(self, computation: LocalComputation, argument: Value) -> Value:
        result = computation.call(self._call_module, argument)
        if not noise.asks_for_secret(computation.type_signature):
            return result
        secret = noise.secret(np.shape(result))
        return secret if tracing.is_tracing() else np.asarray(secret)

    def _call_module(self, module: Module, arguments: list[Tensor]) -> list[Tensor]:
        if tracing.is_tracing():
            return primitive.call_differentiably(module, arguments)
        results = primitive.compiled(module, self._target)([np.asarray(a) for a in arguments])
        return [np.asarray(result) for result in results]
