"""Random augmentation inside a model, in each framework's way as docs/learning.md gives it.

Each model is `w * x`, and while training zeroes each `x` with the probability 0.5. With the output
as the loss and the rate 1, `-w` is then the sum of those that were kept.
"""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tff_jax import data, learning

STEPS = 400
X = np.random.default_rng(0).uniform(0.9, 1.1, STEPS).astype("f")
DATA = data.from_clients({"only": (X, X)})
OUTPUT = {"loss": lambda outputs, y: outputs}


def erase(key, x):
    return jnp.where(jax.random.bernoulli(key, 0.5, x.shape), x, 0)


def plain():
    def apply(w, x, key, training):
        return w * (erase(key, x) if training else x)

    return learning.from_jax(apply, np.float32(0), **OUTPUT)


def linen():
    class Module(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            w = self.param("w", nn.initializers.zeros, ())
            return w * (erase(self.make_rng("augment"), x) if train else x)

    return learning.from_flax(Module(), Module().init(jax.random.key(0), jnp.ones(1)), **OUTPUT)


def flax_nnx():
    class Module(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.zeros(()))
            self.rngs = nnx.Rngs(0)

        def __call__(self, x, train):
            return self.w[...] * (erase(self.rngs(), x) if train else x)

    return learning.from_flax(Module(), **OUTPUT)


def equinox():
    class Module(eqx.Module):
        w: jax.Array
        inference: bool = False

        def __call__(self, x, key):
            return self.w * (x if self.inference else erase(key, x))

    return learning.from_equinox(Module(jnp.zeros(())), **OUTPUT)


def pytorch():
    torch = pytest.importorskip("torch")

    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.zeros(1))

        def forward(self, x):
            return self.w * (torch.where(torch.rand(x.shape) < 0.5, x, 0) if self.training else x)

    return learning.from_torch(Module(), **OUTPUT)


@pytest.mark.slow
@pytest.mark.parametrize("make", [plain, linen, flax_nnx, equinox, pytorch])
def test_it_is_drawn_for_each_batch_follows_the_seed_and_is_off_in_evaluation(make):
    def kept(algorithm):
        result = learning.train(algorithm, DATA, 1, shuffle=False, test=DATA, progress=False)
        (w,) = jax.tree.leaves(result.state.weights.params)
        assert result.metrics[0]["test_loss"] == pytest.approx(w.item() * X.mean(), rel=1e-5)
        return -w.item()

    algorithm = learning.fed_avg(make(), DATA.batch_type(1), 1.0, seed=7)
    first = kept(algorithm)
    other = kept(algorithm.varied(seed=1))
    again = kept(algorithm.varied(seed=7))
    assert abs(first - X.sum() / 2) < 40  # Four standard deviations.
    assert first == again != other
