"""Programs in TFF's own spelling."""

import asyncio
import collections
import importlib.metadata

import jax
import numpy as np
import pytest

import tff_jax as tff
from helpers import DATA as SAMPLES
from helpers import assert_same, clients, server
from learning_helpers import DATA, MODEL, TYPE, algorithm, run, without_plots

pytestmark = pytest.mark.xdist_group("named algorithms")

Output = tff.templates.MeasuredProcessOutput


@tff.federated_computation
def zero():
    return tff.federated_value(0, tff.SERVER)


def counting_mean(value_type, weight_type=np.float32):
    @tff.federated_computation(server(np.int32), clients(value_type), clients(weight_type))
    def step(state, values, weights):
        calls = tff.federated_map(tff.jax.computation(lambda n: n + 1), state)
        seen = collections.OrderedDict(weight=tff.federated_sum(weights), calls=calls)
        measurements = tff.federated_zip({"mean": tff.federated_zip(seen)})
        return Output(calls, tff.federated_mean(values, weights), measurements)

    return tff.templates.AggregationProcess(zero, step)


def test_an_iterative_process_whose_state_jax_reorders():
    first = collections.OrderedDict(total=np.float32(0), rounds=np.int32(0))

    @tff.jax.computation(tff.types.to_type(first), tff.types.TensorType(np.float32))
    def add(state, x):
        return {"total": state["total"] + x, "rounds": state["rounds"] + 1}

    @tff.federated_computation(server(first), tff.types.FederatedType(np.float32, tff.CLIENTS))
    def step(state, xs):
        return tff.federated_map(add, (state, tff.federated_sum(xs))), tff.federated_max(xs)

    start = tff.federated_computation(lambda: tff.federated_value(first, tff.SERVER))
    process = tff.templates.IterativeProcess(initialize_fn=start, next_fn=step)
    state, _ = process.next(process.initialize(), [1.0, 2.0])
    assert process.next(state, [4.0]) == ({"total": 7, "rounds": 2}, 4)
    assert str(process.state_type) == "<total=float32,rounds=int32>@SERVER"
    assert isinstance(process.next, tff.Computation)


@pytest.mark.parametrize(
    ("kind", "start", "step", "message"),
    [
        ("IterativeProcess", lambda: 0, (lambda x: x, server(np.int32)), "process of a function"),
        ("IterativeProcess", zero, (lambda x: x, server(np.float32)), "take the state first"),
        ("IterativeProcess", zero, (lambda x: x, clients(np.int32)), "take the state first"),
        ("IterativeProcess", zero, (lambda x: (1.0, x), server(np.int32)), "return the state"),
        ("MeasuredProcess", zero, (lambda x: (x, x, x), server(np.int32)), "MeasuredProcessOutput"),
        (
            "AggregationProcess",
            zero,
            (lambda x, y: Output(x, y, x), server(np.int32), clients(np.int32)),
            "only values at the server",
        ),
    ],
)
def test_a_process_refuses_computations_that_dont_fit(kind, start, step, message):
    with pytest.raises(TypeError, match=message):
        getattr(tff.templates, kind)(start, tff.federated_computation(*step))


def test_an_aggregation_process_by_itself():
    process = counting_mean(np.float32)
    output = process.next(process.initialize(), [1.0, 4.0], [2.0, 1.0])
    assert process.is_weighted
    assert (output.state, output.result) == (1, 2)
    assert output.measurements == {"mean": {"weight": 3, "calls": 1}}


def test_an_aggregation_process_is_an_algorithms_aggregator():
    process = tff.aggregators.clipping(1e6, counting_mean((np.float32, [3])))
    ours, _ = run(tff.learning.fed_avg(MODEL, TYPE, 0.1, aggregator=process))
    plain, _ = run(algorithm("fed_avg"))
    assert_same(ours[-1][0].weights, plain[-1][0].weights)
    assert [(m["mean/calls"], m["mean/weight"]) for _, m in ours[:2]] == [(1, 24), (2, 11)]
    with pytest.raises(TypeError, match=r"values of float32\[2\], and is given float32\[3\]"):
        tff.learning.fed_avg(MODEL, TYPE, 0.1, aggregator=counting_mean((np.float32, [2])))


def test_an_unweighted_process_on_fields_in_another_order(tmp_path):
    params = {"w": np.ones(3, np.float32), "b": np.float32(0)}
    model = tff.learning.from_jax(
        lambda p, x: x @ p["w"] + p["b"], params, loss=lambda y, z: (y - z) ** 2
    )
    empty = tff.federated_computation(lambda: tff.federated_value((), tff.SERVER))

    @tff.federated_computation(server(()), clients(collections.OrderedDict(params)))
    def step(state, values):
        return Output(state, tff.federated_mean(values), state)

    def weights(out=None, **options):
        built = tff.learning.fed_avg(model, TYPE, 0.02, **options)
        return tff.learning.train(built, DATA.select([0, 2, 3]), 2, out=out, progress=False).weights

    with without_plots():
        ours = weights(tmp_path, aggregator=tff.templates.AggregationProcess(empty, step))
    assert_same(ours, weights(weighted=False))


def test_serialization():
    double = tff.jax.computation(lambda x: 2 * x, np.int32)
    proto = tff.framework.serialize_computation(double)
    assert tff.framework.deserialize_computation(proto)(4) == 8
    signature = tff.types.deserialize_type(tff.types.serialize_type(double.type_signature))
    assert str(signature) == "(int32 -> int32)"
    proto.ParseFromString(next((SAMPLES / "conformance").glob("*/computation.pb")).read_bytes())
    assert tff.framework.deserialize_computation(proto).to_proto() == proto
    with pytest.raises(TypeError, match="Expected a Computation proto, got a bytes"):
        tff.framework.deserialize_computation(b"")


def test_the_backends_set_the_context():
    count = tff.federated_computation(
        lambda: tff.federated_sum(tff.federated_value(1, tff.CLIENTS))
    )
    try:
        tff.backends.native.set_sync_local_cpp_execution_context(3, stream_structs=True)
        assert count() == 3
        tff.backends.xla.set_async_local_cpp_execution_context(default_num_clients=2)
        assert asyncio.run(count()) == 2
    finally:
        tff.backends.xla.set_local_python_execution_context()
    assert count() == 0
    assert tff.__version__ == importlib.metadata.version("tff-jax")
    assert tff.jax is not jax


@pytest.mark.parametrize(
    ("name", "ours"),
    [
        ("tensorflow.computation", "jax_computation"),
        ("simulation.datasets.emnist", "data.load"),
        ("learning.algorithms.build_weighted_fed_avg", "learning.fed_avg"),
        ("learning.algorithms.build_unweighted_fed_prox", "learning.fed_prox"),
        ("learning.models.from_keras_model", "from_flax"),
        ("learning.optimizers.build_sgdm", "optax"),
        ("aggregators.MeanFactory", "aggregators.mean"),
        ("aggregators.DifferentiallyPrivateFactory", "aggregators.gaussian"),
        ("backends.native.create_mergeable_comp_execution_context", "set_local_execution_context"),
        ("backends.mapreduce", "set_local_execution_context"),
        ("to_value", "federated_language.to_value"),
        ("types.at_clients", r"FederatedType\(member, CLIENTS\)"),
    ],
)
def test_a_name_that_we_lack_gives_ours(name, ours):
    with pytest.raises(AttributeError, match=f"In place of TFF's .*{ours}"):
        eval(f"tff.{name}")
