"""Decides which columns a pretrained model gets: its texts, or its images."""

import numpy as np

from tff_jax._support import checks
from tff_jax.data._dataset import is_central, rows_of
from tff_jax.data.tasks.columns import census, inputs, labels, roles, spellings
from tff_jax.data.tasks.encoding import Encoding, Entry
from tff_jax.data.tasks.findings import Study
from tff_jax.data.tasks.processors import Tokenizer

USUAL_LENGTH = 128


def encoding(
    study: Study, named: list[str], label: str | None, weight: str | None, is_apart: bool
) -> Encoding:
    """`named` are the columns that the user called text."""
    processor = study.wishes.processor
    taken = [label, weight, None if study.is_table else "file"]  # An image's path has its label.
    others = [name for name in study.train.features if name not in taken]
    if isinstance(processor, Tokenizer):
        names = [name for name in named if name in others] or [_longest(study, others)]
        is_play = label and names == ["x"] and not study.is_table and study.is_text(label)
        label = None if is_play and inputs.characters(study, "x", label)[2] else label
        if len(names) > 1 + bool(label):
            raise ValueError("A model takes one --text-column, or with labels a pair.")
        length = _length(study, processor, names)
        entries: list[Entry] = [{"column": name, "tokens": length} for name in names]
    else:
        entries = [_images(study, others)]
        if label is None:
            raise ValueError(f"Name its label column. {checks.choices('', study.train.features)}")
    for name in others:
        if all(entry["column"] != name for entry in entries):
            role = None if study.train.features[name][1] else roles.of(name, study.train)
            study.report.left_out[name] = role or "unused"
    entry, classes = labels.learn(study, label, is_apart) if label else (None, None)
    if entry is None:
        entries[0]["next"] = True
        entry = {"column": entries[0]["column"]}
    return Encoding(entries, entry, classes, weight=weight, processor=processor)


def _longest(study: Study, names: list[str]) -> str:
    texts = [name for name in names if study.train.features[name] == (object, ())]
    sample = census.sample(study.train, *texts) if texts else {}
    joined = {name: " ".join(spellings.texts(sample[name])) for name in texts}
    texts = [name for name in texts if "\0" not in joined[name][:100]]  # Not an image's file.
    if not texts:
        raise ValueError(f"The model takes text, and no column is. {checks.choices('', names)}")
    return max(texts, key=lambda name: (len(joined[name].split()), len(joined[name])))


def _length(study: Study, tokenizer: Tokenizer, names: list[str]) -> int:
    if (given := study.wishes.max_length) is not None:
        if given > tokenizer.most:
            raise ValueError(f"The model takes {tokenizer.most:,} tokens. Lower --max-length.")
        return given
    if not is_central(study.train):
        study.leaks.append("the longest text, which was found in the data. Give --max-length")
    most, longest = min(USUAL_LENGTH, tokenizer.most), 1
    for piece in (x for data in (study.train, study.test) for x in rows_of(data).pieces(*names)):
        longest = max([longest, *tokenizer.lengths([piece[name] for name in names])])
        if longest >= most:
            break
    return min(-(-longest // 8) * 8, most)


def _images(study: Study, names: list[str]) -> Entry:
    """Files, or pixels from 0 to 1 or from 0 to 255."""
    first = rows_of(study.train).at(slice(1)).read(*names) if names else {}
    found = [n for n, x in first.items() if x.ndim in (3, 4) or isinstance(x[0], bytes)]
    if len(found) != 1:
        raise ValueError(
            "The model takes one column of images: files, or arrays of rows of pixels. "
            + checks.choices("", names)
        )
    if study.is_text(found[0]):
        return {"column": found[0], "image": 255}
    extremes = np.array([(x.min(), x.max()) for x in census.values(found[0], study.train)], float)
    if not 0 <= extremes.min() <= extremes.max() <= 255:
        raise ValueError(f"The pixels in {found[0]!r} must be from 0 to 1, or from 0 to 255.")
    return {"column": found[0], "image": 1 if extremes.max() <= 1 else 255}
