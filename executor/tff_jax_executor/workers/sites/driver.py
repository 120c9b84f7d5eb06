"""Runs a call's client stages at the sites, through their dropouts."""

import functools
import threading
import time
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from tff_jax_executor.kernels.kernels import Partial
from tff_jax_executor.kernels.programs import Plan
from tff_jax_executor.kernels.values import Values
from tff_jax_executor.plan import graph, noise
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
from tff_jax_proto.sites import masks, rings

USUAL_MINIMUM = 3  # Of two sites, each could work out the other's value from the total.


class Sites:
    """The server's stages run in this process."""

    are_sites = True

    def __init__(self, hub: Hub, min_sites: int | None, masked: bool) -> None:
        self.hub, self.names = hub, sorted(hub.kit.sites())
        self.attendance, self.turn = Attendance(hub), threading.Lock()
        self.masked = masked and len(self.names) > 1
        self._minimum = min_sites
        if self.needed_of(self.names) < 2 and self.masked:
            raise ValueError(
                "A site can't mask its values alone. Require two, or ask for plain sums, with "
                "--plain or masked=False."
            )

    def needed_of(self, names: Sequence[str]) -> int:
        if self._minimum and self._minimum > len(names):
            raise ValueError(
                f"{self._minimum} sites are to remain, of only {len(names)}. Require fewer."
            )
        return self._minimum or min(USUAL_MINIMUM, len(names))

    @functools.cached_property
    def target(self) -> Target:
        return devices.target(devices.resolve(None)[0])._replace(has_secret_noise=True)

    def divide(self, plan: Plan, values: Values) -> "SiteShares":
        if any(isinstance(op, noise.Noise) and not op.is_independent for op in plan.graph.ops):
            raise ValueError(noise.TREE_REFUSAL)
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
        if aggregate.label == CHECK:  # A site that fails it refuses.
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
        hub, attendance, offer = self._sites.hub, self._sites.attendance, self._requests.offer
        names, needed, outputs = self._names, self._needed, self._steps[step].outputs
        deadline, has_failed = time.monotonic() + hub.timeout, False
        while True:
            ready = attendance.gather(offer, names, needed, deadline)
            present = list(hub.each(ready, functools.partial(self._compute, step)))
            while len(present) >= needed:
                if found := collection.attempt(
                    hub, present, outputs, masks.purpose(offer.digest, step)
                ):
                    return found
                present = [each for each in present if not each.closed.is_set()]
            if not has_failed:  # The others get one timeout to come back.
                deadline, has_failed = time.monotonic() + hub.timeout, True
            elif time.monotonic() > deadline:
                raise attendance.too_few(names, present, needed)

    def _compute(self, step: int, connection: Connection) -> None:
        """A site that has come back first repeats the earlier steps, of which it sends nothing."""
        call, due = connection.progress
        for each in range(step if (call, due) == (self._id, step) else 0, step + 1):
            connection.progress = None, 0
            message, arrays = self._requests.compute(connection.name, each, connection.held)
            try:
                connection.ask(message, "done", arrays=arrays)
            except ValueError:
                connection.held.clear()  # It may have refused before it read them.
                raise
            connection.progress = self._id, each + 1
