"""What the subcommands' options have in common."""

import contextlib
import csv
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from tff_jax_proto.sites.circles import MOST_PEOPLE

Flags = dict[str, Any]  # The options' values, by their names in Python.


_BEYOND = "is beyond float32. A number must be 0, or from 1e-37 to 1e38 in size"


class Number(click.FloatRange):
    name = "number"

    def convert(self, value: Any, param: Any, ctx: Any) -> float:
        number = super().convert(value, param, ctx)
        return number if _fits(number) else self.fail(f"{value} {_BEYOND}.", param, ctx)


def _fits(number: float) -> bool:
    return number == 0 or 1e-37 <= abs(number) <= 1e38


def checked(flag: str, number: float) -> float:
    """For a number inside an option's text."""
    if not _fits(number):
        raise click.UsageError(f"In {flag}, {number} {_BEYOND}.")
    return number


POSITIVE = Number(0, min_open=True)
BELOW_ONE, UP_TO_ONE = Number(0, 1, max_open=True), Number(0, 1, min_open=True)
COUNT = click.IntRange(1, 2**63 - 1)
PEOPLE = click.IntRange(1, MOST_PEOPLE)
PATH = click.Path(path_type=Path)


class Sections(click.Command):
    """Lists its options under headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for param in self.get_params(ctx):
            if record := param.get_help_record(ctx):
                sections.setdefault(getattr(param, "section", "Other"), []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


class _Option(click.Option):
    def __init__(self, *args: Any, section: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.section = section

    def get_help_extra(self, ctx: click.Context) -> Any:
        return {key: x for key, x in super().get_help_extra(ctx).items() if key != "range"}


Decorator = Callable[[Any], Any]
Option = Callable[[str], Decorator]  # From the heading that it goes under.


def option(flags: str, kind: Any, help: str, default: object = None, **more: Any) -> Option:
    """`flags` is such as `--data PATH`, and `kind` is a type of click's or Python's."""
    flag, _, metavar = flags.partition(" ")
    more |= {"default": None} if "/" in flag else {}
    more |= {"is_flag": True} if kind is bool else {"type": kind, "metavar": metavar or None}
    more |= {} if default is None else {"default": default, "show_default": True}
    return lambda title: click.option(flag, cls=_Option, section=title, help=help, **more)


def section(title: str, *options: Option) -> Decorator:
    return stacked([each(title) for each in options])


def stacked(decorators: Sequence[Decorator]) -> Decorator:
    return lambda function: functools.reduce(lambda f, each: each(f), decorators[::-1], function)


def given() -> set[str]:
    """The options of the current command that don't have their defaults for want of a value."""
    context = click.get_current_context()
    return {
        n for n in context.params if context.get_parameter_source(n) is not ParameterSource.DEFAULT
    }


def parse(flag: str, spec: str, forms: Sequence[str]) -> tuple[str, list[Any]]:
    """Reads such as `shards:2` by one of `forms`, such as `shards:N`. N and M are integers."""
    name, _, rest = spec.lower().partition(":")
    values = rest.split(",") if rest else []
    for form in forms:
        known, _, letters = form.partition(":")
        kinds = [int if part in "NM" else float for part in letters.split(",") if part]
        if known == name.strip() and len(kinds) == len(values):
            with contextlib.suppress(ValueError):
                return known, [checked(flag, kind(value)) for kind, value in zip(kinds, values)]
    raise click.UsageError(f"{flag} must be one of {', '.join(forms)}; got {spec!r}.")


CLIENT_COLUMN = option("--client-column NAME", str, "The column that says whose each example is.")
SPELLING = [
    option("--encoding NAME", str, "Of a text file that isn't Unicode or Windows-1252."),
    option("--decimal", click.Choice([".", ","]), "Of a CSV whose numbers don't show it."),
    option("--delimiter CHAR", str, "Between a CSV's columns: a character, tab or space."),
    option(
        "--header/--no-header",
        bool,
        "Whether a row names the columns. Without one, give them as 0, 1, ... or -1 for the last.",
    ),
    option(
        "--missing TEXT", str, "It stands for no value, as -999 may. Repeatable.", multiple=True
    ),
]
READING = [
    CLIENT_COLUMN,
    option(
        "--person-column NAME",
        str,
        "Whose each row is, or none. By default, an id that repeats, such as patient_id.",
    ),
    option("--label-column NAME", str, "By default, one named label, target, class or y."),
    option("--ignore-column NAME", str, "Leave it unread. Repeatable.", multiple=True),
    option(
        "--text-column NAME",
        str,
        "Its numbers are categories; or it is an hf: model's text. Repeatable.",
        multiple=True,
    ),
    option("--split NAME", str, "The training split or the sheet, where there are several."),
    *SPELLING,
]
MEANING = [
    option("--test-data PATH", str, "The test set, if the data has none."),
    option("--test-fraction F", BELOW_ONE, "To hold out if there is no test set.", 0.2),
    option("--no-standardize", bool, "Leave a table's columns in their own scales."),
    option("--weight-column NAME", str, "How much each example counts."),
    option(
        "--categories COLUMN=A,B",
        str,
        "All the values of a column of text or labels, as public knowledge. Repeatable.",
        multiple=True,
    ),
    option(
        "--range COLUMN=LOW,HIGH",
        str,
        "Public bounds that scale a column of numbers. Repeatable.",
        multiple=True,
    ),
    option(
        "--min-people N",
        PEOPLE,
        "Simulate sites, which disclose only what so many people have. They take 5 by default.",
    ),
    option("--regression", bool, "Treat whole-number labels as quantities."),
]
DEVICE = option("--device", click.Choice(["cpu", "gpu"]), "By default, a GPU if JAX finds one.")


def reading(flags: Flags) -> dict[str, Any]:
    """The keywords of `data.load` for the `READING` options, apart from the split."""
    names = "client_column label_column encoding decimal delimiter header missing".split()
    same = {name: flags[name] for name in [*names, "person_column"]}
    return same | {"ignore_columns": flags["ignore_column"], "text_columns": flags["text_column"]}


def meaning(flags: Flags) -> dict[str, Any]:
    """Those for the `MEANING` options, apart from the test data."""
    names = "test_fraction regression weight_column min_people".split()
    same = {name: flags[name] for name in names}
    return same | {
        "standardize": not flags["no_standardize"],
        "categories": dict(_list("--categories", "blood=A,B,O", x) for x in flags["categories"]),
        "ranges": dict(_list("--range", "age=18,90", x) for x in flags["range"]),
    }


def _list(flag: str, example: str, spec: str) -> tuple[str, list[str]]:
    column, _, values = spec.partition("=")
    if not values:
        raise click.UsageError(f"{flag} must be such as {example}; got {spec!r}.")
    return column, [value.strip() for value in next(csv.reader([values], skipinitialspace=True))]
