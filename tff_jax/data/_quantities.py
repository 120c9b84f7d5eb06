"""Tells numbers that measure something from numbers that stand for classes."""

import numpy as np

_FEW = 20  # So many values can be classes, whatever they are.
_SEVERAL = 5  # Examples, which a class has and many of a quantity's values don't.


def are_quantities(values: np.ndarray, counts: np.ndarray) -> bool:
    """From the different `values`, in order, and how often each occurs."""
    count = len(values)
    if count <= _FEW // 2 or (count <= _FEW and counts.sum() >= 4 * count):
        return False
    if (values != np.round(values)).any():
        return True
    span = float(values[-1]) - float(values[0]) + 1
    are_numbered = values[0] in (0, 1) and count >= 0.9 * span
    if are_numbered:  # A count or an age thins out towards one end.
        return bool(
            (counts.min() < _SEVERAL and counts.max() > 10 * counts.min()) or counts.mean() < 2
        )
    return not (counts.min() >= _SEVERAL and span > 3 * count)  # Such as codes of diagnoses.
