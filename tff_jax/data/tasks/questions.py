"""What a server asks about the sites' data. Each is a federated sum, which they must approve.

`_site/answers.py` has the other half of each.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import federated_language as fl
import numpy as np

from tff_jax._language.decorators import federated_computation
from tff_jax._language.intrinsics import federated_sum
from tff_jax._support import checks
from tff_jax.data._remote import Json, Remote
from tff_jax.data.tasks import sketches
from tff_jax.data.tasks.sketches import Found
from tff_jax_executor import api

WIDEST_MOMENTS = 1024  # Inputs, up to which all their products are summed.

Types = Mapping[str, tuple[Any, Sequence[int]]]


class Answer(NamedTuple):
    totals: dict[str, np.ndarray]
    items: list[tuple[Any, Found]]  # What the sites listed.
    sites: Sequence[str]  # Those that answered.


def ask(sites: Sequence[str], about: Json, types: Types, needs_all: bool = False) -> Answer:
    member = api.to_type({name: fl.TensorType(*types[name]) for name in sorted(types)})
    source = api.remote.Source(sites, about, needs_all=needs_all)
    total = federated_computation(federated_sum, fl.FederatedType(member, fl.CLIENTS))
    return Answer(total(api.at_sites(member, source)), [], source.answered)


def ask_for_lists(sites: Sequence[str], about: Json, types: Types, needs_all: bool) -> Answer:
    """Where a table is too small, the same sites are asked for a larger one."""
    for size in sketches.SIZES:
        table = {"lists": (np.int64, sketches.shape(size))}
        totals, _, sites = ask(sites, about | {"size": size}, {**types, **table}, needs_all)
        if (texts := sketches.union(totals["lists"])) is not None:
            return Answer(
                totals, [(json.loads(text), texts[text]) for text in sorted(texts)], sites
            )
        needs_all = True
    raise ValueError(
        "The sites' columns and categories are too many to list, or a site's answer is wrong. "
        "Leave columns out with --ignore-column, or give theirs with --categories."
    )


def steepness(data: Remote, batch_size: int) -> tuple[float, float]:
    """The batches of the mean example's site, and the largest eigenvalue of the second moments.

    For wide inputs that is a bound: the mean of the sites' own.
    """
    width = math.prod(data.features["x"][1])
    side = width + 1 if width <= WIDEST_MOMENTS else 1
    types = {"examples": (np.int64, ()), "batches": (np.int64, ())}
    about = data.recipe | {"kind": "steepness", "size": batch_size}
    totals = ask(data.sites, about, types | {"products": (np.float64, (side, side))}).totals
    curvature = np.linalg.eigvalsh(totals["products"])[-1]
    return float(totals["batches"] / totals["examples"]), float(curvature / totals["examples"])


def class_counts(data: Remote) -> list[int]:
    if not (classes := data.recipe["encoding"]["classes"]):
        raise checks.Unsuitable("Class weights need labels that number classes: 0, 1, ...")
    about, types = data.recipe | {"kind": "classes"}, {"examples": (np.int64, [len(classes)])}
    return ask(data.sites, about, types).totals["examples"].tolist()
