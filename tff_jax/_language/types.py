"""`federated_language`'s type classes, with constructors that take all that `to_type` does."""

from collections.abc import Callable, Sequence
from typing import Any

import federated_language as fl
from jax.typing import DTypeLike

from tff_jax._support.aliases import TypeSpec
from tff_jax_executor import api


def _standing_for(original: type) -> Callable[[Callable[..., fl.Type]], Any]:
    """Turns the decorated function into a class that stands for `original`.

    Calling the class calls the function. To `isinstance`, and in its attributes, it is `original`.
    """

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
def TensorType(dtype: DTypeLike, shape: Sequence[int | None] | None = ()) -> fl.Type:
    """The type of an array.

    Args:
        dtype: A NumPy, JAX or Python dtype.
        shape: Its sizes, with `None` for one that may vary.
    """
    return api.tensor_type(dtype, shape)


@_standing_for(fl.StructType)
def StructType(elements: Any) -> fl.Type:
    """The type of a fixed number of fields.

    Args:
        elements: A dict of types, or a list of types and `(name, type)` pairs.
    """
    return fl.StructType(_fields(elements))


@_standing_for(fl.StructWithPythonType)
def StructWithPythonType(elements: Any, container_type: type) -> fl.Type:
    """The type of a struct whose values come in a Python container.

    Args:
        elements: A dict of types, or a list of types and `(name, type)` pairs.
        container_type: Such as `dict` or a named tuple's class.
    """
    return fl.StructWithPythonType(_fields(elements), container_type)


@_standing_for(fl.SequenceType)
def SequenceType(element: TypeSpec) -> fl.Type:
    """The type of any number of like elements, such as a client's batches.

    Args:
        element: The type of one.
    """
    return fl.SequenceType(api.to_type(element))


@_standing_for(fl.FederatedType)
def FederatedType(
    member: TypeSpec, placement: fl.framework.PlacementLiteral, all_equal: bool | None = None
) -> fl.Type:
    """The type of a value at the server, or of one at each client.

    Args:
        member: The type of the server's value, or of one client's.
        placement: `SERVER` or `CLIENTS`.
        all_equal: Whether all clients have the same member. By default they don't.
    """
    return fl.FederatedType(api.to_type(member), placement, all_equal)


@_standing_for(fl.FunctionType)
def FunctionType(parameter: TypeSpec, result: TypeSpec) -> fl.Type:
    """The type of a computation.

    Args:
        parameter: The type of its argument; `None` if it takes nothing.
        result: The type of what it returns.
    """
    taken = None if parameter is None else api.to_type(parameter)
    return fl.FunctionType(taken, api.to_type(result))


def _fields(elements: Any) -> list[tuple[str | None, fl.Type]]:
    """Gives a struct's fields as pairs of a name, or `None`, and a type."""
    if api.is_named_field(elements):
        elements = [elements]
    node = api.open_node(elements) or api.Node([], list(elements), None)
    if any(node.names):
        return list(zip(node.names, map(api.to_type, node.children)))
    pairs = (item if api.is_named_field(item) else (None, item) for item in node.children)
    return [(name, api.to_type(field)) for name, field in pairs]
