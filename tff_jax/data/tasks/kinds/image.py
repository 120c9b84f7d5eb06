"""An image, or any other lone array of numbers. It keeps its shape, and pixels are scaled to 1."""

from tff_jax.data._table import Features, Rows
from tff_jax.data.tasks.columns import inputs
from tff_jax.data.tasks.encoding import Encoding, as_float32, encoded_rows
from tff_jax.data.tasks.kinds.kind import Kind, Problem
from tff_jax.data.tasks.processors import Note


def _suits(problem: Problem) -> bool:
    if len(problem.inputs) != 1:
        return False
    dtype, shape = problem.fit_state.train.features[problem.inputs[0]]
    return dtype != object and bool(shape)


def _fit(problem: Problem) -> Encoding:
    name = problem.inputs[0]
    entry = {"column": name, **inputs.array_scale(problem.fit_state, name)}
    label, classes = problem.fit_labels()
    return Encoding([entry], label, classes, weight=problem.weight)


def _encode(encoding: Encoding, rows: Rows, note: Note) -> Rows:
    name = encoding.inputs[0]["column"]
    scale = encoding.inputs[0].get("scale")

    def x(piece: Features) -> Features:
        return {"x": as_float32(name, piece[name], scale=scale)}

    return encoded_rows(encoding, rows, x)


KIND = Kind(name="image", suits=_suits, fit=_fit, encode=_encode)
