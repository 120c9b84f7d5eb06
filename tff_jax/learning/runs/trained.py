"""The model and the encoding of a run that has ended, and new data made ready for them."""

import dataclasses
import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors

from tff_jax._support import trees
from tff_jax._support.aliases import Tree
from tff_jax.data import Task
from tff_jax.data._dataset import from_arrays
from tff_jax.learning.algorithms.clustering import nearest_centroid
from tff_jax.learning.models import weighting, weights
from tff_jax.learning.models.builtin import builtin_model
from tff_jax.learning.models.model import Model, Network, amended, in_precision, network_of
from tff_jax.learning.runs import config, task_file
from tff_jax.learning.runs.task_file import Stored
from tff_jax_executor.api import held

Maker = Any  # A `Model`, or a function from a `Task` to one.


class Trained(NamedTuple):
    network: Network  # Its first weights are the run's last.
    stored: Stored
    is_clustering: bool


def opened(run: str | os.PathLike[str], model: Maker) -> Trained:
    folder = Path(run).expanduser()
    configuration = config.stored(folder) if folder.is_dir() else None
    if configuration is None:
        raise FileNotFoundError(f"{folder} is no run's folder: it has no config.json.")
    settings, arrays = configuration["settings"], _arrays(folder / "weights.safetensors")
    stored = task_file.read(folder, settings)
    is_clustering = (
        settings.get("algorithm") == "kmeans" or configuration["algorithm"].get("name") == "k_means"
    )
    if model is None and is_clustering:
        model = nearest_centroid(arrays.get_tensor("params"))
    elif model is None and stored.model:
        model = builtin_model(stored.model, _task(stored))
    elif model is None and stored.encoding.processor:
        from tff_jax.learning.models.pytorch import pretrained

        model = pretrained.restored(folder, stored.encoding)
    elif model is None:
        named = f" It was {settings['model']!r}." if settings.get("model") else ""
        raise ValueError(
            f"The run in {folder} trained a model of your own. That is code, which a run's folder "
            f"never starts, so give it again with --model or model=.{named}"
        )
    network = network_of(
        model if isinstance(model, Model) or not callable(model) else model(_task(stored))
    )
    if stored.is_personal or task_file.is_personal(network):
        raise ValueError(
            f"The run in {folder} kept some layers on its clients, so its weights alone are no "
            "trained model. From Python, use evaluate(memories=) or Model.weights(state, memory)."
        )
    # The stored weights give a target in its own units.
    changes: dict[str, Any] = {
        "target": None,
        "is_regression": stored.encoding.classes is None and not is_clustering,
    }
    if settings.get("class_weights") and network.objective.class_weights is None:
        changes["class_weights"] = weighting.checked(settings["class_weights"])
    network = amended(_with_weights(network, arrays), settings.get("metric"), **changes)
    network = network_of(in_precision(Model(network), settings.get("compute_dtype")))
    return Trained(network, stored, is_clustering)


def _arrays(path: Path) -> Any:
    """Each is read when it is asked for."""
    if not path.exists():
        raise FileNotFoundError(
            f"{path.parent} has no {path.name}, so its run hasn't ended. Give its command again."
        )
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is damaged ({error}). Give the run's command again to write it anew."
        ) from None


def _task(stored: Stored) -> Task:
    """With one example of zeros, from which a model takes its shapes."""
    encoding = stored.encoding
    is_whole = {"x": bool(encoding.vocabulary), "y": encoding.classes is not None}
    zeros = {
        name: np.zeros((1, *shape), np.int32 if is_whole[name] else np.float32)
        for name, shape in stored.shapes.items()
    }
    data = from_arrays(zeros)
    return Task(data, data, encoding.classes, encoding.vocabulary, encoding.inputs)


def _with_weights(network: Network, arrays: Any) -> Network:
    params, state = weights.joined(network.shared, network.local)
    taken, names = weights.named_leaves(params), set(arrays.keys())
    unused = set(names)

    def stored(tree: Tree, is_state: bool) -> Tree:
        def leaf(path: jax.tree_util.KeyPath, like: Tree) -> Tree:
            name = weights.name_of(path)
            name = (f"state/{name}" if is_state and name in taken else name) or "params"
            array = arrays.get_tensor(name) if name in names else None
            if array is None or array.shape != trees.to_array(like).shape:
                raise ValueError(
                    f"The run has no {name!r} of that shape. Give the model that it trained."
                )
            unused.discard(name)
            return held.reusing(like, array) if held.of(like) else trees.from_array(array, like)

        return jax.tree.map_with_path(leaf, tree)

    trained, frozen = stored(network.shared.params, False), stored(network.shared.frozen, False)
    whole = weights.Weights(trained, frozen, stored(state, True))
    for name in sorted(unused)[:1]:
        raise ValueError(f"The model has no weight {name!r}. Give the model that the run trained.")
    return dataclasses.replace(network, shared=whole, local=weights.Weights())
