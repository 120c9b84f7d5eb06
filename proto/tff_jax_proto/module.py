"""A loaded StableHLO module: its signature, and its form for given shapes and a platform."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.extend.mlir
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

from tff_jax_proto import dimensions, mlir_tools
from tff_jax_proto.dimensions import Shape, ShapeError, SymbolicShape


class Tensor(NamedTuple):
    """The type of a module's argument or result. A dynamic dimension is `None`."""

    dtype: np.dtype
    shape: tuple[int | None, ...]

    def fits(self, shape: Shape) -> bool:
        """Whether a tensor of this type can have that shape."""
        if len(shape) != len(self.shape):
            return False
        return not any(own is not None and own != size for own, size in zip(self.shape, shape))

    def __str__(self) -> str:
        sizes = ",".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.dtype.name}[{sizes}]" if self.shape else self.dtype.name


class Module:
    """A StableHLO module. It holds bytes and no MLIR object, so that any thread can use it.

    Attributes:
        bytecode: The module, as MLIR stores it.
        platforms: Those that it was lowered for. With none, it runs anywhere.
        takes_platform_index: Whether its `main` first takes an index into `platforms`.
        arguments: The types of the other arguments of `main`.
        results: The types of its results.
        is_static: Whether all their dimensions are known.
        vjp: The module of its vector-Jacobian product, if that was stored.
    """

    def __init__(
        self,
        parsed: ir.Module,
        platforms: Sequence[str] = (),
        argument_shapes: Sequence[SymbolicShape] = (),
        result_shapes: Sequence[SymbolicShape] = (),
        vjp: "Module | None" = None,
    ) -> None:
        signature = mlir_tools.main(parsed).type
        self.bytecode = mlir.module_to_bytecode(parsed)
        self.platforms = tuple(platforms)
        self.takes_platform_index = len(platforms) > 1
        inputs = [Tensor(*mlir_tools.describe(t)) for t in signature.inputs]
        if self.takes_platform_index:
            if not inputs or str(inputs[0]) not in ("int32", "int64"):
                raise ValueError("The module lists several platforms but takes no platform index.")
            inputs = inputs[1:]
        self.arguments = inputs
        self.results = [Tensor(*mlir_tools.describe(t)) for t in signature.results]
        self.is_static = all(None not in t.shape for t in self.arguments + self.results)
        self.vjp = vjp
        self._argument_shapes = argument_shapes
        self._result_shapes = result_shapes
        if not self.is_static:
            _check_symbolic_shapes(argument_shapes, self.arguments)
            _check_symbolic_shapes(result_shapes, self.results)

    def result_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        """Returns the results' shapes for arguments of these shapes, which must fit."""
        for shape, expected in zip(shapes, self.arguments, strict=True):
            if not expected.fits(shape):
                raise ShapeError(f"Expected a tensor of type {expected}, got shape {list(shape)}.")
        if self.is_static:
            return [result.shape for result in self.results]
        sizes = dimensions.solve(self._argument_shapes, shapes)
        return [
            tuple(dimensions.evaluate(expression, sizes) for expression in spec)
            for spec in self._result_shapes
        ]

    def platform_index(self, platform: str) -> int:
        """Returns the index that selects the platform's code, or refuses the platform."""
        if not self.platforms:
            return 0
        if platform not in self.platforms:
            raise ValueError(
                f"This computation was lowered for {' and '.join(self.platforms)}, not for "
                f"{platform}. Run it in a context with one of those devices."
            )
        return self.platforms.index(platform)

    def specialize(self, shapes: Sequence[Shape], platform: str) -> bytes:
        """Returns bytecode with static shapes, no platform index and no other platform's code."""
        return _specialize(self, tuple(shapes), self.platform_index(platform))


def _check_symbolic_shapes(specs: Sequence[SymbolicShape], tensors: Sequence[Tensor]) -> None:
    if [len(spec) for spec in specs] != [len(tensor.shape) for tensor in tensors]:
        raise ValueError("The module has dynamic dimensions that its stored shapes don't describe.")
    dimensions.check_syntax(specs)


@functools.lru_cache(maxsize=64)
def _specialize(module: Module, shapes: tuple[Shape, ...], platform_index: int) -> bytes:
    """Calls `main` from a new one with static shapes, which JAX then carries through it."""
    module.result_shapes(shapes)  # XLA's own message for a broken constraint is obscure.
    with mlir_tools.context():
        parsed = ir.Module.parse(module.bytecode)
        inner = mlir_tools.main(parsed)
        ir.SymbolTable.set_symbol_name(inner, "_tff_jax_main")
        inner.attributes["sym_visibility"] = ir.StringAttr.get("private")
        dynamic = inner.type.inputs[1:] if module.takes_platform_index else inner.type.inputs
        static = [
            ir.RankedTensorType.get(shape, tensor.element_type)
            for shape, tensor in zip(shapes, dynamic)
        ]
        with ir.InsertionPoint(parsed.body):
            outer = func.FuncOp("main", (static, inner.type.results))
        with ir.InsertionPoint(outer.add_entry_block()):
            arguments = list(outer.arguments)
            if module.takes_platform_index:
                index = ir.DenseElementsAttr.get(np.array(platform_index, np.int32))
                arguments.insert(0, stablehlo.constant(index))
            converted = mlir_tools.convert_all(arguments, inner.type.inputs)
            func.ReturnOp(func.CallOp(inner.type.results, "_tff_jax_main", converted).results)
        wrapped = mlir.module_to_bytecode(parsed)
    return jax.extend.mlir.refine_polymorphic_shapes(wrapped, enable_shardy=True)
