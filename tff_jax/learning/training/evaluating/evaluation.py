"""Evaluates a model on clients' data, after fine-tuning if asked."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from tff_jax._language.computations import Computation
from tff_jax._language.intrinsics import federated_sum
from tff_jax._language.placed import apply
from tff_jax._language.running import execution, sites
from tff_jax._language.tracing.decorators import federated_computation
from tff_jax._support import checks, trees
from tff_jax._support.aliases import Batch, Optimizer, Params, Placed, Sums, Tree
from tff_jax.data._dataset import (
    ClientId,
    Examples,
    FederatedData,
    Nobody,
    cohort_by_id,
    cohort_type,
    from_arrays,
    is_central,
    rows_of,
)
from tff_jax.data._remote import Remote, absent
from tff_jax.learning.algorithms import local_training
from tff_jax.learning.algorithms.local_training import Context, Trainer, Work
from tff_jax.learning.algorithms.parts import Inputs, optimizer_client
from tff_jax.learning.algorithms.records import Memory, State
from tff_jax.learning.models.model import Model, Network, amended, network_of
from tff_jax.learning.models.objectives.metrics import Given, by_name
from tff_jax.learning.models.weights import Weights, personal_in, weights_in
from tff_jax.learning.training.evaluating import batch_sizes
from tff_jax.learning.training.evaluating.labels import check_labels
from tff_jax_executor import api
from tff_jax_proto import structs

_MAX_BATCH = 128
_CALL_EXAMPLES = 1 << 20  # A call's float32 sums, and its indexes, cover about this many.
_equal_parts = weakref.WeakKeyDictionary[FederatedData, dict[int, FederatedData]]()


class Incomplete(ValueError):
    """An evaluation lacked a site, so the others have withheld it."""


class Tuning(NamedTuple):
    data: FederatedData  # With the same clients as what is evaluated.
    optimizer: Optimizer
    size: int  # Of a batch.
    epochs: int


class TaskOptions(NamedTuple):
    per_client: bool = False
    has_memories: bool = False
    has_own: bool = False  # Whether those are personal models.
    batch_size: int | None = None
    seed: int = 0
    metrics: Given = None
    tuning: Tuning | None = None


def evaluate(
    model: Model,
    state: State | None,
    data: FederatedData | Examples,
    *,
    per_client: bool = False,
    memories: Mapping[ClientId, Memory] | None = None,
    batch_size: int | None = None,
    fine_tune_on: FederatedData | None = None,
    optimizer: Optimizer = None,
    epochs: int = 1,
    seed: int = 0,
    metrics: Given = None,
) -> dict[str, Any]:
    """Measures a model on a dataset, as a federated computation in the current context.

    Args:
        model: The model that the algorithm was made with.
        state: An algorithm's state; `None` for the model's initial weights.
        data: A `FederatedData`, or central data as `(x, y)` or a dict of arrays.
        per_client: Add `"per_client"`, with the same results for each client's id.
        memories: Clients' memories by id, as `train` gives them, which hold their local layers or
            personal models. Central data is no client's, so as a new client does, it gets the
            server's model with the initial local layers.
        batch_size: Changes the results only through fine-tuning, where it defaults to 10.
        fine_tune_on: Each client first trains on its own examples in this dataset, if it has any.
        optimizer: For that training: an optax transformation, or a learning rate.
        epochs: Of that training.
        seed: Of its shuffling and dropout.
        metrics: More than the model's own, given as to `from_jax`, such as ["f1", "roc_auc"].

    Returns:
        The `loss` and the metrics over all examples together, and the number of `examples`.

    Example:
        >>> from tff_jax import data, learning
        >>> task = data.load("synthetic")
        >>> model = learning.builtin_model("linear", task)
        >>> results = learning.evaluate(model, None, task.test, per_client=True)
        >>> sorted(results["per_client"][0])
        ['accuracy', 'examples', 'loss']
    """
    if (fine_tune_on is None) != (optimizer is None):
        raise ValueError("Fine-tuning needs both fine_tune_on= and optimizer=.")
    data = data if isinstance(data, FederatedData) else from_arrays(data)
    if memories and is_central(data) and not isinstance(next(iter(memories)), Nobody):
        memories = None  # Its id, 0, only looks like a client's.
    has_own = bool(memories) and personal_in(next(iter((memories or {}).values()))) is not None
    tuning = None
    if fine_tune_on is not None:
        optimizer = float(optimizer) if hasattr(optimizer, "shape") else optimizer  # To be hashed.
        tuning = Tuning(_aligned(fine_tune_on, data), optimizer, batch_size or 10, epochs)
    wishes = TaskOptions(per_client, bool(memories), has_own, batch_size, seed, metrics, tuning)
    return Evaluation(model, data, wishes)(state, memories or {})


class Evaluation:
    """Of one model on one dataset, made ready for any number of states."""

    def __init__(self, model: Model, data: FederatedData, wishes: TaskOptions) -> None:
        self._first, self._wishes, tuning = network_of(model), wishes, wishes.tuning
        metrics = tuple(by_name(wishes.metrics).items())
        self._network = network = _with_metrics(self._first.original or self._first, metrics)
        check_labels(network, data)
        has_layers = wishes.has_memories and bool(jax.tree.leaves(network.local))
        self._reads_memories = has_layers or wishes.has_own
        self._needs_ids = self._reads_memories or wishes.per_client or bool(tuning)
        most = batch_sizes.largest(network, data, _MAX_BATCH)
        self._data = data if self._needs_ids else _in_equal_parts(data, 4 * most)
        given = wishes.batch_size
        self._size = _fitting_batch(self._data, most) if given is None else given
        batch, steps = local_training.batch_type(data.batch_type(self._size)), None
        if tuning:
            steps = tuning.optimizer, local_training.batch_type(tuning.data.batch_type(tuning.size))
        self._computation = _computation(network, batch, steps, wishes.per_client, wishes.has_own)
        self._seed = jax.device_put(np.uint32(checks.seed(wishes.seed)))
        self._calls = list(_cohorts(self._data))
        self._cohort = functools.lru_cache(1)(self._make_cohort)

    def _make_cohort(self, call: int) -> tuple[list[ClientId], api.ClientArray, Any]:
        data, indexes, tuning = self._data, self._calls[call], self._wishes.tuning
        ids = [data.ids[index] for index in indexes.tolist()] if self._needs_ids else []
        training: api.ClientArray | tuple[()] = ()
        if tuning:
            work = {"epochs": tuning.epochs, "seed": self._wishes.seed}
            training = cohort_by_id(tuning.data, indexes, tuning.size, **work)
        return ids, cohort_by_id(data, indexes, self._size), training

    def _remembered(self, weights: Weights, kept: list[Any]) -> tuple[Any, Any]:
        """The computation's `local` and `own`: what each client has in its memory."""

        def argument(name: str, default: Tree, find: Callable[[Memory], Tree]) -> Any:
            member = self._computation.type_signature.parameter[name].member
            if not structs.leaf_types(member):
                return api.client_array(member, len(kept), [])
            default = jax.device_get(default)
            return [default if memory is None else find(memory) for memory in kept]

        local = argument("local", self._first.local, weights_in)
        return local, argument("own", weights.params, personal_in)

    def __call__(self, state: State | None, memories: Mapping[ClientId, Memory]) -> dict[str, Any]:
        if sites.are_current() and not isinstance(self._data, Remote):
            with execution.create_local_execution_context():  # Or the sites would get these rows.
                return self(state, memories)
        weights = self._first.shared if state is None else weights_in(state)
        totals, each = [], dict[ClientId, dict[str, Any]]()
        for ids, cohort, training in map(self._cohort, range(len(self._calls))):
            kept = list(map(memories.get, ids)) if self._reads_memories else [None] * len(cohort)
            local, own = self._remembered(weights, kept)
            total, values = self._computation(weights, self._seed, cohort, local, own, training)
            if isinstance(self._data, Remote):
                _check_whole(self._data, cohort)
            totals.append(total)
            each |= {client: _plain(results) for client, results in zip(ids, values)}
        total = jax.tree.map(_wide_sum, *totals)
        with jax.enable_x64(True), np.errstate(all="ignore"):
            results = _plain(_values(self._network, total))
        return results | ({"per_client": each} if self._wishes.per_client else {})


