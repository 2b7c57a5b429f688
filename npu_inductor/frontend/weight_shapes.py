"""Fixes the sizes by which a quantised weight is cut into groups, where the weight is an argument of dynamic shape.

A reshape that divides one unknown size by another has no affine address, so its dequantisation could not join the
product. Dynamo fixes all the sizes of a module's parameters and buffers anyway.
"""

import torch
from torch import fx

from npu_inductor.frontend.dynamo import torch_api
from npu_inductor.passes.quantisation.weights import WORDS

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.matmul.default)


def fix_group_sizes(module: fx.GraphModule) -> None:
    """Guards on those sizes. Call it only while Dynamo still takes guards."""
    given = module.graph.find_nodes(op="placeholder")
    packed = {node for node in given if len(_shape(node)) > 1 and node.meta["val"].dtype in WORDS}
    if all(isinstance(size, int) for node in packed for size in _shape(node)):
        return
    # For each value that is computed from codes and by no product, the sizes that a division has involved so far.
    divided: dict[fx.Node, set[object]] = {node: set() for node in packed}
    wanted = set[object]()
    for node in module.graph.nodes:
        earlier = [divided[operand] for operand in node.all_input_nodes if operand in divided]
        if node.target is aten._weight_int4pack_mm_for_cpu.default:
            wanted.update(*(_symbols(size) for operand in node.all_input_nodes[1:] for size in _shape(operand)))
        elif node.target in _PRODUCTS:
            wanted.update(*(divided[operand] for operand in node.all_input_nodes[-1:] if operand in divided))
        elif earlier and (shape := _shape(node)):
            quotients = [size for size in shape if _symbols(size) and not torch_api.expression(size).is_polynomial()]
            divided[node] = set[object]().union(*earlier, *map(_symbols, quotients))
    for size in [size for node in given for size in _shape(node) if _symbols(size) & wanted]:
        int(size)


def _shape(node: fx.Node) -> tuple[int | torch.SymInt, ...]:
    value = node.meta.get("val")
    return tuple(value.shape) if isinstance(value, torch.Tensor) else ()


def _symbols(size: int | torch.SymInt) -> set[object]:
    return set(getattr(torch_api.expression(size), "free_symbols", ()))
