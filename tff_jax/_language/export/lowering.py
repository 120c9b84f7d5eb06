"""Replaces the building blocks that TFF 0.52 can't run by ones that it can."""

import itertools
from collections.abc import Mapping

import federated_language as fl
from federated_language import framework as bb

from tff_jax._language.export import closures, stand_ins
from tff_jax._language.values import Block
from tff_jax_executor import api
from tff_jax_proto import structs

_IN_TFF = frozenset(
    "federated_aggregate federated_apply federated_broadcast federated_eval_at_clients "
    "federated_eval_at_server federated_map federated_map_all_equal federated_mean federated_sum "
    "federated_value_at_clients federated_value_at_server federated_zip_at_clients "
    "federated_zip_at_server sequence_map sequence_reduce".split()
)


def refusal(what: str, fix: str) -> ValueError:
    """The error for something that TFF can't run, with what the user can do about it."""
    return ValueError(
        f"TFF's XLA runtime can't run {what}. {fix}, or keep tff-jax's own format with save()."
    )


def lower(function: Block) -> Block:
    """Gives the same function, written only with the building blocks that TFF runs."""
    result = function.type_signature.result
    gives_sequence = bb.type_contains(result, lambda each: isinstance(each, fl.SequenceType))
    if gives_sequence and bb.contains_called_intrinsic(function, "sequence_map"):
        raise refusal("a program that returns a sequence_map", "Reduce the sequence")
    return _Lowering().rewrite(function, {})


class _Lowering:
    """One rewrite. Each variable gets a new name, so that moving a block keeps its meaning."""

    def __init__(self) -> None:
        self._names = (f"v{number}" for number in itertools.count())

    def rewrite(self, block: Block, scope: Mapping[str, Block]) -> Block:
        """Rewrites `block`. `scope` says what stands for each variable that it may read."""
        match block:
            case bb.Reference():
                return scope[block.name]
            case bb.Selection():
                return bb.Selection(self.rewrite(block.source, scope), index=block.as_index())
            case bb.Struct():
                return bb.Struct([(name, self.rewrite(x, scope)) for name, x in block.items()])
            case bb.Lambda(parameter_type=None):
                return bb.Lambda(None, None, self.rewrite(block.result, scope))
            case bb.Lambda():
                parameter = bb.Reference(next(self._names), block.parameter_type)
                result = self.rewrite(block.result, {**scope, block.parameter_name: parameter})
                return bb.Lambda(parameter.name, block.parameter_type, result)
            case bb.Block():
                return self._block(block, dict(scope))
            case bb.Call():
                return self._call(block, scope)
            case bb.CompiledComputation() if api.noise.asks_for_secret(block.type_signature):
                raise refusal(
                    "the drawing of a secret key for privacy noise",
                    "Call a private `initialize` in tff-jax, and give TFF the state; or for an "
                    "experiment, give the algorithm a noise_seed=",
                )
            case bb.Literal():
                if structs.is_string(block.type_signature):
                    raise refusal("a constant that is text", "Pass it as an argument")
                return stand_ins.constant(block.value, block.type_signature)
            case bb.Intrinsic() if block.uri not in _IN_TFF:
                if block.uri not in stand_ins.INTRINSICS:
                    raise refusal(block.uri, "Write the program without it")
                return self.rewrite(stand_ins.INTRINSICS[block.uri](block.type_signature), {})
        return block

    def _block(self, block: Block, scope: dict[str, Block]) -> Block:
        """Rewrites a block of local variables. A function is copied to where it is used."""
        symbols = []
        for name, symbol in block.locals:
            value = self.rewrite(symbol, scope)
            if _is_written_out(value):
                scope[name] = value
            else:
                scope[name] = bb.Reference(next(self._names), value.type_signature)
                symbols.append((scope[name].name, value))
        result = self.rewrite(block.result, scope)
        return bb.Block(symbols, result) if symbols else result

    def _call(self, call: Block, scope: Mapping[str, Block]) -> Block:
        """Rewrites a call, so that no function that an intrinsic gets captures a variable."""
        argument = None if call.argument is None else self.rewrite(call.argument, scope)
        if isinstance(call.function, bb.Lambda) and _is_written_out(argument):
            inner = {**scope, call.function.parameter_name: argument}
            return self.rewrite(call.function.result, inner)
        function = self.rewrite(call.function, scope)
        if not isinstance(function, bb.Intrinsic) or not closures.captures(argument):
            return bb.Call(function, argument)
        closed = closures.close(function.uri, argument)
        if closed is None:
            raise refusal(
                f"a {function.uri} whose function captures such a value",
                "Pass what it captures as part of its argument",
            )
        return closed


def _is_written_out(block: Block | None) -> bool:
    """Whether it is a function that can stand in for its name, so that nothing captures that."""
    return isinstance(block, bb.Lambda | bb.CompiledComputation)
