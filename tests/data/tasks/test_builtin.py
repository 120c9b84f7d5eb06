"""The datasets that have a name, and what is said of a dataset."""

import functools
import hashlib
import http.server
import threading

import numpy as np
import pytest

from idx_files import IDX, write_idx
from tff_jax import data
from tff_jax.data.tasks import builtin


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


def test_a_download_happens_once_and_is_checked(tmp_path, monkeypatch):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    write_idx(tmp_path / "site")
    monkeypatch.setenv("TFF_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    with http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "site")
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        served = [(tmp_path / "site" / f"{name}.gz").read_bytes() for name in IDX]
        checksums = [hashlib.sha256(content).hexdigest() for content in served]
        download = builtin.Download(f"http://127.0.0.1:{server.server_port}/", checksums)
        try:
            monkeypatch.setitem(
                builtin.DOWNLOADS, "mnist", download._replace(checksums=["0" * 64] * 4)
            )
            with pytest.raises(OSError, match="checksum is wrong"):
                data.load("mnist")
            assert not list((tmp_path / "cache").rglob("*ubyte*"))
            monkeypatch.setitem(builtin.DOWNLOADS, "mnist", download)
            assert data.load("mnist").test.sizes.tolist() == [2]
        finally:
            server.shutdown()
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
