"""Says what `load` made of each column."""

from collections.abc import Iterable, Iterator

from tff_jax.data.tasks.encoding import Encoding, Entry
from tff_jax.data.tasks.findings import Report

_LISTED = 8


def short(encoding: Encoding, report: Report) -> Iterator[str]:
    """A few lines, however many columns there are."""
    yield from _label(encoding)
    kinds: dict[str, list[str]] = {}
    for entry in encoding.inputs:
        kind, size = _kind(entry, encoding)
        kinds.setdefault(kind, []).append(f"{entry['column']}{size}")
    kinds["Empty cells, filled"] = [
        f"{name} ({count(n, report)})" for name, n in report.filled.items()
    ]
    kinds["Left out"] = _rows_left_out(report)
    kinds["Left out"] += [f"{name} ({why})" for name, why in report.left_out.items()]
    yield from (f"{kind}: {some(items)}" for kind, items in kinds.items() if items)


def _kind(entry: Entry, encoding: Encoding) -> tuple[str, str]:
    """The heading that an input goes under, and what follows its name."""
    if encoding.processor:
        return ("Text", f" ({entry['tokens']} tokens)") if "tokens" in entry else ("Images", "")
    if encoding.vocabulary:
        return "Text", ""
    if "categories" in entry:
        return "Categories", f" ({len(entry['categories']):,})"
    return "Pixels" if "scale" in entry and "mean" not in entry else "Numbers", ""


def full(encoding: Encoding, report: Report) -> str:
    roles = {report.client: "the client", encoding.weight: "the example's weight"}
    roles |= {entry["column"]: _role(entry, encoding, report) for entry in encoding.inputs}
    roles |= {name: f"left out: {why}" for name, why in report.left_out.items()}
    named = {name: role for name, role in roles.items() if name is not None}
    width = min(max(map(len, named), default=0), 32)
    lines = [*_label(encoding), *[f"Test set: {report.test}"] * bool(report.test)]
    if report.person:
        lines += [f"People: told apart by {report.person}"]
    lines += [f"Left out: {rows}" for rows in _rows_left_out(report)]
    return "\n".join([*lines, "Columns:", *(f"  {n:{width}}  {x}" for n, x in named.items())])


def count(number: int, report: Report) -> str:
    """One that has too few people behind it is not shown."""
    return f"{number:,}" if number >= report.fewest else "some"


def _rows_left_out(report: Report) -> list[str]:
    counts = {"without a label": report.unlabelled, "with a rare label": report.rare}
    return [f"{count(number, report)} rows {why}" for why, number in counts.items() if number]


def some(items: Iterable[str], most: int = _LISTED) -> str:
    items = list(items)
    return ", ".join(items[:most]) + f" and {len(items) - most:,} more" * (len(items) > most)


def quoted(value: object) -> str:
    is_long = isinstance(value, str) and len(value) > 28
    return repr(f"{str(value)[:25]}..." if is_long else value)


def _label(encoding: Encoding) -> Iterator[str]:
    if encoding.label is None:
        return
    name, classes = encoding.label["column"], encoding.classes
    if encoding.is_language:
        yield "Label: each next token, since there is no column of labels"
    elif classes is not None:
        yield f"Label: {name}, with {len(classes):,} classes: {some(map(quoted, classes))}"
    else:
        yield f"Label: {name}, a quantity"


def _role(entry: Entry, encoding: Encoding, report: Report) -> str:
    gaps = report.filled.get(entry["column"])
    if encoding.vocabulary:
        return (
            f"text of up to {encoding.length:,} characters, of {len(encoding.vocabulary):,} kinds"
        )
    if "categories" in entry:
        listed = some(map(quoted, entry["categories"]))
        role = f"{len(entry['categories']):,} categories: {listed}"
        return role + (f"; {count(gaps, report)} empty cells" if gaps else "")
    if "range" in entry:
        role = "numbers, clipped to {:g}..{:g}".format(*entry["range"])
    elif "mean" in entry:
        role = f"numbers, with the mean {entry['mean']:.4g} and the deviation {entry['scale']:.4g}"
    else:
        role = (
            f"pixels, divided by {entry['scale']:g}" if "scale" in entry else "numbers, as they are"
        )
    marked = " and an indicator" if entry.get("indicator") else ""
    filling = entry.get("fill", entry.get("mean"))
    if not gaps:
        return role
    return f"{role}; {count(gaps, report)} empty cells get {filling:.4g}{marked}"
