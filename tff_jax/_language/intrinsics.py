"""The intrinsics of `federated_language`, taking pytrees and polymorphic computations.

Call them inside a `federated_computation`. Where one takes a placed value, a struct of values with
one placement is zipped for it.
"""

from typing import Any

import federated_language as fl
import jax.numpy as jnp
import numpy as np
from federated_language import framework

from tff_jax._language.tracing import tracer
from tff_jax._language.tracing.decorators import jax_computation
from tff_jax._language.values import to_value, widen
from tff_jax._support.aliases import Traced, Tree, ValueLike
from tff_jax_executor import api
from tff_jax_proto import structs

_INT32 = fl.TensorType(np.int32)


def federated_broadcast(value: ValueLike) -> fl.Value:
    """Gives every client the server's value.

    Args:
        value: At the server.

    Returns:
        The same value, at the clients.
    """
    return fl.federated_broadcast(to_value(value))


def federated_value(value: ValueLike, placement: framework.PlacementLiteral) -> fl.Value:
    """Places a value that has no placement.

    Args:
        value: A constant, or any value that isn't placed.
        placement: `SERVER` or `CLIENTS`.

    Returns:
        It at the server, or at every client.
    """
    return fl.federated_value(to_value(value).comp, placement)


def federated_eval(fn: Traced, placement: framework.PlacementLiteral) -> fl.Value:
    """Places the result of a computation. It is pure, so all clients get the same one.

    Args:
        fn: A computation without a parameter.
        placement: `SERVER` or `CLIENTS`.

    Returns:
        `fn()` at that placement.
    """
    return fl.federated_eval(_function(fn, None), placement)


def federated_zip(value: ValueLike) -> fl.Value:
    """Turns a struct of placed values into a placed struct.

    Args:
        value: A pytree whose leaves are all at the server, or all at the clients.

    Returns:
        The struct, in the same containers, at that placement.
    """
    return fl.federated_zip(to_value(value))


def federated_map(fn: Traced, arg: ValueLike) -> fl.Value:
    """Applies a computation to each member of a value, where that member is.

    Args:
        fn: One without types is traced for the members.
        arg: A placed value. A struct of several is zipped, and gives `fn` its arguments.

    Returns:
        The results, at the placement of `arg`.
    """
    value = _placed(arg, _parameter(fn))
    return fl.federated_map(_function(fn, value.type_signature.member), value)


def federated_sum(value: ValueLike) -> fl.Value:
    """Adds up the clients' values. Integers wrap around, and half precision is summed as float32.

    Args:
        value: A tensor or a struct of numbers, at the clients.

    Returns:
        The sum, at the server; zeros if there are no clients.
    """
    return fl.federated_sum(to_value(value))


def federated_min(value: ValueLike) -> fl.Value:
    """The elementwise minimum over the clients.

    Args:
        value: A tensor or a struct of numbers, at the clients.

    Returns:
        The minimum, at the server; of no clients, the dtype's largest finite value.
    """
    return fl.federated_min(to_value(value))


def federated_max(value: ValueLike) -> fl.Value:
    """The elementwise maximum over the clients.

    Args:
        value: A tensor or a struct of numbers, at the clients.

    Returns:
        The maximum, at the server; of no clients, the dtype's smallest finite value.
    """
    return fl.federated_max(to_value(value))


def federated_mean(value: ValueLike, weight: ValueLike = None) -> fl.Value:
    """Averages the clients' values.

    Args:
        value: A tensor or a struct of floats, at the clients.
        weight: A scalar at the clients. By default all count the same.

    Returns:
        `sum(weight * value) / sum(weight)` at the server, which is NaN if there is no weight.
    """
    placed = _placed(value)
    weights = None if weight is None else _without_bfloat16(_placed(weight))
    mean = fl.federated_mean(_without_bfloat16(placed), weights)
    return _cast(mean, [leaf.dtype for leaf in structs.leaf_types(placed.type_signature.member)])


