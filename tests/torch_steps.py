"""One step of SGD on a PyTorch module: by PyTorch itself, and as a round of one client."""

import copy

import jax
import numpy as np
import torch

from tff_jax import data, learning


def logits_of(module, x):
    x = jax.tree.map(torch.tensor, x)
    outputs = module(**x) if isinstance(x, dict) else module(x)
    return getattr(outputs, "logits", outputs)


def without_dropout(module):
    for layer in module.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
    return module


def by_pytorch(module, x, y, rate=0.5):
    """The loss, and the weights after the step."""
    module = copy.deepcopy(module).train()
    logits = logits_of(module, x).flatten(0, -2).float()
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(y).flatten())
    loss.backward()
    torch.optim.SGD(module.parameters(), rate).step()
    return loss.item(), dict(module.state_dict())


def by_a_round(module, x, y, rate=0.5, padding=0):
    clients = data.from_arrays((x, y))
    model = learning.from_torch(module)
    size = len(y) + padding
    algorithm = learning.fed_avg(model, clients.batch_type(size), rate)
    state, metrics, _ = algorithm.next(algorithm.initialize(), clients.cohort([0], size))
    return metrics["loss"], model.weights(state)


def assert_same_step(module, x, y, rate=0.5, padding=0, tolerance=1e-4):
    """Each weight's change is compared, relative to the largest change of any."""
    loss, ours = by_a_round(module, x, y, rate, padding)
    expected, theirs = by_pytorch(module, x, y, rate)
    np.testing.assert_allclose(loss, expected, tolerance)
    first = module.state_dict()
    largest = max((theirs[n] - first[n]).abs().max().item() for n, _ in module.named_parameters())
    assert largest > 1e-3
    torch.testing.assert_close(ours, theirs, atol=tolerance * largest, rtol=1e-5)
    return ours
