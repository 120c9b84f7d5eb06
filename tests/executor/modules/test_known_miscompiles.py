"""Small programs that XLA's options, a translation or `vmap` can get wrong in silence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tff_jax as tff
from helpers import WAYS, assert_same, at_clients, clients, run_python

I32 = np.int32
F32 = np.float32


@pytest.fixture(params=WAYS)
def way(request):
    with WAYS[request.param]():
        yield


def assert_everywhere(function, values, expected):
    assert_same(list(map(tff.jax_computation(function, values[0]), values)), expected)
    assert_same(at_clients(function, values[0])(values), expected)


def test_an_inner_loop_that_runs_to_the_outer_loops_index(way):
    def pairs(n):
        return lax.fori_loop(0, n, lambda i, k: lax.fori_loop(0, i, lambda _, k: k + 1, k), 0)

    counts = list(I32([5, 0, 1, 8, 3]))
    assert_everywhere(pairs, counts, [n * (n - 1) // 2 for n in counts])


def test_an_inner_loop_that_reads_what_a_reduction_is_about_to_change(way):
    def step(state, _):
        weight, rate = state
        return lax.fori_loop(0, 2, lambda _, w: w * (1 - rate), weight), rate / 2

    @tff.federated_computation(clients(tff.SequenceType(F32)))
    def program(data):
        return tff.sequence_reduce(data, (F32(1), F32(0.5)), tff.jax_computation(step))

    weights = [weight for weight, _ in program([[0] * n for n in range(4)])]
    assert weights == [1, 0.5**2, (0.5 * 0.75) ** 2, (0.5 * 0.75 * 0.875) ** 2]


def test_a_loop_that_would_never_end_for_a_client_that_skips_it(way):
    def halve_until_odd(n):
        loop = lambda n: lax.while_loop(lambda m: m % 2 == 0, lambda m: m // 2, n)  # noqa: E731
        return lax.cond(n != 0, loop, lambda n: n, n)

    assert_everywhere(halve_until_odd, list(I32([24, 0, 7, 0])), list(I32([3, 0, 7, 0])))


def test_a_loop_that_would_never_end_on_a_finished_clients_state(way):
    def step(n, x):  # Never ends for 0.
        return n + x - lax.while_loop(lambda m: m != 1, lambda m: m // 2, n)

    @tff.federated_computation(clients(tff.SequenceType(I32)))
    def program(data):
        return tff.sequence_reduce(data, I32(2), tff.jax_computation(step))

    assert program([[0, 0]] + [[4] * n for n in range(3, 8)]) == [0, 11, 14, 17, 20, 23]


def test_an_operation_that_calls_a_function_of_its_module(way):
    values = [F32([3, 9, 1, 7]), F32([8, 2, 4, 6])]
    expected = [[F32([9, 7]), I32([1, 3])], [F32([8, 6]), I32([0, 3])]]
    assert_everywhere(lambda x: list(lax.approx_max_k(x, 2)), values, expected)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, I32, np.uint32, np.bool_, np.float16])
def test_a_constant_is_converted_by_xlas_rules_and_not_numpys(dtype, way):
    constant = jnp.array([np.nan, np.inf, -np.inf, 1e10, 300, -1, -0.5], F32)

    def function(x):
        return x + constant.astype(dtype)

    values = [np.zeros(7, dtype)] * 2
    assert_everywhere(function, values, list(map(jax.jit(function), values)))


@pytest.mark.slow
@pytest.mark.parametrize("library", ["linalg.cholesky", "fft.rfft2"])
def test_a_library_that_waits_for_xlas_threads_on_every_core(library):
    """In another process, which is ended if it hangs. The many sorts move it onto those threads."""
    code = f"""
        import faulthandler
        import jax.numpy as jnp, numpy as np, tff_jax as tff

        faulthandler.dump_traceback_later(60, exit=True)
        w = np.tile(np.eye(200, dtype=np.float32), (32, 1, 1))

        def work(w, x, xp=jnp):
            return abs(xp.{library}(w * sum(xp.sort(w[i, 0] * x)[-1] for i in range(32)))).sum()

        @tff.federated_computation(
            tff.FederatedType(w, tff.SERVER), tff.FederatedType(np.float32, tff.CLIENTS)
        )
        def program(w, xs):
            each = tff.jax_computation(lambda w, x: work(w, x))
            return tff.federated_map(each, (tff.federated_broadcast(w), xs))

        xs = [1.0, 2.0, 3.0, 4.0]
        expected = [work(w, x, np) for x in xs]
        print(all(np.allclose(program(w, xs), expected, rtol=1e-3) for _ in range(10)))
    """
    assert run_python(code) == "True"
