"""Containers, keys and dtypes, as arguments, results and placed values."""

import collections
import dataclasses
import functools
import typing

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.core import FrozenDict

import tff_jax as tff
from helpers import assert_same, clients, server

I32 = np.int32
F32 = np.float32
Point = collections.namedtuple("Point", ["y", "x", "fields"])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: jax.Array
    bias: jax.Array | None
    name: str = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_pytree_node_class
class Unnamed:
    def __init__(self, *parts):
        self.parts = parts

    def tree_flatten(self):
        return self.parts, None

    @classmethod
    def tree_unflatten(cls, _, parts):
        return cls(*parts)


W = np.arange(3, dtype=F32)
TREES = {
    "unsorted dict": lambda: {"z": W, "a": {"y": W + 1, "b": W + 2}},
    "integer keys": lambda: {10: W, 2: W + 1},
    "reserved keys": lambda: {"items": W, "": W + 1, "children": W + 2},
    "namedtuple": lambda: Point(W, W + 1, [W + 2]),
    "dataclass": lambda: Layer(W, None, "first"),
    "custom node": lambda: Unnamed(W, (W + 1,)),
    "none": lambda: {"a": None, "b": [W, None, ()]},
    "frozen dict": lambda: FrozenDict({"z": W, "a": {"b": W + 1}}),
    "defaultdict": lambda: collections.defaultdict(list, z=W, a=W + 1),
    "optax": lambda: optax.chain(optax.clip(1), optax.adam(0.1)).init({"w": W, "b": W}),
    "linen": lambda: nn.Dense(2).init(jax.random.key(0), W),
    "nnx state": lambda: nnx.state(nnx.Sequential(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))),
    "nnx module": lambda: nnx.Linear(3, 2, rngs=nnx.Rngs(0)),
    "equinox": lambda: eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0)),
}


def scale(tree, factor):
    return jax.tree.map(lambda x: x * factor if hasattr(x, "dtype") else x, tree)


@pytest.fixture(params=TREES)
def tree(request):
    return TREES[request.param]()


def test_the_same_containers_come_back(tree, engine):
    typed = tff.jax_computation(lambda t: scale(t, 2), tree)
    polymorphic = tff.jax_computation(lambda t: scale(t, 2))
    assert_same(typed(tree), scale(tree, 2))
    assert_same(polymorphic(tree), scale(tree, 2))


def test_containers_pass_through_a_federated_computation(tree, engine):
    step = tff.jax_computation(scale)

    @tff.federated_computation(server(tree), clients(tff.SequenceType(I32)))
    def program(model, data):
        trained = tff.sequence_reduce(data, tff.federated_broadcast(model), step)
        return trained, tff.federated_sum(trained)

    expected = [scale(tree, 6), tree], scale(tree, 7)
    assert_same(program(tree, [[2, 3], []]), expected)


def test_a_loaded_computation_takes_the_containers_and_returns_plain_ones(tree, tmp_path):
    tff.save(tff.jax_computation(lambda t: scale(t, 2), tree), tmp_path / "f")
    loaded = tff.load(tmp_path / "f")
    result = loaded(loaded(tree))

    def arrays(value):
        assert type(value) in (dict, tuple, np.ndarray, I32)
        if isinstance(value, dict | tuple):
            return [
                a for v in (value.values() if type(value) is dict else value) for a in arrays(v)
            ]
        return [value.tolist()]

    expected = [x.tolist() for x in jax.tree.leaves(scale(tree, 4)) if hasattr(x, "dtype")]
    assert sorted(map(str, arrays(result))) == sorted(map(str, expected))


def test_loaded_structs_keep_their_names(tmp_path):
    tff.save(
        tff.jax_computation(lambda: (Layer(1, None, "n"), {3: Point(1, 2, [3])})), tmp_path / "f"
    )
    expected = {"weight": 1, "bias": ()}, {"3": {"y": 1, "x": 2, "fields_": (3,)}}
    assert tff.load(tmp_path / "f")() == expected


def test_other_static_fields_are_refused_or_traced_again():
    length = lambda layer: layer.weight * len(layer.name)  # noqa: E731
    with pytest.raises(TypeError, match="static fields were traced as"):
        tff.jax_computation(length, Layer(1, None, "ab"))(Layer(1, None, "abc"))
    polymorphic = tff.jax_computation(length)
    assert (polymorphic(Layer(1, None, "ab")), polymorphic(Layer(1, None, "abc"))) == (2, 3)


def test_an_unregistered_dataclass_works_too(engine):
    @dataclasses.dataclass
    class State:
        count: int

    assert tff.jax_computation(lambda s: State(s.count + 1))(State(1)) == State(2)


def test_every_way_to_give_a_type():
    spec = {
        "tff": tff.TensorType(jnp.float32, [2]),
        "dtype": [np.dtype("int8"), jnp.uint16, float, (np.float64, (None, 3))],
        "struct": jax.ShapeDtypeStruct((4,), np.int64),
        "traced": jax.eval_shape(lambda: {"w": jnp.ones((2, 3))}),
        "example": (np.zeros(5), jnp.arange(2), 1),
    }
    assert str(tff.to_type(spec)) == (
        "<tff=float32[2],dtype=<int8,uint16,float32,float64[?,3]>,struct=int64[4],"
        "traced=<w=float32[2,3]>,example=<float32[5],int32[2],int32>>"
    )
    assert isinstance(clients(spec), tff.FederatedType)
    assert not isinstance(tff.SequenceType(spec), tff.StructType)
    assert tff.StructType([("a", I32), F32]) == tff.to_type([("a", I32), F32])
    with pytest.raises(TypeError, match="no dtype"):
        tff.to_type(jnp.float8_e4m3fn)
    with pytest.raises(TypeError, match="Can't make a TFF type"):
        tff.to_type(object())


