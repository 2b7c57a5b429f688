"""Generates matmuls, each as a kernel whose reductions are sums of products and become calls of `tl.dot`.

Such a kernel's last two outer axes are the rows and columns of a tile, and its last inner axis is the tile's depth.
Its other axes are loops.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from npu_inductor.codegen import templates
from npu_inductor.codegen.triton.contractions.fragments import Fragments, power_of_two, spanning
from npu_inductor.codegen.triton.contractions.template import Constants, Grid, Template, Tiles, neighbours
from npu_inductor.codegen.triton.scope import TYPES
from npu_inductor.ir import index
from npu_inductor.ir import sizes as sz
from npu_inductor.ir.buffers import View
from npu_inductor.ir.contractions import IDENTITY, Matmul, Matmuls
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.scalar_ops import STORAGE
from npu_inductor.ir.values import Access, Load, Reduce, Value, cast
from npu_inductor.passes.extents import at_most
from npu_inductor.passes.fusion.epilogues import Placement, place
from npu_inductor.passes.select_implementation import FEW_ROWS
from npu_inductor.plan.triton_abi import WARPS
from npu_inductor.targets.triton import TritonTarget

ROWS, COLUMNS, DEPTH = "TILE_M", "TILE_N", "TILE_K"
_LEAST, _LEAST_COLUMNS, _LEAST_DEPTH = 16, 32, 32  # `tl.dot` takes no smaller tile, and of int8 no shallower one
_BUSY = 0.8  # of the cores' time, as the last tiles leave some idle
_ELEMENTS_PER_WARP = 2048  # of the accumulators


class MatmulTemplate(Template):
    def __init__(self, step: Matmul | Matmuls, target: TritonTarget, autotune: bool) -> None:
        self.step, self.target, self.autotune = step, target, autotune
        parts = step.parts if isinstance(step, Matmuls) else (step,)
        self.dtype = parts[0].a.dtype
        groups = [(parts, step.consumer)] if step.consumer else [((part,), part.consumer) for part in parts]
        self._kernels = tuple(product_kernel(group, consumer, step.when) for group, consumer in groups)

    def kernels(self) -> tuple[Kernel, ...]:
        return self._kernels

    def tiles(self) -> list[Tiles]:
        """Lists one tile, or two where the number of rows varies, the first of them for few rows."""
        rows = self._kernels[0].sizes[self._kernels[0].outer - 2]
        if isinstance(rows, int):
            return [self._tiles(rows)]
        many = self._tiles(max(sz.hint(rows), self.target.matrix_unit.rows))
        return [self._tiles(FEW_ROWS)._replace(serves=at_most(rows, FEW_ROWS)), many]

    def _tiles(self, rows: int) -> Tiles:
        return tiles_for(self._kernels, rows, self.dtype, self.target, self.autotune)

    def render(self, kernels: tuple[Kernel, ...], fragments: Fragments) -> tuple[str, Grid]:
        scope, predicate = fragments.scope, fragments.predicate(kernels[0])
        products = [product_text(kernel, self.dtype, fragments) for kernel in kernels]
        if len(kernels) == 1:
            (kernel,) = kernels
            steps = {kernel.outer - 2: ROWS, kernel.outer - 1: COLUMNS}
            grid: Grid = tuple((scope.size(kernel.sizes[axis]), steps.get(axis, 1)) for axis in range(kernel.outer))
        else:
            grid = ((scope.size(sz.normal(sum(_count(kernel, scope.constants) for kernel in kernels))), 1),)
        text = templates.render(
            "triton/matmul.py.j2", scope=scope, predicate=predicate, products=products, widening=fragments.widening
        )
        return text, grid


def depth_axes(b: View, outer: int) -> tuple[list[sz.Size], list[Index], Index]:
    """Gives the sizes of the inner axes after so many outer ones, the coordinates of `b` along k, and k itself."""
    depths, rank = b.shape[1:-1], outer + b.rank - 2
    # The tile's depth is the dim that is densest in `b`, of those that fill the smallest tile.
    spacing = [sz.hint(stride) or math.inf for stride in b.index.strides[1:-1]]
    inner = sorted(range(len(depths)), key=lambda axis: (min(sz.hint(depths[axis]), _LEAST), -spacing[axis]))
    pieces = [Index.axis(outer + inner.index(axis), rank) for axis in range(len(depths))]
    return [depths[axis] for axis in inner], pieces, index.split([depths]).mapping[0].substitute(pieces, rank)


def product_kernel(parts: Sequence[Matmul], consumer: Kernel | None, when: Value | None) -> Kernel:
    """Returns the kernel that computes products of one matrix at the points where their consumer reads them."""
    first = parts[0]
    if consumer is None:
        whole = Access(first.out.buffer, first.out.dtype, first.out.index)
        own = tuple(Index.axis(axis, 3) for axis in range(3))
        placed: Placement | None = Placement(Kernel(first.out.shape, 3, (Store(whole, Load(whole)),)), own, 1, 2)
    else:
        placed = place(consumer, parts)
    assert placed, "a consumer is spliced in only if it can be placed"
    reader = placed.kernel

    tiled = (placed.rows, placed.columns)
    outer = [*(axis for axis in range(reader.rank) if axis not in tiled and reader.sizes[axis] != 1), *tiled]
    depths, pieces, depth = depth_axes(first.b, len(outer))
    sizes = (*(1 if axis is None else reader.sizes[axis] for axis in outer), *depths)
    rank, (m, n, k) = len(sizes), (len(outer) - 2, len(outer) - 1, len(sizes) - 1)
    mapping = [Index.axis(outer.index(axis) if axis in outer else -1, rank) for axis in range(reader.rank)]
    batch, row, column = (coordinate.substitute(mapping, rank) for coordinate in placed.coordinates)

    def spanned(value: Value, dims: tuple[int, int]) -> Value:
        return Load(spanning(value.access, sizes, dims)) if isinstance(value, Load) else value

    def result(part: Matmul) -> Value:
        a, b, at = part.a, part.b, (batch, *pieces, column)
        left = spanned(Load(Access(a.buffer, a.dtype, a.index.substitute((batch, row, depth), rank))), (m, k))
        right = spanned(Load(Access(b.buffer, b.dtype, b.index.substitute(at, rank))), (k, n))
        right = cast((part.prologue or IDENTITY).at(right, b.shape, at, rank), a.dtype)
        total = (part.epilogue or IDENTITY).at(Reduce("add", left * right), part.out.shape, (batch, row, column), rank)
        return cast(total, part.out.dtype)

    reader = reader.over(sizes, len(outer), mapping)
    results = {part.out.buffer: result(part) for part in parts}

    def supplied(value: Value) -> Value:
        if not isinstance(value, Load):
            return value
        buffer = value.access.buffer
        return results[buffer] if buffer in results else spanned(value, (m, n)) if buffer in reader.writes else value

    kernel = reader.rewrite(supplied)
    stores = tuple(store._replace(access=spanning(store.access, sizes, (m, n))) for store in kernel.stores)
    return replace(kernel, stores=stores).predicated(when)


class ProductText(NamedTuple):
    """The statements of one kernel's products, for the template."""

    tiles: str  # their number
    coordinates: str
    zeros: list[str]
    loops: list[str]
    trip: str
    epilogue: str


