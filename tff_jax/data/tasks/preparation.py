"""Makes a training set and a test set of a source's splits, and chooses their encoding."""

from typing import NamedTuple

from tff_jax._support import checks
from tff_jax.data._dataset import FederatedData
from tff_jax.data.readers import base
from tff_jax.data.readers.base import Known, Options
from tff_jax.data.tasks import kinds, origins
from tff_jax.data.tasks.columns import inputs, labels, people, roles
from tff_jax.data.tasks.columns.statistics import ColumnStatistics
from tff_jax.data.tasks.encoding import Encoding
from tff_jax.data.tasks.findings import FitState, Holdout, Report, TaskOptions
from tff_jax.data.tasks.kinds.kind import Problem
from tff_jax.data.tasks.sources import Splits


class Prepared(NamedTuple):
    """Two sets that still have their source's columns, and the encoding that they are to get."""

    train: FederatedData
    test: FederatedData
    encoding: Encoding
    report: Report
    leaks: list[str]  # What the encoding took from the data, which privacy would not cover.


class Division(NamedTuple):
    """The labelled examples, in a training and a test set."""

    fit_state: FitState
    label: str | None  # The column of labels, if the task uses one.
    label_column: str | None  # The column of labels, even if it goes unused.
    has_own_test: bool


def prepare(splits: Splits, options: Options, task_options: TaskOptions) -> Prepared:
    """Holds out a test set, finds the kind of task, and has that kind fit an encoding."""
    division = divide(splits, options, task_options)
    fit_state = division.fit_state
    report = fit_state.report
    weight = weight_column(fit_state, options.known)
    person = report.person if options.person_column is not None else None
    if person in fit_state.train.features:
        report.left_out[str(person)] = roles.THE_PERSON
    problem = Problem(
        fit_state=fit_state,
        label=division.label,
        weight=weight,
        taken=[division.label_column, weight, person],
        texts=options.among(options.text_columns, fit_state.train.features),
        is_test_apart=division.has_own_test and (splits.is_test_given or fit_state.is_table),
    )
    encoding = kinds.fit(problem)
    fit_state.check_all_used()
    if division.has_own_test:
        check_columns(encoding, fit_state.test, options.known, "The test set")
    if not task_options.processor:  # A pretrained model is expected to leave most columns out.
        note_left_out(report, options.known)
    return Prepared(fit_state.train, fit_state.test, encoding, report, fit_state.leaks)


def divide(splits: Splits, options: Options, task_options: TaskOptions) -> Division:
    """Finds the labels, leaves out the rows that have none, and holds out a test set."""
    known = options.known
    report = Report(client=known.client, test=splits.origin, person=people.column_of(splits.train))
    given = None if options.label_column is None else known.named(options.label_column)
    label_column = base.label_column(given, splits.train.features)
    if label_column is None and task_options.needs_label and not task_options.processor:
        raise ValueError(f"Name its label column. {checks.choices('', splits.train.features)}")

    label = label_column
    if label:
        labelled = _labelled(splits, label, task_options, known)
        unlabelled = _rows_lost(splits, labelled)
        if unlabelled and not task_options.needs_label:
            # The rows then matter more than their labels.
            report.left_out[label] = "a label with gaps"
            label = None
        else:
            if unlabelled:
                _note_unlabelled(splits.train, labelled.train, label, unlabelled, known)
            report.unlabelled = unlabelled
            splits = labelled

    if splits.test is None:
        source = origins.sample_digest(splits.train)
        report.holdout = Holdout(task_options.seed, task_options.test_fraction, source)
        report.test = f"{task_options.test_fraction:.0%} of the examples, held out"
        train, test = splits.train.split_examples(task_options.test_fraction, task_options.seed)
    else:
        train = splits.train
        test = splits.test
    if not train.sizes.any():
        raise ValueError("No examples are left to train on. Lower the test fraction.")
    fit_state = FitState(ColumnStatistics(train, test), task_options, known, report)
    return Division(fit_state, label, label_column, has_own_test=splits.test is not None)


def weight_column(fit_state: FitState, known: Known) -> str | None:
    """Returns the name of the column that the caller gave for the examples' weights."""
    given = fit_state.task_options.weight_column
    if given is None:
        return None
    return base.find(known.named(given), fit_state.train.features)


def _labelled(splits: Splits, label: str, task_options: TaskOptions, known: Known) -> Splits:
    """Returns the splits without the rows that have no label, or a test split that has none."""
    declared = [
        categories
        for column, categories in (task_options.categories or {}).items()
        if base.match(known.named(column), [label])
    ]
    gaps = labels.gaps(splits.train, label, declared[0] if declared else ())
    train = labels.labelled(splits.train, label, gaps)
    if not train.sizes.any():
        raise ValueError(f"No row has a label in {label!r}. Choose another label column.")
    test = splits.test
    if test is not None and label in test.features:
        test = labels.labelled(test, label, gaps)
    if test is not None and labels.are_withheld(train, test, label):
        if splits.is_test_given:
            raise ValueError(f"The test set has no labels in {label!r}. Use it with predict.")
        known.note("The test split has no labels, so a part of the training split is held out.")
        test = None
    return splits._replace(train=train, test=test)


def _rows_lost(before: Splits, after: Splits) -> int:
    """Counts the rows that were left out of the splits that are still in use."""
    lost = before.train.sizes.sum() - after.train.sizes.sum()
    if before.test is not None and after.test is not None:
        lost += before.test.sizes.sum() - after.test.sizes.sum()
    return int(lost)


def _note_unlabelled(
    before: FederatedData, after: FederatedData, label: str, count: int, known: Known
) -> None:
    text = f"Rows without a label in {label!r} are left out: {count:,}."
    sizes = zip(before.ids, before.sizes, after.sizes)
    emptied = [client for client, had, has in sizes if had and not has]
    if emptied:
        text += f" That is all of {', '.join(map(repr, emptied[:5]))}."
    known.note(text)


def check_columns(encoding: Encoding, data: FederatedData, known: Known, title: str) -> None:
    """Refuses the data last read if it lacks a column that the model can't do without."""
    for entry in encoding.inputs:
        name = entry["column"]
        # Another split's column is read as empty cells.
        is_absent = bool(known.present) and name not in known.present
        may_be_empty = entry.get("indicator") or "" in entry.get("categories", ())
        if name not in data.features or (is_absent and not may_be_empty):
            raise ValueError(
                f"{title} has no column {name!r}, which the model needs. Add it, with empty cells "
                "if its values are unknown."
            )
        if is_absent:
            known.note(f"{title} has no column {name!r}, so its cells count as empty.")


def note_left_out(report: Report, known: Known) -> None:
    """Warns of the columns that the user may have expected to be inputs."""
    expected = "unused", roles.THE_PERSON
    surprising = {name: why for name, why in report.left_out.items() if why not in expected}
    if surprising:
        known.note(
            f"These columns are no inputs: {inputs.with_reasons(surprising)}. To make one an "
            "input, give it a --range or --categories; to leave it out without this warning, use "
            "--ignore-column."
        )
