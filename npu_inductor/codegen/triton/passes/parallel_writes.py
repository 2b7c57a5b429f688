"""Shares a scatter's stores among the cores, with the last write to each element still winning.

Stores whose order cannot matter need nothing more. For the rest, an integer atomic maximum first finds the last writer
of each destination, and then only those write. What must still go in order is shared out by destination.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from npu_inductor.codegen.triton.passes.atomics import has_atomic
from npu_inductor.codegen.triton.passes.narrow_indices import LIMIT
from npu_inductor.codegen.triton.passes.tiling import BUSY, SMALL_TILE, fills
from npu_inductor.codegen.triton.passes.variants import KernelVariant, Split, map_splits, map_variants
from npu_inductor.ir import sizes as sz
from npu_inductor.ir.buffers import Buffer
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.scalar_ops import I32, I64
from npu_inductor.ir.steps import Region, Step
from npu_inductor.ir.values import Access, Checked, Const, Load, Op, Position, Value, cast, op
from npu_inductor.passes.extents import all_of, at_most, within_bounds
from npu_inductor.targets.triton import TritonTarget

# Fewer writes than this, made one after another, take less time than two more launches.
MANY_WRITES = 64
_SECTOR = 32  # bytes; the least that a write to a place of its own moves
_GOLDEN = 40503  # 2^16 over the golden ratio, whose multiples spread evenly


def elect_writers(program: Program, target: TritonTarget) -> Program:
    """Makes steps of an election that has few enough cells to clear them all, which then shares another's launch."""
    names = (f"cells{number}" for number in itertools.count())
    idle_bytes = int(target.costs.kernel_us / 1e6 * target.costs.bytes_per_s)

    def elected(before: list[Step], step: Step) -> list[Step] | None:
        if type(step) is not Kernel or not step.collides or 0 in step.sizes:
            return None
        if _is_worth_electing(kernel := _loosened(step), target) is not True:
            return None
        winners, (clear, *others) = _election(kernel, next(names), target)
        if not sz.known_le(winners.span * I32.itemsize, idle_bytes + _SECTOR * sz.product(clear.sizes)):
            return None
        if before and (both := _also_clearing(before[0], kernel, winners)):
            return [both, *others]
        zeros = Store(Access(winners, I32, Index((1,))), Const(0, I32))
        empty = replace(kernel, stores=()).over(winners.shape, 1, [Index.constant(0, 1)] * kernel.rank)
        return [*before, replace(empty, stores=(zeros,)), *others]

    def elect_in(region: Region) -> Region:
        placed: list[Step] = []
        for step in region:
            placed[-1:] = elected(placed[-1:], step) or [*placed[-1:], step]
        return tuple(placed)

    return program.map_regions(elect_in)


def parallelize_writes(program: Program, target: TritonTarget) -> Program:
    names = (f"winners{number}" for number in itertools.count())

    def splits(split: Split) -> Iterator[Split]:
        kernel = split.launches[0][0].kernel
        if not kernel.collides:
            yield split
            return
        kernel = _loosened(kernel)
        wanted = _is_worth_electing(kernel, target)
        if wanted is not False:
            winners, kernels = _election(kernel, next(names), target)
            yield Split.of(kernels, wanted, [winners])
        if wanted is not True:
            yield Split.of([kernel])

    return map_splits(program, splits)


