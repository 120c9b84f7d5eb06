"""All that a caller of `load` asks for, and its form as JSON, which a run stores."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tff_jax.data.readers.base import Conventions, Known, Options
from tff_jax.data.readers.files import Readable
from tff_jax.data.tasks import sources
from tff_jax.data.tasks.findings import TaskOptions
from tff_jax.data.tasks.origins import Json
from tff_jax.data.tasks.sources import Splits

_READING = (
    "client_column label_column ignore_columns text_columns encoding decimal delimiter header "
    "missing person_column is_raw"
).split()
_MEANING = (
    "test_fraction standardize regression seed weight_column categories ranges needs_label "
    "max_length min_people"
).split()


class Request(NamedTuple):
    """A source, how to read it, and what to make of it."""

    source: Readable
    options: Options
    wishes: TaskOptions
    split: str | None = None
    test_source: Readable | None = None

    def read(self) -> Splits:
        """Reads the source. `options.known` gets what its files show."""
        return sources.read_splits(
            self.source, self.options, self.split, self.wishes.seed, self.test_source
        )

    def arguments(self) -> Json:
        """Returns all but the sources and a pretrained model's processor, as JSON."""
        arguments = {name: getattr(self.options, name) for name in _READING}
        arguments |= {name: getattr(self.wishes, name) for name in _MEANING}
        arguments |= {
            "categories": _lists_of(str, self.wishes.categories),
            "ranges": _lists_of(float, self.wishes.ranges),
            "split": self.split,
            "conventions": self.options.conventions._asdict(),
        }
        return _as_json(arguments)

    def with_arguments(self, arguments: Json) -> "Request":
        """Returns a request for the same sources, with some or all of the `arguments` changed."""
        merged = self.arguments() | arguments
        options = dataclasses.replace(
            self.options,
            conventions=Conventions(**merged["conventions"]),
            known=Known(),
            **{name: merged[name] for name in _READING},
        )
        wishes = self.wishes._replace(**{name: merged[name] for name in _MEANING})
        return self._replace(options=options, wishes=wishes, split=merged["split"])

    def with_seed(self, seed: int) -> "Request":
        """Returns the same request with another seed."""
        return self._replace(wishes=self.wishes._replace(seed=seed))


def _lists_of(kind: type, by_column: Mapping[Any, Any] | None) -> Mapping[Any, Any]:
    """Writes each column's values in one way, so that 18 and "18.0" make the same request."""
    try:
        return {column: list(map(kind, values)) for column, values in (by_column or {}).items()}
    except (TypeError, ValueError):  # Fitting an encoding refuses these, with the reason.
        return by_column or {}


def _as_json(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(name): _as_json(each) for name, each in value.items()}
    if isinstance(value, Iterable):
        return [_as_json(each) for each in value]
    return str(value)
