"""Each intrinsic and building block, with the edge cases of docs/semantics.md."""

import collections

import federated_language as fl
import jax.numpy as jnp
import numpy as np
import pytest
from federated_language import framework as bb
from federated_language.proto import computation_pb2 as pb
from google.protobuf import any_pb2

import tff_jax as tff
from helpers import STRATEGIES, assert_same, clients, server

I32, F32 = np.int32, np.float32
INTS = tff.SequenceType(I32)
federated = tff.federated_computation
add = tff.jax_computation(lambda a, b: a + b)
same = tff.jax_computation(lambda x: x)


@pytest.fixture(autouse=True, params=["reference", "compiled", "vectorized"])
def strategy(request):
    with tff.create_local_execution_context(**STRATEGIES[request.param]):
        yield STRATEGIES[request.param]


def test_hello_world():
    assert federated(lambda: "Hello, World!")() == "Hello, World!"
    assert federated(lambda: ("école", b"\xff"))() == ("école", b"\xff")


def test_strings_pass_through_structure_and_placement():
    @federated(server(np.str_), clients({"id": np.str_, "n": I32}), tff.SequenceType((str, I32)))
    def program(greeting, people, words):
        pairs = tff.federated_zip((tff.federated_broadcast(greeting), people.id))
        count = tff.sequence_reduce(words, 0, federated(lambda total, word: add(total, word[1])))
        return pairs, tff.federated_sum(people.n), words, count

    words = [("a", 1), ("b\0", 2)]
    result = program("hi", [{"id": "007", "n": 1}, {"id": b"x\0", "n": 2}], words)
    assert result == ([("hi", "007"), ("hi", b"x\0")], 3, words, 3)


@pytest.mark.parametrize(
    ("values", "weights", "expected"),
    [
        ([1.0, 3.0], [1, 3], 2.5),
        ([], [], np.nan),
        ([1.0, 2.0], [0, 0], np.nan),
        ([1.0, 2.0], [1, -1], -np.inf),
        ([1.0, np.nan], [1, 0], np.nan),
    ],
)
def test_weighted_mean(values, weights, expected):
    mean = federated(tff.federated_mean, clients(F32), clients(I32))
    assert_same(mean(values, weights), F32(expected))


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision_adds_up_in_float32(dtype):
    values = np.ones(4096, dtype)
    program = federated(lambda x: (tff.federated_mean(x, x), tff.federated_sum(x)), clients(dtype))
    assert_same(program(values), (np.array(1, dtype), np.array(4096, dtype)), rtol=0)


def test_a_mean_of_mixed_dtypes_keeps_each():
    mean = federated(tff.federated_mean, clients((np.float64, np.complex64)), clients(F32))
    result = mean([(1 + 2.0**-40, 1j), (1.0, 3)], [1.0, 1.0])
    assert_same(result, (np.float64(1 + 2.0**-41), np.complex64(1.5 + 0.5j)), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("intrinsic", "dtype", "values", "expected"),
    [
        (tff.federated_min, F32, [], np.finfo(F32).max),
        (tff.federated_max, F32, [], np.finfo(F32).min),
        (tff.federated_max, I32, [], -(2**31)),
        (tff.federated_min, F32, [np.inf, np.inf], np.inf),
        (tff.federated_max, F32, [1.0, np.nan, 2.0], np.nan),
        (tff.federated_min, np.uint8, [200, 7, 9], 7),
        (tff.federated_sum, np.int8, [100, 100, 100], 44),
        (tff.federated_sum, F32, [], 0),
        (tff.federated_sum, np.int64, [2**40, 1], 2**40 + 1),
        (tff.federated_max, np.uint64, [2**64 - 1, 1], 2**64 - 1),
    ],
)
def test_reductions(intrinsic, dtype, values, expected):
    assert_same(federated(intrinsic, clients(dtype))(values), dtype(expected))


def test_tensors_of_different_shapes_are_not_broadcast_together():
    mean = federated(tff.federated_mean, clients((F32, [None])))
    assert_same(mean([[1, 2], [3, 4]]), F32([2, 3]))
    with pytest.raises(ValueError, match="different shapes"):
        mean([[1], [3, 4]])


