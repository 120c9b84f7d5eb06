"""Tunes the clients' learning rate by differentiating through a round of FedAvg."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import tff_jax as tff

BATCH = {"x": (np.float32, [8, 3]), "y": (np.float32, [8])}


def loss(weights, batch):
    return jnp.mean((batch["x"] @ weights - batch["y"]) ** 2)


@tff.jax_computation(differentiable=True)
def train_on_batch(state, batch):
    weights, rate = state
    return weights - rate * jax.grad(loss)(weights, batch), rate


@tff.federated_computation(
    tff.FederatedType((np.float32, [3]), tff.SERVER),
    tff.FederatedType(np.float32, tff.SERVER),
    tff.FederatedType(tff.SequenceType(BATCH), tff.CLIENTS),
)
def one_round(weights, rate, datasets):
    trained, _ = tff.sequence_reduce(
        datasets, tff.federated_broadcast((weights, rate)), train_on_batch
    )
    return tff.federated_mean(trained)


def main():
    rng = np.random.default_rng(0)

    def batch():
        x = rng.normal(size=(8, 3)).astype(np.float32)
        return {"x": x, "y": x @ np.float32([1, -2, 3])}

    datasets = [[batch() for _ in range(n)] for n in (2, 3, 2, 3)]
    held_out = batch()

    @jax.jit
    @jax.value_and_grad
    def loss_after_a_round(log_rate):
        return loss(one_round(jnp.zeros(3), jnp.exp(log_rate), datasets), held_out)

    optimizer = optax.adam(0.1)
    log_rate = jnp.log(0.01)
    losses = []
    state = optimizer.init(log_rate)
    for step in range(51):
        value, gradient = loss_after_a_round(log_rate)
        losses.append(float(value))
        if step % 10 == 0:
            print(f"step {step:2}  rate {jnp.exp(log_rate):.3f}  loss after a round {value:.4f}")
        update, state = optimizer.update(gradient, state)
        log_rate = optax.apply_updates(log_rate, update)
    return losses


if __name__ == "__main__":
    main()
