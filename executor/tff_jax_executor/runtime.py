"""Runs programs with one choice of engine and devices. Contexts and executors are built on it."""

import contextlib
import copy
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeAlias

import federated_language as fl
import jax
import numpy as np

from tff_jax_executor import reference, snapshots
from tff_jax_executor.engine import Run
from tff_jax_executor.kernels import feeds, programs
from tff_jax_executor.kernels.programs import Plan, Program
from tff_jax_executor.kernels.strategy import Grouping
from tff_jax_executor.plan.graph import Unfusable
from tff_jax_executor.values import arguments, devices, held, pytrees, remote, results, tracing
from tff_jax_executor.values.client_array import ClientArray, of_clients
from tff_jax_executor.values.columns import Clients, Value, owned
from tff_jax_executor.workers import report
from tff_jax_executor.workers.interface import Workers
from tff_jax_executor.workers.report import StageRecord
from tff_jax_executor.workers.threads import Threads

_log = logging.getLogger("tff_jax")
Computation: TypeAlias = fl.framework.ConcreteComputation
ENGINES = ("compiled", "reference")


@dataclasses.dataclass
class Profile:
    stages: list[StageRecord] = dataclasses.field(default_factory=list)
    unfusable: str | None = None


class Runtime:
    def __init__(
        self,
        default_num_clients: int = 0,
        device_spec: devices.DeviceSpec = None,
        engine: str = "compiled",
        group_size: int | None = None,
        keep_on_device: bool = False,
        deterministic: bool = False,
        workers: Workers | None = None,
    ) -> None:
        if engine not in ENGINES:
            raise ValueError(f"engine must be 'compiled' or 'reference', got {engine!r}.")
        _require_integer("default_num_clients", default_num_clients, 0)
        if group_size is not None:
            _require_integer("group_size", group_size, 1)
        self.default_num_clients, self.engine = int(default_num_clients), engine
        self.keep_on_device, self._deterministic = keep_on_device, deterministic
        self._grouping = Grouping(group_size and int(group_size))
        self._keeps_tensors = keep_on_device  # Those at the server.
        # Looking up the default device starts JAX's backend, so that waits for the first call.
        self._devices = None if device_spec is None else devices.resolve(device_spec)
        self._given_workers = workers
        self._converters: dict[int, tuple[fl.Type, results.Convert]] | None = None

    @functools.cached_property
    def _workers(self) -> Workers:
        if self._given_workers:
            return self._given_workers
        given = self._devices or devices.resolve(None)
        targets = [devices.target(device, self._deterministic) for device in given]
        return Threads.filling(targets, self._grouping)

    @property
    def target(self) -> devices.Target:
        assert self._workers.target
        return self._workers.target

    @property
    def is_at_sites(self) -> bool:
        return bool(self._given_workers and self._given_workers.are_sites)

    def for_rounds(self, usual_cohort: int | None) -> "Runtime":
        """The same, but the server's results stay on the device, to go into the next call.

        Groups of clients are made for `usual_cohort`, so that other sizes compile nothing new.
        """
        runtime = copy.copy(self)
        vars(runtime).pop("_workers", None)
        runtime._grouping = self._grouping._replace(usual_cohort=usual_cohort)
        runtime._keeps_tensors, runtime._converters = True, {}
        return runtime

    def invoke(self, computation: Computation, argument: Any) -> Any:
        """Calls `computation` on a Python value, and returns one."""
        return self._invoke(computation, lambda: ingest(argument, computation.type_signature))

    def invoke_later(self, computation: Computation, argument: Any) -> Coroutine[Any, Any, Any]:
        """As `invoke`, on a thread once it is awaited. The argument is copied now."""
        return snapshots.read_now(
            lambda: owned(ingest(argument, computation.type_signature)),
            lambda value: self._invoke(computation, lambda: value),
        )

    def _invoke(self, computation: Computation, read: Callable[[], Value]) -> Any:
        type_spec = computation.type_signature
        program = programs.from_computation(computation)
        # Under the caller's trace, 64 bits are on only for a program that declares them.
        wide = tracing.is_tracing() and program.has_64_bit_types
        with jax.enable_x64(True) if wide else contextlib.nullcontext():
            value = self.run(program, type_spec, read())
            return self._to_python(value, type_spec.result)

    def run(
        self, function: Any, spec: fl.FunctionType, value: Value, profile: Profile | None = None
    ) -> Value:
        """Calls a `Program`, or a function that one returned, on a value in an engine's form."""
        count = arguments.count_clients(value, spec.parameter, self.default_num_clients)
        is_traced = tracing.is_tracing()
        workers = Threads([None]) if is_traced else self._workers
        if not workers.are_sites:
            remote.refuse(value)
        # All dtypes are explicit from here on, so 64 bits widen nothing.
        with contextlib.nullcontext() if is_traced else jax.enable_x64(True):
            if isinstance(function, Program) and self.engine == "compiled":
                try:
                    if not isinstance(function.plan, Plan):
                        raise Unfusable(function.plan)
                    run = Run(function.plan, count, workers, self.keep_on_device)
                    return run(value, profile.stages if profile else None)
                except Unfusable as reason:
                    if workers.are_sites and function.has_clients:
                        raise ValueError(
                            f"Sites can't run this computation, because {reason}, so that it has "
                            "no plan for them to check. Rewrite that part."
                        ) from None
                    _log.info("Running on the reference engine, because %s.", reason)
                    if profile:
                        profile.stages, profile.unfusable = [], str(reason)
            if workers.are_sites:
                remote.refuse(value)
            block = function.block if isinstance(function, Program) else function
            return reference.run(block, spec, value, count, workers.target)

    def _to_python(self, value: Value, type_spec: fl.Type) -> Any:
        if tracing.is_tracing():
            return results.converter(type_spec, tensor=lambda x: x, function=self._function)(value)
        with jax.enable_x64(True):
            if not self._keeps_tensors:
                return results.converter(type_spec, function=self._function)(self._fetching(value))
            if self._converters is None:
                return self._keeping(type_spec)(value)
            if id(type_spec) not in self._converters:  # Equal types may differ in containers.
                self._converters[id(type_spec)] = type_spec, self._keeping(type_spec)
            return self._converters[id(type_spec)][1](value)

    def _keeping(self, type_spec: fl.Type) -> results.Convert:
        return results.converter(
            type_spec,
            tensor=self._to_device,
            at_clients=results.to_numpy,
            clients=self._client_array if self.keep_on_device else None,
            function=self._function,
        )

    def _fetching(self, value: Value) -> Value:
        """Starts all copies to the host, so that reading them waits only once."""
        if not self.target.is_cpu:
            for leaf in jax.tree.leaves(value):
                if isinstance(leaf, jax.Array):
                    leaf.copy_to_host_async()
        return value

    def _to_device(self, tensor: Any) -> Any:
        if known := held.of(tensor):  # It is there already, whatever stands for it.
            return known.on(self.target.device) if self.keep_on_device else tensor
        # JAX may use a NumPy array in place, which the caller is free to change after the call.
        own = tensor if isinstance(tensor, jax.Array) else np.array(tensor)
        device = self.target.device
        placed: Any = own if feeds.is_on(own, device) else jax.device_put(own, device)
        return placed.block_until_ready()

    def _client_array(self, clients: Clients) -> ClientArray:
        return of_clients(clients, self.target.device)

    def _function(self, function: Any, type_spec: fl.FunctionType) -> Any:
        """A function that a computation returned, as a Python function."""

        def call(*args: Any, **kwargs: Any) -> Any:
            argument = ingest(pack(type_spec, args, kwargs), type_spec)
            return self._to_python(self.run(function, type_spec, argument), type_spec.result)

        return call

    def explain(self, computation: Computation) -> str:
        plan = programs.from_computation(computation).plan
        if self.engine == "reference" or not isinstance(plan, Plan):
            return self._reference_line(plan if isinstance(plan, str) else None)
        lines = [line for i, s in enumerate(plan.stages, 1) for line in report.describe(s, i)]
        return "\n".join(lines) or "No stages: the computation only rearranges its argument."

    def profile(self, computation: Computation, argument: Any) -> str:
        type_spec, profile = computation.type_signature, Profile()
        program = programs.from_computation(computation)
        times = [time.perf_counter()]
        value = ingest(argument, type_spec)
        times.append(time.perf_counter())
        value = self.run(program, type_spec, value, profile)
        times.append(time.perf_counter())
        self._to_python(value, type_spec.result)
        times.append(time.perf_counter())
        reading, running, returning = map(report.milliseconds, np.diff(times))
        lines = [f"Reading the argument {reading}, running {running}, returning {returning}"]
        if self.engine == "reference" or profile.unfusable:
            lines.append(self._reference_line(profile.unfusable))
        for number, record in enumerate(profile.stages, 1):
            lines += report.describe(record.stage, number, record)
        return "\n".join(lines)

    def _reference_line(self, unfusable: str | None) -> str:
        reason = "the context asks for it" if self.engine == "reference" else unfusable
        return f"Runs on the reference engine, one client at a time, because {reason}."


def pack(type_spec: fl.FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A computation has one parameter at most; several arguments are its fields."""
    parameter = type_spec.parameter
    if parameter is None and not args and not kwargs:
        return None
    if parameter is not None and len(args) == 1 and not kwargs:
        return args[0]
    if not isinstance(parameter, fl.StructType):
        expected = "no argument" if parameter is None else f"one argument of type {parameter}"
        raise TypeError(f"Expected {expected}, got {len(args)} and the keywords {list(kwargs)}.")
    if not kwargs:
        return args
    keywords = {pytrees.field_name(name): value for name, value in kwargs.items()}
    return fl.framework.pack_args_into_struct(args, keywords, parameter)


def ingest(argument: Any, type_spec: fl.FunctionType) -> Value:
    if type_spec.parameter is None:
        if argument is not None:
            raise TypeError(f"A computation of type {type_spec} takes no argument.")
        return None
    return arguments.ingest(argument, type_spec.parameter)


def _require_integer(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")