def test_the_number_of_clients(strategy):
    count = lambda: tff.federated_sum(tff.federated_value(1, tff.CLIENTS))  # noqa: E731
    assert federated(count)() == 0
    with tff.create_local_execution_context(default_num_clients=5, **strategy):
        assert federated(count)() == 5
        assert federated(lambda _: count(), clients(I32))([7, 7]) == 2


def test_zero_clients():
    program = federated(
        lambda s, c: tff.federated_map(add, (tff.federated_broadcast(s), c)),
        server(I32),
        clients(I32),
    )
    assert program(1, []) == []
    assert federated(tff.federated_broadcast, server(I32))(3) == 3


def test_aggregate():
    @federated(clients(F32))
    def variance(xs):
        return tff.federated_aggregate(
            xs,
            {"n": 0.0, "sum": 0.0, "squares": 0.0},
            tff.jax_computation(
                lambda s, x: {"squares": s["squares"] + x * x, "sum": s["sum"] + x, "n": s["n"] + 1}
            ),
            tff.jax_computation(lambda a, b: {name: a[name] + b[name] for name in a}),
            tff.jax_computation(
                lambda s: (s["n"], s["squares"] / s["n"] - (s["sum"] / s["n"]) ** 2)
            ),
        )

    values = [1.0, 4.0, 2.0, 8.0, 5.0]
    assert_same(variance(values), (F32(5), np.var(F32(values))))
    assert_same(variance([]), (F32(0), F32(np.nan)))


def test_an_aggregate_may_grow():
    vector = tff.TensorType(F32, [None])
    join = tff.jax_computation(lambda a, b: jnp.concatenate([a, b]), vector, vector)
    report = tff.jax_computation(jnp.max, vector)
    program = federated(
        lambda xs: tff.federated_aggregate(xs, F32([0]), join, join, report), clients(vector)
    )
    assert program([[1, 9], [4]]) == 9


def test_two_aggregations_in_a_row():
    @federated(clients(F32))
    def centered(xs):
        doubled = tff.federated_map(add, (xs, xs))
        mean = tff.federated_broadcast(tff.federated_mean(doubled))
        differences = tff.federated_map(tff.jax_computation(lambda a, b: a - b), (doubled, mean))
        return differences, tff.federated_max(differences), doubled

    assert centered([1.0, 2.0, 6.0]) == ([-4, -2, 6], 6, [2, 4, 12])


@pytest.mark.parametrize(
    ("intrinsic", "dtype", "bound", "largest"),
    [
        (tff.federated_secure_sum, I32, 10, 10),
        (tff.federated_secure_sum, np.int64, 2**40, 2**40),
        (tff.federated_secure_sum, np.uint32, 2**31 - 1, 2**31 - 1),
        (tff.federated_secure_sum_bitwidth, I32, 4, 15),
        (tff.federated_secure_sum_bitwidth, np.int64, 40, 2**40 - 1),
    ],
)
def test_secure_sums_check_their_bounds(intrinsic, dtype, bound, largest):
    total = federated(lambda x: intrinsic(x, bound), clients(dtype))
    assert_same(total([largest, 0, largest]), dtype(2 * largest))
    with pytest.raises(ValueError, match="client 1 has an input"):
        total([0, largest + 1, 1, largest + 1])
    if dtype is not np.uint32:
        with pytest.raises(ValueError, match="client 2 has an input that is negative"):
            total([0, 1, -1])


def test_a_bound_wider_than_the_dtype():
    program = federated(
        lambda x: (tff.federated_secure_sum(x, 300), tff.federated_secure_sum_bitwidth(x, 32)),
        clients(np.int8),
    )
    assert program([100, 27]) == (127, 127)


def test_secure_bounds_are_matched_by_name():
    total = federated(
        lambda x: tff.federated_secure_sum(x, {"a": 1, "z": 9}), clients({"z": I32, "a": I32})
    )
    assert total([{"z": 9, "a": 1}] * 2) == {"z": 18, "a": 2}
    with pytest.raises(ValueError, match="client 0"):
        total([{"z": 1, "a": 9}])


