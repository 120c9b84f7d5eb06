"""A program at a site: what the site finds in it, and its stages, run on the site's own data."""

import functools
import hashlib
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from federated_language.proto import computation_pb2 as pb
from google.protobuf.message import DecodeError
from jax.extend.mlir import ir

from tff_jax_executor.kernels import programs
from tff_jax_executor.kernels.programs import Plan
from tff_jax_executor.kernels.values import Values
from tff_jax_executor.plan import graph
from tff_jax_executor.plan.graph import Unfusable, Var
from tff_jax_executor.values import arithmetic, buffers, devices, held
from tff_jax_executor.values.columns import Column
from tff_jax_executor.workers.sites import codec
from tff_jax_executor.workers.sites.outline import Outline, Output
from tff_jax_executor.workers.threads import LocalShares, Threads
from tff_jax_proto import mlir_tools
from tff_jax_proto.module import Module
from tff_jax_proto.schemas import sites_pb2
from tff_jax_proto.sites.wire import Refusal

# A custom call runs any native code that has its name. These are JAX's arithmetic and its checks.
_CUSTOM_CALLS = re.compile(
    r"shape_assertion|Sharding|ApproxTopK|mhlo\.(erf|tan|topk)|(cu|hip)_threefry2x32_ffi"
    r"|stablehlo\.dynamic_(approx_top_k|reduce_window|rng_bit_generator|top_k)"
    r"|lapack_[sdcz](geqrf|gesdd|getrf|heevd|orgqr|potrf|syevd|trsm|ungqr)_ffi"
    r"|(cu|hip)solver_(geqrf|gesvdj?|getrf|orgqr|potrf|syevd)_ffi|(cu|hip)_lu_pivots_to_permutation"
)
_TO_THE_HOST = re.compile(r"stablehlo\.(infeed|outfeed|recv|send)")

Own = Callable[[sites_pb2.Input], Column | None]  # `None` where the server sends a first memory.
Sent = dict[Var, np.ndarray | Column]


class Received(NamedTuple):
    values: Sent
    broadcast: bytes  # A hash of those that every site is to have been sent.


