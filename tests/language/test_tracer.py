"""`jax_computation`, and the protos that it writes."""

import collections
import functools

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tff_jax as tff
from helpers import assert_same, clients, count_compiles
from tff_jax import xla_serialization

I32, F32 = np.int32, np.float32


def indexes(binding):
    if binding.HasField("tensor"):
        return binding.tensor.index
    return [indexes(element) for element in binding.struct.element]


def serialize(function, parameter_type, arg_fn=lambda value: ([value], {})):
    stack = fl.framework.get_context_stack()
    return tff.serialize_jax_computation(function, arg_fn, parameter_type, stack)


def test_first_example(engine):
    @tff.jax_computation(np.float32)
    def square(x):
        return x * x

    @tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
    def mean_square(xs):
        return tff.federated_mean(tff.federated_map(square, xs))

    result = mean_square([1.0, 2.0, 3.0])
    assert type(result) is np.float32
    assert result == pytest.approx(14 / 3)


@pytest.mark.parametrize("decorator", [tff.jax_computation, tff.jax_computation()])
def test_without_types(decorator, engine):
    ten = decorator(lambda: 10)
    assert str(ten.type_signature) == "( -> int32)"
    assert ten() == 10
    assert_same(decorator(lambda x, y: x - y)(5, 3), I32(2))


@pytest.mark.parametrize(
    ("function", "types", "signature"),
    [
        (lambda x: x, [I32], "(int32 -> int32)"),
        (lambda x, y: x, [I32, F32], "(<x=int32,y=float32> -> int32)"),
        (lambda x, y: x, [(I32, F32)], "(<x=int32,y=float32> -> int32)"),
        (lambda x, y: x, [{"y": F32, "x": I32}], "(<y=float32,x=int32> -> int32)"),
        (lambda pair: pair[0], [I32, F32], "(<int32,float32> -> int32)"),
        (lambda x: x, [(F32, (2, 3))], "(float32[2,3] -> float32[2,3])"),
        (lambda x: x, [[("b", I32), ("a", F32)]], "(<b=int32,a=float32> -> <b=int32,a=float32>)"),
        (lambda x, scale=2: x * scale, [I32], "(int32 -> int32)"),
        (lambda x, *, y: y, [I32, F32], "(<x=int32,y=float32> -> float32)"),
        (lambda *xs: xs[1], [I32, F32], "(<int32,float32> -> float32)"),
        (functools.partial(jnp.multiply, 2), [I32], "(int32 -> int32)"),
        (jax.jit(lambda x: x), [jnp.bfloat16], "(bfloat16 -> bfloat16)"),
        (lambda: 1.0, [None], "( -> float32)"),
    ],
)
def test_signatures(function, types, signature):
    assert str(tff.jax_computation(*types)(function).type_signature) == signature
    assert str(tff.jax_computation(function, *types).type_signature) == signature


def test_types_that_do_not_match_the_parameters_are_refused():
    with pytest.raises(TypeError, match="one type for each parameter"):
        tff.jax_computation(lambda x, y, z: x, I32, I32)
    with pytest.raises(TypeError, match="one type for each parameter"):
        tff.jax_computation(lambda x, y: x, {"x": I32, "z": I32})


@pytest.mark.parametrize("spec", [clients(I32), tff.SequenceType(I32), np.str_])
def test_what_xla_cannot_hold_is_refused(spec):
    with pytest.raises(TypeError, match="only numeric tensors"):
        tff.jax_computation(lambda x: x, spec)


def test_a_missing_return_is_refused():
    with pytest.raises(ValueError, match="returned None"):
        tff.jax_computation(lambda x: None, I32)


def test_keywords(engine):
    def subtract(b, a, items=0):
        return b - a + items

    for computation in (tff.jax_computation(subtract), tff.jax_computation(subtract, I32, I32)):
        assert computation(5, 3) == computation(a=3, b=5) == computation(5, a=3) == 2
    assert tff.jax_computation(subtract)(5, items=10, a=3) == 12
    assert tff.jax_computation(subtract, I32, I32, I32)(5, items=10, a=3) == 12
    assert tff.jax_computation(lambda x: -x, I32)(x=4) == -4


