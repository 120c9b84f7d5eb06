"""From the splits of a source, as they were read, to a training set, a test set and an encoding."""

import hashlib
from typing import NamedTuple

from tff_jax._support import checks
from tff_jax.data._dataset import FederatedData, rows_of
from tff_jax.data.readers import base
from tff_jax.data.readers.base import Known, Options
from tff_jax.data.tasks import pretrained, summary
from tff_jax.data.tasks.columns import inputs, labels, people, roles
from tff_jax.data.tasks.columns.facts import ColumnStatistics
from tff_jax.data.tasks.encoding import Encoding, Entry
from tff_jax.data.tasks.findings import Holdout, Report, Study, TaskOptions

_SAMPLED_ROWS = 100


class Splits(NamedTuple):
    train: FederatedData
    test: FederatedData | None
    origin: str = ""  # Of the test set, in words.
    is_demanded: bool = False  # The caller named the test set.


class Prepared(NamedTuple):
    train: FederatedData
    test: FederatedData
    encoding: Encoding
    report: Report
    leaks: list[str]


class Division(NamedTuple):
    """The labelled examples, in a training and a test set."""

    study: Study
    label: str | None
    named: str | None  # The label's column, even if it goes unused.
    has_own_test: bool


def prepare(splits: Splits, options: Options, wishes: TaskOptions) -> Prepared:
    study, label, named, has_own_test = divide(splits, options, wishes)
    known, train, test, report = options.known, study.train, study.test, study.report
    weight = weight_column(study, known)
    person = report.person if options.person_column is not None else None
    if person in train.features:
        report.left_out[str(person)] = roles.THE_PERSON
    # Such a test set may spell its labels in its own way.
    is_apart = has_own_test and (splits.is_demanded or study.is_table)
    if wishes.processor:
        texts = options.among(options.text_columns, train.features)
        encoding = pretrained.encoding(study, texts, label, weight, is_apart)
    else:
        names = inputs.names(study, [named, weight, person])
        encoding = encoding_of(study, names, label, weight, is_apart)
    study.check_all_used()
    if has_own_test:
        check_columns(encoding, test, known, "The test set")
    if not wishes.processor:
        note_left_out(report, known)
    return Prepared(train, test, encoding, report, study.leaks)


def divide(splits: Splits, options: Options, wishes: TaskOptions) -> Division:
    known, report = options.known, Report(options.known.client, splits.origin)
    report.person = people.column_of(splits.train)
    given = None if options.label_column is None else known.named(options.label_column)
    label = named = base.label_column(given, splits.train.features)
    if label is None and wishes.needs_label and not wishes.processor:
        raise ValueError(f"Name its label column. {checks.choices('', splits.train.features)}")
    train, test = splits.train, splits.test
    if label and wishes.version > 1:
        kept = _labelled(splits, label, wishes, known, report)
        if wishes.needs_label or not report.unlabelled:
            train, test = kept
        else:
            report.left_out[label] = "a label with gaps"
            label, report.unlabelled = None, 0
    has_own_test = test is not None
    if test is None:
        report.holdout = Holdout(wishes.seed, wishes.test_fraction, _sample_digest(train))
        train, test = train.split_examples(
            wishes.test_fraction, wishes.seed, version=wishes.version
        )
        report.test = f"{wishes.test_fraction:.0%} of the examples, held out"
    if not train.sizes.any():
        raise ValueError("No examples are left to train on. Lower the test fraction.")
    return Division(
        Study(ColumnStatistics(train, test), wishes, known, report), label, named, has_own_test
    )