def share_destinations(program: Program, target: TritonTarget) -> Program:
    """Gives each destination of an ordered scatter to one program, which goes through all indices and takes its own."""

    def variants(variant: KernelVariant) -> list[KernelVariant]:
        kernel = variant.kernel
        if not kernel.collides:
            return [variant]
        if sz.known_le(sz.product(kernel.sizes[kernel.outer :]), MANY_WRITES - 1) or not (keys := _keys(kernel)):
            return [variant]
        apart = frozenset[int]().union(*(kernel.axes_of[key] for key in keys))
        least = {axis: max(1, within_bounds(kernel.sizes[axis], 1)) for axis in range(kernel.outer)}
        width = math.prod(size for axis, size in least.items() if axis not in apart)
        tiles = math.prod(least.values()) // width * max(1, width // SMALL_TILE)
        if tiles >= BUSY * target.cores:
            return [variant]
        slots = target.cores * target.programs_per_core
        owners = next(count for count in range(slots // tiles, slots + 1) if fills(count * tiles, target))
        return [variant._replace(kernel=_owned(kernel, owners))]

    return map_variants(program, variants)


def _keys(kernel: Kernel) -> list[Value]:
    """Lists the checked indices that all stores use. Stores that collide are alike in them."""
    first, *others = ([value for value, _ in store.access.gathers] for store in kernel.stores)
    return [key for key in first if isinstance(key, Checked) and all(key in gathers for gathers in others)]


def _owned(kernel: Kernel, owners: int) -> Kernel:
    """Adds a first axis of owners. A hash of the indices picks one, so that a crowded range is shared too."""
    rank = kernel.rank + 1
    kernel = kernel.over((owners, *kernel.sizes), kernel.outer + 1, [Index.axis(k, rank) for k in range(1, rank)])
    hashed: Value = Const(0, I32)
    for key in _keys(kernel):
        hashed = (hashed + cast(key, I32)) * _GOLDEN
    owns = op("shr", (hashed & 0xFFFF) * owners, 16).eq(Position(Index.axis(0, rank), I32))
    accesses = (store.access for store in kernel.stores)
    masked = (access._replace(mask=owns if access.mask is None else access.mask & owns) for access in accesses)
    return replace(kernel, stores=tuple(store._replace(access=new) for store, new in zip(kernel.stores, masked)))


def _loosened(kernel: Kernel) -> Kernel:
    """Makes outer the inner axes along which the order of stores cannot matter. The others keep their order."""
    axes = frozenset.intersection(*(_order_free(kernel, store) for store in kernel.stores))
    if not axes:
        return kernel
    order = [*range(kernel.outer), *sorted(axes), *sorted(kernel.inner_axes - axes)]
    mapping = [Index.axis(order.index(axis), kernel.rank) for axis in range(kernel.rank)]
    return kernel.over([kernel.sizes[axis] for axis in order], kernel.outer + len(axes), mapping).simplified()


def _order_free(kernel: Kernel, store: Store) -> frozenset[int]:
    """Finds the inner axes along which stores never collide, or collide only with the same value."""
    inner, gathers = kernel.inner_axes, [value for value, _ in store.access.gathers]
    if not store.combiner and not kernel.axes_of[store.value] & inner:
        return inner
    # A checked index stays within its own dim, so no other part of the address can make up for a difference in it.
    if store.access.index.axes & inner or not all(isinstance(value, Checked) for value in gathers):
        return frozenset()
    along = [(value.args[0], kernel.axes_of[value] & inner) for value in gathers]
    return frozenset(min(axes) for value, axes in along if len(axes) == 1 and _differs(kernel, value, min(axes)))


def _differs(kernel: Kernel, index: Value, axis: int) -> bool:
    """Tells whether an index takes another value at each point of an axis, as `start + arange(n)` does."""
    match index:
        case Op(name="where", args=(Op(name="lt", args=(raw, Const(value=0))), Op(name="add") as wrapped, kept)):
            size = wrapped.args[1]
            if not (raw is kept is wrapped.args[0] and isinstance(size, Const) and (step := _step(kernel, raw, axis))):
                return False
            # A negative index counts from the end, so two that lie a whole dim apart meet.
            extent = raw.index.extent(kernel.sizes) if isinstance(raw, Position) else None
            never_wraps = extent is not None and sz.known_le(0, extent[0])
            return never_wraps or sz.known_le(sz.normal(abs(step) * (kernel.sizes[axis] - 1) + 1), size.value)
    return bool(_step(kernel, index, axis))


def _step(kernel: Kernel, value: Value, axis: int) -> int | None:
    """Gives the constant by which an int64 value grows along an axis, if there is one."""
    if axis not in kernel.axes_of[value]:
        return 0
    step: sz.Scalar | None = None
    match value:
        case Position(index=index):
            step = index.strides[axis]
        case Op(name="add" | "sub" as name, args=(left, right)):
            first, second = _step(kernel, left, axis), _step(kernel, right, axis)
            if first is not None and second is not None:
                step = first + second if name == "add" else first - second
        case Op(name="mul", args=(term, Const(value=factor)) | (Const(value=factor), term)):
            step = (_step(kernel, term, axis) or 0) * factor or None
    return step if value.dtype == I64 and isinstance(step, int) and abs(step) <= LIMIT else None


def _is_worth_electing(kernel: Kernel, target: TritonTarget) -> sz.Scalar:
    """Tests whether there are many ordered writes, each too narrow to occupy the cores."""
    store, *others = kernel.stores
    if others or store.combiner or not store.access.gathers or not has_atomic(target, "maximum", I32):
        return False
    width, writes = sz.product(kernel.sizes[: kernel.outer]), sz.product(kernel.sizes[kernel.outer :])
    if sz.known_le(writes, MANY_WRITES - 1):
        return False
    return all_of([at_most(MANY_WRITES, writes), at_most(writes, LIMIT), at_most(width, target.cores * SMALL_TILE)])


def _election(kernel: Kernel, name: str, target: TritonTarget) -> tuple[Buffer, list[Kernel]]:
    """Makes cells and three kernels: one clears those that will be used, one elects their last writers, one writes.

    No launch reads what another program of the same launch writes, so the order of programs cannot matter.
    """
    (store,) = kernel.stores
    access = store.access
    # A whole row has one cell: the address without the outer axes that no index varies along.
    voting = kernel.inner_axes.union(*(kernel.axes_of[arg] for arg in access.args))
    strides = [stride if axis in voting else 0 for axis, stride in enumerate(access.index.strides)]
    steps = [stride for _, stride in access.gathers]
    used = [stride for stride in strides + steps if stride != 0]
    unit = next((unit for unit in used if all(sz.divide(stride, unit) is not None for stride in used)), 1)

    def in_cells(stride: sz.Size) -> sz.Size:
        return sz.divide(stride, unit) or 0

    span = access.buffer.span * max(1, access.buffer.dtype.itemsize // access.dtype.itemsize)
    count = sz.apply("floordiv", sz.apply("max", sz.normal(span), 0), sz.apply("max", unit, 1)) + 1
    winners = Buffer(name, I32, (sz.normal(count),), (1,), target.device)
    gathers = tuple((value, in_cells(stride)) for value, stride in access.gathers)
    cell = Access(winners, I32, Index(tuple(map(in_cells, strides))), gathers, access.mask)

    turn = Position(Index((0,) * kernel.outer + sz.contiguous_strides(kernel.sizes[kernel.outer :])), I32)
    voters = replace(kernel, sizes=tuple(size if axis in voting else 1 for axis, size in enumerate(kernel.sizes)))
    clear = replace(voters, outer=kernel.rank, stores=(Store(cell, Const(0, I32)),))
    elect = replace(voters, stores=(Store(cell, turn, "maximum"),))
    wins = Load(cell).eq(turn)
    only_winners = access._replace(mask=wins if access.mask is None else access.mask & wins)
    write = replace(kernel, outer=kernel.rank, stores=(store._replace(access=only_winners),))
    return winners, [piece.simplified() for piece in (clear, elect, write)]


def _also_clearing(before: Step, scatter: Kernel, winners: Buffer) -> Kernel | None:
    """Has the kernel that fills the destination clear the cells too, if each of its elements has one."""
    if type(before) is not Kernel or before.inner_axes or before.scatters or before.when is not scatter.when:
        return None
    written = scatter.stores[0].access
    destination = written.buffer
    if winners.span != destination.span + 1 or sz.product(before.sizes) != destination.span:
        return None
    for access in (store.access for store in before.stores if store.access.buffer is destination):
        if access.dtype == written.dtype == destination.dtype and len(access.index.axes) == before.rank:
            return replace(before, stores=(*before.stores, Store(Access(winners, I32, access.index), Const(0, I32))))
    return None
