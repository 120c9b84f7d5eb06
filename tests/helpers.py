"""What the tests of every layer share: ways to run a program, and ways to compare results."""

import contextlib
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.extend.mlir import ir

import tff_jax as tff
from tff_jax_executor.values import devices
from tff_jax_proto import local, mlir_tools
from tff_jax_proto.module import Module
from tff_jax_proto.programs import subcomputations

DATA = Path(__file__).parent / "data"
FACTOR = 1  # It multiplies the numbers of generated programs. `--thorough` raises it.

# Every way to run a program, as options of a context.
STRATEGIES = {
    "reference": {"engine": "reference"},
    "compiled": {},
    "looped": {"group_size": 1},
    "vectorized": {"group_size": 2},
    "devices": {"devices": "cpu"},
}


@contextlib.contextmanager
def pretending_gpu(memory=1 << 36):
    """Makes the contexts that are created inside it take a GPU's path, on whatever device there is.

    They use its strategy, its rewrites, and the code that each module has for CUDA, unless that
    calls a CUDA library.
    """

    def target(device, deterministic=False):
        return devices.Target(device, "cuda", memory, deterministic)

    def platform_index(module, platform, original=Module.platform_index):
        needs_cuda = any(
            name in module.bytecode for name in (b"cusolver", b"cusparse", b"cuhybrid")
        )
        is_for_cpu = needs_cuda or module.platforms == ("cpu",)
        return original(
            module, "cpu" if is_for_cpu and jax.default_backend() == "cpu" else platform
        )

    with (
        mock.patch.object(devices, "target", target),
        mock.patch.object(Module, "platform_index", platform_index),
    ):
        yield


@contextlib.contextmanager
def gpu_path(memory=1 << 36, **options):
    """Enters a context with these options that takes a GPU's path."""
    with pretending_gpu(memory), tff.create_local_execution_context(**options):
        yield


# The compiled engine's ways to run clients.
WAYS = {
    "looped": lambda: tff.create_local_execution_context(group_size=1),
    "vectorized": lambda: tff.create_local_execution_context(group_size=2),
    "gpu": gpu_path,
}


@contextlib.contextmanager
def unoptimized():
    """Compiles without LLVM's optimizer, which takes seconds over one `jax.random.normal`.

    It is for an oracle or an input, never for a kernel or a rewrite whose results are under test.
    With `--thorough` it changes nothing.
    """
    name = "jax_disable_most_optimizations"
    before = jax.config.read(name)
    jax.config.update(name, before or FACTOR == 1)
    try:
        yield
    finally:
        jax.config.update(name, before)


def at_clients(function, member):
    """Traces a JAX function for the type `member`, and maps it over the clients."""
    return map_over_clients(tff.jax_computation(function, member), member)


def map_over_clients(computation, member):
    """Maps a computation that is traced already over clients that each have a `member`."""
    return tff.federated_computation(lambda xs: tff.federated_map(computation, xs), clients(member))


def clients(member):
    return tff.FederatedType(member, tff.CLIENTS)


def server(member):
    return tff.FederatedType(member, tff.SERVER)


def assert_same(actual, expected, rtol=1e-5, atol=1e-6):
    """Asserts equal containers, dtypes and shapes, and close values."""
    actual_leaves, actual_tree = jax.tree.flatten(actual)
    expected_leaves, expected_tree = jax.tree.flatten(expected)
    assert actual_tree == expected_tree
    for got, want in zip(actual_leaves, expected_leaves):
        if callable(want) or isinstance(want, str | bytes):
            assert got == want
            continue
        if isinstance(want, jax.Array) and jax.dtypes.issubdtype(want.dtype, jax.dtypes.prng_key):
            assert got.dtype == want.dtype
            got = jax.random.key_data(got)
            want = jax.random.key_data(want)
        got = np.asarray(got)
        want = np.asarray(want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want)
        else:
            wide = np.complex128 if want.dtype.kind == "c" else np.float64
            np.testing.assert_allclose(got.astype(wide), want.astype(wide), rtol, atol)


def product_dtypes(computation):
    """Returns the element types of the operands of its matrix products and convolutions."""
    found = set()
    for node in subcomputations(computation.to_proto()):
        if node.HasField("xla"):
            with mlir_tools.context():
                module = ir.Module.parse(local.read(node).module.bytecode)
                for op in mlir_tools.nested_operations(module.operation):
                    if op.name in ("stablehlo.dot_general", "stablehlo.convolution"):
                        found.update(str(operand.type.element_type) for operand in op.operands)
    return found


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def run_python(code, *args, **options):
    """Runs `code` in a new process, and returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.strip()


@contextlib.contextmanager
def count_compiles():
    """Yields a list that gains an item whenever XLA compiles, on any thread."""
    compiles = []

    def listen(event, seconds, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            compiles.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiles
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
