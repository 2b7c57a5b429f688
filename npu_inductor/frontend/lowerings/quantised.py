"""Lowers torch's matmuls of quantised weights as a dequantisation and a product, which `fuse_dequantisation` joins."""

import functools
from typing import NamedTuple

import torch

from npu_inductor.frontend.dynamo import torch_api
from npu_inductor.frontend.lower.builder import Builder
from npu_inductor.frontend.lowerings.registry import lowering
from npu_inductor.frontend.lowerings.toolkit import assert_at_call, decline_if, flattened
from npu_inductor.ir import sizes
from npu_inductor.ir.buffers import View
from npu_inductor.ir.contractions import MATRIX_FLOATS, Matmul
from npu_inductor.ir.scalar_ops import F32, I32
from npu_inductor.ir.sizes import Size
from npu_inductor.ir.values import cast, op
from npu_inductor.passes.quantisation.vendor_matmuls import scaling


def _require(b: Builder, x: View, out: View, *equal: tuple[Size, Size]) -> None:
    decline_if(b.options.matmul == "library", 'matmul is "library"')
    decline_if(x.dtype not in MATRIX_FLOATS or 0 in (*x.shape, *out.shape), "an empty product, or one in another type")
    for left, right in equal:
        holds = sizes.apply("eq", left, right)
        decline_if(holds is False, "shapes that eager refuses")
        if holds is not True:
            assert_at_call(b, holds, f"the shapes do not agree in {b.origin.text}")


@lowering("_weight_int8pack_mm")
def int8_mm(b: Builder, x: View, codes: View, scales: View) -> View:
    out = b.result()
    decline_if(
        scales.rank != 1 or (scales.dtype != x.dtype and x.buffer.device.type == "cpu"), "scales that eager refuses"
    )
    _require(b, x, out, (x.shape[1], codes.shape[1]), (scales.shape[0], codes.shape[0]))
    weight = b.copy(b.like(codes, x.dtype), codes).permute([1, 0])
    left, right, result = (view.unsqueeze(0) for view in (x, weight, out))
    b.steps.append(Matmul(a=left, b=right, out=result, epilogue=scaling(scales), origins=(b.origin,)))
    return out


class _Packing(NamedTuple):
    """How the CPU's kernel lays out nibbles: as blocks of `columns`, each [k, columns / 2] bytes."""

    columns: int
    in_halves: bool  # a byte holds a column of each half of a whole block, and otherwise two neighbours


@functools.cache
def _cpu_packing() -> _Packing:
    """Asks torch, since the layout depends on its build and on the CPU."""
    with torch_api.outside_tracing():
        codes = torch.zeros(256, 32, dtype=I32, device="cpu")
        codes[0, 1], codes[1, 0] = 1, 2
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1).flatten().tolist()
    return _Packing(2 * packed.index(1), packed[0] == 0)


@lowering("_weight_int4pack_mm_for_cpu")
def int4_mm(b: Builder, x: View, packed: View, group: int, factors: View) -> View:
    out, (columns, pairs) = b.result(), packed.shape
    is_usual = group in (32, 64, 128, 256) and factors.rank == 3 and factors.dtype == x.dtype
    decline_if(not is_usual, "a group size or scales that eager refuses")
    groups, depth = factors.shape[0], sizes.normal(factors.shape[0] * group)
    shapes = zip(
        (x.shape[1], 2 * pairs, *factors.shape[1:], sizes.apply("mod", columns, 16)), (depth, depth, columns, 2, 0)
    )
    _require(b, x, out, *shapes)
    words, (block, in_halves) = flattened(b, packed), _cpu_packing()

    def multiply(start: Size, blocks: Size, length: Size, in_halves: bool) -> None:
        """Does the columns of some blocks, whose rows are `length` bytes long."""
        width, digits = sizes.normal(2 * blocks * length), (2, length) if in_halves else (length, 2)

        def split(view: View) -> View:
            return view.unflatten(2, blocks, 2 * length).unflatten(3, *digits)

        rows = words.narrow(0, sizes.apply("floordiv", start, 2) * depth, blocks * depth * length)
        rows = rows.unflatten(0, blocks, depth * length).unflatten(1, depth, length).permute([1, 0, 2])
        scale, offset = (split(factors.select(2, k).narrow(1, start, width).unsqueeze(1)) for k in (0, 1))
        weight, nibble = b.new(F32, (depth, width)), 3 if in_halves else 4
        with b.loop((groups, group, blocks, *digits)) as at:
            byte = at.load(rows.unflatten(0, groups, group).unsqueeze(nibble))
            code = cast((op("shr", byte, at.position((nibble, 4), dtype=I32)) & 15) - 8, F32)
            at.store(split(weight.unflatten(0, groups, group)), code * at.load(scale) + at.load(offset))
        left, right, result = (view.unsqueeze(0) for view in (x, weight, out.narrow(1, start, width)))
        if width != 0:
            b.steps.append(Matmul(a=left, b=right, out=result, origins=(b.origin,)))

    blocks = sizes.apply("floordiv", columns, block)
    multiply(0, blocks, block // 2, in_halves)
    multiply(blocks * block, 1, sizes.apply("floordiv", sizes.apply("mod", columns, block), 2), False)
    return out