def _check_whole(data: Remote, cohort: api.ClientArray) -> None:
    if missing := absent(data, cohort):
        raise Incomplete(
            f"The sites evaluate only all together, since the difference would give the results of "
            f"{', '.join(missing)}. Evaluate on all the task's sites, once they are there."
        )


def metric_names(model: Model, data: FederatedData) -> list[str]:
    """Those that `evaluate` gives, with the loss. It refuses a metric that doesn't fit."""
    network = network_of(model).original or network_of(model)
    most = batch_sizes.largest(network, data, _MAX_BATCH)
    size = _fitting_batch(_in_equal_parts(data, 4 * most), most)
    sums = _zero_sums(network, local_training.batch_type(data.batch_type(size)))
    return [name for name in sums if name != "examples"]


@functools.lru_cache(maxsize=8)
def _zero_sums(network: Network, batch: fl.Type) -> Sums:
    return local_training.zero_sums(network, batch, False)


@functools.lru_cache(maxsize=8)
def _with_metrics(network: Network, metrics: tuple[tuple[str, Any], ...]) -> Network:
    return amended(network, dict(metrics)) if metrics else network


def _wide_sum(*parts: Array) -> np.ndarray:
    return np.sum(parts, axis=0, dtype=np.float64 if api.is_inexact(parts[0]) else np.int64)


