"""The intrinsics of `federated_language`, taking pytrees and polymorphic computations.

Call them inside a `federated_computation`. Where one takes a placed value, a struct of values with
one placement is zipped for it.
"""

from typing import Any

import federated_language as fl
import jax.numpy as jnp
import numpy as np
from federated_language import framework

from tff_jax._language import tracer
from tff_jax._language.decorators import jax_computation
from tff_jax._language.values import to_value, widen
from tff_jax_executor import api
from tff_jax_proto import structs

_INT32 = fl.TensorType(np.int32)


def federated_broadcast(value: Any) -> fl.Value:
    """Gives every client the server's `value`."""
    return fl.federated_broadcast(to_value(value))


def federated_value(value: Any, placement: Any) -> fl.Value:
    """Places a constant at the `SERVER`, or at all `CLIENTS`."""
    return fl.federated_value(to_value(value).comp, placement)


def federated_eval(fn: Any, placement: Any) -> fl.Value:
    """Places the result of `fn()`. It is pure, so all clients get the same one."""
    return fl.federated_eval(_function(fn, None), placement)


def federated_zip(value: Any) -> fl.Value:
    """Turns a struct of placed values into a placed struct."""
    return fl.federated_zip(to_value(value))


def federated_map(fn: Any, arg: Any) -> fl.Value:
    """Applies `fn` to each member of `arg`, where that member is."""
    value = _placed(arg, _parameter(fn))
    return fl.federated_map(_function(fn, value.type_signature.member), value)


def federated_sum(value: Any) -> fl.Value:
    """The sum over clients, at the server. Integers wrap around."""
    return fl.federated_sum(to_value(value))


def federated_min(value: Any) -> fl.Value:
    """The elementwise minimum over clients, at the server."""
    return fl.federated_min(to_value(value))


def federated_max(value: Any) -> fl.Value:
    """The elementwise maximum over clients, at the server."""
    return fl.federated_max(to_value(value))


def federated_mean(value: Any, weight: Any = None) -> fl.Value:
    """The mean over clients, at the server, weighted if each client has a scalar `weight`."""
    placed = _placed(value)
    weights = None if weight is None else _without_bfloat16(_placed(weight))
    mean = fl.federated_mean(_without_bfloat16(placed), weights)
    return _cast(mean, [leaf.dtype for leaf in structs.leaf_types(placed.type_signature.member)])


def federated_aggregate(
    value: Any, zero: Any, accumulate: Any, merge: Any, report: Any
) -> fl.Value:
    """Folds the clients' values with `accumulate`, and gives `report` of that at the server.

    Several accumulators may start from `zero` and be joined by `merge`, so `zero` must be the
    identity of `merge`. The order of the clients is repeatable but unspecified.
    """
    placed = _placed(value)
    start, step, state = _reduction(zero, accumulate, placed.type_signature.member, "accumulate")
    combine = _function(merge, fl.StructType([state, state]), state)
    return fl.federated_aggregate(placed, start, step, combine, _function(report, state))


def federated_select(client_keys: Any, max_key: Any, server_val: Any, select_fn: Any) -> fl.Value:
    """Gives each client the sequence of `select_fn(server_val, key)` for its own keys."""
    return fl.federated_select(*_selection(client_keys, max_key, server_val, select_fn))


def federated_secure_select(
    client_keys: Any, max_key: Any, server_val: Any, select_fn: Any
) -> fl.Value:
    """Simulates the result of a private `federated_select`. It uses no cryptography."""
    return fl.federated_secure_select(*_selection(client_keys, max_key, server_val, select_fn))


def federated_secure_sum(value: Any, max_input: Any) -> fl.Value:
    """Simulates a secure sum of integers from 0 to `max_input`. It uses no cryptography."""
    return fl.federated_secure_sum(*_bounded(value, max_input))


def federated_secure_sum_bitwidth(value: Any, bitwidth: Any) -> fl.Value:
    """Simulates a secure sum of integers below `2**bitwidth`. It uses no cryptography."""
    return fl.federated_secure_sum_bitwidth(*_bounded(value, bitwidth))


def federated_secure_modular_sum(value: Any, modulus: Any) -> fl.Value:
    """Simulates a secure sum of integers modulo `modulus`. It uses no cryptography."""
    placed, moduli = _bounded(value, modulus)
    member = placed.type_signature.member
    framework.check_is_structure_of_integers(member)
    framework.check_is_structure_of_integers(moduli.type_signature)
    if not framework.is_single_integer_or_matches_structure(moduli.type_signature, member):
        raise TypeError(
            f"The modulus must be one integer or match {member}, got {moduli.type_signature}."
        )
    parameter = fl.StructType([fl.FederatedType(member, fl.CLIENTS), moduli.type_signature])
    type_spec = fl.FunctionType(parameter, fl.FederatedType(member, fl.SERVER))
    return fl.Value(framework.Intrinsic("federated_secure_modular_sum", type_spec))(placed, moduli)


