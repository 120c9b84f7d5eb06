"""`to_hlo` writes only what TFF 0.52 runs, and keeps the program's meaning."""

import federated_language as fl
import jax.numpy as jnp
import numpy as np
import pytest
from federated_language import framework

import learning_helpers
import tff_jax as tff
from conformance_cases import CASES, read_case
from helpers import assert_same, clients, server

pytestmark = pytest.mark.xdist_group("named algorithms")

F32, I32 = np.float32, np.int32
# Those that gave the right results on TFF 0.52's XLA runtime, with no TensorFlow.
IN_TFF = {"sequence_map", "sequence_reduce"} | {
    f"federated_{name}"
    for name in "aggregate apply broadcast eval_at_clients eval_at_server map map_all_equal mean "
    "sum value_at_clients value_at_server zip_at_clients zip_at_server".split()
}
add, multiply = tff.jax_computation(lambda a, b: a + b), tff.jax_computation(lambda a, b: a * b)


def converted(computation):
    result = tff.to_hlo(computation)

    def check(node):
        assert not isinstance(node, framework.Literal)
        if isinstance(node, framework.Intrinsic):
            assert node.uri in IN_TFF
        if isinstance(node, framework.Call) and isinstance(node.function, framework.Intrinsic):
            is_struct = isinstance(node.argument, framework.Struct)
            for part in node.argument.children() if is_struct else [node.argument]:
                if isinstance(part.type_signature, fl.FunctionType):
                    assert framework.contains_no_unbound_references(part)

    framework.visit_preorder(result.to_building_block(), check)
    assert result.type_signature == computation.type_signature
    return result


def closure(function, *types):
    return tff.federated_computation(function, *types)


@tff.federated_computation(clients(tff.SequenceType(F32)), F32, F32)
def reduce_with_captures(sequences, scale, shift):
    step = closure(lambda total, x: add(multiply(total, scale), add(x, shift)), F32, F32)
    return tff.sequence_reduce(sequences, shift, step)


@tff.federated_computation(clients(I32), server(I32), I32)
def maps_with_captures(xs, y, k):
    twice = add(k, k)
    scale, constant = closure(lambda x: multiply(x, twice), I32), closure(lambda: add(k, twice))
    evaluated = [tff.federated_eval(constant, place) for place in (tff.CLIENTS, tff.SERVER)]
    return tff.federated_map(scale, xs), tff.federated_map(scale, y), evaluated


@tff.federated_computation(clients(I32), I32)
def aggregate_with_captures(xs, k):
    accumulate = closure(lambda total, x: add(total, multiply(x, k)), I32, I32)
    return tff.federated_aggregate(xs, 0, accumulate, add, closure(lambda x: add(x, k), I32))


@tff.federated_computation(clients({"a": (F32, [2]), "b": np.float16}), clients(I32))
def weighted_and_extreme(values, weights):
    mean = tff.federated_mean(values, weights)
    return (
        mean,
        tff.federated_min(values.a),
        tff.federated_max(values.a),
        tff.federated_max(weights),
    )


@tff.federated_computation(clients(tff.SequenceType({"x": F32, "n": I32})))
def sums_of_mapped_sequences(sequences):
    double = tff.jax_computation(lambda e: {"x": 2 * e["x"], "n": e["n"] + 1})
    return tff.sequence_sum(tff.sequence_map(double, sequences))


@tff.federated_computation(clients(np.int64))
def wide_constants(xs):
    return tff.federated_map(add, (xs, tff.federated_value(np.int64(2**40), tff.CLIENTS)))


MEMBERS = [{"a": F32([n, -np.inf]), "b": np.float16(n)} for n in (1, 2, 4)]
ELEMENTS = [[{"x": F32(n), "n": I32(n)} for n in range(length)] for length in (3, 0, 1)]
PROGRAMS = {
    "reduce": (reduce_with_captures, ([[1.0, 2.0], [], [3.0]], 0.5, 4.0)),
    "maps": (maps_with_captures, ([1, 2, 3], 5, 7)),
    "aggregate": (aggregate_with_captures, ([1, 2, 3], 7)),
    "means": (weighted_and_extreme, (MEMBERS, [1, 3, 4])),
    "sequences": (sums_of_mapped_sequences, (ELEMENTS,)),
    "constants": (wide_constants, ([1, 2, 3],)),
}
REFUSED = {
    "fed_secure_modular_sum": "federated_secure_modular_sum",
    "fed_secure_sum": "federated_secure_sum",
    "fed_secure_sum_bitwidth": "federated_secure_sum_bitwidth",
    "fed_select": "federated_select",
    "seq_map": "returns a sequence_map",
    "seq_map_clients": "returns a sequence_map",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_what_tff_lacks_is_lowered(name, engine):
    program, args = PROGRAMS[name]
    once = converted(program)
    assert_same([once(*args), converted(once)(*args)], [program(*args)] * 2)


def test_the_extremes_of_no_clients_stay_finite():
    assert_same(converted(weighted_and_extreme)([], []), weighted_and_extreme([], []))


@pytest.mark.parametrize("name", CASES)
def test_tffs_own_programs_keep_tffs_results_or_are_refused(name):
    computation, args, expected, case = read_case(name)
    if name in REFUSED:
        with pytest.raises(ValueError, match=f"can't run .*{REFUSED[name]}.*save"):
            tff.to_hlo(computation)
        return
    with tff.create_local_execution_context(default_num_clients=case["num_clients"] or 0):
        assert_same(converted(computation)(*args), expected, **case["tolerance"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fed_avg", "scaffold", "mime", "dp_fed_avg"])
def test_an_algorithm_trains_the_same(name):
    algorithm = learning_helpers.algorithm(name)
    exported = {"initialize": converted(algorithm.initialize), "next": converted(algorithm.next)}
    assert_same(learning_helpers.run(algorithm, **exported), learning_helpers.run(algorithm), 1e-4)


def test_a_capture_that_cannot_travel_is_refused():
    @tff.federated_computation(tff.SequenceType(F32), F32)
    def program(sequence, scale):
        return tff.sequence_sum(
            tff.sequence_map(closure(lambda x: multiply(x, scale), F32), sequence)
        )

    with pytest.raises(ValueError, match="sequence_map whose function captures"):
        tff.to_hlo(program)
    with pytest.raises(ValueError, match="constant that is text"):
        tff.to_hlo(tff.federated_computation(lambda: tff.federated_value("a", tff.SERVER)))
    with pytest.raises(ValueError, match="custom call"):
        tff.to_hlo(tff.jax_computation(jnp.linalg.inv, (F32, [2, 2])))