def _values(network: Network, sums: Sums) -> dict[str, Any]:
    return network.objective.values(sums) | {"examples": sums["examples"]}


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """Python's numbers, or NumPy's arrays."""
    results = {name: np.array(x) if np.ndim(x) else float(x) for name, x in values.items()}
    count = int(results.pop("examples"))
    return results | {"examples": count}


def _in_equal_parts(data: FederatedData, size: int) -> FederatedData:
    """The same examples as clients of one size, which keeps all cores busy and pads least."""
    if isinstance(data, Remote):
        return data
    known, count = _equal_parts.setdefault(data, {}), data.sizes.sum()
    if size not in known:
        sizes = np.diff(np.append(np.arange(0, count, size), count))
        known[size] = FederatedData(range(len(sizes)), sizes, rows_of(data))
    return known[size]


def _fitting_batch(data: FederatedData, most: int) -> int:
    if isinstance(data, Remote):
        return most
    mean = int(data.sizes.sum()) // max(len(data), 1)
    return min(most, 1 << max(mean // 2, 4).bit_length())


def _aligned(source: FederatedData, data: FederatedData) -> FederatedData:
    """`source` with the clients of `data`, in their order. Those that it lacks are empty."""
    if is_central(data) != is_central(source):
        raise ValueError(
            "Central data belongs to no client, so fine-tuning can't pair it with clients' data. "
            "Give both sets the same clients, as split_examples does."
        )
    shared = source.select(client for client in data.ids if client in source)
    if len(data) and not len(shared):
        raise ValueError("fine_tune_on has none of the clients to evaluate. Use split_examples.")
    sizes = np.zeros(len(data), np.int64)
    sizes[[client in source for client in data.ids]] = shared.sizes
    return FederatedData(data.ids, sizes, rows_of(shared))


def _cohorts(data: FederatedData) -> Iterator[np.ndarray]:
    if isinstance(data, Remote):
        return iter([np.arange(len(data))])
    calls = np.cumsum(data.sizes + 16) // _CALL_EXAMPLES
    return iter(np.split(np.arange(len(data)), np.flatnonzero(np.diff(calls)) + 1))


@functools.lru_cache(maxsize=8)
def _computation(
    network: Network,
    batch: fl.Type,
    tuning: tuple[Optimizer, fl.Type] | None,
    per_client: bool,
    has_own: bool,
) -> Computation:
    zero = _zero_sums(network, batch)

    def prepare(
        index: Array, size: Array, local: Weights, own: Params, shared: Weights, seed: Array
    ) -> Context:
        key = jax.random.fold_in(jax.random.key(seed), index)
        inputs = Inputs(own if has_own else shared.params, (), (), (), jnp.int32(0), size, key)
        return Context(inputs, shared._replace(params=None), local)

    def tuned(context: Context, end: Work) -> Context:
        inputs = context.inputs._replace(params=end.shared.params)
        return Context(inputs, context.rest._replace(state=end.shared.state), end.local)

    def start(context: Context) -> Sums:
        return optax.tree.zeros_like(zero)

    def step(context: Context, sums: Sums, batch: Batch) -> Sums:
        shared = context.rest._replace(params=context.inputs.params)
        batch = local_training.unpad(batch)
        more, _ = network.run(shared, context.local, batch, context.inputs.key, False)
        return trees.add(sums, more)

    def run(
        shared: Placed, seed: Placed, cohort: Placed, local: Placed, own: Placed, training: Placed
    ) -> Any:
        contexts = apply(prepare, cohort["index"], cohort["size"], local, own, shared, seed)
        if tuning:
            quiet, (optimizer, own_batch) = network.without_metrics(), tuning
            sums = local_training.zero_sums(quiet, own_batch, True)
            trainer = Trainer(quiet, optimizer_client(optimizer), optimizer, sums)
            contexts = apply(tuned, contexts, trainer.train(training["batches"], contexts))
        sums = local_training.fold(cohort["batches"], contexts, start, step)
        # By this name, as in a round, a real site knows them for tallies.
        total = federated_sum({"sums": sums})["sums"]
        return total, apply(lambda x: _values(network, x), sums) if per_client else ()

    return federated_computation(
        run,
        fl.FederatedType(api.infer_type(network.shared), fl.SERVER),
        fl.FederatedType(np.uint32, fl.SERVER),
        fl.FederatedType(cohort_type(batch), fl.CLIENTS),
        fl.FederatedType(api.infer_type(network.local), fl.CLIENTS),
        fl.FederatedType(api.infer_type(network.shared.params if has_own else ()), fl.CLIENTS),
        fl.FederatedType(cohort_type(tuning[1]), fl.CLIENTS) if tuning else fl.StructType([]),
    )
