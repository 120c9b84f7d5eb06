"""Tells numbers that measure something from numbers that stand for classes."""

import numpy as np

_ALWAYS_CLASSES = 10  # So few different values are classes, whatever they are.
_MAY_BE_CLASSES = 20  # So many are classes if each occurs four times on average.
_SEVERAL = 5  # A class has at least so many examples, and many values of a quantity have fewer.


def are_quantities(values: np.ndarray, counts: np.ndarray) -> bool:
    """Whether a column measures something, given its different values in order and their counts."""
    distinct = len(values)
    if distinct <= _ALWAYS_CLASSES:
        return False
    if distinct <= _MAY_BE_CLASSES and counts.sum() >= 4 * distinct:
        return False
    if (values != np.round(values)).any():
        return True
    span = float(values[-1]) - float(values[0]) + 1
    are_numbered = values[0] in (0, 1) and distinct >= 0.9 * span
    if are_numbered:
        # Classes are numbered like this too, but a count or an age thins out towards one end.
        thins_out = counts.min() < _SEVERAL and counts.max() > 10 * counts.min()
        return bool(thins_out or counts.mean() < 2)
    # Codes, such as those of diagnoses, are far apart and each is common.
    are_codes = counts.min() >= _SEVERAL and span > 3 * distinct
    return not are_codes
