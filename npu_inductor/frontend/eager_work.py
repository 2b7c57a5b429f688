"""Lists the work that eager PyTorch does for a traced graph, for the target's cost model.

The dearer side of each branch counts, and of each `while_loop` as many trips as one of our replays makes.
"""

import math

import torch
from torch import fx

from npu_inductor.frontend import higher_order_ops
from npu_inductor.frontend.dynamo import torch_api
from npu_inductor.frontend.higher_order_ops import HigherOrderOp
from npu_inductor.plan.steps import TRIPS_PER_REPLAY
from npu_inductor.targets.costs import Costs, Extent, Kind, Work, op_work

aten = torch.ops.aten

_SYNC = Work(Kind.SYNC)
# These only allocate or rename. The scatters are how tracing spells a write to a view, whose own op is counted.
_FREE = (
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, aten._unsafe_view),
    *(aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter, aten.as_strided_scatter),
)
_INDEXED_WRITES = (aten.index_put, aten.index_copy, aten.index_add, aten.scatter, aten.scatter_add, aten.scatter_reduce)


def eager_work(module: fx.GraphModule, costs: Costs) -> list[Work]:
    calls = (node for node in module.graph.nodes if node.op == "call_function")
    return [work for node in calls if not node.meta.get(torch_api.NOT_IN_EAGER) for work in _work(node, costs)]


def _work(node: fx.Node, costs: Costs) -> list[Work]:
    op = node.target
    if control_flow := higher_order_ops.find(op):
        regions = [eager_work(region, costs) for region in higher_order_ops.subgraphs(node)]
        if control_flow in higher_order_ops.BRANCHES:
            return [_SYNC] * len(_tensors(node.args[0])) + max(regions, key=costs.time_us)
        if control_flow in higher_order_ops.COUNTED_LOOPS:  # each trip's results are also copied into their stacks
            rows = _extent(_tensors(node.args[-2])[0]).shape[0]
            stacks = _tensors(node)[len(_tensors(node.args[1])) if control_flow is HigherOrderOp.SCAN else 0 :]
            return regions[0] * rows + [Work(Kind.OP, 2 * _extent(stack).bytes) for stack in stacks]
        if control_flow in higher_order_ops.LOOPS:
            return [*regions[0], _SYNC] + [*regions[1], *regions[0], _SYNC] * TRIPS_PER_REPLAY
        return regions[0]
    if op is aten._local_scalar_dense.default:
        return [_SYNC for tensor in _tensors(node.args) if tensor.dtype != torch.float64 or not tensor.is_cpu]
    if not isinstance(op, torch_api.OpOverload | torch_api.HigherOrderOperator) or _is_write_back(node):
        return []
    reads, writes = [*map(_extent, _tensors((node.args, node.kwargs)))], [*map(_extent, _tensors(node))]
    if isinstance(op, torch_api.HigherOrderOperator):  # it runs eagerly in the plan too, as one call
        return [op_work(str(op), reads, writes)]
    if not writes or op.is_view or op.overloadpacket in _FREE:
        return []
    if op.overloadpacket in _INDEXED_WRITES:
        return _indexed_write(node, reads)
    if torch.Tag.pointwise in op.tags and op is not aten.clone.default and costs.asynchronous:
        writes += _transposed_copies(node)
    waits = torch.Tag.dynamic_output_shape in op.tags and node.meta.get("unbacked_bindings")
    return [op_work(str(op), reads, writes), *[_SYNC] * bool(waits)]


def _indexed_write(node: fx.Node, operands: list[Extent]) -> list[Work]:
    """Lists ATen's launches: a copy, unless the write was in place, and the passes that a reduction adds."""
    whole, values = operands[0].bytes, operands[-1].bytes
    scatter = sum(operand.bytes for operand in operands[1:]) + values
    moved = [scatter] if any(map(_is_write_back, node.users)) else [2 * whole, scatter]
    if not node.kwargs.get("include_self", True):
        moved.append(scatter - values)  # it writes the identity first
    if "mean" in node.args:  # it fills the counts and the ones, scatters those, finds and replaces zeros, and divides
        moved += [whole, values, scatter, whole, whole, 3 * whole]
    return [Work(Kind.OP, size) for size in moved]


def _transposed_copies(node: fx.Node) -> list[Extent]:
    """Lists a read and a write of each operand of a pointwise op whose rows are the result's columns.

    CANN's ops copy it first, by `l0op::Contiguous`. A GPU's read it across its rows, which costs yet more: on an H100
    `x + y.t()` took five times as long as its bytes do.
    """

    def row(tensor: torch.Tensor) -> int | None:
        sizes = zip(reversed(tensor.shape), reversed(tensor.stride())) if tensor.layout is torch.strided else ()
        dims = enumerate(map(torch_api.example_value, pair) for pair in sizes)
        return next((back for back, (size, stride) in dims if size > 1 and stride == 1), None)

    result = _tensors(node)[0]
    count = math.prod(_extent(result).shape)
    across = (tensor for tensor in _tensors(node.args) if row(tensor) not in (None, row(result)))
    return [extent for tensor in across if (extent := _extent(tensor)).bytes == count * tensor.itemsize] * 2


def _is_write_back(node: fx.Node) -> bool:
    """Tells whether a node is the copy by which a functional graph ends an update that eager made in place."""
    return node.target is aten.copy_.default


def _tensors(arguments: fx.node.Argument) -> list[torch.Tensor]:
    values = torch_api.tree_leaves(fx.map_arg(arguments, lambda node: node.meta.get("val")))
    return [value for value in values if isinstance(value, torch.Tensor)]


def _extent(tensor: torch.Tensor) -> Extent:
    shape = [*map(torch_api.example_value, tensor.shape)]
    strides = [*map(torch_api.example_value, tensor.stride())] if tensor.layout is torch.strided else shape
    return Extent.of(shape, strides, tensor.itemsize)
