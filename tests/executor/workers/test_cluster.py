"""Dask clusters of real worker processes, on loopback."""

import contextlib
import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import dask
import distributed
import numpy as np
import optax
import pytest

import metric_cases
import tff_jax as tff
from conformance_cases import CASES, read_case
from helpers import assert_same, clients, wait_until
from learning_helpers import CLIENTS, DATA, EVERYTHING, TYPE, algorithm, run
from tff_jax._cli import main

# Dask leaves sockets to the garbage collector when a peer is killed.
pytestmark = [
    pytest.mark.filterwarnings(
        "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
    ),
    pytest.mark.slow,
]

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None}
WORKER = """
import asyncio, sys, dask, distributed, tff_jax_executor.workers.dask.tasks
dask.config.set({"distributed.worker.profile.enabled": False})  # It slows tracing.
async def work():
    options = {"nthreads": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    async with distributed.Worker(sys.argv[1], death_timeout=20, **options) as worker:
        await worker.finished()
asyncio.run(work())
"""


class Cluster:
    """Its workers can't import the tests, and end by themselves when the scheduler does."""

    def __init__(self, stack):
        self._stack, self.workers = stack, []
        stack.enter_context(dask.config.set({"distributed.comm.timeouts.connect": 3}))
        self.local = stack.enter_context(
            distributed.LocalCluster(
                n_workers=0, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **LOOPBACK
            )
        )
        self.client = stack.enter_context(
            distributed.Client(self.local, set_as_default=False, timeout=5)
        )

    def add(self, count=1, **env):
        before = len(self.client.nthreads())
        for _ in range(count):
            command = [sys.executable, "-c", WORKER, self.local.scheduler_address]
            self.workers.append(
                subprocess.Popen(command, cwd="/", env=os.environ | env, stderr=subprocess.DEVNULL)
            )
            self._stack.callback(self.workers[-1].wait)
            self._stack.callback(self.workers[-1].kill)
        self.client.wait_for_workers(before + count, timeout=120)
        return self

    def context(self, *args, **options):
        return tff.create_dask_execution_context(self.client, *args, **options)

    def when_busy(self, action):
        """Does `action` on another thread, once a share is under way."""

        def watch():
            deadline = time.monotonic() + 60
            while time.monotonic() < deadline:
                if any(
                    "run_share" in key for keys in self.client.processing().values() for key in keys
                ):
                    return action()
                time.sleep(0.01)

        thread = threading.Thread(target=watch)
        thread.start()
        return thread


@pytest.fixture(scope="module")
def shared():
    with contextlib.ExitStack() as stack:
        yield Cluster(stack).add(2)


@pytest.fixture
def cluster():
    with contextlib.ExitStack() as stack:
        yield Cluster(stack)


