"""Computations that call another one with some of its arguments filled in.

Those arguments stay outside the proto, so that many such computations share one compiled program.
"""

import functools

import federated_language as fl
import jax
import numpy as np
from federated_language import framework
from federated_language.proto import computation_pb2 as pb

from tff_jax._language.computations import Computation
from tff_jax._language.intrinsics import federated_eval
from tff_jax._language.running import contexts
from tff_jax._language.tracing.decorators import federated_computation, jax_computation
from tff_jax._support import trees
from tff_jax._support.aliases import Tree
from tff_jax_executor import api
from tff_jax_proto import files, structs


class Deferred(Computation):
    """Calls `function`. Its own proto is made only when it is to be saved, nested or exported."""

    def __init__(self, function: Computation, type_spec: fl.FunctionType) -> None:
        self.function = function
        super().__init__(pb.Computation(type=type_spec.to_proto()), type_spec)

    @property
    def _whole(self) -> Computation:
        """An ordinary computation that does the same, with the arguments in it as constants."""
        raise NotImplementedError

    def to_proto(self) -> pb.Computation:
        return self._whole.to_proto()

    def to_building_block(self) -> framework.ComputationBuildingBlock:
        return self._whole.to_building_block()

    def to_compiled_building_block(self) -> framework.CompiledComputation:
        return self._whole.to_compiled_building_block()

    def __eq__(self, other: object) -> bool:
        return self is other or self._whole == other

    def __hash__(self) -> int:
        return hash(self._whole)


class Bound(Deferred):
    """Calls `function` on an `argument` at the server, as an algorithm's `initialize` does.

    A proto with the argument in it takes seconds for each hundred megabytes, and ends at 2 GiB.
    """

    def __init__(self, function: Computation, argument: Tree) -> None:
        self._argument = argument
        super().__init__(function, fl.FunctionType(None, function.type_signature.result))

    @property
    def arrays(self) -> list[np.ndarray]:
        """The argument's arrays, in the order of its type."""
        parameter = self.function.type_signature.parameter
        return list(map(np.asarray, structs.flatten(api.ingest(self._argument, parameter))))

    def _invoke(self, argument: None) -> Tree:
        if isinstance(contexts.current(), framework.FederatedComputationContext):
            return super()._invoke(argument)
        return self.function(self._argument)

    @functools.cached_property
    def _whole(self) -> Computation:
        if sum(array.nbytes for array in self.arrays) > files.MAX_BYTES:
            raise ValueError(
                "The computation's weights are over 2 GiB, which no proto can hold. Call it from "
                "Python, and pass its result to the computation that needs it."
            )
        with jax.enable_x64(False):
            argument = jax_computation(lambda: trees.as_arrays(self._argument))
        return federated_computation(lambda: self.function(federated_eval(argument, fl.SERVER)))
