"""Chooses a kernel's tile: which axes are dims of it, in what order, and how long each is.

The other axes are scalar loops. Each choice of dims gets the largest tile that fits the on-chip buffer while leaving
work for every core, and the choice with the least estimated time wins. A kernel with dynamic sizes gets further tiles
for sizes far from its example's, and a call makes the same estimate to choose among them.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from npu_inductor.codegen.triton.passes.access_patterns import Transfer, access_patterns, ownership
from npu_inductor.codegen.triton.passes.buffer_estimate import BufferEstimate
from npu_inductor.ir import sizes as sz
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.scalar_ops import OPS
from npu_inductor.ir.sweeps import is_taken_each_trip, schedule
from npu_inductor.ir.values import Op
from npu_inductor.passes.extents import within_bounds
from npu_inductor.plan.expressions import Expr
from npu_inductor.targets.triton import TritonTarget

_MAX_DIMS = 3
_MAX_CHOICES = 6  # axes that are considered as dims
BUSY = 0.9  # the share of the cores that is enough
SMALL_TILE = 2048  # elements; a smaller tile is not worth another core
_LEAST_BALANCED_TILE = 256  # elements; one warp's
_DYNAMIC_TILE = 4096  # elements; room for sizes that turn out larger than the first call's
_SHORTEST_DYNAMIC, _SHORTEST_DYNAMIC_ROW = 8, 128
_ROW_STEP = 512
_WINDOW = 64  # elements
_IN_FLIGHT = 8  # transfers in one direction that a core has events to wait for
_MANY_TRIPS = 1024
# The shapes that alternatives are sought for: the points in all, and the length of the dynamic axes that are short.
_PROBES = ((1 << 26, 1000), (1 << 26, 100), (1 << 26, 4), (1 << 17, 4))
_LEAST_GAIN = 2  # in time or in busy cores; less is not worth another build on the device

# Relative costs. They rank tilings, and are not times.
_PER_PROGRAM, _PER_TRIP, _PER_BURST, _PER_SCALAR_ACCESS, _BYTES_PER_UNIT, _LANES = 100, 400, 4, 40, 32, 64
_PER_JOIN, _THREADS = 80, 128


@dataclass(frozen=True)
class Tiling:
    extents: dict[int, int]  # of each dim by its axis, outermost first
    whole: frozenset[int]  # dims that span their axis, so that there is no loop over it
    buffer_bytes: int
    unrolling: int = 1  # of the loop over tiles; each copy of its body has buffers of its own

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(self.extents)


class Time(NamedTuple):
    at_example: float
    at_call: Expr


def choose(kernel: Kernel, target: TritonTarget, any_size: bool = False, adjustable: bool = False) -> Tiling:
    """Chooses the best tile at the example's sizes.

    With `any_size`, no dim spans a dynamic axis. With `adjustable` none spans any, so that all may shrink.
    """
    search = _Search(kernel, target, any_size or adjustable, adjustable)
    return search.unrolled(search.grown(search.balanced(search.best())))


def fills(programs: int, target: TritonTarget) -> bool:
    """Tells whether so many equal tasks keep the cores busy until the last is done."""
    return programs >= BUSY * target.cores * math.ceil(programs / target.cores)


def holds_a_row(kernel: Kernel, target: TritonTarget) -> bool:
    """Tells whether the rows are contiguous, and one of the example's fits on chip."""
    return _Search(kernel, target).one_row() is not None


def alternatives(kernel: Kernel, target: TritonTarget, given: Sequence[Tiling]) -> list[Tiling]:
    """Gives further tilings, for the sizes at which all of those given would be far from the best."""
    search, probes = _Search(kernel, target), _probes(kernel)
    ideals = [search.at(probe).best() for probe in probes]

    def shortfalls(tiling: Tiling) -> list[float]:
        """Gives, for each probe, how many times it is slower than the best, or leaves more cores idle."""
        found = []
        for probe, ideal in zip(probes, ideals):
            slower = search.at(probe).time(tiling) / search.time(ideal)
            found.append(max(slower, search.busy(ideal) / search.busy(tiling)) if slower > 1 else 1)
        return found

    def excess(ratios: Iterable[float]) -> float:
        return sum(math.log(ratio) for ratio in ratios if ratio >= _LEAST_GAIN)

    offers = [(ideal, shortfalls(ideal)) for ideal in ideals if ideal.buffer_bytes <= target.most_bytes]
    left, chosen = [min(ratios) for ratios in zip(*map(shortfalls, given))], []
    while offers and excess(left):
        tiling, ratios = offers.pop(min(range(len(offers)), key=lambda k: excess(map(min, left, offers[k][1]))))
        if excess(map(min, left, ratios)) < excess(left):
            left = list(map(min, left, ratios))
            chosen.append(search.unrolled(tiling))
    return chosen


