"""How a field of a spec declares its flag, its help and what a run's folder keeps of it."""

import dataclasses
import enum
from typing import Any

from tff_jax._support.checks import Unsuitable
from tff_jax.experiment import kinds


class Group(enum.Enum):
    """The headings of `--help`, in its order. Rules and other commands also take whole groups."""

    CLIENTS = "Data and clients"
    COLUMNS = "Columns"
    TEXT_FILES = "Text files"
    TASK = "Test set and encoding"
    MODEL = "Model"
    ALGORITHM = "Algorithm"
    VALIDATION = "Validation"
    SAMPLING = "Sampling"
    WORLD = "Stragglers and attackers"
    AGGREGATION = "Aggregation"
    PRIVACY = "Privacy"
    OUTPUT = "Output"
    HARDWARE = "Hardware"
    SITES = "Real sites"


class Kept(enum.Enum):
    """What `config.json` keeps of an option.

    A resumed run must match the `settings` there, and the default folder is named after them.
    """

    # Among the settings, unless it has its default. This suits a new option, since the runs from
    # before it keep their folders.
    COMPARED = enum.auto()
    # Among the settings even with its default, because stored runs have it so.
    ALWAYS = enum.auto()
    # Only in the `spec` that `--config` reads, so it may change when the run is resumed.
    NOTED = enum.auto()
    # Nowhere, because it belongs to a machine or to one call, and not to the experiment.
    NEVER = enum.auto()


@dataclasses.dataclass(frozen=True)
class Option:
    """All that is declared about one field of a spec.

    Attributes:
        group: Its heading in `--help`.
        kind: What values it takes.
        help: Its text in `--help`, and in the docstring of its part.
        default: Its value when it is left out.
        fallback: What `None` usually amounts to, for an option whose default the run may improve
            on. `--help` shows it, and the stored settings have it in place of `None`.
        kept: What `config.json` keeps of it.
        is_repeatable: Whether it holds a tuple, of a value for each time that its flag is given.
        is_usual: Whether it is among the dozen that `--help` shows first.
        can_vary: Whether a sweep may vary it.
        name: Its flag with underscores, which is unique in a spec. By default, the field's name.
        part: The field of `ExperimentSpec` that has it.
        field: Its field in that part.
    """

    group: Group
    kind: kinds.Kind
    help: str
    default: Any = None
    fallback: Any = None
    kept: Kept = Kept.COMPARED
    is_repeatable: bool = False
    is_usual: bool = False
    can_vary: bool = True
    name: str = ""
    part: str = ""
    field: str = ""

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    def checked(self, value: object) -> Any:
        """Returns the value in the form that a spec holds. `None` stands for the default."""
        if value is None:
            return self.default
        if not self.is_repeatable:
            return self.checked_item(value)
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(map(self.checked_item, items))

    def checked_item(self, value: object) -> Any:
        """Checks the value of one flag."""
        try:
            return self.kind.checked(value)
        except kinds.Misfit as misfit:
            raise Unsuitable(f"The value of {self.name}, {value!r}, {misfit}.") from None


def option(group: Group, kind: kinds.Kind, help: str, **details: Any) -> Any:
    """Declares a field of a spec's part. `details` are further attributes of `Option`."""
    if details.get("is_repeatable"):
        details.setdefault("default", ())
    if isinstance(kind, kinds.Switch):
        details.setdefault("default", False)
    declared = Option(group, kind, help, **details)
    return dataclasses.field(default=declared.default, metadata={"option": declared})


def declared_in(part: Any) -> list[Option]:
    """Lists the options of a part, or of its class, with their names filled in."""
    found = []
    for field in dataclasses.fields(part):
        declared = field.metadata["option"]
        name = declared.name or field.name
        found.append(dataclasses.replace(declared, name=name, field=field.name))
    return found
