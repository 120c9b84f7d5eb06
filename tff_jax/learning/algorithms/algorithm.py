"""An algorithm: a round that is traced once, with the seed, rates and weights of one run."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from tff_jax._language.bound import Bound
from tff_jax._language.computations import Computation
from tff_jax._support import checks, origins
from tff_jax.aggregators import _secrets
from tff_jax.aggregators._base import Aggregator
from tff_jax.learning.algorithms import attacks
from tff_jax.learning.algorithms.attacks import Attack
from tff_jax.learning.algorithms.calling import Next
from tff_jax.learning.algorithms.records import Memory, Settings, Traffic
from tff_jax.learning.models.model import Model, Network, network_of, with_first
from tff_jax.learning.models.warm_start import started_like


class TracedRound(NamedTuple):
    """What `build` made. None of it depends on the seed, the rates' values or the first weights."""

    start: Computation  # From the first weights and the seed.
    seeded_start: Callable[[], Computation]  # Gives one that also takes a noise seed.
    round: Computation  # `Phases.next`.
    memory: Callable[[Network], Memory]
    aggregator: Aggregator
    batch_size: int
    metrics: tuple[str, ...]
    traffic: Traffic
    attack: Attack | None
    buffer: int | None
    measured: frozenset[str]  # Its settings that came from the data, in words.
    expecting: Callable[
        [float], "TracedRound"
    ]  # A private one, traced for another expected cohort.
    corrected_round: Callable[[int], Computation]  # For so many `Settings.corrections`.


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """Two federated computations, which `train` runs, and which can be saved and run elsewhere.

    Make one with `build`, or with a named algorithm such as `fed_avg`.

    Attributes:
        initialize: Gives the first state, which has the `round` and the `weights`. A private
            algorithm's state also has the key of its noise: a new secret in each call.
        next: One round, from `(state, cohort, memories)` to `(state, metrics, memories)`. A cohort
            comes from `FederatedData.cohort`. `memories` has what each of its clients last
            returned, or `None` for a new one, and may be left out.
        model: What it trains.
        aggregator: What combines the clients' updates.
        batch_size: That of the batches that it takes.
        metrics: The names of the loss and the model's metrics.
        memory: That of a client that has not taken part yet.
        rates: The numbers that it was given by name, which `varied` can change.
        attackers: Their positions in `data.ids`, if it was given an attack.
    """

    initialize: Computation
    next: Computation
    model: Model
    aggregator: Aggregator
    batch_size: int
    metrics: tuple[str, ...]
    memory: Memory
    rates: Mapping[str, float] = dataclasses.field(default_factory=dict, compare=False)
    attackers: tuple[int, ...] = ()
    _design: TracedRound | None = dataclasses.field(default=None, repr=False, compare=False)
    _seed: int = dataclasses.field(default=0, repr=False)
    _noise_seed: int | None = dataclasses.field(default=None, repr=False)

    def varied(
        self, *, seed: int | None = None, weights_of: Model | None = None, **rates: float
    ) -> "Algorithm":
        """The same for another run, which traces and compiles nothing anew.

        Args:
            seed: Of dropout, of the aggregator's rounding, and of the choice of attackers.
            weights_of: A model of the same form, of which only the first weights are taken.
            **rates: Other values for some of the `rates`.

        Returns:
            The algorithm. Its `model` has those weights.

        Example:
            >>> import numpy as np, optax
            >>> from tff_jax import learning
            >>> model = learning.from_jax(lambda w, x: x @ w, np.ones(2), loss=optax.l2_loss)
            >>> batch = np.ones((4, 2), np.float32), np.ones(4, np.float32)
            >>> algorithm = learning.fed_avg(model, batch, "lr", rates={"lr": 0.1})
            >>> algorithm.varied(seed=1, lr=0.5).rates
            {'lr': 0.5}
        """
        if self._design is None:
            raise TypeError("Only an algorithm from build, or a named one, can be varied.")
        for name in rates.keys() - self.rates.keys():
            raise ValueError(
                f"The algorithm has no rate {name!r}. {checks.choices(name, self.rates)} Give it "
                "its rates by name, as in fed_avg(model, batch, 'lr', rates={'lr': 0.1})."
            )
        model = self.model
        if weights_of is not None:
            model = started_like(weights_of, with_first(network_of(model), network_of(weights_of)))
        seed = self._seed if seed is None else seed
        other = assembled(self._design, model, seed, {**self.rates, **rates}, self._noise_seed)
        return origins.inherited(other, self)


