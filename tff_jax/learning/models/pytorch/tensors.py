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
    """The dtype in which JAX holds such a tensor. A 64-bit one becomes 32-bit."""
    return jax.dtypes.canonicalize_dtype(jnp.dtype(str(dtype).removeprefix("torch.")))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """The tensor as an array, which is a view of it if it is on the CPU."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16)
    return tensor.numpy()


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """A copy of the array as a tensor."""
    own = np.array(array, order="C")
    if own.dtype == jnp.bfloat16:
        return torch.from_numpy(own.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(own)


def hollow_copy(module: Native) -> Native:
    """A copy of the module to trace, on the CPU.

    Its parameters are left uninitialized. They are never read or written, so they take no memory.
    """
    blanks = {
        id(p): torch.nn.Parameter(torch.empty(p.shape, dtype=p.dtype), p.requires_grad)
        for p in module.parameters()
    }
    return copy.deepcopy(module, blanks).cpu()


class Lender:
    """Turns a model's arrays into tensors that the user may change.

    Copying large frozen arrays would double their memory. So those that are held are written once
    to a scratch file, and each call maps that file again, copy-on-write.
    """

    def __init__(self) -> None:
        self._scratch: Scratch | None = None
        self._digests: dict[str, str] = {}  # Of the arrays that are in the file.

    def tensors(self, arrays: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
        large = {name: x for name, x in arrays.items() if held.of(x)}
        mapped = self._mapped(large) if large else {}
        return {name: mapped[name] if name in large else to_tensor(x) for name, x in arrays.items()}

    def _mapped(self, arrays: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
        digests = {name: held.digest(x) for name, x in arrays.items()}
        if self._scratch is None or digests != self._digests:
            scratch = Scratch()
            safetensors.numpy.save_file(arrays, scratch.path / "frozen")
            self._scratch = scratch
            self._digests = digests
        return safetensors.torch.load_file(self._scratch.path / "frozen")