def product_text(kernel: Kernel, dtype: torch.dtype, fragments: Fragments) -> ProductText:
    scope, (m, n, k) = fragments.scope, (kernel.outer - 2, kernel.outer - 1, kernel.rank - 1)
    # Rows run fastest, so that programs which run together share the columns of a weight.
    coordinates, tiles = fragments.coordinates(
        {axis: kernel.sizes[axis] for axis in (*range(m), n, m)}, {m: ROWS, n: COLUMNS}
    )
    loops = [f"step{axis} in range({scope.size(kernel.sizes[axis])})" for axis in range(kernel.outer, k)]
    loops.append(f"start in range(0, {scope.size(kernel.sizes[k])}, {DEPTH})")
    trip = [f"i{axis} = step{axis}{fragments.widening}" for axis in range(kernel.outer, k)]
    trip.append(f"i{k} = start{fragments.widening} + tl.arange(0, {DEPTH})")

    totals: dict[Value, str] = {dot: f"acc{number}" for number, dot in enumerate(_dots(kernel))}
    trip.append(fragments.operand("left", kernel, next(iter(totals)).args[0].args[0], {m: ROWS, k: DEPTH}, dtype))
    for dot, total in totals.items():
        trip.append(fragments.operand(f"right_{total}", kernel, dot.args[0].args[1], {k: DEPTH, n: COLUMNS}, dtype))
        trip.append(f"{total} = {fragments.dot('left', f'right_{total}', dtype, total)}")
    zeros = [f"{total} = tl.zeros([{ROWS}, {COLUMNS}], {TYPES[STORAGE[dtype][0]][1]})" for total in totals.values()]
    epilogue = fragments.epilogue(kernel, totals, {m: ROWS, n: COLUMNS})
    return ProductText(tiles, coordinates, zeros, loops, "\n".join(trip), epilogue)


