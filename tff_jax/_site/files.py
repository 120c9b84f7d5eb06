"""A site's files. They are read again once they change, as after a patient withdraws consent."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from tff_jax._support import destinations
from tff_jax.data._dataset import FederatedData, rows_of
from tff_jax.data._remote import Json
from tff_jax.data.readers import files
from tff_jax.data.readers.base import Options
from tff_jax.data.tasks import loading, summary
from tff_jax.data.tasks.at_sites.holdings import SiteDataset, people_in
from tff_jax.data.tasks.preparation import Splits


class SiteFiles:
    def __init__(
        self, name: str, data: str, test_data: str | None, split: str | None, options: Json
    ) -> None:
        self._name = name
        self._data = data
        self._test_data = test_data
        self._split = split
        self._options = options
        self._stamps = self._stamped()
        self._problem = ""
        self.holdings: SiteDataset | None = self._opened()  # `None` while the files can't be read.

    def summary(self) -> list[str]:
        holdings = self.current()
        train = holdings.splits.train
        test = holdings.splits.test
        more = "" if test is None else f" and {test.sizes.sum():,} to test on"
        lines = [f"{train.sizes.sum():,} rows{more}, of {summary.some(train.features)}"]
        if holdings.label:
            lines.append(f"Label: {holdings.label}")
        if people := rows_of(train).people:
            lines.append(f"People: {people_in(train):,}, told apart by {people.column}")
        else:
            lines.append("People: one for each row. If some have several, give --person-column")
        return lines

    def refresh(self) -> bool:
        """Returns whether it had to read them again."""
        stamps = self._stamped()
        if stamps == self._stamps and self.holdings:
            return False
        self._stamps = stamps
        self.holdings = None
        try:
            self.holdings = self._opened()
        except (ValueError, OSError) as error:
            self._problem = f"The data has changed, and can't be read. {error}"
        return True

    def current(self) -> SiteDataset:
        if self.holdings is None:
            raise ValueError(self._problem)
        return self.holdings

    def _opened(self) -> SiteDataset:
        return SiteDataset(self._read, Options(**self._options), files.tell)

    def _read(self, options: Options) -> Splits:
        """All the rows are this one client's."""
        found = loading.read_splits(self._data, options, self._split, 0, self._test_data, True)

        def whole(data: FederatedData) -> FederatedData:
            rows = rows_of(data).as_stored()
            return FederatedData([self._name], data.sizes.sum(keepdims=True), rows)

        held = None if found.test is None else whole(found.test)
        return found._replace(train=whole(found.train), test=held)

    def _stamped(self) -> set[tuple[object, ...]]:
        """They have the time of each file's last change of status, which no copy can set back."""
        stamps: set[tuple[object, ...]] = set()
        for path in self._paths():
            with contextlib.suppress(OSError):  # One that is gone has no stamp, which is a change.
                status = path.stat()
                stamps.add((path, status.st_ino, status.st_size, status.st_ctime_ns))
        return stamps

    def _paths(self) -> Iterator[Path]:
        for given in filter(None, [self._data, self._test_data]):
            path = Path(given).expanduser()
            # A folder's own stamp changes with any file in it, and so with a run's.
            yield from (each for each in destinations.files_of(path) if not each.is_dir())
            if path.is_file():
                yield path.with_name(f"{path.name}-wal")  # A database's journal.
