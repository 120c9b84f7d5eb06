"""Computations give at sites what they give in a simulation, in NumPy and in TFF."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import helpers
import tff_jax as tff
from conformance_cases import CASES, read_case
from generated_programs import members, one_client, program_of, recipes
from helpers import assert_same, at_clients, clients, server
from site_helpers import CONSENTING, NAMES, Federation, recording, summing
from tff_jax_executor.values import held

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("calls at sites")]


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("sites")) as federation:
        yield federation.start(policy=CONSENTING)


@pytest.fixture
def sites(federation):
    with federation.server() as context:
        yield context


def test_generated_programs_agree_with_the_reference_engine(sites):
    @settings(max_examples=20 * helpers.FACTOR)
    @given(recipes, members, st.lists(one_client, min_size=3, max_size=3))
    def check(recipe, at_server, cohort):
        program = program_of(recipe, returned="sc")
        args = at_server, [value for value, _ in cohort], [sequence for _, sequence in cohort]
        with tff.create_local_execution_context(engine="reference"):
            expected = program(*args)
        assert_same(program(*args), expected)

    check()


def test_programs_from_tff_give_its_results(sites):
    cases = [read_case(name) for name in CASES]
    cases = [case for case in cases if case[3]["num_clients"] == len(NAMES)]
    cases = [case for case in cases if "*}@CLIENTS" not in str(case[0].type_signature.result)]
    assert len(cases) > 10
    for computation, args, expected, case in cases:
        assert_same(computation(*args), expected, **case["tolerance"])


def test_analytics_on_the_sites_rows(federation, sites):
    kinds = ["never", "former"]
    rows = sites.rows({"pressure": np.float32, "smoker": kinds})

    @tff.jax_computation
    def add(state, row):
        is_known = ~jnp.isnan(row["pressure"])
        counts = state[2] + (row["smoker"] == jnp.arange(-1, 2))
        return state[0] + jnp.where(is_known, row["pressure"], 0), state[1] + is_known, counts

    @tff.federated_computation(rows.type_signature)
    def survey(rows):
        return tff.federated_sum(tff.sequence_reduce(rows, (0.0, 0, np.zeros(3, np.int32)), add))

    total, known, counts = survey(rows)
    tables = federation.columns.values()
    pressures = [x for table in tables for x in table["pressure"] if x != ""]
    smokers = [x for table in tables for x in table["smoker"]]
    assert (total, known) == (pytest.approx(sum(pressures), 1e-5), len(pressures))
    assert counts.tolist() == [smokers.count(kind) for kind in ["current", *kinds]]
    assert sites.names == tuple(NAMES)


def test_the_sites_rows_cant_be_used_anywhere_else(sites):
    ages = sites.rows("age")
    total = tff.federated_computation(
        lambda rows: tff.federated_sum(tff.sequence_sum(rows)), ages.type_signature
    )
    with pytest.raises(TypeError, match="are at the sites"):
        list(ages)
    with tff.create_local_execution_context(), pytest.raises(TypeError, match="are at the sites"):
        total(ages)
    with pytest.raises(ValueError, match=r"The site east refused. It has no column 'height'"):
        total(sites.rows("height"))
    with pytest.raises(ValueError, match="has 2 clients, and the sites are east, north, west"):
        total([[1.0], [2.0]])


@pytest.mark.parametrize(
    "dtype", "int8 uint8 int32 uint32 int64 float16 bfloat16 complex64".split()
)
def test_each_dtype_sums_as_in_a_simulation(sites, dtype):
    numbers = np.random.default_rng(0).normal(size=(3, 5)) * 3e9
    values = list(
        numbers.astype(np.int64).astype(dtype) if "int" in dtype else (numbers / 1e9).astype(dtype)
    )
    values = [x * (1 + 2j) for x in values] if "complex" in dtype else values
    total = summing(tff.TensorType(values[0].dtype, [5]))
    with tff.create_local_execution_context():
        expected = total(values)
    assert_same(total(values), expected)


@pytest.mark.parametrize("size", [4096, 300_000])
@pytest.mark.parametrize("scale", [1e-30, 1e-10, 1e30])
def test_a_masked_sum_is_within_the_stated_error(sites, size, scale):
    values = (np.random.default_rng(0).normal(size=(3, size)) * scale).astype(np.float32)
    exact = np.array(list(map(math.fsum, values.T.tolist())))
    found = summing(tff.TensorType(np.float32, [size]))(list(values))
    error = 0 if size == 4096 else 3 * 2**-57 * float(np.abs(values).max())
    assert (np.abs(found - exact) <= error + np.spacing(np.abs(found)) / 2).all()


def test_a_large_masked_sum_keeps_small_numbers_beside_large_ones(sites):
    values = np.full((3, 5000), 1e-25, np.float32)
    values[1, 0] = 1e25
    found = summing(tff.TensorType(np.float32, [5000]))(list(values))
    assert np.array_equal(found, values.sum(axis=0, dtype=np.float64).astype(np.float32))


@pytest.mark.parametrize(("size", "number"), [(5000, -np.inf), (5000, np.nan), (2, np.nan)])
def test_a_value_out_of_range_is_an_error_that_names_no_site(federation, sites, size, number):
    total = summing(tff.TensorType(np.float32, [size]))
    values = np.ones((3, size), np.float32)
    values[1, -1] = number
    told = federation.threads["north"].told
    before = len(told)
    with pytest.raises(ValueError, match="At 1 of the sites, a value is out of the") as error:
        total(list(values))
    assert not any(name in str(error.value) for name in NAMES)
    assert "too large to mask, or isn't finite" in "\n".join(told[before:])
    assert (total([np.ones(size, np.float32)] * 3) == 3).all()


def test_a_secure_sum_is_masked_even_where_others_are_plain(federation):
    @tff.federated_computation(clients(np.int32), clients(np.int32))
    def both(plain, secret):
        return tff.federated_sum(plain), tff.federated_secure_sum(secret, 2**29)

    plain = np.int32(123_456_789)
    secret = np.int32(234_567_891)
    with federation.server(masked=False), recording() as frames:
        assert both([plain] * 3, [secret] * 3) == (3 * plain, 3 * secret)
        with pytest.raises(ValueError, match="west refused"):
            both([0] * 3, [0, 0, -1])
    received = b"".join(frames["east"])
    assert plain.tobytes() in received
    assert secret.tobytes() not in received


def test_the_usual_library_calls_run(sites):
    def solve(x):
        square = x @ x.T + jnp.eye(3)
        factors = jnp.linalg.cholesky(square), jnp.linalg.inv(square), jnp.linalg.qr(square)[1]
        spectra = jnp.linalg.eigvalsh(square), jnp.linalg.svd(x, compute_uv=False)
        noise = jax.random.normal(jax.random.key(0), [2])
        return factors, spectra, jax.lax.top_k(x, 2)[0], jax.scipy.special.erf(x), noise

    values = list(np.random.default_rng(0).normal(size=(3, 3, 4)).astype(np.float32))
    assert_same(
        at_clients(solve, (np.float32, [3, 4]))(values), list(map(solve, values)), atol=1e-5
    )


def test_a_value_that_never_changes_is_sent_once(sites):
    spec = tff.TensorType(np.float32, [300_000])
    pick = tff.jax_computation(lambda table, place: table[place])

    @tff.federated_computation(server(spec), clients(np.int32))
    def look_up(table, places):
        return tff.federated_sum(tff.federated_map(pick, (tff.federated_broadcast(table), places)))

    tables = [held.hold(np.arange(300_000, dtype=np.float32) * scale) for scale in (1, 2)]
    for table, is_new in (tables[0], True), (tables[1], True), (tables[0], False):
        with recording("send") as frames:
            assert look_up(table, [1, 2, 7]) == 10 * table[1]
        assert (sum(map(len, frames["west"])) > table.nbytes) == is_new
