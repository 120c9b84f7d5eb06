"""Measures what frozen weights cost: in peak memory, in a run's folder and on a cluster's wire.

The model is a stack of frozen dense layers under a trained head. Each case is a new process.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import tff_jax as tff
import timing
from tff_jax import data, learning

CLASSES = 10
CLIENTS = 8
BATCH = 4
MB = 2**20
KINDS = "jax", "jax-bfloat16", "torch"


def model_and_owner(kind, megabytes):
    dtype = np.dtype(jnp.bfloat16 if "bfloat16" in kind else "f")
    rng = np.random.default_rng(0)
    if megabytes > 1000:
        width = 4096
    elif megabytes:
        width = 1024
    else:
        width = 8
    count = max(megabytes * MB // (width * width * dtype.itemsize), 1)
    if kind == "torch":
        import torch

        torch.manual_seed(0)
        layers = [torch.nn.Linear(width, width).requires_grad_(False) for _ in range(count)]
        ends = torch.nn.Linear(CLASSES, width), torch.nn.Linear(width, CLASSES)
        module = torch.nn.Sequential(ends[0], *layers, ends[1])
        return learning.from_torch(module), module

    def apply(params, x):
        x = x @ params["first"]
        for kernel in params["base"]:
            x = x + jnp.tanh(x @ kernel) / count
        return x @ params["last"]

    def drawn(*shape):
        return rng.standard_normal(shape, np.float32) / shape[0] ** 0.5

    params = {"first": drawn(CLASSES, width), "last": drawn(width, CLASSES)}
    params["base"] = [drawn(width, width).astype(dtype) for _ in range(count)]
    return learning.from_jax(apply, params, frozen="base"), params


def trained(model, rounds, **options):
    labels = np.arange(CLIENTS * BATCH) % CLASSES
    clients = data.from_arrays((np.eye(CLASSES, dtype="f")[labels], labels), np.sort(labels % 8))
    algorithm = learning.fed_avg(model, clients.batch_type(BATCH), 0.01)
    options |= {"clients_per_round": CLIENTS, "test": clients, "progress": False}
    return learning.train(algorithm, clients, rounds, **options)


def in_memory(kind, megabytes, rounds, out):
    trained(model_and_owner(kind, 0)[0], 1)  # Imports and the compiler cost the same for any model.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = timing.peak_rss_mb(os.getpid())
    model, _owner = model_and_owner(kind, megabytes)
    result = trained(model, rounds, out=out, save_computations=True)
    copies = (timing.peak_rss_mb(os.getpid()) - before) / megabytes
    checkpoint = max(path.stat().st_size for path in Path(out, "checkpoints").iterdir())
    folder = sum(path.stat().st_size for path in Path(out).rglob("*")) / MB
    return (
        f"peak {copies:.2f} copies, checkpoint {checkpoint:,} bytes, folder {folder:,.0f} MB, "
        f"test loss {result.metrics[-1]['test_loss']:.5f}"
    )


def on_a_cluster(kind, megabytes):
    import distributed
    import psutil

    def sent():
        return psutil.net_io_counters(True)["lo"].bytes_sent

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    model = model_and_owner(kind, megabytes)[0]
    totals = [sent()]
    with distributed.Client(n_workers=2, **local) as c, tff.create_dask_execution_context(c):
        trained(model, 5, callbacks=[lambda *_: totals.append(sent())])
    first, *later = np.diff(totals) / MB
    return f"first round {first:,.0f} MB, then {np.median(later):.1f} MB, with an evaluation"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--no-cluster", action="store_true")
    parser.add_argument("--case", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case:
        return print(globals()[options.case[0]](*options.case[1:]))

    def run(title, *case):
        command = [sys.executable, __file__, "--case", json.dumps(case)]
        print(f"{title}: {subprocess.check_output(command, text=True)}", end="", flush=True)

    for kind in options.kinds:
        with tempfile.TemporaryDirectory() as out:
            run(f"{kind}, 2 rounds", "in_memory", kind, options.megabytes, 2, out)
            run(f"{kind}, resumed for 1", "in_memory", kind, options.megabytes, 3, out)
    if not options.no_cluster:
        run("two workers", "on_a_cluster", options.kinds[0], options.megabytes)


if __name__ == "__main__":
    main()