def sequence_map(fn: Any, arg: Any) -> fl.Value:
    """Applies `fn` to each element of a sequence, which may be placed."""
    sequence = to_value(arg)
    return fl.sequence_map(_function(fn, _element(sequence)), sequence)


def sequence_reduce(value: Any, zero: Any, op: Any) -> fl.Value:
    """Folds `op(state, element)` over a sequence, which may be placed, starting from `zero`."""
    sequence = to_value(value)
    start, step, _ = _reduction(zero, op, _element(sequence), "op")
    placed = sequence.type_signature
    if isinstance(placed, fl.FederatedType) and not _is_placed(start):
        start = fl.federated_value(start.comp, placed.placement)
    return fl.sequence_reduce(sequence, start, step)


def sequence_sum(value: Any) -> fl.Value:
    """The sum of the elements of a sequence, which may be placed."""
    return fl.sequence_sum(to_value(value))


def _is_placed(value: fl.Value) -> bool:
    return framework.contains_federated_types(value.type_signature)


def _placed(value: Any, member: fl.Type | None = None) -> fl.Value:
    return framework.ensure_federated_value(to_value(value, member))


def _element(sequence: fl.Value) -> fl.Type:
    type_spec = structs.member(sequence.type_signature)
    if not isinstance(type_spec, fl.SequenceType):
        raise TypeError(f"Expected a sequence, got a value of type {sequence.type_signature}.")
    return type_spec.element


def _parameter(fn: Any) -> fl.Type | None:
    return getattr(getattr(fn, "type_signature", None), "parameter", None)


def _function(fn: Any, parameter: fl.Type | None, result: fl.Type | None = None) -> fl.Value:
    """`fn` as a function of `parameter`, traced for it if it is polymorphic."""
    if isinstance(fn, framework.PolymorphicComputation):
        fn = fn.fn_for_argument_type(parameter)
    if not isinstance(getattr(fn, "type_signature", None), fl.FunctionType):
        raise TypeError(
            f"Expected a computation, got {fn!r}. Decorate a Python function with "
            "@tff_jax.jax_computation or @tff_jax.federated_computation."
        )
    result = fn.type_signature.result if result is None else result
    return to_value(fn, fl.FunctionType(parameter, result))


def _reduction(
    zero: Any, op: Any, element: fl.Type, role: str
) -> tuple[fl.Value, fl.Value, fl.Type]:
    """Brings `zero` and `op` to one type of state, and returns it with them."""
    declared = _parameter(op)
    state = declared[0] if isinstance(declared, fl.StructType) and len(declared) == 2 else None
    start = to_value(zero, state)
    start = _placed(start) if _is_placed(start) else start
    given = structs.member(start.type_signature)
    state = given if state is None else state
    step = _function(op, fl.StructType([state, element]), state)
    if not state.is_assignable_from(given):
        raise TypeError(f"`{role}` takes a state of type {state}, but `zero` has type {given}.")
    if not state.is_assignable_from(step.type_signature.result):
        raise TypeError(
            f"`{role}` must return a state of the type that it takes, {state}, but it returns "
            f"{step.type_signature.result}."
        )
    return widen(start, state), step, state


def _selection(keys: Any, max_key: Any, server_val: Any, select_fn: Any) -> tuple[fl.Value, ...]:
    limit, table = to_value(max_key, _INT32), _placed(server_val)
    if not _is_placed(limit):
        limit = fl.federated_value(limit.comp, fl.SERVER)
    select = _function(select_fn, fl.StructType([table.type_signature.member, _INT32]))
    return to_value(keys), limit, table, select


def _bounded(value: Any, bound: Any) -> tuple[fl.Value, fl.Value]:
    placed = framework.ensure_federated_value(to_value(value), fl.CLIENTS, "value to be summed")
    return placed, to_value(to_value(bound), placed.type_signature.member)


def _without_bfloat16(value: fl.Value) -> fl.Value:
    """`federated_language` refuses to average bfloat16."""
    leaves = structs.leaf_types(value.type_signature.member)
    dtypes = (getattr(leaf, "dtype", None) for leaf in leaves)
    return _cast(value, [np.dtype(np.float32) if d == jnp.bfloat16 else d for d in dtypes])


def _cast(value: fl.Value, dtypes: list[Any]) -> fl.Value:
    member = value.type_signature.member
    if [getattr(leaf, "dtype", None) for leaf in structs.leaf_types(member)] == dtypes:
        return value

    def cast(x: Any) -> Any:
        leaves = structs.flatten(api.ingest(x, member))
        return tracer.build(member, [leaf.astype(dtype) for leaf, dtype in zip(leaves, dtypes)])

    return fl.federated_map(jax_computation(cast, member, differentiable=True), value)
