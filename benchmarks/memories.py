"""Measures a run in which every one of very many clients keeps a memory of 1 kB."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import timing

FLOATS = 256
COHORT = 20_000


def train(clients, rounds, out):
    import numpy as np
    import optax

    from tff_jax import data, learning

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak, which a child inherits.
    start = time.perf_counter()
    rng = np.random.default_rng(0)
    x = rng.integers(FLOATS, size=clients, dtype=np.int32)
    population = data.from_arrays((x, np.float32(x / FLOATS)), np.arange(clients))
    model = learning.from_jax(lambda w, x: w[x], np.zeros(FLOATS), loss=optax.squared_error)
    algorithm = learning.scaffold(model, population.batch_type(1), 5.0, population=clients)
    sampler = data.CyclicSampler(clients, COHORT)
    options = {"sampler": sampler, "out": out, "checkpoint_every": 25, "progress": False}
    result = learning.train(algorithm, population, rounds, **options)
    assert len(result.memories) == clients
    assert all(result.memories[client].client[x[client]] for client in np.flatnonzero(x)[:: 10**4])
    size = max(path.stat().st_size for path in Path(out, "checkpoints").iterdir()) / 2**20
    print(
        f"{time.perf_counter() - start:.0f} s, checkpoint {size:,.0f} MB, "
        f"peak {timing.peak_rss_mb(os.getpid()):,.0f} MB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=1_000_000)
    clients = parser.parse_args().clients
    for limit in "", "128M":
        with tempfile.TemporaryDirectory() as out:
            for what, more in ("one pass", 0), ("resumed for a round", 1):
                arguments = clients, clients // COHORT + more, out
                code = f"import memories; memories.train{arguments}"
                env = os.environ | {"TFF_JAX_DATA_MEMORY": limit}
                command = [sys.executable, "-c", code]
                figures = subprocess.check_output(
                    command, cwd=Path(__file__).parent, env=env, text=True
                )
                print(f"limit {limit or 'default'}, {what}: {figures}", end="", flush=True)


if __name__ == "__main__":
    main()