def test_a_polymorphic_computation_is_traced_once_for_each_type(engine):
    traced = []

    @tff.jax_computation
    def add(x, y):
        traced.append((x.dtype.name, x.shape))
        return x + y

    @tff.federated_computation(clients(F32))
    def doubled(xs):
        return tff.federated_map(add, (xs, xs))

    assert doubled([1.0, 2.0]) == [2.0, 4.0]
    assert add(1.0, 2.0) == 3.0
    assert add(1, y=2) == add(3, 0) == 3
    assert add(np.ones(2), np.ones(2)).tolist() == [2.0, 2.0]
    assert traced == [("float32", ()), ("int32", ()), ("float32", (2,))]


def test_two_containers_of_one_name_are_traced_apart():
    first, second = (collections.namedtuple("Point", "x") for _ in range(2))
    identity = tff.jax_computation(lambda point: point)
    assert type(identity(first(1))) is first
    assert type(identity(second(1))) is second


def test_tracing_runs_and_allocates_nothing():
    def initialize(key):
        return [jax.random.normal(k, (25_000, 25_000)) for k in jax.random.split(key, 4)]

    key = jax.eval_shape(jax.random.key, 0)
    live = len(jax.live_arrays())
    with count_compiles() as compiles:
        inner = tff.jax_computation(initialize, key)
        outer = tff.jax_computation(lambda: (inner(jax.random.key(0)), jnp.zeros((50_000,) * 2)))
    assert not compiles
    assert len(jax.live_arrays()) <= live
    assert outer.to_proto().ByteSize() < 100_000


def test_bindings_are_the_sorted_tensor_indexes():
    proto = serialize(lambda x: x["c"] - x["a"], {"c": I32, "a": I32, "b": {"z": I32, "y": I32}})
    assert proto.WhichOneof("computation") == "xla"
    assert indexes(proto.xla.parameter) == [3, 0, [2, 1]]
    assert indexes(proto.xla.result) == 0


def test_bindings_follow_keyword_arguments():
    spread = lambda value: ([value[2]], {"z": value[0], "a": value[1]})  # noqa: E731
    proto = serialize(lambda x, z, a: 100 * x + 10 * z + a, (I32, I32, I32), spread)
    assert indexes(proto.xla.parameter) == [2, 1, 0]
    assert tff.executor.to_representation_for_type(proto)((1, 2, 3)) == 312


def test_serializing_without_a_parameter():
    proto = serialize(lambda: {"b": 1, "a": ()}, None, lambda _: ([], {}))
    assert not proto.xla.HasField("parameter")
    assert str(fl.Type.from_proto(proto.type)) == "( -> <b=int32,a=<>>)"


def nests(leaves):
    keys = st.sampled_from(["z", "a", "m", "B", "items", "a.b"])
    return st.recursive(
        leaves,
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.lists(inner, max_size=3).map(tuple)
            | st.dictionaries(keys, inner, max_size=4)
            | st.dictionaries(st.integers(0, 11), inner, max_size=3)
            | st.dictionaries(keys, inner, max_size=3).map(collections.OrderedDict)
        ),
        max_leaves=8,
    )


def fill(nest, values):
    """Replaces each leaf, keeping the order of dicts, which `jax.tree.map` would sort."""
    if isinstance(nest, dict):
        return type(nest)((key, fill(child, values)) for key, child in nest.items())
    if isinstance(nest, list | tuple):
        return type(nest)(fill(child, values) for child in nest)
    return values(nest)


@settings(max_examples=80)
@given(nests(st.just(0)), nests(st.integers(0, 99)))
@pytest.mark.slow
def test_bindings_over_random_structures(parameter, picks):
    # All tensors have one type, so only the bindings can tell them apart.
    numbers = iter(range(1, 1000))
    argument = fill(parameter, lambda _: I32(next(numbers)))

    def function(value):
        leaves = [*jax.tree.leaves(value), I32(-1)]
        return fill(picks, lambda pick: leaves[pick % len(leaves)] * I32(pick + 1))

    computation = tff.jax_computation(function, argument)
    for engine in ("compiled", "reference"):
        with tff.create_local_execution_context(engine=engine):
            assert_same(computation(argument), function(argument))


def lowered(function, *args):
    return jax.jit(function, keep_unused=True).lower(*args)


@pytest.fixture(params=["Lowered", "XlaComputation"])
def module(request):
    if request.param == "Lowered":
        return lowered
    return lambda *args: lowered(*args).compiler_ir("hlo")


def run(proto, *args):
    return tff.executor.to_representation_for_type(proto, fl.Type.from_proto(proto.type))(*args)


