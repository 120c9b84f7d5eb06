"""The model and the encoding of a run that has ended."""

import dataclasses
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors

from tff_jax._support import trees
from tff_jax._support.aliases import Tree
from tff_jax.data import Task
from tff_jax.data._dataset import from_arrays
from tff_jax.data.tasks.encoding import Encoding
from tff_jax.learning.algorithms.clustering import nearest_centroid
from tff_jax.learning.models import weights
from tff_jax.learning.models.builtin import builtin_model
from tff_jax.learning.models.model import Model, Network, amended, in_precision, network_of
from tff_jax.learning.models.objectives import weighting
from tff_jax.learning.models.warm_start import WarmStart
from tff_jax.learning.runs.folder import archive, config, folders, privacy_file, task_file
from tff_jax.learning.runs.folder.task_file import Stored
from tff_jax.learning.runs.inference import holdouts
from tff_jax.learning.training.privacy.guarantee import Earlier
from tff_jax_executor.api import held

Maker = Any  # A `Model`, or a function from a `Task` to one.


class Trained(NamedTuple):
    network: Network  # Its first weights are the run's last.
    stored: Stored
    is_clustering: bool


def opened(run: str | os.PathLike[str], model: Maker) -> Trained:
    folder = Path(run).expanduser()
    configuration = _configuration(folder)
    settings, arrays = configuration["settings"], _arrays(folder / folders.WEIGHTS)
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
    if stored.is_personal or network.is_personal:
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
    network = _with_weights(network, arrays)
    whole = network.shared._replace(state=weights.joined(network.shared, network.local)[1])
    network = dataclasses.replace(network, shared=whole, local=weights.Weights())
    network = amended(network, settings.get("metric"), **changes)
    network = network_of(in_precision(Model(network), settings.get("compute_dtype")))
    return Trained(network, stored, is_clustering)


def start_from(
    run: str | os.PathLike[str], model: Model, task: Task | None = None, *, public: bool = False
) -> Model:
    """A model whose first weights are those that another run ended with.

    A private run of that model adds the other run's epsilon to its own. It refuses the model if the
    other run was not private, or had other clients.

    Args:
        run: That run's folder.
        model: One with the same names and shapes. Other weights may be frozen or local in it.
        task: The new one. If the run has a `task.json`, another test set from the same data is
            refused, and other inputs or classes get a warning.
        public: That run saw none of the data that a private run is to protect, so nothing counts.

    Returns:
        `model` with those weights, for an algorithm.
    """
    folder = Path(run).expanduser()
    settings = _configuration(folder)["settings"]
    if task is not None and (folder / task_file.NAME).exists():
        if not public:
            holdouts.check(folder, task)
        old = task_file.read(folder, settings).encoding
        if _meaning(old) != _meaning(task):
            warnings.warn(
                f"The run in {folder} had other columns, categories or classes, so its weights "
                "mean something else here.",
                stacklevel=2,
            )
    network = _with_weights(network_of(model), _arrays(folder / folders.WEIGHTS))
    return WarmStart(_standardized(network), as_earlier(folder, public))


def as_earlier(folder: Path, is_public: bool) -> Earlier:
    """What a private run must know of the run in `folder`, to start from its weights."""
    guarantee = None if is_public else privacy_file.read(folder)
    if guarantee is None:
        return Earlier(folder, is_public)
    settings = archive.settings_of(folder)
    digests = settings.get("ids_digest"), settings.get("data_digest")
    return Earlier(folder, is_public, guarantee, *digests)


def _standardized(network: Network) -> Network:
    """Stored weights give a target in its own units, and a built-in model works in others."""
    if network.objective.target is None:
        return network
    (mean, scale), parts = network.objective.target, [network.shared, network.local]

    def standardized(path: jax.tree_util.KeyPath, x: Tree) -> Tree:
        """The reverse of `Network.published`."""
        name = weights.name_of(path[2:])
        if not name.startswith("output/"):
            return x
        return ((x - mean.ravel() if name == "output/bias" else x) / scale).astype(x.dtype)

    shared, local = jax.tree.map_with_path(standardized, parts)
    return dataclasses.replace(network, shared=shared, local=local)


def _meaning(of: Encoding | Task) -> list[Any]:
    inputs = [[each.get(key) for key in ("column", "categories")] for each in of.inputs]
    return [inputs, of.classes, of.vocabulary]


def _configuration(folder: Path) -> config.Json:
    configuration = config.stored(folder) if folder.is_dir() else None
    if configuration is None:
        raise FileNotFoundError(f"{folder} is no run's folder: it has no config.json.")
    return configuration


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
    params, _ = weights.joined(network.shared, network.local)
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

    shared, local = (
        weights.Weights(
            stored(own.params, False), stored(own.frozen, False), stored(own.state, True)
        )
        for own in (network.shared, network.local)
    )
    for name in sorted(unused)[:1]:
        raise ValueError(f"The model has no weight {name!r}. Give the model that the run trained.")
    return dataclasses.replace(network, shared=shared, local=local)
