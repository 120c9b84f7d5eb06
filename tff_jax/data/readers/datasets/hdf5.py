"""Reads TFF's HDF5, which has an array at `examples/<client>/<feature>`."""

from collections.abc import Iterator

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
            is_group = isinstance(group, h5py.Group)
            arrays = dict(group.items()) if is_group else {}
            are_arrays = all(isinstance(x, h5py.Dataset) and x.shape for x in arrays.values())
            if not (is_group and are_arrays):
                raise ValueError(f"Expected an array for each feature under examples/{client}.")
            # A client without examples still gets a piece, so that it is listed.
            count = max([1, *map(len, arrays.values())])
            step = _table.rows_in_a_piece(sum(x.nbytes for x in arrays.values()) // count)
            for start in range(0, count, step):
                yield Piece({name: x[start : start + step] for name, x in arrays.items()}, [client])
