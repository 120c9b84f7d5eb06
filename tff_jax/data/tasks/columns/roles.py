"""Notices columns that say which row it is, or when, and nothing that a model should learn."""

import re

import numpy as np

from tff_jax.data._dataset import FederatedData
from tff_jax.data.readers.tabular import dates
from tff_jax.data.tasks.columns import census, spellings

AN_ID = "an id"
A_DATE = "a date"
THE_PERSON = "the person"

_ID_WORDS = {"id", "uuid", "guid", "mrn", "ssn", "identifier", "rownames"}
# These name an id only if each row has its own, as `number` and `lipid` show.
_MAY_BE_ID = re.compile(
    r".*(id|number|num|no|nr|nbr|code|key)|index|idx|row|obs|case|subject|patient|participant|"
    r"record|sample|serial|#"
)
_DATE_WORDS = {"date", "datetime", "timestamp", "dob", "birthdate", "datum"}
_FEW = 20  # So many values are groups, whatever they are called.


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+|#", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def is_named_like_an_id(name: str) -> bool:
    return bool(_ID_WORDS.intersection(_words(name)[-1:] + _words(name)[:1]))


def of(name: str, data: FederatedData) -> str | None:
    """`AN_ID` or `A_DATE`, if a column of one value for each example is either."""
    values = _sample(name, data)
    distinct = set(values.tolist())
    if values.dtype == object:
        are_dates = [dates.is_date(text) for text in spellings.texts(values)]
        if are_dates and np.mean(are_dates) >= 0.9:
            return A_DATE
    elif not len(values) or values.dtype == bool:
        return None
    elif _are_numeric_dates(name, values):
        return A_DATE
    elif (values != np.round(values)).any():
        return None
    is_each_its_own = len(distinct) == len(values) >= _FEW // 2
    if is_named_like_an_id(name) and (is_each_its_own or len(distinct) > _FEW):
        return AN_ID
    is_suspect = is_each_its_own and _MAY_BE_ID.fullmatch("".join(_words(name)))
    return AN_ID if is_suspect and (len(values) >= 100 or _is_dense(values)) else None


def doubt(name: str, *sets: FederatedData) -> str | None:
    """Why a column of numbers may be an id all the same."""
    if is_named_like_an_id(name):
        return "is named like an id"
    values = _sample(name, sets[0])
    if len(values) < _FEW or len(np.unique(values)) < len(values) or (values % 1).any():
        return None
    whole = np.sort(np.concatenate(list(census.values(name, *sets))))
    return "counts the rows" if (np.diff(whole) == 1).all() else None


def _sample(name: str, data: FederatedData) -> np.ndarray:
    """Of the values that it has."""
    values = census.sample(data, name)[name]
    return values[
        ~(np.isin(values, spellings.GAPS) if values.dtype == object else np.isnan(values))
    ]


def _is_dense(values: np.ndarray) -> bool:
    return values.dtype == object or np.ptp(values) < 2 * len(values)


def _are_numeric_dates(name: str, values: np.ndarray) -> bool:
    """Such as 20310301, or a count of days or seconds under the name of a date."""
    values = values.astype(float)
    year, month, day = values // 10_000, values // 100 % 100, values % 100
    fits = (abs(year - 2000) <= 100) & (abs(month - 6.5) < 6) & (abs(day - 16) < 16)
    is_named = _DATE_WORDS.intersection(_words(name)[-1:] + _words(name)[:1])
    return bool((is_named and values.min() > 10_000) or (len(values) >= 5 and fits.all()))
