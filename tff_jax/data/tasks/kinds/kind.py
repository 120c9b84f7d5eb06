"""The record of a kind of task, and what its functions take and give."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from tff_jax._support.aliases import Native, Tree
from tff_jax.data._dataset import FederatedData
from tff_jax.data._table import Rows
from tff_jax.data.tasks.columns import inputs, labels
from tff_jax.data.tasks.encoding import Encoding, Entry
from tff_jax.data.tasks.findings import FitState
from tff_jax.data.tasks.kinds import decoding
from tff_jax.data.tasks.kinds.decoding import Columns, Outputs
from tff_jax.data.tasks.processors import Note
from tff_jax.data.tasks.task import Task

Model = Any  # A `learning.Model`, which this layer passes on without importing it.


@dataclasses.dataclass
class Problem:
    """The data that a kind fits an encoding to, and the columns that have a role already.

    Attributes:
        fit_state: The training and test sets, their statistics and the caller's options.
        label: The column of labels, if there is one.
        weight: The column of the examples' weights, if there is one.
        taken: The columns that can't be inputs, with that of the labels first.
        texts: The columns that the caller named as text.
        is_test_apart: Whether the test set is another file, which may spell its labels otherwise.
    """

    fit_state: FitState
    label: str | None
    weight: str | None
    taken: list[str | None]
    texts: list[str]
    is_test_apart: bool

    @functools.cached_property
    def inputs(self) -> list[str]:
        """The columns that would be inputs. The report says why any other is left out."""
        names = inputs.names(self.fit_state, self.taken)
        for name in [*names, *filter(None, [self.label])]:
            in_training = _form(self.fit_state.train, name)
            in_test = _form(self.fit_state.test, name)
            if in_training != in_test:
                raise ValueError(
                    f"The feature {name!r} is {in_training} in the training set and {in_test} in "
                    "the test set."
                )
        return names

    def fit_labels(self) -> tuple[Entry | None, list[Any] | None]:
        """Returns the labels' entry and their classes. A quantity has no classes."""
        if not self.label:
            return None, None
        return labels.learn(self.fit_state, self.label, self.is_test_apart)


def _form(data: FederatedData, name: str) -> str:
    if name not in data.features:
        return "missing"
    dtype, shape = data.features[name]
    return f"{'text' if dtype == object else 'numbers'} of the shape {list(shape)}"


class ModelOptions(NamedTuple):
    """What the user chose for a new model."""

    name: str | None = None  # A built-in or a pretrained model's. By default, the kind's own.
    seed: int = 0
    frozen: Sequence[str] = ()
    local: Sequence[str] = ()
    lora: int | None = None  # The rank of a pretrained model's adapters.
    is_bfloat16: bool = False


class NewModel(NamedTuple):
    """A model for a new run."""

    model: Model | None  # An algorithm such as k-means needs none.
    # Writes the trained weights into a run's folder in the model's own format, if it has one, and
    # returns the name of the subfolder.
    save: Callable[[Path, Native], str] | None = None


class EndedRun(NamedTuple):
    """What a run's folder shows of the model that it trained."""

    folder: Path
    encoding: Encoding
    task: Task  # It has one example of zeros, from which a model takes its shapes.
    builtin: str | None  # The name of a built-in model.
    weight: Callable[[str], np.ndarray]  # Reads a stored weight by its name.


class Models(Protocol):
    """The ways to make a model. `learning` supplies them, since `data` can't import it."""

    def builtin(self, name: str, task: Task, options: ModelOptions) -> Model:
        """Returns one of the built-in models, sized for a task."""

    def from_jax(self, apply: Callable[..., Any], params: Tree, **options: Any) -> Model:
        """Returns a model of a function and its weights, as `learning.from_jax` does."""

    def pretrained(self, task: Task, options: ModelOptions) -> NewModel:
        """Loads a model from Hugging Face, with a head for a task."""

    def restored_pretrained(self, run: EndedRun) -> Model:
        """Returns a model of the form that a run saved."""

    def nearest_centroid(self, centroids: np.ndarray) -> Model:
        """Returns a model whose outputs are an example's distances to the centroids."""


class InputSummary(NamedTuple):
    """What the user is told of one input column."""

    heading: str  # The line of the short summary that lists it, such as "Text".
    detail: str  # What follows its name in that line.
    role: str  # Its line in the full summary.


def builtin_model(default: str) -> Callable[[Models, Task, ModelOptions], NewModel]:
    """Returns a kind's `model`, which takes the built-in model `default` unless one is named."""

    def model(models: Models, task: Task, options: ModelOptions) -> NewModel:
        return NewModel(models.builtin(options.name or default, task, options))

    return model


_PERCEPTRON = builtin_model("mlp")


def _restore_builtin(models: Models, run: EndedRun) -> Model | None:
    if run.builtin is None:
        return None
    return models.builtin(run.builtin, run.task, ModelOptions())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kind:
    """All that differs between kinds of task, from a source's columns to a prediction.

    Attributes:
        name: The name under which a run's `task.json` refers to it.
        suits: Whether some data is of this kind.
        fit: Chooses the encoding of such data. A run stores its entries, so they must be JSON.
        encode: Applies an encoding to rows of a source, in training and in `predict` alike.
        model: Makes the model for a new run.
        restore: Makes a model of the form that an ended run trained, whose weights are then read
            into it. It returns `None` if only the user has that model.
        decode: Turns a model's outputs into the columns that `predict` gives.
        condense: Shortens a batch's outputs on the device, given the encoding and the batch's `x`.
        is_text: Whether an input's column is to be read as text in new data.
        summarize: Describes an input. If it is `None`, the input is numbers or categories.
        has_labels: Whether the model is evaluated against labels.
    """

    name: str
    suits: Callable[[Problem], bool]
    fit: Callable[[Problem], Encoding]
    encode: Callable[[Encoding, Rows, Note], Rows]
    model: Callable[[Models, Task, ModelOptions], NewModel] = _PERCEPTRON
    restore: Callable[[Models, EndedRun], Model | None] = _restore_builtin
    decode: Callable[[Encoding, Outputs], Columns] = decoding.labels
    condense: Callable[[Encoding, Any, Tree], Any] = lambda encoding, outputs, x: outputs
    is_text: Callable[[Entry], bool] = lambda entry: "categories" in entry
    summarize: Callable[[Encoding, Entry], InputSummary] | None = None
    has_labels: bool = True
