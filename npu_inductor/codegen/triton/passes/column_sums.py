"""Has a kernel that sweeps rows also add up columns, so that a norm's backward reads its operands once.

Each program keeps sums of the rows that it visits, and a small second kernel adds those of all programs. The order of
all additions is fixed by the tile, so results repeat bit for bit.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from npu_inductor.codegen.triton.passes import tiling
from npu_inductor.ir import dependence
from npu_inductor.ir import sizes as sz
from npu_inductor.ir.buffers import Buffer
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.scalar_ops import FLOATS
from npu_inductor.ir.steps import Region, Resource, Step
from npu_inductor.ir.sweeps import schedule
from npu_inductor.ir.values import Access, Load, Reduce, Value, cast
from npu_inductor.passes.extents import ample
from npu_inductor.passes.fusion.align_loops import align
from npu_inductor.passes.fusion.merge import is_legal
from npu_inductor.targets.triton import TritonTarget

_REACH = 32  # steps
# Rows for each program. With the first its sums move less than a second pass, and with the other next to nothing.
_LEAST_ROWS, _AMPLE_ROWS = 4, 48


@dataclass(frozen=True, eq=False)
class SummingKernel(Kernel):
    """Runs as just so many programs. A store with a combiner sums, from zero, into its program's row of the buffer."""

    programs: sz.Size = 1

    @cached_property
    def scatters(self) -> bool:
        return False

    @cached_property
    def reads(self) -> frozenset[Buffer | sz.Symbol]:
        return frozenset(load.access.buffer for load in self.loads) | sz.symbols(self._scalars())


def fuse_column_sums(program: Program, target: TritonTarget) -> Program:
    names = (f"sums{number}" for number in itertools.count())
    is_barrier = dependence.barrier_test(program)
    read_once = {buffer for buffer, count in dependence.readers(program).items() if count == 1}

    def fuse_region(region: Region) -> Region:
        placed: list[Step] = []
        for step in region:
            placed.append(step)
            if not _reduces(step):
                continue
            for position in reversed(range(max(0, len(placed) - 1 - _REACH), len(placed) - 1)):
                other, *between, _ = placed[position:]
                if is_barrier(other):
                    break
                if _reduces(other) and (fused := _fused(other, step, read_once, names, target)):
                    if not any(dependence.conflict(one, step) for one in between):
                        placed[position:] = [*fused, *between]
                        break
                    if not any(dependence.conflict(other, one) for one in between):
                        placed[position:] = [*between, *fused]
                        break
        return tuple(placed)

    return program.map_regions(fuse_region)


def _reduces(step: Step) -> bool:
    if not isinstance(step, Kernel) or step.scans or step.reads & step.writes or not 0 < step.outer < step.rank:
        return False
    return 0 not in step.sizes and any(isinstance(value, Reduce) for value in step.values)


def _fused(
    first: Step, second: Step, read_once: set[Resource], names: Iterator[str], target: TritonTarget
) -> tuple[Kernel, Kernel] | None:
    """Returns a kernel that does the work of both but for the last additions, and one that does those."""
    assert isinstance(first, Kernel) and isinstance(second, Kernel)
    if first.when is not second.when or not second.writes.isdisjoint(first.reads | first.writes):
        return None
    for rows, columns in ((first, second), (second, first)):
        count = sz.product(rows.sizes[: rows.outer])
        if count != sz.product(columns.sizes[columns.outer :]) or ample(count) < _LEAST_ROWS * target.cores:
            continue
        if not _only_sums(columns) or not (shared := _shared(rows, columns)):
            continue
        waves = sz.apply("min", sz.apply("floordiv", count, _AMPLE_ROWS * target.cores), target.programs_per_core)
        programs = sz.apply("max", sz.apply("min", count, target.cores * sz.apply("max", waves, 1)), 1)
        terms, join = _in_two(columns, programs, names, target)
        if not (aligned := align(rows, terms, shared)) or not join.writes.isdisjoint(rows.reads):
            continue
        ahead, behind = aligned if rows is first else aligned[::-1]
        merged = _merged(ahead, behind, (read_once & behind.reads) - join.reads, programs)
        if merged and is_legal(merged, target) and tiling.holds_a_row(merged, target):
            return merged, join
    return None


def _only_sums(kernel: Kernel) -> bool:
    (sweep, *others) = schedule(kernel).sweeps
    are_sums = all(reduce.combiner == "add" and reduce.dtype in FLOATS for reduce in sweep.reduces)
    return type(kernel) is Kernel and are_sums and not others


def _shared(rows: Kernel, columns: Kernel) -> list[tuple[Index, Index]]:
    """Pairs the addresses at which both kernels walk the whole of one tensor."""
    ours, theirs = (
        [access for access in kernel.accesses if access.is_plain and len(access.index.axes) == kernel.rank]
        for kernel in (rows, columns)
    )
    return [(a.index, b.index) for a in ours for b in theirs if a.buffer is b.buffer]


def _in_two(kernel: Kernel, programs: sz.Size, names: Iterator[str], target: TritonTarget) -> tuple[Kernel, Kernel]:
    """Splits column sums into the terms that go to each program's sums, and the sum of those."""
    order, shape = schedule(kernel), (programs, *kernel.sizes[: kernel.outer])
    (sweep,), padding = order.sweeps, (0,) * (kernel.rank - kernel.outer)
    strides = sz.contiguous_strides(shape)
    stores, totals = list(sweep.stores), dict[Value, Value]()
    for reduce in sweep.reduces:
        sums = Buffer(next(names), reduce.dtype, shape, strides, target.device)
        stores.append(Store(Access(sums, sums.dtype, Index(strides[1:] + padding)), reduce.args[0], "add"))
        totals[reduce] = Reduce("add", Load(Access(sums, sums.dtype, Index((*strides[1:], strides[0], *padding[1:])))))
    join = replace(kernel, sizes=(*shape[1:], programs, *(1 for _ in padding[1:])), stores=tuple(order.stores))
    return replace(kernel, outer=kernel.rank, stores=tuple(stores)), join.substitute(totals).simplified()


def _merged(first: Kernel, second: Kernel, passing: set[Resource], programs: sz.Size) -> Kernel | None:
    """Joins two kernels over the same axes, if their sums run across the rows. What only passes is not stored."""
    stored = {store.access: store.value for store in first.stores if not store.combiner}
    passed = [load for load in second.loads if load.access.buffer in first.writes]
    if any(load.access not in stored for load in passed):
        return None
    second = second.substitute({load: cast(stored[load.access], load.access.dtype) for load in passed})
    stores = (*(one for one in first.stores if one.combiner or one.access.buffer not in passing), *second.stores)
    origins = tuple(dict.fromkeys(first.origins + second.origins))
    if any(store.combiner and store.access.index.axes != first.inner_axes for store in stores):
        return None
    merged = SummingKernel(first.sizes, first.outer, stores, origins, first.when, programs)
    return merged.simplified() if _reduces(merged) else None