@pytest.mark.parametrize(
    ("dtype", "modulus", "values"),
    [
        (I32, 7, [9, -20]),
        (I32, 7, []),
        (I32, 2**31 - 1, [2**31 - 2, 2**31 - 2, -(2**31), 5]),
        (np.uint8, 256, [255, 255, 3]),
        (np.int64, 2**63 - 25, [2**63 - 26, 2**63 - 27, -1]),
    ],
)
def test_modular_sum_never_overflows(dtype, modulus, values):
    total = federated(lambda x: tff.federated_secure_modular_sum(x, modulus), clients((dtype,) * 2))
    assert_same(total([(v, v) for v in values]), (dtype(sum(values) % modulus),) * 2)


def test_modular_sum_refuses_bad_arguments():
    with pytest.raises(ValueError, match="modulus that is not positive"):
        federated(lambda x: tff.federated_secure_modular_sum(x, 0), clients(I32))([1])
    with pytest.raises(TypeError, match="integer"):
        federated(lambda x: tff.federated_secure_modular_sum(x, 7), clients(F32))


@pytest.mark.parametrize("intrinsic", [tff.federated_select, tff.federated_secure_select])
def test_select(intrinsic):
    @federated(clients((I32, [2])), server((F32, [3])))
    def program(keys, table):
        rows = intrinsic(keys, 2, table, tff.jax_computation(lambda table, key: table[key]))
        return rows, tff.federated_sum(tff.sequence_sum(rows))

    assert program([[2, 0], [1, 1], [0, 0]], [10, 20, 30]) == ([[30, 10], [20, 20], [10, 10]], 100)
    for key in (3, -1):
        with pytest.raises(ValueError, match="client 1 has a key that is negative or above"):
            program([[0, 0], [0, key]], [10, 20, 30])


def test_sequences_may_be_any_iterable_and_ragged_or_empty():
    horner = tff.jax_computation(lambda total, digit: 10 * total + digit)
    double = tff.jax_computation(lambda x: 2 * x)

    @federated(clients(INTS))
    def program(data):
        doubled = tff.sequence_map(double, data)
        return tff.sequence_reduce(doubled, 0, horner), doubled, tff.sequence_sum(data)

    data = [range(1, 4), [], (x for x in [4]), np.array([1, 1]), collections.deque([0, 3])]
    assert program(data) == (
        [246, 0, 8, 22, 6],
        [[2, 4, 6], [], [8], [2, 2], [0, 6]],
        [6, 0, 4, 2, 3],
    )
    assert program([[], []]) == ([0, 0], [[], []], [0, 0])


def test_a_sequence_at_the_server_can_be_broadcast():
    @federated(server(INTS), clients(I32))
    def program(sequence, starts):
        everywhere = tff.federated_broadcast(tff.sequence_map(same, sequence))
        return tff.sequence_reduce(everywhere, starts, add), tff.federated_zip((starts, everywhere))

    assert program([1, 2], [10, 20]) == ([13, 23], [(10, [1, 2]), (20, [1, 2])])


def test_a_loop_inside_a_loop_captures_a_client_value():
    @federated(INTS, I32)
    def products(sequence, scale):
        times = tff.jax_computation(lambda total, a, b, c: total + a * b * c)

        @federated(I32, I32)
        def outer(total, a):
            inner = federated(lambda total, b: times(total, a, b, scale), I32, I32)
            return tff.sequence_reduce(sequence, total, inner)

        return tff.sequence_reduce(sequence, 0, outer)

    program = federated(lambda *xs: tff.federated_map(products, xs), clients(INTS), clients(I32))
    assert program([[1, 2], [], [3]], [1, 5, 2]) == [9, 0, 18]


def test_a_reduction_may_carry_a_string():
    last = federated(lambda state, word: word, np.str_, np.str_)
    program = federated(lambda s: tff.sequence_reduce(s, "none", last), tff.SequenceType(np.str_))
    assert (program(["a", "b"]), program([])) == ("b", "none")


