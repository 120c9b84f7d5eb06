"""Sites on loopback. Most are threads, which start at once and share compiled programs."""

import contextlib
import csv
import json
import multiprocessing
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.numpy

import tff_jax as tff
from tff_jax._site import daemon, process
from tff_jax._site.approvals import Policy
from tff_jax._site.child import worker
from tff_jax_executor.workers.sites import hub
from tff_jax_proto.sites import authority, kits, streams, wire
from tff_jax_proto.sites.circles import Circle, Rules

NAMES = ["east", "north", "west"]
TRUSTING = Policy(trusts_server=True)
CONSENTING = Policy(trusts_server=True, allows_plain=True)
LENIENT = Policy(trusts_server=True, min_sites=2)


def patients(count, seed):
    """Columns, as lists. A site with another seed has older patients."""
    rng = np.random.default_rng(seed)
    age, pressure = rng.normal(45 + 8 * seed, 12, count).round(1), rng.normal(125, 15, count)
    smoker = rng.choice(["never", "former", "current"], count)
    risk = (age - 55) / 8 + (pressure - 125) / 10 + (smoker == "current") + rng.logistic(size=count)
    return {
        "age": age.tolist(),
        "pressure": ["" if i % 9 == 4 else round(x, 1) for i, x in enumerate(pressure.tolist())],
        "smoker": smoker.tolist(),
        "outcome": np.where(risk > 0.5, "ill", "well").tolist(),
    }


def tables(names=NAMES):
    return {name: patients(37 + 14 * seed, seed) for seed, name in enumerate(names)}


def write_table(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values())])


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def summing(member=np.int32):
    return tff.federated_computation(tff.federated_sum, tff.FederatedType(member, tff.CLIENTS))


def circles_of(count, rules=Rules(), secret=b"secret"):  # noqa: B008
    """Each site's view of one call."""
    return [Circle(secret, list(map(str, range(count))), place, rules) for place in range(count)]


def weights(folder):
    return safetensors.numpy.load_file(Path(folder, "weights.safetensors"))


class _ThreadChild(process.Pipe):
    def __init__(self, settings):
        ours, theirs = multiprocessing.Pipe()
        super().__init__(ours)
        self.programs, self.is_busy, self.stop = {}, True, ours.close

        def serve():
            with theirs:
                worker.serve(process.Pipe(theirs), **settings)

        threading.Thread(target=serve, daemon=True).start()


class SiteThread(threading.Thread):
    def __init__(self, kit, files, policy):
        super().__init__(daemon=True)
        self.told, self.error = [], None
        self.site = daemon.Site(kit, files, policy, self.told.append)
        self.start()

    def run(self):
        try:
            self.site.serve()
        except Exception as error:
            self.error = error

    def stop(self):
        deadline = time.monotonic() + 60
        while self.is_alive():
            assert time.monotonic() < deadline, "The site doesn't stop."
            self.site.stop()
            self.join(0.02)

    def ending(self):
        """Why it has ended by itself."""
        self.join(60)
        return str(self.error)


class Federation(contextlib.ExitStack):
    def __init__(self, folder, columns=None):
        """`columns` are each site's table. With `None` for one, the test gives it a file."""
        super().__init__()
        self.kits, self.data, self.threads = folder / "kits", folder / "data", {}
        self.columns, self.address = columns or tables(), free_address()
        authority.provision(self.kits, self.address, list(self.columns), [])
        for name, table in self.columns.items():
            if table:
                write_table(self.data / f"{name}.csv", table)
        self.enter_context(mock.patch.object(daemon, "Child", _ThreadChild))
        self.enter_context(mock.patch.object(daemon, "_RETRY_SECONDS", 0.02))
        self.enter_context(mock.patch.object(streams, "POLL_SECONDS", 0.01))

    def start(self, *names, policy=TRUSTING, kit=None, data=None, test_data=None, **options):
        """All the sites, unless some are named."""
        for name in names or self.columns:
            files = {"data": str(data or self.data / f"{name}.csv"), "split": None}
            files |= {"test_data": test_data, "options": {"label_column": "outcome"} | options}
            own = kit or kits.Kit(self.kits / name, kits.SITE)
            self.threads[name] = SiteThread(own, files, policy)
            self.callback(self.threads[name].stop)
        return self

    def spawn(self, name, *flags, **options):
        """A site as its own process, whose output goes to a file beside the kits."""
        own = ["--kit", self.kits / name, "--data", self.data / f"{name}.csv"]
        command = [sys.executable, "-m", "tff_jax", "site", *own, "--label-column", "outcome"]
        with open(self.kits.parent / f"{name}.log", "a") as log:
            running = subprocess.Popen([*command, *flags], stdout=log, stderr=log, **options)
        self.enter_context(running)
        self.callback(running.kill)
        return running

    def server(self, timeout=60, **options):
        return tff.create_sites_execution_context(self.kits / "server", timeout=timeout, **options)

    def told(self, name):
        return "\n".join(self.threads[name].told)

    def journal(self, name, event):
        path = self.kits / name / "sent.jsonl"
        lines = map(json.loads, path.read_text().splitlines() if path.exists() else [])
        return [line for line in lines if line["event"] == event]


@contextlib.contextmanager
def before_asking(site, kind, action, skipped=0):
    """Once, as the server is about to send that site a message of that kind."""
    original, seen = hub.Connection.ask, []

    def ask(connection, message, *kinds, **more):
        if (connection.name, wire.kind(message)) == (site, kind):
            seen.append(message)
            if len(seen) == skipped + 1:
                action()
        return original(connection, message, *kinds, **more)

    with mock.patch.object(hub.Connection, "ask", ask):
        yield
    assert len(seen) > skipped


@contextlib.contextmanager
def recording(method="receive"):
    """Gives every frame that the server receives, or that it sends, by site."""
    original, frames = getattr(hub.Connection, method), {}

    def recorded(connection, *sent):
        received = original(connection, *sent)
        frames.setdefault(connection.name, []).extend(sent or [received])
        return received

    with mock.patch.object(hub.Connection, method, recorded):
        yield frames
