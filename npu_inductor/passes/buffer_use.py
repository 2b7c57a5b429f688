"""Estimates the on-chip memory that a kernel needs for a given tile.

It follows what the vendor's compiler was seen to do, and errs on the high side: `benchmarks/ascend_sweep.py` prints
the estimate beside the compiler's own layout.
"""

import math
from collections import Counter
from collections.abc import Sequence

from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.scalar_ops import OPS
from npu_inductor.ir.values import Checked, Const, Load, Op, Position, Reduce, Scan, Value
from npu_inductor.passes.transfers import Route, Transfer
from npu_inductor.targets.triton import TritonTarget

Axes = frozenset[int]

_WORD = 4
_RESERVE = 2048  # bytes, for scalars and the temporaries of small tiles
_COSTLY = 14  # an op of this cost or more is a sequence of instructions with temporaries of its own


class BufferUse:
    def __init__(self, kernel: Kernel, routes: Sequence[Route], target: TritonTarget) -> None:
        self.kernel, self.routes, self.target = kernel, routes, target
        self.temporaries = _peak(kernel)
        self.narrowest = min(_WORD, *(route.access.dtype.itemsize for route in routes))
        # Broadcasts are made in full, and one that no loop changes is kept for the whole kernel.
        self.broadcasts = {
            (arg, kernel.axes_of[arg], kernel.axes_of[value])
            for value in kernel.values
            for arg in value.args
            if not isinstance(value, Load) and kernel.axes_of[arg] < kernel.axes_of[value]
            if not isinstance(arg, Const) or not _takes_scalars(value)
        }
        self._layouts: dict[tuple[tuple[int, ...], Axes], list[tuple[tuple[int, ...], int]]] = {}

    def alignment(self, dims: tuple[int, ...]) -> dict[int, int]:
        """The number that each dim's extent must be a multiple of."""
        step = max(1, self.target.align_bytes // self.narrowest)
        transposes = any(route.transfer(dims) is Transfer.TRANSPOSED for route in self.routes)
        both = max(step, self.target.align_bytes // 2)
        return {axis: both if transposes else step if axis == dims[-1] else 1 for axis in dims}

    def bytes(self, extents: dict[int, int], whole: Axes) -> int:
        key = (tuple(extents), whole)
        if key not in self._layouts:
            self._layouts[key] = self._layout(*key)
        block = max(1, self.target.align_bytes // _WORD)
        total = _RESERVE
        for dims, width in self._layouts[key]:
            shape = [extents[axis] for axis in dims] or [1]
            total += math.prod(shape[:-1]) * -(-shape[-1] // block) * block * width
        return total

    def _layout(self, dims: tuple[int, ...], whole: Axes) -> list[tuple[tuple[int, ...], int]]:
        """Bytes for each element, by the dims that a value has."""
        widths: Counter[tuple[int, ...]] = Counter()

        def along(axes: Axes) -> tuple[int, ...]:
            return tuple(axis for axis in dims if axis in axes)

        for axes, width in self.temporaries.items():
            widths[along(axes)] += width
        if not self.target.moves_boxes:
            return list(widths.items())
        for arg, axes, wider in self.broadcasts:
            if along(axes) != along(wider):
                if axes <= whole:
                    widths[along(wider)] += max(_WORD, arg.dtype.itemsize)
                if along(axes) and along(axes)[-1] != along(wider)[-1]:
                    widths[along(axes)] += self.target.align_bytes
        spread = set()
        for route in self.routes:
            transfer, width = route.transfer(dims), route.access.dtype.itemsize
            own = along(route.axes)
            widths[own] += width * self.target.copies * self._uses(route)
            if transfer is Transfer.TRANSPOSED:
                widths[own] += 2 * max(_WORD, width)
            elif transfer is Transfer.ELEMENTS:
                widths[own] += 4 * _WORD
            elif transfer is Transfer.STRIDED:
                spread.add(along(route.access.index.axes))
                widths[own] += self.target.align_bytes * self.target.copies // (self.target.align_bytes // _WORD)
        # A block for each element spreads from a strided access to all that is computed with it.
        factor = self.target.align_bytes // _WORD
        return [(own, width * factor if own in spread else width) for own, width in widths.items()]

    def _uses(self, route: Route) -> int:
        stores = sum(1 + bool(store.combiner) for store in self.kernel.stores if store.access == route.access)
        return stores + any(load.access == route.access for load in self.kernel.loads)


def _takes_scalars(value: Value) -> bool:
    return isinstance(value, Op) and value.name in ("add", "sub", "mul", "minimum", "maximum")


def _scratch(value: Value) -> int:
    """Words that an op needs while it runs, beside its result."""
    if isinstance(value, Op):
        return 4 if OPS[value.name].cost >= _COSTLY else 1
    return 3 if isinstance(value, Reduce | Scan | Checked) else isinstance(value, Position)


def _peak(kernel: Kernel) -> Counter[Axes]:
    """For each set of axes, the most bytes an element that values along it take at one time."""
    last_use = {arg: place for place, value in enumerate(kernel.values) for arg in value.args}
    for store in kernel.stores:
        last_use |= dict.fromkeys((store.value, *store.access.args), len(kernel.values))
    live: Counter[Axes] = Counter()
    peak: Counter[Axes] = Counter()
    for place, value in enumerate(kernel.values):
        axes, width = kernel.axes_of[value], max(_WORD, value.dtype.itemsize)
        live[axes] += width
        working = axes | kernel.inner_axes if isinstance(value, Reduce) else axes
        if isinstance(value, Reduce | Scan):
            live[working] += width  # its accumulator
        peak[working] = max(peak[working], live[working] + _scratch(value) * width)
        peak[axes] = max(peak[axes], live[axes])
        for arg in set(value.args):
            if last_use[arg] == place:
                live[kernel.axes_of[arg]] -= max(_WORD, arg.dtype.itemsize)
    return peak
