"""Runs a PyTorch module in JAX, by interpreting the graph that was traced from it."""

import functools
import operator
import warnings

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

Env = dict[Node, Result]  # The value of each node so far.


def interpret(traced: Traced, weights: dict[str, Tree], call: Call) -> tuple[Tree, Tree]:
    """Returns the module's outputs, and the buffers that it changed, by name."""
    program = traced.program
    tracker = Tracker(call.mask)
    env = _inputs(traced, weights, call, tracker)

    *nodes, end = program.graph.nodes
    for number, node in enumerate(nodes):
        if node.op != "call_function":
            continue
        context = Context(
            node,
            key=functools.partial(jax.random.fold_in, call.key, number),
            real=functools.partial(tracker.real, node),
        )
        try:
            env[node] = _run(traced, env, context)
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

    outputs = []
    changed = {}
    for spec, value in zip(program.graph_signature.output_specs, map_arg(end.args[0], env.get)):
        if spec.kind == OutputKind.USER_OUTPUT:
            outputs.append(value)
        elif spec.kind == OutputKind.BUFFER_MUTATION:
            changed[spec.target.removeprefix(PREFIX)] = value
    return program.call_spec.out_spec.unflatten(outputs), changed


def _inputs(traced: Traced, weights: dict[str, Tree], call: Call, tracker: Tracker) -> Env:
    """The values of the graph's first nodes: the batch, the weights and the module's constants."""
    program = traced.program
    leaves = iter(jax.tree.leaves(call.x))
    env: Env = {}
    for node, spec in zip(program.graph.nodes, program.graph_signature.input_specs):
        if spec.kind == InputKind.USER_INPUT:
            env[node] = next(leaves)
            tracker.start(node)
        elif (name := spec.target.removeprefix(PREFIX)) in weights:
            env[node] = weights[name]
        else:
            env[node] = jnp.asarray(to_numpy(program.constants[spec.target]))
    return env


def _layer(node: Node) -> str:
    """Names, for a message, the innermost layer that a node came from."""
    layers = list(node.meta.get("nn_module_stack", {}).values())
    path, class_path = layers[-1] if layers else ("", "")
    name = f"{path}.".removeprefix(PREFIX).removesuffix(".")
    return f"the layer {name or 'at the top'!r} ({str(class_path).rpartition('.')[2]})"


def _run(traced: Traced, env: Env, context: Context) -> Result:
    """Runs one node of the module's graph, with PyTorch's own gradient where that is needed."""
    node = context.node
    evaluate = functools.partial(_run_subgraph, context)
    if node.target is autograd.MARK:
        sources, _, number = node.args
        inputs = [env[source] for source in sources]
        return backward.of_custom(traced.customs[number], node, inputs, evaluate)
    if backward.is_needed(node):
        return backward.of_operator(node, [env[x] for x in node.all_input_nodes], evaluate)
    return _run_by_rule(env, context)


def _run_by_rule(env: Env, context: Context) -> Result:
    node = context.node
    args, kwargs = map_arg((node.args, node.kwargs), env.get)
    if node.target is operator.getitem:
        return _picked_result(node, *args)
    name = backward.name_of(node.target)
    if name.startswith("_assert"):  # Export's checks of shapes and dtypes, which are fixed here.
        return None
    return aten.run(name, context, args, kwargs)


def _picked_result(node: Node, results: list[Result], index: int) -> Result:
    """One of an operator's several results. A rule leaves out those that are seldom used."""
    if not node.users:
        return None
    if index >= len(results) or results[index] is None:
        raise NotImplementedError(f"the further results of {backward.name_of(node.args[0].target)}")
    return results[index]


def _run_subgraph(outer: Context, module: GraphModule, inputs: Arrays) -> Arrays:
    """Runs a graph from `backward.py`, which stands for one node of the module's graph."""

    def key(number: int) -> jax.Array:
        return jax.random.fold_in(outer.key(), number)

    *nodes, end = module.graph.nodes
    env: Env = dict(zip(nodes, inputs))
    for number, node in enumerate(nodes):
        if node.op == "get_attr":
            env[node] = jnp.asarray(to_numpy(getattr(module, node.target)))
        elif node.op == "call_function":
            context = Context(node, key=functools.partial(key, number), real=lambda _: None)
            env[node] = _run_by_rule(env, context)
    return list(map_arg(end.args[0], env.get))
