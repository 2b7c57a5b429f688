"""Fusion through buffers that are written in parts, as by `cat`, `stack` and `slice_scatter`.

The readers of such a buffer compute its parts themselves. If it must be stored, one kernel writes all the parts.
A kernel that reads across a seam is unrolled into equal chunks that each lie in one part, so that it has several stores
and no masks. Where there are no such chunks, it selects among the parts, each under a mask that is a range of one axis.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from npu_inductor.ir import dependence, index, nodes, sizes
from npu_inductor.ir.buffers import Buffer, View
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.scalar_ops import I32, I64
from npu_inductor.ir.sizes import Size
from npu_inductor.ir.steps import Region, Resource, Step
from npu_inductor.ir.values import Access, Load, Position, Value, cast, where
from npu_inductor.passes import Context
from npu_inductor.passes.extents import ample
from npu_inductor.passes.fusion.inline import evaluations, pays
from npu_inductor.passes.fusion.merge import is_legal
from npu_inductor.targets.base import Target

# Each store of an unrolled kernel holds tiles of its own on chip.
_MAX_STORES = 16
# Under masks every point does the arithmetic of every part.
_MAX_MASKED_PARTS, _MAX_MASKED_COST = 4, 40
# Elements; a mask on a shorter run of memory leaves most of a vector idle.
_MIN_MASKED_RUN = 16


class _Part(NamedTuple):
    start: Size
    kernel: Kernel  # of one store, with an axis for each dim of the view


class _Concatenation(NamedTuple):
    """A view of a whole buffer, and the parts that tile it in order along one dim."""

    view: View
    dim: int
    parts: tuple[_Part, ...]

    def owner(self, place: Index, extents: Sequence[Size]) -> _Part | None:
        """Finds the part that holds all the places along the dim, if one provably does."""
        if reach := place.extent(extents):
            for part in self.parts:
                if sizes.known_le(part.start, reach[0]):
                    if sizes.known_le(reach[1] + 1, part.start + part.kernel.sizes[self.dim]):
                        return part
        return None

    def moved(self, part: _Part, reader: Kernel, coordinates: Sequence[Index]) -> Kernel:
        """Returns a part's kernel over the axes of a reader, which give these coordinates in the buffer."""
        own = list(coordinates)
        own[self.dim] = own[self.dim]._replace(offset=sizes.normal(own[self.dim].offset - part.start))
        return part.kernel.over(reader.sizes, reader.outer, own)


def fuse_concatenations(program: Program, context: Context) -> Program:
    """Removes the buffers that are written in parts, or joins their writers, where that pays."""
    readers, is_barrier = dependence.readers(program), dependence.barrier_test(program)
    in_parts = {buffer for buffer, count in dependence.writers(program).items() if count > 1} - program.given
    if not in_parts:
        return program

    def fuse(region: Region) -> Region:
        fuser = _Fuser(region, readers, is_barrier, context.target)
        buffers = [made for made in fuser.writers if isinstance(made, Buffer) and made in in_parts]
        buffers.sort(key=lambda buffer: (fuser.writers[buffer][-1], buffer.name))
        # Unrolling goes from the last, as it leaves strided stores that are no parts. Masking goes from the first, as
        # it leaves masked loads that nothing can replace.
        for buffer in reversed(buffers):
            fuser.fuse(buffer, masks=False)
        for buffer in buffers:
            fuser.fuse(buffer, masks=True)
        return tuple(fuser.steps.values())

    return program.map_regions(fuse)


