"""Runs a call's client stages at the sites, through their dropouts."""

import functools
import itertools
import threading
import time
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from tff_jax_executor.kernels.kernels import Partial
from tff_jax_executor.kernels.programs import Plan
from tff_jax_executor.kernels.values import Values
from tff_jax_executor.plan import graph, seeded_noise
from tff_jax_executor.plan.builder import CHECK
from tff_jax_executor.plan.graph import Aggregate, Var
from tff_jax_executor.plan.stages import Stage
from tff_jax_executor.values import arithmetic, devices, remote
from tff_jax_executor.values.columns import Column
from tff_jax_executor.values.devices import Target
from tff_jax_executor.workers.report import StageRecord
from tff_jax_executor.workers.sites import collection
from tff_jax_executor.workers.sites.attendance import Attendance
from tff_jax_executor.workers.sites.collection import Collected
from tff_jax_executor.workers.sites.hub import Connection, Hub
from tff_jax_executor.workers.sites.requests import Requests
from tff_jax_proto.sites import circles, rings
from tff_jax_proto.sites.circles import Rules


class Sites:
    """The server's stages run in this process."""

    are_sites = True

    def __init__(self, hub: Hub, min_sites: int | None, masked: bool) -> None:
        self.hub, self.names = hub, sorted(hub.kit.sites())
        self.attendance, self.turn = Attendance(hub), threading.Lock()
        self.masked = masked and len(self.names) > 1
        self.tries = itertools.count(1)
        self._minimum = min_sites
        if self.needed_of(self.names) < 2 and self.masked:
            raise ValueError(
                "A site can't mask its values alone. Require two, or ask for plain sums, with "
                "--plain or masked=False."
            )

    def needed_of(self, names: Sequence[str]) -> int:
        """By default all of them, but for any that the authority has removed."""
        if self._minimum and self._minimum > len(names):
            raise ValueError(
                f"{self._minimum} sites are to remain, of only {len(names)}. Require fewer."
            )
        return self._minimum or max(len(self.hub.kit.sites().keys() & names), 1)

    @functools.cached_property
    def target(self) -> Target:
        return devices.target(devices.resolve(None)[0])._replace(has_secret_noise=True)

    def divide(self, plan: Plan, values: Values) -> "SiteShares":
        seeded_noise.refuse(plan.stages)
        return SiteShares(self, values, Requests(plan, values, self.names, self.masked))


class SiteShares:
    def __init__(self, sites: Sites, values: Values, requests: Requests) -> None:
        self._sites, self._values, self._requests = sites, values, requests
        self._steps, self._names = requests.outline.steps, requests.sites
        self._id, self._last = object(), Collected({}, {})
        outputs = [output for step in self._steps for output in step.outputs]
        merged = {v for s in self._steps for each in s.stage.aggregates for v in each.outputs}
        self._needed = sites.needed_of(self._names)
        if any(x.item.way in rings.MASKED for x in outputs):
            if len(self._names) < 2:
                raise ValueError("A masked or a secure sum needs at least two sites.")
            self._needed = max(self._needed, 2)
        if any(x.var not in merged for x in outputs) or any(s.needs_all for s in requests.sources):
            self._needed = len(self._names)

    def run(self, stage: Stage, record: StageRecord | None) -> list[Partial]:
        totals, plain = self._run([step.stage for step in self._steps].index(stage))
        if record:
            record.shares, record.elsewhere = [(1, None)] * len(plain), "at the sites"
        partials = [[self._total(each, totals) for each in stage.aggregates]]
        for own in plain.values():
            partial = [[own[v] for v in each.outputs if v in own] for each in stage.aggregates]
            partials += [partial] if any(partial) else []
        return partials

    def _total(self, aggregate: Aggregate, totals: dict[Var, np.ndarray]) -> list[np.ndarray]:
        if aggregate.label == CHECK:  # The status shows if a site has failed it.
            return [np.asarray(arithmetic.NO_CLIENT)]
        found = [totals[var] for var in aggregate.outputs if var in totals]
        if not isinstance(aggregate, graph.ModularSum):
            return found
        moduli = [
            np.asarray(self._values.shared[var]).astype(np.uint64) for var in aggregate.moduli
        ]
        dtypes = [var.type_signature.dtype for var in aggregate.outputs]
        return [np.asarray(x % m, dtype) for x, m, dtype in zip(found, moduli, dtypes)]

    def column(self, var: Var, xp: ModuleType) -> Column:
        plain = self._last.plain or self._run(0).plain  # The plan may have no stage at clients.
        if self._requests.outline.kept:
            place = [own for own, _ in self._requests.outline.kept].index(var)
            return remote.column(var.type_signature, self._requests.renewed(list(plain)), place)
        return Column.of_tensors(var.type_signature, [plain[name][var] for name in self._names])

    def _run(self, step: int) -> Collected:
        with self._sites.turn:
            self._last = self._collected(step)
        present = list(self._last.plain)
        self._sites.attendance.note(self._names, present)
        for source in self._requests.sources:
            source.answered = present
        # Later stages need these very sites. With fewer they would not go with this one's totals,
        # and to repeat this one would show the server what the missing site had added to them.
        self._names = [name for name in self._names if name in present]
        self._needed = len(present)
        return self._last

    def _collected(self, step: int) -> Collected:
        hub = self._sites.hub
        attendance = self._sites.attendance
        deadline = time.monotonic() + hub.timeout
        has_failed = False
        while True:
            present = attendance.gather(self._requests.offer, self._names, self._needed, deadline)
            if found := self._attempt(step, present):
                return found
            present = [each for each in present if not each.closed.is_set()]
            if not has_failed:  # The others get one timeout to come back.
                deadline = time.monotonic() + hub.timeout
                has_failed = True
            elif len(present) < self._needed and time.monotonic() > deadline:
                raise attendance.too_few(self._names, present, self._needed)

    def _attempt(self, step: int, present: list[Connection]) -> Collected | None:
        """`None` if a site was dropped. What each computes depends on who else is there."""
        hub = self._sites.hub
        rules = circles.strictest([each.rules for each in present])
        for source in self._requests.sources:
            source.rules = rules
        if not collection.deal(hub, present):
            return None
        compute = functools.partial(self._compute, step, next(self._sites.tries), rules)
        if len(hub.each(present, compute)) < len(present):
            return None
        return collection.attempt(hub, present, self._steps[step].outputs, rules)

    def _compute(self, step: int, turn: int, rules: Rules, connection: Connection) -> None:
        """A site that has come back first repeats the earlier steps, of which it sends nothing."""
        call, due = connection.progress
        for each in range(step if (call, due) == (self._id, step) else 0, step + 1):
            connection.progress = None, 0
            message, arrays = self._requests.compute(connection.name, each, connection.held)
            message.compute.turn = turn
            message.compute.rules.people, message.compute.rules.sites = rules
            try:
                connection.ask(message, "done", arrays=arrays)
            except ValueError:
                connection.held.clear()  # It may have refused before it read them.
                raise
            connection.progress = self._id, each + 1
