"""Finds out whose each row is, so that the rules for privacy can count people and not rows."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tff_jax.data._dataset import ClientId, FederatedData, as_id, is_central, owners, rows_of
from tff_jax.data._table import People
from tff_jax.data.readers import base
from tff_jax.data.readers.base import Known, Options
from tff_jax.data.tasks.columns import roles, spellings

Reread = Callable[[Options], FederatedData]  # Reads the same rows with other options.

NONE = "none"

_WHO = "patient|pat|pt|subject|subj|participant|person|individual|respondent|member|user|writer"
_NUMBER = "id|identifier|no|nr|nbr|num|number|code|key|#"
# Such a column says who it is, however few the people are.
_OF_A_PERSON = re.compile(
    f"({_WHO})({_NUMBER})|patient|participant|person|user|id|pid|mrn|ssn|usubjid|nhs({_NUMBER})"
)
_A_NAME = re.compile(f"({_WHO}|full|last|family|sur)?name")
_FEWEST_OTHERS = 21  # Fewer values under any other id, such as `ward_id`, are groups.


def identified(
    data: FederatedData, options: Options, reread: Reread, is_one_site: bool = False
) -> FederatedData:
    """The same data, whose rows know their people if a column says who they are.

    A column that is ignored still counts, since a careful user ignores just those that name people.
    The data of one site may also have its people in the column that is otherwise the client's.
    """
    known = options.known
    everything = list(known.names.values())
    client = known.client if not is_central(data) else None
    if options.person_column is None:
        label = options.among([options.label_column], everything)
        names = [name for name in everything if name not in label and _may_be(name)]
        candidates = [name for name in names if name != client or is_one_site]
    elif is_none(options.person_column, options):
        return FederatedData(data.ids, data.sizes, rows_of(data)._replace(people=None))
    else:
        candidates = [base.find(known.named(options.person_column), everything)]
    columns = _columns(data, candidates, client, options, reread)
    found = [_people(name, values) for name, values in columns.items()]
    if options.person_column is None:
        found = _likeliest(found)
    if not found:
        return data
    return with_people(data, min(found, key=lambda people: len(people.ids)))


def is_none(column: base.Column, options: Options) -> bool:
    """Whether the user says that each row is another person's."""
    return column == NONE and not options.among([column], options.known.names.values())


def with_people(data: FederatedData, people: People) -> FederatedData:
    """`people` has a code for each of the data's examples, in their order."""
    rows = rows_of(data)
    codes = np.zeros(rows.numbers.max(initial=-1) + 1, np.int32)
    codes[rows.numbers] = people.codes
    return FederatedData(data.ids, data.sizes, rows._replace(people=people._replace(codes=codes)))


def column_of(data: FederatedData) -> str | None:
    """The column that says whose the rows are, if one does."""
    people = rows_of(data).people
    return people.column if people else None


def _may_be(name: str) -> bool:
    return _is_of_a_person(name) or base.key(name) == "subject" or roles.is_named_like_an_id(name)


def _is_of_a_person(name: str) -> bool:
    key = base.key(name)
    return bool(_OF_A_PERSON.fullmatch(key) or _A_NAME.fullmatch(key))


def _columns(
    data: FederatedData, names: list[str], client: str | None, options: Options, reread: Reread
) -> dict[str, np.ndarray]:
    """Those of `names` that have one value for each example."""
    columns = {}
    if client in names:
        columns[str(client)] = np.array(data.ids, object)[owners(data)]
    sources = dict.fromkeys(options.among(names, data.features), data)
    if unread := [name for name in options.among(options.ignore_columns, names) if name != client]:
        still_ignored = [
            name
            for name in options.among(options.ignore_columns, options.known.names.values())
            if name not in unread
        ]
        whole = reread(dataclasses.replace(options, ignore_columns=still_ignored, known=Known()))
        if np.array_equal(whole.sizes, data.sizes):
            sources |= dict.fromkeys(options.among(unread, whole.features), whole)
    for name, source in sources.items():
        if not source.features[name][1]:
            columns[name] = rows_of(source).column(name)
    return columns


def _people(name: str, values: np.ndarray) -> People:
    """All the rows without a value count as one person, which is the cautious choice."""

    def as_person(value: Any) -> ClientId:
        if isinstance(value, str):
            return "" if value in spellings.GAPS else spellings.folded(value)
        return as_id(value) if value % 1 == 0 and abs(value) < 2**53 else repr(value)

    return People(*spellings.coded(values, as_person), name)


def _likeliest(found: list[People]) -> list[People]:
    """Those that are named after people; or else any other ids whose values repeat."""

    def is_sure(people: People) -> bool:
        name = str(people.column)
        has_digits = any(re.search(r"\d", str(each)) for each in people.ids)
        if base.key(name) == "subject":  # That may also be one at school.
            return has_digits or len(people.ids) >= _FEWEST_OTHERS
        is_a_flag = set(people.ids) <= {0, 1, "yes", "no", "true", "false", "", "nan"}
        return _is_of_a_person(name) and not is_a_flag

    def repeats(people: People) -> bool:
        return _FEWEST_OTHERS <= len(people.ids) < len(people.codes)

    # A bare `id` that never repeats may number the visits, so it doesn't rule out another column.
    sure = [
        people
        for people in found
        if is_sure(people)
        and (base.key(str(people.column)) != "id" or len(people.ids) < len(people.codes))
    ]
    return sure or list(filter(repeats, found))