class _Fuser:
    """Holds a region's steps by their first positions, and the positions of each resource's readers and writers."""

    def __init__(
        self, region: Region, readers: Counter[Resource], is_barrier: Callable[[Step], bool], target: Target
    ) -> None:
        self.steps, self.is_barrier, self.target = dict(enumerate(region)), is_barrier, target
        self.readers: dict[Resource, set[int]] = defaultdict(set)
        self.writers: dict[Resource, list[int]] = defaultdict(list)
        for position, step in self.steps.items():
            for read in step.reads:
                self.readers[read].add(position)
            for made in step.writes:
                self.writers[made].append(position)
        self.read_elsewhere = {made for made in self.writers if readers[made] != len(self.readers[made])}

    def fuse(self, buffer: Buffer, masks: bool) -> None:
        writers = {k: self.steps[k] for k in self.writers[buffer] if k in self.steps}
        readers = {k: self.steps[k] for k in sorted(self.readers[buffer]) if k in self.steps}
        if len(writers) < 2 or any(k <= max(writers) for k in readers):
            return
        kernels = [step for step in writers.values() if isinstance(step, Kernel) and step.writes == {buffer}]
        if len(kernels) < len(writers) or not (whole := _recognise(buffer, kernels)):
            return
        fused = self._into_readers(whole, readers, masks)
        if not (fused and self._can_sink(writers, max(fused))):
            fused = self._into_one(whole, max(writers), masks)
        if fused and self._can_sink(writers, max(fused)):
            for position in writers.keys() - fused.keys():
                del self.steps[position]
            for position, kernel in fused.items():
                self.steps[position] = kernel
                for read in kernel.reads:
                    self.readers[read].add(position)

    def _can_sink(self, writers: dict[int, Step], end: int) -> bool:
        """Tells whether each writer would compute the same at a later position."""
        return not any(
            (self.is_barrier(step) and not isinstance(step, nodes.Assert)) or not step.writes.isdisjoint(writer.reads)
            for start, writer in writers.items()
            for step in filter(None, map(self.steps.get, range(start + 1, end)))
        )

    def _into_readers(self, whole: _Concatenation, readers: dict[int, Step], masks: bool) -> dict[int, Kernel]:
        """Returns the readers with the parts inlined, if all can take them, so that the buffer is no longer needed."""
        kernels = {k: step for k, step in readers.items() if isinstance(step, Kernel)}
        if whole.view.buffer in self.read_elsewhere or len(kernels) < len(readers):
            return {}
        demand = sum(evaluations(kernel, load) for kernel in kernels.values() for load in _loads(kernel, whole))
        points = ample(whole.view.numel)
        for _, part in whole.parts:
            if not pays(part, demand * ample(sizes.product(part.sizes)) // max(points, 1), False):
                return {}
        fused = {}
        for position, kernel in kernels.items():
            if not (inlined := _inline(whole, kernel, masks)) or not is_legal(inlined, self.target):
                return {}
            fused[position] = inlined
        return fused

    def _into_one(self, whole: _Concatenation, position: int, masks: bool) -> dict[int, Kernel]:
        """Returns one kernel that writes all the parts, if that saves a launch or reads memory only once."""
        sources = Counter(read for _, part in whole.parts for read in part.reads if isinstance(read, Buffer))
        shares_reads = max(sources.values(), default=0) > 1
        if not (shares_reads or (self.target.launch_bound and not masks)):
            return {}
        view = whole.view
        access = Access(view.buffer, view.dtype, view.index)
        joined = _inline(whole, Kernel(view.shape, view.rank, (Store(access, Load(access)),)), masks)
        return {position: joined} if joined and is_legal(joined, self.target) else {}


def _recognise(buffer: Buffer, writers: Sequence[Kernel]) -> _Concatenation | None:
    """Finds the dim along which the writers tile a buffer, or along which the second overwrites part of the first."""
    stores = [replace(kernel, stores=(store,)) for kernel in writers for store in kernel.stores]
    if len(stores) > _MAX_STORES or any(k.inner_axes or k.scatters or k.when is not None for k in stores):
        return None
    # A reader may skip a part, whose checks must still run.
    if any(kernel.checks or kernel.stores[0].access.dtype != buffer.dtype for kernel in stores):
        return None
    # A part may have an axis within the last dim, such as the pairs of an interleaved rotary.
    views, last = [buffer.whole], len(buffer.shape) - 1
    for run in dict.fromkeys(kernel.sizes[-1] for kernel in stores if kernel.sizes and buffer.shape):
        if isinstance(run, int) and run > 1 and (count := sizes.divide(buffer.shape[last], run)):
            views.append(buffer.whole.unflatten(last, count, run))
    return next(filter(None, (_tiled(view, stores) for view in views)), None)


def _tiled(view: View, stores: Sequence[Kernel]) -> _Concatenation | None:
    for dim, size in enumerate(view.shape):
        parts = [part for kernel in stores if (part := _as_part(view, dim, kernel))]
        if size == 1 or len(parts) < len(stores):
            continue
        if len(parts) == 2 and (parts[0].start, parts[0].kernel.sizes[dim]) == (0, size):
            parts = _around(parts[0].kernel, parts[1], dim)
        by_start, ordered, end = {part.start: part for part in parts}, [], 0
        while part := by_start.pop(end, None):
            ordered.append(part)
            end = sizes.normal(end + part.kernel.sizes[dim])
        if end == size and len(ordered) == len(parts) > 1:
            return _Concatenation(view, dim, tuple(ordered))
    return None


def _as_part(whole: View, dim: int, kernel: Kernel) -> _Part | None:
    """Returns the kernel as a part, if it writes exactly a range of one dim."""
    written = kernel.stores[0].access.index
    across = sizes.product(size for k, size in enumerate(whole.shape) if k != dim)
    start, length = sizes.divide(written.offset, whole.strides[dim]), sizes.divide(sizes.product(kernel.sizes), across)
    if start is None or length is None:
        return None
    view = whole.narrow(dim, start, length)
    solution = index.solve(written, kernel.sizes, view.index, view.shape)
    if solution is None or solution[0].sizes != view.shape:
        return None
    return _Part(start, kernel.over(view.shape, view.rank, solution[1]))


def _around(background: Kernel, part: _Part, dim: int) -> list[_Part]:
    """Returns a part between what is left of the kernel that it overwrites."""
    end = sizes.normal(part.start + part.kernel.sizes[dim])
    before = _Part(0, _narrowed(background, dim, 0, part.start))
    after = _Part(end, _narrowed(background, dim, end, sizes.normal(background.sizes[dim] - end)))
    return [each for each in (before, part, after) if each.kernel.sizes[dim] != 0]


def _narrowed(kernel: Kernel, axis: int, start: Size, length: Size) -> Kernel:
    mapping = [Index.axis(k, kernel.rank) for k in range(kernel.rank)]
    mapping[axis] = Index.constant(start, kernel.rank) if length == 1 else mapping[axis]._replace(offset=start)
    return kernel.over((*kernel.sizes[:axis], length, *kernel.sizes[axis + 1 :]), kernel.outer, mapping)


def _loads(kernel: Kernel, whole: _Concatenation) -> list[Load]:
    return [load for load in kernel.loads if load.access.buffer is whole.view.buffer]


def _inline(whole: _Concatenation, reader: Kernel, masks: bool) -> Kernel | None:
    """Returns the reader with all its loads of the buffer replaced by what the parts compute."""
    view = whole.view
    while loads := _loads(reader, whole):
        access = loads[0].access
        solution = index.solve(view.index, view.shape, access.index, reader.sizes)
        if solution is None or not access.is_plain or access.dtype != view.dtype:
            return None
        domain, coordinates = solution
        outer = sum(len(image.axes) for image in domain.mapping[: reader.outer])
        if reader.scans and len(domain.sizes) - outer > 1:
            return None
        reader, place = reader.over(domain.sizes, outer, domain.mapping), coordinates[whole.dim]
        load = Load(access._replace(index=access.index.substitute(domain.mapping, reader.rank)))
        if part := whole.owner(place, reader.sizes):
            value = whole.moved(part, reader, coordinates).stores[0].value
        elif not masks and (unrolled := _unrolled(whole, reader, place)):
            reader = unrolled
            continue
        elif masks and _suits_masks(whole, place):
            value = _selected(whole, reader, coordinates)
        else:
            return None
        reader = reader.substitute({load: cast(value, view.dtype)})
    origins = [origin for _, part in whole.parts for origin in part.origins]
    return replace(reader, origins=tuple(dict.fromkeys([*origins, *reader.origins]))).simplified()


def _unrolled(whole: _Concatenation, reader: Kernel, place: Index) -> Kernel | None:
    """Cuts the axis that crosses the seams into the fewest equal chunks that cross none, and does all at each point."""
    # A reduction would be left with fewer rows for the cores to share, and a scatter with more stores to order.
    if reader.inner_axes or not place.axes:
        return None
    axis = index.by_stride(place)[0]
    for count in range(2, _MAX_STORES // len(reader.stores) + 1):
        if (length := sizes.divide(reader.sizes[axis], count)) is None:
            continue
        extents = (*reader.sizes[:axis], length, *reader.sizes[axis + 1 :])
        starts = [sizes.normal(k * length) for k in range(count)]
        places = (place._replace(offset=sizes.normal(place.offset + start * place.strides[axis])) for start in starts)
        if all(whole.owner(each, extents) for each in places):
            chunks = [_narrowed(reader, axis, start, length) for start in starts]
            return replace(chunks[0], stores=tuple(store for chunk in chunks for store in chunk.stores))
    return None


def _suits_masks(whole: _Concatenation, place: Index) -> bool:
    """Tells whether selecting among the parts is cheap, and harmless at the points that lie outside each."""
    kernels = [part.kernel for part in whole.parts]
    accesses = [load.access for kernel in kernels for load in kernel.loads]
    contiguous = index.by_stride(whole.view.index)[-1]
    return (
        [place.strides[axis] for axis in place.axes] == [1]
        # A transposing load needs tiles across rows, which would keep a reader's row from staying on chip.
        and all(access.index.strides[contiguous] in (0, 1) for access in accesses)
        and ample(whole.view.shape[whole.dim] * whole.view.strides[whole.dim]) >= _MIN_MASKED_RUN
        and len(kernels) <= _MAX_MASKED_PARTS
        and sum(kernel.cost for kernel in kernels) <= _MAX_MASKED_COST
        and not any(access.gathers for access in accesses)
        # With DMA, a lane that is masked off may read its buffer's first element instead.
        and all(sizes.known_le(1, size) for access in accesses for size in access.buffer.shape)
    )


def _selected(whole: _Concatenation, reader: Kernel, coordinates: Sequence[Index]) -> Value:
    """Computes every part, each loading only within its own range, and selects the one that holds the point."""
    fits = sizes.bounds(whole.view.shape[whole.dim])[1] < 2**30
    place = Position(coordinates[whole.dim], I32 if fits else I64)

    def within(part: _Part) -> tuple[Value, Value]:
        above, below = place >= part.start, place < sizes.normal(part.start + part.kernel.sizes[whole.dim])
        inside = below if part is whole.parts[0] else above if part is whole.parts[-1] else above & below

        def masked(value: Value) -> Value:
            if not isinstance(value, Load):
                return value
            mask = value.access.mask
            return Load(value.access._replace(mask=inside if mask is None else inside & mask))

        return below, whole.moved(part, reader, coordinates).rewrite(masked).stores[0].value

    *others, (_, result) = map(within, whole.parts)
    for below, value in reversed(others):
        result = where(below, value, result)
    return result
