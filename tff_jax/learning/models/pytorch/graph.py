"""Runs a PyTorch module in JAX, by interpreting the graph that was traced from it."""

import functools
import operator
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from tff_jax._support.aliases import Tree
from tff_jax.learning.models.model import Call
from tff_jax.learning.models.pytorch import aten, autograd, backward
from tff_jax.learning.models.pytorch.backward import Arrays
from tff_jax.learning.models.pytorch.context import Context, Result
from tff_jax.learning.models.pytorch.examples import Tracker
from tff_jax.learning.models.pytorch.tensors import to_numpy
from tff_jax.learning.models.pytorch.tracing import PREFIX, Traced


def interpret(traced: Traced, weights: dict[str, Tree], call: Call) -> tuple[Tree, Tree]:
    """Returns the module's outputs, and the buffers that it changed."""
    program, tracker, leaves = traced.program, Tracker(call.mask), jax.tree.leaves(call.x)
    signature, env = program.graph_signature, dict[Node, Result]()
    for node, spec in zip(program.graph.nodes, signature.input_specs):
        if spec.kind == InputKind.USER_INPUT:
            env[node] = leaves.pop(0)
            tracker.start(node)
        elif (name := spec.target.removeprefix(PREFIX)) in weights:
            env[node] = weights[name]
        else:
            env[node] = jnp.asarray(to_numpy(program.constants[spec.target]))
    *nodes, end = program.graph.nodes
    for number, node in enumerate(nodes):
        if node.op != "call_function":
            continue
        key = functools.partial(jax.random.fold_in, call.key, number)
        try:
            env[node] = _run(traced, env, Context(node, key, functools.partial(tracker.real, node)))
        except autograd.Refused:
            raise
        except NotImplementedError as error:
            raise NotImplementedError(
                f"tff-jax can't run {error}, which {_layer(node)} uses. Replace that layer, or "
                "write the model in JAX."
            ) from None
        tracker.follow(node)
        if tracker.mixes(node):
            warnings.warn(
                f"In the module, {_layer(node)} adds up a batch's examples, so the padding of a "
                "short batch counts too. If that is meant, give each client whole batches; if "
                "not, see that its first axis is the batch, as with batch_first=True.",
                stacklevel=1,
            )
    results = list(zip(signature.output_specs, map_arg(end.args[0], env.get)))
    outputs = [value for spec, value in results if spec.kind == OutputKind.USER_OUTPUT]
    changed = {
        spec.target.removeprefix(PREFIX): value
        for spec, value in results
        if spec.kind == OutputKind.BUFFER_MUTATION
    }
    return program.call_spec.out_spec.unflatten(outputs), changed


def _layer(node: Node) -> str:
    path, kind = [*node.meta.get("nn_module_stack", {"": ("", "")}).values()][-1]
    name = f"{path}.".removeprefix(PREFIX).removesuffix(".")
    return f"the layer {name or 'at the top'!r} ({str(kind).rpartition('.')[2]})"


def _run(traced: Traced, env: dict[Node, Result], context: Context) -> Result:
    node, evaluate = context.node, functools.partial(_evaluate, context)
    if node.target is autograd.MARK:
        inputs = [env[source] for source in node.args[0]]
        return backward.of_custom(traced.customs[node.args[2]], node, inputs, evaluate)
    if backward.is_needed(node):
        return backward.of_operator(node, [env[x] for x in node.all_input_nodes], evaluate)
    return _by_the_table(env, context)


def _by_the_table(env: dict[Node, Result], context: Context) -> Result:
    node, name = context.node, backward.name_of(context.node.target)
    args, kwargs = map_arg((node.args, node.kwargs), env.get)
    if node.target is not operator.getitem:
        return None if name.startswith("_assert") else aten.run(name, context, args, kwargs)
    if node.users and (args[1] >= len(args[0]) or args[0][args[1]] is None):
        raise NotImplementedError(f"the further results of {backward.name_of(node.args[0].target)}")
    return args[0][args[1]] if node.users else None


def _evaluate(outer: Context, module: GraphModule, inputs: Arrays) -> Arrays:
    """A graph that stands for one node of the module's."""
    *nodes, end = module.graph.nodes
    env: dict[Node, Any] = dict(zip(nodes, inputs))
    for number, node in enumerate(nodes):
        if node.op == "get_attr":
            env[node] = jnp.asarray(to_numpy(getattr(module, node.target)))
        elif node.op == "call_function":
            key = functools.partial(_key, outer, number)
            env[node] = _by_the_table(env, Context(node, key, lambda _: None))
    return list(map_arg(end.args[0], env.get))


def _key(outer: Context, number: int) -> jax.Array:
    return jax.random.fold_in(outer.key(), number)
