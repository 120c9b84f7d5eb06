"""A tiny dataset in MNIST's four files."""

import gzip
import struct

import numpy as np

IMAGES = np.arange(36, dtype=np.uint8).reshape(4, 3, 3)
IDX = {
    f"{split}-{name}-ubyte": struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    + array.tobytes()
    for split, count in [("train", 4), ("t10k", 2)]
    for name, array in [
        ("images-idx3", IMAGES[:count]),
        ("labels-idx1", np.uint8([1, 0, 0, 1])[:count]),
    ]
}


def write_idx(folder):
    folder.mkdir(exist_ok=True)
    for name, content in IDX.items():
        (folder / f"{name}.gz").write_bytes(gzip.compress(content))
    return folder / "train-images-idx3-ubyte.gz"
