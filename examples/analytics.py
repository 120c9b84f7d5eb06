"""Federated analytics with no model: a histogram by secure sum, and a quantile by bisection."""

import jax.numpy as jnp
import numpy as np

import tff_jax as tff

EDGES = np.arange(0, 101, 10)
VALUES = tff.FederatedType(tff.SequenceType(np.float32), tff.CLIENTS)


@tff.jax_computation
def add_to_bin(counts, value):
    return counts.at[jnp.searchsorted(EDGES[1:-1], value, side="right")].add(1)


@tff.federated_computation(VALUES)
def histogram(values):
    counts = tff.sequence_reduce(values, np.zeros(len(EDGES) - 1, np.int32), add_to_bin)
    return tff.federated_secure_sum_bitwidth(counts, 20)


@tff.jax_computation
def count_below(state, value):
    threshold, below, seen = state
    return threshold, below + (value <= threshold), seen + 1


@tff.federated_computation(tff.FederatedType(np.float32, tff.SERVER), VALUES)
def rank(threshold, values):
    zero = tff.federated_value(0, tff.CLIENTS)
    _, below, seen = tff.sequence_reduce(
        values, (tff.federated_broadcast(threshold), zero, zero), count_below
    )
    return tff.federated_sum((below, seen))


def quantile(values, fraction, rounds=20):
    low = EDGES[0]
    high = EDGES[-1]
    for _ in range(rounds):
        middle = (low + high) / 2
        below, seen = rank(middle, values)
        if below >= fraction * seen:
            high = middle
        else:
            low = middle
    return high


def main():
    rng = np.random.default_rng(0)
    ages = [100 * rng.beta(2, 3, size) for size in rng.integers(0, 50, 200)]
    stored = tff.ClientArray(ages, VALUES)
    counts = histogram(stored)
    ninetieth = quantile(stored, 0.9)
    print(f"by decade: {counts}\n90th percentile: {ninetieth:.2f}")
    return np.concatenate(ages), counts, ninetieth


if __name__ == "__main__":
    main()
