"""What `tff-jax inspect` prints, and `tff-jax train` before it starts."""

import collections
from collections.abc import Iterator, Sequence
from pathlib import Path

import tff_jax
from tff_jax._cli import options
from tff_jax._cli.setup import SUGGESTED
from tff_jax._language.bound import Bound
from tff_jax._support.aliases import Row
from tff_jax.data import FederatedData, Task
from tff_jax.data._remote import Remote
from tff_jax.data.readers import base
from tff_jax.data.readers.base import Options
from tff_jax.data.readers.files import tell
from tff_jax.data.tasks import loading, preparation, summary
from tff_jax.data.tasks.findings import TaskOptions
from tff_jax.learning.training import display
from tff_jax_proto import files, local, payloads, programs


def is_computation(path: Path) -> bool:
    if not path.is_file() or path.suffix in (".tffjax", ".pb"):
        return path.is_file()
    with open(path, "rb") as file:
        head = file.read(16)
    try:  # A bare proto starts with its first field, the type.
        return b"TFFJAX" in head or (head[:1] == b"\n" and bool(files.read(path)))
    except ValueError:
        return False


def computation(path: str) -> Iterator[str]:
    loaded = tff_jax.load(path)
    yield f"Type: {loaded.type_signature}"
    if isinstance(loaded, Bound):
        yield f"Weights: {sum(x.nbytes for x in loaded.arrays):,} bytes, outside the proto"
        loaded = loaded.function
    yield f"\nPlan:\n{tff_jax.explain(loaded)}\n\nPayloads:"
    nodes = [node for node in programs.subcomputations(loaded.to_proto()) if node.HasField("xla")]
    uses = collections.Counter(node.xla.hlo_module.value for node in nodes)
    for content, node in {node.xla.hlo_module.value: node for node in nodes}.items():
        module = local.read(node).module
        kind = "HLO" if node.xla.hlo_module.type_url == payloads.HLO_URL else "StableHLO"
        notes = [f"{len(module.arguments)} tensors in", f"{len(module.results)} out"]
        notes += ["symbolic shapes"] * (not module.is_static) + ["with its VJP"] * bool(module.vjp)
        notes += [f"used {uses[content]} times"] * (uses[content] > 1)
        yield f"  {kind}, {len(content):,} bytes: {', '.join(notes)}"
    yield from ["  none"] * (not nodes)


def dataset(source: str, flags: options.Flags) -> str:
    """It says why a dataset can't be trained on, and still describes it."""
    reading = Options(**options.reading(flags))
    splits = loading.read_splits(source, reading, flags["split"], 0, flags["test_data"])
    label = None if flags["label_column"] is None else reading.known.named(flags["label_column"])
    clients = tff_jax.data.describe(splits.train, splits.test, label_column=label)
    has_label = base.label_column(label, splits.train.features) is not None
    try:
        wishes = TaskOptions(**options.meaning(flags), needs_label=has_label)
        prepared = preparation.prepare(splits, reading, wishes)
        columns = summary.full(prepared.encoding, prepared.report)
    except ValueError as error:
        columns = f"It can't be trained on as it is. {error}"
    tell(reading.known)
    return f"{columns}\n\n{clients}"


def understood(task: Task, data: FederatedData, validation: FederatedData | None) -> Iterator[str]:
    encoding, report, _ = loading.details_of(task)
    if isinstance(data, Remote):
        counts = (
            " with {:,} examples; {:,} to test on".format(*report.sizes) if report.sizes else ""
        )
        yield f"{len(data):,} sites{counts}\nSites: {summary.some(map(summary.quoted, data.ids))}"
        yield from summary.short(encoding, report)
        return
    tested = task.test.sizes.sum()
    held = "" if validation is None else f"{validation.sizes.sum():,} to validate and "
    yield f"{len(data):,} clients with {data.sizes.sum():,} examples; {held}{tested:,} to test on"
    if data.ids is task.train.ids:
        column = report.client or report.person
        origin = f", from {column}" if column else ""
        yield f"Clients{origin}: {summary.some(map(summary.quoted, data.ids))}"
    if not report.test.endswith("held out"):
        yield f"Test set: {report.test}"
    yield from summary.short(encoding, report)


def training(flags: options.Flags) -> str:
    course = ", falling, with clipped gradients" if flags["optimizer"] == SUGGESTED else ""
    epochs = f"; {flags['epochs']} epochs a round" if (flags["epochs"] or 1) > 1 else ""
    return f"Learning rate: {flags['lr']:g}{course}{epochs}. Give --lr for plain SGD."


def ending(flags: options.Flags, rows: Sequence[Row]) -> Iterator[str]:
    if flags["patience"] and len(rows) < flags["rounds"]:
        yield f"Stopped after round {len(rows)}, with no gain in {flags['patience']} evaluations"
    if best := rows[-1].get("best_round"):
        yield f"Kept round {best}  {display.summary(rows[best - 1])}"
