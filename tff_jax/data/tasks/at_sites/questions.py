"""What a server asks about the sites' data. Each is a federated sum, which they must approve.

`answers.py` has the other half of each.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import federated_language as fl
import numpy as np

from tff_jax._language.intrinsics import federated_sum
from tff_jax._language.tracing.decorators import federated_computation
from tff_jax._support import checks
from tff_jax.data._dataset import FederatedData, rows_of
from tff_jax.data._remote import Json, Remote
from tff_jax.data.tasks.at_sites import sketches
from tff_jax_executor import api
from tff_jax_proto.sites import circles
from tff_jax_proto.sites.circles import Condition, Rules

# Any other kind of column is a dtype.
TEXT = "text"
EMPTY = "empty"
# What a label of numbers may be, if it isn't classes.
ONE_HOT = "one-hot"
CONTINUOUS = "continuous"
QUANTITY = "quantity"

_LEFT_OUT_ROWS = "rows_without_a_label", "rows_with_a_rare_label"
ROWS = "training_rows", "test_rows", *_LEFT_OUT_ROWS  # Those that the sites count.

Shapes = Mapping[str, Sequence[int]]  # Of an answer's arrays, which are all of 64-bit integers.


class Column(NamedTuple):
    """As a site describes it."""

    key: str  # Its name, without what may differ between two files.
    name: str
    kind: str
    shape: Sequence[int]
    role: str | None  # Why it is no input.
    doubt: str | None
    bits: int


class Marks(NamedTuple):
    """Whether a site's column has each of these, beside the values that the server knows of.

    In a total, each is the number of sites that do.
    """

    gaps: int
    others: int
    common_others: int  # One of them is not rare at the site.
    mostly_others: int  # They are most of its training or its test rows.


class Panel:
    """The sites that a survey asks. Those that answer the first question must answer the rest."""

    def __init__(self, sites: Sequence[str], rules: Rules | None = None) -> None:
        self.sites = sites
        self.rules = rules or Rules()
        self._has_begun = rules is not None

    def ask(self, about: Json, shapes: Shapes) -> dict[str, np.ndarray]:
        if self._has_begun:
            about = about | {"sites": list(self.sites), "rules": list(self.rules)}
        types = {name: fl.TensorType(np.int64, shapes[name]) for name in sorted(shapes)}
        member = api.to_type(types)
        source = api.remote.Source(self.sites, about, needs_all=self._has_begun)
        total = federated_computation(federated_sum, fl.FederatedType(member, fl.CLIENTS))
        totals = total(api.at_sites(member, source))
        self.sites = source.answered
        self.rules = source.rules
        self._has_begun = True
        return totals

    def ask_for_lists(self, about: Json) -> dict[bytes, int]:
        """Each item that a site has listed, and how many have. A full table is asked for larger."""
        for size in sketches.SIZES:
            totals = self.ask(about | {"size": size}, {"lists": sketches.shape(size)})
            if (items := sketches.union(totals["lists"])) is not None:
                return items
        raise ValueError(
            "The sites' columns and categories are too many to list, or a site's answer is wrong. "
            "Leave columns out with --ignore-column, or give theirs with --categories."
        )

    def too_few(self) -> str:
        people, sites = self.rules
        return f"fewer than {people} people, or people from fewer than {sites} sites"


def of_rows(name: str, people: int, rules: Rules) -> list[Condition]:
    """The conditions for one of the `ROWS`. Of those that are left out, there may be none."""
    return circles.enough(people, rules, may_be_none=name in _LEFT_OUT_ROWS)


def of_a_mean(people: int, unusual: int, rules: Rules) -> list[Condition]:
    """The conditions for a mean, from a site's people with a value and with an unusual one."""
    return [*circles.enough(people, rules), Condition(unusual, range(1, rules.people))]


def own_steepness(data: FederatedData, batch_size: int) -> tuple[int, int, float]:
    """One site's examples; and its batches and its curvature, each times its examples.

    The curvature is the largest eigenvalue of the inputs' second moments. The moments themselves
    stay at the site, since whole records can be worked out from them.
    """
    count = int(data.sizes.sum())
    width = math.prod(data.features["x"][1])
    products = np.zeros((width + 1, width + 1))
    for piece in rows_of(data).pieces("x"):
        x = np.column_stack([piece["x"].reshape(-1, width), np.ones(len(piece["x"]))])
        products += x.T @ x
    return count, count * math.ceil(count / batch_size), float(np.linalg.eigvalsh(products)[-1])


def steepness(data: FederatedData, batch_size: int) -> tuple[float, float]:
    """The batches and the curvature of the mean example's site, or in a simulation, client.

    That curvature is a bound on the one of all the examples together.
    """
    if not isinstance(data, Remote):
        each = [own_steepness(data.select([client]), batch_size) for client in data.ids]
        examples, batches, curvature = np.sum(each, axis=0)
        return batches / examples, curvature / examples
    panel = _panel_of(data)
    count = 2 + sketches.DIGITS
    size = circles.gate_size(circles.enough(0, panel.rules)) + count
    about = data.recipe | {"kind": "steepness", "size": batch_size}
    totals = circles.opened(panel.ask(about, {"steepness": [size]})["steepness"], count)
    if totals is None:
        raise ValueError(f"The training set has {panel.too_few()}. Hold out fewer rows.")
    return totals[1] / totals[0], float(sketches.number(totals[2:]) / int(totals[0]))


def class_counts(data: Remote) -> list[int]:
    if not (classes := data.recipe["encoding"]["classes"]):
        raise checks.Unsuitable("Class weights need labels that number classes: 0, 1, ...")
    panel = _panel_of(data)
    conditions = circles.enough(np.zeros(len(classes)), panel.rules, may_be_none=True)
    shapes = {"examples": [circles.gate_size(conditions) + len(classes)]}
    total = panel.ask(data.recipe | {"kind": "classes"}, shapes)["examples"]
    counts = circles.opened(total, len(classes))
    if counts is None:
        raise ValueError(
            f"The sites withhold the classes' counts, because one has {panel.too_few()}. Give the "
            "class weights as numbers, as in --class-weights 1,9."
        )
    return counts.tolist()


def _panel_of(data: Remote) -> Panel:
    return Panel(data.sites, Rules(*data.recipe.get("rules", ())))
