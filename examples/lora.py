"""Adapts a frozen model with LoRA (Hu et al., 2022): clients train and send only low-rank factors.

The base model learns upright digits, and the clients then hold digits turned on their side.
"""

import jax
import numpy as np

import tff_jax as tff
from tff_jax import learning

RANK = 4
rng = np.random.default_rng(0)


def network(kernels, x):
    return jax.nn.relu(x.reshape(len(x), -1) @ kernels[0]) @ kernels[1]


def adapted(params, x):
    return network([w + a @ b for w, (a, b) in zip(params["base"], params["adapters"])], x)


def turned(examples):
    return examples | {"x": np.rot90(examples["x"], axes=(1, 2))}


def fit(model, clients):
    algorithm = learning.fed_avg(model, clients.batch_type(10), 0.1)
    return learning.train(algorithm, clients, 60, clients_per_round=10, progress=False)


def main():
    task = tff.data.load("digits")
    clients = tff.data.partition_iid(task.train, 20)
    test = task.test.map(turned)
    first = [rng.normal(0, 0.1, shape) for shape in [(64, 128), (128, 10)]]
    base = fit(learning.from_jax(network, first), clients).weights

    adapters = [(rng.normal(0, 0.2, (len(w), RANK)), np.zeros((RANK, w.shape[1]))) for w in base]
    model = learning.from_jax(adapted, {"base": base, "adapters": adapters}, frozen="base")
    result = fit(model, clients.map(turned))

    before, after = (learning.evaluate(model, state, test) for state in (None, result.state))
    sent, frozen = (sum(x.size for x in jax.tree.leaves(part)) for part in (adapters, base))
    print(f"{sent:,} parameters trained, {frozen:,} frozen")
    print(f"accuracy on turned digits: {before['accuracy']:.1%}, then {after['accuracy']:.1%}")
    return before["accuracy"], after["accuracy"]


if __name__ == "__main__":
    main()
