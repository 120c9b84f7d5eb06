"""JAX's own cases for each primitive, on every path, against plain `jax.jit`.

A seeded sample runs by default, and all of them with `--thorough`.
"""

import collections
import functools
import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tff_jax as tff
from helpers import WAYS, map_over_clients, unoptimized

# They use deprecated and lossy forms.
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]


@functools.cache
def harnesses():
    with warnings.catch_warnings(action="ignore"):
        from jax._src.internal_test_util import test_harnesses

    return {harness.fullname: harness for harness in test_harnesses.all_harnesses}


def pytest_generate_tests(metafunc):
    names = sorted(harnesses())
    if not metafunc.config.getoption("thorough"):
        groups = collections.defaultdict(list)
        rng = random.Random(0)
        for name in names:
            groups[harnesses()[name].group_name].append(name)
        names = [rng.choice(group) for group in groups.values()]
    metafunc.parametrize("name", names)


def as_plain(value):
    is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if is_key else value)


def assert_close(actual, expected, rounding):
    """Floats may differ by rounding, relative to the largest of an array, as sums are reordered."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, want in zip(*(map(as_plain, jax.tree.leaves(x)) for x in (actual, expected))):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if not jnp.issubdtype(want.dtype, jnp.inexact):
            np.testing.assert_array_equal(got, want)
            continue
        tolerance = 8 * max(float(jnp.finfo(want.dtype).eps), rounding)
        got = got.astype(np.complex128)
        want = want.astype(np.complex128)
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, tolerance, tolerance * scale)


def test_harness(name):
    harness = harnesses()[name]
    if not harness.filter(jax.default_backend()):
        pytest.skip("JAX does not implement it")

    def function(arguments):
        return harness.dyn_fun(*arguments[1:])

    def arguments(seed):  # The first keeps a case without any from being the same for all.
        made = harness.dyn_args_maker(np.random.RandomState(seed))
        return np.int32(seed), *jax.tree.map(jnp.asarray, made)

    try:
        with unoptimized():
            values = list(map(arguments, range(3)))
            expected = jax.block_until_ready(list(map(jax.jit(function), values)))
    except Exception:
        pytest.skip("jax.jit does not run it")
    dtypes = [x.dtype for x in jax.tree.leaves((values[0], expected[0]))]
    try:
        local = tff.jax_computation(function, values[0])
    except TypeError as refusal:
        assert "TFF has no dtype" in str(refusal)
        pytest.xfail("refused: TFF has no such dtype")
    rounding = max((jnp.finfo(d).eps for d in dtypes if jnp.issubdtype(d, jnp.inexact)), default=0)
    check = functools.partial(assert_close, rounding=float(rounding))
    check(local(values[0]), expected[0])
    with unoptimized(), tff.create_local_execution_context(engine="reference"):
        check(local(values[0]), expected[0])
    program = map_over_clients(local, values[0])
    for way in WAYS.values():
        with way():
            check(program(values), expected)
