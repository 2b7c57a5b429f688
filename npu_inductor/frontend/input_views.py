"""Makes the results that view an updated input's new value view the input itself, as eager's do."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import fx

from npu_inductor.frontend.dynamo import torch_api
from npu_inductor.frontend.lower import tensors, views


def return_views_of_inputs(graph: fx.Graph, bases: Mapping[int, int]) -> list[fx.Node]:
    """Edits each result that `bases` maps to an input's position. Returns the inputs of those that it cannot."""
    output, inputs = graph.output_node(), graph.find_nodes(op="placeholder")
    updates = {node.args[0]: node for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)}

    def replay(node: Any, update: fx.Node) -> fx.Node | None:
        if node in (update, *update.args):
            return update
        is_view = node.target is operator.getitem or views.may_be_view(node.target)
        if not (is_view and (base := replay(node.args[0], update))):
            return None
        with graph.inserting_before(output):
            again = graph.node_copy(node, lambda operand: base if operand is node.args[0] else operand)
        args, kwargs = fx.map_arg((again.args, again.kwargs), lambda operand: operand.meta["val"])
        with torch_api.faking(tensors.leaves(args)):
            again.meta["val"] = node.target(*args, **kwargs)
        return again

    returned, failed = list(cast(Sequence[fx.Node], output.args[0])), []
    for position, base in bases.items():
        if update := updates.get(inputs[base]):
            if view := replay(returned[position], update):
                returned[position] = view
            else:
                failed.append(inputs[base])
    output.args = (tuple(returned),)
    return failed
