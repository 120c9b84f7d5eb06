"""From a CSV to a Flax model with batch norm under FedAdam, and a plot of each client's accuracy.

Usage: python clinics.py [FILE], where FILE has the columns `clinic` and `outcome`. Without one,
it makes up a table. It needs the `flax` extra.
"""

import sys

import numpy as np
from flax import nnx
from matplotlib.figure import Figure

import tff_jax as tff


class Network(nnx.Module):
    def __init__(self, inputs, classes, rngs):
        self.hidden = nnx.Linear(inputs, 32, rngs=rngs)
        self.norm = nnx.BatchNorm(32, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.output = nnx.Linear(32, classes, rngs=rngs)

    def __call__(self, x):
        return self.output(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


def make_up(path):
    rng = np.random.default_rng(0)
    with open(path, "w") as file:
        print("clinic,age,pressure,outcome", file=file)
        for clinic in rng.integers(0, 12, 1500):
            age = rng.normal(40 + 2 * clinic, 12)
            pressure = rng.normal(120, 15)
            outcome = "ill" if age + pressure + rng.normal(0, 4) > 172 else "well"
            print(f"{clinic:03},{age:.0f},{pressure:.1f},{outcome}", file=file)
    return path


def main(path=None):
    task = tff.data.load(
        path or make_up("clinics.csv"), client_column="clinic", label_column="outcome"
    )
    _, (inputs,) = task.train.features["x"]
    model = tff.learning.from_flax(Network(inputs, len(task.classes), nnx.Rngs(0)))
    algorithm = tff.learning.fed_adam(model, task.train.batch_type(16), 0.05, 0.03)
    result = tff.learning.train(algorithm, task.train, 40, test=task.test, eval_every=10)

    each = tff.learning.evaluate(model, result.state, task.test, per_client=True)["per_client"]
    accuracies = {clinic: each[clinic]["accuracy"] for clinic in sorted(each)}
    axes = Figure(layout="constrained").subplots()
    axes.bar(accuracies.keys(), accuracies.values())
    axes.set(xlabel="clinic", ylabel="test accuracy")
    axes.figure.savefig("clinics.png")
    return accuracies


if __name__ == "__main__":
    main(*sys.argv[1:])
