"""Describes a quantised matrix in the terms of `QuantisedMatmul` in `dense.h`."""

from typing import NamedTuple

import torch

from npu_inductor.ir import sizes
from npu_inductor.ir.buffers import View
from npu_inductor.ir.contractions import QuantisedMatmul
from npu_inductor.ir.index import Index, coalesce
from npu_inductor.ir.scalar_ops import F32
from npu_inductor.ir.sizes import Size


class BitAxis(NamedTuple):
    first: int
    digits: list[tuple[Size, Size]]  # the size and stride of each, least significant first


def _dims(step: QuantisedMatmul) -> tuple[range, range]:
    return range(1, 1 + step.depth_dims), range(1 + step.depth_dims, step.b.rank)


def bit_axes(step: QuantisedMatmul) -> list[BitAxis]:
    """Addresses the codes in bits, along k and along n. Words are little-endian, so their size no longer matters."""
    words, shift = step.b, step.codes.shift
    pairs = zip(words.index.strides, shift.strides)
    bits = Index(tuple(sizes.normal(8 * words.dtype.itemsize * stride + within) for stride, within in pairs))
    depth, columns = _dims(step)
    shifted = columns if shift.axes.isdisjoint(depth) else depth
    return [
        BitAxis(
            shift.offset if dims is shifted else 0,
            [(size, bits.strides[dim]) for dim, size in reversed(coalesce(words.shape, [bits], dims))],
        )
        for dims in (depth, columns)
    ]


def groups(step: QuantisedMatmul, factor: View) -> tuple[Size, ...]:
    """Gives the size of a factor's groups along k and n, and then its strides along the batch, k and n."""
    strides = factor.index.strides
    lengths, steps = [], []
    for dims in _dims(step):
        last = max((dim for dim in dims if strides[dim] != 0), default=0)
        lengths.append(sizes.product(factor.shape[dim] for dim in dims if dim > last))
        steps.append(strides[last] if last else 0)
    return *lengths, strides[0], *steps


def rounding(step: QuantisedMatmul) -> tuple[torch.dtype, ...]:
    """Gives the roundings, with the product's in the last place if nothing follows it."""
    difference, product, total = step.rounding
    return (difference, F32, product) if step.offset is None and total == F32 else step.rounding


def variant(step: QuantisedMatmul) -> str:
    """Spells the routine's template arguments: the type of code, and the least formula that is exact."""
    codes, (difference, product, total) = step.codes, rounding(step)
    is_centred = not (step.zero or step.offset or codes.bias or codes.bits == 4)
    if (difference, product) != (F32, F32):
        formula = "kWhole"
    elif total == F32:
        formula = "kCode" if is_centred and not step.scale else "kUnrounded"
    else:
        formula = (
            "kBF16Scale"
            if is_centred and step.scale and step.scale.dtype == total == torch.bfloat16
            else "kRoundedOnce"
        )
    return f"Code::k{'I' if codes.signed else 'U'}{codes.bits}, Formula::{formula}"
