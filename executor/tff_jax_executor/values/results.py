"""Turns a value in an engine's form into Python containers."""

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
    """A scalar, or a copy that the caller owns and may write to. A held array stays as it is."""
    return array if held.of(array) or isinstance(array, jax.core.Tracer) else np.array(array)[()]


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
    """Walks `type_spec` once, and returns the function that converts its values.

    `at_clients` stands in for `tensor` there, unless `clients` converts all their values at once.
    """

    def make(spec: fl.Type, tensor: Convert) -> Convert:
        if structs.is_per_client(spec):
            if clients:  # The engine's own type has no Python containers.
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
            build, children = struct(spec), [make(child, tensor) for child in spec]
            return lambda value: build([convert(v) for convert, v in zip(children, value)])
        if isinstance(spec, fl.FunctionType) and function:
            return lambda value: function(value, spec)
        return lambda value: value

    def each(convert: Convert) -> Convert:
        return lambda value: [convert(item) for item in columns.to_rows(value)]

    return make(type_spec, tensor)
