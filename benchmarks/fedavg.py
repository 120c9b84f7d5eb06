"""One round of FedAvg, written with intrinsics as a user would write it."""

import numpy as np

import tff_jax as tff


def batches(x, y, size):
    """Cuts a client's examples into batches of `size`. A mask marks the padding of the last."""
    for start in range(0, len(y), size):
        if start + size <= len(y):
            rows = slice(start, start + size)
            mask = np.ones(size, np.float32)
        else:
            offsets = np.arange(start, start + size)
            rows = offsets % len(y)
            mask = (offsets < len(y)).astype(np.float32)
        yield {"x": x[rows], "y": y[rows], "mask": mask}


def build_round(sgd_step, weights, batch, lr):
    """Builds the round. `weights` and `batch` serve only to give its types."""

    @tff.jax_computation
    def train_on_batch(state, batch):
        weights, count = state
        weights = sgd_step(weights, batch["x"], batch["y"], batch["mask"], lr)
        return weights, count + batch["mask"].sum()

    @tff.federated_computation(
        tff.FederatedType(weights, tff.SERVER),
        tff.FederatedType(tff.SequenceType(batch), tff.CLIENTS),
    )
    def one_round(weights, data):
        start = tff.federated_broadcast(weights), tff.federated_value(0.0, tff.CLIENTS)
        trained = tff.sequence_reduce(data, start, train_on_batch)
        return tff.federated_mean(trained[0], weight=trained[1])

    return one_round


def build_algorithm(work, **options):
    """Builds the same round with `tff_jax.learning`, with the workload's data."""
    data = tff.data.from_clients(enumerate(work.clients))
    model = tff.learning.from_jax(
        lambda params, x: work.logits(params["trained"], params["frozen"], x),
        {"trained": work.init, "frozen": work.frozen},
        frozen=lambda name: name.startswith("frozen"),
        **options,
    )
    return tff.learning.fed_avg(model, data.batch_type(work.batch), work.lr), data
