"""Schedules the kernels that have no reduction: plain maps, transposes and scatters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from npu_inductor.codegen.cpp.forms import AxisLoop, Body, Form, OuterLoops
from npu_inductor.codegen.cpp.schedules.nest import LIGHT, MANY_POINTS, NestBuilder, all_of, exceeds_l2, is_far
from npu_inductor.codegen.cpp.statements import Statements
from npu_inductor.ir.values import Access, Checked, Load, walk
from npu_inductor.passes.extents import ample

# With fewer independent rows than this, a scatter is shared out by destination.
_FEW_ROWS = 16
_MANY_UPDATES = 1 << 16  # of single elements, which repay that
_SHORT_SIDE = 256
_AHEAD = 2048  # bytes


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
    prefetched: bool


@dataclass
class RegisterTranspose(Form):
    template = "register_transpose"
    nest: OuterLoops
    tiles: list[TransposedLoad]
    body: Body
    across: AxisLoop  # it and the vector axis are the two of a square. Threads share one of them.
    along: AxisLoop
    streams: list[str]  # addresses along the vector axis that are worth a prefetch


@dataclass
class TiledTranspose(RegisterTranspose):
    template = "tiled_transpose"
    height: int
    width: int


@dataclass
class ScatterRows(Form):
    template = "scatter_rows"
    nest: OuterLoops
    body: Body
    threads: str
    updates: str
    coordinates: list[str]  # of an update, from `row`
    pick: list[str]  # computes `destination`, which is one of `destinations` rows
    destination: str
    destinations: str
    row_bytes: str
    locate: list[str]  # computes what the next field needs
    prefetched: list[tuple[str, str]]  # each row of an update, and the bytes of its tensor
    indices: list[str]  # where its scalars are


def pointwise(builder: NestBuilder) -> Form:
    """Schedules a map, as a transpose if a strided load is contiguous along another axis."""
    kernel, axis, half = builder.kernel, builder.axis, builder.lanes // 2

    def plain() -> Form:
        nest = builder.nest([k for k in range(kernel.rank) if k != axis], axis, non_temporal=True)
        return Pointwise(nest, [], builder.body(kernel.values, (), effects))

    def effects(step: Statements) -> list[str]:
        # The hardware's prefetcher stops at the end of each page.
        ahead = [
            f"prefetch_far({step.address(access)} + {_AHEAD // access.dtype.itemsize});" for access in builder.streams()
        ]
        return ahead + step.stores(kernel.stores)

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
        # With a short side, a band of squares is one long run already.
        sides = (builder.less(_SHORT_SIDE, kernel.sizes[k]) for k in (axis, across))
        is_large = all_of(builder.less(8 << 20, builder.bytes_moved(loads[0].access)), *sides)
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
        TransposedLoad(
            text.vector_type(load),
            text.address(load.access),
            text.size(load.access.index.strides[axis]),
            is_far(load.access),
        )
        for load in loads
    ]
    rows = [k for k in range(kernel.rank) if k not in (axis, across)]
    shared = axis if builder.extents[across] <= _SHORT_SIDE < builder.extents[axis] else across
    nest, body = builder.nest(rows, shared, non_temporal=not in_registers), builder.whole_body(across)
    loops = {k: builder.loop(k) for k in (across, axis)}
    loops[shared] = loops[shared]._replace(start="first", stop="stop")
    streams = [text.address(a) for a in kernel.accesses if a.is_plain and a.index.strides[axis] == 1 and is_far(a)]
    if in_registers:
        return RegisterTranspose(nest, tiles, body, loops[across], loops[axis], streams)
    height, width = (128, 256) if is_large else (16, 64)
    return TiledTranspose(nest, tiles, body, loops[across], loops[axis], streams, height, width)


def _unchecked(access: Access) -> Access:
    """Drops the checks of an address that is only prefetched."""
    gathers = tuple((value.args[0] if isinstance(value, Checked) else value, step) for value, step in access.gathers)
    return access._replace(gathers=gathers)


def scatter(builder: NestBuilder) -> Form:
    """Schedules a scatter. One of whole rows that has few independent ones is shared out by destination."""
    kernel, axis, text, (store, *others) = builder.kernel, builder.axis, builder.text, builder.kernel.stores
    rows = [k for k in range(kernel.outer) if k != axis]
    inner = [builder.loop(k) for k in sorted(kernel.inner_axes)]
    nest, body = builder.nest(rows, axis), builder.whole_body()
    whole_rows = inner and store.access.gathers and not store.access.index.axes & kernel.inner_axes
    updates = builder.points(k for k in range(kernel.rank) if k != axis)
    if others or not whole_rows or (axis is None and (kernel.rank > 1 or ample(updates) < _MANY_UPDATES)):
        return Pointwise(nest, inner, body)

    def by_destination() -> Form:
        (row, stride), buffer = store.access.gathers[0], store.access.buffer
        count = next((size for size, step in zip(buffer.shape, buffer.strides) if step == stride and size != 1), 1)
        along = [a for a in kernel.accesses if axis is not None and a.index.strides[axis] == 1]
        large = [_unchecked(access) for access in along if not text.vectors & set(access.args) and exceeds_l2(access)]
        threads = builder.threads() or "1"
        return ScatterRows(
            nest,
            body._replace(slots=4) if kernel.cost <= 2 * LIGHT else body,
            # Sorting a single element costs several times what updating it does.
            f"ctx.threads <= 8 ? 1 : {threads}" if axis is None else threads,
            text.size(updates),
            text.coordinates([k for k in range(kernel.rank) if k != axis]),
            text.define(walk([row])),
            text.name(row),
            text.size(count),
            text.size(stride * store.access.dtype.itemsize) if axis is not None else "0",
            text.define(walk(value for access in large for value, _ in access.gathers)),
            [(text.address(access), text.size(access.buffer.span * access.dtype.itemsize)) for access in large],
            [text.address(load.access) for load in kernel.loads if load not in text.vectors and load.access.is_plain],
        )

    few = builder.less(builder.points(rows), _FEW_ROWS)
    return builder.either(few, by_destination, lambda: Pointwise(nest, inner, body))
