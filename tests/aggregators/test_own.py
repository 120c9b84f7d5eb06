"""Aggregators written from the public names alone, as docs/aggregators.md tells."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tff_jax as tff
from learning_helpers import without_plots
from tff_jax import aggregators, data, learning

TARGETS = {0: 1.0, 1: 2.0, 2: 6.0}
CLIENTS = data.from_clients({c: (np.ones(1, "f"), np.float32([y])) for c, y in TARGETS.items()})


@functools.cache
def algorithm(aggregator):
    """Returns FedAvg in which a client's update is the weight minus its target."""
    model = learning.from_jax(lambda w, x: w * x, np.float32(0), loss=optax.l2_loss)
    return learning.fed_avg(model, CLIENTS.batch_type(1), 1.0, aggregator=aggregator)


def train(aggregator, rounds, **options):
    with without_plots():
        return learning.train(algorithm(aggregator), CLIENTS, rounds, progress=False, **options)


@pytest.mark.slow
def test_state_memories_and_metrics_last_through_a_resumed_run(tmp_path):
    add = tff.jax_computation(lambda a, b: a + b)

    def next(state, clients):
        memories = tff.federated_map(add, (clients.memories, clients.values))
        value = tff.federated_min(clients.values)
        state = tff.federated_map(add, (state, value))
        return aggregators.Aggregated(value, state, {"moved": state}, memories)

    lowest = aggregators.Aggregator(next, init=lambda zero, key: zero, memory=lambda zero: zero)
    train(lowest, 1, out=tmp_path)
    result = train(lowest, 3, out=tmp_path)
    assert result.weights == 6
    assert [row["moved"] for row in result.metrics] == [-6, -6, -6]
    assert {client: memory.aggregator for client, memory in result.memories.items()} == {
        client: (0 - y) + 2 * (6 - y) for client, y in TARGETS.items()
    }


def test_a_wrapper_keeps_the_inner_state_and_memory():
    inner = aggregators.top_k(1.0, aggregators.clipping(aggregators.quantile(0.5, initial=100.0)))
    halve = tff.jax_computation(lambda value: value / 2)

    def next(state, clients):
        return inner.next(state, clients._replace(values=tff.federated_map(halve, clients.values)))

    result = train(dataclasses.replace(inner, next=next), 2)
    assert result.weights == 3 * (1 - 0.5**2)
    assert result.metrics[1]["clipping_norm"] < result.metrics[0]["clipping_norm"]


def test_clients_draw_from_a_key_in_the_state():
    draw = tff.jax_computation(lambda key, id: jax.random.uniform(jax.random.fold_in(key, id)))
    advance = tff.jax_computation(lambda key: jax.random.split(key)[0])

    def next(key, clients):
        drawn = tff.federated_map(draw, (tff.federated_broadcast(key), clients.ids))
        return aggregators.Aggregated(
            tff.federated_mean(clients.values), tff.federated_map(advance, key), {}, drawn
        )

    drawing = aggregators.Aggregator(next, init=lambda zero, key: key, memory=jnp.zeros_like)
    memories = [*train(drawing, 1).memories.values(), *train(drawing, 2).memories.values()]
    assert len({float(memory.aggregator) for memory in memories}) == 6
