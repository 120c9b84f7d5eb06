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
from tff_jax.data.tasks import inputs, preparation
from tff_jax.data.tasks.encoding import Encoder, Encoding
from tff_jax.data.tasks.findings import Report, Study, Wishes
from tff_jax.data.tasks.pooled import Pooled
from tff_jax.data.tasks.preparation import Prepared

_SITES_OWN = "client_column encoding decimal delimiter header missing".split()


def prepare(
    sites: Sequence[str], options: Options, wishes: Wishes, split: str | None, test: Any
) -> tuple[Prepared, Options]:
    """The options get what the sites' own show, for reading new data in their way."""
    given = {name: getattr(options, name) for name in _SITES_OWN} | {"split": split}
    for name, value in (given | {"test_source": None if test is None else True}).items():
        if value not in (None, (), []):
            raise ValueError(f"Each site says how its own files are read. Leave {name}= out.")
    if wishes.version != VERSION:
        raise ValueError(
            "No run of version 1 had sites. Use another folder, or leave version= out."
        )
    reading = {
        "label": None if options.label_column is None else str(options.label_column),
        "ignore": list(map(str, options.ignore_columns)),
        "text": list(map(str, options.text_columns)),
        "categories": {str(n): list(map(str, x)) for n, x in (wishes.categories or {}).items()},
        "test_fraction": float(wishes.test_fraction),
        "seed": wishes.seed,
        "needs_label": bool(wishes.needs_label),
    }
    facts = Pooled(sites, reading)
    try:
        options = _as_at_sites(options, facts)
        study = Study(facts, wishes, options.known, Report())
        encoding = _encoding(study, facts, options)
    except ValueError as error:
        raise ValueError(f"Can't train on the sites' data. {error}") from None
    recipe = {"reading": reading, "encoding": _to_send(encoding, study.report), "splits": []}
    features = _features(encoding, facts.train.features)
    train = Remote(sites, features, recipe | {"part": "train"}, study.leaks)
    held = test_set(train, facts.sizes[1] > 0)
    return Prepared(train, held, encoding, study.report, study.leaks), options


def test_set(train: Remote, has_examples: bool) -> Remote:
    held = train.changed(recipe=train.recipe | {"part": "test"})
    return held if has_examples else held.select(())


def _as_at_sites(options: Options, facts: Pooled) -> Options:
    known, said, everyone = options.known, facts.said, len(facts.sites)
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


def _encoding(study: Study, facts: Pooled, options: Options) -> Encoding:
    label, weight = facts.label(), preparation.weight_column(study, options.known)
    names = inputs.names(study, [label, weight])
    if len(names) == 1 and study.train.features[names[0]] == (object, ()):
        raise ValueError(
            f"Its only input is the text in {names[0]!r}, which sites can't encode. Give them "
            "arrays of tokens instead."
        )
    facts.measure(study, names, label)
    for name in filter(facts.lacking.get, names):
        study.note(
            f"{facts.lacking[name]} of the sites lack {name!r}, so its cells count as empty."
        )
    encoding = preparation.encoding_of(study, names, label, weight, bool(facts.said["own_test"]))
    study.check_all_used()
    preparation.note_left_out(study.report, options.known)
    return encoding


def _to_send(encoding: Encoding, report: Report) -> Json:
    """Without the means that fill no cell, which a private run must keep from the sites."""
    entries = [
        {key: x for key, x in entry.items() if key != "fill" or entry["column"] in report.filled}
        for entry in encoding.inputs
    ]
    same = {name: getattr(encoding, name) for name in ("label", "classes", "weight")}
    return {"inputs": entries, **same}


def _features(encoding: Encoding, raw: Forms) -> Forms:
    """Those of the encoded examples, found by encoding none."""
    nothing = from_arrays(
        {name: np.zeros((0, *shape), dtype) for name, (dtype, shape) in raw.items()}
    )
    return Encoder(encoding, lambda note: None).apply(nothing).features
