"""What a call accepts, and how it refuses the rest."""

import collections

import jax.numpy as jnp
import numpy as np
import pytest

import tff_jax as tff
from helpers import assert_same, clients, server

I32 = np.int32
F32 = np.float32
BATCH = {"x": (F32, [2]), "y": I32}
GOOD = {"x": [1.0, 2.0], "y": 1}


def identity(spec):
    return tff.federated_computation(lambda value: value, spec)


@pytest.mark.parametrize(
    ("spec", "value", "expected"),
    [
        (F32, 3, F32(3)),
        (F32, 10**30, F32(1e30)),
        (F32, np.float64(0.1), F32(0.1)),
        (F32, np.inf, F32(np.inf)),
        (I32, np.int64(-(2**31)), I32(-(2**31))),
        (np.uint8, 255, np.uint8(255)),
        (np.complex64, 2.0, np.complex64(2)),
        (jnp.bfloat16, 0.5, np.array(0.5, jnp.bfloat16)),
        ((F32, [2]), [1, 2.5], F32([1, 2.5])),
        ((I32, [None]), [], I32([])),
        ((F32, [2]), jnp.arange(2), F32([0, 1])),
        ((F32, [2]), np.arange(4, dtype=">f4")[::2], F32([0, 2])),
    ],
)
def test_values_that_fit_are_converted(spec, value, expected):
    assert_same(identity(spec)(value), expected)
    assert_same(identity(clients(spec))([value, value]), [expected] * 2)


@pytest.mark.parametrize(
    ("spec", "value", "message"),
    [
        (I32, 1.5, "expected int32, got the float 1.5"),
        (I32, 2.0, "expected int32, got the float 2.0"),
        (I32, True, "expected int32, got the bool True"),
        (I32, 2**40, "1099511627776, which does not fit in int32"),
        (I32, 2**70, "does not fit in int32"),
        (np.uint8, -1, "-1, which does not fit in uint8"),
        (F32, 1e300, "does not fit in float32"),
        (F32, 1j, "got the complex"),
        (F32, "1", "got the str '1'"),
        (F32, None, "got None"),
        (bool, 1, "expected bool, got the int 1"),
        (str, 1, "got the int 1"),
        ((F32, [2]), 1.0, r"expected float32\[2\], got the float 1.0"),
        ((F32, [2]), np.zeros(3, F32), r"expected float32\[2\], got float32\[3\]"),
        ((F32, [2, 2]), [[1, 2], [3]], "not a rectangular array"),
        ((F32, [2]), np.ma.array([1.0, 2.0], mask=[0, 1]), "masked"),
        (BATCH, {"x": [1, 2]}, r"with the fields \['x'\]"),
        (BATCH, {**GOOD, "z": 1}, r"with the fields \['x', 'y', 'z'\]"),
        ((I32, I32), {"a": 1, "b": 2}, "got a dict"),
        ((I32, I32), (1, 2, 3), "got a tuple with 3 elements"),
        (tff.SequenceType(I32), 3, "expected an iterable of int32"),
        (tff.SequenceType(BATCH), GOOD, "got a dict"),
    ],
)
def test_values_that_do_not_fit_are_refused(spec, value, message):
    with pytest.raises(TypeError, match=f"At argument: .*{message}"):
        identity(spec)(value)
    with pytest.raises(TypeError, match=rf"At argument\[client 0\]: .*{message}"):
        identity(clients(spec))([value, value])


def test_an_error_has_the_whole_path(engine):
    program = tff.federated_computation(
        lambda model, data: model, server(F32), clients(tff.SequenceType(BATCH))
    )
    data = [[GOOD], [], [GOOD, {"x": np.zeros(3, F32), "y": 1}]]
    with pytest.raises(TypeError) as refusal:
        program(1.0, data)
    assert str(refusal.value) == (
        "At argument.data[client 2][element 1].x: expected float32[2], got float32[3]."
    )


def test_one_bad_scalar_among_many_is_found():
    with pytest.raises(TypeError, match=r"\[client 3\]: expected int32, got 2199023255552"):
        identity(clients(I32))([0, 1, 2, 2**41, 4])
    with pytest.raises(TypeError, match=r"\[client 1\].*bool"):
        identity(clients(I32))([0, True])


def test_per_client_values_must_be_lists_of_one_length(engine):
    pair = tff.federated_computation(lambda a, b: (a, b), clients(I32), clients(I32))
    with pytest.raises(ValueError, match=r"2 in argument\.a, 1 in argument\.b"):
        pair([1, 2], [3])
    with pytest.raises(TypeError, match=r"argument\.b: expected a list .* for each client"):
        pair([1], 3)


def test_dicts_are_matched_by_name(engine):
    program = identity({"s": server(I32), "c": clients({"b": I32, "a": I32})})
    ordered = collections.OrderedDict(a=3, b=4)
    result = program({"c": [{"a": 1, "b": 2}, ordered, (5, 6)], "s": 0})
    assert result == {"s": 0, "c": [{"b": 2, "a": 1}, {"b": 4, "a": 3}, {"b": 5, "a": 6}]}
    assert list(result["c"][0]) == ["b", "a"]


def test_an_array_can_stack_the_clients(engine):
    total = tff.federated_computation(tff.federated_sum, clients((F32, [2])))
    for xp in (np, jnp):
        assert_same(total(xp.arange(6).reshape(3, 2)), F32([6, 9]))


def test_the_wrong_number_of_arguments():
    with pytest.raises(TypeError, match="Expected no argument"):
        tff.jax_computation(lambda: 1)(2)
    with pytest.raises(TypeError, match="Expected one argument of type int32"):
        identity(I32)()
    with pytest.raises(TypeError, match="3 elements"):
        identity((I32, I32))(1, 2, 3)


def test_results_are_the_callers_own(engine):
    given = np.ones(64, F32)
    for computation in (identity(given), tff.jax_computation(lambda x: x, given)):
        result = computation(given)
        result += 1
        assert type(result) is np.ndarray
        assert given[0] == 1


def test_a_generator_may_fill_the_same_array_again(engine):
    def batches():
        buffer = np.zeros(2, F32)
        for n in range(4):
            buffer[:] = n
            yield {"x": buffer, "y": 0}

    result = identity(tff.SequenceType(BATCH))(batches())
    assert [batch["x"][0] for batch in result] == [0, 1, 2, 3]


@pytest.mark.parametrize("depth", [33, 50_000])
def test_containers_nested_past_the_limit_are_refused(depth):
    def nest(depth):
        value = np.float32(1)
        for _ in range(depth):
            value = (value,)
        return value

    identity = tff.jax_computation(lambda x: x)
    assert identity(nest(32)) == nest(32)
    for call in identity, tff.to_type, lambda value: tff.federated_computation(lambda: value):
        with pytest.raises(ValueError, match="nested more than 32 deep"):
            call(nest(depth))
