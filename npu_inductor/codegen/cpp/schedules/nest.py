"""Builds what all schedules share: the vector axis, the threaded outer loops and the innermost loop."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence

from npu_inductor.codegen.cpp.forms import AxisLoop, Body, Condition, Form, Multiversioned, OuterLoops
from npu_inductor.codegen.cpp.statements import Statements
from npu_inductor.ir import sizes
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.scalar_ops import OPS
from npu_inductor.ir.values import Access, Op, Value
from npu_inductor.passes.extents import ample, within_bounds

# Work, in points times instructions, that earns a thread: a few microseconds, which is what waking one costs.
_GRAIN = 200_000
# Points that a thread must have in each trip of a recurrence, so that few cache lines of the state are shared.
_LEAST_STATE = 512
# Whole rows divide evenly enough among any machine's threads from this many on.
_MANY_ROWS = 1024
# A step with more arithmetic than this is a long chain. One far longer has work enough to overlap within itself.
LIGHT, _HEAVIEST = 12, 200
# Fewer points than this do not repay a longer build.
MANY_POINTS = 1 << 13
# No processor's last-level cache is too small for a result of fewer bytes than this.
_LEAST_NON_TEMPORAL = 4 << 20
# Elements that a dynamic axis is priced at, when the vector axis is chosen.
_USUAL_LENGTH = 256


def exceeds_l2(access: Access) -> bool:
    return ample(access.buffer.span) * access.dtype.itemsize > 1 << 19


def is_far(access: Access) -> bool:
    """Tells whether a tensor is unlikely to stay in a core's share of the last-level cache."""
    return ample(access.buffer.span) * access.dtype.itemsize > 4 << 20


def cost(values: Iterable[Value]) -> int:
    return sum(OPS[value.name].cost for value in values if isinstance(value, Op))


def all_of(*conditions: Condition) -> Condition:
    return False not in conditions and (" && ".join(str(c) for c in conditions if c is not True) or True)


def vector_axis(kernel: Kernel, lanes: int) -> int | None:
    """Picks the axis along which a step is cheapest for each element that it does."""

    def price(axis: int) -> float:
        total = float(kernel.cost + 1)
        for access in kernel.accesses:
            by_lane = any(axis in kernel.axes_of[value] for value, _ in access.gathers)
            scattered = by_lane or access.index.strides[axis] not in (0, 1)
            # A strided store costs more than a strided load, which tiles can often avoid.
            total += (2 * lanes if access.buffer in kernel.writes else lanes) if scattered else 1
        length = max(within_bounds(kernel.sizes[axis], _USUAL_LENGTH), 1)
        folds = 8 if axis >= kernel.outer else 0
        return (total * math.ceil(length / lanes) + folds) / length

    axes = list(range(kernel.rank))
    if kernel.scatters:  # lanes must not collide
        gathers = [value for store in kernel.stores for value, _ in store.access.gathers]
        axes = [axis for axis in range(kernel.outer) if not any(axis in kernel.axes_of[value] for value in gathers)]
        axes = [axis for axis in axes if all(store.access.index.strides[axis] == 1 for store in kernel.stores)]
    best = min(reversed(axes), key=price, default=None)
    return None if best is None or (kernel.scans and best >= kernel.outer) else best


