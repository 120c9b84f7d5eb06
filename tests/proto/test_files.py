"""`save`, `load` and `to_hlo`."""

import gzip
import os
import random
import shutil
import struct
from pathlib import Path

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from federated_language.proto import computation_pb2 as pb

import samples
import tff_jax as tff
from helpers import DATA, assert_same, clients, run_python
from tff_jax_proto.programs import subcomputations
from tff_jax_proto.schemas import hlo_outline_pb2, payload_pb2

I32, F32 = np.int32, np.float32
SAMPLES = sorted((DATA / "saved").glob("*.tffjax"))
subtract = tff.jax_computation(lambda x, y: x - y, I32, I32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "computation.tffjax"


@pytest.fixture(scope="module")
def defined_sample(tmp_path_factory):
    """The path of the sample program, as this process traces and saves it."""
    path = tmp_path_factory.mktemp("sample") / "sample.tffjax"
    tff.save(samples.define(), path)
    return path


def test_there_is_a_sample_from_each_jax_series():
    assert {sample.name[:11] for sample in SAMPLES} >= {"v1-jax-0.10", "v1-jax-0.12"}


@pytest.mark.slow
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
def test_stored_samples_run(sample, engine):
    samples.check_sample(tff.load(sample))


@pytest.mark.slow
def test_a_new_process_runs_a_custom_call_first(path, engine):
    tff.save(
        tff.jax_computation(
            lambda x: {"root": jnp.linalg.cholesky(x)}, (F32, [None] * 2), polymorphic_shapes="n, n"
        ),
        path,
    )
    code = """
        import sys, tff_jax as tff
        tff.set_local_execution_context(engine=sys.argv[2])
        print(tff.load(sys.argv[1])([[4, 0], [0, 9]])["root"].tolist())
    """
    assert run_python(code, path, engine) == "[[2.0, 0.0], [0.0, 3.0]]"


@pytest.mark.slow
def test_a_new_process_runs_and_differentiates_a_whole_program(defined_sample):
    code = "import sys, samples, tff_jax; samples.check_sample(tff_jax.load(sys.argv[1])); print(1)"
    assert run_python(code, defined_sample, cwd=DATA.parent) == "1"


@pytest.mark.slow
def test_the_same_program_gives_the_same_bytes_from_any_folder(defined_sample, tmp_path):
    folder = tmp_path / "private-folder"
    folder.mkdir()
    for name in ("samples.py", "helpers.py"):
        shutil.copy(DATA.parent / name, folder)
    run_python("import samples, tff_jax; tff_jax.save(samples.define(), 'there')", cwd=folder)
    saved = (folder / "there").read_bytes()
    assert saved == defined_sample.read_bytes()
    for text in (b"private-folder", b".py", b"site-packages"):
        assert text not in saved


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    tff.save(subtract, path)

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        tff.save(tff.jax_computation(lambda: 1), path)
    assert list(path.parent.iterdir()) == [path]
    assert tff.load(str(path))(5, 3) == 2


def test_what_cannot_be_saved(path):
    with pytest.raises(TypeError, match=r"polymorphic.*fn_for_argument_type"):
        tff.save(tff.jax_computation(lambda x: x), path)
    with pytest.raises(TypeError, match="Can't save a function"):
        tff.save(lambda x: x, path)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        tff.save(subtract, path / "inside")
    with pytest.raises(IsADirectoryError):
        tff.save(subtract, path.parent)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:5], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"\n", "altered"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data[:12] + struct.pack("<I", 3) + data[16:], "version 3.*Upgrade"),
        (lambda data: data.replace(b"\r\n", b"\n"), "text mode"),
        (lambda data: b"\xef\xbb\xbf" + data, "text editor"),
        (gzip.compress, "gzip"),
        (lambda data: b"name,age\nada,36\n", "neither"),
        (lambda data: b"\x80\x04K\x01.", "neither"),
        (
            lambda data: pb.Computation(type=fl.TensorType(I32).to_proto()).SerializeToString(),
            "neither",
        ),
    ],
)
def test_bad_files_are_refused_with_the_cause(path, change, message):
    tff.save(subtract, path)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ValueError, match=f"Can't load .*computation.tffjax.*{message}"):
        tff.load(path)


def test_a_file_over_the_size_limit_is_refused_unread(path):
    with open(path, "wb") as file:
        file.truncate(3 << 30)
    with pytest.raises(ValueError, match="at most 2 GiB"):
        tff.load(path)


def set_payload_version(proto):
    payload = payload_pb2.StableHloPayload.FromString(proto.xla.hlo_module.value)
    payload.version = 2
    proto.xla.hlo_module.value = payload.SerializeToString()


