"""Describes library calls as typed contractions. Who computes one is decided after fusion.

Each function gets the builder, the library call, and the op's arguments by name. It adds the steps that stand for the
call and returns their result, or returns None to leave the call as it is.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from npu_inductor.frontend.lower.builder import Builder
from npu_inductor.frontend.lowerings.stencils import is_stencil, stencil
from npu_inductor.ir import index, sizes
from npu_inductor.ir.buffers import Buffer, View
from npu_inductor.ir.contractions import (
    Attention,
    AttentionBackward,
    Convolution,
    Lambda,
    Matmul,
    Pair,
    adding,
)
from npu_inductor.ir.nodes import Call
from npu_inductor.ir.scalar_ops import BOOL, F32, F64, STORAGE
from npu_inductor.ir.sizes import Scalar
from npu_inductor.ir.steps import Effect
from npu_inductor.ir.values import Parameter, Reduce, convert, where
from npu_inductor.passes.select_implementation import has_routine

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Of the vendor's attention: its default window, one of its sparse modes, and the arguments that `Attention` lacks.
_UNLIMITED, _TOP_LEFT_CAUSAL = 2**31 - 1, 2
_VENDORS_EXTRAS = ("pse", "padding_mask", "prefix", "actual_seq_qlen", "actual_seq_kvlen", "sink")


def _results(call: Call) -> tuple[object, ...]:
    parts = call.results if isinstance(call.results, tuple) else (call.results,)
    return tuple(part.whole if isinstance(part, Buffer) else part for part in parts)


def _reading(call: Call, old: View, new: View) -> Call:
    return replace(call, args=tuple(new if arg is old else arg for arg in call.args))


def _product(b: Builder, call: Call, named: Mapping[str, Any]) -> object:
    *_, x, y = operands = [value for value in named.values() if isinstance(value, View)]
    bias, alpha, beta = operands[0] if "beta" in named else None, named.get("alpha", 1), named.get("beta", 1)
    # Whether a factor of 0 hides the NaN in a product depends on the routine that eager picks for the type and sizes.
    (result,) = _results(call)
    if _may_vanish(alpha) or (beta != 0 and _may_vanish(beta)) or not isinstance(result, View):
        return None
    of_bytes = x.dtype in (torch.int8, torch.uint8) and (y.dtype, result.dtype) == (torch.int8, torch.int32)
    if not (of_bytes or (x.dtype.is_floating_point and x.dtype == y.dtype == result.dtype)):
        return None
    # All gain the dims that they lack.
    out, bias = result, bias.expand(result.shape) if bias and beta != 0 else None
    if y.rank == 1:
        y, out, bias = y.unsqueeze(1), out.unsqueeze(out.rank), bias and bias.unsqueeze(bias.rank)
    if x.rank == 1:
        x, out = x.unsqueeze(0), out.unsqueeze(out.rank - 1)
    if out.rank > 3 or x.rank != y.rank:  # of `matmul`, which has no bias
        if not (matrices := _as_batches(b, x, y, out)):
            return None
        x, y, out = matrices
    x, y, out = (view.expand((out.shape[0] if out.rank == 3 else 1, *view.shape[-2:])) for view in (x, y, out))
    wide = STORAGE[x.dtype][0]
    value = Parameter(0, wide) if alpha == 1 else Parameter(0, wide) * alpha
    if bias:
        value += Parameter(1, wide) if beta == 1 else Parameter(1, wide) * beta
    epilogue = Lambda(value, (bias,) if bias else ())
    if b.target.has_routines and b.options.matmul != "library" and 1 in y.shape[1:] and 0 not in (*x.shape, *y.shape):
        _matrix_vector(b, x, y, out, epilogue)
    else:
        is_bare = isinstance(value, Parameter)
        b.steps.append(
            Matmul(a=x, b=y, out=out, epilogue=None if is_bare else epilogue, library=call, origins=call.origins)
        )
    return result


def _as_batches(b: Builder, x: View, y: View, out: View) -> tuple[View, View, View] | None:
    """Gives broadcast operands one batch dim, or none if all rows meet one matrix. Only a forced kernel copies any."""

    def joined(view: View, kept: int) -> View | None:
        runs = index.coalesce(view.shape, [view.index], range(view.rank - kept)) or [(0, 1)]
        if len(runs) > 1:
            return joined(b.copy(b.new(view.dtype, view.shape), view), kept) if b.options.matmul == "kernel" else None
        ((axis, size),) = runs
        return replace(view, shape=(size, *view.shape[-kept:]), strides=(view.strides[axis], *view.strides[-kept:]))

    x, wide = (view.expand((*out.shape[:-2], *view.shape[-2:])) for view in (x, y))
    left, right, result = (
        (joined(x, 1), y, joined(out, 1)) if y.rank == 2 else (joined(x, 2), joined(wide, 2), joined(out, 2))
    )
    return (left, right, result) if left and right and result else None


def _matrix_vector(b: Builder, x: View, y: View, out: View, epilogue: Lambda) -> None:
    """Lowers a matrix times a vector, or an outer product, as kernels: memory bounds both, and they fuse."""
    product, depth = b.new(STORAGE[x.dtype][0], out.shape), x.shape[2]
    with b.loop((*out.shape, depth), [3]) as at:
        term = at.load(x.unsqueeze(2)) * at.load(y.permute([0, 2, 1]).unsqueeze(1))
        at.store(product.unsqueeze(3), term + 0.0 if depth == 1 else Reduce("add", term))
    b.steps.append(epilogue.over(product, out, (b.origin,)))


def _may_vanish(factor: Scalar) -> bool:
    return not sizes.is_static(factor) or convert(factor, F32) == 0


def _convolution(
    b: Builder,
    call: Call,
    x: View,
    weight: View,
    bias: View | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> object:
    (result,) = _results(call)
    if transposed or x.rank not in (3, 4) or not isinstance(result, View):
        return None

    def image(view: View) -> View:
        return view if view.rank == 4 else view.unsqueeze(2)

    def pair(values: Sequence[sizes.Size], neutral: int) -> Pair:
        return values[0] if x.rank == 4 else neutral, values[-1]

    def channels_last(view: View) -> View:
        return b.new(view.dtype, view.shape, sizes.contiguous_strides(view.shape, (0, *range(2, view.rank), 1)))

    step = Convolution(
        a=image(x),
        b=image(weight),
        out=image(result),
        epilogue=adding(bias.unsqueeze(1).unsqueeze(2)) if bias else None,
        window=pair(weight.shape[2:], 1),
        stride=pair(stride, 1),
        padding=pair(padding, 0),
        dilation=pair(dilation, 1),
        groups=groups,
        origins=call.origins,
    )
    if b.target.has_routines and is_stencil(x, weight, stride, groups):
        stencil(b, step.a, step.b, bias, step.out, step.padding, step.dilation)
        return result
    # A backward reads the saved images with eager's strides, so in training each would be written twice.
    for_library = b.target.convolves_channels_last and x.rank == 4 and x.dtype != F64 and not b.trains
    if not (has_routine(step, b.target) or for_library):
        b.steps.append(replace(step, library=call))
        return result

    def relaid(view: View) -> View:
        return view if view.strides[1] == 1 or view.shape[1] == 1 else b.copy(channels_last(view), view)

    # The ops after it keep to channels last, whatever eager does.
    given, result = relaid(x), channels_last(result)
    b.channels_last.add(result.buffer)
    step, call = replace(step, a=image(given), out=image(result)), _reading(call, x, given)
    if not for_library:
        b.steps.append(replace(step, library=replace(call, results=result.buffer)))
        return result
    filters, bare = relaid(weight), channels_last(result) if bias else result
    call = replace(call, args=(given, filters, None, *call.args[3:]), results=bare.buffer)
    b.steps.append(replace(step, b=filters, out=bare, epilogue=None, library=call))
    if step.epilogue:  # it fuses with what follows
        b.steps.append(step.epilogue.over(bare, result, call.origins))
    return result


def _attention(b: Builder, call: Call, named: Mapping[str, Any]) -> object:
    q, k, v, results = named["query"], named["key"], named["value"], _results(call)
    mask, causal = named.get("attn_mask") or named.get("attn_bias"), named.get("is_causal", False)
    if "input_layout" in named:  # the vendor's
        if any(named.get(name) for name in _VENDORS_EXTRAS) or named["input_layout"] != "BNSD":
            return None
        causal = named["sparse_mode"] == _TOP_LEFT_CAUSAL and bool(named["atten_mask"])
        if not causal and (named["sparse_mode"] or min(named["pre_tockens"], named["next_tockens"]) < _UNLIMITED):
            return None
        mask = None if causal else named["atten_mask"]
    if causal and call.op == "aten._scaled_dot_product_flash_attention.default" and q.shape[2] != k.shape[2]:
        return None  # its last query sees all the keys
    if Effect.DRAWS in call.effects or q.rank != 4 or (mask and mask.dtype not in (BOOL, *_FLOATS)):
        return None
    score_mod = None
    if mask:
        mask = mask.expand((*q.shape[:3], k.shape[2]))
        hiding = Lambda(where(Parameter(1, BOOL), -math.inf, Parameter(0, STORAGE[q.dtype][0])), (mask,))
        score_mod = hiding if mask.dtype == BOOL else adding(mask)  # the vendor's mask is true where a key is hidden
    scale = sizes.apply("pow", q.shape[3], -0.5) if named["scale"] is None else named["scale"]
    fields = {"q": q, "k": k, "v": v, "causal": causal, "scale": scale, "score_mod": score_mod, "origins": call.origins}
    if grad := named.get("grad_out"):
        rows = (
            grad if grad.strides[3] == 1 or not b.target.has_routines else b.copy(b.new(grad.dtype, grad.shape), grad)
        )
        fields |= {"out": named["out"], "logsumexp": named["logsumexp"], "grad": rows, "gradients": results}
        b.steps.append(AttentionBackward(**fields, library=_reading(call, grad, rows)))
    else:
        fields |= {"out": results[0], "logsumexp": results[1] if len(results) == 2 else None}
        b.steps.append(Attention(**fields, library=call))
    return results if isinstance(call.results, tuple) else results[0]


def _whole_attention(b: Builder, call: Call, named: Mapping[str, Any]) -> object:
    """Describes `scaled_dot_product_attention` itself, which broadcasts, and whose mask is true where a key is seen."""
    q, k, v, mask = (named[name] for name in ("query", "key", "value", "attn_mask"))
    if not (q.rank == k.rank == v.rank == 4 and k.shape[:3] == v.shape[:3] and q.dtype == k.dtype == v.dtype):
        return None
    if q.shape[0] != k.shape[0] or not sizes.divide(q.shape[1], k.shape[1]) or not _attention(b, call, named):
        return None
    step = b.steps[-1]
    assert isinstance(step, Attention)
    if mask and mask.dtype == BOOL and step.score_mod:
        showing = where(Parameter(1, BOOL), Parameter(0, STORAGE[q.dtype][0]), -math.inf)
        b.steps[-1] = replace(step, score_mod=replace(step.score_mod, result=showing))
    return step.out


Description = Callable[[Builder, Call, Mapping[str, Any]], object]
DESCRIPTIONS: dict[str, Description] = {
    **{f"aten.{name}.default": _product for name in ("mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv", "matmul")},
    "aten._int_mm.default": _product,
    "aten.scaled_dot_product_attention.default": _whole_attention,
    "aten.convolution.default": lambda b, call, named: _convolution(b, call, *named.values()),
    **{f"aten._scaled_dot_product_{kind}_attention.default": _attention for kind in ("flash", "efficient", "cudnn")},
    **{f"aten._scaled_dot_product_flash_attention_for_cpu{part}.default": _attention for part in ("", "_backward")},
    **{f"npu.npu_fusion_attention{suffix}.default": _attention for suffix in ("", "_v3")},
    "npu_inductor.fusion_attention.default": _attention,
}
