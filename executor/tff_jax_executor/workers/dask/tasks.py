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
from tff_jax_executor.workers.threads import LocalShards, Threads

PACKAGES = ["tff-jax", "federated-language", "jax"]  # A worker must have the driver's versions.


@dataclasses.dataclass
class Broadcast:
    """What all shards of a stage have in common. Variables go by their `Plan.numbers`."""

    versions: dict[str, str]  # The driver's.
    stage: int  # Its index in the plan.
    shared: dict[int, Any]
    held: dict[int, Any]  # The names of the other shared values, which are resident.


@dataclasses.dataclass
class Shard:
    """The clients of one task, and their part of the call's arguments."""

    positions: np.ndarray  # The clients' places in the cohort.
    columns: dict[int, wire.SentColumn]
    residents: list[str]  # The names of the data that the columns refer to.


class Absent(LookupError):
    """A task ran on a worker that has just joined, and has no copy yet of what it needs."""


@functools.cache
def versions() -> dict[str, str]:
    """This process's versions of Python and of the `PACKAGES`."""
    packages = {name: metadata.version(name) for name in PACKAGES}
    return {"Python": platform.python_version(), **packages}


def require_compatible(worker: str, theirs: dict[str, Any], ours: dict[str, str]) -> None:
    """Raises an error unless a worker has the driver's versions. Python's patch level may differ.

    For a package that the worker lacks, `theirs` has an exception.
    """
    for name, version in ours.items():
        found = theirs[name] if isinstance(theirs[name], str) else ""
        compared = slice(2) if name == "Python" else slice(None)
        if found.split(".")[compared] != version.split(".")[compared]:
            has = f"{name} {found}" if found else f"no {name}"
            raise RuntimeError(
                f"The worker at {worker} has {has}, and the driver has {name} {version}. Install "
                "the same versions everywhere, or stop that worker."
            )


def key_of_copy(name: str, worker: str) -> str:
    """The key under which one worker holds the resident value of this name."""
    value_id = name.rpartition("-")[2]
    worker_id = hashlib.sha256(worker.encode()).hexdigest()[:16]
    return f"tff_jax_copy-{value_id}{worker_id}"


def hold(parcel: Parcel) -> Parcel:
    """Returns its argument.

    Data is sent as the argument of this task, so that Dask can make it again if a worker dies.
    """
    return parcel


def run_shard(
    program: Parcel, broadcast: Parcel, packed_shard: Parcel, earlier: list[Parcel]
) -> tuple[Parcel, Parcel]:
    """Returns a shard's partial aggregate, and what the stage stores for each of its clients.

    `earlier` is what the shard stored in earlier stages. A shard takes one thread, so its result
    does not depend on which worker runs it.
    """
    with jax.enable_x64(True):
        job = _Job(program, broadcast)
        shard: Shard = packed_shard.content
        columns = job.unpack(shard.columns, [_resident(name) for name in shard.residents])
        for stored in earlier:
            columns |= job.unpack(stored.content, residents=[])
        values = Values(len(shard.positions), job.shared, columns)

        local = LocalShards(Threads([job.target]), job.plan, values, shard.positions)
        (partial,) = local.run(job.stage, None)
        outputs = {
            job.plan.numbers[var]: wire.whole(local.column(var, np)) for var in job.stage.outputs
        }
        return Parcel(jax.device_get(partial)), Parcel(outputs)


def run_shard_storing_nothing(*arguments: Any) -> Parcel:
    """As `run_shard`, but returns the partial aggregate alone, so no task need pick it out."""
    partial, _ = run_shard(*arguments)
    return partial


def merge(program: Parcel, broadcast: Parcel, partials: list[Parcel]) -> Parcel:
    """Merges several partial aggregates into one."""
    with jax.enable_x64(True):
        job = _Job(program, broadcast)
        shared = Values(0, job.shared, {}).shared_inputs(job.stage, job.target)
        kernels = job.plan.kernels(job.stage, job.target)
        merged = kernels.merge(Layout(), shared, [partial.content for partial in partials])
        return Parcel(jax.device_get(merged))


class _Job:
    """A stage as a worker sees it: its plan, its device, and the values that were broadcast."""

    def __init__(self, program: Parcel, broadcast: Parcel) -> None:
        sent: Broadcast = broadcast.content
        # A worker that joined in mid-round has not been checked by the driver.
        require_compatible(distributed.get_worker().address, versions(), sent.versions)

        digest, serialized = _resident(program.content)
        plan = programs.from_digest(digest, lambda: pb.Computation.FromString(serialized)).plan
        assert isinstance(plan, Plan)
        self.plan = plan
        self.stage = plan.stages[sent.stage]
        self.target = devices.target(devices.resolve(None)[0])
        self._variables = list(plan.numbers)  # By number.

        held = {number: _resident(name) for number, name in sent.held.items()}
        self.shared = self.unpack(sent.shared | held, residents=[])

    def unpack(self, sent: dict[int, Any], residents: list[Any]) -> dict[Var, Any]:
        """Turns packed values, by number, into values by variable."""
        values = {}
        for number, packed in sent.items():
            var = self._variables[number]
            values[var] = wire.unpack(packed, var, residents)
        return values


def _resident(name: str) -> Any:
    """This worker's copy of a resident value."""
    worker = distributed.get_worker()
    parcel = worker.data.get(key_of_copy(name, worker.address))
    if parcel is None:
        raise Absent(name)
    return parcel.content
