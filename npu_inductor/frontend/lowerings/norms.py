"""Softmax and normalisation, each as one kernel that sweeps its rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from npu_inductor.frontend.builder import Builder, Loop
from npu_inductor.frontend.lowerings.pointwise import each
from npu_inductor.frontend.lowerings.reductions import reduced_dims
from npu_inductor.frontend.lowerings.registry import lowering
from npu_inductor.ir import sizes
from npu_inductor.ir.buffers import View
from npu_inductor.ir.sizes import Scalar, Size
from npu_inductor.ir.values import Reduce, Value, op, where


def _along(b: Builder, dim: int, compute: Callable[[Loop], Value]) -> View:
    out = b.result()
    with b.loop(out.shape or (1,), reduced_dims(out, dim) or [0]) as at:
        at.store(out, compute(at))
    return out


def _softmax(x: Value) -> Value:
    weight = op("exp", x - Reduce("maximum", x))
    return weight * (1 / Reduce("add", weight))


@lowering("_softmax")
def softmax(b: Builder, x: View, dim: int, half_to_float: bool) -> View:
    return _along(b, dim, lambda at: _softmax(at.load(x)))


@lowering("_safe_softmax")
def safe_softmax(b: Builder, x: View, dim: int, dtype: torch.dtype | None = None) -> View:
    def compute(at: Loop) -> Value:
        value = at.read(x, b.out.dtype)
        return where(Reduce("maximum", value).eq(-math.inf), 0, _softmax(value))

    return _along(b, dim, compute)


@lowering("_log_softmax")
def log_softmax(b: Builder, x: View, dim: int, half_to_float: bool) -> View:
    def compute(at: Loop) -> Value:
        shifted = at.load(x) - Reduce("maximum", at.load(x))
        return shifted - op("log", Reduce("add", op("exp", shifted)))

    return _along(b, dim, compute)


@lowering("_softmax_backward_data")
def softmax_backward(b: Builder, grad: View, y: View, dim: int, input_dtype: torch.dtype) -> View:
    return _along(b, dim, lambda at: at.load(y) * (at.load(grad) - Reduce("add", at.load(grad) * at.load(y))))


@lowering("_log_softmax_backward_data")
def log_softmax_backward(b: Builder, grad: View, y: View, dim: int, input_dtype: torch.dtype) -> View:
    return _along(b, dim, lambda at: at.load(grad) - op("exp", at.load(y)) * Reduce("add", at.load(grad)))


def _affine(at: Loop, value: Value, weight: View | None, bias: View | None) -> Value:
    if weight is not None:
        value = value * at.read(weight, value.dtype)
    return value if bias is None else value + at.read(bias, value.dtype)


@lowering("native_layer_norm")
def layer_norm(
    b: Builder, x: View, row: Sequence[Size], weight: View | None, bias: View | None, eps: Scalar
) -> tuple[View, ...]:
    out, means, scales = (b.result(k) for k in range(3))
    count = sizes.product(row)
    with b.loop(x.shape, range(x.rank - len(row), x.rank)) as at:
        mean = Reduce("add", at.load(x)) / count
        centred = at.load(x) - mean
        scale = 1 / op("sqrt", Reduce("add", centred * centred) / count + eps)
        at.store(out, _affine(at, centred * scale, weight, bias))
        at.store(means, mean)
        at.store(scales, scale)
    return out, means, scales


@lowering("_native_batch_norm_legit_no_training")
def batch_norm_inference(
    b: Builder, x: View, weight: View | None, bias: View | None, mean: View, variance: View, momentum: Any, eps: Scalar
) -> tuple[View, ...]:
    """As eager does it: one factor and one term a channel, and then one pass over the tensor."""
    layouts = b.out
    wide = torch.float64 if x.dtype == torch.float64 else torch.float32
    scales, factors, terms = (b.new(wide, mean.shape) for _ in range(3))
    with b.loop(mean.shape) as at:
        scale = 1 / op("sqrt", at.read(variance, wide) + eps)
        factor = _affine(at, scale, weight, None)
        at.store(scales, scale)
        at.store(factors, factor)
        at.store(terms, _affine(at, -(at.read(mean, wide) * factor), None, bias))
    for _ in range(x.rank - 2):
        factors, terms = factors.unsqueeze(1), terms.unsqueeze(1)
    # The saved statistics are empty on the CPU.
    saved = [b.copy(b.result(k), 0 if 0 in layouts[k].shape else view) for k, view in ((1, mean), (2, scales))]
    b.out = layouts[0]
    return each(b, lambda at: op("fma", at.load(x), at.load(factors), at.load(terms))), *saved
