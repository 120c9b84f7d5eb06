"""Uses a run's trained model on new data."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tff_jax._support import destinations, trees
from tff_jax._support.aliases import Tree
from tff_jax.data import _dataset
from tff_jax.data._dataset import FederatedData, rows_of
from tff_jax.data._table import nested, path_of
from tff_jax.data.readers import files
from tff_jax.data.readers.files import Readable
from tff_jax.data.tasks.encoding import Encoding
from tff_jax.learning.models import precision, weights
from tff_jax.learning.models.model import Call, Model, Network
from tff_jax.learning.models.objectives import endings
from tff_jax.learning.models.objectives.metrics import Given
from tff_jax.learning.runs.folder import logs
from tff_jax.learning.runs.inference import new_data, trained
from tff_jax.learning.runs.inference.trained import Maker
from tff_jax.learning.training.evaluating import batch_sizes
from tff_jax.learning.training.evaluating.evaluation import evaluate
from tff_jax_proto.files import write_pieces

Columns = dict[str, np.ndarray]

_BATCH = 256
_ROWS_AT_A_TIME = 4096


def predict(
    run: str | os.PathLike[str],
    source: Readable,
    out: str | os.PathLike[str] | None = None,
    *,
    model: Maker = None,
    **reading: Any,
) -> Columns:
    """Encodes new rows as a run encoded its own, and applies the model that it trained.

    A missing number gets the training set's mean, and a category that training never saw counts as
    none of the others. The data needs no labels, and its other columns go unread.

    Args:
        run: The folder of a run that has ended: the command's, or one from `train` with `task=`.
        source: What `data.load` takes. Of several splits, the test split is read.
        out: A CSV to write the result to, as well. It can't be an input, or a run's own file.
        model: The `Model`, or a function from the `Task` to it, unless it is built in or was
            given as `hf:NAME`.
        **reading: For data that differs from the run's: `split`, `client_column`, `header`,
            `delimiter`, `encoding`, `decimal` and `missing`, as for `data.read`.

    Returns:
        Columns with a value for each example, in the data's order: its `row`, from 1; its client
        and ids; the `prediction`; and for each class its `probability_CLASS`. A language model
        predicts the next token, and gives its `probability`.

    Example:
        >>> import tempfile
        >>> from tff_jax import data, learning
        >>> doses = {"dose": [0.5, 1.5, 7.5, 8.5], "label": ["low", "low", "high", "high"]}
        >>> task = data.load(doses, test_fraction=0)
        >>> model = learning.builtin_model("linear", task)
        >>> algorithm = learning.fed_avg(model, task.train.batch_type(4), 1.0)
        >>> with tempfile.TemporaryDirectory() as run:
        ...     _ = learning.train(algorithm, task.train, 5, out=run, task=task, progress=False)
        ...     learning.predict(run, {"dose": [9.0, 1.0]})["prediction"].tolist()
        ['high', 'low']
    """
    target = None if out is None else Path(out).expanduser()
    if target:
        destinations.check(target, [source], runs=[Path(run)])
    network, stored, is_clustering = trained.opened(run, model)
    reader = new_data.Reader(source, stored, reading)
    new = reader.unlabelled()
    files.tell(reader.known)
    outputs, are_probabilities = _outputs(network, new.encoded, stored.encoding.is_language)
    if stored.encoding.is_language and (tokenizer := stored.encoding.processor):
        texts = [tokenizer.own.decode([int(token)]) for token in outputs[:, 0]]
        results = {"prediction": np.array(texts, object), "probability": outputs[:, 1]}
    elif is_clustering:
        results = {"prediction": outputs.argmin(axis=1)}
    elif stored.encoding.classes is None:
        results = _spread(outputs)
    else:
        results = _classified(outputs, are_probabilities, stored.encoding, stored.shapes["y"])
    columns = {f"input_{n}" if n in ("row", *results) else n: x for n, x in _names(new).items()}
    order = np.argsort(rows_of(new.columns).numbers)
    columns = {name: values[order] for name, values in (columns | results).items()}
    columns = {"row": np.arange(len(order)) + 1, **columns}
    if target:
        write_pieces(target, as_csv(columns))
    return columns


def evaluate_run(
    run: str | os.PathLike[str],
    source: Readable,
    *,
    model: Maker = None,
    metrics: Given = None,
    **reading: Any,
) -> dict[str, Any]:
    """Measures the model that a run trained on labelled data, which is encoded as for `predict`.

    Args:
        run: The folder of a run that has ended: the command's, or one from `train` with `task=`.
        source: What `data.load` takes. Of several splits, the test split is read; otherwise all
            rows are, so the run's own file includes those that it trained on.
        model: The `Model`, or a function from the `Task` to it, unless it is a built-in one.
        metrics: More than the run's own, such as ["f1", "roc_auc"].
        **reading: As for `predict`, and `label_column`.

    Returns:
        What `evaluate` does, with `per_client` if the data has clients.
    """
    network, stored, is_clustering = trained.opened(run, model)
    reader = new_data.Reader(source, stored, reading)
    data = _dataset.without_empty(reader.to_evaluate(has_labels=not is_clustering))
    files.tell(reader.known)
    return evaluate(
        Model(network), None, data, per_client=not _dataset.is_central(data), metrics=metrics
    )


def as_csv(columns: Columns) -> Iterator[bytes]:
    yield logs.to_csv([list(columns)])
    for start in range(0, len(next(iter(columns.values()))), _ROWS_AT_A_TIME):
        yield logs.to_csv(
            zip(*(x[start : start + _ROWS_AT_A_TIME].tolist() for x in columns.values()))
        )


def _outputs(network: Network, data: FederatedData, is_language: bool) -> tuple[np.ndarray, bool]:
    """For each example, and whether they are probabilities."""

    def forward(whole: Any, x: Tree, mask: jax.Array) -> Any:
        def outputs(params: Any, x: Tree) -> Any:
            frozen = frozenset(network.frozen_state.values())
            return network.forward(
                params, whole[1], Call(x, mask, jax.random.key(0), False, frozen)
            )

        result = trees.widen(precision.computed_in(network.compute_dtype, outputs, whole[0], x)[0])
        return _next_token(result, x["attention_mask"]) if is_language else result

    whole = jax.tree.map(jax.device_put, weights.joined(network.shared, network.local))
    compiled, rows, results = functools.partial(jax.jit(forward), whole), rows_of(data), []
    size = batch_sizes.largest(network, data, _BATCH)
    names = [name for name in data.features if path_of(name)[0] == "x"]
    for start in range(0, len(rows.numbers), size):
        numbers = rows.numbers[start : start + size]
        x = nested(rows._replace(numbers=np.resize(numbers, size)).read(*names))["x"]
        batch = x, np.arange(size) < len(numbers)
        if not isinstance(result := compiled(*batch), jax.Array):
            raise TypeError("To predict, the model must give one array of outputs.")
        results.append(np.asarray(result)[: len(numbers)])
    if not np.isfinite(outputs := np.concatenate(results)).all():
        raise ValueError("Some of the model's outputs are not finite. Its run may have diverged.")
    return outputs, endings.are_probabilities(lambda: forward(whole, *trees.as_arrays(batch)))


def _next_token(logits: jax.Array, attended: jax.Array) -> jax.Array:
    """The likeliest one after each text, and its probability."""
    last = logits[np.arange(len(logits)), attended.sum(axis=1) - 1]
    return jax.numpy.stack([last.argmax(axis=1), jax.nn.softmax(last).max(axis=1)], axis=1)


def _spread(values: np.ndarray) -> Columns:
    """A column for each of an example's values."""
    values = values.reshape(len(values), -1)
    if values.shape[1] == 1:
        return {"prediction": values[:, 0]}
    return {f"prediction_{place}": column for place, column in enumerate(values.T)}


