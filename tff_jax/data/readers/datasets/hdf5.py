"""TFF's HDF5: `examples/<client>/<feature>`."""

from collections.abc import Iterator
from typing import Any

from tff_jax._support import checks
from tff_jax.data import _table
from tff_jax.data._dataset import Piece
from tff_jax.data.readers.base import Options, Source


def pieces(source: Source, options: Options) -> Iterator[Piece]:
    h5py = checks.extra("h5py", "hdf5", "Reading HDF5")
    with h5py.File(source.path, "r") as file:
        if not isinstance(file.get("examples"), h5py.Group):
            raise ValueError(f"Expected TFF's group `examples`, found {list(file)[:9]}.")
        for client, group in file["examples"].items():
            arrays: Any = dict(group.items()) if isinstance(group, h5py.Group) else {client: ()}
            if not all(isinstance(x, h5py.Dataset) and x.shape for x in arrays.values()):
                raise ValueError(f"Expected an array for each feature under examples/{client}.")
            count = max(map(len, arrays.values()), default=0) or 1
            step = _table.rows_in_a_piece(sum(x.nbytes for x in arrays.values()) // count)
            for start in range(0, count, step):
                yield Piece({name: x[start : start + step] for name, x in arrays.items()}, [client])
