"""FedAvg written with intrinsics alone, on handwritten digits split unevenly over 30 clients."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from rich.console import Console
from rich.progress import track

import tff_jax as tff

CLIENTS = 30
COHORT = 10
ROUNDS = 200
BATCH_SIZE = 10
LEARNING_RATE = 0.2


def predict(model, x):
    x = x.reshape(len(x), 64)
    return jax.nn.relu(x @ model["w1"] + model["b1"]) @ model["w2"] + model["b2"]


@tff.jax_computation
def initialize():
    first, second = jax.random.split(jax.random.key(0))
    return {
        "w1": jax.random.normal(first, (64, 64)) / 8,
        "b1": jnp.zeros(64),
        "w2": jax.random.normal(second, (64, 10)) / 8,
        "b2": jnp.zeros(10),
    }


@tff.jax_computation
def train_on_batch(state, batch):
    def loss(model):
        logits = predict(model, batch["x"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
        return losses @ batch["mask"] / batch["mask"].sum()

    model, examples = state
    model = jax.tree.map(lambda w, g: w - LEARNING_RATE * g, model, jax.grad(loss)(model))
    return model, examples + batch["mask"].sum()


MODEL = initialize.type_signature.result
DATASET = tff.SequenceType(
    {
        "x": (np.float32, [BATCH_SIZE, 8, 8]),
        "y": (np.int32, [BATCH_SIZE]),
        "mask": (np.float32, [BATCH_SIZE]),
    }
)


@tff.federated_computation(
    tff.FederatedType(MODEL, tff.SERVER), tff.FederatedType(DATASET, tff.CLIENTS)
)
def one_round(model, datasets):
    start = tff.federated_broadcast(model), tff.federated_value(0.0, tff.CLIENTS)
    models, examples = tff.sequence_reduce(datasets, start, train_on_batch)
    return tff.federated_mean(models, weight=examples)


def batches(x, y):
    for start in range(0, len(y), BATCH_SIZE):
        rows = np.arange(start, start + BATCH_SIZE)
        yield {"x": x[rows % len(y)], "y": y[rows % len(y)], "mask": 1.0 * (rows < len(y))}


def main():
    rng = np.random.default_rng(0)
    console = Console(highlight=False)
    task = tff.data.load("digits")
    clients = tff.data.partition_dirichlet(task.train, CLIENTS, 0.3)
    test = task.test[0]
    data = tff.ClientArray([batches(**clients[client]) for client in clients], DATASET)
    console.print(
        f"{CLIENTS} clients with {min(clients.sizes)} to {max(clients.sizes)} images each"
    )

    start = time.perf_counter()
    model = initialize()
    for number in track(range(1, ROUNDS + 1), "Training", console=console, transient=True):
        model = one_round(model, data[rng.choice(CLIENTS, COHORT, replace=False)])
        if number in (1, 5, 10) or number % 25 == 0:
            accuracy = np.mean(predict(model, test["x"]).argmax(axis=1) == test["y"])
            seconds = time.perf_counter() - start
            console.print(f"round {number:3}  {seconds:4.1f} s  test accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
