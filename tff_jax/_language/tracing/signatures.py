"""Matches a Python function's parameters with the single parameter of a computation."""

import collections
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import federated_language as fl
from federated_language.common_libs.structure import Struct

from tff_jax_executor import api

_P = inspect.Parameter
_NAMED = (_P.POSITIONAL_OR_KEYWORD, _P.KEYWORD_ONLY)


class Signature:
    """A Python function's parameters.

    A computation has one parameter at most. That is *spread* when it is a struct whose fields are
    the function's arguments. Otherwise the function gets it whole.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = getattr(function, "__name__", type(function).__name__)
        self._signature = inspect.signature(function)
        self._parameters = list(self._signature.parameters.values())
        # The name that a field has, where the parameter's own is one that TFF reserves.
        self._keywords = {api.field_name(p.name): p.name for p in self._parameters}

    @property
    def takes_arguments(self) -> bool:
        return bool(self._parameters)

    @property
    def first_keyword(self) -> str | None:
        """The name of the first parameter, if there is one."""
        return self._parameters[0].name if self._parameters else None

    def _accepts(self, *args: Any, **kwargs: Any) -> bool:
        """Whether the function can be called with such arguments."""
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    def declared(self, types: Sequence[fl.Type]) -> tuple[fl.Type | None, bool]:
        """The parameter for the types given to a decorator, and whether it is spread."""
        if not types:
            return self.matched(None)
        if len(types) == 1:
            return self.matched(types[0])
        together = fl.StructType([(None, type_spec) for type_spec in types])
        return self.matched(together, spread=self._accepts(*types))

    def matched(
        self, type_spec: fl.Type, spread: bool | None = None
    ) -> tuple[fl.Type | None, bool]:
        """The parameter for an argument of `type_spec`, and whether it is spread.

        Unless `spread` is true, a function that can take the argument whole gets it so.
        """
        if type_spec is None:
            if self._accepts():
                return None, False
        elif not spread and self._accepts(type_spec):
            return type_spec, False
        elif isinstance(type_spec, fl.StructType):
            named = self._named(type_spec)
            args, kwargs = self._split(named, list(named))
            if self._accepts(*args, **kwargs):
                return named, True
        raise TypeError(
            f"{self.name}{self._signature} can't take an argument of type {type_spec}. Give one "
            "type for each parameter, or a struct with the parameters' names."
        )

    def _named(self, type_spec: fl.StructType) -> fl.StructType:
        """Names unnamed fields after the parameters, so that callers can use keywords."""
        parameters = self._parameters[: len(type_spec)]
        if type_spec.fields() or sum(p.kind in _NAMED for p in parameters) != len(type_spec):
            return type_spec
        fields = [(api.field_name(p.name), t) for p, t in zip(parameters, type_spec)]
        return fl.StructWithPythonType(fields, collections.OrderedDict)

    def _split(
        self, type_spec: fl.StructType, fields: Sequence[Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Gives the unnamed fields as positional arguments, and the named ones as keywords."""
        pairs = [(name, field) for (name, _), field in zip(type_spec.items(), fields)]
        kwargs = {self._keywords.get(name, name): field for name, field in pairs if name}
        return [field for name, field in pairs if not name], kwargs

    def arguments(
        self, value: Any, type_spec: fl.Type, spread: bool
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments to call the function with, for a parameter's `value`."""
        if type_spec is None:
            return [], {}
        if not spread:
            return [value], {}
        node = api.open_node(value)
        return self._split(type_spec, node.children if node else list(value))

    def positions(self, type_spec: fl.StructType) -> list[int]:
        """For each field of a spread parameter, its place among the function's arguments."""
        order = {name: position for position, name in enumerate(self._keywords)}
        keys = [order.get(name, len(order)) if name else -1 for name, _ in type_spec.items()]
        ranked = sorted(range(len(keys)), key=keys.__getitem__)
        return [ranked.index(field) for field in range(len(keys))]

    def pack(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, bool | None]:
        """Packs a call's arguments into one value, and says whether that is spread.

        For a call without arguments, both are `None`.
        """
        bound = self._signature.bind(*args, **kwargs)
        if not bound.kwargs:
            if not bound.args:
                return None, None
            if len(bound.args) == 1:
                return bound.args[0], False
            return bound.args, True
        names = [p.name if p.kind in _NAMED else None for p in self._parameters[: len(bound.args)]]
        if len(names) < len(bound.args) or None in names:
            names = [None] * len(bound.args)
        pairs = [*zip(names, bound.args), *bound.kwargs.items()]
        fields = [(api.field_name(name) if name else None, value) for name, value in pairs]
        return Struct(fields), True
