"""Lowers rolls, and padding by reflection or replication, as a few strided blocks of the operand.

Only a target that shuffles lanes cheaply gathers a padded image instead, in one pass.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from npu_inductor.frontend.lower.builder import Builder
from npu_inductor.frontend.lowerings.registry import lowering
from npu_inductor.frontend.lowerings.toolkit import flattened
from npu_inductor.ir.buffers import View
from npu_inductor.ir.scalar_ops import I64, STORAGE
from npu_inductor.ir.sizes import Size, apply, known_le, normal
from npu_inductor.ir.values import Const, op


class _Run(NamedTuple):
    """Maps `length` elements of the result from `start` to the operand's from `source` in steps of `step`."""

    start: Size
    length: Size
    source: Size
    step: int


def _blocks(out: View, x: View, runs: dict[int, list[_Run]]) -> Iterator[tuple[View, View]]:
    for choice in itertools.product(*runs.values()):
        block, source = out, x
        for dim, run in zip(runs, choice):
            block = block.narrow(dim, run.start, run.length)
            source = source.narrow(dim, run.source, run.length, run.step)
        if 0 not in block.shape:
            yield block, source


@lowering("roll")
def roll(b: Builder, x: View, shifts: Sequence[Size], dims: Sequence[int] = ()) -> View:
    if not x.rank or 0 in x.shape:
        return b.copy(b.result(), x)
    out = target = b.result() if dims else b.new(x.dtype, x.shape)
    if not dims:
        x, dims = flattened(b, x), [0]
        target = flattened(b, out)
    runs = {}
    for dim in sorted({dim % x.rank for dim in dims}):
        size = x.shape[dim]
        total = sum(shift for shift, other in zip(shifts, dims) if other % x.rank == dim)
        shift = apply("mod", total, apply("max", size, 1))
        runs[dim] = [_Run(0, shift, size - shift, 1), _Run(shift, size - shift, 0, 1)]
    for block, source in _blocks(target, x, runs):
        b.copy(block, source)
    return out


def _border_runs(reflects: bool, x: View, padding: Sequence[Size]) -> dict[int, list[_Run]]:
    """Lists the runs of each padded dim, the middle one first. Negative padding cuts runs short."""
    runs = {}
    for pair in range(len(padding) // 2):
        dim, before, after = x.rank - 1 - pair, padding[2 * pair], padding[2 * pair + 1]
        size, step = x.shape[dim], -1 if reflects else 0
        whole = [
            _Run(before, size, 0, 1),
            _Run(0, apply("max", before, 0), before if reflects else 0, step),
            _Run(before + size, apply("max", after, 0), size - 1 + step, step),
        ]
        plain = known_le(0, before) and known_le(0, after)
        runs[dim] = whole if plain else [_clipped(run, normal(before + size + after)) for run in whole]
    return runs


def _clipped(run: _Run, size: Size) -> _Run:
    start = apply("max", run.start, 0)
    length = apply("max", apply("min", run.start + run.length, size) - start, 0)
    return _Run(start, length, run.source + (start - run.start) * run.step, run.step)


def _pad(reflects: bool, b: Builder, x: View, padding: Sequence[Size]) -> View:
    out = b.result()
    if b.target.shuffles_lanes and len(padding) > 2:
        return _gather_padded(reflects, b, out, x, padding)
    for block, source in _blocks(out, x, _border_runs(reflects, x, padding)):
        b.copy(block, source)
    return out


def _gather_padded(reflects: bool, b: Builder, out: View, x: View, padding: Sequence[Size]) -> View:
    with b.loop(out.shape) as at:
        gathers = []
        for pair, before in enumerate(padding[::2]):
            dim = x.rank - 1 - pair
            place, last = at.position((dim, 1), offset=-before), Const(x.shape[dim] - 1, I64)
            source = last - abs(last - abs(place)) if reflects else op("minimum", op("maximum", place, 0), last)
            gathers.append((source, x.strides[dim]))
        strides = (*x.strides[: -len(gathers)], *[0] * len(gathers))
        at.store(out, at.load(replace(x, shape=out.shape, strides=strides), gathers))
    return out


def _pad_backward(reflects: bool, b: Builder, grad: View, x: View, padding: Sequence[Size]) -> View:
    total = b.like(b.out, STORAGE[b.out.dtype][0])
    blocks = list(_blocks(grad, total, _border_runs(reflects, x, padding)))
    b.copy(total, blocks.pop(0)[0] if blocks and blocks[0][1] == total else 0)
    for block, destination in blocks:
        repeated = [dim for dim, stride in enumerate(destination.strides) if stride == 0]
        with b.loop(block.shape, repeated) as at:
            at.store(destination, at.load(block), combiner="add")
    return total if total.dtype == b.out.dtype else b.copy(b.result(), total)


for _rank in (1, 2, 3):
    for _kind in ("reflection", "replication"):
        lowering(f"{_kind}_pad{_rank}d")(functools.partial(_pad, _kind == "reflection"))
        lowering(f"{_kind}_pad{_rank}d_backward")(functools.partial(_pad_backward, _kind == "reflection"))
