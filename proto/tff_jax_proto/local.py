"""A local computation: the `Computation` proto that holds one module and its bindings."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import federated_language as fl
from federated_language.proto import computation_pb2 as pb
from google.protobuf import any_pb2

from tff_jax_proto import bindings, decoding, payloads, structs
from tff_jax_proto.module import Module


@dataclasses.dataclass(frozen=True)
class LocalComputation:
    """A loaded module, with the index in it of each tensor of its parameter and its result."""

    type_signature: fl.FunctionType
    module: Module
    parameter_indexes: list[int]
    result_indexes: list[int]

    def call(self, run: Callable[[Module, list[Any]], Sequence[Any]], argument: Any) -> Any:
        """Applies the bindings around `run`. The argument and the result are nested tuples."""
        arguments: list[Any] = [None] * len(self.parameter_indexes)
        for index, leaf in zip(self.parameter_indexes, structs.flatten(argument)):
            arguments[index] = leaf
        results = run(self.module, arguments)
        ordered = (results[index] for index in self.result_indexes)
        return structs.unflatten(self.type_signature.result, ordered)


def create(
    payload: any_pb2.Any,
    type_spec: fl.FunctionType,
    parameter_indexes: Sequence[int],
    result_indexes: Sequence[int],
) -> pb.Computation:
    """Builds the proto, and checks it as a reader would."""
    xla = pb.Xla(hlo_module=payload, result=bindings.make(type_spec.result, result_indexes))
    if type_spec.parameter is not None:
        xla.parameter.CopyFrom(bindings.make(type_spec.parameter, parameter_indexes))
    proto = pb.Computation(type=type_spec.to_proto(), xla=xla)
    read(proto)
    return proto


def read(proto: pb.Computation) -> LocalComputation:
    """Loads a local computation, and checks that its type, bindings and module agree."""
    if proto.HasField("tensorflow"):
        raise NotImplementedError(
            "This program has a TensorFlow computation (tff.tensorflow.computation), and tff-jax "
            "runs only XLA. Rewrite that function with @tff_jax.jax_computation."
        )
    type_spec = decoding.type_of(proto.type)
    if not isinstance(type_spec, fl.FunctionType):
        raise ValueError(f"An XLA computation must have a function type, not {type_spec}.")
    xla = proto.xla
    module = _load(xla.hlo_module.type_url, xla.hlo_module.value)
    parameters = bindings.read(xla.parameter, type_spec.parameter, module.arguments, "parameter")
    results = bindings.read(xla.result, type_spec.result, module.results, "result")
    return LocalComputation(type_spec, module, parameters, results)


@functools.lru_cache(maxsize=256)
def _load(type_url: str, value: bytes) -> Module:
    """Unpacks a payload. A proto repeats it at each call, and the cache makes those one module."""
    return payloads.unpack(any_pb2.Any(type_url=type_url, value=value))