def _classified(
    outputs: np.ndarray, are_probabilities: bool, encoding: Encoding, shape: tuple[int, ...]
) -> Columns:
    classes = encoding.classes or []
    scores = outputs.astype(np.float64).reshape(len(outputs), *shape, -1)
    if scores.shape[-1] == 1 and len(classes) == 2:  # One output, for the second class.
        first = 1 - scores if are_probabilities else np.zeros_like(scores)
        scores = np.concatenate([first, scores], axis=-1)
    if scores.shape[-1] != len(classes):
        raise ValueError(f"The model gives {scores.shape[-1]} scores for {len(classes)} classes.")
    labels = np.array(classes, object if isinstance(classes[0], str) else None)[scores.argmax(-1)]
    if shape:
        return _spread(labels.sum(axis=1) if classes == encoding.vocabulary else labels)
    if not are_probabilities:
        powers = np.exp(scores - scores.max(axis=1, keepdims=True))
        scores = powers / powers.sum(axis=1, keepdims=True)
    return {"prediction": labels} | {f"probability_{c}": x for c, x in zip(classes, scores.T)}


def _names(new: new_data.Unlabelled) -> Columns:
    """The client and the ids of each example."""
    data = new.columns
    columns = {name: rows_of(data).column(name) for name in new.names}
    if _dataset.is_central(data):
        return columns
    ids = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in data.ids]
    return {"client": np.array(ids, object)[_dataset.owners(data)]} | columns
