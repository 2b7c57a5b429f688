"""Edits an exported FX graph before and after it is traced again."""

import copy
import operator
from typing import Any

import torch
import torch._dynamo  # AOTAutograd's modules import in a circle unless this comes first
from torch import fx
from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from npu_inductor.errors import ExportError
from npu_inductor.exporter.domain import dims
from npu_inductor.frontend import input_views
from npu_inductor.frontend.dynamo import aot, torch_api
from npu_inductor.frontend.lower import views
from npu_inductor.plan.interface import Leaf

_SIZE_OPS = (torch.ops.aten.sym_size.int, operator.add, operator.sub, operator.mul, operator.floordiv)


def copy_without_sizes(module: fx.GraphModule) -> fx.GraphModule:
    """Copies a graph, without what it says of the sizes that it was first traced with."""
    copied = fx.GraphModule(module, copy.deepcopy(module.graph))
    for name, inner in copied.named_children():
        if isinstance(inner, fx.GraphModule):
            setattr(copied, name, copy_without_sizes(inner))
    for node in copied.graph.nodes:
        node.meta.pop("unbacked_bindings", None)
    _drop_assumed_floors(copied.graph)
    copied.recompile()
    return copied


def substitute(node: fx.Node, value: fx.node.Argument) -> None:
    for user in list(node.users):
        user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda arg: value if arg is node else arg)
    node.graph.erase_node(node)


def restore_mutations(program: ExportedProgram, graph: fx.Graph) -> list[object]:
    """Makes updates again of the new values that a decomposed program returns. Gives the model's own results."""
    signature, output = program.graph_signature, graph.output_node()
    placeholders = zip(graph.find_nodes(op="placeholder"), signature.input_specs)
    by_name = {(spec.kind is InputKind.USER_INPUT, spec.target or spec.arg.name): node for node, spec in placeholders}
    kept: list[fx.Node] = []
    results: list[object] = []
    returned: Any = output.args[0]
    for value, spec in zip(returned, signature.output_specs):
        if spec.kind.name.endswith("_MUTATION"):
            with graph.inserting_before(output):
                target = by_name[spec.kind is OutputKind.USER_INPUT_MUTATION, spec.target or ""]
                graph.call_function(torch.ops.aten.copy_.default, (target, value))
        elif spec.kind is not OutputKind.USER_OUTPUT:
            raise ExportError(f"an output of kind {spec.kind.name} cannot be exported: artifacts are for inference")
        elif isinstance(value, fx.Node):
            results.append(Leaf(len(kept)))
            kept.append(value)
        else:
            results.append(value)
    output.args = (tuple(kept),)
    return results


def return_views_of_inputs(graph: fx.Graph, metadata: ViewAndMutationMeta) -> None:
    """Makes the results that view an updated input's new value view the input itself, or refuses the program."""
    for given in input_views.return_views_of_inputs(graph, aot.viewed_inputs(metadata)):
        raise ExportError(f"a result is a view of {given}, which is updated, and cannot be made one again")


def drop_empty_work(module: fx.GraphModule) -> None:
    """Replaces each op whose result has no elements by `empty`, so that an empty batch needs no weights."""
    graph = module.graph
    emptied = False
    for node in graph.nodes:
        value, op = node.meta.get("val"), node.target
        if not isinstance(op, torch_api.OpOverload) or op.namespace != "aten" or views.may_be_view(op):
            continue
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not torch_api.schema(op).is_mutable:
            if 0 in dims(value) and not free_unbacked_symbols(value) and not (value.is_conj() or value.is_neg()):
                # The lowering takes the layout from the traced value.
                node.target, node.args = torch.ops.aten.empty.memory_format, (list(value.shape),)
                node.kwargs, emptied = {"dtype": value.dtype, "device": value.device}, True
    if emptied:
        for node in reversed(graph.nodes):
            if not node.users and isinstance(node.target, torch_api.OpOverload) and not node.is_impure():
                graph.erase_node(node)


def _drop_assumed_floors(graph: fx.Graph) -> None:
    """Drops tracing's assertions that a size is at least 2, since the declared range may be wider."""

    def is_given(node: fx.Node) -> bool:
        """Says whether a size is computed from the arguments' sizes alone."""
        if node.op == "placeholder":
            return not free_unbacked_symbols(node.meta.get("val"))
        return (
            isinstance(node.meta.get("val"), torch.SymInt)
            and node.target in _SIZE_OPS
            and all(map(is_given, node.all_input_nodes))
        )

    def is_merged(node: Any) -> bool:
        result = node.args[0] if node.target is torch.ops.aten.sym_size.int else None
        return result is not None and any(made.target is torch.ops.higher_order.cond for made in result.all_input_nodes)

    for check in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        condition = check.args[0]
        if getattr(condition, "target", None) is not operator.ge:
            continue
        size, floor = condition.args
        if isinstance(size, fx.Node) and isinstance(floor, int):
            follows = is_given(size) and torch_api.is_known(size.meta["val"] >= floor)
            if follows or (floor == 2 and is_merged(size)):
                graph.erase_node(check)