@pytest.mark.xdist_group("cluster")
class TestOnTwoWorkers:
    @pytest.mark.parametrize("name", CASES)
    def test_conformance(self, name, shared):
        computation, args, expected, case = read_case(name)
        with shared.context(case["num_clients"] or 0):
            assert_same(computation(*args), expected, **case["tolerance"])

    @pytest.mark.parametrize("name", EVERYTHING)
    def test_contract(self, name, shared):
        expected = run(algorithm(name), seed=3)
        with shared.context():
            first = run(algorithm(name), seed=3)
            assert_same(run(algorithm(name), seed=3), first, rtol=0, atol=0)
        assert_same(first, expected, rtol=1e-4, atol=1e-5)

    @pytest.mark.parametrize("name", ["one logit", "tokens", "three targets"])
    def test_metrics_are_scikit_learns(self, name, shared):
        with shared.context():
            metric_cases.check(name)

    def test_ragged_values_are_stored_between_stages_and_returned(self, shared):
        double, total = tff.jax_computation(lambda x: 2 * x), tff.jax_computation(lambda x: x.sum())

        @tff.federated_computation(clients((np.int64, [None])))
        def centred(xs):
            doubled = tff.federated_map(double, xs)
            whole = tff.federated_broadcast(tff.federated_sum(tff.federated_map(total, doubled)))
            return tff.federated_map(tff.jax_computation(lambda x, y: x - y), (doubled, whole))

        values = [np.arange(1 + client % 3) + 2**40 for client in range(40)]
        expected = [2 * x - 2 * np.concatenate(values).sum() for x in values]
        with shared.context(shares=11):
            assert_same(centred(values), expected)
            assert_same(centred(tff.ClientArray(values, (np.int64, [None]))), expected)
            assert "11 shares on the cluster" in tff.profile(centred, values)

    def test_an_error_is_raised_with_its_cause_and_the_cluster_goes_on(self, shared):
        dot = tff.jax_computation(lambda x, y: x @ y, (np.float32, [None]), (np.float32, [None]))
        each = tff.federated_computation(
            lambda x: tff.federated_map(dot, x), clients(dot.type_signature.parameter)
        )
        with shared.context():
            with pytest.raises(ValueError, match="At client 9"):
                each([([1.0], [2.0])] * 9 + [([1.0], [2.0, 3.0])])
            assert each([([1.0], [2.0])]) == [2]

    @pytest.mark.parametrize("limit", ["1G", "0"], ids=["memory", "shared path"])
    def test_data_is_sent_once_and_released_with_its_owner(self, limit, shared, monkeypatch):
        monkeypatch.setenv("TFF_JAX_DATA_MEMORY", limit)
        dataset, sent, submit = tff.data.from_clients(enumerate(CLIENTS)), [], shared.client.submit

        def watched(function, *args, **options):
            future = submit(function, *args, **options)
            sent.extend([future.key] * hasattr(getattr(args[0], "content", None), "row_bytes"))
            return future

        monkeypatch.setattr(shared.client, "submit", watched)
        with shared.context():
            result = run(algorithm("fed_avg"), dataset=dataset)
            assert len(sent) == 2  # x and y.
            del dataset
            gc.collect()
            wait_until(lambda: not set(sent) & set(shared.client.who_has()))
        assert_same(result, run(algorithm("fed_avg")))

    def test_data_outlasts_dasks_trimming_and_follows_no_share(self, shared, monkeypatch):
        dataset = tff.data.partition_iid(
            tff.data.from_arrays((np.ones((10**6, 3), "f"), np.ones(10**6, "f"))), 10**5
        )

        def received():
            logs = shared.client.run(lambda dask_worker: list(dask_worker.transfer_incoming_log))
            return sum(entry["total"] for log in logs.values() for entry in log)

        def elsewhere(function, *args, **options):
            if "run_share" in options["key"]:
                options["workers"] = list(shared.client.nthreads().keys() - options["workers"])
            return submit(function, *args, **options)

        with shared.context():
            totals, submit = [received()], shared.client.submit
            for _ in range(2):
                run(algorithm("fed_avg"), [range(8)], dataset)
                totals.append(received())
                shared.client.amm.run_once()
                monkeypatch.setattr(shared.client, "submit", elsewhere)
        first, second = np.diff(totals)
        assert first > 10**7 > 100 * second

    def test_frozen_weights_are_sent_once(self, shared, monkeypatch):
        params = {"table": np.ones((3, 10**6), "f"), "w": np.zeros(3, "f")}
        model = tff.learning.from_jax(
            lambda p, x: x @ p["table"][:, :3] @ p["w"], params, frozen="table", loss=optax.l2_loss
        )
        built, sent, submit = tff.learning.fed_avg(model, TYPE, 0.01), [], shared.client.submit

        def watched(function, *args, **options):
            sent[-1] += len(distributed.protocol.pickle.dumps((args, options)))
            return submit(function, *args, **options)

        def count(*_):
            sent.append(0)

        options = {"clients_per_round": 4, "test": DATA, "progress": False}
        expected = tff.learning.train(built, DATA, 3, **options)
        monkeypatch.setattr(shared.client, "submit", watched)
        with shared.context():
            count()
            result = tff.learning.train(built, DATA, 3, callbacks=[count], **options)
        assert_same(result.state, expected.state)
        assert 1.2e7 < sent[0] < 1.4e7
        assert 0 < max(sent[1:]) < 10**5

    def test_the_command_line_and_a_sweep(self, shared, tmp_path):
        flags = f"--model linear --rounds 3 --quiet --scheduler {shared.local.scheduler_address}"
        with distributed.get_task_stream(shared.client) as stream:
            assert main(f"train {flags} --seed 1 --out {tmp_path}/one".split()) == 0
        assert sum("run_share" in task["key"] for task in stream.data) >= 3 * 8
        with distributed.get_task_stream(shared.client) as stream:
            assert main(f"sweep {flags} --seeds 3 --out {tmp_path}".split()) == 0
        workers = [task["worker"] for task in stream.data if "run_share" in task["key"]]
        assert len(workers) >= 3 * 3 * 8 and len(set(workers)) == 2
        one, swept = (tmp_path / name / "metrics.csv" for name in ("one", "default/seed-1"))
        assert one.read_text() == swept.read_text()


