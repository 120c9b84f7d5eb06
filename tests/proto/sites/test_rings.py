"""Masked sums against exact arithmetic."""

import os
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from site_helpers import NAMES
from tff_jax_proto.schemas.sites_pb2 import Item
from tff_jax_proto.sites import authority, kits, masks, rings


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kits")
    authority.provision(folder, "127.0.0.1:1", NAMES, [])
    return [kits.Kit(folder / name, kits.SITE) for name in NAMES]


def uploads(parties, values):
    """The ring, what each site sends, and the lock."""
    attempts = [masks.Attempt(kit, b"purpose") for kit in parties]
    keys, roster = [each.signed for each in attempts], parties[0].roster()
    own = [attempt.agree(keys, roster).masks(b"use") for attempt in attempts]
    lock = os.urandom(masks.KEY_BYTES)
    own[0].append(masks.Mask(lock, np.add))
    scale = None
    if rings.is_scaled(values[0], Item.MASKED_SUM):
        scale = rings.scale_of(np.any(list(map(rings.levels, values)), axis=0), len(parties))
    ring = rings.of(values[0], Item.MASKED_SUM, scale)
    assert all(rings.holds(numbers, Item.MASKED_SUM, len(parties)) for numbers in values)
    sent = [b"".join(masks.frames(x, ring, its)) for x, its in zip(values, own)]
    return ring, [np.frombuffer(x, ring.sent).astype(ring.added.base) for x in sent], lock


def total(parties, values):
    ring, sent, lock = uploads(parties, values)
    summed = sum(sent)
    unlocking = masks.Mask(lock, np.subtract)
    for place in ring.pieces(len(summed)):
        unlocking.apply(summed[place], ring)
    return ring.decoded(summed)


@settings(max_examples=150)
@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=3, max_size=3))
def test_a_small_tensor_loses_nothing_of_a_float32(parties, numbers):
    (found,) = total(parties, np.float32(numbers)[:, None])
    assert found == pytest.approx(float(sum(map(Fraction, numbers))), rel=2**-50, abs=0)


FLOAT32 = st.floats(width=32, allow_nan=False, allow_infinity=False)


@settings(max_examples=200)
@given(st.lists(st.tuples(FLOAT32, FLOAT32), min_size=3, max_size=3), st.sampled_from("fd"))
def test_a_large_tensor_keeps_twelve_bits_of_any_number(parties, pairs, dtype):
    values = np.tile(np.array(pairs, dtype), rings.MOST_WIDE)
    sizes = np.abs(values[values != 0]).astype(float)
    error = min(2**-57 * sizes.max(initial=0), 2**-13 * sizes.min(initial=np.inf))
    for found, numbers in zip(total(parties, values)[-2:], zip(*pairs)):
        exact = float(sum(map(Fraction, numbers)))
        assert abs(found - exact) <= 3 * error + 2**-50 * abs(exact)


def test_an_ordinary_update_takes_eight_bytes_a_number(parties):
    updates = np.random.default_rng(0).normal(size=(3, 100_000)).astype(np.float32) / 1000
    assert uploads(parties, updates)[0].sent.itemsize == 8


@pytest.mark.parametrize("size", [rings.MOST_WIDE, 50_000])
def test_all_that_is_sent_is_uniform_until_the_lock_is_given_up(parties, size):
    _, sent, _ = uploads(parties, np.zeros((3, size), np.float32))
    for each in *sent, sent[0] + sent[1], sent[1] + sent[2], sum(sent):
        counts = np.bincount(each.astype(np.uint32).reshape(-1).view(np.uint8), minlength=256)
        assert np.abs(counts - counts.mean()).max() < 8 * counts.mean() ** 0.5


def test_masks_are_fresh_each_time(parties):
    first, second = (uploads(parties, np.zeros((3, 9), np.int32))[1][1] for _ in range(2))
    assert not (first == second).any()
