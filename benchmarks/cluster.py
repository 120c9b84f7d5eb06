"""Compares Dask clusters of one-core workers with the local engine, on loopback. Needs Linux."""

import argparse
import contextlib
import statistics
import subprocess
import sys
import time

import distributed
import jax
import numpy as np
import psutil
from tornado.iostream import IOStream

import fedavg
import tff_jax as tff
import workloads

driver_bytes = {"read_from_fd": 0, "write_to_fd": 0}


def count_bytes(name):
    original = getattr(IOStream, name)

    def counted(*args):
        size = original(*args)
        driver_bytes[name] += size or 0
        return size

    setattr(IOStream, name, counted)


def start(stack, cores, port):
    """Starts a scheduler, and a worker on each of `cores`. Gives a context and the workers."""

    def spawn(*command):
        process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        stack.callback(process.wait)
        stack.callback(process.kill)
        return process

    dask = [sys.executable, "-m", "dask"]
    address = f"tcp://127.0.0.1:{port}"
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    spawn(*dask, "scheduler", "--port", str(port), *local)
    options = [address, "--nthreads", "1", "--no-nanny", "--death-timeout", "60", *local]
    workers = [spawn("taskset", "-c", str(core), *dask, "worker", *options) for core in cores]
    client = stack.enter_context(distributed.Client(address, set_as_default=False))
    client.wait_for_workers(len(cores))
    return tff.create_dask_execution_context(client), workers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=200, help="to watch memory over")
    parser.add_argument("--port", type=int, default=18786, help="and the next one")
    args = parser.parse_args()
    algorithm, data = fedavg.build_algorithm(workloads.load("cnn"))
    state = algorithm.initialize()
    rng = np.random.default_rng(0)
    list(map(count_bytes, driver_bytes))

    def seconds(context, clients=40):
        cohort = data.cohort(rng.choice(len(data), clients, False), 20)
        begin = time.perf_counter()
        with context:
            algorithm.next(state, cohort)
        return time.perf_counter() - begin

    with contextlib.ExitStack() as stack:
        (one, _) = start(stack, [0], args.port)
        (two, workers) = start(stack, [0, 1], args.port + 1)
        contexts = [one, two, tff.create_local_execution_context()]
        times = np.array([list(map(seconds, contexts)) for _ in range(args.turns + 3)])[3:]
        print("round, s: one worker {:.3f}, two {:.3f}, local {:.3f}".format(*np.median(times, 0)))
        print(f"one over two: {np.median(times[:, 0] / times[:, 1]):.2f}")
        print(f"two over local: {np.median(times[:, 1] / times[:, 2]):.2f}")

        print(f"model: {sum(w.nbytes for w in jax.tree.leaves(state.weights)):,} bytes")
        for clients in 40, 400:
            before = dict(driver_bytes)
            wire = psutil.net_io_counters(True)["lo"].bytes_sent
            for _ in range(5):
                seconds(two, clients)
            wire = (psutil.net_io_counters(True)["lo"].bytes_sent - wire) // 5
            read, sent = ((driver_bytes[name] - before[name]) // 5 for name in before)
            print(f"{clients} clients, bytes: driver sends {sent:,}, gets {read:,}; all {wire:,}")

        total = tff.federated_computation(tff.federated_sum, tff.FederatedType(int, tff.CLIENTS))
        for clients, shares in [(8, 8), (6144, 256)]:
            costs = []
            for _ in range(9):
                begin = time.perf_counter()
                with two:
                    total(np.arange(clients))
                costs.append(time.perf_counter() - begin)
            print(f"a round of no work in {shares} shares: {statistics.median(costs) * 1e3:.0f} ms")

        memory = []
        for _ in range(args.rounds):
            seconds(two)
            memory.append(max(psutil.Process(w.pid).memory_info().rss for w in workers) / 2**20)
        quarters = np.array_split(memory, 4)
        print("worker MB, by quarter of the rounds:", *(f"{max(part):.0f}" for part in quarters))


if __name__ == "__main__":
    main()
