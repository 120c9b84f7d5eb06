"""A run whose clients are real sites. Of each one's memory, the server has only a token.

A site stores a new memory under a new token, and keeps the last few. So a round counts once the
server has stored its tokens, and one that is broken off, at either end, has changed nothing.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tff_jax._support import checks
from tff_jax._support.aliases import Row
from tff_jax.data._dataset import FederatedData
from tff_jax.data._remote import Remote, absent
from tff_jax.data._samplers import Sampler
from tff_jax.learning.algorithms.algorithm import Algorithm, traced_round_of
from tff_jax.learning.algorithms.calling import Next
from tff_jax.learning.algorithms.records import Memory, Round, Start, State
from tff_jax.learning.models.model import Model
from tff_jax.learning.models.weights import Weights
from tff_jax.learning.training.evaluating.assessment import Evaluators
from tff_jax.learning.training.evaluating.evaluation import Evaluation, Incomplete, TaskOptions
from tff_jax.learning.training.experiment import Experiment, Progress
from tff_jax.learning.training.memories import Memories
from tff_jax.learning.training.scheduling.schedule import Cohort
from tff_jax.learning.training.scheduling.timeline import RoundPlan
from tff_jax.learning.training.scheduling.world import Devices
from tff_jax_executor import api
from tff_jax_proto import structs

Sets = dict[str, FederatedData]

_OF_SITES = "clients", "rejected", "skipped"  # The metrics that count sites, and no people.


def check(
    data: Remote,
    sets: Sets,
    algorithm: Algorithm,
    sampler: Sampler,
    devices: Devices,
    checkpoint_every: int | None,
) -> None:
    design = traced_round_of(algorithm)
    takes_all = getattr(sampler, "clients_per_round", None) == len(data)
    refused = {
        # A site knows when it was chosen, so sampling would add no privacy either.
        "sampling, since each round takes all that are there": (
            not takes_all or bool(getattr(sampler, "dropout", 0))
        ),
        "a simulated world": any(each is not None for each in devices),
        "a buffer or an attack": design and (design.buffer or design.attack),
        "checkpoint_every, since each round has a checkpoint": checkpoint_every not in (None, 1),
        "a test or a validation set that is not theirs": not all(
            isinstance(each, Remote) for each in sets.values()
        ),
        "another `next` than the algorithm's own": not isinstance(algorithm.next, Next),
    }
    for what in filter(refused.get, refused):
        raise checks.Unsuitable(f"A run at sites can't have {what}. Leave that out.")
    if (privacy := algorithm.aggregator.privacy) and privacy.tree:
        raise checks.Unsuitable(api.noise.TREE_REFUSAL)


def in_run(run: str, data: Remote, sets: Sets) -> tuple[Remote, Sets]:
    """A set of no sites has no examples, and is left out."""
    kept: Sets = {n: x.changed(run=run) for n, x in sets.items() if isinstance(x, Remote) and x.ids}
    return data.changed(run=run), kept


def _memory(data: FederatedData, first: Memory, tokens: Sequence[Any], is_renewed: bool) -> Any:
    assert isinstance(data, Remote)
    arrays = list(map(np.asarray, structs.flatten(api.ingest(first, api.infer_type(first)))))
    numbers = [0 if token is None else int(token) for token in tokens]
    more: dict[str, Any] = {"tokens": numbers, "first": arrays, "is_renewed": is_renewed}
    return api.remote.Memory(data.sites, {}, run=data.run, **more)


@dataclasses.dataclass
class SiteExperiment(Experiment):
    # Told the number of a private run's rounds that have had noise, before any site sees the last.
    on_noise: Callable[[int], None] = lambda rounds: None

    def start(self) -> Progress:
        token: Any = np.zeros((), np.int64) if self._has_memory else ()
        progress = super().start()
        progress.memories = Memories(token, len(self.schedule.data))
        return progress

    def _next(self, progress: Progress, cohort: Cohort, starts: dict[int, Start]) -> Round:
        next, clients, first = self.algorithm.next, cohort.turn.clients, self.algorithm.memory
        assert isinstance(next, Next)
        tokens = list(map(progress.memories.get, clients.tolist()))
        memory = _memory(self.schedule.data, first, tokens, True)
        known = api.at_sites(api.infer_type(first), memory)
        with self.residence.keeping:
            state, metrics, renewed = next.knowing(
                clients, None, progress.state, cohort.batches, known
            )
        data = self.schedule.data
        assert isinstance(data, Remote)
        missing = absent(data, cohort.batches)
        self._present = len(data.everyone) - len(missing)
        if missing:  # The sites have sent zeros in place of their tallies.
            metrics = {name: x for name, x in metrics.items() if name in _OF_SITES}
        if self.budget:
            self.on_noise(sum(each.rounds for each in progress.ledger) + 1)
        kept: Any = np.array(renewed if self._has_memory else (), np.int64)
        return Round(state, metrics, kept)

    def _costs(self, turn: RoundPlan, before: list[Row]) -> Row:
        present = getattr(self, "_present", 0)
        return super()._costs(turn._replace(clients=np.arange(present), sent=present), before)


class SiteEvaluators(Evaluators):
    def __init__(self, algorithm: Algorithm, data: FederatedData, sets: Sets, seed: int) -> None:
        super().__init__(algorithm, data, sets, seed)
        self._memory = algorithm.memory

    def row(self, state: State, memories: Any) -> Row:
        try:
            return super().row(state, memories)
        except Incomplete:
            return {}

    def _made(self, data: FederatedData, wishes: TaskOptions) -> Evaluation:
        return _SiteEvaluation(self._model, data, wishes, self._memory)


class _SiteEvaluation(Evaluation):
    def __init__(
        self, model: Model, data: FederatedData, wishes: TaskOptions, first: Memory
    ) -> None:
        super().__init__(model, data, wishes)
        self._memory = first

    def _remembered(self, weights: Weights, kept: list[Any]) -> tuple[Any, Any]:
        if not self._reads_memories:
            return super()._remembered(weights, kept)
        memory = _memory(self._data, self._memory, kept, False)
        names = structs.leaf_names(api.infer_type(self._memory))

        def part(name: str, path: str) -> api.ClientArray:
            member = self._computation.type_signature.parameter[name].member
            places = [names.index(leaf) for leaf in structs.leaf_names(member, path)]
            return api.at_sites(member, memory, places)

        return part("local", "weights"), part("own", "client.personal")
