"""A model as algorithms see it, whichever framework it was written in."""

import fnmatch
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tff_jax._support import checks, trees
from tff_jax._support.trees import Tree
from tff_jax.learning.models import precision
from tff_jax_executor import api

# (params, state, x, mask, key, training) to (outputs, state).
Forward = Callable[[Tree, Tree, Any, jax.Array, jax.Array, bool], tuple[Any, Tree]]
Metric = Callable[[Any, Any], jax.Array]  # From the outputs and the labels, a value per example.
Selector = str | Iterable[str] | Callable[[str], bool] | None

_TAKEN = ("round", "clients", "examples", "rejected", "skipped", "loss", "per_client")


class Weights(NamedTuple):
    """Each field has the shape of the model's parameters or state, with `None` for the rest."""

    params: Tree = None  # Trained by all clients together.
    frozen: Tree = None
    state: Tree = None  # Such as batch statistics.


class Model:
    """Initial weights, a forward pass, a loss and metrics. The `from_*` functions make one."""

    def __init__(
        self,
        params: Tree,
        state: Tree,
        forward: Forward,
        export: Callable[[Tree, Tree], Any],
        *,
        loss: Metric | None = None,
        metrics: Mapping[str, Metric | None] | None = None,
        frozen: Selector = None,
        local: Selector = None,
        local_state: bool = False,
        compute_dtype: Any = None,
    ) -> None:
        self._forward, self._export = forward, export
        self._loss, self._metrics = loss or _cross_entropy, dict(metrics or {})
        for name in self._metrics:
            if name in _TAKEN or not isinstance(name, str):
                raise ValueError(f"A metric can't be named {name!r}. Choose another name.")
        params, state = jax.tree.map(_as_array, (params, state))
        names = [*named_leaves(params), *named_leaves(state)]
        is_frozen, is_local = _predicate("frozen", frozen, names), _predicate("local", local, names)
        fixed, trained = _partition(
            params, lambda name, x: is_frozen(name) or not api.is_inexact(x)
        )
        local_params, shared_params = _partition(trained, lambda name, _: is_local(name))
        kept, averaged = _partition(
            state, lambda name, x: local_state or is_local(name) or api.is_prng_key(x)
        )
        self._shared = Weights(shared_params, fixed, averaged)
        self._local = Weights(local_params, None, kept)  # As a client that is new has them.
        self._compute_in(compute_dtype)

    def _compute_in(self, compute_dtype: Any) -> None:
        """In mixed precision, whatever is trained or averaged is held in float32."""
        self._compute_dtype = precision.checked(compute_dtype)
        if self._compute_dtype is not None:
            frozen, shared = self._shared.frozen, self._shared._replace(frozen=None)
            self._shared = precision.cast(shared, np.float32)._replace(frozen=frozen)
            self._local = precision.cast(self._local, np.float32)

    def weights(self, state: Any, memory: Any = None) -> Any:
        """The model in its framework's own form, from an algorithm's state.

        With a client's `memory`, the local layers are that client's; else they are the initial.
        """
        shared = _in_containers_of(self._shared, weights_in(state))
        if memory is None:
            return self._export(*self._whole(shared, self._local))
        return self._export(
            *self._whole(shared, _in_containers_of(self._local, weights_in(memory)))
        )

    def _whole(self, shared: Weights, local: Weights) -> tuple[Tree, Tree]:
        return _merge(shared.params, shared.frozen, local.params), _merge(shared.state, local.state)

    def _run(
        self, shared: Weights, local: Weights, batch: Any, key: jax.Array, training: bool
    ) -> tuple[dict[str, jax.Array], Weights, Weights]:
        """The sums of the loss and the metrics over a batch, and the weights with the new state."""
        params, state = self._whole(shared, local)
        mask, labels = batch["mask"], batch.get("y")
        forward = self._forward
        if self._compute_dtype is not None:
            forward = precision.mixed(forward, self._compute_dtype)
        outputs, new_state = forward(params, state, batch["x"], mask, key, training)
        functions = {"loss": self._loss, **_default_metrics(outputs, labels), **self._metrics}
        sums = {
            name: jnp.where(mask, _per_example(name, function, outputs, labels, len(mask)), 0).sum()
            for name, function in functions.items()
            if function is not None
        }
        if training:
            new_state = trees.cast_like(new_state, state)
            shared = shared._replace(state=_like(shared.state, new_state))
            local = local._replace(state=_like(local.state, new_state))
        return sums, shared, local


def named_leaves(tree: Tree) -> dict[str, Any]:
    """The arrays of a tree by their paths, such as `Dense_0/kernel`."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _as_array(leaf: Any) -> Any:
    """NumPy's 64-bit values narrow, as they do in JAX."""
    if api.is_prng_key(leaf):
        return leaf
    return np.array(api.ingest(leaf, api.infer_type(leaf), "the model's weights"))


