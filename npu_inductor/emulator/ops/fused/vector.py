"""Implements the fused operators that are vector work: norms, SwiGLU, rotary embedding and dynamic quantisation."""

import functools
from typing import Any

import torch
from torch import Tensor

from npu_inductor.emulator.device.stacks import Stack
from npu_inductor.emulator.ops.fused.definition import FLOATS, HALVES, Given, define, not_emulated, require
from npu_inductor.emulator.ops.vendor_library import VendorLibrary

_INT8, _INT4 = 1, 16  # the numbers of torch.int8 and torch.quint4x2
_ROTARY_FEATURES = 896


def _last_dims(gamma: Tensor) -> list[int]:
    return list(range(-gamma.dim(), 0))


def _normalise(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    require(x.dtype in FLOATS and gamma.dtype in (x.dtype, torch.float32), f"takes no {x.dtype} with {gamma.dtype}")
    require(0 < gamma.dim() <= x.dim() and x.shape[-gamma.dim() :] == gamma.shape, "needs gamma as the last dims of x")
    rstd = (x.float().square().mean(_last_dims(gamma), keepdim=True) + epsilon).rsqrt()
    return (x.float() * rstd * gamma.float()).to(x.dtype), rstd


def _norm_meta(x: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
    rows = (*x.shape[: x.dim() - gamma.dim()], *[1] * gamma.dim())
    return torch.empty_like(x), x.new_empty(rows, dtype=torch.float32)


def _add_rms_norm(a: Given) -> tuple[Tensor, ...]:
    require(a.x1.shape == a.x2.shape and a.x1.numel(), "needs x1 and x2 of one shape, with elements")
    require(a.x1.dtype == a.x2.dtype == a.gamma.dtype, "needs x1, x2 and gamma of one type")
    return *_normalise(a.x1 + a.x2, a.gamma, a.epsilon), a.x1 + a.x2


def _rms_norm_backward(a: Given) -> tuple[Tensor, Tensor]:
    unit, grad = a.self.float() * a.rstd, a.dy.float() * a.gamma.float()
    grad_x = (grad - unit * (grad * unit).mean(_last_dims(a.gamma), keepdim=True)) * a.rstd
    return grad_x.to(a.self.dtype), (a.dy.float() * unit).sum_to_size(a.gamma.shape)


def _gate_and_value(a: Given) -> tuple[Tensor, ...]:
    require(a.self.dtype in FLOATS and a.self.numel(), "takes a tensor of fp32, fp16 or bf16 with elements")
    require(a.self.size(a.dim) % 2 == 0, "needs a dim of even size")
    return a.self.float().chunk(2, a.dim)


def _swiglu(a: Given) -> Tensor:
    gate, value = _gate_and_value(a)
    return (gate * gate.sigmoid() * value).to(a.self.dtype)


def _swiglu_meta(a: Given) -> Tensor:
    shape = list(a.self.shape)
    shape[a.dim] //= 2
    return a.self.new_empty(shape)


def _swiglu_backward(a: Given) -> Tensor:
    (gate, value), grad = _gate_and_value(a), a.grad_output.float()
    opening = gate.sigmoid()
    halves = (grad * value * opening * (1 + gate * (1 - opening)), grad * gate * opening)
    return torch.cat(halves, a.dim).to(a.self.dtype)


def _rotated(x: Tensor, mode: str) -> Tensor:
    require(mode in ("half", "interleave"), 'takes the rotary_mode "half" or "interleave"')
    if mode == "half":
        first, second = x.chunk(2, -1)
        return torch.cat((-second, first), -1)
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def _rotary_mul(a: Given) -> Tensor:
    x, rotate = a.self, getattr(a, "rotate", None)
    require(x.dim() in (3, 4) and a.r1.dim() == x.dim() and a.r1.shape == a.r2.shape, "takes three of 3 or of 4 dims")
    require(x.size(-1) % 2 == 0 and x.size(-1) < _ROTARY_FEATURES, f"needs an even last dim below {_ROTARY_FEATURES}")
    require(x.dtype in FLOATS, f"takes no {x.dtype}")
    rotated = _rotated(x.float(), a.rotary_mode) if rotate is None else x.float() @ rotate.float()
    return (x.float() * a.r1.expand_as(x).float() + rotated * a.r2.float()).to(x.dtype)


def _rotary_mul_backward(a: Given) -> tuple[Tensor, ...]:
    grad, x = a.grad.float(), a.self.float()
    grad_x = grad * a.r1.float() - _rotated(grad * a.r2.float(), a.rotary_mode)
    factors = ((grad * part).sum_to_size(a.r1.shape) for part in (x, _rotated(x, a.rotary_mode)))
    return tuple(part.to(a.self.dtype) for part in (grad_x, *factors))


def quantise_rows(x: Tensor, largest: int = 127) -> tuple[Tensor, Tensor]:
    """Returns each row as integers, and the scale that takes those back."""
    scale = x.abs().amax(-1, keepdim=True) / largest
    return (x / scale).nan_to_num(0).round().to(torch.int8), scale.squeeze(-1)


def _is_int4(a: Given) -> bool:
    return a.dst_type in (_INT4, torch.quint4x2)


def _dynamic_quant(a: Given) -> tuple[Tensor, Tensor]:
    x, smooth = a.input.float(), a.smooth_scales
    require(a.input.dtype in HALVES and x.dim() > 1, "takes fp16 or bf16, with 2 dims or more")
    require(a.dst_type in (None, _INT8, torch.int8) or _is_int4(a), "gives int8 or quint4x2")
    require(getattr(a, "quant_mode", "pertoken") == "pertoken", 'is emulated only with the quant_mode "pertoken"')
    if smooth is None:
        not_emulated(a, "group_index")
    else:
        groups = () if a.group_index is None else a.group_index.shape
        require(smooth.shape == (*groups, x.size(-1)), "needs a smoothing scale for each column, in each group")
        if groups:
            group = torch.searchsorted(a.group_index, torch.arange(x[..., 0].numel()), right=True)
            smooth = smooth[group.clamp_max(groups[0] - 1)].view(x.shape)
        x = x * smooth.float()
    if not _is_int4(a):
        return quantise_rows(x)
    require(x.size(-1) % 8 == 0, "needs a last dim that 8 divides for int4")
    nibbles, scale = quantise_rows(x, 7)
    return ((nibbles[..., ::2] & 15) | nibbles[..., 1::2] << 4).contiguous().view(torch.int32), scale


def _dynamic_quant_meta(a: Given) -> tuple[Tensor, Tensor]:
    x, rows = a.input, a.input.shape[:-1]
    packed = x.new_empty((*rows, x.size(-1) // 8), dtype=torch.int32) if _is_int4(a) else None
    return torch.empty_like(x, dtype=torch.int8) if packed is None else packed, x.new_empty(rows, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[object, ...], output: Any) -> None:
    statistics = output[1:] if isinstance(output, tuple) else ()
    ctx.mark_non_differentiable(*statistics)
    ctx.save_for_backward(*(x for x in inputs[:3] if isinstance(x, Tensor)), *statistics)
    ctx.settings, ctx.count = [x for x in inputs if type(x) in (int, str)], len(inputs)


def _differentiate(name: str, ctx: Any, grad: Tensor, *unused: object) -> tuple[Tensor | None, ...]:
    gradients = getattr(torch.ops.npu, f"{name}_backward").default(grad, *ctx.saved_tensors, *ctx.settings)
    found = gradients if isinstance(gradients, tuple) else (gradients,)
    return (*found, *[None] * (ctx.count - len(found)))


def register(library: VendorLibrary, stack: Stack) -> None:
    is_newer = stack.has_newer_fused_ops
    define(
        library,
        "npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
        lambda a: _normalise(a.self, a.gamma, a.epsilon),
        lambda a: _norm_meta(a.self, a.gamma),
    )
    define(
        library,
        "npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)",
        _rms_norm_backward,
        lambda a: (torch.empty_like(a.self), torch.empty_like(a.gamma, dtype=torch.float32 if is_newer else None)),
    )
    define(
        library,
        "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor, Tensor)",
        _add_rms_norm,
        lambda a: (*_norm_meta(a.x1, a.gamma), torch.empty_like(a.x1)),
    )
    define(library, "npu_swiglu(Tensor self, int dim=-1) -> Tensor", _swiglu, _swiglu_meta)
    define(
        library,
        "npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor",
        _swiglu_backward,
        lambda a: torch.empty_like(a.self),
    )
    rotary = "Tensor self, Tensor r1, Tensor r2, str rotary_mode='half'"
    define(
        library,
        f"npu_rotary_mul({rotary}{', Tensor? rotate=None' * is_newer}) -> Tensor",
        _rotary_mul,
        lambda a: torch.empty_like(a.self) if stack.rotary_meta_keeps_strides else a.self.new_empty(a.self.shape),
    )
    define(
        library,
        f"npu_rotary_mul_backward(Tensor grad, {rotary}) -> (Tensor, Tensor, Tensor)",
        _rotary_mul_backward,
        lambda a: tuple(torch.empty_like(x, dtype=a.self.dtype) for x in (a.self, a.r1, a.r2)),
    )
    newer = 'int? dst_type=None, str quant_mode="pertoken", float dst_type_max=0.0'
    define(
        library,
        "npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, "
        f"{newer if is_newer else 'ScalarType? dst_type=None'}) -> (Tensor, Tensor)",
        _dynamic_quant,
        _dynamic_quant_meta,
    )
    for name in ("npu_rms_norm", "npu_swiglu", "npu_rotary_mul"):
        library.differentiate(name, functools.partial(_differentiate, name), _save)
