"""A task from sites' data, which the server never sees: the same choices, made from sums."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from tff_jax.data._dataset import from_arrays
from tff_jax.data._remote import Forms, Json, Remote
from tff_jax.data._splits import VERSION
from tff_jax.data.readers import base
from tff_jax.data.readers.base import Options
from tff_jax.data.tasks import preparation, summary
from tff_jax.data.tasks.at_sites.pooled import FederatedStatistics
from tff_jax.data.tasks.at_sites.questions import Panel
from tff_jax.data.tasks.columns import inputs, labels, people, roles, spellings
from tff_jax.data.tasks.encoding import Encoder, Encoding, Entry
from tff_jax.data.tasks.findings import SOME, Holdout, Report, Study, TaskOptions
from tff_jax.data.tasks.preparation import Prepared

OTHER = "other"  # The category of all the rare texts.
WITHHELD = "too few people or sites"  # Why a column is left out.

_SITES_OWN = "client_column encoding decimal delimiter header missing".split()


def prepare(
    sites: Sequence[str], options: Options, wishes: TaskOptions, split: str | None, test: Any
) -> tuple[Prepared, Options]:
    """The options get what the sites' own show, for reading new data in their way."""
    given = {name: getattr(options, name) for name in _SITES_OWN} | {"split": split}
    for name, value in (given | {"test_source": None if test is None else True}).items():
        if value not in (None, (), []):
            raise ValueError(f"Each site says how its own files are read. Leave {name}= out.")
    if wishes.min_people is not None:
        raise ValueError("Each site sets its own --min-people. Leave that out at the server.")
    if wishes.version != VERSION:
        raise ValueError(
            "No run of version 1 had sites. Use another folder, or leave version= out."
        )
    reading = reading_of(options, wishes)
    panel = Panel(sites)
    facts = FederatedStatistics(panel, reading)
    try:
        options = _as_at_sites(options, facts)
        study, encoding = studied(facts, options, wishes)
    except ValueError as error:
        raise ValueError(f"Can't train on the sites' data. {error}") from None
    with_own_test = sum(holders for _, holders in facts.said["own_test"])
    if with_own_test < len(panel.sites):
        study.report.holdout = Holdout(wishes.seed, wishes.test_fraction)
    recipe = {
        "reading": reading,
        "encoding": _to_send(encoding, study),
        "rules": list(panel.rules),
        "splits": [],
        "part": "train",
    }
    train = Remote(panel.sites, _features(encoding, facts.train.features), recipe, study.leaks)
    held = test_set(train, facts.sizes[1] > 0)
    return Prepared(train, held, encoding, study.report, study.leaks), options


def reading_of(options: Options, wishes: TaskOptions) -> Json:
    """How each site is to choose its columns and to divide its rows."""
    reading = {
        "label": None if options.label_column is None else str(options.label_column),
        "ignore": list(map(str, options.ignore_columns)),
        "text": list(map(str, options.text_columns)),
        "categories": {str(n): list(map(str, x)) for n, x in (wishes.categories or {}).items()},
        "test_fraction": float(wishes.test_fraction),
        "seed": wishes.seed,
        "needs_label": bool(wishes.needs_label),
    }
    if options.person_column is not None and not people.is_none(options.person_column, options):
        reading["person"] = str(options.person_column)
    return reading


def test_set(train: Remote, has_examples: bool) -> Remote:
    held = train.changed(recipe=train.recipe | {"part": "test"})
    return held if has_examples else held.select(())


def _as_at_sites(options: Options, facts: FederatedStatistics) -> Options:
    known = options.known
    said = facts.said
    everyone = len(facts.panel.sites)
    named = [name for name, _ in said["named"]]
    for name in map(str, [*options.ignore_columns, *options.text_columns]):
        if name not in named:
            base.find(name, facts.train.features)
    known.names |= {base.key(name): name for name in [*named, *facts.train.features]}
    known.features |= dict.fromkeys(facts.train.features if said["table"] else ())
    known.order = next((order for order, holders in said["order"] if holders == everyone), [])
    known.has_colours = max((has for has, _ in said["colours"]), default=None)
    header = next((has for has, holders in said["header"] if holders == everyone), None)
    return dataclasses.replace(options, header=header, missing=[x for x, _ in said["missing"]])


