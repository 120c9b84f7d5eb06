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
from tff_jax_executor.series.series import Series, is_possible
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
    """What one call did: a record for each stage, or why it fell back to the reference engine."""

    stages: list[StageRecord] = dataclasses.field(default_factory=list)
    unfusable: str | None = None


class Runtime:
    """Runs computations on one engine and one set of devices or workers.

    Args:
        default_num_clients: The size of the cohort when a call's argument doesn't show it.
        device_spec: The devices to run on. By default, JAX's default device.
        engine: "compiled", which falls back to the reference where it must, or "reference".
        group_size: The most clients to vectorize together. By default it suits the device.
        keep_on_device: Whether results are JAX arrays and `ClientArray`s, and not NumPy's.
        deterministic: Whether a GPU must give the same bits each time.
        workers: What runs the clients. By default, threads on those devices.
    """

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
            group_size = int(group_size)
        self.default_num_clients = int(default_num_clients)
        self.engine = engine
        self.keep_on_device = keep_on_device
        self._deterministic = deterministic
        self._grouping = Grouping(group_size)
        self._keeps_server_tensors = keep_on_device
        # Looking up the default device starts JAX's backend, so that waits for the first call.
        self._devices = None if device_spec is None else devices.resolve(device_spec)
        self._given_workers = workers
        # Only `for_rounds` caches these. Each is kept with its type, so that no `id` is reused.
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
        """The device on which the server's stages run."""
        assert self._workers.target
        return self._workers.target

    @property
    def is_at_sites(self) -> bool:
        return bool(self._given_workers and self._given_workers.are_sites)

    @property
    def vectorizes_launches(self) -> bool:
        """Whether independent launches may run as one, which pays only on an accelerator.

        The order of a launch's sums then depends on the others, so it is not deterministic.
        """
        is_local = self.engine == "compiled" and not self._given_workers
        return is_local and not self.target.is_cpu and not self._deterministic

    def for_rounds(self, usual_cohort: int | None) -> "Runtime":
        """Returns a copy for a training loop, which leaves the server's results on the device.

        It makes groups of clients for `usual_cohort`, so that other sizes compile nothing new.
        """
        runtime = copy.copy(self)
        vars(runtime).pop("_workers", None)  # They were made for the old grouping.
        runtime._grouping = self._grouping._replace(usual_cohort=usual_cohort)
        runtime._keeps_server_tensors = True
        runtime._converters = {}
        return runtime

    def series(self, computation: Computation) -> Series | None:
        """Returns a way to make many calls of `computation` in one launch, if there is one."""
        workers = self._workers
        if self.engine != "compiled" or not isinstance(workers, Threads) or tracing.is_tracing():
            return None
        plan = programs.from_computation(computation).plan
        if not isinstance(plan, Plan) or not is_possible(plan, workers):
            return None
        return Series(plan, computation.type_signature, workers)

    def invoke(self, computation: Computation, argument: Any) -> Any:
        """Calls `computation` on a Python value, and returns one."""
        return self._invoke(computation, lambda: ingest(argument, computation.type_signature))

    def invoke_later(self, computation: Computation, argument: Any) -> Coroutine[Any, Any, Any]:
        """Copies the argument now, and returns a coroutine that runs `invoke` on a thread."""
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
        """Calls a `Program`, or a function that one returned, on a value in columnar form."""
        count = arguments.count_clients(value, spec.parameter, self.default_num_clients)
        is_traced = tracing.is_tracing()
        workers = Threads([None]) if is_traced else self._workers
        if not workers.are_sites:
            remote.refuse(value)
        # All dtypes are explicit from here on, so turning 64 bits on widens nothing.
        with contextlib.nullcontext() if is_traced else jax.enable_x64(True):
            if isinstance(function, Program) and self.engine == "compiled":
                try:
                    if not isinstance(function.plan, Plan):
                        raise Unfusable(function.plan)
                    run = Run(function.plan, count, workers, self.keep_on_device)
                    return run(value, profile.stages if profile else None)
                except Unfusable as reason:  # Some reasons show only with the argument's shapes.
                    _report_fallback(function, str(reason), workers, profile)
            if workers.are_sites:  # The reference engine runs here, and can't reach their values.
                remote.refuse(value)
            block = function.block if isinstance(function, Program) else function
            return reference.run(block, spec, value, count, workers.target)

    def _to_python(self, value: Value, type_spec: fl.Type) -> Any:
        """Converts a result from columnar form to the caller's containers."""
        if tracing.is_tracing():
            convert = results.converter(
                type_spec, tensor=lambda x: x, function=self._python_function
            )
            return convert(value)
        with jax.enable_x64(True):
            if not self._keeps_server_tensors:
                convert = results.converter(type_spec, function=self._python_function)
                return convert(self._prefetched(value))
            if self._converters is None:
                return self._device_converter(type_spec)(value)
            key = id(type_spec)  # Equal types may differ in their containers.
            if key not in self._converters:
                self._converters[key] = type_spec, self._device_converter(type_spec)
            _, convert = self._converters[key]
            return convert(value)

    def _device_converter(self, type_spec: fl.Type) -> results.Convert:
        """Returns a converter that leaves the server's tensors on the device."""
        return results.converter(
            type_spec,
            tensor=self.to_device,
            at_clients=results.to_numpy,
            clients=self._client_array if self.keep_on_device else None,
            function=self._python_function,
        )

    def _prefetched(self, value: Value) -> Value:
        """Starts all copies to the host, so that reading them waits only once."""
        if not self.target.is_cpu:
            for leaf in jax.tree.leaves(value):
                if isinstance(leaf, jax.Array):
                    leaf.copy_to_host_async()
        return value

    def to_device(self, tensor: Any) -> Any:
        """Returns a server's tensor as a context that keeps results on the device gives it."""
        if known := held.of(tensor):  # The next call will find its copy on the device.
            return known.on(self.target.device) if self.keep_on_device else tensor
        # JAX may use a NumPy array in place, which the caller is free to change after the call.
        own = tensor if isinstance(tensor, jax.Array) else np.array(tensor)
        device = self.target.device
        placed: Any = own if feeds.is_on(own, device) else jax.device_put(own, device)
        return placed.block_until_ready()

    def _client_array(self, clients: Clients) -> ClientArray:
        return of_clients(clients, self.target.device)

    def _python_function(self, function: Any, type_spec: fl.FunctionType) -> Any:
        """Wraps a function that a computation returned, so that Python can call it."""

        def call(*args: Any, **kwargs: Any) -> Any:
            argument = ingest(pack(type_spec, args, kwargs), type_spec)
            return self._to_python(self.run(function, type_spec, argument), type_spec.result)

        return call

    def explain(self, computation: Computation) -> str:
        """Describes the stages of `computation`, or says why it has none."""
        plan = programs.from_computation(computation).plan
        if self.engine == "reference" or not isinstance(plan, Plan):
            return self._reference_line(plan if isinstance(plan, str) else None)
        lines = []
        for number, stage in enumerate(plan.stages, 1):
            lines += report.describe(stage, number)
        return "\n".join(lines) or "No stages: the computation only rearranges its argument."

    def profile(self, computation: Computation, argument: Any) -> str:
        """Calls `computation`, and describes where the time and the bytes went."""
        type_spec = computation.type_signature
        profile = Profile()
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


def _report_fallback(
    program: Program, reason: str, workers: Workers, profile: Profile | None
) -> None:
    """Logs why `program` needs the reference engine, or raises if sites would have to run it."""
    if workers.are_sites and program.has_clients:
        raise ValueError(
            f"Sites can't run this computation, because {reason}, so that it has "
            "no plan for them to check. Rewrite that part."
        ) from None
    _log.info("Running on the reference engine, because %s.", reason)
    if profile:
        profile.stages = []
        profile.unfusable = reason


def pack(type_spec: fl.FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Packs a Python call's arguments into the computation's one parameter, as its fields."""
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
    """Checks the argument of a function of this type, and returns it in columnar form."""
    if type_spec.parameter is None:
        if argument is not None:
            raise TypeError(f"A computation of type {type_spec} takes no argument.")
        return None
    return arguments.ingest(argument, type_spec.parameter)


def _require_integer(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")
