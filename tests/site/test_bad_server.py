"""A server that breaks the protocol gets nothing, and the site stays up for the next connection."""

import numpy as np
import pytest

from helpers import wait_until
from site_helpers import recording, summing
from tff_jax._site.approvals import Policy
from tff_jax_proto.schemas.sites_pb2 import Collect, Compute, Message, Tensor
from tff_jax_proto.sites import authority, kits, masks, wire
from tff_jax_proto.sites.wire import EMPTY

TOTAL = summing()


@pytest.fixture
def east(federation):
    """The server's connection to it, once it has computed its part of a sum."""
    with federation.start().server() as sites:
        with recording("send") as frames:
            assert TOTAL([1, 20, 300]) == 321
        (connection,) = sites._hub.connected(["east"])
        *_, compute, value, _, _, _ = frames["east"]
        connection.digest = Message.FromString(compute).compute.digest
        connection.send(compute)
        connection.send(value)
        wire.receive(connection, "done")
        yield connection
        connection.closed.set()
        federation.threads["east"].site.approvals._policy = Policy(trusts_server=True)
        assert TOTAL([1, 20, 300]) == 321


def frame(**fields):
    return Message(**fields).SerializeToString()


def bytes_of(size):
    return Tensor(dtype="uint8", shape=[size])


# What the server sends, and what the site's operator is told.
FAULTS = {
    "garbage": ([b"\xff" * 9], "sent a malformed message"),
    "a site's message": ([frame(done=EMPTY)], "sent a message that is out of turn"),
    "large frame": ([bytes(wire.MAX_FRAME_BYTES + 1)], "sent too large a frame"),
    "large offer": ([frame(offer="a", tensors=[bytes_of(2**28 + 1)])], "sent a message over the"),
    "wrong digest": (
        [frame(offer="a", tensors=[bytes_of(1)] * 2), b"a", b"b"],
        "sent a program under another's digest",
    ),
    "unknown program": ([frame(compute=Compute(digest="a"))], "asked to run a program that is not"),
    "no key": ([frame(collect=Collect())], "asked for masked values without a fresh key"),
    "early unlock": ([frame(unlock=EMPTY)], "asked for a lock that this site doesn't hold"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_malformed_message_ends_the_connection(federation, east, fault):
    frames, complaint = FAULTS[fault]
    for each in frames:
        east.send(each)
    with pytest.raises(wire.Broken, match="closed the connection"):
        east.receive()
    wait_until(lambda: f"The server {complaint}" in federation.told("east"))
    assert len(federation.journal("east", "sent")) == 1


def test_an_unapproved_program_isnt_run_for_being_asked(federation, east):
    federation.threads["east"].site.approvals._policy = Policy()
    with pytest.raises(wire.Broken):
        east.ask(Message(compute=Compute(digest=east.digest)), "done")
    wait_until(lambda: "asked to run a program that is not approved" in federation.told("east"))


@pytest.mark.parametrize("content", [(b"\xff", b""), (b"", b"\xff"), (b"", b"")])
def test_a_malformed_program_is_refused(east, content):
    arrays = [np.frombuffer(each, np.uint8) for each in content]
    with pytest.raises(wire.Refusal, match=r"malformed|can't be read"):
        east.ask(Message(offer=wire.digest(*content)), "done", arrays=arrays)


def test_values_that_dont_fit_the_program_are_refused(east):
    with pytest.raises(wire.Refusal, match="doesn't fit the program"):
        east.ask(Message(compute=Compute(digest=east.digest)), "done")


def test_the_server_cant_make_up_the_other_keys(federation, east, tmp_path):
    def key(folder, role=kits.SITE, step=0):
        return masks.Attempt(kits.Kit(folder, role), east.digest, step).signed

    authority.provision(tmp_path / "other", federation.address, ["west"], [])
    west, swapped = (key(federation.kits / "west") for _ in range(2))
    swapped.key = west.key
    for others, cause in [
        ([], "only among 2 sites or more"),
        ([key(federation.kits / "server", kits.SERVER)], "not signed by a site"),
        ([key(tmp_path / "other/west")], "not signed by a site"),
        ([key(federation.kits / "west", step=1)], "not signed by a site"),
        ([swapped], "not signed by a site"),
        ([west, west], "a site twice"),
        ([key(federation.kits / "east")], "a site twice"),
    ]:
        own = east.ask(Message(make_key=EMPTY), "key").key
        with pytest.raises(wire.Refusal, match=cause):
            east.ask(Message(collect=Collect(keys=[own, *others])), "values")
    assert len(federation.journal("east", "sent")) == 1


def test_a_key_is_used_once(federation, east):
    west = masks.Attempt(kits.Kit(federation.kits / "west", kits.SITE), east.digest, 0).signed
    collect = Message(collect=Collect(keys=[east.ask(Message(make_key=EMPTY), "key").key, west]))
    east.ask(collect, "values")
    wire.frame(east, 8)
    with pytest.raises(wire.Broken):
        east.ask(collect, "values")
