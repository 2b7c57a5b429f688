"""Names the higher-order ops that are compiled, and walks their subgraphs. Every other one runs eagerly."""

import enum
import operator
from collections.abc import Iterator

from torch import fx, nn

from npu_inductor.frontend.dynamo import torch_api


class HigherOrderOp(enum.Enum):
    """Names an op as `torch.ops.higher_order` does. The comments give its arguments."""

    COND = "cond"  # predicate, then, otherwise, operands
    SWITCH = "switch"  # index, sides, operands
    WHILE_LOOP = "while_loop"  # test, body, state, further operands
    WHILE_LOOP_STACK_OUTPUT = "while_loop_stack_output"  # the same, but it returns the state after every trip
    SCAN = "scan"  # body, state, tensors whose rows it takes, further operands
    MAP = "map_impl"  # body, tensors whose rows it takes, further operands
    ASSOCIATIVE_SCAN = "associative_scan"  # combiner, tensors whose rows it takes, further operands
    INVOKE_SUBGRAPH = "invoke_subgraph"  # subgraph, identifier, *operands


BRANCHES = (HigherOrderOp.COND, HigherOrderOp.SWITCH)
LOOPS = (HigherOrderOp.WHILE_LOOP, HigherOrderOp.WHILE_LOOP_STACK_OUTPUT)
COUNTED_LOOPS = (HigherOrderOp.SCAN, HigherOrderOp.MAP, HigherOrderOp.ASSOCIATIVE_SCAN)
_BY_NAME = {op.value: op for op in HigherOrderOp}


def find(target: object) -> HigherOrderOp | None:
    """Returns the op that a node's target is, if it is one of these."""
    return _BY_NAME.get(target.name()) if isinstance(target, torch_api.HigherOrderOperator) else None


def subgraphs(call: fx.Node) -> list[fx.GraphModule]:
    """Lists the graphs that a node is given, in order."""
    named = (str(arg.target) for arg in call.all_input_nodes if arg.op == "get_attr")
    held = (operator.attrgetter(name)(call.graph.owning_module) for name in named)
    return [graph for graph in held if isinstance(graph, fx.GraphModule)]


def graph_modules(module: nn.Module) -> list[fx.GraphModule]:
    """Lists a graph and its subgraphs, at any depth."""
    return [inner for inner in module.modules() if isinstance(inner, fx.GraphModule)]


def all_nodes(module: nn.Module) -> Iterator[fx.Node]:
    return (node for inner in graph_modules(module) for node in inner.graph.nodes)


def has_loops(module: nn.Module) -> bool:
    return any(find(node.target) in LOOPS for node in all_nodes(module))