def test_tffs_own_ways_to_give_a_struct():
    class Point(typing.NamedTuple):
        x: np.int32
        y: tff.TensorType(F32, [2])

    assert str(tff.to_type(("a", I32))) == "<a=int32>"
    assert str(tff.to_type(("a", (F32, [2])))) == "<a=float32[2]>"
    assert str(tff.to_type(Point)) == "<x=int32,y=float32[2]>"
    assert tff.jax_computation(lambda p: p.x + p.y.sum(), Point)(Point(1, [0.5, 2])) == 3.5
    with pytest.raises(TypeError, match="no type for its field 'a'"):
        tff.to_type(collections.namedtuple("Bare", "a"))


def test_dicts_in_another_order_fit_wherever_a_type_is_expected(engine):
    ab = {"a": I32, "b": I32}
    ba = {"b": I32, "a": I32}
    digits = tff.jax_computation(lambda d: 10 * d["a"] + d["b"], ab)
    step = tff.jax_computation(lambda s, d: {"b": s["b"] + d["b"], "a": s["a"] + d["a"]}, ab, ab)
    total = tff.federated_computation(
        lambda x: tff.federated_sum(tff.federated_map(digits, x)), clients(ab)
    )

    @tff.federated_computation(ba, clients(ba), clients(tff.SequenceType(ba)))
    def program(one, each, sequences):
        return (
            digits(one),
            digits({"b": one.b, "a": 7}),
            total(each),
            tff.federated_map(digits, each),
            tff.sequence_map(digits, sequences),
            tff.sequence_reduce(sequences, each, step),
        )

    value = {"a": 1, "b": 2}
    assert program(value, [value], [[value] * 2]) == (
        12,
        72,
        12,
        [12],
        [[12, 12]],
        [{"a": 3, "b": 6}],
    )


def test_a_model_that_jax_has_sorted_keeps_its_type():
    update = tff.jax_computation(lambda m: jax.tree.map(jnp.sin, m), {"w": F32, "b": F32})
    assert update.type_signature.result == update.type_signature.parameter


def draw(key):
    key, use = jax.random.split(key)
    return key, jax.random.normal(use, (3,))


def add_a_draw(state, _):
    key, noise = draw(state[0])
    return key, state[1] + noise


@functools.cache
def program_with_keys(impl):
    """Returns a program that takes typed keys in every place, one key, and an array of keys."""
    key = jax.random.key(7, impl=impl)
    keys = jax.random.split(key, 3)
    traced_draw = tff.jax_computation(draw)

    @tff.federated_computation(server(key), clients(key), clients(tff.SequenceType(I32)), keys)
    def program(one, each, data, many):
        start = tff.federated_map(traced_draw, each)
        return (
            tff.federated_map(traced_draw, one),
            tff.sequence_reduce(data, start, tff.jax_computation(add_a_draw)),
            tff.jax_computation(lambda k: k[::-1])(many),
        )

    return program, key, keys


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
@pytest.mark.parametrize("options", [{"engine": "reference"}, {}, {"group_size": 2}])
def test_typed_keys(impl, options, tmp_path):
    program, key, keys = program_with_keys(impl)
    data = [[], [0], [0, 0]]
    states = [functools.reduce(add_a_draw, own, draw(start)) for start, own in zip(keys, data)]
    tff.save(program, tmp_path / "f")
    with tff.create_local_execution_context(**options):
        for computation, each in [(program, list(keys)), (tff.load(tmp_path / "f"), keys)]:
            result = computation(key, each, data, keys)
            assert_same(result, (draw(key), states, keys[::-1]))


def test_the_wrong_kind_of_key_is_refused():
    bits = tff.jax_computation(jax.random.bits, jax.random.key(0).dtype)
    with pytest.raises(TypeError, match="expected a typed PRNG key, got uint32"):
        bits(jax.random.PRNGKey(0))
    with pytest.raises(TypeError, match="prng_key_rbg"):
        bits(jax.random.key(0, impl="rbg"))


DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"


@pytest.mark.parametrize("name", [*DTYPES.split(), "complex64", "complex128"])
def test_every_dtype(name, engine):
    dtype = jnp.dtype(name)
    values = [np.array([0, 1, n], dtype) for n in (3, 5)]
    function = tff.jax_computation(lambda x: (x * x + np.ones(3, dtype))[::-1], (dtype, [3]))
    program = tff.federated_computation(
        lambda xs: tff.federated_map(function, xs), clients((dtype, [3]))
    )
    assert_same(program(values), [(x * x + np.ones(3, dtype))[::-1] for x in values])


def test_only_a_declared_64_bit_type_traces_in_64_bits(engine):
    wide = tff.jax_computation(lambda n, x: (n + 1, x + 2.0**-40), np.int64, np.float64)
    assert_same(wide(2**40, 1.0), (np.int64(2**40 + 1), np.float64(1 + 2.0**-40)), 0, 0)
    one_hot = tff.jax_computation(lambda labels: jax.nn.one_hot(labels, 2))
    assert_same(one_hot(np.array([1], np.int64)), F32([[0, 1]]))
    with pytest.raises(TypeError, match="does not fit in int32"):
        one_hot(np.array([2**40]))
    assert not jax.config.jax_enable_x64


def test_a_64_bit_computation_does_not_widen_one_that_it_calls(engine):
    noise = tff.jax_computation(lambda seed: jax.random.normal(jax.random.key(seed)))
    outer = tff.jax_computation(lambda n: noise(n.astype(I32)), np.int64)
    assert_same(outer(3), jax.random.normal(jax.random.key(3)))
