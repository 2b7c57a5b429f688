"""Schedules the kernels that have no reduction: plain maps, transposes and scatters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from npu_inductor.codegen.cpp.forms import AxisLoop, Body, Form, OuterLoops
from npu_inductor.codegen.cpp.schedules.nest import FEW_ROWS, LIGHT, MANY_POINTS, NestBuilder, exceeds_l2
from npu_inductor.ir.values import Load, walk


@dataclass
class Pointwise(Form):
    template = "pointwise"
    nest: OuterLoops
    inner: list[AxisLoop]  # a scatter's axes along which stores may collide
    body: Body


class TransposedLoad(NamedTuple):
    type: str
    address: str
    stride: str


@dataclass
class RegisterTranspose(Form):
    template = "register_transpose"
    nest: OuterLoops
    tiles: list[TransposedLoad]
    body: Body


@dataclass
class TiledTranspose(RegisterTranspose):
    template = "tiled_transpose"
    height: int
    width: int


@dataclass
class ScatterRows(Pointwise):
    template = "scatter_rows"
    pick: list[str]  # computes `destination`, which is one of `destinations` rows
    destination: str
    destinations: str
    prefetched: list[str]


def pointwise(builder: NestBuilder) -> Form:
    """Schedules a map, as a transpose if a strided load is contiguous along another axis."""
    kernel, axis, half = builder.kernel, builder.axis, builder.lanes // 2

    def plain() -> Form:
        nest = builder.nest([k for k in range(kernel.rank) if k != axis], axis, non_temporal=True)
        return Pointwise(nest, [], builder.whole_body())

    if axis is None:
        return plain()
    strided = [load for load in kernel.loads if load.access.is_plain and load.access.index.strides[axis] not in (0, 1)]
    contiguous = [load.access.index.strides.index(1) for load in strided if 1 in load.access.index.strides]
    across = next((k for k in contiguous if builder.extents[k] >= half), None)
    if across is None:
        return plain()
    loads = [load for load in strided if load.access.index.strides[across] == 1]

    def transposed() -> Form:
        # Long runs pay once the tensors leave the last-level cache. Until then, a tile that stays in L1 does.
        is_large = builder.less(8 << 20, builder.bytes_moved(loads[0].access))
        form = partial(_transpose, builder, across, loads)
        return builder.either(is_large, partial(form, is_large=True), partial(form, is_large=False))

    return builder.either(builder.less(kernel.sizes[across], half), plain, transposed)


def _transpose(builder: NestBuilder, across: int, loads: Sequence[Load], is_large: bool) -> Form:
    kernel, axis, text = builder.kernel, builder.axis, builder.text
    assert axis is not None
    is_light = len(loads) == 1 and kernel.cost + len(kernel.accesses) <= LIGHT
    in_registers = is_light and not is_large and math.prod(builder.extents) >= MANY_POINTS

    def element(number: int, position: str) -> str:
        return f"square{number}[k]" if in_registers else f"tile{number}[i{across} - top][u64({position} - left) / W]"

    text.provided = {load: partial(element, number) for number, load in enumerate(loads)}
    tiles = [
        TransposedLoad(text.vector_type(load), text.address(load.access), text.size(load.access.index.strides[axis]))
        for load in loads
    ]
    rows = [k for k in range(kernel.rank) if k not in (axis, across)]
    nest, body = builder.nest(rows, across, non_temporal=not in_registers), builder.whole_body(across)
    if in_registers:
        return RegisterTranspose(nest, tiles, body)
    height, width = (128, 256) if is_large else (16, 64)
    return TiledTranspose(nest, tiles, body, height, width)


def scatter(builder: NestBuilder) -> Form:
    """Schedules a scatter. One of whole rows that has few independent ones is shared out by destination."""
    kernel, axis, text, (store, *others) = builder.kernel, builder.axis, builder.text, builder.kernel.stores
    rows = [k for k in range(kernel.outer) if k != axis]
    inner = [builder.loop(k) for k in sorted(kernel.inner_axes)]
    nest, body = builder.nest(rows, axis), builder.whole_body()
    whole_rows = inner and store.access.gathers and not store.access.index.axes & kernel.inner_axes
    if axis is None or others or not whole_rows:
        return Pointwise(nest, inner, body)

    def by_destination() -> Form:
        (row, stride), buffer = store.access.gathers[0], store.access.buffer
        count = next((size for size, step in zip(buffer.shape, buffer.strides) if step == stride and size != 1), 1)
        contiguous = [a for a in kernel.accesses if a.index.strides[axis] == 1 and not text.vectors & set(a.args)]
        prefetched = [text.address(access) for access in contiguous if exceeds_l2(access)]
        return ScatterRows(nest, inner, body, text.define(walk([row])), text.name(row), text.size(count), prefetched)

    few = builder.less(builder.points(rows), FEW_ROWS)
    return builder.either(few, by_destination, lambda: Pointwise(nest, inner, body))
