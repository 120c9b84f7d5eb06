"""Loads a dataset ready for supervised training."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tff_jax._language.running.sites import SitesContext
from tff_jax._support import checks
from tff_jax.data._dataset import FederatedData, rows_of, without_empty
from tff_jax.data._splits import VERSION
from tff_jax.data.readers import files
from tff_jax.data.readers.base import Column, Options
from tff_jax.data.readers.files import Files, Readable
from tff_jax.data.tasks import builtin, preparation
from tff_jax.data.tasks.at_sites import simulated, survey
from tff_jax.data.tasks.columns import people
from tff_jax.data.tasks.encoding import Encoder, Encoding, Entry
from tff_jax.data.tasks.findings import Report, TaskOptions
from tff_jax.data.tasks.preparation import Splits
from tff_jax_proto.sites.circles import MOST_PEOPLE


class Details(NamedTuple):
    """What else `load` knows of a task."""

    encoding: Encoding
    report: Report
    options: Options


@dataclasses.dataclass(frozen=True)
class Task:
    """A dataset that is ready for a model, and how it was made from its source's columns.

    Attributes:
        train: Clients whose examples have the features `x` and `y`.
        test: The examples held out, in the same form.
        classes: What each value of `y` stands for; `None` for regression.
        vocabulary: What each value of `x` stands for, if that is text.
        inputs: The columns that make up `x`, with their scales or categories.
    """

    train: FederatedData
    test: FederatedData
    classes: list[Any] | None
    vocabulary: list[str] | None
    inputs: list[Entry]
    _details: Details | None = dataclasses.field(default=None, repr=False, compare=False)


def is_table(task: Task) -> bool:
    """Whether `x` is a table's columns, in a task that didn't begin in version 1."""
    encoding, _, options = details_of(task)
    if encoding.processor:
        return False
    is_flat = len(task.train.features["x"][1]) == 1 and not encoding.vocabulary
    has_scalars = any(entry.keys() & {"mean", "fill", "categories"} for entry in encoding.inputs)
    return options.version > 1 and is_flat and has_scalars


def details_of(task: Task) -> Details:
    if task._details is None:  # It was put together by hand.
        encoding = Encoding(task.inputs, None, task.classes, task.vocabulary)
        return Details(encoding, Report(), Options())
    return task._details


def load(
    source: Readable,
    *,
    client_column: Column | None = None,
    label_column: Column | None = None,
    ignore_columns: Sequence[Column] = (),
    text_columns: Sequence[Column] = (),
    encoding: str | None = None,
    decimal: str | None = None,
    split: str | None = None,
    test_source: Readable | None = None,
    test_fraction: float = 0.2,
    standardize: bool = True,
    regression: bool = False,
    seed: int = 0,
    weight_column: Column | None = None,
    categories: Mapping[Any, Sequence[str | int]] | None = None,
    version: int = VERSION,
    delimiter: str | None = None,
    header: bool | None = None,
    missing: Sequence[str | float] = (),
    ranges: Mapping[Any, Sequence[float]] | None = None,
    needs_label: bool = True,
    person_column: Column | None = None,
    min_people: int | None = None,
) -> Task:
    """Reads a dataset, holds out a test set, and encodes both as inputs `x` and labels `y`.

    Labels become 0, 1, ... in sorted order, pixels are scaled to 0..1, and a table's columns are
    joined into one vector, in which text is one-hot. A missing number gets the training set's mean
    and an indicator. Ids, dates and rows without a label are left out, with a warning. `describe`
    shows what became of each column.

    Args:
        source: What `read` takes, or "digits", "synthetic", "mnist", "fashion-mnist",
            "federated-emnist" or "cifar-100"; or a context of sites, which keep their examples.
        label_column: By default, one with a name such as `label`, `target` or `y`. Any column may
            be given by its position, from 0, or -1 for the last.
        client_column: Of a table or an .npz. By default, one with a name such as `client_id`.
        person_column: Whose each row is, where a person has several. By default, an id whose
            values repeat, such as `patient_id`. With "none", each row is another person's.
        ignore_columns: Those to leave unread.
        text_columns: Those of a table to keep as text though they look like numbers.
        encoding: Of a text file that is neither Unicode nor Windows-1252.
        decimal: "." or ",", for a CSV whose numbers don't show which it uses.
        delimiter: The character between a CSV's columns. A space stands for any run of them.
        header: Whether a row names the columns. Without one they are "0", "1" and so on.
        missing: What else stands for no value in a table, such as -999 or "not done".
        split: The training split, where there are several.
        test_source: The test set, if `source` has none.
        test_fraction: Of each client's examples, to hold out if there is no test set at all.
        standardize: Give a table's columns the mean 0 and the variance 1 over the training set.
            The built-in models do that with a regression's target, while `y` keeps its units.
            Those statistics are exact, so for a private run turn it off and give `ranges`.
        ranges: For columns of numbers, a public (low, high) that is scaled to -1..1. An input is
            clipped to it, and its missing values get the middle.
        regression: Treat whole-number labels as quantities, however few they are.
        needs_label: If false, as for k-means, data without labels gives a task without `y`.
        seed: Of the examples held out, and of the synthetic data.
        weight_column: How much each example counts. It becomes the feature `example_weight`.
        categories: For columns of text or of labels, all the values that they may have. Otherwise
            those are found in the data, which a private run refuses.
        min_people: Treats each client as a real site, which discloses a text, a mean or a count
            only if so many people have it. Sites take 5 by default.
        version: 1 splits and encodes as a run stored in that version of the format began.

    Returns:
        The `Task`.

    Example:
        >>> from tff_jax import data
        >>> data.load("digits").test
        FederatedData(1 clients, 359 examples of x float32[8, 8], y int32)
    """
    checks.number("test_fraction", test_fraction, "[0, 1)")
    checks.integer("version", version, 1, VERSION)
    options = Options(
        client_column=client_column,
        label_column=label_column,
        ignore_columns=ignore_columns,
        text_columns=text_columns,
        encoding=encoding,
        decimal=decimal,
        delimiter=delimiter,
        header=header,
        missing=missing,
        version=version,
        person_column=person_column,
    )
    meaning = weight_column, categories, ranges, needs_label, version
    wishes = TaskOptions(test_fraction, standardize, regression, checks.seed(seed), *meaning)
    if min_people is not None:
        wishes = wishes._replace(
            min_people=checks.integer("min_people", min_people, 1, MOST_PEOPLE)
        )
    return task_of(source, options, wishes, split, test_source)


def task_of(
    source: Readable,
    options: Options,
    wishes: TaskOptions,
    split: str | None,
    test: Readable | None,
) -> Task:
    if isinstance(source, SitesContext):
        with source:
            surveyed, options = survey.prepare(source.names, options, wishes, split, test)
        files.tell(options.known)
        return assembled(*surveyed[:2], Details(surveyed.encoding, surveyed.report, options))
    splits = read_splits(source, options, split, wishes.seed, test)
    try:
        if wishes.min_people is None:
            prepared = preparation.prepare(splits, options, wishes)
        else:
            prepared = simulated.prepare(splits, options, wishes, wishes.min_people)
        train, held, chosen, report, leaks = prepared
        if _builtin_name(source):  # Its classes and its scales are public.
            leaks = []
        encoder = Encoder(chosen, options.known.note)
        train, held = (_leaking(encoder.apply(data), leaks) for data in (train, held))
    except ValueError as error:
        raise ValueError(f"Can't train on {files.title(source)}. {error}") from None
    files.tell(options.known)
    return assembled(train, held, Details(chosen, report, options))


def assembled(train: FederatedData, test: FederatedData, details: Details) -> Task:
    chosen = details.encoding
    return Task(train, test, chosen.classes, chosen.vocabulary, chosen.inputs, details)


def _leaking(data: FederatedData, leaks: list[str]) -> FederatedData:
    return without_empty(FederatedData(data.ids, data.sizes, rows_of(data).leaking(*leaks)))


def _builtin_name(source: Readable) -> str | None:
    name = source.lower().replace("_", "-") if isinstance(source, str) else ""
    return name if name.partition(":")[0] in builtin.NAMES and not Path(source).exists() else None


def opened(source: Readable, options: Options, seed: int) -> Files | FederatedData:
    """A dataset's files, or the data itself if it is built in."""
    if name := _builtin_name(source):
        if name == "digits":
            return builtin.digits()
        if name.startswith("synthetic"):
            return builtin.synthetic(name, seed)
        if name in builtin.DOWNLOADS:
            return builtin.downloaded(name, options)
    if isinstance(source, str | os.PathLike) and not Path(source).expanduser().exists():
        raise FileNotFoundError(
            f"There is no file or folder {str(source)!r}, and the built-in datasets are "
            f"{', '.join(builtin.NAMES)}."
        )
    return Files(source, options)


def read_splits(
    source: Readable,
    options: Options,
    split: str | None,
    seed: int,
    test: Readable | None = None,
    is_one_site: bool = False,
) -> Splits:
    def read(origin: Readable, found: Files, split: str | None) -> FederatedData:
        def reread(others: Options) -> FederatedData:
            return Files(origin, others).read(split)

        return people.identified(found.read(split), options, reread, is_one_site)

    found, testing = opened(source, options, seed), None
    if isinstance(found, Files):
        training = found.training_split() if split is None else split
        train = read(source, found, training)
        testing = found.test_split(training)
    else:
        train = found
    if test is not None:
        others = Files(test, options)
        own = read(test, others, "test" if "test" in others.splits else None)
        return Splits(train, own, files.title(test), is_demanded=True)
    if not isinstance(found, Files) or testing is None:
        return Splits(train, None)
    unused = "".join(
        f"; {name!r} is unused" for name in found.splits if name not in (training, testing)
    )
    return Splits(train, read(source, found, testing), f"the split {testing!r}{unused}")
