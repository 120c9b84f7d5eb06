"""Claims a folder for one run, and writes the weights and the other results of that run."""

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
    """Locks the folder, which must be new or hold a run with the same configuration.

    It gives that configuration, with the identity of the run that is there already, if any.
    """
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Give a folder for the run.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock", timeout=0).acquire()
    except filelock.Timeout:
        raise RuntimeError(f"Another run is using {folder}. Wait, or use another folder.") from None
    with lock:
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
            for leftover in place.glob(".tff-jax-*.tmp"):  # From a run that was killed.
                leftover.unlink()
        yield configuration


def write_weights(folder: Path, model: Model, state: State) -> dict[int, Place]:
    """Writes the model's parameters and statistics.

    It returns where in the file each large frozen array is, by the array's `id`, so that a saved
    computation can refer to it and need no copy.
    """
    network = network_of(model)
    params, statistics = map(weights.named_leaves, network.published(state.weights, network.local))
    leaves = dict(params)
    for name, leaf in statistics.items():
        leaves[f"state/{name}" if name in params else name] = leaf
    arrays = {
        name or "params": np.asarray(trees.to_array(leaf), order="C")  # A bare array has no name.
        for name, leaf in leaves.items()
    }
    with replacing(folder / WEIGHTS) as temporary:
        safetensors.numpy.save_file(arrays, temporary, {"tff-jax-weights": str(_WEIGHTS_VERSION)})
    return {id(array): Place(WEIGHTS, name) for name, array in arrays.items() if held.of(array)}


def write_clients(folder: Path, rows: Mapping[ClientId, Row]) -> None:
    """Writes each client's results. With no rows, it removes those that a shorter run left."""
    path = folder / logs.CLIENTS
    if not rows:
        path.unlink(missing_ok=True)
        return
    first_row = next(iter(rows.values()))
    lines: list[list[logs.Cell]] = [["client", *first_row]]
    for client, row in rows.items():
        name = client.decode(errors="replace") if isinstance(client, bytes) else client
        lines.append([name, *row.values()])
    write_atomically(path, logs.to_csv(lines))


def write_computations(
    folder: Path, algorithm: Algorithm, frozen_places: Mapping[int, Place]
) -> None:
    """Saves `initialize` and `next`. `frozen_places` is what `write_weights` returned."""
    saving.write(algorithm.initialize, folder / "initialize.tffjax", frozen_places)
    saving.save(algorithm.next, folder / "next.tffjax")
