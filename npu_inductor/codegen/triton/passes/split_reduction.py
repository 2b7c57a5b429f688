"""Shares long reductions among the cores when there are too few rows to keep them busy.

Programs cannot wait for each other, so each sweep becomes two kernels: one reduces parts of a row, and the next joins
the parts. The order of all additions is fixed, so results repeat bit for bit.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from npu_inductor.codegen.triton.passes.summaries import summaries_in, summarise
from npu_inductor.codegen.triton.passes.tiling import BUSY, fills
from npu_inductor.codegen.triton.passes.variants import Split, map_splits
from npu_inductor.ir import sizes as sz
from npu_inductor.ir.buffers import Buffer
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.scalar_ops import identity
from npu_inductor.ir.sweeps import schedule
from npu_inductor.ir.values import Access, Checked, Const, Load, Position, Reduce, Value, where
from npu_inductor.passes.extents import all_of, at_most, within_bounds
from npu_inductor.targets.triton import TritonTarget

_WORTH_SPLITTING = 1 << 15  # elements that one core would go through
_WORTH_BALANCING = 1 << 17  # the same, where cores are idle only during the last rows
_LEAST_PART, _MORE_PARTS = 1 << 12, 8
_COLUMNS = 32  # neighbours in memory that are worth no more than one core


class _Cut(NamedTuple):
    wanted: sz.Scalar  # whether it is for the sizes of a call
    kernel: Kernel  # with the bounds that those sizes obey
    axis: int
    parts: int


def split_reductions(program: Program, target: TritonTarget) -> Program:
    names = (f"partial{number}" for number in itertools.count())

    def splits(whole: Split) -> Iterator[Split]:
        ((variant,),) = whole.launches
        kernel = summarise(variant.kernel, target) if variant.may_summarise else variant.kernel
        for cut in _cuts(kernel, target):
            yield _split(cut, target, names)
            if cut.wanted is True:
                return
        yield whole

    return map_splits(program, splits)


def _split(cut: _Cut, target: TritonTarget, names: Iterator[str]) -> Split:
    wanted, kernel, axis, parts = cut
    rows, order = kernel.sizes[: kernel.outer], schedule(kernel)
    kernels: list[Kernel] = []
    scratch: list[Buffer] = []
    known: dict[Value, Value] = {}

    def new_scratch(value: Value, shape: tuple[sz.Size, ...]) -> Buffer:
        scratch.append(Buffer(next(names), value.dtype, shape, sz.contiguous_strides(shape), target.device))
        return scratch[-1]

    def with_stores(stores: Sequence[Store], outer: int = kernel.outer) -> Kernel:
        return _substituted(replace(kernel, stores=tuple(stores), outer=outer), known)

    reducing = [sweep for sweep in order.sweeps if sweep.reduces]
    # Parts of equal length do their sweep's stores too. Others would need a mask.
    is_even = sz.divide(kernel.sizes[axis], parts) is not None
    along = [store for sweep in order.sweeps if not (is_even and sweep.reduces) for store in sweep.stores]
    inner_zeros = (0,) * (kernel.rank - kernel.outer)
    for sweep in reducing:
        reduces, is_last = sweep.reduces, sweep is reducing[-1]
        partials = [new_scratch(reduce, (parts, *rows)) for reduce in reduces]
        # Row-major over the outer axes, and then the part, which the join reads as its first inner axis.
        places = [Access(b, b.dtype, Index((*b.strides[1:], b.strides[0], *inner_zeros[1:]))) for b in partials]
        whole = with_stores([*map(Store, places, reduces), *(store for store in sweep.stores if store not in along)])
        kernels.append(_in_parts(whole, axis, parts, partials))

        known |= _joined(kernel, dict(zip(reduces, map(Load, places))))
        stores = list(order.stores) if is_last else []
        results: dict[Value, Value] = {}
        if along or not is_last:
            for reduce in reduces:
                total = new_scratch(reduce, rows)
                stores.append(Store(Access(total, total.dtype, Index(total.strides + inner_zeros)), reduce))
                results[reduce] = Load(stores[-1].access)
        kernels.append(replace(with_stores(stores), sizes=(*rows, parts, *(1 for _ in inner_zeros[1:]))))
        known |= results
    if along:
        kernels.append(with_stores(along, kernel.rank))
    return Split.of((piece.simplified() for piece in kernels), wanted, scratch)


def _joined(kernel: Kernel, parts: dict[Reduce, Load]) -> dict[Value, Value]:
    """Gives each reduction of a whole row, from those of its parts."""
    joined: dict[Value, Value] = {reduce: Reduce(reduce.combiner, part) for reduce, part in parts.items()}
    for summary in summaries_in(kernel, list(parts)):
        joined.update(zip(summary.fields, summary.of_parts([parts[field] for field in summary.fields])))
    return joined


def _cuts(kernel: Kernel, target: TritonTarget) -> Iterator[_Cut]:
    """Yields each cut of a simplified kernel that is worth making at some sizes."""
    reduces = any(isinstance(value, Reduce) for value in kernel.values)
    if not reduces or kernel.scans or any(store.scatters for store in kernel.stores) or kernel.reads & kernel.writes:
        return
    sizes, inner = kernel.sizes, sorted(kernel.inner_axes)
    rows, length = sz.product(sizes[: kernel.outer]), sz.product(sizes[kernel.outer :])
    largest = max(kernel.accesses, key=kernel.footprint)
    columns = [sizes[axis] for axis in range(kernel.outer) if largest.index.strides[axis] == 1]
    together = sz.apply(
        "max", 1, functools.reduce(functools.partial(sz.apply, "min"), columns, _COLUMNS if columns else 1)
    )
    most_together = within_bounds(together, _COLUMNS)
    most_work = within_bounds(length, target.cores * _WORTH_SPLITTING) * most_together
    least_busy = max(1, within_bounds(rows, 1) // most_together)
    too_many = math.ceil(target.cores * BUSY)
    if sz.is_static(rows) and sz.known_le(_WORTH_BALANCING, length * together) and not fills(least_busy, target):
        too_many = least_busy + 1
    if most_work < _WORTH_SPLITTING or least_busy >= too_many:
        return
    wanted = all_of([at_most(_WORTH_SPLITTING, length * together), at_most(rows + 1, too_many * together)])
    # The bound tells tiling that the rows are few.
    few = tuple(sz.apply("min", size, too_many * most_together) for size in sizes[: kernel.outer])
    bounded = replace(kernel, sizes=few + sizes[kernel.outer :])

    # The longest axis is cut. A call says which that is, unless a static one is long enough anyway.
    dynamic = list({sizes[axis]: axis for axis in reversed(inner) if not sz.is_static(sizes[axis])}.values())
    static = max((axis for axis in inner if sz.is_static(sizes[axis])), key=sizes.__getitem__, default=None)
    axes = [static] if static is not None and (not dynamic or sizes[static] >= 8 * target.cores) else dynamic
    for place, axis in enumerate(axes):
        most = most_work // _LEAST_PART
        parts = _parts(sizes[axis], least_busy, min(most, within_bounds(sizes[axis], target.cores)), target)
        if parts > 1:
            longest = (at_most(sizes[other], sizes[axis]) for other in axes[place + 1 :])
            yield _Cut(all_of([wanted, *longest]), bounded, axis, parts)


def _parts(size: sz.Size, rows: int, most: int, target: TritonTarget) -> int:
    """Chooses a number of parts near one for each program. Parts of equal length need no mask."""
    ideal = min(most, max(2, target.cores * target.programs_per_core // rows))
    near = range(max(1, ideal * 3 // 4), min(most, ideal + _MORE_PARTS) + 1)
    return min(near, key=lambda n: (not fills(rows * n, target), sz.divide(size, n) is None, abs(n - ideal)))


def _substituted(kernel: Kernel, known: dict[Value, Value]) -> Kernel:
    new: dict[Value, Value] = {}
    for value in kernel.values:
        new[value] = known[value] if value in known else value.rebuild([new[arg] for arg in value.args])
    stores = (
        Store(access.rebuild([new[arg] for arg in access.args]), new[value]) for access, value, _ in kernel.stores
    )
    return replace(kernel, stores=tuple(stores))


def _in_parts(kernel: Kernel, axis: int, parts: int, partials: Sequence[Buffer]) -> Kernel:
    """Cuts an inner axis into a new first axis and a rest. The first stores go to their part's own row."""
    size, rank = kernel.sizes[axis], kernel.rank + 1
    length = sz.apply("floordiv", size + parts - 1, parts)
    mapping = [Index.axis(k + 1, rank) for k in range(kernel.rank)]
    mapping[axis] = Index((length, *mapping[axis].strides[1:]))
    sizes = (parts, *kernel.sizes[:axis], length, *kernel.sizes[axis + 1 :])
    cut = kernel.over(sizes, kernel.outer + 1, mapping)
    if sz.normal(length * parts) != size:
        cut = _masked(cut, axis + 1, Position(mapping[axis]) < Const(size, Position(mapping[axis]).dtype))
    padding = (0,) * (kernel.rank - kernel.outer)
    places = (Access(buffer, buffer.dtype, Index(buffer.strides + padding)) for buffer in partials)
    redirected = [Store(place, store.value) for place, store in zip(places, cut.stores)]
    return replace(cut, stores=(*redirected, *cut.stores[len(partials) :]))


def _masked(kernel: Kernel, axis: int, inside: Value) -> Kernel:
    """Masks a kernel, so that nothing along the axis is loaded, checked or added where `inside` fails."""
    new: dict[Value, Value] = {}
    for value in kernel.values:
        made = value.rebuild([new[arg] for arg in value.args])
        if isinstance(made, Reduce):
            made = Reduce(made.combiner, where(inside, made.args[0], identity(made.combiner, made.dtype)))
        elif isinstance(made, Load) and axis in kernel.axes_of[value]:
            made = Load(made.access._replace(mask=inside if made.access.mask is None else made.access.mask & inside))
        elif isinstance(made, Checked) and axis in kernel.axes_of[value]:
            checked, holds, harmless = made.args
            made = Checked(where(inside, checked, harmless), holds | ~inside, harmless, made.fault)
        new[value] = made
    return replace(kernel, stores=tuple(store._replace(value=new[store.value]) for store in kernel.stores))
