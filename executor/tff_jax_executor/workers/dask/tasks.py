"""The functions that run on Dask's workers."""

import dataclasses
import functools
import hashlib
import platform
from importlib import metadata
from typing import Any

import distributed
import jax
import numpy as np
from federated_language.proto import computation_pb2 as pb

from tff_jax_executor.kernels import programs
from tff_jax_executor.kernels.kernels import Layout
from tff_jax_executor.kernels.programs import Plan
from tff_jax_executor.kernels.values import Values
from tff_jax_executor.plan.graph import Var
from tff_jax_executor.values import devices
from tff_jax_executor.workers.dask import wire
from tff_jax_executor.workers.dask.wire import Parcel
from tff_jax_executor.workers.threads import LocalShares, Threads

PACKAGES = ["tff-jax", "federated-language", "jax"]


@functools.cache
def versions() -> dict[str, str]:
    packages = {name: metadata.version(name) for name in PACKAGES}
    return {"Python": platform.python_version(), **packages}


def require_compatible(worker: str, theirs: dict[str, Any], ours: dict[str, str]) -> None:
    for name, version in ours.items():
        parts = 2 if name == "Python" else None
        found = theirs[name] if isinstance(theirs[name], str) else None
        if (found or "").split(".")[:parts] != version.split(".")[:parts]:
            has = f"{name} {found}" if found else f"no {name}"
            raise RuntimeError(
                f"The worker at {worker} has {has}, and the driver has {name} {version}. Install "
                "the same versions everywhere, or stop that worker."
            )


@dataclasses.dataclass
class Broadcast:
    """What all shares of a stage have in common."""

    versions: dict[str, str]
    stage: int
    shared: dict[int, Any]
    held: dict[int, Any]  # The names of the other shared values, which are resident.


@dataclasses.dataclass
class Share:
    numbers: np.ndarray  # The clients' places in the cohort.
    columns: dict[int, wire.SentColumn]
    residents: list[str]  # The names of the data that they refer to.


def hold(parcel: Parcel) -> Parcel:
    """Data is sent as a task's argument, so that Dask can make it again if a worker dies."""
    return parcel


class Absent(LookupError):
    """A task ran on a worker that has just joined, and has no copy yet of what it needs."""


def own_key(name: str, worker: str) -> str:
    return (
        f"tff_jax_copy-{name.rpartition('-')[2]}{hashlib.sha256(worker.encode()).hexdigest()[:16]}"
    )


def _resident(name: str) -> Any:
    worker = distributed.get_worker()
    parcel = worker.data.get(own_key(name, worker.address))
    if parcel is None:
        raise Absent(name)
    return parcel.content


class _Stage:
    def __init__(self, program: Parcel, broadcast: Parcel) -> None:
        sent: Broadcast = broadcast.content
        # A worker that joined in mid-round has not been checked by the driver.
        require_compatible(distributed.get_worker().address, versions(), sent.versions)
        digest, serialized = _resident(program.content)
        plan = programs.from_digest(digest, lambda: pb.Computation.FromString(serialized)).plan
        assert isinstance(plan, Plan)
        self.plan, self.stage = plan, plan.stages[sent.stage]
        self.target = devices.target(devices.resolve(None)[0])
        self.numbers = plan.numbers
        self._by_number = list(self.numbers)
        self.shared = self.unpack(sent.shared | {n: _resident(x) for n, x in sent.held.items()}, [])

    def unpack(self, sent: dict[int, Any], residents: list[Any]) -> dict[Var, Any]:
        pairs = ((self._by_number[number], value) for number, value in sent.items())
        return {var: wire.unpack(value, var, residents) for var, value in pairs}


def run_share(
    program: Parcel, broadcast: Parcel, share: Parcel, earlier: list[Parcel]
) -> tuple[Parcel, Parcel]:
    """Returns the partial aggregate, and what the stage stores for each client.

    A share takes one thread, so its result does not depend on which worker runs it.
    """
    with jax.enable_x64(True):
        job, own = _Stage(program, broadcast), share.content
        columns = job.unpack(own.columns, list(map(_resident, own.residents)))
        for stored in earlier:
            columns |= job.unpack(stored.content, [])
        values = Values(len(own.numbers), job.shared, columns)
        shares = LocalShares(Threads([job.target]), job.plan, values, own.numbers)
        (partial,) = shares.run(job.stage, None)
        outputs = {job.numbers[v]: wire.whole(shares.column(v, np)) for v in job.stage.outputs}
        return Parcel(jax.device_get(partial)), Parcel(outputs)


def run_share_storing_nothing(*arguments: Any) -> Parcel:
    return run_share(*arguments)[0]


def merge(program: Parcel, broadcast: Parcel, partials: list[Parcel]) -> Parcel:
    with jax.enable_x64(True):
        job = _Stage(program, broadcast)
        shared = Values(0, job.shared, {}).shared_inputs(job.stage, job.target)
        kernels = job.plan.kernels(job.stage, job.target)
        merged = kernels.merge(Layout(), shared, [partial.content for partial in partials])
        return Parcel(jax.device_get(merged))
