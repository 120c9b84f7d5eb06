"""Errors for the names that TFF has and tff-jax lacks. Each says what to use instead."""

import fnmatch
from collections.abc import Callable

_ALGORITHMS = "learning.fed_avg, fed_prox, fed_sgd and the like, or learning.build for your own"
_MODELS = "learning.from_jax, from_flax, from_equinox or from_torch"
_PYTHON = "Python's own dicts, tuples and named tuples, with jax.tree"
_CONTEXTS = "set_local_execution_context, or create_dask_execution_context for a cluster"

# A key is a list of shell patterns for TFF's names. The first key that matches gives the advice.
_INSTEAD = {
    "tensorflow tf_computation": "jax_computation, and write the function in JAX",
    "experimental": "jax_computation",
    "jax.*": "jax_computation",
    "simulation": "data.load and data.FederatedData for datasets, and learning.train to run rounds",
    "program": "learning.StateManager, ReleaseManager, DataSource and federated_language.program",
    "structure": _PYTHON,
    "test": "numpy.testing, and a type's is_equivalent_to",
    "analytics": "federated_sum and federated_aggregate, as examples/analytics.py does",
    "async_utils profiler": "create_async_local_execution_context and profile",
    "type_at_clients types.at_clients": "FederatedType(member, CLIENTS)",
    "type_at_server types.at_server": "FederatedType(member, SERVER)",
    "NamedTupleType types.NamedTupleType": "StructType",
    "federated_apply": "federated_map",
    "federated_reduce federated_collect": "federated_aggregate",
    "check_returns_type": "the computation's type_signature",
    "to_value Array TypedObject Serializable": "federated_language.{name}",
    "types.*": "federated_language's own, or the types that to_type gives",
    "backends.*": _CONTEXTS,
    "framework.*": "federated_language.framework, or executor.XlaExecutor",
    "templates.*": "templates.IterativeProcess; or aggregators.quantile for an estimation",
    "learning.*fed_eval* learning.*evaluation* learning.*personalization*": "learning.evaluate",
    "learning.*fed_prox*": "learning.fed_prox",
    "learning.*fed_sgd* learning.*federated_sgd*": "learning.fed_sgd",
    "learning.*mime_lite*": "learning.mime_lite",
    "learning.*kmeans*": "learning.k_means",
    "learning.*fed_recon*": "a model with local=, and learning.evaluate(fine_tune_on=)",
    "learning.*unweighted_fed_avg*": "learning.fed_avg with weighted=False",
    "learning.*fed_avg* learning.*federated_averaging*": "learning.fed_avg",
    "learning.algorithms.* learning.templates learning.framework": _ALGORITHMS,
    "learning.models.* learning.from_keras_model learning.ModelWeights": _MODELS,
    "learning.optimizers": "optax",
    "learning.metrics": "learning.Metric and learning.builtin_metric",
    "learning.programs": "learning.train",
    "learning.ClientWeighting": "an algorithm's weighted=",
    "learning.robust_aggregator": "aggregators.zeroing and aggregators.clipping",
    "learning.*dp_*aggregator aggregators.Differential*": "aggregators.gaussian",
    "learning.*compression_aggregator": "aggregators.quantization or aggregators.top_k",
    "learning.secure_aggregator aggregators.[Ss]ecure*": "aggregators.secure_sum",
    "aggregators.*Quantile*": "aggregators.quantile",
    "aggregators.*MeanFactory": "aggregators.mean",
    "aggregators.SumFactory": "aggregators.sum",
    "aggregators.clipping_factory": "aggregators.clipping",
    "aggregators.zeroing_factory": "aggregators.zeroing",
    "aggregators.Encoded* aggregators.*Discretization* aggregators.*Transform*": (
        "aggregators.quantization"
    ),
    "aggregators.*Factory aggregators.*_factory aggregators.federated_*": (
        "aggregators.Aggregator, or templates.AggregationProcess"
    ),
}


def error(module: str, name: str) -> AttributeError:
    """The error for a name that `module`, such as "tff_jax.learning", lacks."""
    path = f"{module}.{name}".removeprefix("tff_jax.")
    text = f"module {module!r} has no attribute {name!r}"
    if name.startswith("_"):
        return AttributeError(text)
    for patterns, ours in _INSTEAD.items():
        if any(fnmatch.fnmatchcase(path, pattern) for pattern in patterns.split()):
            hint = f"In place of TFF's {path}, use {ours.format(name=name)}"
            return AttributeError(f"{text}. {hint}. See docs/from-tff.md.")
    return AttributeError(text)


def refusing(module: str) -> Callable[[str], object]:
    """Gives a `__getattr__` for `module`, which raises those errors."""

    def refuse(name: str) -> object:
        raise error(module, name)

    return refuse
