"""Lets a test run into the server's timeout at once, however slow the machine is."""

import contextlib
import threading
import types
from concurrent import futures
from unittest import mock

from helpers import wait_until
from tff_jax_executor.workers.sites import hub

SECONDS = 0.05


@contextlib.contextmanager
def impatient(sites, connected):
    """Waits for the sites in `connected`, and then makes the server's timeout very short.

    The clock for an exchange starts only when the sites have answered, so none is late by chance.
    A site that means to hang sets the event that this yields, and then it isn't waited for.
    """
    wait_until(lambda: len(sites._hub.connected(connected)) == len(connected))
    one_hangs = threading.Event()

    def wait(talks, timeout):
        while len(futures.wait(talks, 0.01).not_done) > int(one_hangs.is_set()):
            pass
        futures.wait(talks, timeout)
        one_hangs.clear()

    with (
        mock.patch.object(hub, "futures", types.SimpleNamespace(wait=wait)),
        mock.patch.object(sites._hub, "timeout", SECONDS),
    ):
        yield one_hangs
