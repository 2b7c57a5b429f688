"""Gives control flow a seed as an operand, since torch's backward of a cond or loop runs its subgraphs again."""

from typing import cast

import torch
from torch import fx

from npu_inductor.frontend import higher_order_ops
from npu_inductor.frontend.decompositions.rng_ops import draws, ops
from npu_inductor.frontend.higher_order_ops import BRANCHES, LOOPS, HigherOrderOp, all_nodes, graph_modules, subgraphs

_BY_ROWS = (HigherOrderOp.SCAN, HigherOrderOp.MAP)


def _calls(module: fx.GraphModule, *kinds: HigherOrderOp) -> list[fx.Node]:
    return [node for node in module.graph.nodes if higher_order_ops.find(node.target) in kinds]


def draws_in_control_flow(module: fx.GraphModule) -> bool:
    """Tells whether a branch or loop of an ATen graph draws random numbers, at any depth."""
    inside = [inner for call in _calls(module, *BRANCHES, *LOOPS, *_BY_ROWS) for inner in subgraphs(call)]
    return any(draws(node.target, node.args, node.kwargs) for inner in inside for node in all_nodes(inner))


def pass_seeds(module: fx.GraphModule, example: torch.Tensor) -> None:
    """Gives each branch of Dynamo's graph a seed, each loop one that every trip renews, and a scan one for each row."""
    for parent in graph_modules(module):
        for call in _calls(parent, *BRANCHES, *LOOPS, *_BY_ROWS):
            kind, graph = higher_order_ops.find(call.target), parent.graph
            position = len(call.args) - (1 if kind in BRANCHES else 2)
            operands = cast(tuple[fx.Node, ...], call.args[position])
            with graph.inserting_before(call):
                if kind in _BY_ROWS:
                    rows = graph.call_method("size", (operands[0], 0))
                    seed = graph.call_function(torch.randint, (2**62, (rows,)), {"device": example.device})
                else:
                    seed = graph.call_function(ops.seed.default, (example.device,))
            call.update_arg(position, (*operands, seed))
            state = cast(tuple[fx.Node, ...], call.args[1]) if kind is HigherOrderOp.SCAN else ()
            for subgraph in (inside := subgraphs(call)):
                _take_seed(subgraph.graph, len(state) + len(operands), example)
            if kind in LOOPS:
                _return_seed(inside[1].graph, example)
    for edited in graph_modules(module):
        edited.recompile()


def _take_seed(graph: fx.Graph, position: int, example: torch.Tensor) -> None:
    with graph.inserting_before(list(graph.nodes)[position]):
        seed = graph.placeholder("random_seed")
    seed.meta["example_value"] = example
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        graph.call_function(ops.reseed.default, (seed,))


def _return_seed(body: fx.Graph, example: torch.Tensor) -> None:
    output = body.output_node()
    with body.inserting_before(output):
        renewed = body.call_function(ops.seed.default, (example.device,))
    renewed.meta["example_value"] = example.clone()
    output.args = ((*output.args[0], renewed),)  # type: ignore[misc]
