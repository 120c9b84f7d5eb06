"""Applies the disclosure rules to a step's results, before the parent masks them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tff_jax_executor import api
from tff_jax_proto.sites import rings, statistics
from tff_jax_proto.sites.circles import Circle
from tff_jax_proto.sites.statistics import Standing

# Where nothing is known of how the people weigh in a count, any count may be one person's.
UNKNOWN_STANDING = Standing(np.ones(1), is_weighted=True)


class Population(NamedTuple):
    """The people whose rows a program reads at this site.

    Attributes:
        people: How many they are, or `None` if the program is given no rows.
        standing: How much each of them can add to a metric's count.
        has_all_sites: Whether every site of the program's task takes part in this call.
    """

    people: int | None = None
    standing: Standing = UNKNOWN_STANDING
    has_all_sites: bool = True


def combined_population(populations: Sequence[Population]) -> Population:
    """Returns the most cautious view of a program's sources.

    A program may have several, as an evaluation after fine-tuning does, and any result may come
    from the smallest alone.
    """
    with_rows = [each for each in populations if each.people is not None]
    if not with_rows:
        return Population()
    return Population(
        people=min(each.people or 0 for each in with_rows),
        standing=with_rows[0].standing if len(with_rows) == 1 else UNKNOWN_STANDING,
        has_all_sites=all(each.has_all_sites for each in with_rows),
    )


def protected(
    outputs: Sequence[api.SiteOutput],
    results: Sequence[np.ndarray],
    population: Population,
    circle: Circle,
) -> list[np.ndarray]:
    """Returns the results as they may leave, with metrics withheld or put behind gates.

    Raises:
        OverflowError: If a result is beyond what a masked sum can hold.
    """
    arrays = []
    for number, (output, array) in enumerate(zip(outputs, results)):
        item = output.item
        if output.is_tally and not population.has_all_sites:
            # A tally is a loss, a metric or a count of examples. The server could subtract this one
            # from a tally of all the sites, and have the missing site's own.
            array = np.zeros_like(array)
        if item.protection in statistics.PROTECTED:
            label = f"output {number}"
            array = statistics.encoded(item.protection, array, population.standing, circle, label)
        is_masked = item.way in rings.MASKED
        if is_masked and not rings.holds(rings.numbers_in(array), item.way, len(circle.sites)):
            raise OverflowError(f"A value ({item.name}) is too large to mask, or isn't finite.")
        arrays.append(array)
    return arrays
