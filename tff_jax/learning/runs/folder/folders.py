"""A run's folder: one run at a time, always with the same configuration, and what it ends with."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock
import numpy as np
import safetensors.numpy

from tff_jax._language import saving
from tff_jax._support import destinations, trees
from tff_jax._support.aliases import Row
from tff_jax.data._dataset import ClientId
from tff_jax.learning.algorithms.algorithm import Algorithm
from tff_jax.learning.algorithms.records import State
from tff_jax.learning.models import weights
from tff_jax.learning.models.model import Model, network_of
from tff_jax.learning.runs.folder import config, logs
from tff_jax.learning.runs.folder.config import Json
from tff_jax_executor.api import held
from tff_jax_proto.attachments import Place
from tff_jax_proto.files import replacing, write_atomically

WEIGHTS = "weights.safetensors"
_WEIGHTS_VERSION = 1


@contextlib.contextmanager
def claim(folder: Path, configuration: Json) -> Iterator[Json]:
    """Holds the folder for a run. Gives its configuration, with the identity of any run there."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Give a folder for the run.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / ".lock", timeout=0).acquire()
    except filelock.Timeout:
        raise RuntimeError(f"Another run is using {folder}. Wait, or use another folder.") from None
    with held:
        if stored := config.stored(folder):
            configuration = config.continuing(folder, stored, configuration)
        elif found := destinations.in_the_way_of_a_run(folder):
            raise FileExistsError(
                f"{folder} has {found[0]} but no config.json. It may be another run's, or data, "
                "and this run would overwrite it. Use an empty folder."
            )
        else:
            config.write(folder, configuration)
        for place in folder, folder / "checkpoints":
            for leftover in place.glob(".tff-jax-*.tmp"):
                leftover.unlink()
        yield configuration


def write_weights(folder: Path, model: Model, state: State) -> dict[int, Place]:
    """Returns where each held array is, by its `id`."""
    network = network_of(model)
    params, statistics = map(weights.named_leaves, network.published(state.weights, network.local))
    named = params | {f"state/{n}" if n in params else n: x for n, x in statistics.items()}
    arrays = {n or "params": np.asarray(trees.to_array(x), order="C") for n, x in named.items()}
    with replacing(folder / WEIGHTS) as temporary:
        safetensors.numpy.save_file(arrays, temporary, {"tff-jax-weights": str(_WEIGHTS_VERSION)})
    return {id(x): Place(WEIGHTS, name) for name, x in arrays.items() if held.of(x)}


def write_clients(folder: Path, rows: Mapping[ClientId, Row]) -> None:
    """Without any rows, it removes those that a shorter run left."""
    if not rows:
        return (folder / logs.CLIENTS).unlink(missing_ok=True)
    ids = (id.decode(errors="replace") if isinstance(id, bytes) else id for id in rows)
    lines = [[id, *row.values()] for id, row in zip(ids, rows.values())]
    write_atomically(
        folder / logs.CLIENTS, logs.to_csv([["client", *next(iter(rows.values()))], *lines])
    )


def write_computations(folder: Path, algorithm: Algorithm, places: Mapping[int, Place]) -> None:
    saving.write(algorithm.initialize, folder / "initialize.tffjax", places)
    saving.save(algorithm.next, folder / "next.tffjax")
