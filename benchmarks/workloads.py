"""The FedAvg workloads.

One local epoch of plain SGD, batches in stored order with a short last batch, an
example-weighted mean of the client models, server learning rate 1.

In the three that every peer runs, weights are a flat list [w0, b0, w1, b1, ...]. A 4-D w
is an HWIO kernel (SAME convolution, ReLU, 2x2 max pool; images are NHWC and are
flattened in that order). A 2-D w is an (in, out) dense layer, followed by ReLU unless it
is the last.
"""

import gzip
import os
import subprocess
from pathlib import Path

import numpy as np

SPECS = {  # kernel shapes, clients, examples each (None: ragged), cohort, batch
    "mlp": ([(784, 200), (200, 200), (200, 10)], 100, 600, 10, 10),
    "cross_device": ([(784, 10)], 3000, None, 1000, 10),
    "cnn": ([(5, 5, 1, 16), (5, 5, 16, 32), (1568, 128), (128, 10)], 600, 100, 10, 20),
}


def data_folder():
    """$FASHION_MNIST_DIR, or where Debian's dataset-fashion-mnist put the IDX files."""
    if "FASHION_MNIST_DIR" in os.environ:
        return Path(os.environ["FASHION_MNIST_DIR"])
    files = subprocess.check_output(["dpkg", "-L", "dataset-fashion-mnist"], text=True).split()
    return next(Path(f).parent for f in files if f.endswith("-ubyte.gz"))


def _read(split):
    folder = data_folder()
    x = gzip.decompress((folder / f"{split}-images-idx3-ubyte.gz").read_bytes())
    y = gzip.decompress((folder / f"{split}-labels-idx1-ubyte.gz").read_bytes())
    pixels = np.frombuffer(x, np.uint8, offset=16).reshape(-1, 784)
    return pixels, np.frombuffer(y, np.uint8, offset=8).astype(np.int32)


class Workload:
    """Initial weights (`init`), each client's (x, y) (`clients`) and `cohort(round)`."""

    lr = 0.05
    model = "layers"  # Its key in `jax_model.LOSSES`.
    frozen = ()  # Weights that are not trained.
    tolerance = 0.003  # Of the check. Rounding moves `mlp` and `cnn` by about 0.001.

    def __init__(self, name, shapes, count, size, cohort_size, batch):
        self.cohort_size = cohort_size
        self.batch = batch
        rng = np.random.RandomState(0)  # Its stream is the same in every NumPy version.
        self.name = name
        self.init = []
        for shape in shapes:
            w = rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape)
            self.init += [w.astype(np.float32), np.zeros(shape[-1], np.float32)]
        sizes = np.full(count, size) if size else rng.lognormal(np.log(20) - 0.5, 1, count)
        self.sizes = np.clip(np.round(sizes), 1, 200 if size is None else size).astype(int)
        self.x, self.y = self.examples(rng)
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.clients = [
            (self.x[a : a + n], self.y[a : a + n]) for a, n in zip(self.starts, self.sizes)
        ]

    def examples(self, rng):
        pixels, labels = _read("train")
        order = np.resize(rng.permutation(len(labels)), self.sizes.sum())
        return np.divide(pixels[order], 255, dtype=np.float32), labels[order]

    def logits(self, weights, frozen, x, **convolve):
        import jax_model

        return jax_model.logits(weights, x, **convolve)

    def evaluate(self, weights):
        """Returns the test loss, on which runners must agree after three rounds, and accuracy."""
        return _evaluate(weights)

    def cohort(self, round_index):
        """The clients of a round; rounds count from 0."""
        rng = np.random.RandomState(1000 + round_index)
        return rng.choice(len(self.clients), self.cohort_size, replace=False).tolist()


class JaxOnly(Workload):
    """A workload whose only baseline is hand-written JAX, and which JAX evaluates."""

    def evaluate(self, weights):
        import jax_model

        x, y = self.test_examples()
        return float(jax_model.LOSSES[self.model](weights, x, y).mean()), float("nan")


class ResNet(JaxOnly):
    """A stem, a residual block of 16 channels and a strided one of 32, with group norm."""

    model = "resnet"

    def __init__(self):
        kernels = [(3, 3, 1, 16), (3, 3, 16, 16), (3, 3, 16, 16), (3, 3, 16, 32), (3, 3, 32, 32)]
        super().__init__("resnet", [*kernels, (1, 1, 16, 32), (32, 10)], 600, 100, 10, 20)
        self.init += [np.ones(shape[-1], np.float32) for shape in kernels]  # The norms' scales.

    def test_examples(self):
        pixels, labels = _read("t10k")
        return np.divide(pixels[:1000], 255, dtype=np.float32), labels[:1000]


class Lstm(JaxOnly):
    """Predicts the next character of Python's built-in help, with a client for each topic."""

    model = "lstm"
    lr = 1.0
    length = 40

    def __init__(self):
        super().__init__("lstm", [(128, 16), (16 + 128, 4 * 128), (128, 128)], 1, 1, 10, 10)

    def examples(self, rng):
        from pydoc_data.topics import topics

        width = self.length + 1
        texts = []
        for _, text in sorted(topics.items()):
            codes = np.frombuffer(" ".join(text.split()).encode("ascii", "ignore"), np.uint8)
            texts.append(codes[: len(codes) // width * width].reshape(-1, width)[:400])
        self.sizes = np.array([len(text) for text in texts])
        rows = np.concatenate(texts).astype(np.int32)
        return rows[:, :-1].copy(), rows[:, 1:].copy()

    def test_examples(self):
        return self.x[::10], self.y[::10]


FOR_THE_CPU = [*SPECS, "lstm", "resnet"]
PAPERS = ["cifar_cnn", "resnet18", "transformer", "lora"]  # In `paper_workloads`.
NAMES = [*FOR_THE_CPU, *PAPERS]


def load(name):
    if name in PAPERS:
        from paper_workloads import Paper

        return Paper(name, int(os.environ.get("PEER_SHRINK", 1)))
    if name in SPECS:
        return Workload(name, *SPECS[name])
    return {"lstm": Lstm, "resnet": ResNet}[name]()


def _logits(weights, x):
    for i in range(0, len(weights), 2):
        w, b = weights[i : i + 2]
        if w.ndim == 4:
            x = x.reshape(-1, 28, 28, 1) if x.ndim == 2 else x
            n, side = x.shape[:2]
            x = np.pad(x, [(0, 0), (2, 2), (2, 2), (0, 0)])
            patches = np.lib.stride_tricks.sliding_window_view(x, (5, 5), axis=(1, 2))
            x = np.maximum(np.tensordot(patches, w, ([4, 5, 3], [0, 1, 2])) + b, 0)
            x = x.reshape(n, side // 2, 2, side // 2, 2, -1).max(axis=(2, 4))
        else:
            x = x.reshape(len(x), -1) @ w + b
            x = np.maximum(x, 0) if i + 2 < len(weights) else x
    return x


def _evaluate(weights):
    """Mean cross-entropy and accuracy on the 10,000 test images."""
    pixels, y = _read("t10k")
    x = np.divide(pixels, 255, dtype=np.float32)
    z = np.concatenate([_logits(weights, part) for part in np.split(x, 200)]).astype(float)
    z -= z.max(axis=1, keepdims=True)
    loss = np.log(np.exp(z).sum(axis=1)) - z[np.arange(len(y)), y]
    return float(loss.mean()), float((z.argmax(axis=1) == y).mean())