def _sample_digest(data: FederatedData) -> str:
    """Recognizes a source under any name, by its size and some of its rows."""
    rows = rows_of(data).as_stored()
    count = len(rows.numbers)
    digest = hashlib.sha256(str(count).encode())
    for values in rows.at(slice(None, None, count // _SAMPLED_ROWS + 1)).read().values():
        is_text = values.dtype == object
        digest.update(ascii(values.tolist()).encode() if is_text else values.tobytes())
    return digest.hexdigest()[:16]


def weight_column(study: Study, known: Known) -> str | None:
    given = study.wishes.weight_column
    return None if given is None else base.find(known.named(given), study.train.features)


def _labelled(
    splits: Splits, label: str, wishes: TaskOptions, known: Known, report: Report
) -> tuple[FederatedData, FederatedData | None]:
    declared = [
        x for n, x in (wishes.categories or {}).items() if base.match(known.named(n), [label])
    ]
    gaps = labels.gaps(splits.train, label, *declared[:1])
    train, test = labels.labelled(splits.train, label, gaps), splits.test
    if not train.sizes.any():
        raise ValueError(f"No row has a label in {label!r}. Choose another label column.")
    if test is not None and label in test.features:
        test = labels.labelled(test, label, gaps)
    if test is not None and labels.are_withheld(train, test, label):
        if splits.is_demanded:
            raise ValueError(f"The test set has no labels in {label!r}. Use it with predict.")
        known.note("The test split has no labels, so a part of the training split is held out.")
        test = None
    for before, after in (splits.train, train), (splits.test, test):
        if before is not None and after is not None:
            report.unlabelled += int(before.sizes.sum() - after.sizes.sum())
    if report.unlabelled and wishes.needs_label:
        lost = [
            id for id, *n in zip(train.ids, splits.train.sizes, train.sizes) if n[0] and not n[1]
        ]
        clients = f" That is all of {', '.join(map(repr, lost[:5]))}." if lost else ""
        known.note(
            f"Rows without a label in {label!r} are left out: {report.unlabelled:,}.{clients}"
        )
    return train, test


def encoding_of(
    study: Study, names: list[str], label: str | None, weight: str | None, is_apart: bool
) -> Encoding:
    for name in [*names, *filter(None, [label])]:
        if _form(study.test, name) != _form(study.train, name):
            raise ValueError(
                f"The feature {name!r} is {_form(study.train, name)} in the training set and "
                f"{_form(study.test, name)} in the test set."
            )
    entries: list[Entry] = [{"column": name} for name in names]
    vocabulary, length, is_each_labelled = None, 0, False
    if len(names) == 1 and study.train.features[names[0]] == (object, ()):
        vocabulary, length, is_each_labelled = inputs.characters(study, names[0], label)
    else:
        entries = inputs.entries(study, names)
    check_some_left(entries, study.report)
    entry, classes = ({"column": label}, vocabulary) if is_each_labelled else (None, None)
    if label and not is_each_labelled:
        entry, classes = labels.learn(study, label, is_apart)
    return Encoding(entries, entry, classes, vocabulary, length, weight)


def check_some_left(entries: list[Entry], report: Report) -> None:
    if not entries:
        raise ValueError(
            f"No column is left to be an input: {_listed(report.left_out)}. To make one an input, "
            "give it a --range or --categories."
        )


def _form(data: FederatedData, name: str) -> str:
    if name not in data.features:
        return "missing"
    dtype, shape = data.features[name]
    return f"{'text' if dtype == object else 'numbers'} of the shape {list(shape)}"


def check_columns(encoding: Encoding, data: FederatedData, known: Known, title: str) -> None:
    """The data last read may lack a column only if the model has learned to do without it."""
    for entry in encoding.inputs:
        name = entry["column"]
        may_lack = entry.get("indicator") or "" in entry.get("categories", ())
        if name not in data.features or (
            known.present and name not in known.present and not may_lack
        ):
            raise ValueError(
                f"{title} has no column {name!r}, which the model needs. Add it, with empty cells "
                "if its values are unknown."
            )
        if known.present and name not in known.present:
            known.note(f"{title} has no column {name!r}, so its cells count as empty.")


def _listed(left_out: dict[str, str]) -> str:
    return summary.some((f"{name!r} ({why})" for name, why in left_out.items()), 10)


def note_left_out(report: Report, known: Known) -> None:
    expected = "unused", roles.THE_PERSON
    if surprising := {name: why for name, why in report.left_out.items() if why not in expected}:
        known.note(
            f"These columns are no inputs: {_listed(surprising)}. To make one an input, give it a "
            "--range or --categories; to leave it out without this warning, use --ignore-column."
        )
