"""Loads a dataset ready for supervised training."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tff_jax._support import checks
from tff_jax.data._dataset import FederatedData, without_empty
from tff_jax.data._splits import VERSION
from tff_jax.data.readers.base import Options
from tff_jax.data.readers.formats import Files
from tff_jax.data.tasks import builtin, encoders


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
    inputs: list[encoders.Input]


def load(
    source: str | os.PathLike[str],
    *,
    client_column: str | None = None,
    label_column: str | None = None,
    ignore_columns: Sequence[str] = (),
    text_columns: Sequence[str] = (),
    encoding: str | None = None,
    decimal: str | None = None,
    split: str | None = None,
    test_source: str | os.PathLike[str] | None = None,
    test_fraction: float = 0.2,
    standardize: bool = True,
    regression: bool = False,
    seed: int = 0,
    weight_column: str | None = None,
    categories: Mapping[str, Sequence[str | int]] | None = None,
    version: int = VERSION,
) -> Task:
    """Reads a dataset, holds out a test set, and encodes both as inputs `x` and labels `y`.

    Labels become 0, 1, ... in sorted order, bytes are scaled to 0..1, and a table's columns are
    joined into one vector, in which text is one-hot. Clients without examples are left out.

    Args:
        source: A path that `read` takes, or "digits", "synthetic", "mnist" or "fashion-mnist".
        label_column: By default, one with a name such as `label`, `target` or `y`.
        client_column: Of a table or an .npz. By default, one with a name such as `client_id`.
        ignore_columns: Those to leave unread.
        text_columns: Those of a CSV to keep as text though they look like numbers.
        encoding: Of a text file that is neither Unicode nor Windows-1252.
        decimal: "." or ",", for a CSV whose numbers don't show which it uses.
        split: The training split, where there are several.
        test_source: The test set, if `source` has none.
        test_fraction: Of each client's examples, to hold out if there is no test set at all.
        standardize: Give a table's columns the mean 0 and the variance 1 over the training set.
            Those statistics are exact, so turn it off for a private run.
        regression: Treat whole-number labels as quantities. Fractions always are.
        seed: Of the examples held out, and of the synthetic data.
        weight_column: How much each example counts. It becomes the feature `example_weight`.
        categories: For columns of text or of labels, all the values that they may have. Otherwise
            those are found in the data, which a private run's guarantee doesn't cover.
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
    options = Options(client_column, label_column, ignore_columns, text_columns, encoding, decimal)
    train, test = read_splits(source, options, split, checks.seed(seed))
    if test_source is not None:
        files = Files(test_source, options)
        test = files.read("test" if "test" in files.splits else None)
    if test is None:
        train, test = train.split_examples(test_fraction, seed, version=version)
    if not train.sizes.any():
        raise ValueError(f"No examples of {source} are left to train on. Lower the test fraction.")
    try:
        roles = label_column, weight_column, categories or {}, standardize, regression, version
        encoder = encoders.Encoder(train, test, encoders.Roles(*roles))
        train, test = (without_empty(encoder.apply(data)) for data in (train, test))
    except ValueError as error:
        raise ValueError(f"Can't train on {source}. {error}") from None
    return Task(train, test, encoder.classes, encoder.vocabulary, encoder.inputs)


def read_splits(
    source: str | os.PathLike[str], options: Options, split: str | None, seed: int
) -> tuple[FederatedData, FederatedData | None]:
    name = source.lower().replace("_", "-") if isinstance(source, str) else ""
    if name.partition(":")[0] in builtin.NAMES and not Path(source).exists():
        if name == "digits":
            return builtin.digits(), None
        if name.startswith("synthetic"):
            return builtin.synthetic(name, seed), None
        source = builtin.fetch(name) if name in builtin.DOWNLOADS else source
    if not Path(source).expanduser().exists():
        raise FileNotFoundError(
            f"There is no file or folder {str(source)!r}, and the built-in datasets are "
            f"{', '.join(builtin.NAMES)}."
        )
    files = Files(source, options)
    training = files.training_split() if split is None else split
    train, testing = files.read(training), files.test_split(training)
    return train, None if testing is None else files.read(testing)
