"""TFF's HDF5: `examples/<client>/<feature>`."""

from collections.abc import Iterator

from tff_jax import _checks
from tff_jax.data import _table
from tff_jax.data._dataset import Piece
from tff_jax.data._readers.base import Options, Source


def pieces(source: Source, options: Options) -> Iterator[Piece]:
    h5py = _checks.extra("h5py", "hdf5", "Reading HDF5")

    def is_a(node: object, kind: type) -> bool:
        return isinstance(node, kind)

    with h5py.File(source.path, "r") as file:
        if not is_a(file.get("examples"), h5py.Group):
            raise ValueError(
                f"Expected the group `examples`, as TFF writes, found {list(file)[:9]}."
            )
        for client, group in file["examples"].items():
            arrays = dict(group.items()) if is_a(group, h5py.Group) else {client: None}
            if not all(is_a(array, h5py.Dataset) and array.shape for array in arrays.values()):
                raise ValueError(f"Expected an array for each feature under examples/{client}.")
            count = max(map(len, arrays.values()), default=0) or 1
            step = _table.rows_in_a_piece(sum(a.nbytes for a in arrays.values()) // count)
            for start in range(0, count, step):
                yield Piece({name: a[start : start + step] for name, a in arrays.items()}, [client])