class NestBuilder:
    """Builds the loops around the statements that `text` writes, for vectors of `lanes` elements."""

    def __init__(self, text: Statements, lanes: int, trips: sizes.Size | None = None) -> None:
        self.text, self.lanes, self.trips = text, lanes, trips
        self.kernel, self.axis = text.kernel, text.vector_axis
        self.extents = [ample(size) for size in self.kernel.sizes]

    def less(self, low: sizes.Size, high: sizes.Size) -> Condition:
        if sizes.known_le(high, low):
            return False
        return sizes.known_le(low + 1, high) or f"{self.text.size(low)} < {self.text.size(high)}"

    def either(self, condition: Condition, then: Callable[[], Form], otherwise: Callable[[], Form]) -> Form:
        """Builds the form that the condition picks, or both if only a call can tell."""
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        first = then()
        self.text.provided, self.text.non_temporal = {}, set()
        return Multiversioned(condition, first, otherwise())

    def points(self, axes: Iterable[int]) -> sizes.Size:
        return sizes.product(self.kernel.sizes[axis] for axis in axes)

    def bytes_moved(self, access: Access) -> sizes.Size:
        return sizes.product([access.dtype.itemsize, self.points(access.index.axes)])

    def streams(self) -> list[Access]:
        """Lists the loads that walk a far tensor along the vector axis, and meet each element once."""
        loads = (load.access for load in self.kernel.loads if load.access.is_plain and is_far(load.access))
        return [
            a
            for a in loads
            if len(a.index.axes) == self.kernel.rank and self.axis is not None and a.index.strides[self.axis] == 1
        ]

    def points_per_thread(self) -> int:
        weight = (self.kernel.cost + 3 * len(self.kernel.accesses)) * (8 if self.axis is None else 1)
        return max(_GRAIN // weight, 1)

    def threads(self) -> str | None:
        """Tells how many threads the work is worth, or None if it is known to be too little for two."""
        points, per_thread = sizes.product(self.kernel.sizes), self.points_per_thread()
        if sizes.is_static(points):
            return str(points // per_thread) if points >= 2 * per_thread else None
        return f"{self.text.size(points)} / {per_thread}"

    def outer_threads(self) -> str | None:
        """Tells how many threads the outer loops are worth. They start once for all the trips of a recurrence."""
        if self.trips is None:
            return self.threads()
        points = sizes.product(self.kernel.sizes)
        if sizes.known_le(points, 2 * _LEAST_STATE - 1):
            return None
        work = f"i64({self.text.size(points)}) * {self.text.size(self.trips)} / {self.points_per_thread()}"
        return f"least({work}, {self.text.size(points)} / {_LEAST_STATE})"

    def loop(self, axis: int) -> AxisLoop:
        size = self.kernel.sizes[axis]
        return AxisLoop(f"i{axis}", "0", self.text.size(size), ragged=sizes.divide(size, self.lanes) is None)

    def nest(
        self, rows: Sequence[int], last: int | None, non_temporal: bool = False, threaded: bool = True
    ) -> OuterLoops:
        """Builds the outer loops. Call it before `body`, since it marks the stores that may be non-temporal."""
        kernel, text, count = self.kernel, self.text, self.points(rows)
        threads, units = self.outer_threads() if threaded else None, text.size(count)
        share_last = False
        if threads and last is not None and not sizes.known_le(_MANY_ROWS, count):
            share_last = not sizes.known_le(kernel.sizes[last], self.lanes)
            units = f"{units} * vectors({text.size(kernel.sizes[last])})" if share_last else units
        carries = [f"wraps(i{axis}, {text.size(kernel.sizes[axis])})" for axis in reversed(rows[1:])]
        may_be_zero = [size for size in kernel.sizes[: kernel.outer] if not sizes.known_le(1, size)]
        return OuterLoops(
            rows=text.size(count),
            coordinates=text.unflattened(rows),
            advance=[" && ".join([*carries, f"++i{axis}"]) for axis in rows[:1]],
            last=None if last is None else self.loop(last),
            share_last=share_last,
            trips=None if self.trips is None else text.size(self.trips),
            units=units,
            threads=threads,
            empty=" || ".join(f"{text.size(size)} <= 0" for size in may_be_zero),
            non_temporal=self._mark_non_temporal() if non_temporal else None,
        )

    def body(
        self,
        values: Sequence[Value],
        axes: Collection[int],
        effects: Callable[[Statements], list[str]],
        slots: int = 1,
        interleaves: bool = True,
    ) -> Body:
        """Builds an innermost loop of these values and then the effects. What is invariant along `axes` is hoisted."""
        kernel, text = self.kernel, self.text
        varying = {value for value in values if value in text.vectors or not kernel.axes_of[value].isdisjoint(axes)}
        hoisted = text.define(value for value in values if value not in varying)
        interleaved = interleaves and slots == 1 and self._interleaves(varying)
        step = text.interleaved(varying) if interleaved else text
        statements = step.define(value for value in values if value in varying)
        statements += [f"NPU_EACH {effect}" if interleaved else effect for effect in effects(step)]
        return Body(None if self.axis is None else self.loop(self.axis), hoisted, statements, slots, interleaved)

    def whole_body(self, *axes: int) -> Body:
        """Builds the innermost loop of a kernel with no reductions."""
        return self.body(self.kernel.values, axes, lambda step: step.stores(self.kernel.stores))

    def _interleaves(self, values: set[Value]) -> bool:
        """Tells whether these values are a dependence chain long enough to unroll and interleave."""
        if self.axis is None or self.kernel.scatters:
            return False
        long = self.extents[self.axis] >= 4 * self.lanes and math.prod(self.extents) >= MANY_POINTS
        return long and LIGHT < cost(values & self.text.vectors) <= _HEAVIEST

    def _mark_non_temporal(self) -> str | None:
        """Marks the stores that may be non-temporal, and returns the arguments that decide it at the call."""
        kernel, axis, size = self.kernel, self.axis, self.text.size
        large = [
            access
            for access, _, _ in kernel.stores
            if axis is not None and access.is_plain and access.index.strides[axis] == 1 and access.dtype.itemsize > 1
            if access.buffer not in kernel.reads and ample(self.bytes_moved(access)) >= _LEAST_NON_TEMPORAL
        ]
        if not large:
            return None
        self.text.non_temporal = set(large)
        written, moved = (size(sum(map(self.bytes_moved, accesses))) for accesses in (large, kernel.accesses))
        strides = [stride for access in large for k, stride in enumerate(access.index.strides) if k != axis]
        # The next kernel finds a result in the cache if it is small, or if little else has passed through.
        return f"least(2 * i64({written}), i64({moved}) / 3 * 2), {' | '.join(map(size, strides)) or 0}"
