"""TFF's processes: an `initialize` and a `next` whose types are known to fit together."""

from typing import NamedTuple

import federated_language as fl

from tff_jax._language.computations import concrete
from tff_jax._support.aliases import Traced, ValueLike
from tff_jax_proto import structs


class IterativeProcess:
    """A state, and a step from it to the next.

    Args:
        initialize_fn: A computation without a parameter, which gives the first state.
        next_fn: One whose only or first parameter is the state, as its only or first result is.
        next_is_multi_arg: Whether the state is the first of several parameters. By default the
            types decide.

    Attributes:
        initialize: The computation `initialize_fn`.
        next: The computation `next_fn`.
        state_type: The type of the state, as `next` takes it.
    """

    def __init__(
        self, initialize_fn: Traced, next_fn: Traced, next_is_multi_arg: bool | None = None
    ) -> None:
        first = concrete(initialize_fn, "make a process of").type_signature
        step = concrete(next_fn, "make a process of").type_signature
        if first.parameter is not None:
            raise TypeError(f"initialize_fn must take no argument, but it takes {first.parameter}.")
        places = _places(step.parameter, next_is_multi_arg)
        state = next((place for place in places if _takes(place, first.result)), None)
        if state is None:
            raise TypeError(
                f"next_fn must take the state first. initialize_fn gives {first.result}, and "
                f"next_fn takes {step.parameter}."
            )
        if not any(_takes(state, place) for place in _places(step.result, None)):
            raise TypeError(
                f"next_fn must return the state first, as {state}. It returns {step.result}."
            )
        self.initialize = initialize_fn
        self.next = next_fn
        self.state_type = state


def _places(type_spec: fl.Type | None, is_first: bool | None) -> list[fl.Type]:
    """Lists where a state may be: the whole type, or its first field. `None` allows both."""
    places = []
    if type_spec is not None and not is_first:
        places.append(type_spec)
    if isinstance(type_spec, fl.StructType) and len(type_spec) and is_first is not False:
        places.append(type_spec[0])
    return places


def _takes(target: fl.Type, source: fl.Type) -> bool:
    """Whether `source` can be passed as `target`. Dicts match by name, since JAX reorders them."""
    if isinstance(target, fl.FederatedType) and isinstance(source, fl.FederatedType):
        is_placed = target.placement is source.placement and source.all_equal >= target.all_equal
        return is_placed and _takes(target.member, source.member)
    if isinstance(target, fl.StructType) and isinstance(source, fl.StructType):
        positions = structs.match_fields(source, target)
        return positions is not None and all(map(_takes, target, (source[i] for i in positions)))
    return target.is_assignable_from(source)


class MeasuredProcessOutput(NamedTuple):
    """What the `next` of a `MeasuredProcess` returns.

    Attributes:
        state: The state for the next call.
        result: What this call computed.
        measurements: Facts about the process itself, such as how many values it clipped.
    """

    state: ValueLike
    result: ValueLike
    measurements: ValueLike


class MeasuredProcess(IterativeProcess):
    """An `IterativeProcess` that reports on each step.

    Args:
        initialize_fn: A computation without a parameter, which gives the first state.
        next_fn: One that takes the state first, and returns a `MeasuredProcessOutput`.
        next_is_multi_arg: As for `IterativeProcess`.
    """

    def __init__(
        self, initialize_fn: Traced, next_fn: Traced, next_is_multi_arg: bool | None = None
    ) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg)
        result = next_fn.type_signature.result
        fields = tuple(result.fields()) if isinstance(result, fl.StructType) else ()
        if fields != MeasuredProcessOutput._fields:
            raise TypeError(f"next_fn must return a MeasuredProcessOutput, not {result}.")


class AggregationProcess(MeasuredProcess):
    """A `MeasuredProcess` from clients' values to one at the server.

    It can be an algorithm's `aggregator=`, or stand inside another aggregator. Its values are then
    the updates, which have the type of the model's trained parameters, and its measurements are
    metrics. A client that is empty or not finite comes with zeros and the weight 0.

    Args:
        initialize_fn: A computation without a parameter, which gives a state at the server.
        next_fn: One of the state, the clients' values and perhaps their weights. It returns a
            `MeasuredProcessOutput` whose fields are at the server.
    """

    def __init__(self, initialize_fn: Traced, next_fn: Traced) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg=True)
        step = next_fn.type_signature
        state, *given = step.parameter
        is_placed = all(_is_at(fl.SERVER, each) for each in (state, *step.result))
        if not (is_placed and given and all(_is_at(fl.CLIENTS, each) for each in given)):
            raise TypeError(
                "next_fn must take a state at the server and then values at the clients, and "
                f"return only values at the server. Its type is {step}."
            )

    @property
    def is_weighted(self) -> bool:
        """Whether `next` takes the clients' weights too."""
        return len(self.next.type_signature.parameter) == 3


def _is_at(placement: fl.framework.PlacementLiteral, type_spec: fl.Type) -> bool:
    return isinstance(type_spec, fl.FederatedType) and type_spec.placement is placement
