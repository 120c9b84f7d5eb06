"""`federated_language`'s type classes, with constructors that take all that `to_type` does."""

from collections.abc import Callable
from typing import Any

import federated_language as fl

from tff_jax_executor import api


def _standing_for(original: type) -> Callable[[Callable[..., fl.Type]], Any]:
    """Makes a class that is constructed by the decorated function, and is `original` otherwise."""

    def decorate(construct: Callable[..., fl.Type]) -> Any:
        class Alias(type):
            __call__ = staticmethod(construct)

            def __instancecheck__(cls, instance: object) -> bool:
                return isinstance(instance, original)

            def __subclasscheck__(cls, subclass: type) -> bool:
                return subclass is cls or issubclass(subclass, original)

            def __getattr__(cls, name: str) -> Any:
                return getattr(original, name)

        return Alias(original.__name__, (), {"__doc__": construct.__doc__, "__module__": "tff_jax"})

    return decorate


@_standing_for(fl.TensorType)
def TensorType(dtype: Any, shape: Any = ()) -> fl.Type:
    """A tensor. `None` in `shape` is a dimension that may vary."""
    return api.tensor_type(dtype, shape)


@_standing_for(fl.StructType)
def StructType(elements: Any) -> fl.Type:
    """A struct, from a dict or from a list of types and `(name, type)` pairs."""
    return fl.StructType(_fields(elements))


@_standing_for(fl.StructWithPythonType)
def StructWithPythonType(elements: Any, container_type: type) -> fl.Type:
    """A struct whose values come in `container_type`."""
    return fl.StructWithPythonType(_fields(elements), container_type)


@_standing_for(fl.SequenceType)
def SequenceType(element: Any) -> fl.Type:
    """Any number of elements of one type, such as a client's batches."""
    return fl.SequenceType(api.to_type(element))


@_standing_for(fl.FederatedType)
def FederatedType(member: Any, placement: Any, all_equal: bool | None = None) -> fl.Type:
    """A value at the `SERVER`, or one at each of the `CLIENTS`."""
    return fl.FederatedType(api.to_type(member), placement, all_equal)


@_standing_for(fl.FunctionType)
def FunctionType(parameter: Any, result: Any) -> fl.Type:
    """A function. `parameter` is `None` if it takes nothing."""
    return fl.FunctionType(
        None if parameter is None else api.to_type(parameter), api.to_type(result)
    )


def _fields(elements: Any) -> list[tuple[str | None, fl.Type]]:
    if api.is_named_field(elements):
        elements = [elements]
    node = api.open_node(elements) or api.Node([], list(elements), None)
    if any(node.names):
        return list(zip(node.names, map(api.to_type, node.children)))
    pairs = (item if api.is_named_field(item) else (None, item) for item in node.children)
    return [(name, api.to_type(field)) for name, field in pairs]