def weights_in(holder: Any) -> Any:
    """Those of a state or a memory, which is a dict if a loaded computation gave it."""
    return holder["weights"] if isinstance(holder, Mapping) else holder.weights


def _in_containers_of(like: Weights, weights: Any) -> Weights:
    """A loaded computation gives plain dicts and tuples."""
    type_spec = api.infer_type(like)
    return api.converter(type_spec)(api.ingest(weights, type_spec, "weights"))


def _predicate(option: str, selector: Selector, names: list[str]) -> Callable[[str], bool]:
    if callable(selector):
        return selector
    chosen: set[str] = set()
    for pattern in [selector] if isinstance(selector, str) else selector or ():
        forms = pattern, f"{pattern}/*", f"{pattern}.*"  # A layer's name takes all that it holds.
        found = [n for n in names if any(fnmatch.fnmatchcase(n, form) for form in forms)]
        if not found:
            raise ValueError(
                f"{option}={pattern!r} matches no weight of the model. "
                + checks.choices(pattern, names)
            )
        chosen.update(found)
    return chosen.__contains__


def _partition(tree: Tree, chosen: Callable[[str, Any], bool]) -> tuple[Tree, Tree]:
    """The leaves that are chosen, and the others. A part with no leaves is `None`."""

    def part(wanted: bool) -> Tree:
        keep = lambda path, x: x if bool(chosen(_name(path), x)) == wanted else None  # noqa: E731
        kept = jax.tree.map_with_path(keep, tree)
        return kept if jax.tree.leaves(kept) else None

    return part(True), part(False)


def _is_none(x: Any) -> bool:
    return x is None


def _merge(*parts: Tree) -> Tree:
    given = [part for part in parts if part is not None] or [None]
    first = lambda *leaves: next((x for x in leaves if x is not None), None)  # noqa: E731
    return jax.tree.map(first, *given, is_leaf=_is_none)


def _like(part: Tree, whole: Tree) -> Tree:
    """The leaves of `whole` that `part` has."""
    return jax.tree.map(lambda x, y: None if x is None else y, part, whole, is_leaf=_is_none)


def _classifies(outputs: Any, labels: Any) -> bool:
    is_integer = isinstance(labels, jax.Array) and jnp.issubdtype(labels.dtype, jnp.integer)
    is_scores = isinstance(outputs, jax.Array) and outputs.ndim > 1 and outputs.shape[-1] > 1
    return is_integer and is_scores and outputs.shape[:-1] == labels.shape


def _cross_entropy(logits: Any, labels: Any) -> jax.Array:
    if not _classifies(logits, labels):
        shapes = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", (logits, labels))
        raise TypeError(
            "The default loss is the cross-entropy of logits and integer labels `y`, but the model "
            f"gives {shapes[0]} and the labels are {shapes[1]}. Pass loss=."
        )
    # A label that has no logit gives NaN, where indexing would silently pick another.
    known = (labels >= 0) & (labels < logits.shape[-1])
    logits = trees.widen(logits)
    shifted = logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True))
    losses = jnp.log(jnp.exp(shifted).sum(axis=-1)) - _picked(shifted, labels)
    return jnp.where(known, losses, jnp.nan)


@jax.custom_jvp
def _picked(scores: jax.Array, labels: jax.Array) -> jax.Array:
    """Each label's score. Its gradient fuses with the softmax's, where a scatter would not."""
    return jnp.take_along_axis(scores, labels[..., None].astype(jnp.int32), -1, mode="clip")[..., 0]


@_picked.defjvp
def _picked_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    scores, labels = primals
    is_label = jnp.arange(scores.shape[-1]) == labels[..., None]
    return _picked(scores, labels), jnp.where(is_label, tangents[0], 0).sum(axis=-1)


def _default_metrics(outputs: Any, labels: Any) -> dict[str, Metric]:
    return {"accuracy": _accuracy} if _classifies(outputs, labels) else {}


def _accuracy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """As by `argmax`, which takes longer on the CPU than these two plain reductions."""
    is_best = logits == logits.max(axis=-1, keepdims=True)
    return jnp.where(is_best, jnp.arange(logits.shape[-1]), 2**31 - 1).min(axis=-1) == labels


def _per_example(name: str, function: Metric, outputs: Any, labels: Any, size: int) -> jax.Array:
    values = jnp.asarray(function(outputs, labels))
    if values.ndim == 0:  # It averages over its batch, so give it each example as a batch.
        batches = jax.tree.map(lambda x: x[:, None], (outputs, labels))
        values = jax.vmap(function)(*batches)
    if len(values) != size:
        raise ValueError(
            f"The {name} must have a value for each of the {size} examples in a batch, but its "
            f"shape is {list(values.shape)}."
        )
    return values.astype(jnp.float32).reshape(size, -1).mean(axis=1)
