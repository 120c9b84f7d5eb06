"""Models of the sizes that papers train, in plain JAX. Each gives its parameters and `apply`."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def kernel(rng, *shape):
    return rng.standard_normal(shape, np.float32) / np.float32(math.sqrt(math.prod(shape[:-1])))


def convolve(x, w, stride=1, padding="SAME"):
    axes = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, w, (stride, stride), padding, dimension_numbers=axes)


def convolve_by_patches(x, w, stride=1, padding="SAME"):
    """Convolves by one matrix product, as one writes it by hand to be fast on a GPU."""
    sides = lax.padtype_to_pads(x.shape[1:3], w.shape[:2], (stride, stride), padding)
    padded = jnp.pad(x, [(0, 0), *sides, (0, 0)])
    height, width = np.subtract(padded.shape[1:3], w.shape[:2]) + 1
    patches = [
        padded[:, top : top + height : stride, left : left + width : stride]
        for top, left in np.ndindex(w.shape[:2])
    ]
    return jnp.concatenate(patches, axis=3) @ w.reshape(-1, w.shape[3])


def standardized(x, axes):
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)


def cifar_cnn(rng):
    """Two convolutions, a max pool and two dense layers: 1.6 million parameters."""
    shapes = (3, 3, 3, 32), (3, 3, 32, 64), (14 * 14 * 64, 128), (128, 10)
    layers = [{"w": kernel(rng, *s), "b": np.zeros(s[-1], np.float32)} for s in shapes]

    def apply(params, x, convolve):
        *convolutions, hidden, output = params["layers"]
        for layer in convolutions:
            x = jax.nn.relu(convolve(x, layer["w"], padding="VALID") + layer["b"])
        window = 1, 2, 2, 1
        x = lax.reduce_window(x, -np.inf, lax.max, window, window, "VALID").reshape(len(x), -1)
        return jax.nn.relu(x @ hidden["w"] + hidden["b"]) @ output["w"] + output["b"]

    return {"layers": layers}, apply


def resnet18(rng):
    """A ResNet with group norm in two groups and 100 classes, of 11 million parameters."""

    def normed_layer(size, inputs, outputs):
        scale = np.ones(outputs, np.float32)
        shift = np.zeros(outputs, np.float32)
        return {"w": kernel(rng, size, size, inputs, outputs), "scale": scale, "shift": shift}

    def block(inputs, outputs):
        shortcut = None if inputs == outputs else normed_layer(1, inputs, outputs)
        return normed_layer(3, inputs, outputs), normed_layer(3, outputs, outputs), shortcut

    def apply(params, x, convolve):
        def normed(layer, x, stride=1):
            y = convolve(x, layer["w"], stride)
            halves = standardized(y.reshape(*y.shape[:3], 2, -1), (1, 2, 4))
            return halves.reshape(y.shape) * layer["scale"] + layer["shift"]

        x = jax.nn.relu(normed(params["stem"], x))
        for first, second, shortcut in params["blocks"]:
            inner = jax.nn.relu(normed(first, x, 2 if shortcut else 1))
            x = jax.nn.relu(normed(second, inner) + (normed(shortcut, x, 2) if shortcut else x))
        return x.mean((1, 2)) @ params["head"]

    widths = 64, 64, 64, 128, 128, 256, 256, 512, 512
    blocks = [block(*pair) for pair in itertools.pairwise(widths)]
    return {"stem": normed_layer(3, 3, 64), "blocks": blocks, "head": kernel(rng, 512, 100)}, apply


def decoder(rng, *, depth, width, heads, hidden, words, length, rank=0):
    """A causal transformer with tied embeddings. With a `rank`, attention gets LoRA adapters."""
    shapes = (width, 3 * width), (width, width), (width, hidden), (hidden, width)
    base = {
        "words": np.ascontiguousarray(kernel(rng, width, words).T),
        "places": kernel(rng, length, width),
        "layers": [[kernel(rng, *shape) for shape in shapes] for _ in range(depth)],
    }
    adapters = [
        (kernel(rng, width, rank), np.zeros((rank, 3 * width), np.float32)) if rank else None
        for _ in range(depth)
    ]

    def apply(params, tokens):
        base = params["base"]
        x = jnp.asarray(base["words"])[tokens] + base["places"]
        for (mix, merge, up, down), adapter in zip(base["layers"], params["adapters"]):
            normal = standardized(x, -1)
            mixed = normal @ mix + (normal @ adapter[0] @ adapter[1] if adapter else 0)
            parts = [part.reshape(*tokens.shape, heads, -1) for part in jnp.split(mixed, 3, -1)]
            x += jax.nn.dot_product_attention(*parts, is_causal=True).reshape(x.shape) @ merge
            x += jax.nn.gelu(standardized(x, -1) @ up) @ down
        return standardized(x, -1) @ base["words"].T

    return {"base": base, "adapters": adapters}, apply
