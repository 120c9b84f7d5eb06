"""Refuses labels of -100 that a model would take at their face value."""

import weakref

import jax

from tff_jax._language.placed import zeros
from tff_jax._support.aliases import Batch, Tree
from tff_jax.data._dataset import IGNORED, FederatedData, rows_of
from tff_jax.data._remote import Remote
from tff_jax.learning.models import weights
from tff_jax.learning.models.model import Call, Network
from tff_jax.learning.models.objectives import losses

_checked = weakref.WeakKeyDictionary[FederatedData, weakref.WeakSet[Network]]()


def check_labels(network: Network, data: FederatedData) -> None:
    """It looks once at each pair, since a run evaluates the same one round after round."""
    objective = network.objective
    if objective.ignore_label is not None or objective.loss is losses.cross_entropy:
        return
    networks = _checked.setdefault(data, weakref.WeakSet())
    if network in networks or isinstance(data, Remote):
        return
    if _marks_labels(data) and not _classifies(network, data):
        raise ValueError(
            "The labels are 0, 1 and -100. This model would count -100 as a number, since it "
            "doesn't give a logit for each class. To leave those labels out, give it "
            "ignore_label=-100; to count them, set ignore_label to a number that is no label."
        )
    networks.add(network)


def _classifies(network: Network, data: FederatedData) -> bool:
    def outputs(batch: Batch, whole: Tree) -> Tree:
        call = Call(batch["x"], batch["mask"], jax.random.key(0), False, frozenset())
        return network.objective.arranged(network.forward(whole[0], whole[1], call)[0], batch["y"])

    batch, whole = zeros(data.batch_type(2)), weights.joined(network.shared, network.local)
    return losses.classifies(jax.eval_shape(outputs, batch, whole), batch["y"])


def _marks_labels(data: FederatedData) -> bool:
    """Whether the labels are 0, 1 and -100, as those of a classifier with one logit would be."""
    is_found = False
    for piece in rows_of(data).pieces("y") if "y" in rows_of(data).table.numeric else ():
        others = piece["y"][(piece["y"] != 0) & (piece["y"] != 1)]
        if (others != IGNORED).any():
            return False
        is_found |= bool(others.size)
    return is_found
