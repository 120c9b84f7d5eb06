"""Measures what the learning layer adds to a round, and how loading and memory follow the data."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import fedavg
import jax_model
import tff_jax as tff
import workloads


def api_overhead(name):
    """Times a round of `tff_jax.learning` against the same round written with intrinsics."""
    work = workloads.load(name)
    batches = [list(fedavg.batches(x, y, work.batch)) for x, y in work.clients]
    one_round = fedavg.build_round(jax_model.sgd_step, work.init, batches[0][0], work.lr)
    stored = tff.ClientArray(batches, tff.SequenceType(batches[0][0]))
    algorithm, data = fedavg.build_algorithm(work)
    weights = work.init
    state = algorithm.initialize()
    ratios = []
    for round in range(100):
        cohort = work.cohort(round)
        start = time.perf_counter()
        weights = one_round(weights, stored[cohort])
        middle = time.perf_counter()
        state, _, _ = algorithm.next(state, data.cohort(cohort, work.batch))
        ratios.append((time.perf_counter() - middle) / (middle - start))
        if round == 2:
            losses = [work.evaluate(each)[0] for each in (weights, state.weights.params["trained"])]
            assert abs(losses[0] - losses[1]) < 0.003, losses
    print(f"learning over intrinsics, {name}: {statistics.median(ratios):.3f}", flush=True)


def loop_overhead(name, folder, turns):
    """Times rounds with logs and checkpoints against bare calls, leaving out the first round."""
    work = workloads.load(name)
    (algorithm, data) = fedavg.build_algorithm(work)
    rounds = 40 if name == "cnn" else 120
    options = {"sampler": work.cohort, "shuffle": False}

    def bare():
        state = algorithm.initialize()
        times = []
        for round in range(rounds):
            state, _, _ = algorithm.next(state, data.cohort(work.cohort(round), work.batch))
            times.append(time.perf_counter())
        return times[-1] - times[0]

    def looped(out):
        times = []
        callbacks = [lambda *_: times.append(time.perf_counter())]
        tff.learning.train(algorithm, data, rounds, **options, out=out, callbacks=callbacks)
        return times[-1] - times[0]

    with open(os.devnull, "w") as sys.stdout:
        ratios = [looped(folder / f"{name}-{turn}") / bare() for turn in range(turns)]
    sys.stdout = sys.__stdout__
    print(f"loop over bare, {name}: {statistics.median(ratios):.3f}", flush=True)


def write(path, clients, features=20):
    """Writes a dataset with 50 examples for each client."""
    rng = np.random.default_rng(0)
    x = rng.random((clients * 50, features), np.float32)
    y = (x[:, 0] > 0.5).astype(int)
    owners = np.arange(len(x)) // 50
    own = {str(k): (x[50 * k : 50 * k + 50], y[50 * k : 50 * k + 50]) for k in range(clients)}
    if path.suffix == ".npz":
        np.savez(path, client=owners, x=x, y=y)
    elif path.suffix == ".parquet":
        column = pa.FixedSizeListArray.from_arrays(x.ravel(), features)
        pq.write_table(pa.table({"client": owners, "x": column, "y": y}), path)
    elif path.suffix == ".json":
        users = {k: {"x": a.tolist(), "y": b.tolist()} for k, (a, b) in own.items()}
        path.write_text(json.dumps({"users": list(users), "user_data": users}))
    else:
        with h5py.File(path, "w") as file:
            for k, (a, b) in own.items():
                file[f"examples/{k}/x"] = a
                file[f"examples/{k}/y"] = b
    return path


def reading(folder, turns):
    def seconds(path):
        start = time.perf_counter()
        tff.data.load(path)
        return time.perf_counter() - start

    for suffix in ".npz", ".parquet", ".json", ".h5":
        small, large = (write(folder / f"{n}{suffix}", n) for n in (1000, 10_000))
        pairs = [(seconds(small), seconds(large)) for _ in range(turns)]
        ratio = statistics.median(b / a for a, b in pairs)
        took = min(b for _, b in pairs)
        print(f"loading {suffix}: 500,000 rows in {took:.2f} s, {ratio:.1f}x 50,000", flush=True)


def train(path, *options):
    """Runs the command in a process of its own, and reports its time and peak memory."""
    code = "import sys, experiments; experiments.measured(sys.argv[1:])"
    line = ["train", "--data", path, "--model", "linear", "--out", path.with_suffix(""), *options]
    command = [sys.executable, "-c", code, *map(str, line), "--quiet", "--eval-every", "100"]
    output = subprocess.check_output(command, cwd=Path(__file__).parent, text=True)
    print(f"{path.name}, {path.stat().st_size / 2**20:,.0f} MB: {output}", end="", flush=True)


def measured(line):
    from tff_jax._cli import main

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak, which a child inherits.
    start = time.perf_counter()
    assert main(line) == 0
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    print(f"100 rounds in {time.perf_counter() - start:.0f} s, peak {peak:,.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    turns = parser.parse_args().turns
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for workload in workloads.SPECS:
            api_overhead(workload)
            loop_overhead(workload, folder, turns + 2)
        reading(folder, turns)
        x = np.random.default_rng(0).random((2_000_000, 8), np.float32)
        np.savez(
            folder / "million-clients.npz", client=np.arange(len(x)) // 2, x=x, y=x[:, 0] > 0.5
        )
        train(folder / "million-clients.npz", "--clients-per-round", 1000)
        os.environ["TFF_JAX_DATA_MEMORY"] = "128M"
        train(write(folder / "large.npz", 21_000, 1024), "--clients-per-round", 100, "--lr", 0.005)


if __name__ == "__main__":
    main()
