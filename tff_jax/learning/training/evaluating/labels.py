"""Refuses labels of -100, which mean "leave this out", where a model would count them."""

import weakref

import jax

from tff_jax._language.placed import zeros
from tff_jax._support.aliases import Batch, Tree
from tff_jax.data._dataset import IGNORED, FederatedData
from tff_jax.data._table import Rows
from tff_jax.learning.models import weights
from tff_jax.learning.models.model import Call, Network
from tff_jax.learning.models.objectives import losses
from tff_jax.learning.training.federations import Federation

# The networks that each dataset has passed with, since a run evaluates one pair again and again.
_passed = weakref.WeakKeyDictionary[FederatedData, weakref.WeakSet[Network]]()


def check_labels(network: Network, federation: Federation) -> None:
    """Raises an error if the labels look like a classifier's, and the model would count -100.

    It can't look at labels that are at real sites.
    """
    objective = network.objective
    if objective.ignore_label is not None or objective.loss is losses.cross_entropy:
        return
    passed = _passed.setdefault(federation.data, weakref.WeakSet())
    rows = federation.rows()
    if network in passed or rows is None:
        return
    if _are_binary_or_ignored(rows) and not _has_a_logit_per_class(network, federation.data):
        raise ValueError(
            "The labels are 0, 1 and -100. This model would count -100 as a number, since it "
            "doesn't give a logit for each class. To leave those labels out, give it "
            "ignore_label=-100; to count them, set ignore_label to a number that is no label."
        )
    passed.add(network)


def _has_a_logit_per_class(network: Network, data: FederatedData) -> bool:
    def outputs_of(batch: Batch, params: Tree, statistics: Tree) -> Tree:
        call = Call(batch["x"], batch["mask"], jax.random.key(0), False, frozenset())
        outputs = network.forward(params, statistics, call)[0]
        return network.objective.arranged(outputs, batch["y"])

    batch = zeros(data.batch_type(2))
    joined = weights.joined(network.shared, network.local)
    return losses.classifies(jax.eval_shape(outputs_of, batch, joined[0], joined[1]), batch["y"])


def _are_binary_or_ignored(rows: Rows) -> bool:
    """Whether some labels are -100, and all the others are 0 or 1."""
    if "y" not in rows.table.numeric:
        return False
    has_ignored = False
    for piece in rows.pieces("y"):
        labels = piece["y"]
        others = labels[(labels != 0) & (labels != 1)]
        if (others != IGNORED).any():
            return False
        if others.size:
            has_ignored = True
    return has_ignored
