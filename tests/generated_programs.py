"""Random well-typed programs of all the intrinsics."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import tff_jax as tff
from helpers import clients, server

# Integer arithmetic wraps exactly, so results must be equal whatever the order of the clients.
MEMBER = {"v": (np.int32, [2]), "k": np.int32}
ZERO = {"v": np.zeros(2, np.int32), "k": 0}
local = tff.jax_computation

mix = local(lambda a, b: {"v": a["v"] * 3 - b["v"][::-1] + b["k"], "k": a["k"] ^ b["v"].sum()})
twist = local(lambda a: {"k": a["v"].max(), "v": jnp.where(a["k"] % 2, a["v"] + 1, -a["v"])})
plus = local(lambda a, b: jax.tree.map(jnp.add, a, b))
constant = local(lambda: {"v": jnp.arange(2), "k": 5})
small = local(lambda a: jax.tree.map(lambda x: x % 8, a))
as_float = local(lambda a: jax.tree.map(lambda x: (x % 8).astype(np.float32), a))
weight = local(lambda a: a["k"] % 3)
# The nudge keeps an exact quotient from rounding down on one engine only.
from_float = local(
    lambda a: jax.tree.map(lambda x: jnp.nan_to_num(x * 64 + 1e-3).astype(np.int32), a)
)
as_keys = local(lambda a: a["v"] % 4)
lookup = local(lambda table, key: {"v": table["v"] * key, "k": table["k"] + key})


def reduce_with_capture(sequence, start, captured):
    @tff.federated_computation(tff.SequenceType(MEMBER), MEMBER, MEMBER)
    def inner(sequence, start, captured):
        step = tff.federated_computation(lambda s, x: mix(mix(s, captured), x), MEMBER, MEMBER)
        return tff.sequence_reduce(sequence, start, step)

    return tff.federated_map(inner, (sequence, start, captured))


def aggregate(value):
    accumulate = tff.federated_computation(lambda s, x: plus(s, twist(x)), MEMBER, MEMBER)
    return tff.federated_aggregate(value, ZERO, accumulate, plus, twist)


def mean(value, weights=None):
    weights = None if weights is None else tff.federated_map(weight, weights)
    return tff.federated_map(
        from_float, tff.federated_mean(tff.federated_map(as_float, value), weights)
    )


# What each step takes and gives: a value at the server (s) or clients (c), or client sequences (q).
STEPS = [
    ("", "s", lambda: tff.federated_eval(constant, tff.SERVER)),
    ("", "c", lambda: tff.federated_eval(constant, tff.CLIENTS)),
    ("", "c", lambda: tff.federated_value(ZERO, tff.CLIENTS)),
    ("s", "c", tff.federated_broadcast),
    ("ss", "s", lambda a, b: tff.federated_map(mix, (a, b))),
    ("cc", "c", lambda a, b: tff.federated_map(mix, (a, b))),
    ("sc", "c", lambda a, b: tff.federated_map(mix, (tff.federated_broadcast(a), b))),
    ("c", "c", lambda a: tff.federated_map(twist, a)),
    ("cc", "c", lambda a, b: tff.federated_zip({"v": a.v, "k": b.k})),
    ("c", "s", tff.federated_sum),
    ("c", "s", tff.federated_min),
    ("c", "s", tff.federated_max),
    ("c", "s", aggregate),
    ("c", "s", mean),
    ("cc", "s", mean),
    ("c", "s", lambda a: tff.federated_secure_sum(tff.federated_map(small, a), 7)),
    ("c", "s", lambda a: tff.federated_secure_sum_bitwidth(tff.federated_map(small, a), 3)),
    ("c", "s", lambda a: tff.federated_secure_modular_sum(a, 11)),
    ("cs", "q", lambda a, s: tff.federated_select(tff.federated_map(as_keys, a), 3, s, lookup)),
    ("q", "q", lambda q: tff.sequence_map(twist, q)),
    ("q", "c", tff.sequence_sum),
    ("qc", "c", lambda q, a: tff.sequence_reduce(q, a, mix)),
    ("qcc", "c", reduce_with_capture),
]

numbers = st.integers(-9, 9)
members = st.fixed_dictionaries({"v": st.tuples(numbers, numbers).map(list), "k": numbers})
# A step, how far back its inputs are, and whether to return its result.
steps = st.tuples(
    st.sampled_from(range(len(STEPS))), st.tuples(*[st.integers(0, 2)] * 3), st.booleans()
)
recipes = st.lists(steps, min_size=4, max_size=10)
one_client = st.tuples(members, st.lists(members, max_size=4))


def _earlier(values, age):
    """Returns the value `age` places before the latest, wrapping around if there are few."""
    return values[-1 - age % len(values)]


def program_of(recipe, returned="scq"):
    """Builds the program that `recipe` describes. Its results are of the `returned` kinds."""

    @tff.federated_computation(server(MEMBER), clients(MEMBER), clients(tff.SequenceType(MEMBER)))
    def program(s, c, q):
        values = {"s": [s], "c": [c], "q": [q]}
        results = []
        for index, ages, is_returned in recipe:
            takes, gives, step = STEPS[index]
            inputs = [_earlier(values[kind], age) for kind, age in zip(takes, ages)]
            output = step(*inputs)
            values[gives].append(output)
            if is_returned and gives in returned:
                results.append(output)
        return results, [values[kind][-1] for kind in returned]

    return program
