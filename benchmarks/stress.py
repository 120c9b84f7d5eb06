"""Pushes each dimension far, in a process of its own, and prints time and memory. Needs Linux."""

import argparse
import asyncio
import resource
import subprocess
import sys
import tempfile
import threading
import time
from concurrent import futures

import numpy as np
import optax

import tff_jax as tff
from scaling import megabytes

FLOATS = tff.FederatedType(np.float32, tff.CLIENTS)


def mean_square():
    square = tff.jax_computation(lambda x: x * x)
    return tff.federated_computation(
        lambda xs: tff.federated_mean(tff.federated_map(square, xs)), FLOATS
    )


def async_calls():
    computation = mean_square()

    async def call_all():
        with tff.create_async_local_execution_context():
            return await asyncio.gather(*(computation([k, k]) for k in range(4000)))

    assert asyncio.run(call_all()) == [k * k for k in range(4000)]


def threads():
    computation = mean_square()
    with futures.ThreadPoolExecutor(64) as pool:
        results = pool.map(lambda k: computation([k] * 4), [*range(1000)] * 10)
        assert list(results) == [k * k for k in range(1000)] * 10


def contexts():
    computation = mean_square()
    seen = []
    for _ in range(20_000):
        with tff.create_local_execution_context():
            assert computation([3, 3]) == 9
        tff.executor.XlaExecutor().close()
        seen.append(megabytes("VmRSS"))
    return f"{seen[-1] - seen[1000]:+.0f} MB since the 1,000th, {threading.active_count()} threads"


def regression(leaves):
    x = np.random.default_rng(0).normal(size=(400, 4)).astype(np.float32)
    data = tff.data.partition_iid(tff.data.from_arrays((x, x.sum(axis=1))), 20)
    params = {f"w{i}": np.zeros(4) for i in range(leaves)}
    model = tff.learning.from_jax(lambda p, x: x @ sum(p.values()), params, loss=optax.l2_loss)
    return tff.learning.fed_avg(model, data.batch_type(10), 0.1 / leaves), data


def rounds():
    seen = []
    with tempfile.TemporaryDirectory() as out:
        watch = [lambda *_: seen.append((time.perf_counter(), megabytes("VmRSS")))]
        tff.learning.train(*regression(1), 10_000, out=out, callbacks=watch, progress=False)
    early = np.subtract(seen[2000], seen[1000])
    late = np.subtract(seen[-1], seen[-1001])
    grown = seen[-1][1] - seen[1000][1]
    return f"a round: {early[0]:.2f} ms early, {late[0]:.2f} ms late; {grown:+.0f} MB"


def leaves(count):
    start = time.perf_counter()
    algorithm, data = regression(count)
    traced = time.perf_counter() - start
    result = tff.learning.train(algorithm, data, 20, progress=False)
    np.testing.assert_allclose(sum(result.weights.values()), 1, atol=0.05)
    return f"{traced:.0f} s of it tracing"


def steps():
    increment = tff.jax_computation(lambda x: x + 1, np.float32)

    @tff.federated_computation(FLOATS)
    def program(xs):
        for _ in range(5000):
            xs = tff.federated_map(increment, xs)
        return tff.federated_sum(xs)

    for engine in "compiled", "reference":
        with tff.create_local_execution_context(engine=engine):
            assert program([0, 1]) == 10_001


def gigabyte():
    x = np.ones(1 << 28, np.float32)
    assert tff.jax_computation(lambda x: x.max())(x) == 1
    parts = list(x.reshape(256, -1))
    total = tff.federated_computation(tff.federated_sum, tff.FederatedType(parts[0], tff.CLIENTS))
    assert (total(parts) == 256).all()


CASES = {
    "4,000 async calls at once": async_calls,
    "10,000 calls from 64 threads": threads,
    "20,000 contexts": contexts,
    "10,000 rounds": rounds,
    "500 leaves": lambda: leaves(500),
    "2,000 leaves": lambda: leaves(2000),
    "5,000 steps": steps,
    "1 GB argument": gigabyte,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", choices=CASES, help="run it here")
    name = parser.parse_args().one
    if name:
        resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30))
        start = time.perf_counter()
        remark = CASES[name]()
        took = f"{time.perf_counter() - start:.1f} s, peak {megabytes('VmHWM'):,.0f} MB"
        print(f"{took}{f'; {remark}' if remark else ''}|{time.time()}")
        return
    for name in CASES:
        output = subprocess.check_output([sys.executable, __file__, "--one", name], text=True)
        result, ended = output.split("|")
        print(f"{name}: {result}; exit in {time.time() - float(ended):.1f} s", flush=True)


if __name__ == "__main__":
    main()
