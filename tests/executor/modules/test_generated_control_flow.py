"""Random loops and branches, everywhere that they can run, against plain `jax.jit`."""

import functools

import jax
import numpy as np
import pytest

import tff_jax as tff
from control_flow_programs import example, generate
from helpers import WAYS, assert_same, clients, map_over_clients, unoptimized

pytestmark = pytest.mark.slow


def examples(seed, count):
    rng = np.random.default_rng(seed)
    return [example(rng) for _ in range(count)]


@pytest.mark.seeds(24)
def test_at_top_level_and_at_clients(seed):
    function = generate(seed)
    values = examples(seed, 7)
    with unoptimized():
        expected = list(map(jax.jit(function), values))
    local = tff.jax_computation(function, values[0])
    assert_same(list(map(local, values)), expected)
    program = map_over_clients(local, values[0])
    for way in WAYS.values():
        with way():
            assert_same(program(values), expected)
            assert "a group's clients" not in tff.profile(program, values)


@pytest.mark.seeds(12)
def test_in_ragged_sequences(seed):
    """A reduction and a returned map, with a start that all clients share."""
    function = generate(10**6 + seed)
    start, *elements = examples(seed, 13)
    ends = np.cumsum([3, 0, 1, 4, 2, 0, 2])
    sequences = [elements[begin:end] for begin, end in zip([0, *ends], ends)]

    def mix(state, element):
        return state | {"b": state["b"] + element["b"], "v": element["v"]}

    def step(state, element):
        return function(mix(state, element))

    @tff.federated_computation(clients(tff.SequenceType(start)))
    def program(sequences):
        mapped = tff.sequence_map(tff.jax_computation(function), sequences)
        return tff.sequence_reduce(sequences, start, tff.jax_computation(step)), mapped

    plain = jax.jit(function)

    def plain_step(state, element):
        return jax.device_get(plain(mix(state, element)))

    with unoptimized():
        expected = (
            [functools.reduce(plain_step, sequence, start) for sequence in sequences],
            [list(map(plain, sequence)) for sequence in sequences],
        )
    for way in WAYS.values():
        with way():
            assert_same(program(sequences), expected)
