"""Keeps a `scaled_dot_product_attention` that will be generated as one op, ahead of tracing.

Tracing would pick one of the library's forms by the device, the mask and the heads, and for some it writes the
attention out as products and a softmax, from which no kernel could skip what the mask hides.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from npu_inductor.errors import OptionError
from npu_inductor.frontend.dynamo.torch_api import example_value, is_known
from npu_inductor.frontend.higher_order_ops import all_nodes, graph_modules
from npu_inductor.frontend.lower.graph import origin_of
from npu_inductor.ir.contractions import MATRIX_FLOATS
from npu_inductor.ir.steps import Origin
from npu_inductor.options import Options
from npu_inductor.passes.select_implementation import is_decoding
from npu_inductor.targets import selection

_ATTENTION = (torch.ops.aten.scaled_dot_product_attention.default, F.scaled_dot_product_attention)
_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")


def _empty(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, order: list[int]
) -> Tensor:
    return torch.empty_permuted((*q.shape[:3], v.shape[3]), order, dtype=q.dtype, device=q.device)


def _eager(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, order: list[int]
) -> Tensor:
    result = F.scaled_dot_product_attention(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=k.size(1) != q.size(1))
    return _empty(q, k, v, mask, causal, scale, order).copy_(result)


_library = torch.library.Library("npu_inductor", "FRAGMENT")
# `order` lists the result's dims from the outermost in.
_library.define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float? scale, int[] order) -> Tensor"
)
_library.impl("attention", _eager, "CompositeExplicitAutograd")
torch.library.register_fake("npu_inductor::attention", _empty, lib=_library)


def keep_whole(module: fx.GraphModule, options: Options) -> None:
    """Edits a graph of Dynamo's or of export's."""
    found = [node for node in all_nodes(module) if node.target in _ATTENTION and _is_generated(node, options)]
    for node in found:
        named, result = _named(node), _example(node)
        strides = [math.inf] * (4 - result.dim()) + [example_value(stride) for stride in result.stride()]
        order = sorted(range(4), key=lambda dim: -strides[dim])
        node.target, node.kwargs = _attend, {}
        node.args = (
            *map(named.get, _ARGUMENTS[:4]),
            named.get("is_causal", False),
            named.get("scale"),
            order,
            result.dtype,
        )
    for inner in graph_modules(module) if found else ():
        inner.recompile()


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    order: list[int],
    dtype: torch.dtype,
) -> Tensor:
    """Calls the op, after the casts that autocast would have made and the broadcasts, which guard equal sizes."""
    absent = 4 - q.dim()
    q, k, v = (x.to(dtype)[(None,) * absent] for x in (q, k, v))
    k, v = (x.expand(q.size(0), *k.shape[1:3], x.size(3)) for x in (k, v))
    return torch.ops.npu_inductor.attention.default(q, k, v, mask, causal, scale, order)[(0,) * absent]


def _named(node: fx.Node) -> dict[str, Any]:
    return {**dict(zip(_ARGUMENTS, node.args)), **node.kwargs}


def _example(node: fx.Node) -> Tensor:
    return node.meta["example_value" if "example_value" in node.meta else "val"]


def _is_generated(node: fx.Node, options: Options) -> bool:
    named, result = _named(node), _example(node)
    if options.attention == "library" or (result.requires_grad and result.is_cpu):
        return False  # the CPU's own op leaves statistics that a generated kernel can make too
    q, k, v = (_example(named[name]) for name in _ARGUMENTS[:3])
    why_not = _why_not(q, k, v, result) or ("it drops weights at random" if named.get("dropout_p", 0) != 0 else "")
    if options.attention == "kernel":
        if why_not:
            where = origin_of(node, Origin(""))._replace(op="scaled_dot_product_attention").text
            raise OptionError(f'attention="kernel" cannot serve {where}: {why_not}.')
        return True
    if why_not or named.get("attn_mask") is None or not is_decoding(q.size(-2), example_value(k.size(-2))):
        return False
    return not selection.choose(options.target, [result.device], options.soc, options.cann_version).has_routines


def _why_not(q: Tensor, k: Tensor, v: Tensor, result: Tensor) -> str:
    if result.requires_grad:
        return "no kernel computes its gradient"
    if result.dtype not in MATRIX_FLOATS:
        return f"no kernel takes {result.dtype}"
    if not q.dim() == k.dim() == v.dim() == result.dim() <= 4:
        return "its tensors differ in their number of dims, or have more than four"
    if any(is_known(x.numel() == 0) for x in (q, k, v)):
        return "one of its tensors has no elements"
    pairs = (*zip(k.shape[-3:-1], v.shape[-3:-1]), *zip(q.shape[:-1], result.shape[:-1]))
    agree = all(is_known(a == b) or example_value(a) == example_value(b) > 1 for a, b in pairs)
    return "" if agree else "its tensors differ in their batch or heads"
