"""Shows a run's progress: a bar, and about ten lines of metrics."""

import contextlib
import math
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

from tff_jax._support import checks
from tff_jax._support.aliases import Row
from tff_jax.learning.training.privacy import guarantee

_ACCURACIES = [f"{s}_{k}accuracy" for s in ("test", "validation") for k in ("", "personal_")]
_FORMATS = {
    **dict.fromkeys(guarantee.COLUMNS, ".3g"),
    **dict.fromkeys(["time", "time_to_target", "rounds_to_target"], ",.1f"),
}


def shown(name: str, value: float) -> str:
    return format(value, ".2%" if name in _ACCURACIES else _FORMATS.get(name, ".4f"))


def summary(row: Row) -> str:
    tested = [name for name in row if name.startswith("test_")]
    names = dict.fromkeys(
        ["train_loss", "validation_loss", "test_loss", *tested, *guarantee.COLUMNS, "time"]
    )
    known = [n for n in names if isinstance(row.get(n), float) and not math.isnan(row[n])]
    return checks.printable("  ".join(f"{n.replace('_', ' ')} {shown(n, row[n])}" for n in known))


def _console() -> Console:
    return Console(highlight=False, markup=False, soft_wrap=True)


def tell(text: str) -> None:
    _console().print(checks.printable(text))


@contextlib.contextmanager
def showing(
    done: int, rounds: int, eval_every: int, has_ended: bool
) -> Iterator[Callable[[Row], None]]:
    console = _console()
    if has_ended:
        console.print(f"A callback ended this run after round {done}. To go on, leave it out.")
    elif done:
        console.print(f"Resuming after round {done}.")
    every = eval_every * max(round(rounds / 10 / eval_every), 1)
    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    is_live = console.is_terminal or console.is_jupyter
    with progress.Progress(
        *columns, console=console, transient=True, refresh_per_second=4, disable=not is_live
    ) as bar:
        task = bar.add_task("compiling", total=rounds, completed=done)

        def show(row: Row) -> None:
            bar.update(task, completed=row["round"], description=summary(row))
            if row["round"] % every == 0 or row["round"] == rounds:
                console.print(f"round {row['round']:{len(str(rounds))}}  {summary(row)}")

        yield show
