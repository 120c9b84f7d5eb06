"""What a site does to a step's values before they are masked."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tff_jax_executor import api
from tff_jax_proto.sites import rings, statistics
from tff_jax_proto.sites.circles import Circle
from tff_jax_proto.sites.statistics import Standing

# Where nothing is known of the people, any count may be one person's.
UNKNOWN = Standing(np.ones(1), is_weighted=True)


class Readership(NamedTuple):
    """Whose rows a program reads."""

    people: int | None = None  # `None` if it is given no rows.
    standing: Standing = UNKNOWN
    is_whole: bool = True  # Whether every site of its task takes part.


def narrowest(each: Sequence[Readership]) -> Readership:
    """That of a program with several sources, such as an evaluation after fine-tuning."""
    readers = [one for one in each if one.people is not None]
    if not readers:
        return Readership()
    return Readership(
        people=min(one.people or 0 for one in readers),
        standing=readers[0].standing if len(readers) == 1 else UNKNOWN,
        is_whole=all(one.is_whole for one in readers),
    )


def prepared(
    outputs: Sequence[api.SiteOutput],
    values: Sequence[np.ndarray],
    readership: Readership,
    circle: Circle,
) -> list[np.ndarray]:
    """It raises `OverflowError` for a value that no masked sum can hold."""
    leaving = []
    for number, ((_, item, is_tally), array) in enumerate(zip(outputs, values)):
        if is_tally and not readership.is_whole:
            # The server could subtract it from a tally of all, and have the missing site's own.
            array = np.zeros_like(array)
        if item.protection in statistics.PROTECTED:
            label = f"output {number}"
            array = statistics.encoded(item.protection, array, readership.standing, circle, label)
        if item.way in rings.MASKED and not rings.holds(
            rings.numbers_in(array), item.way, len(circle.sites)
        ):
            raise OverflowError(f"A value ({item.name}) is too large to mask, or isn't finite.")
        leaving.append(array)
    return leaving