def studied(
    facts: FederatedStatistics, options: Options, wishes: TaskOptions
) -> tuple[Study, Encoding]:
    """Asks the sites the rest, and chooses the encoding."""
    study = Study(facts, wishes, options.known, Report(fewest=facts.panel.rules.people))
    label = facts.label()
    weight = preparation.weight_column(study, options.known)
    named = options.among([options.person_column], study.train.features)
    study.report.left_out |= dict.fromkeys(named, roles.THE_PERSON)
    names = inputs.names(study, [label, weight, *named])
    declared = set(study.categories)
    facts.measure(study, names, label)
    _check_declared(study, facts, declared)
    if label:
        _check_label(study, facts, label)
    _count_rows(study, facts)
    study.report.left_out |= {name: WITHHELD for name in names if name in facts.withheld}
    names = [name for name in names if name not in facts.withheld]
    for name in filter(facts.lacking.get, names):
        study.note(
            f"{facts.lacking[name]} of the sites lack {name!r}, so its cells count as empty."
        )
    entries = inputs.entries(study, names)
    preparation.check_some_left(entries, study.report)
    for entry in entries:
        name = entry["column"]
        if name in facts.marks and name not in declared and facts.marks[name].others:
            _add_other(entry)
    meaning, classes = labels.learn(study, label, False) if label else (None, None)
    study.check_all_used()
    preparation.note_left_out(study.report, options.known)
    return study, Encoding(entries, meaning, classes, weight=weight)


def _check_declared(study: Study, facts: FederatedStatistics, declared: set[str]) -> None:
    """A rare value may be missing from the user's list, since they can't know of it."""
    for name, marks in facts.marks.items():
        if name in declared and marks.common_others:
            raise ValueError(
                f"At {marks.common_others} of the sites, the column {name!r} has a value that is "
                "none of its categories. Add it to those."
            )
        if name in declared and marks.others and name != facts.label():
            study.note(
                f"Rare values in {name!r} that aren't listed count as none of its categories."
            )


def _check_label(study: Study, facts: FederatedStatistics, label: str) -> None:
    rules = facts.panel.rules
    if label in facts.marks:
        is_too_few = label not in study.categories and len(facts.counts(label)) < 2
        if is_too_few or facts.marks[label].mostly_others:
            raise ValueError(
                f"Too many labels in {label!r} are rare: a label needs {rules.people} people at "
                f"each of {rules.sites_of_a_text} sites, spelled alike. List all the classes in "
                "--categories; or if the label is a quantity, say so with --regression."
                + _how_people_count(study)
            )
    elif label in facts.withheld and study.wishes.standardize and facts.sizes[0]:
        raise ValueError(
            f"The sites withhold the mean of {label!r}, which has {facts.panel.too_few()}. Give "
            "it a --range."
        )
    elif facts.is_quantity and not (study.wishes.regression or label in study.ranges):
        labels.note_quantity(study, label)


def _count_rows(study: Study, facts: FederatedStatistics) -> None:
    """A count that the sites withhold is known only not to be zero."""
    report = study.report
    rows = facts.rows
    if rows["training_rows"] is None:
        raise ValueError(
            f"The training rows have {facts.panel.too_few()}. Add sites, or lower --min-people or "
            f"--min-sites at each site.{_how_people_count(study)}"
        )
    if rows["test_rows"] is None and study.wishes.test_fraction:
        study.note(f"There is no test set, since it would have {facts.panel.too_few()}.")
    report.sizes = facts.sizes
    counts = {name: SOME if count is None else count for name, count in rows.items()}
    report.unlabelled = counts["rows_without_a_label"]
    report.rare = counts["rows_with_a_rare_label"]
    if report.rare:
        rules = facts.panel.rules
        study.note(
            f"Rows with a rare label are left out: {summary.count(report.rare, report)}. A label "
            f"needs {rules.people} people at each of {rules.sites_of_a_text} sites, or a place in "
            "--categories."
        )


def _how_people_count(study: Study) -> str:
    """For an error, since a column that was wrongly taken for the person leaves too few people."""
    names = [name for name, why in study.report.left_out.items() if why == roles.THE_PERSON]
    if not names:
        return ""
    return f" People are told apart by {names[0]!r}; if that is wrong, give --person-column."


def _add_other(entry: Entry) -> None:
    """A column may have such a category already."""
    if spellings.Places(entry["categories"])[OTHER] < 0:
        entry["categories"] = sorted([*entry["categories"], OTHER])
    entry["other"] = entry["categories"][spellings.Places(entry["categories"])[OTHER]]


def _to_send(encoding: Encoding, study: Study) -> Json:
    """Without the means that fill no cell, which a private run must keep from the sites."""
    filled = study.report.filled
    entries = [
        {key: x for key, x in entry.items() if key != "fill" or entry["column"] in filled}
        for entry in encoding.inputs
    ]
    for entry in entries:
        if "fill" in entry and not entry.get("indicator"):  # Only test rows have gaps.
            study.leaks.append(inputs.filling_leak(entry["column"]))
    same = {name: getattr(encoding, name) for name in ("label", "classes", "weight")}
    return {"inputs": entries, **same}


def _features(encoding: Encoding, raw: Forms) -> Forms:
    """Those of the encoded examples, found by encoding none."""
    nothing = from_arrays(
        {name: np.zeros((0, *shape), dtype) for name, (dtype, shape) in raw.items()}
    )
    return Encoder(encoding, lambda note: None).apply(nothing).features