def _probes(kernel: Kernel) -> list[list[int]]:
    """Gives sizes that mark out what a call may bring: all dynamic axes long, all but one, or only one."""
    free = list(dict.fromkeys(size for size in kernel.sizes if not sz.is_static(size)))
    groups = [free, *([size] for size in free), *([other for other in free if other != size] for size in free)]
    probes = []
    for (points, short), long in itertools.product(_PROBES, filter(None, groups)):
        rest = math.prod(max(1, within_bounds(size, short)) for size in kernel.sizes if size not in long)
        length = max(short, round((points / rest) ** (1 / sum(size in long for size in kernel.sizes))))
        probe = [max(1, within_bounds(size, length if size in long else short)) for size in kernel.sizes]
        probes += [] if probe in probes else [probe]
    return probes


def times(kernel: Kernel, target: TritonTarget, tilings: Sequence[Tiling]) -> list[Time]:
    """Gives each tiling's estimated time at the example's sizes, and as an expression in those of a call."""
    search = _Search(kernel, target)

    def ceiling(count: Expr, step: int) -> Expr:
        if isinstance(count, int):
            return sz.ceil_div(count, step)
        return count if step == 1 else ("floordiv", ("add", count, step - 1), step)

    def trips(tiling: Tiling, axes: range) -> Expr:
        counts = [ceiling(sz.to_plain(kernel.sizes[axis]), tiling.extents.get(axis, 1)) for axis in axes]
        return functools.reduce(lambda a, b: ("mul", a, b), [count for count in counts if count != 1] or [1])

    def at_call(tiling: Tiling) -> Expr:
        tiles, inner = trips(tiling, range(kernel.outer)), trips(tiling, range(kernel.outer, kernel.rank))
        working = ("mul", ("mul", ceiling(tiles, search.slots), inner), round(search.trip(tiling)[1]))
        return ("add", ("mul", ("min", tiles, search.slots), search.per_program), working)

    return [Time(search.time(tiling), at_call(tiling)) for tiling in tilings]