def traced_round_of(algorithm: Algorithm) -> TracedRound | None:
    """`None` for one that was put together by hand."""
    return algorithm._design


def noise_seed_of(algorithm: Algorithm) -> int | None:
    return algorithm._noise_seed


def has_own_start(algorithm: Algorithm) -> bool:
    """Whether its `initialize` is the one that `build` gave it."""
    design = algorithm._design
    initialize = algorithm.initialize
    if design is None or not isinstance(initialize, Bound):
        return False
    own = design.start if algorithm._noise_seed is None else design.seeded_start()
    return initialize.function is own


def has_exact_metrics(algorithm: Algorithm) -> bool:
    """Whether its round releases the clients' metrics, which a private one does only if asked."""
    return "clients" in algorithm.next.type_signature.result[1].member.fields()


def with_noise_seed(algorithm: Algorithm, noise_seed: int) -> Algorithm:
    design = algorithm._design
    if design is None or not has_own_start(algorithm):
        raise ValueError("noise_seed needs an algorithm with the `initialize` that it came with.")
    seeded = assembled(design, algorithm.model, algorithm._seed, algorithm.rates, noise_seed)
    other = dataclasses.replace(algorithm, initialize=seeded.initialize, _noise_seed=noise_seed)
    return origins.inherited(other, algorithm)


def expecting(algorithm: Algorithm, cohort: float) -> Algorithm:
    """A private algorithm that divides by `cohort`. Its round is traced again."""
    if algorithm._design is None or not isinstance(algorithm.next, Next):
        raise ValueError(
            f"Only {cohort:g} clients report in an average round, and the algorithm's own `next` "
            f"expects more. Give its private aggregator clients_per_round={cohort:g}."
        )
    design = algorithm._design.expecting(cohort)
    next = assembled(design, algorithm.model, algorithm._seed, algorithm.rates, None).next
    other = dataclasses.replace(algorithm, next=next, aggregator=design.aggregator, _design=design)
    return origins.inherited(other, algorithm)


def checked_rates(rates: Mapping[str, float]) -> dict[str, float]:
    for name in rates.keys() & {"seed", "weights_of"}:
        raise ValueError(f"{name!r} is an argument of Algorithm.varied. Rename that rate.")
    return {n: checks.number(f"The rate {n!r}", rates[n], "[0, 1e38]") for n in sorted(rates)}


def assembled(
    design: TracedRound, model: Model, seed: int, rates: Mapping[str, float], noise_seed: int | None
) -> Algorithm:
    network, seed, rates = network_of(model), checks.seed(seed), checked_rates(rates)
    attacking = attacks.chosen(design.attack, seed) if design.attack else ()
    settings, memory = Settings(jax.tree.map(np.float32, rates), attacking), design.memory(network)
    given = network.shared, np.uint32(seed)
    if noise_seed is None:
        initialize = Bound(design.start, given)
    else:
        initialize = Bound(design.seeded_start(), (*given, _secrets.checked_seed(noise_seed)))
    next = Next(design.round, settings, memory, design.aggregator.capacity, network)
    same = design.aggregator, design.batch_size, design.metrics
    attackers = tuple(np.flatnonzero(attacking).tolist())
    return Algorithm(
        initialize, next, model, *same, memory, rates, attackers, design, seed, noise_seed
    )
