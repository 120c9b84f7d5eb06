"""Moves weights between PyTorch and NumPy, without copying those that are large and frozen."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

from tff_jax._support.aliases import Native
from tff_jax.data._storage import Scratch
from tff_jax_executor.api import held


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(jnp.dtype(str(dtype).removeprefix("torch.")))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A view, if the tensor is on the CPU."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16)
    return tensor.numpy()


def to_tensor(array: np.ndarray) -> torch.Tensor:
    own = np.array(array, order="C")
    if own.dtype == jnp.bfloat16:
        return torch.from_numpy(own.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(own)


def hollow_copy(module: Native) -> Native:
    """On the CPU. Its parameters are never written or read, so they take no memory."""
    blanks = {
        id(p): torch.nn.Parameter(torch.empty(p.shape, dtype=p.dtype), p.requires_grad)
        for p in module.parameters()
    }
    return copy.deepcopy(module, blanks).cpu()


class Lender:
    """Makes tensors that their owner may change. Those of held arrays are mapped from a scratch
    file, and take memory only where they are used."""

    def __init__(self) -> None:
        self._stored: dict[str, str] = {}  # The digests of what the file has.
        self._scratch: Scratch | None = None

    def tensors(self, arrays: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
        large = {name: x for name, x in arrays.items() if held.of(x)}
        digests = {name: held.digest(x) for name, x in large.items()}
        if large and digests != self._stored:
            scratch = Scratch()
            safetensors.numpy.save_file(large, scratch.path / "frozen")
            self._scratch, self._stored = scratch, digests
        mapped = {}
        if large and self._scratch:
            mapped = safetensors.torch.load_file(self._scratch.path / "frozen")
        return {name: mapped[name] if name in large else to_tensor(x) for name, x in arrays.items()}