def test_create_xla_tff_computation(module):
    digits = module(lambda a, b, c: 100 * a + 10 * b + c, 0, 0, 0)
    type_spec = tff.FunctionType((I32, I32, I32), I32)
    create = xla_serialization.create_xla_tff_computation
    assert run(create(digits, [2, 0, 1], type_spec), (1, 2, 3)) == 231
    assert run(create(digits, type_spec), (1, 2, 3)) == 123
    assert run(create(digits, type_spec=type_spec), (1, 2, 3)) == 123
    assert run(create(module(lambda: I32(10)), [0], tff.FunctionType(None, I32))) == 10


def test_a_lowered_dict_is_matched_by_name():
    proto = xla_serialization.create_xla_tff_computation(
        lowered(lambda: {"z": 1, "a": 2}), tff.FunctionType(None, {"z": I32, "a": I32})
    )
    assert str(run(proto)) == "<z=1,a=2>"


@pytest.mark.parametrize(
    ("tensor_indexes", "parameter", "result", "message"),
    [
        ([0, 2], (I32, F32), I32, "out of range"),
        ([0, -1], (I32, F32), I32, "out of range"),
        ([0, 0], (I32, I32), I32, "repeated"),
        ([1, 0], (I32, F32), I32, "has type int32, but the module has float32"),
        ([0], (I32, F32), I32, "2 tensors, but there are 1"),
        ([0], I32, I32, "1 tensors, but the module has 2"),
        ([0, 1], (I32, F32), F32, "result binding 0 has type float32"),
        ([0, 1], (I32, F32), (I32, (2,)), r"int32\[2\]"),
        ([0, 1], (I32, F32), (I32, I32), "2 tensors, but the module has 1"),
    ],
)
def test_a_type_that_disagrees_with_the_module_is_refused(
    module, tensor_indexes, parameter, result, message
):
    with pytest.raises(ValueError, match=message):
        xla_serialization.create_xla_tff_computation(
            module(lambda i, f: i, 0, 0.0), tensor_indexes, tff.FunctionType(parameter, result)
        )


def test_unpack_reads_both_payloads(module):
    packed = xla_serialization.pack_xla_computation(module(lambda x: x * x, 1.0))
    traced = tff.jax_computation(lambda x: x * x, F32).to_proto().xla.hlo_module
    for payload in (packed, traced):
        assert "f32[] multiply(" in xla_serialization.unpack_xla_computation(payload).as_hlo_text()


def test_unpack_needs_static_shapes():
    payload = tff.jax_computation(lambda x: x, (F32, [None])).to_proto().xla.hlo_module
    with pytest.raises(ValueError, match="static shapes"):
        xla_serialization.unpack_xla_computation(payload)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x),
        lambda x: (jax.debug.print("{}", x), x)[1],
    ],
)
@pytest.mark.parametrize("shape", [[2], [None]])
def test_a_host_callback_fails_at_tracing(function, shape):
    with pytest.raises(TypeError, match=r"can't be serialized.*host callback"):
        tff.jax_computation(function, (F32, shape))


def test_a_lowered_host_callback_is_refused():
    module = lowered(lambda x: jax.pure_callback(np.sin, x, x), 1.0)
    with pytest.raises(ValueError, match="host callback"):
        xla_serialization.create_xla_tff_computation(module, tff.FunctionType(F32, F32))


@pytest.mark.parametrize("read", [lambda x: x.device, lambda x: x.devices()])
def test_reading_the_device_says_how_to_choose_it(read):
    with pytest.raises(TypeError, match=r"set_local_execution_context\(devices="):
        tff.jax_computation(lambda x: jax.device_put(x, read(x)), F32)


def test_modules_are_lowered_for_cpu_and_cuda():
    computation = tff.jax_computation(jnp.linalg.cholesky, (F32, (2, 2)))
    for platform, present, absent in [
        ("cpu", "lapack", "cusolver"),
        ("cuda", "cusolver", "lapack"),
    ]:
        traced = jax.jit(computation).trace(jax.ShapeDtypeStruct((2, 2), F32))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert present in text
        assert absent not in text


def test_an_operation_that_only_the_cpu_has_still_traces(engine):
    schur = tff.jax_computation(lambda x: jax.scipy.linalg.schur(x)[0], (F32, (2, 2)))
    assert_same(schur(np.diag([1.0, 2.0])), np.diag([1, 2]).astype(F32))
