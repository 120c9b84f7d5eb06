"""Evaluates a model on clients' data, after fine-tuning if asked."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from tff_jax._language.computations import Computation
from tff_jax._language.decorators import federated_computation
from tff_jax._language.intrinsics import federated_sum
from tff_jax._language.placed import apply
from tff_jax._support import checks, trees
from tff_jax._support.aliases import Batch, Optimizer, Placed, Sums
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
from tff_jax.learning.algorithms import local_training
from tff_jax.learning.algorithms.local_training import Context, Trainer, Work
from tff_jax.learning.algorithms.parts import Inputs, optimizer_client
from tff_jax.learning.algorithms.round import Memory, State
from tff_jax.learning.models.metrics import Given, by_name
from tff_jax.learning.models.model import Model, Network, amended, network_of
from tff_jax.learning.models.weights import Weights, weights_in
from tff_jax.learning.training import batch_sizes
from tff_jax.learning.training.labels import warn_if_unignored
from tff_jax_executor import api

_MAX_BATCH = 128
_CALL_EXAMPLES = 1 << 20  # A call's float32 sums, and its indexes, cover about this many.
_equal_parts = weakref.WeakKeyDictionary[FederatedData, dict[int, FederatedData]]()


class _Tuning(NamedTuple):
    optimizer: Optimizer
    batch: fl.Type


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
        memories: Clients' memories by id, as `train` gives them, which hold their local layers.
            Central data is no client's, so it gets the initial ones, as a new client does.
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
    network = _with_metrics(network_of(model), tuple(by_name(metrics).items()))
    warn_if_unignored(network, data)
    if memories and is_central(data) and not isinstance(next(iter(memories)), Nobody):
        memories = None  # Its id, 0, only looks like a client's.
    is_personal = bool(memories and jax.tree.leaves(network.local)) or fine_tune_on is not None
    most = batch_sizes.largest(network, data, _MAX_BATCH)
    if not per_client and not is_personal:
        data = _in_equal_parts(data, 4 * most)
    size = _fitting_batch(data, most) if batch_size is None else batch_size
    tuning, tuning_size = None, batch_size or 10
    if fine_tune_on is not None:
        fine_tune_on = _aligned(fine_tune_on, data)
        optimizer = float(optimizer) if hasattr(optimizer, "shape") else optimizer  # To be hashed.
        tuning = _Tuning(optimizer, local_training.batch_type(fine_tune_on.batch_type(tuning_size)))
    batch = local_training.batch_type(data.batch_type(size))
    computation = _computation(network, batch, tuning, per_client)
    weights = network.shared if state is None else weights_in(state)
    key = np.uint32(checks.seed(seed))
    totals, each = [], dict[ClientId, dict[str, Any]]()
    for indexes in _cohorts(data):
        ids = [data.ids[index] for index in indexes.tolist()] if is_personal or per_client else []
        local = _local_weights(network.local, memories or {}, ids, len(indexes))
        training: api.ClientArray | tuple[()] = ()
        if fine_tune_on is not None:
            training = cohort_by_id(fine_tune_on, indexes, tuning_size, epochs=epochs, seed=seed)
        cohort = cohort_by_id(data, indexes, size)
        total, values = computation(weights, key, cohort, local, training)
        totals.append(total)
        each |= {client: _plain(own) for client, own in zip(ids, values)}
    total = jax.tree.map(_wide_sum, *totals)
    with jax.enable_x64(True), np.errstate(all="ignore"):
        results = _plain(_values(network, total))
    return results | ({"per_client": each} if per_client else {})


def metric_names(model: Model, data: FederatedData) -> list[str]:
    """Those that `evaluate` gives, with the loss. It refuses a metric that doesn't fit."""
    most = batch_sizes.largest(network_of(model), data, _MAX_BATCH)
    size = _fitting_batch(_in_equal_parts(data, 4 * most), most)
    batch = local_training.batch_type(data.batch_type(size))
    sums = local_training.zero_sums(network_of(model), batch, False)
    return [name for name in sums if name != "examples"]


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
    known, count = _equal_parts.setdefault(data, {}), data.sizes.sum()
    if size not in known:
        sizes = np.diff(np.append(np.arange(0, count, size), count))
        known[size] = FederatedData(range(len(sizes)), sizes, rows_of(data))
    return known[size]


def _fitting_batch(data: FederatedData, most: int) -> int:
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
    calls = np.cumsum(data.sizes + 16) // _CALL_EXAMPLES
    return iter(np.split(np.arange(len(data)), np.flatnonzero(np.diff(calls)) + 1))


def _local_weights(
    first: Weights, memories: Mapping[ClientId, Memory], ids: list[ClientId], count: int
) -> list[Weights] | api.ClientArray:
    if not jax.tree.leaves(first):
        return api.client_array(api.infer_type(first), count, [])
    own = [weights_in(memories[client]) if client in memories else first for client in ids]
    return own or [first] * count


@functools.lru_cache(maxsize=8)
def _computation(
    network: Network, batch: fl.Type, tuning: _Tuning | None, per_client: bool
) -> Computation:
    zero = local_training.zero_sums(network, batch, False)

    def prepare(index: Array, size: Array, local: Weights, shared: Weights, seed: Array) -> Context:
        key = jax.random.fold_in(jax.random.key(seed), index)
        inputs = Inputs(shared.params, (), (), (), jnp.int32(0), size, key)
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

    def run(shared: Placed, seed: Placed, cohort: Placed, local: Placed, training: Placed) -> Any:
        contexts = apply(prepare, cohort["index"], cohort["size"], local, shared, seed)
        if tuning:
            quiet = network.without_metrics()
            sums = local_training.zero_sums(quiet, tuning.batch, True)
            trainer = Trainer(quiet, optimizer_client(tuning.optimizer), tuning.optimizer, sums)
            contexts = apply(tuned, contexts, trainer.train(training["batches"], contexts))
        sums = local_training.fold(cohort["batches"], contexts, start, step)
        return federated_sum(sums), apply(lambda x: _values(network, x), sums) if per_client else ()

    return federated_computation(
        run,
        fl.FederatedType(api.infer_type(network.shared), fl.SERVER),
        fl.FederatedType(np.uint32, fl.SERVER),
        fl.FederatedType(cohort_type(batch), fl.CLIENTS),
        fl.FederatedType(api.infer_type(network.local), fl.CLIENTS),
        fl.FederatedType(cohort_type(tuning.batch), fl.CLIENTS) if tuning else fl.StructType([]),
    )