def test_higher_order_functions():
    unary = tff.FunctionType(I32, I32)
    twice = federated(lambda f, x: f(f(x)), unary, I32)
    adder = federated(lambda n: federated(lambda x: add(x, n), I32), I32)
    assert twice(tff.jax_computation(lambda x: 3 * x, I32), 2) == 18
    assert adder(5)(2) == 7
    assert federated(lambda x: twice(adder(x), x), I32)(4) == 12


def test_eval_and_literals(strategy):
    @federated
    def program():
        make = tff.jax_computation(lambda: jnp.arange(2))
        literals = {"z": np.int64(2**40), "a": jnp.ones(2), "big": 2**33, "none": None}
        return tff.federated_eval(make, tff.CLIENTS), tff.federated_value(literals, tff.SERVER)

    literals = {"z": np.int64(2**40), "a": np.ones(2, F32), "big": np.int64(2**33), "none": None}
    with tff.create_local_execution_context(default_num_clients=2, **strategy):
        program()[1]["a"][:] = 7  # The caller's own copy.
        assert_same(program(), ([I32([0, 1])] * 2, literals))


def intrinsic_call(uri, operand, result):
    type_spec = tff.FunctionType((operand, operand), result)
    return federated(lambda a, b: fl.Value(bb.Intrinsic(uri, type_spec))(a, b), operand, operand)


def test_generic_operators():
    pair = tff.to_type((F32, (F32, [2])))
    a, b = (6.0, [1, 2]), (3.0, [4, 8])
    assert_same(intrinsic_call("generic_plus", pair, pair)(a, b), (F32(9), F32([5, 10])))
    assert_same(intrinsic_call("generic_multiply", pair, pair)(a, b), (F32(18), F32([4, 16])))
    assert_same(intrinsic_call("generic_divide", pair, pair)(a, b), (F32(2), F32([0.25, 0.25])))
    assert_same(intrinsic_call("generic_divide", I32, np.float64)(1, 4), np.float64(0.25))
    assert intrinsic_call("generic_plus", clients(I32), clients(I32))([1, 2], [3, 4]) == [4, 6]
    zero = federated(lambda: fl.Value(bb.Intrinsic("generic_zero", pair)))
    assert_same(zero(), (F32(0), F32([0, 0])))


def test_a_closure_keeps_the_value_of_a_name_that_is_bound_again():
    x, get = bb.Reference("x", I32), bb.Reference("get", fl.FunctionType(None, I32))
    one, two = (bb.Literal(I32(n), fl.TensorType(I32)) for n in (1, 2))
    symbols = [("x", one), ("get", bb.Lambda(None, None, x)), ("x", two)]
    block = bb.Lambda(None, None, bb.Block(symbols, bb.Struct([bb.Call(get), x])))
    assert bb.ConcreteComputation.from_building_block(block)() == (1, 2)


def test_a_placement_is_a_value():
    assert federated(lambda: tff.CLIENTS)() is tff.CLIENTS


def test_what_cannot_run_is_refused_by_name():
    type_spec = fl.FunctionType(None, I32)
    tensorflow = pb.Computation(type=type_spec.to_proto(), tensorflow=pb.TensorFlow())
    with pytest.raises(NotImplementedError, match=r"TensorFlow.*jax_computation"):
        bb.ConcreteComputation.from_proto(tensorflow)()
    with pytest.raises(NotImplementedError, match="'federated_wish'"):
        federated(lambda: fl.Value(bb.Intrinsic("federated_wish", type_spec))())()
    with pytest.raises(NotImplementedError, match="Data block"):
        federated(lambda: fl.Value(bb.Data(any_pb2.Any(), I32)))()
    with pytest.raises(TypeError, match="Decorate a Python function"):
        federated(lambda xs: tff.federated_map(lambda x: x, xs), clients(I32))
    with pytest.raises(TypeError, match="must return a state of the type that it takes, int32"):
        federated(lambda s: tff.sequence_reduce(s, 0, add), tff.SequenceType(F32))
