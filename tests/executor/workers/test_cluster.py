"""Dask clusters of real worker processes, on loopback."""

import contextlib
import gc
import json
import os
import signal
import socket
import subprocess
import sys
from typing import NamedTuple
from unittest import mock

import dask
import distributed
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metric_cases
import tff_jax as tff
from conformance_cases import CASES, read_case
from helpers import assert_same, clients, wait_until
from learning_helpers import CLIENTS, DATA, TYPE, algorithm, run
from tff_jax._cli import main
from tff_jax_executor.workers.dask import driver

# Dask leaves sockets to the garbage collector when a peer is killed.
pytestmark = [
    pytest.mark.filterwarnings(
        "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
    ),
    pytest.mark.slow,
    pytest.mark.xdist_group("cluster"),
]

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None}
# Imports the libraries once, and forks a worker for each line that it reads. When its input ends,
# so do all the workers.
LAUNCHER = """
import asyncio, gc, json, os, signal, sys
import dask, distributed, tff_jax_executor.workers.dask.tasks

dask.config.set({"distributed.worker.profile.enabled": False})  # It slows tracing.
dask.config.set({"distributed.admin.tick.interval": "1s"})  # So that an idle worker is idle.
gc.freeze()
gc.set_threshold(50_000)

async def work(scheduler, name):
    options = {"nthreads": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    async with distributed.Worker(scheduler, name=name, death_timeout=20, **options) as worker:
        await worker.finished()

pids = []
for line in sys.stdin:
    scheduler, sys.path[:0] = json.loads(line)
    pid = os.fork()
    if pid == 0:
        try:
            asyncio.run(work(scheduler, name=os.getpid()))
        finally:
            os._exit(0)
    pids.append(pid)
    print(pid, flush=True)
for pid in pids:
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
"""
# Between them, these have client state that is returned, two stages at clients, noise at the
# server, and an aggregate that is no sum. The other algorithms differ only within a stage.
OF_EACH_STRUCTURE = ["scaffold", "mime", "dp_fed_avg", "median"]


class Worker(NamedTuple):
    pid: int
    address: str

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)


class Cluster:
    """A scheduler in this process, and workers that can't import the tests."""

    def __init__(self, stack, launcher):
        self._stack = stack
        self._launcher = launcher
        self.workers = []
        stack.enter_context(dask.config.set({"distributed.comm.timeouts.connect": 3}))
        self.local = stack.enter_context(
            distributed.LocalCluster(
                n_workers=0, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **LOOPBACK
            )
        )
        self.client = stack.enter_context(
            distributed.Client(self.local, set_as_default=False, timeout=5)
        )

    def add(self, count=1, path=()):
        """Starts workers, which look for packages in the folders of `path` first."""
        for _ in range(count):
            request = json.dumps([self.local.scheduler_address, list(map(str, path))])
            print(request, file=self._launcher.stdin, flush=True)
            pid = int(self._launcher.stdout.readline())
            self._stack.callback(os.kill, pid, signal.SIGKILL)
            self.workers.append(Worker(pid, self._address_of(pid)))
        return self

    def _address_of(self, pid):
        scheduler = self.local.scheduler
        wait_until(lambda: pid in scheduler.aliases)
        address = scheduler.aliases[pid]
        wait_until(lambda: scheduler.workers[address] in scheduler.running)
        return address

    def context(self, *args, timeout=120, **options):
        """A test can shorten `self.connection.timeout` when it is about to wait in vain."""
        with mock.patch.object(driver, "Cluster", wraps=driver.Cluster) as made:
            context = tff.create_dask_execution_context(
                self.client, *args, timeout=timeout, **options
            )
        self.connection = made.call_args.args[0]
        assert self.connection.timeout == timeout
        return context

    @contextlib.contextmanager
    def stuck(self, worker, then, stage=0):
        """Freezes a worker as a client stage is submitted, and calls `then` when it has tasks."""
        submit = self.client.submit
        results = self.connection.results
        stages_done = []
        frozen = []

        def freeze_and_submit(function, *args, **options):
            if "run_shard" in options["key"] and len(stages_done) == stage and not frozen:
                worker.signal(signal.SIGSTOP)
                frozen.append(worker)
            return submit(function, *args, **options)

        def act_and_wait(*args):
            if len(stages_done) == stage:
                wait_until(lambda: self.client.processing()[worker.address])
                then()
            stages_done.append(True)
            return results(*args)

        with (
            mock.patch.object(self.client, "submit", freeze_and_submit),
            mock.patch.object(self.connection, "results", act_and_wait),
        ):
            yield
        assert frozen