def federated_aggregate(
    value: ValueLike, zero: ValueLike, accumulate: Traced, merge: Traced, report: Traced
) -> fl.Value:
    """Combines the clients' values by a rule of your own, in a repeatable but unspecified order.

    Args:
        value: At the clients.
        zero: The first state. Several may start from it, so it must be the identity of `merge`.
        accumulate: A computation from a state and one client's value to a state.
        merge: A computation from two states to one.
        report: A computation from the last state to the result.

    Returns:
        The report, at the server.
    """
    placed = _placed(value)
    start, step, state = _reduction(zero, accumulate, placed.type_signature.member, "accumulate")
    combine = _function(merge, fl.StructType([state, state]), state)
    return fl.federated_aggregate(placed, start, step, combine, _function(report, state))


def federated_select(
    client_keys: ValueLike, max_key: ValueLike, server_val: ValueLike, select_fn: Traced
) -> fl.Value:
    """Gives each client only the parts of the server's value that it asks for.

    Args:
        client_keys: An int32 vector at the clients.
        max_key: The largest key. One above it, or a negative one, is an error.
        server_val: What to select from, at the server.
        select_fn: A computation from that value and one key to an element.

    Returns:
        At each client, a sequence with an element for each of its keys.
    """
    return fl.federated_select(*_selection(client_keys, max_key, server_val, select_fn))


def federated_secure_select(
    client_keys: ValueLike, max_key: ValueLike, server_val: ValueLike, select_fn: Traced
) -> fl.Value:
    """Simulates a `federated_select` whose keys the server can't see. It uses no cryptography.

    Args:
        client_keys: An int32 vector at the clients.
        max_key: The largest key. One above it, or a negative one, is an error.
        server_val: What to select from, at the server.
        select_fn: A computation from that value and one key to an element.

    Returns:
        At each client, a sequence with an element for each of its keys.
    """
    return fl.federated_secure_select(*_selection(client_keys, max_key, server_val, select_fn))


def federated_secure_sum(value: ValueLike, max_input: ValueLike) -> fl.Value:
    """A secure sum of bounded integers. Only at real sites does it use cryptography.

    Args:
        value: A tensor or a struct of integers, at the clients.
        max_input: An input above it, or a negative one, is an error.
            It is one integer, or a struct like `value`.

    Returns:
        The sum, at the server.
    """
    return fl.federated_secure_sum(*_bounded(value, max_input))


def federated_secure_sum_bitwidth(value: ValueLike, bitwidth: ValueLike) -> fl.Value:
    """A secure sum of integers of so many bits. Only at real sites does it use cryptography.

    Args:
        value: A tensor or a struct of integers, at the clients.
        bitwidth: An input of `2**bitwidth` or more, or a negative one, is an error.
            It is one integer, or a struct like `value`.

    Returns:
        The sum, at the server.
    """
    return fl.federated_secure_sum_bitwidth(*_bounded(value, bitwidth))


def federated_secure_modular_sum(value: ValueLike, modulus: ValueLike) -> fl.Value:
    """A secure sum in modular arithmetic. Only at real sites does it use cryptography.

    Args:
        value: A tensor or a struct of integers, at the clients.
        modulus: One positive integer, or a struct of them like `value`.

    Returns:
        The sum at the server, from 0 to `modulus - 1`.
    """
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


def sequence_map(fn: Traced, arg: ValueLike) -> fl.Value:
    """Applies a computation to each element of a sequence.

    Args:
        fn: One without types is traced for the elements.
        arg: A sequence, which may be placed.

    Returns:
        The sequence of results, at the same placement.
    """
    sequence = to_value(arg)
    return fl.sequence_map(_function(fn, _element(sequence)), sequence)


