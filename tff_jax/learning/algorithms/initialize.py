"""An algorithm's `initialize`, which keeps the weights out of XLA's compiler where it can."""

import functools
from collections.abc import Callable

import federated_language as fl
import jax
from federated_language import framework
from federated_language.proto import computation_pb2 as pb

from tff_jax._language import contexts
from tff_jax._language.computations import Computation
from tff_jax._language.decorators import federated_computation, jax_computation
from tff_jax._language.intrinsics import federated_eval
from tff_jax._support import trees
from tff_jax.learning.algorithms.round import State
from tff_jax.learning.models.weights import Weights
from tff_jax_executor import api


class Initialize(Computation):
    """Its proto holds the weights as constants, which takes seconds for each hundred megabytes.

    So that is made only to be saved or nested. A plain call passes the weights as an argument.
    """

    def __init__(self, first_state: Callable[[Weights], State], weights: Weights) -> None:
        self._first_state, self._weights = first_state, weights
        with jax.enable_x64(False):  # As in the proto, which has no 64-bit parameter.
            self._from_weights = jax_computation(first_state, api.infer_type(weights))
        state = fl.FederatedType(self._from_weights.type_signature.result, fl.SERVER)
        type_spec = fl.FunctionType(None, state)
        super().__init__(pb.Computation(type=type_spec.to_proto()), type_spec)

    def _invoke(self, argument: None) -> State:
        if isinstance(contexts.current(), contexts.LocalContext):
            return self._from_weights(self._weights)
        return super()._invoke(argument)

    @functools.cached_property
    def _whole(self) -> Computation:
        first = jax_computation(lambda: self._first_state(trees.as_arrays(self._weights)))
        return federated_computation(lambda: federated_eval(first, fl.SERVER))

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
