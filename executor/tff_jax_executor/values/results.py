"""Converts a value from columnar form into Python containers."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import federated_language as fl
import jax
import numpy as np
from federated_language.common_libs.structure import Struct

from tff_jax_executor.values import columns, held, pytrees, remote
from tff_jax_executor.values.columns import Clients
from tff_jax_proto import structs

Convert = Callable[[Any], Any]


def to_numpy(array: Any) -> Any:
    """Returns a NumPy scalar, or a copy that the caller may write to.

    A held array or a tracer is returned as it is.
    """
    if held.of(array) or isinstance(array, jax.core.Tracer):
        return array
    return np.array(array)[()]


def struct_builder(type_spec: fl.StructType) -> Callable[[Sequence[Any]], Any]:
    """Builds the `Struct` that `federated_language` expects from an executor."""
    names = [name for name, _ in type_spec.items()]
    return lambda values: Struct(zip(names, values))


def converter(
    type_spec: fl.Type,
    *,
    tensor: Convert = to_numpy,
    struct: Callable[[fl.StructType], Convert] = pytrees.builder,
    at_clients: Convert | None = None,
    clients: Callable[[Clients], Any] | None = None,
    function: Callable[[Any, fl.FunctionType], Any] | None = None,
) -> Convert:
    """Walks `type_spec` once, and returns a function that converts values of that type.

    Args:
        type_spec: The type of the values.
        tensor: Converts a tensor.
        struct: Gives the function that builds a struct's container from its children.
        at_clients: Converts a client's tensor, if that differs from `tensor`.
        clients: Converts all clients' values at once. By default they become a list.
        function: Converts a function, given its type. By default it is left as it is.
    """

    def make(spec: fl.Type, tensor: Convert) -> Convert:
        if structs.is_per_client(spec):
            if clients:  # The type that the engine gave `value` has lost its Python containers.
                return lambda value: clients(dataclasses.replace(value, member_type=spec.member))
            member = make(spec.member, at_clients or tensor)
            if structs.leaf_types(spec.member):
                return lambda value: remote.tokens_of(value) or each(member)(value)
            nothing = structs.unflatten(spec.member, ())  # The members can't differ.
            return lambda value: [member(nothing)] * value.count
        spec = structs.member(spec)
        if isinstance(spec, fl.TensorType):
            return to_numpy if structs.is_string(spec) else tensor
        if isinstance(spec, fl.SequenceType):
            return each(make(spec.element, tensor))
        if isinstance(spec, fl.StructType):
            build = struct(spec)
            children = [make(child, tensor) for child in spec]
            return lambda value: build([convert(v) for convert, v in zip(children, value)])
        if isinstance(spec, fl.FunctionType) and function:
            return lambda value: function(value, spec)
        return lambda value: value

    def each(convert: Convert) -> Convert:
        return lambda value: [convert(item) for item in columns.to_rows(value)]

    return make(type_spec, tensor)
