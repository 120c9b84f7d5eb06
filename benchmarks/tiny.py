"""Times a tiny round with its evaluation, through `learning.train` and as one `jax.jit` call."""

import argparse
import statistics
import tempfile
import time

import jax
import numpy as np

from tff_jax import data, learning

CLIENTS = 10
EXAMPLES = 30  # Of each client.
BATCH = 10
FEATURES = 20
CLASSES = 3
RATE = 0.1

rng = np.random.default_rng(0)
x = rng.normal(size=(CLIENTS + 10, EXAMPLES, FEATURES)).astype(np.float32)
y = (x @ rng.normal(size=(FEATURES, CLASSES))).argmax(-1).astype(np.int32)
TRAIN = x[:CLIENTS], y[:CLIENTS]
TEST = x[CLIENTS:].reshape(-1, FEATURES), y[CLIENTS:].ravel()
FIRST = {"w": np.zeros((FEATURES, CLASSES), np.float32), "b": np.zeros(CLASSES, np.float32)}


def logits(params, x):
    return x @ params["w"] + params["b"]


def loss(params, x, y):
    return -(jax.nn.log_softmax(logits(params, x)) * jax.nn.one_hot(y, CLASSES)).sum(-1).mean()


@jax.jit
def plain_round(params, train, test):
    def step(params, batch):
        gradient = jax.grad(loss)(params, *batch)
        return jax.tree.map(lambda w, g: w - RATE * g, params, gradient), None

    def client(x, y):
        batches = x.reshape(-1, BATCH, FEATURES), y.reshape(-1, BATCH)
        return jax.lax.scan(step, params, batches)[0]

    params = jax.tree.map(lambda w: w.mean(0), jax.vmap(client)(*train))
    return params, loss(params, *test)


def by_hand(rounds):
    params, train, test = jax.device_put((FIRST, TRAIN, TEST))
    for _ in range(rounds):
        params, test_loss = plain_round(params, train, test)
        test_loss = float(test_loss)
    return test_loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2000)
    parser.add_argument("--turns", type=int, default=7)
    args = parser.parse_args()
    clients = data.from_clients(enumerate(zip(*TRAIN)))
    algorithm = learning.fed_avg(learning.from_jax(logits, FIRST), clients.batch_type(BATCH), RATE)

    def train(rounds, **options):
        result = learning.train(algorithm, clients, rounds, test=TEST, progress=False, **options)
        return result.metrics[-1]["test_loss"]

    def in_a_folder(rounds):
        with tempfile.TemporaryDirectory() as out:
            return train(rounds, out=out)

    ways = {
        "one `jax.jit` call": by_hand,
        "`learning.train`": train,
        "with a folder": in_a_folder,
        "with a callback": lambda rounds: train(rounds, callbacks=[lambda state, row: None]),
    }
    np.testing.assert_allclose(train(20, shuffle=False), by_hand(20), rtol=1e-4)
    in_a_folder(1)  # This imports what draws the plot.

    def seconds(run, rounds):
        start = time.perf_counter()
        run(rounds)
        return time.perf_counter() - start

    # What a run costs once, such as its plot, is taken off.
    times = {name: [] for name in ways}
    for _ in range(args.turns):
        for name, run in ways.items():
            times[name].append((seconds(run, 10 + args.rounds) - seconds(run, 10)) / args.rounds)
    print("| A round | Microseconds | Times the first row |\n|---|---|---|")
    for name, own in times.items():
        ratios = sorted(np.divide(own, next(iter(times.values()))))
        spread = f"{statistics.median(ratios):.1f} ({ratios[0]:.1f} to {ratios[-1]:.1f})"
        print(f"| {name} | {statistics.median(own) * 1e6:.0f} | {spread} |")


if __name__ == "__main__":
    main()