def set_index(index):
    return lambda proto: setattr(proto.xla.parameter.struct.element[1].tensor, "index", index)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (set_index(2), "out of range"),
        (set_index(0), "repeated"),
        (lambda p: p.xla.parameter.struct.element.pop(), "structure"),
        (
            lambda p: p.type.function.result.CopyFrom(fl.TensorType(F32).to_proto()),
            "module has int32",
        ),
        (set_payload_version, "version 2.*Upgrade"),
        (lambda p: setattr(p.xla.hlo_module, "type_url", "other"), "Unknown XLA payload"),
        (lambda p: setattr(p.xla.hlo_module, "value", b"\x08\x01\x12\x03\x0a\x01x"), "damaged"),
        (lambda p: setattr(p.reference, "name", "free"), "does not define"),
        (lambda p: p.tensorflow.SetInParent(), "TensorFlow"),
    ],
)
def test_bad_bare_protos_are_refused(path, change, message):
    proto = pb.Computation.FromString(subtract.to_proto().SerializeToString())
    change(proto)
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(ValueError, match=message):
        tff.load(path)


def nest(levels):
    computation = tff.jax_computation(lambda x: x + 1, I32)
    for _ in range(levels):
        computation = tff.federated_computation((lambda f: lambda x: f(x))(computation), I32)
    return computation


def test_the_limit_on_nesting(path):
    tff.save(nest(12), path)
    assert tff.load(path)(1) == 2
    with pytest.raises(ValueError, match=r"limit of 100 levels.*plain Python functions"):
        tff.save(nest(16), path)

    def field(number, body):
        size = bytes([len(body) & 127 | 128, len(body) >> 7 & 127 | 128, len(body) >> 14])
        return bytes([number << 3 | 2]) + size + body

    deep = b""
    for _ in range(20_000):  # A sequence of sequences of sequences...
        deep = field(pb.Type.SEQUENCE_FIELD_NUMBER, field(1, deep))
    path.write_bytes(field(1, deep))
    with pytest.raises(ValueError, match="limit of 100 levels"):
        tff.load(path)


def mutate(data, rng):
    at, other = rng.randrange(rng.choice([64, len(data)])), rng.randrange(len(data))
    noise = rng.randbytes(rng.randint(1, 9))
    return rng.choice(
        [
            data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :],
            data[:at] + noise + data[at + len(noise) :],
            data[:at] + noise + data[at:],
            data[:at] + data[at + len(noise) :],
            data[:at] + data[other:],
            data[:at],
            data[at:],
        ]
    )


def test_a_mutated_file_gives_the_right_computation_or_a_clear_error(path):
    rng, refused = random.Random(0), 0
    tff.save(subtract, path)
    originals = [(file.read_bytes(), tff.load(file)) for file in [path, *SAMPLES]]
    for _ in range(4000):
        data, original = rng.choice(originals)
        path.write_bytes(mutate(data, rng))
        try:
            assert tff.load(path) == original
        except ValueError as error:
            assert str(error).startswith("Can't load")
            refused += 1
    assert refused > 3900


def test_to_hlo_writes_what_an_older_xla_reads(engine):
    def gradient(model, x):
        return jax.grad(lambda m: jnp.sum(jax.nn.gelu(x @ m["w"] + m["b"], False)))(model)

    model = {"w": np.ones((3, 2), F32), "b": F32([0.5, -1])}
    local = tff.jax_computation(lambda x: gradient(model, x), (F32, [3]))
    program = tff.federated_computation(
        lambda xs: tff.federated_sum(tff.federated_map(local, xs)), clients((F32, [3]))
    )
    converted = tff.to_hlo(program)
    xs = [F32([1, 0, -1]), F32([0.5, 0.25, 0])]
    gradients = [jax.device_get(jax.jit(gradient)(model, x)) for x in xs]
    assert_same(converted(xs), jax.tree.map(np.add, *gradients))
    (payload,) = [
        n.xla.hlo_module for n in subcomputations(converted.to_proto()) if n.HasField("xla")
    ]
    assert payload.type_url == "type.googleapis.com/xla.HloModuleProto"
    assert Path(__file__).name.encode() not in payload.value
    outline = hlo_outline_pb2.HloOutline.FromString(payload.value)
    ids = [each.id for computation in outline.computations for each in computation.instructions]
    assert len(set(ids)) == len(ids)
    assert max(ids) < 2**31
    assert tff.to_hlo(converted) == converted == tff.to_hlo(program)


@pytest.mark.parametrize(
    ("function", "shape", "message"),
    [
        (jnp.sum, [None], "static shapes"),
        (jnp.linalg.cholesky, [2, 2], "custom call lapack_spotrf"),
    ],
)
def test_to_hlo_says_what_prevents_it(function, shape, message):
    with pytest.raises(ValueError, match=message):
        tff.to_hlo(tff.jax_computation(function, (F32, shape)))


def test_to_hlo_spells_out_newer_operations():
    def function(x):
        return jnp.take_along_axis(x, x.argmax(1)[:, None], 1), jax.lax.top_k(jnp.sinh(x), 1)[0]

    x = F32([[1, 2], [4, 3]])
    converted = tff.to_hlo(tff.jax_computation(function, x))
    assert_same(converted(x), (F32([[2], [4]]), np.sinh(F32([[2], [4]]))))
    payload = converted.to_proto().xla.hlo_module
    assert (
        "batching_dims" not in tff.xla_serialization.unpack_xla_computation(payload).as_hlo_text()
    )