class Job:
    empty = staticmethod(buffers.aligned_empty)  # For arrays that XLA can then use in place.

    def __init__(self, terms: sites_pb2.Terms, program: bytes) -> None:
        try:
            plan = programs.from_proto(pb.Computation.FromString(program)).plan
        except (DecodeError, ValueError, NotImplementedError) as error:
            raise Refusal(f"The program can't be read. {error}") from None
        if not isinstance(plan, Plan):
            raise Refusal(f"The program has no plan to check, because {plan}.")
        self.terms, self._plan, self._variables = terms, plan, dict(enumerate(plan.numbers))
        self._own = {self._variables.get(each.variable): each for each in terms.inputs}
        self._outline = Outline(plan, set(filter(None, self._own)), terms.masked, terms.keeps)
        if self._outline.digest != terms.outline or self._own.keys() - self._outline.per_client:
            raise Refusal("It plans the program in another way. Install the server's tff-jax.")
        stages = [step.stage for step in self._outline.steps]
        for module in {m for s in stages for m in graph.modules([*s.ops, *s.aggregates])}:
            for name in _unusual(module):
                raise Refusal(f"The program has {name[:100]!r}, which a site doesn't run.")
        self._call: tuple[Values, LocalShares, int] | None = None  # With its next step.

    def disclosure(self, sources: Sequence[str]) -> sites_pb2.Disclosure:
        """`sources` say in words what those of the terms are."""
        outline = self._outline

        def line(var: Var, origin: str) -> str:
            name = "position" if var is self._plan.graph.client_index else outline.names.get(var)
            return f"{name or 'value'}: {var.type_signature}, {origin}"

        inputs = [f"Source {number} is {text}" for number, text in enumerate(sources, 1)]
        for var in [*outline.per_client, *(var for step in outline.steps for var in step.shared)]:
            own, origin = self._own.get(var), "from the server"
            if own is not None:
                origin = f"from source {own.source + 1}" if own.HasField("source") else "kept here"
            inputs.append(line(var, origin))
        return sites_pb2.Disclosure(
            inputs=inputs,
            steps=[sites_pb2.Step(items=[x.item for x in step.outputs]) for step in outline.steps],
            kept=[f"{name}: {var.type_signature}" for var, name in outline.kept],
        )

    def outputs(self, step: int) -> list[Output]:
        return self._outline.steps[step].outputs

    def received(
        self, request: sites_pb2.Compute, arrays: list[np.ndarray], known: dict[str, np.ndarray]
    ) -> Received:
        """The server's values for a step. `known` has the held values of this connection."""
        given = []
        start = 0
        for value in request.values:
            its = arrays[start : start + value.tensors]
            start += value.tensors
            if value.held and its:
                known[value.held] = held.hold(its[0])
            given.append([known[value.held]] if value.held in known else its)
        shared = self._outline.steps[request.step].shared
        values: Sent = {}
        broadcast = hashlib.sha256()
        for value, its in zip(request.values, given):
            var = self._variables.get(value.variable)
            if var is None or var in values:
                raise Refusal(codec.MISFIT)
            values[var] = codec.decoded(its, var.type_signature)
            if var in shared:
                forms = [(array.shape, held.digest(array)) for array in its]
                broadcast.update(repr((value.variable, forms)).encode())
        return Received(values, broadcast.digest())

    def compute(self, step: int, sent: Sent, own: Own) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """What leaves and what is kept. A secure sum's check raises `OverflowError`."""
        call = self._call
        self._call = None
        with jax.enable_x64(True):
            values, shares, due = call if step and call else self._started(sent, own)
            if step != due:
                raise Refusal(codec.MISFIT)
            stage, shared, outputs = self._outline.steps[due]
            if sent.keys() != set(shared):
                raise Refusal(codec.MISFIT)
            values.shared.update(sent)
            try:
                (partial,) = shares.run(stage, None) if stage.ops or stage.aggregates else [[]]
            except Unfusable as reason:
                raise Refusal(f"The program can't be compiled, because {reason}.") from None
            parts = {
                v: x for a, xs in zip(stage.aggregates, partial) for v, x in zip(a.outputs, xs)
            }
            self._check(parts)

            def value(var: Var) -> np.ndarray:
                if var in parts:
                    return np.asarray(parts[var])
                return np.asarray((values.columns.get(var) or shares.column(var, np)).item(0))

            is_last = due + 1 == len(self._outline.steps)
            self._call = None if is_last else (values, shares, due + 1)
            kept = [value(var) for var, _ in self._outline.kept if is_last]
            return [value(output.var) for output in outputs], kept

    def _started(self, sent: Sent, own: Own) -> tuple[Values, LocalShares, int]:
        """Takes what is for this site alone out of `sent`."""
        columns: dict[Var, Column] = {}
        for var in self._outline.per_client:
            if var in self._own and (column := own(self._own[var])):
                if not (fitting := column.as_type(var.type_signature)):
                    raise Refusal(f"Its data doesn't have the type {var.type_signature}.")
                columns[var] = fitting
            elif (value := sent.pop(var, None)) is None:
                raise Refusal(codec.MISFIT)
            elif isinstance(value, Column):
                columns[var] = value
            else:
                columns[var] = Column.of_tensors(var.type_signature, [value])
        plan, target = self._plan, _target()
        values = Values(1, dict(plan.graph.constants), columns, plan.placed_constants(target))
        return values, LocalShares(Threads([target]), plan, values, np.arange(1)), 0

    def _check(self, parts: dict[Var, jax.Array]) -> None:
        for name, offender in self._plan.graph.checks:
            try:
                arithmetic.raise_for_offender(name, parts.get(offender, arithmetic.NO_CLIENT))
            except ValueError as error:
                raise OverflowError(str(error)) from None


@functools.cache
def _target() -> devices.Target:
    return devices.target(devices.resolve(None)[0])


def _unusual(module: Module) -> list[str]:
    with mlir_tools.context():
        parsed = ir.Module.parse(module.bytecode)
        operations = list(mlir_tools.nested_operations(parsed.operation))
        calls = [x for x in operations if x.name.endswith(".custom_call")]
        targets = [x.attributes["call_target_name"].value for x in calls]
        refused = [x.name for x in operations if _TO_THE_HOST.fullmatch(x.name)]
    return refused + [target for target in targets if not _CUSTOM_CALLS.fullmatch(target)]
