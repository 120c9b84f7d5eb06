"""FedAvg workloads of the sizes that papers use. The data is random, so they serve only to time."""

import functools

import jax
import numpy as np

import paper_models
from workloads import Workload

SMALL_DECODER = {"depth": 3, "width": 96, "heads": 8, "hidden": 1536, "words": 10_004, "length": 20}
GPT2 = {"depth": 12, "width": 768, "heads": 12, "hidden": 3072, "words": 50_257, "length": 128}
SPECS = {  # model, shape of an example, clients, examples each (None: ragged), cohort, batch
    "cifar_cnn": (paper_models.cifar_cnn, (32, 32, 3), 400, 50, 50, 10),
    "resnet18": (paper_models.resnet18, (32, 32, 3), 100, 100, 10, 20),
    "transformer": (
        functools.partial(paper_models.decoder, **SMALL_DECODER),
        (20,),
        4000,
        None,
        400,
        16,
    ),
    "lora": (functools.partial(paper_models.decoder, **GPT2, rank=8), (128,), 200, 16, 20, 4),
}


class Paper(Workload):
    lr = 0.01
    tolerance = 0.02

    def __init__(self, name, shrink):
        """`shrink` divides the population and the cohort, for a CPU."""
        make, shape, count, size, cohort_size, self.batch = SPECS[name]
        self.name = name
        self.cohort_size = -(-cohort_size // shrink)
        rng = np.random.default_rng(0)
        count = -(-count // shrink)
        params, self._apply = make(rng)
        self.frozen = params.pop("base") if name == "lora" else ()
        self.init, self._structure = jax.tree.flatten(params)
        ragged = np.clip(rng.lognormal(np.log(30), 1, count), 1, 64).astype(int)
        self.sizes = np.full(count, size) if size else ragged
        self.starts = np.cumsum(self.sizes) - self.sizes
        total = self.sizes.sum()
        if len(shape) == 1:
            words = rng.integers(0, 10_000, (total, shape[0] + 1), np.int32)
            self.x = words[:, :-1].copy()
            self.y = words[:, 1:].copy()
        else:
            self.x = rng.standard_normal((total, *shape), np.float32)
            self.y = rng.integers(0, 10, total, np.int32)
        self.clients = list(zip(*(np.split(each, self.starts[1:]) for each in (self.x, self.y))))

    def logits(self, weights, frozen, x, convolve=paper_models.convolve):
        params = self._structure.unflatten(weights) | ({"base": frozen} if frozen else {})
        return self._apply(params, x, convolve) if x.ndim == 4 else self._apply(params, x)

    def evaluate(self, weights):
        """The logarithm of the distance that the weights have moved."""
        squares = sum(np.square(new - old).sum() for new, old in zip(weights, self.init))
        return float(np.log(squares) / 2), float("nan")
