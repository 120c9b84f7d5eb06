"""Reads the programs that TFF wrote, with their arguments and TFF's results."""

import json

import jax.numpy as jnp
import numpy as np

import tff_jax as tff
from helpers import DATA

CASES = sorted(path.name for path in (DATA / "conformance").iterdir() if path.is_dir())


def read_case(name):
    """Returns a case's computation, its arguments, TFF's result, and the rest of `case.json`."""
    folder = DATA / "conformance" / name
    case = json.loads((folder / "case.json").read_text())
    with np.load(folder / "arrays.npz") as arrays:

        def decode(tree):
            if "array" in tree:
                array = arrays[tree["array"]]
                return array.astype(jnp.bfloat16) if tree.get("dtype") == "bfloat16" else array
            ((kind, items),) = tree.items()
            if kind != "struct":
                return [decode(item) for item in items]
            if items and all(name for name, _ in items):
                return {name: decode(item) for name, item in items}
            return tuple(decode(item) for _, item in items)

        args = [] if case["argument"] is None else [decode(case["argument"])]
        return tff.load(folder / "computation.pb"), args, decode(case["expected"]), case