@pytest.fixture(scope="module")
def launcher():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", LAUNCHER], cwd="/", text=True, **pipes) as process:
        yield process


@pytest.fixture(scope="class")
def shared(launcher):
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, launcher).add(2)


@pytest.fixture
def cluster(launcher):
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, launcher)


class TestOnTwoWorkers:
    @pytest.mark.parametrize("name", CASES)
    def test_conformance(self, name, shared):
        computation, args, expected, case = read_case(name)
        with shared.context(case["num_clients"] or 0):
            assert_same(computation(*args), expected, **case["tolerance"])

    @pytest.mark.parametrize("name", OF_EACH_STRUCTURE)
    def test_contract(self, name, shared):
        expected = run(algorithm(name), seed=3)
        with shared.context():
            first = run(algorithm(name), seed=3)
            assert_same(run(algorithm(name), seed=3), first, rtol=0, atol=0)
        assert_same(first, expected, rtol=1e-4, atol=1e-5)

    # The first sums histograms of floats, and the second the digits of long integers.
    @pytest.mark.parametrize("name", ["one logit", "three targets"])
    def test_metrics_are_scikit_learns(self, name, shared):
        with shared.context():
            metric_cases.check(name)

    def test_ragged_values_are_stored_between_stages_and_returned(self, shared):
        double = tff.jax_computation(lambda x: 2 * x)
        total = tff.jax_computation(lambda x: x.sum())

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
            assert "11 shards on the cluster" in tff.profile(centred, values)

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
        dataset = tff.data.from_clients(enumerate(CLIENTS))
        sent = []
        submit = shared.client.submit

        def watched(function, *args, **options):
            future = submit(function, *args, **options)
            if hasattr(getattr(args[0], "content", None), "row_bytes"):  # It is a table of data.
                sent.append(future.key)
            return future

        monkeypatch.setattr(shared.client, "submit", watched)
        with shared.context():
            result = run(algorithm("fed_avg"), dataset=dataset)
            assert len(sent) == 2  # x and y.
            del dataset
            gc.collect()
            wait_until(lambda: not set(sent) & set(shared.client.who_has()))
        assert_same(result, run(algorithm("fed_avg")))

    def test_data_outlasts_dasks_trimming_and_follows_no_shard(self, shared, monkeypatch):
        dataset = tff.data.partition_iid(
            tff.data.from_arrays((np.ones((10**6, 3), "f"), np.ones(10**6, "f"))), 10**5
        )

        def received():
            logs = shared.client.run(lambda dask_worker: list(dask_worker.transfer_incoming_log))
            return sum(entry["total"] for log in logs.values() for entry in log)

        def elsewhere(function, *args, **options):
            if "run_shard" in options["key"]:
                options["workers"] = list(shared.client.nthreads().keys() - options["workers"])
            return submit(function, *args, **options)

        with shared.context():
            totals = [received()]
            submit = shared.client.submit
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
        built = tff.learning.fed_avg(model, TYPE, 0.01)
        sent = []
        submit = shared.client.submit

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
        assert sum("run_shard" in task["key"] for task in stream.data) >= 3 * 8
        with distributed.get_task_stream(shared.client) as stream:
            assert main(f"sweep {flags} --seeds 3 --out {tmp_path}".split()) == 0
        workers = [task["worker"] for task in stream.data if "run_shard" in task["key"]]
        assert len(workers) >= 3 * 3 * 8 and len(set(workers)) == 2
        one, swept = (tmp_path / name / "metrics.csv" for name in ("one", "default/seed-1"))
        assert one.read_text() == swept.read_text()


