"""Rewrites a call of an intrinsic whose function captures variables, which TFF refuses.

The captured values travel as data instead: beside the mapped value, or in a reduction's state. Each
intrinsic has a "closer", which takes the intrinsic's argument, the struct of captured values, and a
`call` that runs one of the functions with such a struct in place of what it captured.
"""

from collections.abc import Callable, Iterator
from typing import Any

import federated_language as fl
from federated_language import framework as bb

from tff_jax._language.values import Block

Path = tuple[Any, ...]  # A variable's name, and the indexes that select from it.


def captures(argument: Block) -> dict[Path, Block]:
    """What the functions in an intrinsic's `argument` read from outside themselves."""
    parts = argument.children() if isinstance(argument, bb.Struct) else [argument]
    functions = [part for part in parts if isinstance(part.type_signature, fl.FunctionType)]
    return dict(pair for function in functions for pair in _free(function, frozenset()))


def close(uri: str, argument: Block) -> Block | None:
    """The same call with functions that capture nothing, or `None` if there is no such form."""
    found = captures(argument)
    captured = bb.Struct(list(found.values()))
    kinds = fl.TensorType, fl.StructType, fl.SequenceType
    is_data = bb.type_contains_only(captured.type_signature, lambda t: isinstance(t, kinds))
    if not is_data or uri not in _CLOSERS:
        return None

    def call(function: Block, value: Block | None, passed: Block) -> Block:
        """Calls `function` on `value`, with `passed` in place of `captured`."""
        fields = {path: bb.Selection(passed, index=index) for index, path in enumerate(found)}

        def replace(block: Block) -> tuple[Block, bool]:
            path = _path(block)
            return (fields[path], True) if path in fields else (block, False)

        return bb.Call(bb.transform_preorder(function, replace)[0], value)

    return _CLOSERS[uri](argument, captured, call)


def _path(block: Block) -> Path | None:
    """The path of a variable or of a selection from one. Any other block has none."""
    if isinstance(block, bb.Selection) and (source := _path(block.source)):
        return (*source, block.as_index())
    return (block.name,) if isinstance(block, bb.Reference) else None


def _free(block: Block, bound: frozenset[str]) -> Iterator[tuple[Path, Block]]:
    """Yields what `block` reads from variables that neither it nor `bound` defines."""
    if path := _path(block):
        if path[0] not in bound:
            yield path, block
        return
    if isinstance(block, bb.Lambda):
        bound |= {block.parameter_name}
    elif isinstance(block, bb.Block):
        bound |= {name for name, _ in block.locals}
    for child in block.children():
        yield from _free(child, bound)


def _function(near: Block, types: list[fl.Type], body: Callable[..., Block]) -> Block:
    """A lambda of a struct of `types`, whose parameter is unlike any name in `near`."""
    parameter = bb.Reference(next(bb.unique_name_generator(near, "closed")), fl.StructType(types))
    fields = [bb.Selection(parameter, index=index) for index in range(len(types))]
    return bb.Lambda(parameter.name, parameter.type_signature, body(*fields))


def _first(pair: Block) -> Block:
    return bb.Selection(pair, index=0)


def _step(op: Block, captured: Block, call: Callable[..., Block], merges: bool = False) -> Block:
    """`op` of a reduction whose state is a pair: its own, and what is captured."""
    own, other = op.type_signature.parameter
    state = fl.StructType([own, captured.type_signature])

    def step(pair: Block, element: Block) -> Block:
        passed = bb.Selection(pair, index=1)
        both = bb.Struct([_first(pair), _first(element) if merges else element])
        return bb.Struct([call(op, both, passed), passed])

    return _function(op, [state, state if merges else other], step)


def _reduce(argument: Block, captured: Block, call: Callable[..., Block]) -> Block:
    """The closer of `sequence_reduce`. The captured values ride in the state."""
    sequence, zero, op = argument.children()
    step = _step(op, captured, call)
    closed = bb.Struct([sequence, bb.Struct([zero, captured]), step])
    state = step.type_signature.parameter[0]
    parameter = fl.StructType([sequence.type_signature, state, step.type_signature])
    reduce = bb.Intrinsic("sequence_reduce", fl.FunctionType(parameter, step.type_signature.result))
    return _first(bb.Call(reduce, closed))


def _aggregate(argument: Block, captured: Block, call: Callable[..., Block]) -> Block:
    """The closer of `federated_aggregate`. The captured values ride in the state."""
    value, zero, accumulate, merge, report = argument.children()
    types = [report.type_signature.parameter, captured.type_signature]
    steps = _step(accumulate, captured, call), _step(merge, captured, call, merges=True)
    closed = _function(report, types, lambda own, passed: call(report, own, passed))
    return bb.create_federated_aggregate(value, bb.Struct([zero, captured]), *steps, closed)


def _map(argument: Block, captured: Block, call: Callable[..., Block]) -> Block:
    """The closer of a map. The captured values are placed, and zipped with the mapped one."""
    function, value = argument.children()
    placed = bb.create_federated_value(captured, value.type_signature.placement)
    types = [value.type_signature.member, captured.type_signature]
    closed = _function(function, types, lambda own, passed: call(function, own, passed))
    both = bb.create_federated_zip(bb.Struct([value, placed]))
    return bb.create_federated_map_or_apply(closed, both)


def _eval(placement: Any) -> Callable[..., Block]:
    """Gives the closer of `federated_eval`, which becomes a map over the captured values."""

    def closer(function: Block, captured: Block, call: Callable[..., Block]) -> Block:
        types = [captured.type_signature]
        closed = _function(function, types, lambda passed: call(function, None, passed))
        placed = bb.create_federated_value(bb.Struct([captured]), placement)
        apply = bb.create_federated_apply if placement is fl.SERVER else bb.create_federated_map
        return apply(closed, placed)

    return closer


_CLOSERS: dict[str, Callable[..., Block]] = {
    "federated_aggregate": _aggregate,
    "federated_apply": _map,
    "federated_eval_at_clients": _eval(fl.CLIENTS),
    "federated_eval_at_server": _eval(fl.SERVER),
    "federated_map": _map,
    "sequence_reduce": _reduce,
}
