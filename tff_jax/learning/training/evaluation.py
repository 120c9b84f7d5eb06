"""Evaluates a model on clients' data, after fine-tuning if asked."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_jax._language.computations import Computation
from tff_jax._language.decorators import federated_computation
from tff_jax._language.intrinsics import federated_sum
from tff_jax._language.placed import apply
from tff_jax._support import checks, trees
from tff_jax.data._dataset import FederatedData, cohort_type, from_arrays
from tff_jax.learning.algorithms import local_training
from tff_jax.learning.algorithms.local_training import Context, Progress, Sums
from tff_jax.learning.algorithms.parts import Inputs, Optimizer, optimizer_client
from tff_jax.learning.models.model import Model, Weights, weights_in
from tff_jax_executor import api

_MAX_BATCH = 128
_CALL_EXAMPLES = 1 << 20  # A call's float32 sums, and its indexes, cover about this many.


def evaluate(
    model: Model,
    state: Any,
    data: Any,
    *,
    per_client: bool = False,
    memories: Mapping[Any, Any] | None = None,
    batch_size: int | None = None,
    fine_tune_on: FederatedData | None = None,
    optimizer: Optimizer = None,
    epochs: int = 1,
    seed: int = 0,
) -> dict[str, Any]:
    """The loss and the metrics as means over all examples, and the number of `examples`.

    Args:
        model: The model.
        state: An algorithm's state; `None` for the model's initial weights.
        data: A `FederatedData`, or central data as `(x, y)` or a dict of arrays.
        per_client: Add `"per_client"`, with the same results for each client's id.
        memories: api.Clients' memories by id, which hold their local layers.
        batch_size: Changes the results only through fine-tuning, where it defaults to 10.
        fine_tune_on: Each client first trains on its own examples in this dataset, if it has any,
        optimizer: with this optimizer,
        epochs: for this many epochs,
        seed: shuffled by this seed.
    """
    if (fine_tune_on is None) != (optimizer is None):
        raise ValueError("Fine-tuning needs both fine_tune_on= and optimizer=.")
    data = data if isinstance(data, FederatedData) else from_arrays(data)
    is_personal = bool(memories and jax.tree.leaves(model._local)) or fine_tune_on is not None
    if not per_client and not is_personal:
        data = _in_equal_parts(data)
    size = _fitting_batch(data) if batch_size is None else batch_size
    tuning = None
    if fine_tune_on is not None:
        fine_tune_on = _aligned(fine_tune_on, data)
        tuning = optimizer, local_training.batch_type(fine_tune_on.batch_type(batch_size or 10))
    batch = local_training.batch_type(data.batch_type(size))
    computation = _computation(model, batch, tuning, per_client)
    weights = model._shared if state is None else weights_in(state)
    totals, each = [], dict[Any, Any]()
    for indexes in _cohorts(data):
        ids = [data.ids[index] for index in indexes.tolist()] if is_personal or per_client else []
        local = _local_weights(model, memories or {}, ids, len(indexes), is_personal)
        training: Any = ()
        if fine_tune_on is not None:
            training = fine_tune_on.cohort(indexes, batch_size or 10, epochs=epochs, seed=seed)
        key = np.uint32(checks.seed(seed))
        total, sums = computation((weights, key), data.cohort(indexes, size), local, training)
        totals.append(total)
        each |= {client: _means([own]) for client, own in zip(ids, sums)}
    return _means(totals) | ({"per_client": each} if per_client else {})


def _means(sums: list[Sums]) -> dict[str, Any]:
    total = {name: sum(float(part[name]) for part in sums) for name in sums[0]}
    count = int(total.pop("examples"))
    return {name: x / count if count else np.nan for name, x in total.items()} | {"examples": count}


def _in_equal_parts(data: FederatedData) -> FederatedData:
    """The same examples as clients of one size, which keeps all cores busy and pads least."""
    count, size = len(data._rows), 4 * _MAX_BATCH
    sizes = np.diff(np.append(np.arange(0, count, size), count))
    return FederatedData(range(len(sizes)), sizes, data._table, data._rows)


def _fitting_batch(data: FederatedData) -> int:
    mean = len(data._rows) // max(len(data), 1)
    return min(_MAX_BATCH, 1 << max(mean // 2, 4).bit_length())


def _aligned(source: FederatedData, data: FederatedData) -> FederatedData:
    """`source` with the clients of `data`, in their order. Those that it lacks are empty."""
    shared = source.select(client for client in data.ids if client in source)
    if len(data) and not len(shared):
        raise ValueError("fine_tune_on has none of the clients to evaluate. Use split_examples.")
    sizes = np.zeros(len(data), np.int64)
    sizes[[client in source for client in data.ids]] = shared.sizes
    return FederatedData(data.ids, sizes, shared._table, shared._rows)


def _cohorts(data: FederatedData) -> Iterator[np.ndarray]:
    calls = np.cumsum(data.sizes + 16) // _CALL_EXAMPLES
    return iter(np.split(np.arange(len(data)), np.flatnonzero(np.diff(calls)) + 1))


def _local_weights(model: Model, memories: Any, ids: Any, count: int, is_personal: bool) -> Any:
    if not jax.tree.leaves(model._local):
        return api.client_array(api.Clients(api.infer_type(model._local), count, []))
    if not is_personal:
        return [model._local] * count
    return [weights_in(memories[client]) if client in memories else model._local for client in ids]


@functools.lru_cache(maxsize=8)
def _computation(model: Model, batch: fl.Type, tuning: Any, per_client: bool) -> Computation:
    zero = local_training.zero_sums(model, batch)

    def prepare(client: Any, local: Weights, server: Any) -> Context:
        shared, seed = server
        key = jax.random.fold_in(jax.random.key(seed), client[0])
        inputs = Inputs(shared.params, (), (), (), jnp.int32(0), client[1], key)
        return Context(inputs, shared._replace(params=None), local)

    def tuned(context: Context, end: Progress) -> Context:
        inputs = context.inputs._replace(params=end.shared.params)
        return Context(inputs, context.rest._replace(state=end.shared.state), end.local)

    def step(context: Context, sums: Sums, batch: Any) -> Sums:
        shared, batch = (
            context.rest._replace(params=context.inputs.params),
            local_training.unpad(batch),
        )
        more = model._run(shared, context.local, batch, context.inputs.key, False)[0]
        return trees.add(sums, more | {"examples": batch["mask"].sum()})

    def run(server: Any, cohort: Any, local: Any, training: Any) -> Any:
        client = fl.federated_zip((cohort["index"], cohort["size"]))
        context = apply(prepare, client, local, server)
        if tuning:
            trainer, batches = optimizer_client(tuning[0]), training["batches"]
            ends = local_training.train(model, trainer, tuning[0], batches, context, zero)
            context = apply(tuned, context, ends)
        sums = local_training.fold(cohort["batches"], context, lambda _: zero, step)
        return federated_sum(sums), sums if per_client else ()

    return federated_computation(
        run,
        fl.FederatedType(api.infer_type((model._shared, np.uint32(0))), fl.SERVER),
        fl.FederatedType(cohort_type(batch), fl.CLIENTS),
        fl.FederatedType(api.infer_type(model._local), fl.CLIENTS),
        fl.FederatedType(cohort_type(tuning[1]), fl.CLIENTS) if tuning else fl.StructType([]),
    )
