"""Lowers a small depthwise convolution along rows as one kernel, where the host's routine would need two transposes."""

import functools
import itertools
import math
from collections.abc import Sequence

from npu_inductor.frontend.lower.builder import Builder
from npu_inductor.frontend.lowerings.toolkit import all_of, coordinate
from npu_inductor.ir import sizes
from npu_inductor.ir.buffers import View
from npu_inductor.ir.scalar_ops import F32
from npu_inductor.ir.sizes import Size
from npu_inductor.ir.values import Value

# With more taps, or shorter rows, the routine is faster in spite of the transposes.
_MOST_TAPS, _LEAST_WIDTH = 9, 12


def is_stencil(x: View, weight: View, stride: Sequence[Size], groups: int) -> bool:
    window = weight.shape[2:]
    is_depthwise = 1 != groups == x.shape[1] == weight.shape[0] and x.dtype == weight.dtype == F32
    is_small = not sizes.symbols(window) and math.prod(window) <= _MOST_TAPS and set(stride) == {1}
    return is_depthwise and is_small and x.strides[-1] == 1 and sizes.hint(x.shape[-1]) >= _LEAST_WIDTH


def stencil(
    b: Builder, x: View, weight: View, bias: View | None, out: View, padding: Sequence[Size], dilation: Sequence[Size]
) -> None:
    """Convolves images, with a masked load for each tap."""

    def by_channel(numbers: View) -> View:
        return numbers.unsqueeze(1).unsqueeze(2).expand(out.shape)

    with b.loop(out.shape) as at:
        terms = []
        for tap in itertools.product(*(range(int(length)) for length in weight.shape[2:])):
            offset, inside = x.offset, []
            for dim, k, pad, gap in zip((2, 3), tap, padding, dilation):
                shift = sizes.normal(k * gap - pad)
                offset, place = offset + shift * x.strides[dim], coordinate(at, (dim, 1), offset=shift)
                inside += [] if sizes.known_le(0, shift) else [place >= 0]
                inside += [] if sizes.known_le(out.shape[dim] + shift, x.shape[dim]) else [place < x.shape[dim]]
            shifted = View(x.buffer, x.dtype, out.shape, x.strides, sizes.normal(offset))
            factor = at.load(by_channel(weight.select(3, tap[1]).select(2, tap[0]).select(1, 0)))
            terms.append(at.load(shifted, (), all_of(inside)) * factor)
        terms += [at.load(by_channel(bias))] if bias else []
        at.store(out, functools.reduce(Value.__add__, terms))