def sequence_reduce(value: ValueLike, zero: ValueLike, op: Traced) -> fl.Value:
    """Folds a computation over a sequence, as a client does over its batches.

    Args:
        value: A sequence, which may be placed.
        zero: The first state: a constant, or a value at the same placement.
        op: A computation from a state and an element to the next state.

    Returns:
        The last state, at the sequence's placement.
    """
    sequence = to_value(value)
    start, step, _ = _reduction(zero, op, _element(sequence), "op")
    placed = sequence.type_signature
    if isinstance(placed, fl.FederatedType) and not _is_placed(start):
        start = fl.federated_value(start.comp, placed.placement)
    return fl.sequence_reduce(sequence, start, step)


def sequence_sum(value: ValueLike) -> fl.Value:
    """Adds up the elements of a sequence.

    Args:
        value: A sequence, which may be placed.

    Returns:
        The sum, at the same placement.
    """
    return fl.sequence_sum(to_value(value))


def _is_placed(value: fl.Value) -> bool:
    return framework.contains_federated_types(value.type_signature)


def _placed(value: ValueLike, member: fl.Type | None = None) -> fl.Value:
    """Gives one placed value. A struct of placed values is zipped."""
    return framework.ensure_federated_value(to_value(value, member))


def _element(sequence: fl.Value) -> fl.Type:
    """The type of an element of the sequence, which may be placed."""
    type_spec = structs.member(sequence.type_signature)
    if not isinstance(type_spec, fl.SequenceType):
        raise TypeError(f"Expected a sequence, got a value of type {sequence.type_signature}.")
    return type_spec.element


def _parameter(fn: Traced) -> fl.Type | None:
    """The type of the parameter, or `None` if `fn` is polymorphic or takes nothing."""
    return getattr(getattr(fn, "type_signature", None), "parameter", None)


def _function(fn: Traced, parameter: fl.Type | None, result: fl.Type | None = None) -> fl.Value:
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
    zero: ValueLike, op: Traced, element: fl.Type, role: str
) -> tuple[fl.Value, fl.Value, fl.Type]:
    """Gives `zero` and `op` with one type of state, and that type.

    The state has the type that `op` declares, or else that of `zero`. An error calls `op` `role`.
    """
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


def _selection(
    keys: ValueLike, max_key: ValueLike, server_val: ValueLike, select_fn: Traced
) -> tuple[fl.Value, ...]:
    """The arguments of a select, as `federated_language` takes them."""
    limit = to_value(max_key, _INT32)
    table = _placed(server_val)
    if not _is_placed(limit):
        limit = fl.federated_value(limit.comp, fl.SERVER)
    select = _function(select_fn, fl.StructType([table.type_signature.member, _INT32]))
    return to_value(keys), limit, table, select


def _bounded(value: ValueLike, bound: ValueLike) -> tuple[fl.Value, fl.Value]:
    """The arguments of a secure sum. The bound's fields are put in the order of the value's."""
    placed = framework.ensure_federated_value(to_value(value), fl.CLIENTS, "value to be summed")
    return placed, to_value(to_value(bound), placed.type_signature.member)


def _without_bfloat16(value: fl.Value) -> fl.Value:
    """Widens bfloat16, which `federated_language` refuses to average, to float32."""
    leaves = structs.leaf_types(value.type_signature.member)
    dtypes = (getattr(leaf, "dtype", None) for leaf in leaves)
    return _cast(value, [np.dtype(np.float32) if d == jnp.bfloat16 else d for d in dtypes])


def _cast(value: fl.Value, dtypes: list[Any]) -> fl.Value:
    """Converts the tensors of a placed value, in order, to `dtypes`."""
    member = value.type_signature.member
    if [getattr(leaf, "dtype", None) for leaf in structs.leaf_types(member)] == dtypes:
        return value

    def cast(x: Tree) -> Tree:
        leaves = structs.flatten(api.ingest(x, member))
        return tracer.build(member, [leaf.astype(dtype) for leaf, dtype in zip(leaves, dtypes)])

    return fl.federated_map(jax_computation(cast, member, differentiable=True), value)
