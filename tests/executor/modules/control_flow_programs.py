"""Random JAX functions of nested loops, scans and branches, with gathers and scatters.

A function takes and gives a dict like `example`. All arithmetic is on integers, so every way to run
one must give exactly the same result.
"""

import functools
import random

import jax.numpy as jnp
import numpy as np
from jax import lax

SCALARS = "abc"
VECTORS = "uv"
WIDTH = 5


def example(rng):
    scalars = {name: np.int32(rng.integers(-3, 9)) for name in SCALARS}
    return scalars | {name: rng.integers(-9, 9, WIDTH, np.int32) for name in VECTORS}


def generate(seed):
    """The function is built anew from the seed each time that it is traced."""
    return lambda values: Writer(seed).block(dict(values), depth=3)


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def fork(self):
        """JAX may trace a loop's body twice, and it must be the same both times."""
        seed = self.random.getrandbits(32)
        return lambda values, depth: Writer(seed).block(dict(values), depth)

    def block(self, values, depth):
        nested = [self.fori] * 3 + [self.scan, self.while_, self.cond, self.switch, self.guarded]
        statements = [self.assignment] * self.random.randint(0, 2)
        for kind in self.random.choices(nested, k=self.random.randint(1, 2) if depth else 0):
            statements.append(
                functools.partial(kind, depth=self.random.randint(depth // 2, depth - 1))
            )
        self.random.shuffle(statements)
        for statement in statements:
            values |= statement(values)
        return values

    def scalar(self, values):
        return values[self.random.choice(SCALARS)]

    def assignment(self, values):
        x = self.scalar(values)
        y = self.scalar(values)
        u, v = (values[self.random.choice(VECTORS)] for _ in range(2))
        a, b = self.random.sample(SCALARS, 2)
        target = self.random.choice(VECTORS)
        choices = [
            lambda: {a: values[a] + 1},
            lambda: {a: values[a] + values[b]},
            lambda: {a: x * 3 - y},
            lambda: {a: values[b], b: values[a]},
            lambda: {a: values[a] - x * values[a], b: values[b] // 2},
            lambda: {a: u[x]},  # Out of range, it is clamped.
            lambda: {a: u.sum() ^ y, target: v + x},
            lambda: {"u": values["v"], "v": values["u"] + values["v"]},
            lambda: {target: u[v % 7] + 1},
            lambda: {target: jnp.take(u, v, mode="fill", fill_value=2)},
            lambda: {target: u.at[x].set(y), a: u[y % WIDTH]},
            lambda: {target: u.at[v % 6].add(v)},
            lambda: {target: u.at[v].max(x)},
            lambda: {target: lax.dynamic_update_slice(u, lax.dynamic_slice(v, [x], [2]), [y])},
            lambda: {target: jnp.sort(u) - jnp.cumsum(v)},
        ]
        return self.random.choice(choices)()

    def carried(self, values):
        """A loop carries some of the variables, and closes over the others."""
        names = self.random.sample(sorted(values), self.random.randint(1, 4))
        return {name: values[name] for name in names}

    def step(self, values, depth):
        """A loop's body. It sees its counter as a variable, and each step changes what it carries.

        So an inner loop reads values that the loop around it is about to overwrite.
        """
        body = self.fork()
        counter = self.random.choice(SCALARS)
        addends = {name: self.random.choice([*SCALARS, None]) for name in values}

        def step(count, carry):
            seen = values | carry | ({} if counter in carry else {counter: count})
            result = body(seen, depth)
            return {name: result[name] + seen.get(addends[name], 1) for name in carry}

        return step

    def fori(self, values, depth):
        end = self.random.choice([self.random.randint(2, 4), self.scalar(values) % 5])
        return lax.fori_loop(0, end, self.step(values, depth), self.carried(values))

    def scan(self, values, depth):
        step = self.step(values, depth)
        output = self.random.choice(VECTORS)

        def emit(carry, x):
            return step(x, carry), sum(value.sum() for value in carry.values())

        xs = values[self.random.choice(VECTORS)]
        reverse = self.random.random() < 0.3
        carry, ys = lax.scan(emit, self.carried(values), xs, reverse=reverse)
        return carry | {output: ys}

    def while_(self, values, depth):
        step = self.step(values, depth)
        first = self.carried(values)

        def goes_on(state):
            count, carry = state
            return (count < 4) & (sum(value.sum() for value in carry.values()) % 4 != 0)

        return lax.while_loop(goes_on, lambda s: (s[0] + 1, step(*s)), (jnp.int32(0), first))[1]

    def cond(self, values, depth):
        one = self.fork()
        other = self.fork()
        test = self.scalar(values) > self.scalar(values) % 3
        return lax.cond(test, lambda: one(values, depth), lambda: other(values, depth))

    def switch(self, values, depth):
        branches = [lambda body=self.fork(): body(values, depth) for _ in range(3)]  # noqa: B008
        return lax.switch(self.scalar(values) % 5 - 1, branches)

    def guarded(self, values, depth):
        """The inner loop would never end for a client that does not enter the outer one."""
        name = self.random.choice(SCALARS)

        def doubled(n):
            return lax.while_loop(lambda m: m < 20, lambda m: 2 * m, n)

        start = values[name] % 3
        if self.random.random() < 0.5:
            return {name: lax.cond(start > 0, doubled, lambda n: n, start)}
        return {
            name: lax.while_loop(
                lambda s: s[0] > 0, lambda s: (s[0] - 1, s[1] + doubled(s[0])), (start, start)
            )[1]
        }
