"""Small helpers over the MLIR bindings that JAX exports."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

_DTYPES = {
    "i1": "bool",
    "bf16": "bfloat16",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


@contextlib.contextmanager
def context() -> Iterator[ir.Context]:
    """Enters an MLIR context. What is parsed in it must stay on the calling thread."""
    with mlir.make_ir_context() as entered, ir.Location.unknown():
        yield entered


def run_passes(module: ir.Module, passes: str) -> None:
    """Runs a pipeline of passes on the module, in place."""
    _register_passes()
    passmanager.PassManager.parse(f"builtin.module({passes})").run(module.operation)


@functools.cache
def _register_passes() -> None:
    stablehlo.register_stablehlo_passes()


def main(module: ir.Module) -> Any:
    """Returns the module's function `main`."""
    symbols = ir.SymbolTable(module.operation)
    if "main" not in symbols or not isinstance(symbols["main"], func.FuncOp):
        raise ValueError("The module has no `main` function.")
    return symbols["main"]


def nested_operations(operation: Any) -> Iterator[Any]:
    """Yields `operation` and everything in its regions."""
    yield operation.operation
    for region in operation.regions:
        for block in region:
            for inner in block:
                yield from nested_operations(inner)


def made_by(value: Any, name: str) -> bool:
    """Whether `value` is a result of an operation of this name."""
    return not isinstance(value.owner, ir.Block) and value.owner.name == name


def describe(tensor: ir.Type) -> tuple[np.dtype, tuple[int | None, ...]]:
    """Returns the dtype and shape of an MLIR tensor type. A dynamic dimension is `None`."""
    if not isinstance(tensor, ir.RankedTensorType) or str(tensor.element_type) not in _DTYPES:
        raise ValueError(f"The module uses the type {tensor}, which TFF has no type for.")
    shape = tuple(None if size < 0 else size for size in tensor.shape)
    return jax.numpy.dtype(_DTYPES[str(tensor.element_type)]), shape


def convert_all(values: Sequence[ir.Value], types: Sequence[ir.Type]) -> list[ir.Value]:
    """Casts between the static and dynamic forms of the same shapes."""
    return [
        value if value.type == wanted else stablehlo.convert(wanted, value)
        for value, wanted in zip(values, types)
    ]
