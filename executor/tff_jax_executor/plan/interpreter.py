"""Evaluates building blocks. An engine supplies the meaning of literals, modules and intrinsics.

A struct evaluates to a tuple, and a function to a Python function of one argument.
"""

from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any

import federated_language as fl
from federated_language import framework

from tff_jax_executor.values import arithmetic, tensors
from tff_jax_proto import local, structs
from tff_jax_proto.local import LocalComputation

# Runs an intrinsic. It takes the interpreter, the argument and the intrinsic's type.
Rule = Callable[[Any, Any, fl.FunctionType], Any]


class Interpreter:
    """Base class of the reference engine and the graph builder, given a rule for each intrinsic."""

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self._rules = rules
        # Each block is parsed once. It is kept here too, so that its `id` can't be reused.
        self._parsed: dict[int, tuple[framework.CompiledComputation, LocalComputation]] = {}

    def constant(self, value: Any, type_spec: fl.TensorType) -> Any:
        """Returns what stands for a literal."""
        raise NotImplementedError

    def call_local(self, computation: LocalComputation, argument: Any) -> Any:
        """Calls a local computation: one that is a StableHLO module."""
        raise NotImplementedError

    def evaluate(self, block: Any, scope: ChainMap[str, Any]) -> Any:
        """Returns the value of `block`. `scope` has the values of the names that it refers to."""
        match block:
            case framework.Reference():
                return scope[block.name]
            case framework.Selection():
                return self.evaluate(block.source, scope)[block.as_index()]
            case framework.Struct():
                return tuple([self.evaluate(child, scope) for child in block.children()])
            case framework.Call():
                function = self.evaluate(block.function, scope)
                if block.argument is None:
                    return function(None)
                return function(self.evaluate(block.argument, scope))
            case framework.Lambda():
                name = block.parameter_name
                return lambda value: self.evaluate(block.result, scope.new_child({name: value}))
            case framework.Block():
                inner = scope.new_child()
                for name, symbol in block.locals:
                    value = self.evaluate(symbol, inner)
                    if name in inner:  # Earlier closures keep seeing the shadowed value.
                        inner = inner.new_child()
                    inner[name] = value
                return self.evaluate(block.result, inner)
            case framework.Literal():
                type_spec = block.type_signature
                return self.constant(tensors.from_literal(block.value, type_spec), type_spec)
            case framework.CompiledComputation():
                if id(block) not in self._parsed:
                    self._parsed[id(block)] = block, local.read(block.to_proto())
                _, computation = self._parsed[id(block)]
                return lambda value: self.call_local(computation, value)
            case framework.Intrinsic():
                return self._intrinsic(block.uri, block.type_signature)
            case framework.Placement():
                return framework.uri_to_placement_literal(block.uri)
        raise NotImplementedError(
            f"tff-jax can't run a {type(block).__name__} block, which refers to data outside the "
            "computation. Pass that data as an argument."
        )

    def zeros(self, type_spec: fl.Type) -> Any:
        """Returns constant zeros of a tensor or struct type."""
        type_spec = structs.member(type_spec)
        if isinstance(type_spec, fl.StructType):
            return tuple(map(self.zeros, type_spec))
        return self.constant(arithmetic.zeros(type_spec), type_spec)

    def _intrinsic(self, uri: str, type_spec: fl.Type) -> Any:
        if uri == "generic_zero":
            return self.zeros(type_spec)
        if uri not in self._rules:
            raise NotImplementedError(f"tff-jax does not know the intrinsic {uri!r}.")
        return lambda value: self._rules[uri](self, value, type_spec)
