"""Shows a run's progress: a bar, and about ten lines of metrics."""

import contextlib
import math
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

from tff_jax._support.aliases import Row

_FORMATS = {"train_loss": ".4f", "test_loss": ".4f", "test_accuracy": ".2%", "epsilon": ".3g"}


def summary(row: Row) -> str:
    known = [name for name in _FORMATS if not math.isnan(row.get(name, math.nan))]
    return "  ".join(f"{name.replace('_', ' ')} {row[name]:{_FORMATS[name]}}" for name in known)


@contextlib.contextmanager
def showing(done: int, rounds: int, eval_every: int) -> Iterator[Callable[[Row], None]]:
    console = Console(highlight=False, markup=False, soft_wrap=True)
    if done:
        console.print(f"Resuming after round {done}.")
    every = eval_every * max(round(rounds / 10 / eval_every), 1)
    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}"),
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
