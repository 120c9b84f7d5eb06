"""Measures the cost of a call, and how time, memory and compiling follow the cohort.

Each measurement runs in its own process. Memory is read from Linux's /proc.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np

import fedavg
import jax_model
import tff_jax as tff


def megabytes(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def seconds(function, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    return (time.perf_counter() - start) / repeats


def setup(lengths, shapes):
    """Makes a round, its weights, and a dataset of each length in distinct batches of 10."""
    rng = np.random.default_rng(0)
    weights = [w for s in shapes for w in (rng.random(s, np.float32) / s[0], np.zeros(s[1], "f"))]
    x = rng.random((sum(lengths), 10, shapes[0][0]), np.float32)
    y = rng.integers(0, 10, (len(x), 10), np.int32)
    mask = np.ones(10, np.float32)
    rows = iter(range(len(x)))
    data = [
        [{"x": x[row], "y": y[row], "mask": mask} for _, row in zip(range(length), rows)]
        for length in lengths
    ]
    return fedavg.build_round(jax_model.sgd_step, weights, data[0][0], 0.05), weights, data


def scalar_call():
    ours = tff.jax_computation(lambda x: x * x, np.float32)
    bare = jax.jit(lambda x: x * x)
    x = np.float32(3)
    pairs = [
        (seconds(lambda: ours(x), 500), seconds(lambda: np.asarray(bare(x)), 500))
        for _ in range(21)
    ]
    return {
        "ours_us": statistics.median(a for a, _ in pairs) * 1e6,
        "bare_jit_us": statistics.median(b for _, b in pairs) * 1e6,
        "ratio": statistics.median(a / b for a, b in pairs),
    }


def cohort(count, resident):
    """Logistic regression on 128 features; each client has one to three batches."""
    jax.devices()
    empty = megabytes("VmRSS")
    one_round, weights, data = setup(np.arange(count) % 3 + 1, [(128, 10)])
    given = tff.ClientArray(data, tff.SequenceType(data[0][0])) if resident else data
    inputs = megabytes("VmRSS") - empty
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    times = [seconds(lambda: one_round(weights, given)) for _ in range(3 + 20_000 // count)]
    return {
        "us_per_client": statistics.median(times[1:]) / count * 1e6,
        "peak_mb_beyond_input": megabytes("VmHWM") - inputs,
    }


def large_model():
    """2,000 clients each update a million parameters."""
    one_round, weights, data = setup([1] * 2000, [(784, 1260), (1260, 10)])
    took = [seconds(lambda: one_round(weights, data)) for _ in range(2)]
    return {
        "parameters": sum(w.size for w in weights),
        "round_s": took[1],
        "peak_mb": megabytes("VmHWM"),
    }


def changing_cohorts(resident):
    """500 rounds of 80 to 120 clients, whose datasets have from 1 to over 100 batches."""
    rng = np.random.default_rng(0)
    compiles = []
    memory = []
    one_round, weights, data = setup(1 + rng.lognormal(1, 1.2, 2000).astype(int), [(784, 10)])
    stored = tff.ClientArray(data, tff.SequenceType(data[0][0])) if resident else None
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiles.append(event)
    )
    for _ in range(500):
        ids = rng.choice(len(data), rng.integers(80, 121), replace=False)
        weights = one_round(weights, stored[ids] if resident else [data[i] for i in ids])
        memory.append(megabytes("VmRSS"))
    return {
        "compiles": compiles.count("/jax/core/compile/backend_compile_duration"),
        "mb_rounds_50_to_100": max(memory[50:100]),
        "mb_rounds_450_to_500": max(memory[450:]),
    }


MEASUREMENTS = {
    "scalar call": scalar_call,
    "1,000 clients, lists": lambda: cohort(1000, False),
    "100,000 clients, lists": lambda: cohort(100_000, False),
    "1,000 clients, ClientArray": lambda: cohort(1000, True),
    "100,000 clients, ClientArray": lambda: cohort(100_000, True),
    "large model": large_model,
    "changing cohorts, lists": lambda: changing_cohorts(False),
    "changing cohorts, ClientArray": lambda: changing_cohorts(True),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", choices=MEASUREMENTS, help="run it here, and print JSON")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    if args.one:
        print(json.dumps(MEASUREMENTS[args.one]()))
        return
    results = {name: [] for name in MEASUREMENTS}
    for _ in range(args.turns):
        for name, runs in results.items():
            runs.append(
                json.loads(subprocess.check_output([sys.executable, __file__, "--one", name]))
            )
    for name, runs in results.items():
        medians = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        print(f"{name}: " + ", ".join(f"{key} {value:,.1f}" for key, value in medians.items()))


if __name__ == "__main__":
    main()
