"""Lowers activations and their gradients, in the order of operations that eager uses."""

import functools
import math
from collections.abc import Callable

import torch

from npu_inductor.frontend.lower.builder import Builder, Loop
from npu_inductor.frontend.lowerings.pointwise import clamp
from npu_inductor.frontend.lowerings.registry import lowering
from npu_inductor.frontend.lowerings.toolkit import Operand, each, elementwise, precise
from npu_inductor.ir.buffers import View
from npu_inductor.ir.scalar_ops import STORAGE
from npu_inductor.ir.values import Value, cast, op, where

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
_LOG2_E = math.log2(math.e)
# Minimax fits of log2 of the lower tail of GELU's gate, the highest power first. Both fall for ever.
_LOG2_TAILS = {
    "none": (
        *(-1.86953821e-06, 2.7711676e-05, -0.000130374407, -0.000272103382, 0.0072391443),
        *(-0.0526154749, -0.459170699, -1.1511091, -1.0),
    ),
    "tanh": (
        *(-1.17630641e-07, 2.37293057e-06, -1.79865074e-05, 5.34217615e-05, 2.26109187e-05, -0.000403482612),
        *(0.000288443378, -0.000775993627, 0.00811278541, -0.0516207404, -0.459200352, -1.1511054, -1.0),
    ),
}
_Formula = Callable[..., Value]


def _activation(name: str, tensors: int = 1, short: _Formula | None = None) -> Callable[[_Formula], _Formula]:
    """Registers a function of that many tensors. Further arguments are options, or numbers kept at full precision.

    A device moves 16-bit tensors faster than its `erf` and `tanh` run, so there the formula `short` stands in.
    """

    def register(function: _Formula) -> _Formula:
        def lower(b: Builder, *args: Operand | str, **kwargs: str) -> View:
            formula = function
            if short and b.out.dtype.itemsize == 2 and b.target.language == "triton":
                # A fused multiply-add takes whole tiles, so each of its constants would fill one in an on-chip buffer.
                fma = (lambda x, y, z: x * y + z) if b.target.has_dma else functools.partial(op, "fma")
                formula = functools.partial(short, fma)

            def compute(at: Loop) -> Value:
                values = [at.read(arg, b.out.dtype) for arg in args[:tensors]]
                rest = [arg if isinstance(arg, str | bool) else precise(at, arg, b.out.dtype) for arg in args[tensors:]]
                return formula(*values, *rest, **kwargs)

            return each(b, compute)

        lowering(name)(lower)
        return function

    return register


@_activation("relu")
def relu(x: Value) -> Value:
    return where(x < 0, 0, x)


@_activation("threshold_backward", tensors=2)
def threshold_backward(grad: Value, x: Value, threshold: Value) -> Value:
    return where(x <= threshold, 0, grad)


@_activation("leaky_relu")
def leaky_relu(x: Value, slope: Value | float = 0.01) -> Value:
    return where(x > 0, x, x * slope)


@_activation("sigmoid")
def sigmoid(x: Value) -> Value:
    return 1 / (1 + op("exp", -x))


@lowering("sigmoid_backward")
def sigmoid_backward(b: Builder, grad: View, y: View) -> View:
    # Eager rounds after each step in fp16, but not in bf16.
    step = b.out.dtype if b.out.dtype == torch.float16 else STORAGE[b.out.dtype][0]
    return elementwise(b, lambda g, v: cast(g * cast(1 - v, step), step) * v, grad, y)


@_activation("tanh_backward", tensors=2)
def tanh_backward(grad: Value, y: Value) -> Value:
    return grad * (1 - y * y)


@_activation("silu")
def silu(x: Value) -> Value:
    return x / (1 + op("exp", -x))


@_activation("silu_backward", tensors=2)
def silu_backward(grad: Value, x: Value) -> Value:
    return grad * sigmoid(x) * (1 + x * (1 - sigmoid(x)))


def _gelu_tanh(x: Value) -> Value:
    return op("tanh", _GELU_SCALE * (x + _GELU_CUBIC * (x * x * x)))


def _gelu_gate(fma: _Formula, x: Value, approximate: str) -> Value:
    """Computes `(1 + erf) / 2` or `(1 + tanh) / 2` to about 1e-7, with one exponential and no division."""
    highest, *others = _LOG2_TAILS[approximate]
    exponent: Value | float = highest
    for coefficient in others:
        exponent = fma(abs(x), exponent, coefficient)
    tail = op("exp2", exponent)
    return where(x < 0, tail, 1 - tail)


def _short_gelu(fma: _Formula, x: Value, approximate: str = "none") -> Value:
    return x * _gelu_gate(fma, x, approximate)


def _short_gelu_backward(fma: _Formula, grad: Value, x: Value, approximate: str = "none") -> Value:
    gate = _gelu_gate(fma, x, approximate)
    if approximate == "tanh":
        slope = gate * (1 - gate) * fma(x * x, 6 * _GELU_SCALE * _GELU_CUBIC, 2 * _GELU_SCALE)
    else:
        slope = op("exp2", fma(x * x, -0.5 * _LOG2_E, -0.5 * math.log2(2 * math.pi)))
    return grad * fma(x, slope, gate)


@_activation("gelu", short=_short_gelu)
def gelu(x: Value, approximate: str = "none") -> Value:
    return x * 0.5 * (1 + (_gelu_tanh(x) if approximate == "tanh" else op("erf", x * math.sqrt(0.5))))


@_activation("gelu_backward", tensors=2, short=_short_gelu_backward)
def gelu_backward(grad: Value, x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        tanh = _gelu_tanh(x)
        slope = _GELU_SCALE * (1 + 3 * _GELU_CUBIC * (x * x))
        return grad * (0.5 * (1 + tanh) + 0.5 * x * (1 - tanh * tanh) * slope)
    density = op("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + op("erf", x * math.sqrt(0.5))) + x * density)


@lowering("hardtanh")
def hardtanh(b: Builder, x: View, low: float = -1, high: float = 1) -> View:
    return clamp(b, x, low, high)
