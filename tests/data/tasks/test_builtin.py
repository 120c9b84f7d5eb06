"""The datasets that have a name, and what is said of a dataset."""

import contextlib
import functools
import hashlib
import http.server
import itertools
import lzma
import sqlite3
import threading

import numpy as np
import pytest

from idx_files import IDX, write_idx
from tff_jax import data
from tff_jax.data.tasks import builtin
from tff_jax_proto.schemas import example_pb2


def test_digits_and_synthetic():
    digits = data.load("digits", test_fraction=0).train[0]
    assert np.bincount(digits["y"]).tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
    assert (digits["x"].shape, digits["x"].max()) == ((1797, 8, 8), 1)
    for beta in 0, 2:
        clients = data.load(f"synthetic:1,{beta}", test_fraction=0).train
        inputs = [clients[client]["x"] for client in clients]
        assert (len(clients), clients.sizes.min() >= 50) == (30, True)
        assert np.std([x.mean() for x in inputs]) == pytest.approx(beta, abs=0.6)
        centred = np.concatenate([x - x.mean(axis=0) for x in inputs])
        np.testing.assert_allclose(centred.var(axis=0), np.arange(1, 61) ** -1.2, rtol=0.1)


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Serves `tmp_path / "site"` as the place where a dataset's files are."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    def serve(name, checksums=None):
        files = builtin.DOWNLOADS[name].files
        served = [(tmp_path / "site" / file).read_bytes() for file in files]
        checksums = checksums or [hashlib.sha256(content).hexdigest() for content in served]
        download = builtin.Download(
            f"http://127.0.0.1:{server.server_port}/", checksums, None, files
        )
        monkeypatch.setitem(builtin.DOWNLOADS, name, download)

    monkeypatch.setenv("TFF_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    handler = functools.partial(Handler, directory=tmp_path / "site")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield serve
        server.shutdown()


def write_tff(path, splits):
    """As TFF's public files are. A split has the columns of its two clients' one example each."""
    path.parent.mkdir()
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE examples(split_name, client_id, serialized_example_proto)")
        for (split, columns), client in itertools.product(splits.items(), range(2)):
            example = example_pb2.Example()
            for name, column in columns.items():
                values, feature = np.ravel(column[client]), example.features.by_name[name]
                (feature.floats if values.dtype.kind == "f" else feature.integers).values.extend(
                    values.tolist()
                )
            row = split, f"f{client}", example.SerializeToString()
            database.execute("INSERT INTO examples VALUES (?, ?, ?)", row)
        path.write_bytes(
            lzma.compress(
                database.serialize(), lzma.FORMAT_ALONE if "cifar" in path.name else lzma.FORMAT_XZ
            )
        )


def test_federated_emnist(serve, tmp_path):
    pixels = np.random.default_rng(0).random((2, 28, 28), np.float32)
    splits = {
        f"{kind}_{part}": {"pixels": pixels if part == "train" else 1 - pixels, "label": labels}
        for kind, labels in {"all": [3, 61], "digits_only": [3, 9]}.items()
        for part in ("train", "test")
    }
    write_tff(tmp_path / "site/emnist_all.sqlite.lzma", splits)
    serve("federated-emnist")
    task = data.load("federated-emnist")
    assert (task.train.ids, task.test.ids, task.classes[-1]) == (("f0", "f1"), ("f0", "f1"), 61)
    np.testing.assert_array_equal(task.test["f1"]["x"], 1 - pixels[1:])
    assert data.load("federated-emnist", split="digits_only_train").classes[-1] == 9


def test_cifar_100(serve, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3))
    columns = {"image": images, "label": [0, 99], "coarse_label": [4, 13]}
    write_tff(tmp_path / "site/cifar100.sqlite.lzma", {"train": columns, "test": columns})
    serve("cifar-100")
    task = data.load("cifar-100")
    np.testing.assert_allclose(task.train["f0"]["x"], images[:1] / 255, 1e-6)
    assert task.classes[task.train["f1"]["y"][0]] == 99
    assert data.load("cifar-100", label_column="coarse_label").classes[-1] == 13


def test_a_download_happens_once_and_is_checked(serve, tmp_path):
    write_idx(tmp_path / "site")
    serve("mnist", ["0" * 64] * 4)
    with pytest.raises(OSError, match="checksum is wrong"):
        data.load("mnist")
    assert not list((tmp_path / "cache").rglob("*ubyte*"))
    serve("mnist")
    assert data.load("mnist").test.sizes.tolist() == [2]
    for served in (tmp_path / "site").iterdir():
        served.write_bytes(b"Another download would fail.")
    assert data.load("MNIST").train.sizes.tolist() == [4]
    (tmp_path / "cache/mnist/t10k-images-idx3-ubyte.gz").write_bytes(b"\x1f\x8b damaged")
    with pytest.raises(OSError, match=f"put them in {tmp_path / 'cache' / 'mnist'}"):
        data.load("mnist")
    (tmp_path / "cache/mnist/t10k-images-idx3-ubyte").write_bytes(IDX["t10k-images-idx3-ubyte"])
    assert data.load("mnist").test.sizes.tolist() == [2]


def test_describe_gives_the_label_skew():
    clients = data.from_arrays({"x": range(4), "label": list("aaab")}, [7, 7, 8, 8])
    text = data.describe(clients)
    assert "2 clients, 4 examples" in text
    assert "'a' (3), 'b' (1)" in text
    assert "Label skew: 0.250" in text  # Each is a quarter away from three in four.
    assert data.describe(clients.select([])) == "0 clients, 0 examples"
