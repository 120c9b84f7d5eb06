"""The mechanisms that a run may name, in its options and in its stored ledger."""

from tff_jax.aggregators._privacy.gaussian import Gaussian
from tff_jax.aggregators._privacy.mechanism import Mechanism
from tff_jax.aggregators._privacy.tree import TreeAggregation

MECHANISMS: list[type[Mechanism]] = [
    Gaussian,
    TreeAggregation,
]


def named(name: str) -> type[Mechanism]:
    """Returns the mechanism that has this name."""
    by_name = {mechanism.name: mechanism for mechanism in MECHANISMS}
    if name not in by_name:
        raise ValueError(
            f"This tff-jax has no privacy mechanism {name!r}. Choose one of {', '.join(by_name)}."
        )
    return by_name[name]


def chosen(name: str | None, tree: bool = False) -> type[Mechanism]:
    """Returns the mechanism that the options ask for. `tree` is short for that one's name."""
    if name is None:
        return TreeAggregation if tree else Gaussian
    if tree and name != TreeAggregation.name:
        raise ValueError(f"--tree or tree=True asks for another mechanism than {name!r}. Give one.")
    return named(name)