def _dots(kernel: Kernel) -> list[Reduce]:
    return [value for value in kernel.values if isinstance(value, Reduce)]


def _count(kernel: Kernel, constants: Constants) -> sz.Size:
    *loops, rows, columns = kernel.sizes[: kernel.outer]
    pairs = ((rows, constants[ROWS]), (columns, constants[COLUMNS]))
    return sz.product([*loops, *(sz.apply("floordiv", size + extent - 1, extent) for size, extent in pairs)])


def tiles_for(kernels: Sequence[Kernel], rows: int, dtype: torch.dtype, target: TritonTarget, autotune: bool) -> Tiles:
    """Gives the first tile, and under `autotune` those of its neighbours that fit the chip."""
    first = choose_tile(kernels, rows, dtype, target)
    dots = max(len(_dots(kernel)) for kernel in kernels)
    fitting = (one for one in neighbours(first) if _operands_fit(one, dots, dtype, target))
    return Tiles(first, tuple(one for one in fitting if autotune and one[DEPTH] >= _LEAST_DEPTH))


def choose_tile(kernels: Sequence[Kernel], rows: int, dtype: torch.dtype, target: TritonTarget) -> Constants:
    """Picks the largest tile that fits the chip and leaves no core without work."""
    unit, dots = target.matrix_unit, max(len(_dots(kernel)) for kernel in kernels)
    columns = max(sz.hint(kernel.sizes[kernel.outer - 1]) for kernel in kernels)
    tile = {ROWS: power_of_two(rows, _LEAST, unit.rows), COLUMNS: power_of_two(columns, _LEAST, unit.columns)}
    tile[DEPTH] = power_of_two(max(sz.hint(kernel.sizes[-1]) for kernel in kernels), _LEAST_DEPTH, unit.depth)
    results, operands = (max(_vector_tiles(kernel, inner) for kernel in kernels) for inner in (False, True))

    def shrink(*names: str) -> bool:
        least = {ROWS: _LEAST, COLUMNS: _LEAST_COLUMNS, DEPTH: _LEAST_DEPTH}
        if name := max((name for name in names if tile[name] > least[name]), key=tile.__getitem__, default=None):
            tile[name] //= 2
        return name is not None

    def busy() -> float:
        tiles = max(1, sum(sz.hint(_count(kernel, tile)) for kernel in kernels))
        return tiles / (sz.ceil_div(tiles, unit.cores) * unit.cores)

    while tile[ROWS] * tile[COLUMNS] * max(dots, results) * 4 > unit.result_bytes and shrink(COLUMNS, ROWS):
        pass
    while busy() < _BUSY and shrink(COLUMNS):
        pass
    while not _operands_fit(tile, dots, dtype, target) and (shrink(DEPTH) or shrink(COLUMNS, ROWS)):
        pass
    while tile[COLUMNS] * tile[DEPTH] * operands * 4 > unit.result_bytes and shrink(DEPTH, COLUMNS):
        pass
    warps = power_of_two(tile[ROWS] * tile[COLUMNS] * dots // _ELEMENTS_PER_WARP, 4, 8)
    return tile | ({WARPS: warps} if target.max_warps else {})


def _operands_fit(tile: Constants, dots: int, dtype: torch.dtype, target: TritonTarget) -> bool:
    return (tile[ROWS] + dots * tile[COLUMNS]) * tile[DEPTH] * dtype.itemsize <= target.matrix_unit.operand_bytes


def _vector_tiles(kernel: Kernel, inner: bool) -> int:
    """Estimates how many fp32 tiles the work on operands, or that on results, holds at once."""
    products = {dot.args[0] for dot in _dots(kernel)}
    values = [v for v in kernel.values if bool(kernel.axes_of[v] & kernel.inner_axes) == inner and v not in products]
    work = [value for value in values if value.args and not isinstance(value, Reduce)]
    if len(work) <= (0 if inner else 1):  # at most a rounding, which the matrix unit does as it stores
        return 0
    loads = sum(isinstance(value, Load) and len(kernel.axes_of[value]) > 1 for value in values)
    return 2 + loads + (0 if inner else len(kernel.stores)) + math.isqrt(len(work)) // 2