def two_stages():
    """A program with a value that is stored between its client stages, and an argument for it."""

    @tff.federated_computation(clients(np.float32))
    def program(xs):
        ys = tff.federated_map(tff.jax_computation(jnp.sin), xs)
        mean = tff.federated_broadcast(tff.federated_mean(ys))
        spread = tff.federated_map(tff.jax_computation(lambda y, m: jnp.exp(y - m)), (ys, mean))
        return tff.federated_sum(spread), tff.federated_sum(tff.federated_value(1, tff.CLIENTS)), ys

    return program, tff.ClientArray(np.linspace(0, 1, 32), np.float32)


def test_workers_that_die_join_lag_or_freeze_in_mid_round_change_nothing(cluster):
    program, values = two_stages()
    first, second = cluster.add(2).workers

    def wake_after_a_poll():
        never = distributed.Future("never", cluster.client)
        assert not cluster.connection.wait_briefly(never)
        second.signal(signal.SIGCONT)

    def replace_the_last():
        second.kill()
        wait_until(lambda: not cluster.client.nthreads())
        cluster.add()

    def lose_patience():  # Dask by itself would wait five minutes for a frozen worker.
        cluster.connection.timeout = 3

    def check(while_stuck, survivors):
        with while_stuck:
            assert_same(program(values), expected, rtol=0, atol=0)
        assert cluster.client.nthreads().keys() == {cluster.workers[i].address for i in survivors}

    with cluster.context():
        expected = program(values)
        assert expected[1] == 32
        check(cluster.stuck(second, then=wake_after_a_poll), survivors=[0, 1])
        # What this worker stored in the first stage dies with it.
        check(cluster.stuck(first, then=first.kill, stage=1), survivors=[1])
        check(cluster.stuck(second, then=replace_the_last), survivors=[2])
        cluster.add()
        check(contextlib.nullcontext(), survivors=[2, 3])
        check(cluster.stuck(cluster.workers[2], then=lose_patience), survivors=[3])
    assert_same(program(values), expected, rtol=1e-4)


def test_losing_every_worker_is_an_error_in_time_and_the_run_resumes(cluster, tmp_path):
    def train(**options):
        return tff.learning.train(algorithm("scaffold"), DATA, 6, progress=False, **options)

    def kill(state, row):
        if row["round"] == 3:
            cluster.workers[0].kill()
            cluster.connection.timeout = 1

    with cluster.add().context(), pytest.raises(ConnectionError, match="no workers for 1 seconds"):
        train(out=tmp_path, callbacks=[kill])
    with cluster.add().context():
        seen = []
        resumed = train(out=tmp_path, callbacks=[lambda _, row: seen.append(row["round"])])
        assert seen == [4, 5, 6]
        assert_same(resumed.state, train().state, rtol=0, atol=0)


def test_a_worker_of_another_version_is_named_and_so_is_a_lost_scheduler(cluster, tmp_path):
    (tmp_path / "tff_jax-0.0.1.dist-info").mkdir()
    (tmp_path / "tff_jax-0.0.1.dist-info/METADATA").write_text("Name: tff-jax\nVersion: 0.0.1\n")
    (address,) = cluster.add(path=[tmp_path]).client.nthreads()
    total = tff.federated_computation(tff.federated_sum, clients(np.int32))
    with cluster.context():
        with pytest.raises(RuntimeError, match=f"worker at {address} has tff-jax 0.0.1"):
            total([1, 2])
        cluster.connection.timeout = 1
        cluster.local.sync(cluster.local.scheduler.close)
        with pytest.raises(ConnectionError, match="Lost the Dask scheduler"):
            total([1, 2])


def test_an_unreachable_scheduler_gets_one_line(capsys, monkeypatch):
    monkeypatch.setattr("tff_jax._language.running.execution.CONNECT_SECONDS", 0.1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert main(["train", "--scheduler", f"tcp://127.0.0.1:{closed.getsockname()[1]}"]) == 1
    assert capsys.readouterr().err.startswith("Error: No Dask scheduler answered at")


def test_tls():
    options = {
        "processes": False,
        "protocol": "tls://",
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