class _Search:
    def __init__(self, kernel: Kernel, target: TritonTarget, any_size: bool = False, adjustable: bool = False) -> None:
        self.patterns = list(access_patterns(kernel).values())
        wide = [pattern for pattern in self.patterns if len(pattern.access.index.axes) > 1]
        transposes = len({pattern.strides.index(1) for pattern in wide if 1 in pattern.strides}) > 1
        if not (kernel.inner_axes or transposes):
            target = replace(target, max_tile=min(target.max_tile, target.max_streaming_tile))
        self.kernel, self.target = kernel, target
        self.slots = target.cores * target.programs_per_core
        self.per_program = _PER_PROGRAM // (target.programs_per_core**2 * target.trips)
        self.estimate = BufferEstimate(kernel, self.patterns, target)
        self.sweeps = len(schedule(kernel).sweeps)
        self.sizes = [max(1 if sz.is_static(size) else _SHORTEST_DYNAMIC, sz.hint(size)) for size in kernel.sizes]
        self.dynamic = {axis for axis, size in enumerate(kernel.sizes) if not sz.is_static(size)}
        self.spannable = set() if adjustable else {axis for axis in range(kernel.rank) if axis not in self.dynamic}
        # Sums across the rows stay on chip only beside a whole row.
        self.wants_rows = self.sweeps > 1 or (not kernel.scatters and any(store.combiner for store in kernel.stores))
        if self.wants_rows and not any_size:
            self.spannable |= kernel.inner_axes
        # Stores that may collide are made one after another.
        # A program skips those that it does not own, one at a time.
        scalar = kernel.axes_of[owns] if (owns := ownership(kernel)) else frozenset()
        axes = range(kernel.outer if kernel.collides else kernel.rank)
        self.tileable = [axis for axis in axes if kernel.sizes[axis] not in (0, 1) and axis not in scalar]
        if not target.has_dma:
            self.tileable = self._around_windows() or self.tileable
        self.joins = sum(is_taken_each_trip(kernel, value) for value in kernel.values)

    def _around_windows(self) -> list[int]:
        """Lists the axes worth tiling if the inner ones are a small sliding window, as in pooling.

        A thread then goes through its own window, and finds in the cache what its neighbours have loaded.
        """
        kernel, sizes, outer = self.kernel, self.sizes, range(self.kernel.outer)
        if kernel.scatters or self.dynamic & kernel.inner_axes or math.prod(sizes[kernel.outer :]) > _WINDOW:
            return []
        strides = max(self.patterns, key=lambda pattern: kernel.footprint(pattern.access)).strides
        sliding = [
            k for k in outer if any(0 < strides[j] <= strides[k] < strides[j] * sizes[j] for j in kernel.inner_axes)
        ]
        image = [k for k in outer if k in sliding or strides[k] == 1]
        is_enough = self.dynamic.isdisjoint(image) and math.prod(sizes[k] for k in image) >= SMALL_TILE
        return [k for k in self.tileable if sliding and k in (image if is_enough else outer)]

    def at(self, sizes: list[int]) -> "_Search":
        """Moves the search to other sizes."""
        self.sizes = sizes
        return self

    def best(self) -> Tiling:
        """Gives the fastest tiling by the estimate, unless that reads a row again which could stay on chip."""
        found = min(self.tilings(), key=self.rank)
        is_read_again = self.wants_rows and not self.kernel.inner_axes <= found.whole
        return (is_read_again and self.one_row()) or found

    def one_row(self) -> Tiling | None:
        """Gives the tile that spans the inner axes and no other, if the row is contiguous and there is room for it."""
        inner = self.kernel.inner_axes
        largest = max(self.patterns, key=lambda pattern: self.kernel.footprint(pattern.access))
        dims = tuple(sorted(inner))
        if len(dims) > _MAX_DIMS or not inner <= self.spannable.intersection(self.tileable):
            return None
        steps = self.estimate.alignment(dims)
        roomy = {axis: self._span(axis, step) for axis, step in steps.items()}
        # A dynamic row gets less room to grow in, if that is all there is.
        snug = {axis: min(roomy[axis], self._rounded(self.sizes[axis], _ROW_STEP, up=True)) for axis in dims}
        for extents in (roomy, snug) if largest.has_rows(dims) else ():
            needed = self.estimate.bytes(extents, inner)
            if needed > self.target.buffer_bytes:
                needed = self.estimate.least_bytes(extents)
            if math.prod(extents.values()) <= self.target.max_row and needed <= self.target.most_bytes:
                return Tiling(extents, inner, needed)
        return None

    def tilings(self) -> Iterator[Tiling]:
        def promise(axis: int) -> tuple[bool, int]:
            return any(pattern.strides[axis] == 1 for pattern in self.patterns), self.sizes[axis]

        yield Tiling({}, frozenset(), self.estimate.bytes({}, frozenset()))
        guide = max(self.patterns, key=lambda pattern: self.kernel.footprint(pattern.access)).strides
        axes = sorted(self.tileable, key=promise, reverse=True)[:_MAX_CHOICES]
        axes.sort(key=lambda axis: (-abs(guide[axis]) if guide[axis] else -math.inf, axis))
        # A scan across rows is better as a loop that carries a row.
        leading = [axis for axis in axes if not (self.kernel.scans and axis >= self.kernel.outer)]
        for last in reversed(axes):
            size = self.sizes[last]
            caps = {self.target.max_tile, 512, 64, max(32, size // self.slots)}
            for count in range(_MAX_DIMS):
                for others in itertools.combinations([axis for axis in leading if axis != last], count):
                    for cap in sorted(caps, reverse=True):
                        useful = cap == self.target.max_tile or (others and cap < size)
                        if useful and (tiling := self._fitted((*others, last), cap)):
                            yield tiling

    def _rounded(self, extent: int, step: int, up: bool) -> int:
        if self.target.powers_of_two:
            return sz.next_power_of_two(extent) if up else 1 << (extent.bit_length() - 1)
        return sz.ceil_div(extent, step) * step if up else extent // step * step

    def _span(self, axis: int, step: int) -> int:
        size = self.sizes[axis]
        if axis in self.dynamic and axis in self.spannable:
            size = max(_SHORTEST_DYNAMIC_ROW, 1 << size.bit_length())
        return self._rounded(max(2, size), step, up=True)

    def _whole(self, extents: dict[int, int]) -> frozenset[int]:
        return frozenset(axis for axis in self.spannable.intersection(extents) if extents[axis] >= self.sizes[axis])

    def _fits(self, extents: dict[int, int]) -> bool:
        small = math.prod(extents.values()) <= self.target.max_tile
        return small and self.estimate.bytes(extents, self._whole(extents)) <= self.target.buffer_bytes

    def _largest(self, extents: dict[int, int], axis: int, limit: int, step: int) -> int:
        """Finds the greatest extent of one dim up to `limit` with which the tile fits, or 0 if there is none."""
        if self._fits({**extents, axis: limit}):
            return limit
        low, high = 0, limit // step
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self._fits({**extents, axis: middle * step}) else (low, middle - 1)
        return self._rounded(low * step, step, up=False) if low else 0

    def _fitted(self, dims: tuple[int, ...], cap: int) -> Tiling | None:
        steps = self.estimate.alignment(dims)
        extents = dict(steps)
        for axis in reversed(dims):
            limit = min(self._span(axis, steps[axis]), self._rounded(cap, steps[axis], up=True))
            extents[axis] = self._largest(extents, axis, limit, steps[axis])
            cap = self.target.max_tile
            if extents[axis] < 2:
                return None
        for axis in dims:
            trips = self._trips(axis, extents)
            if axis < self.kernel.outer:
                # As many tiles as cores, or a multiple of that, unless they would be tiny.
                others = math.prod(self._trips(k, extents) for k in range(self.kernel.outer) if k != axis)
                rounds = sz.ceil_div(trips * others, self.slots)
                across = math.prod(extents.values()) // extents[axis]
                in_order = math.prod(self.sizes[self.kernel.outer :]) if self.kernel.collides else 1
                worthwhile = max(1, self.sizes[axis] * across * in_order * self.target.trips // SMALL_TILE)
                trips = max(trips, min(rounds * self.slots // others, worthwhile))
            if trips > 1:
                even = self._rounded(sz.ceil_div(self.sizes[axis], trips), steps[axis], up=True)
                extents[axis] = min(extents[axis], even)
        if 1 in extents.values():
            return None
        whole = self._whole(extents)
        return Tiling(extents, whole, self.estimate.bytes(extents, whole))

    def _trips(self, axis: int, extents: dict[int, int]) -> int:
        return sz.ceil_div(self.sizes[axis], extents.get(axis, 1))

    def rank(self, tiling: Tiling) -> tuple[int, float]:
        """Ranks by loops over elements and then by time. Very many trips of a tiny tile count as such loops."""
        kernel, extents = self.kernel, tiling.extents
        tiles = self._tiles(tiling)
        inner = math.prod(self._trips(axis, extents) for axis in kernel.inner_axes)
        loops, trip = self.trip(tiling)
        if not extents and self.tileable:
            loops = len(self.patterns) + 1
        elif tiles * inner > _MANY_TRIPS and math.prod(min(e, self.sizes[k]) for k, e in extents.items()) < 8:
            loops = len(self.patterns)
        return loops, self.busy(tiling) * self.per_program + sz.ceil_div(tiles, self.slots) * inner * trip

    def time(self, tiling: Tiling) -> float:
        spans = all(self.sizes[axis] <= tiling.extents[axis] for axis in tiling.whole)
        return self.rank(tiling)[1] if spans else math.inf

    def busy(self, tiling: Tiling) -> int:
        return min(self._tiles(tiling), self.slots)

    def _tiles(self, tiling: Tiling) -> int:
        return math.prod(self._trips(axis, tiling.extents) for axis in range(self.kernel.outer))

    def trip(self, tiling: Tiling) -> tuple[int, float]:
        """Gives the loops over elements in one tile, and its time in all the sweeps."""
        kernel, extents = self.kernel, tiling.extents
        elements = math.prod(extents.values())
        trip = _PER_TRIP + (kernel.cost + len(self.patterns)) * elements / _LANES
        loops = 0
        for pattern in self.patterns:
            transfer = pattern.transfer(tiling.dims)
            own = [extents[axis] for axis in tiling.dims if axis in pattern.axes] or [1]
            count = math.prod(own)
            if transfer is Transfer.ELEMENTS and not self.target.has_dma and pattern.has_rows(tiling.dims):
                transfer = Transfer.ROWS
            if transfer is Transfer.ELEMENTS:
                loops += self.target.has_dma
                trip += count * _PER_SCALAR_ACCESS
            else:
                burst = {Transfer.ROWS: own[-1], Transfer.TRANSPOSED: own[0], Transfer.STRIDED: 1}[transfer]
                moved = count if self.target.has_dma else elements  # each thread loads its own copy of a broadcast
                trip += count / burst * _PER_BURST + moved * pattern.access.dtype.itemsize / _BYTES_PER_UNIT
        if not self.target.has_dma and extents:
            trip += self._repeated(tiling)
        rereads = 1 if kernel.inner_axes <= tiling.whole else max(1, self.sweeps)
        return loops, rereads * trip

    def _repeated(self, tiling: Tiling) -> float:
        """Gives the time of the work for each row of a tile, which all threads along that row repeat."""
        kernel, last = self.kernel, tiling.dims[-1]
        rows = math.prod(extent for axis, extent in tiling.extents.items() if axis < kernel.outer and axis != last)
        work = _PER_JOIN * self.joins
        if not kernel.inner_axes:
            ops = (value for value in kernel.values if isinstance(value, Op) and last not in kernel.axes_of[value])
            work = sum(OPS[value.name].cost for value in ops)
        return rows * work * min(tiling.extents[last], _THREADS) / _LANES

    def balanced(self, tiling: Tiling) -> Tiling:
        """Halves a streaming tile whose last round leaves many cores idle, where only powers of two can be had."""
        if not self.target.powers_of_two or self.kernel.inner_axes or self.dynamic or not tiling.dims:
            return tiling
        axis, tiles = tiling.dims[0], self._tiles(tiling)
        if tiles < self.target.cores or fills(tiles, self.target) or tiling.extents[axis] < 4:
            return tiling
        extents = {**tiling.extents, axis: tiling.extents[axis] // 2}
        halved = Tiling(extents, whole := self._whole(extents), self.estimate.bytes(extents, whole))
        return self.balanced(halved) if math.prod(extents.values()) >= _LEAST_BALANCED_TILE else tiling

    def unrolled(self, tiling: Tiling) -> Tiling:
        """Keeps several rows of a gather or scatter in flight, where DMA moves each by itself."""
        kernel, dims = self.kernel, tiling.dims
        rows = [pattern for pattern in self.patterns if pattern.axes.intersection(dims)]
        if not self.target.has_dma or kernel.inner_axes or not any(pattern.gathered for pattern in rows):
            return tiling
        if any(pattern.transfer(dims) is not Transfer.ROWS for pattern in rows):
            return tiling
        # The vendor's compiler adds one more copy of the body, for the trips that are left over.
        stores = sum(pattern.access.buffer in kernel.writes for pattern in rows)
        count = _IN_FLIGHT // (self.target.copies * max(stores, len(rows) - stores))
        count = min(count, self.target.buffer_bytes // tiling.buffer_bytes - 1)
        is_long = any(axis in self.dynamic for axis in range(kernel.outer)) or self._tiles(tiling) >= count * self.slots
        if count < 2 or not is_long:
            return tiling
        return replace(tiling, buffer_bytes=tiling.buffer_bytes * (count + 1), unrolling=count)

    def grown(self, tiling: Tiling) -> Tiling:
        extents, steps = dict(tiling.extents), self.estimate.alignment(tiling.dims)
        for axis in reversed(tiling.dims):
            if axis in self.dynamic and axis not in self.spannable:
                across = math.prod(extents.values()) // extents[axis]
                wanted = _DYNAMIC_TILE // across
                if axis != tiling.dims[0] and self.dynamic.intersection(tiling.dims[:-1]):
                    wanted = min(wanted, _SHORTEST_DYNAMIC_ROW)
                if wanted > extents[axis]:
                    limit = self._rounded(wanted, steps[axis], up=False)
                    extents[axis] = max(extents[axis], self._largest(extents, axis, limit, steps[axis]))
        if extents == tiling.extents:
            return tiling
        return Tiling(extents, tiling.whole, self.estimate.bytes(extents, tiling.whole))
