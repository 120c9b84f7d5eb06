"""Parses and plans computations, and caches the latest ones by their content."""

import collections
import copy
import functools
import hashlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

import federated_language as fl
import jax
from federated_language.proto import computation_pb2 as pb

import tff_jax_proto.programs
from tff_jax_executor.kernels.kernels import Kernels
from tff_jax_executor.kernels.values import Placed
from tff_jax_executor.plan import graph, planner, stages
from tff_jax_executor.plan.graph import Unfusable, Var
from tff_jax_executor.plan.stages import Stage
from tff_jax_executor.values.devices import Target
from tff_jax_proto import structs
from tff_jax_proto.module import Module

# A round's executables take up to 500 memory maps, and Linux gives a process 65,530.
MAX_PROGRAMS = 64


class Plan:
    """A program's graph and stages, with the executables compiled for them so far."""

    def __init__(self, function: fl.framework.ComputationBuildingBlock) -> None:
        self.function = function
        self.result_type = function.type_signature.result
        self.graph = planner.plan(function)
        self.stages = stages.cut(self.graph)
        read = {var for stage in self.stages for var in stage.per_client}
        # The program's own per-client inputs that are used, without what stages store.
        self.client_inputs = read.intersection(self.graph.per_client)
        self.series: dict[Target, Any] = {}  # What `series` has compiled of it.
        self._kernels: dict[tuple[Stage, Target | None], Kernels] = {}
        self._constants: dict[Target, Placed] = {}

    @functools.cached_property
    def modules(self) -> list[Module]:
        """The stored modules that its stages call."""
        ops = [op for stage in self.stages for op in (*stage.ops, *stage.aggregates)]
        return list(graph.modules(ops))

    @functools.cached_property
    def numbers(self) -> dict[Var, int]:
        """A number for each variable that passes between stages, on which all processes agree."""
        used = []
        for stage in self.stages:
            used += [*stage.shared, *stage.per_client, *stage.outputs]
        used += [var.length for var in used if isinstance(var.length, Var)]
        used += self.graph.per_client
        return {var: number for number, var in enumerate(dict.fromkeys(used))}

    def kernels(self, stage: Stage, target: Target | None) -> Kernels:
        """Returns the functions that run `stage` on `target`. All threads get the same ones."""
        key = stage, target
        if key not in self._kernels:
            self._kernels.setdefault(key, Kernels(stage, target))
        return self._kernels[key]

    def placed_constants(self, target: Target | None) -> Placed:
        """Returns the constants that stages read. They go to a device once, for all calls."""
        if target is None:
            return {}
        if target not in self._constants:
            read = {var for stage in self.stages for var in stage.shared}
            self._constants[target] = {
                (var, target.device): jax.device_put(value, target.device)
                for var, value in self.graph.constants.items()
                if var in read
            }
        return dict(self._constants[target])


class Program:
    """A parsed computation. It is planned when its plan is first needed."""

    def __init__(self, proto: pb.Computation) -> None:
        # The message is copied, since the caller is free to change it.
        self.block = tff_jax_proto.programs.read(copy.deepcopy(proto))
        self.type_signature: fl.FunctionType = self.block.type_signature

    @functools.cached_property
    def plan(self) -> Plan | str:
        """The compiled engine's plan, or the reason that there is none."""
        try:
            return Plan(self.block)
        except Unfusable as reason:
            return str(reason)

    @functools.cached_property
    def has_64_bit_types(self) -> bool:
        return self._has(structs.is_64_bit)

    @functools.cached_property
    def has_clients(self) -> bool:
        return self._has(lambda spec: getattr(spec, "placement", None) is fl.CLIENTS)

    def _has(self, is_wanted: Callable[[fl.Type], bool]) -> bool:
        """Whether any type in the program contains one for which `is_wanted` holds."""
        types: set[fl.Type] = set()
        fl.framework.visit_postorder(self.block, lambda block: types.add(block.type_signature))
        return any(fl.framework.type_contains(t, is_wanted) for t in types)


_lock = threading.Lock()
_programs: collections.OrderedDict[bytes, Program] = collections.OrderedDict()
_digests: dict[int, bytes] = {}  # Keyed by `id`, since hashing a computation would serialize it.


def from_proto(proto: pb.Computation) -> Program:
    """Returns the cached program of a `Computation` message."""
    return from_digest(_digest(proto), lambda: proto)


def from_digest(digest: bytes, proto: Callable[[], pb.Computation]) -> Program:
    """Returns the cached program with this SHA-256. It calls `proto` only if there is none."""
    with _lock:
        if digest in _programs:
            _programs.move_to_end(digest)
            return _programs[digest]
    program = Program(proto())
    with _lock:
        program = _programs.setdefault(digest, program)
        if len(_programs) > MAX_PROGRAMS:
            _programs.popitem(last=False)
    return program


def from_computation(computation: fl.framework.ConcreteComputation) -> Program:
    """Returns the cached program of a computation, which is hashed only on its first call."""
    key = id(computation)
    if key not in _digests:
        _digests[key] = _digest(computation.to_proto())
        weakref.finalize(computation, _digests.pop, key, None)
    return from_digest(_digests[key], computation.to_proto)


def _digest(proto: pb.Computation) -> bytes:
    return hashlib.sha256(proto.SerializeToString(deterministic=True)).digest()