def slow_program():
    """Two client stages with a value stored between them. Each client takes a moment."""
    import jax

    @tff.jax_computation
    def churn(x):
        return jax.lax.fori_loop(0, 1_000_000, lambda _, y: jax.numpy.sin(y) + x, x)

    @tff.federated_computation(clients(np.float32))
    def program(xs):
        ys = tff.federated_map(churn, xs)
        mean = tff.federated_broadcast(tff.federated_mean(ys))
        spread = tff.federated_map(tff.jax_computation(lambda y, m: churn(y - m)), (ys, mean))
        return tff.federated_sum(spread), tff.federated_sum(tff.federated_value(1, tff.CLIENTS)), ys

    return program, tff.ClientArray(np.linspace(0, 1, 32), np.float32)


def test_workers_that_die_join_lag_or_freeze_in_mid_round_change_nothing(cluster):
    program, values = slow_program()

    def lag():
        cluster.workers[1].send_signal(signal.SIGSTOP)
        time.sleep(1.5)
        cluster.workers[1].send_signal(signal.SIGCONT)

    def replace_all():
        for worker in cluster.workers:
            worker.kill()
        wait_until(lambda: not cluster.client.nthreads())
        cluster.add()

    with cluster.add(2).context(timeout=120):
        expected = program(values)
        assert expected[1] == 32
        for action in lag, cluster.workers[0].kill, replace_all:
            thread = cluster.when_busy(action)
            assert_same(program(values), expected, rtol=0, atol=0)
            thread.join()
        assert [worker.poll() for worker in cluster.workers] == [-9, -9, None]
    with cluster.add().context(timeout=3):  # Dask by itself would wait five minutes for this one.
        thread = cluster.when_busy(lambda: cluster.workers[2].send_signal(signal.SIGSTOP))
        assert_same(program(values), expected, rtol=0, atol=0)
        thread.join()
        assert len(cluster.client.nthreads()) == 1
    assert_same(program(values), expected, rtol=1e-4)


def test_losing_every_worker_is_an_error_in_time_and_the_run_resumes(cluster, tmp_path):
    def train(**options):
        return tff.learning.train(algorithm("scaffold"), DATA, 6, progress=False, **options)

    def kill(state, row):
        if row["round"] == 3:
            cluster.workers[0].kill()

    with cluster.add().context(timeout=1):
        with pytest.raises(ConnectionError, match="no workers for 1 seconds"):
            train(out=tmp_path, callbacks=[kill])
        cluster.add()
        seen = []
        resumed = train(out=tmp_path, callbacks=[lambda _, row: seen.append(row["round"])])
        assert seen == [4, 5, 6]
        assert_same(resumed.state, train().state, rtol=0, atol=0)


def test_a_worker_of_another_version_is_named_and_so_is_a_lost_scheduler(cluster, tmp_path):
    (tmp_path / "tff_jax-0.0.1.dist-info").mkdir()
    (tmp_path / "tff_jax-0.0.1.dist-info/METADATA").write_text("Name: tff-jax\nVersion: 0.0.1\n")
    (address,) = cluster.add(PYTHONPATH=str(tmp_path)).client.nthreads()
    total = tff.federated_computation(tff.federated_sum, clients(np.int32))
    with cluster.context(timeout=2):
        with pytest.raises(RuntimeError, match=f"worker at {address} has tff-jax 0.0.1"):
            total([1, 2])
        cluster.local.sync(cluster.local.scheduler.close)
        with pytest.raises(ConnectionError, match="Lost the Dask scheduler"):
            total([1, 2])


def test_an_unreachable_scheduler_gets_one_line(capsys, monkeypatch):
    monkeypatch.setattr("tff_jax._language.execution.CONNECT_SECONDS", 1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert main(["train", "--scheduler", f"tcp://127.0.0.1:{closed.getsockname()[1]}"]) == 1
    assert capsys.readouterr().err.startswith("Error: No Dask scheduler answered at")


def test_tls():
    options = {
        "n_workers": 1,
        "threads_per_worker": 2,
        "security": distributed.Security.temporary(),
    }
    with (
        distributed.LocalCluster(
            **options, **LOOPBACK, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}
        ) as local,
        distributed.Client(local, set_as_default=False) as client,
        tff.create_dask_execution_context(client),
    ):
        assert local.scheduler_address.startswith("tls://127.0.0.1")
        assert tff.federated_computation(tff.federated_sum, clients(np.int32))(range(100)) == 4950
