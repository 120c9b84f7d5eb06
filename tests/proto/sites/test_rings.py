"""Masked sums against exact arithmetic."""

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
    attempts = [masks.Attempt(kit, "digest", 0) for kit in parties]
    agreed = [attempt.agree([each.signed for each in attempts]) for attempt in attempts]
    ring = rings.of(values[0], Item.MASKED_SUM)
    assert all(ring.holds(numbers, len(parties)) for numbers in values)
    sent = [b"".join(masks.frames(x, ring, own)) for x, (_, own, _) in zip(values, agreed)]
    (lock,) = filter(None, (lock for _, _, lock in agreed))
    return ring, [np.frombuffer(x, ring.sent).astype(ring.added.base) for x in sent], lock


def total(parties, values):
    ring, sent, lock = uploads(parties, values)
    summed = sum(sent)
    masks.Mask(lock, np.subtract).apply(summed, ring)
    return ring.decoded(summed)


@settings(max_examples=150)
@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=3, max_size=3))
def test_a_small_tensor_loses_nothing_of_a_float32(parties, numbers):
    (found,) = total(parties, np.float32(numbers)[:, None])
    assert found == pytest.approx(float(sum(map(Fraction, numbers))), rel=2**-50, abs=0)


@settings(max_examples=100)
@given(st.lists(st.floats(-7.15e8, 7.15e8), min_size=3, max_size=3))
def test_a_large_tensor_is_rounded_to_32_bits_after_the_point(parties, numbers):
    found = total(parties, np.repeat(np.float64(numbers)[:, None], rings.MOST_WIDE + 1, 1))
    exact = float(sum(map(Fraction, numbers)))
    assert np.abs(found - exact).max() <= 3 * 2**-33 + 2**-52 * abs(exact)


@pytest.mark.parametrize("size", [rings.MOST_WIDE, 50_000])
def test_all_that_is_sent_is_uniform_until_the_lock_is_given_up(parties, size):
    _, sent, _ = uploads(parties, np.zeros((3, size), np.float32))
    for each in *sent, sent[0] + sent[1], sent[1] + sent[2], sum(sent):
        counts = np.bincount(each.astype(np.uint32).reshape(-1).view(np.uint8), minlength=256)
        assert np.abs(counts - counts.mean()).max() < 8 * counts.mean() ** 0.5


def test_masks_are_fresh_each_time(parties):
    first, second = (uploads(parties, np.zeros((3, 9), np.int32))[1][1] for _ in range(2))
    assert not (first == second).any()
