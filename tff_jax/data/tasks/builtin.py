"""The datasets that have a name."""

import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tff_jax._support.cache_folder import cache_folder
from tff_jax.data._dataset import FederatedData, Piece, from_arrays, from_clients
from tff_jax.data._streams import Stream
from tff_jax.data.readers.base import Options
from tff_jax.data.readers.files import Files

NAMES = ["digits", "synthetic", "mnist", "fashion-mnist", "federated-emnist", "cifar-100"]

_FILES = [
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
]
_TFF = "https://storage.googleapis.com/tff-datasets-public/"
_IMAGES = {"pixels": (np.float32, (28, 28)), "image": (np.uint8, (32, 32, 3))}


class Download(NamedTuple):
    """Where a dataset's files come from."""

    url: str
    checksums: list[str]  # The SHA-256 of each of the files.
    system_folder: Path | None = None  # Where a system's package puts them.
    files: Sequence[str] = _FILES


DOWNLOADS = {
    "mnist": Download(
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        [
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ],
    ),
    "fashion-mnist": Download(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        [
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ],
        Path("/usr/share/datasets/fashion-mnist"),  # Debian's package dataset-fashion-mnist.
    ),
    "federated-emnist": Download(
        _TFF,
        ["c3aaf91b4cf4e69d53d81627ad119eccdc878ff906f68e66063ff10f67faad48"],
        files=["emnist_all.sqlite.lzma"],
    ),
    "cifar-100": Download(
        _TFF,
        ["23d3916c9caa33395737ee560cc7cb77bbd05fc7b73647ee7be3a7e764172939"],
        files=["cifar100.sqlite.lzma"],
    ),
}


class _Images(Files):
    """One of TFF's files, which store no shapes. EMNIST's has its digits as splits of their own."""

    def training_split(self) -> str:
        return "all_train" if "all_train" in self.splits else super().training_split()

    def adapted(self, piece: Piece) -> Piece:
        features = dict(super().adapted(piece).features)
        for name in features.keys() & _IMAGES.keys():
            dtype, shape = _IMAGES[name]
            features[name] = features[name].astype(dtype).reshape(-1, *shape)
        return piece._replace(features=features)


def downloaded(name: str, options: Options) -> Files:
    """Opens one of `DOWNLOADS`, after fetching any of its files that are missing."""
    paths = _fetch(name)
    return _Images(paths[0], options) if len(paths) == 1 else Files(paths[0].parent, options)


def digits() -> FederatedData:
    """Returns 1,797 images of digits, 8 by 8.

    They are from "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI
    Machine Learning Repository, 1998, CC BY 4.0).
    """
    with (resources.files(__package__) / "digits.npz").open("rb") as file, np.load(file) as arrays:
        return from_arrays((arrays["x"] / np.float32(16), arrays["y"]))


def synthetic(name: str, seed: int) -> FederatedData:
    """Returns Synthetic(alpha, beta) from the FedProx paper (Li et al., 2020), with 30 clients.

    Alpha is how much the clients' true models differ, and beta how much their inputs do.
    """
    match = re.fullmatch(r"synthetic(?::(\d*\.?\d+),(\d*\.?\d+))?", name)
    if not match:
        raise ValueError(
            f"Write synthetic, or synthetic:ALPHA,BETA as in synthetic:0.5,1, not {name!r}."
        )
    alpha, beta = map(float, match.groups("1"))
    rng = np.random.default_rng([seed, Stream.SYNTHETIC_DATA])
    sizes = rng.lognormal(4, 2, 30).astype(int) + 50
    deviations = np.arange(1, 61) ** -0.6
    clients = {}
    for client, size in enumerate(sizes):
        model = rng.normal(rng.normal(0, alpha), 1, (61, 10))  # 60 rows of weights, then biases.
        means = rng.normal(rng.normal(0, beta), 1, 60)
        x = rng.normal(means, deviations, (size, 60))
        y = (x @ model[:60] + model[60]).argmax(axis=1)
        clients[client] = x.astype(np.float32), y
    return from_clients(clients)


def _fetch(name: str) -> list[Path]:
    """Returns a dataset's files, which are downloaded if they aren't on this machine."""
    import pooch  # It takes a while to import.

    url, checksums, system_folder, files = DOWNLOADS[name]
    if system_folder and all((system_folder / file).exists() for file in files):
        return [system_folder / file for file in files]
    folder = cache_folder() / name
    pooch.get_logger().setLevel("WARNING")
    paths = [folder / file for file in files]
    for place, (file, checksum) in enumerate(zip(files, checksums)):
        unpacked = paths[place].with_suffix("")
        if unpacked.exists():  # The user has put it there.
            paths[place] = unpacked
            continue
        try:
            pooch.retrieve(url + file, checksum, file, folder)
        except (OSError, ValueError) as error:
            problem = "its checksum is wrong" if type(error) is ValueError else error
            raise OSError(
                f"Can't download {url}{file} ({problem}). Get {', '.join(files)} another way "
                f"and put them in {folder}, or give the path of a folder that has them."
            ) from error
    return paths
