"""`task.json`: how a run's data was read and encoded, so that new data can be too."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

import federated_language as fl

from tff_jax._language import saving
from tff_jax._support import hub
from tff_jax.data import Task
from tff_jax.data.tasks import processors
from tff_jax.data.tasks.columns import roles
from tff_jax.data.tasks.encoding import Encoding, Entry
from tff_jax.data.tasks.findings import Holdout
from tff_jax.data.tasks.loading import details_of
from tff_jax.learning.algorithms.algorithm import Algorithm
from tff_jax.learning.models.model import network_of
from tff_jax.learning.runs.folder.config import Json
from tff_jax_proto import structs
from tff_jax_proto.files import write_atomically

NAME = "task.json"
VERSION = 3


class Stored(NamedTuple):
    encoding: Encoding  # Its label's `column` is None if the run found it by its usual name.
    shapes: dict[str, tuple[int, ...]]  # Of an example's `x` and `y`.
    reading: Json
    model: str | None  # The built-in one's name.
    is_personal: bool  # Some of its weights stayed on the clients.
    holdout: Holdout | None


def write(folder: Path, task: Task, algorithm: Algorithm) -> None:
    encoding, report, options = details_of(task)
    known, network = options.known, network_of(algorithm.model)
    ignored = options.among(options.ignore_columns, list(known.names.values()))
    ids = [name for name, why in report.left_out.items() if why in (roles.AN_ID, roles.THE_PERSON)]
    content = {
        "version": VERSION,
        "classes": encoding.classes,
        "vocabulary": encoding.vocabulary,
        "inputs": list(map(public, encoding.inputs))
        if algorithm.aggregator.privacy
        else encoding.inputs,
        "label": encoding.label,
        "weight": encoding.weight,
        "shapes": {n: list(shape) for n, (_, shape) in task.train.features.items() if n in "xy"},
        "reading": {
            "client": known.client,
            "ids": [*ids, *filter(roles.is_named_like_an_id, ignored)],
            "columns": known.order,
            "missing": list(map(str, options.missing)),
            "has_colours": known.has_colours,
            **{
                name: getattr(options, name)
                for name in ("header", "encoding", "decimal", "delimiter")
            },
        },
        "model": network.builtin,
        "personal": network.is_personal,
    }
    if report.holdout:
        is_secret = algorithm.aggregator.privacy is not None
        holdout = report.holdout._replace(source=None) if is_secret else report.holdout
        content["holdout"] = holdout._asdict()
    content |= {"pretrained": True} if encoding.processor else {}
    write_atomically(folder / NAME, json.dumps(content, indent=2).encode())


def public(entry: Entry) -> Entry:
    """A mean that training never used has had no warning, so a private run doesn't publish it."""
    return {key: x for key, x in entry.items() if key != "fill" or entry.get("indicator")}


def read(folder: Path, settings: Json) -> Stored:
    """`settings` are those of `config.json`."""
    path = folder / NAME
    if not path.exists():
        raise FileNotFoundError(
            f"{folder} has no {NAME}, which says how to encode new data. Finish the run, or from "
            "Python, call train again with task=."
        )
    try:
        content = json.loads(path.read_bytes())
        if content["version"] <= VERSION:
            content = _upgraded(content, folder, settings) if content["version"] == 1 else content
            stored = _stored(content)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError(
            f"{path} is damaged. Restore it, or give the run's command again to write it anew."
        ) from None
    if content["version"] > VERSION:
        raise ValueError(f"{path} is from a newer tff-jax. Upgrade it to use that run.")
    if not content.get("pretrained"):
        return stored
    if not (folder / hub.WHOLE).is_dir():
        raise FileNotFoundError(f"{folder} has no {hub.WHOLE}/. Give the run's command again.")
    processor = processors.opened(folder / hub.WHOLE)
    return stored._replace(encoding=dataclasses.replace(stored.encoding, processor=processor))


def _stored(content: Json) -> Stored:
    shapes = {name: tuple(map(int, shape)) for name, shape in content["shapes"].items()}
    inputs = [dict(entry, column=str(entry["column"])) for entry in content["inputs"]]
    length = shapes["x"][0] if content["vocabulary"] else 0
    classes, vocabulary = content["classes"], content["vocabulary"]
    encoding = Encoding(inputs, content["label"], classes, vocabulary, length, content["weight"])
    return Stored(
        encoding=encoding,
        shapes=shapes,
        reading=dict(content["reading"]),
        model=content["model"],
        is_personal=content["personal"],
        holdout=Holdout(**content["holdout"]) if "holdout" in content else None,
    )


def _upgraded(content: Json, folder: Path, settings: Json) -> Json:
    """Only the command wrote version 1. Its flags, and the type of its round, have the rest."""
    model = settings["model"] or ("lstm" if content["vocabulary"] else "mlp")
    is_builtin = ":" not in model and settings["algorithm"] != "kmeans"
    reading = {name: settings[name] for name in ("encoding", "decimal")}
    reading["client"] = settings["client_column"]
    reading["ids"] = list(filter(roles.is_named_like_an_id, settings["ignore_column"]))
    return content | {
        "label": {"column": settings["label_column"]},
        "weight": None,
        "shapes": _example_shapes(saving.load(folder / "next.tffjax").type_signature.parameter),
        "reading": reading,
        "model": model.lower() if is_builtin else None,
        "personal": bool(settings["local"]),
    }


def _example_shapes(parameter: fl.Type) -> dict[str, Any]:
    batch = structs.member(parameter[1])["batches"].element
    return {name: batch[name].shape[1:] for name in "xy"}
