"""The datasets that have a name."""

import gzip
import hashlib
import http.client
import re
import urllib.request
import zlib
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tff_jax.data import _storage
from tff_jax.data._dataset import FederatedData, from_arrays, from_clients
from tff_jax_proto.files import write_atomically

NAMES = ["digits", "synthetic", "mnist", "fashion-mnist"]

_FILES = [f"{s}-{kind}-ubyte" for s in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]


class Download(NamedTuple):
    url: str
    checksums: list[str]  # The SHA-256 of each of the files, decompressed.
    system_folder: Path | None = None


DOWNLOADS = {
    "mnist": Download(
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        [
            "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        ],
    ),
    "fashion-mnist": Download(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        [
            "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        ],
        Path("/usr/share/datasets/fashion-mnist"),  # Debian's package dataset-fashion-mnist.
    ),
}


def digits() -> FederatedData:
    """1,797 of the 8x8 "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak
    (UCI Machine Learning Repository, 1998, CC BY 4.0)."""
    with (resources.files(__package__) / "digits.npz").open("rb") as file, np.load(file) as arrays:
        return from_arrays((arrays["x"] / np.float32(16), arrays["y"]))


def synthetic(name: str, seed: int) -> FederatedData:
    """Synthetic(alpha, beta) from the FedProx paper (Li et al., 2020), with 30 clients.

    Alpha is how much the clients' true models differ, and beta how much their inputs do.
    """
    match = re.fullmatch(r"synthetic(?::(\d*\.?\d+),(\d*\.?\d+))?", name)
    if not match:
        raise ValueError(
            f"Write synthetic, or synthetic:ALPHA,BETA as in synthetic:0.5,1, not {name!r}."
        )
    alpha, beta = map(float, match.groups("1"))
    rng, clients = np.random.default_rng([seed, 4]), {}
    for client, size in enumerate(rng.lognormal(4, 2, 30).astype(int) + 50):
        model = rng.normal(rng.normal(0, alpha), 1, (61, 10))  # Weights, then biases.
        x = rng.normal(rng.normal(rng.normal(0, beta), 1, 60), np.arange(1, 61) ** -0.6, (size, 60))
        clients[client] = x.astype(np.float32), (x @ model[:60] + model[60]).argmax(axis=1)
    return from_clients(clients)


def fetch(name: str) -> Path:
    """A folder with the four IDX files, which are downloaded if they aren't on this machine."""
    url, checksums, system = DOWNLOADS[name]
    if system and all(_has(system, *pair) for pair in zip(_FILES, checksums)):
        return system
    folder = _storage.cache_folder() / name
    for file, checksum in zip(_FILES, checksums):
        if _has(folder, file, checksum):
            continue
        try:
            with urllib.request.urlopen(f"{url}{file}.gz", timeout=30) as response:
                content = response.read()
            problem = None if _checksum(content) == checksum else "its checksum is wrong"
        except (OSError, http.client.HTTPException) as error:
            problem = str(getattr(error, "reason", error))
            getattr(error, "close", lambda: None)()
        if problem:
            raise OSError(
                f"Can't download {url}{file}.gz ({problem}). Get "
                f"{', '.join(f + '.gz' for f in _FILES)} "
                f"another way and put them in {folder}, or give the path of a folder that has them."
            )
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / f"{file}.gz", content)
        (folder / file).unlink(missing_ok=True)  # A damaged copy, which would be read first.
    return folder


def _has(folder: Path, file: str, checksum: str) -> bool:
    paths = [path for path in (folder / file, folder / f"{file}.gz") if path.is_file()]
    return bool(paths) and _checksum(paths[0].read_bytes()) == checksum


def _checksum(content: bytes) -> str | None:
    try:
        return hashlib.sha256(
            gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
        ).hexdigest()
    except (OSError, EOFError, zlib.error):
        return None
