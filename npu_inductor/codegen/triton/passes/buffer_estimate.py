"""Estimates the on-chip memory that a kernel needs for a given tile.

It follows what the vendor's compiler was seen to do, and as a rule leaves room to spare:
`benchmarks/ascend_sweep.py` prints the estimate beside the compiler's own layout.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from npu_inductor.codegen.triton.passes.access_patterns import AccessPattern, Transfer
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.scalar_ops import BOOL, OPS
from npu_inductor.ir.sizes import ceil_div
from npu_inductor.ir.sweeps import is_taken_each_trip, needed, schedule
from npu_inductor.ir.values import Checked, Const, Load, Op, Position, Reduce, Scan, Value
from npu_inductor.targets.triton import TritonTarget

Axes = frozenset[int]
Dims = tuple[int, ...]
Needs = Iterator[tuple[Axes, int]]  # bytes for each element along some axes

_WORD = 4
_RESERVE = 2048  # bytes, for scalars and the temporaries of small tiles
_COSTLY = 14  # an op of this cost or more is a sequence of instructions with temporaries of its own
_ONE_INSTRUCTION = ("exp", "log", "sqrt")  # though costly
_SCRATCH = {
    **dict.fromkeys(("cast", "where", "eq", "ne", "lt", "le", "gt", "ge", "round_f16", "round_bf16"), 1),
    "pow": 8,
}


class BufferEstimate:
    def __init__(self, kernel: Kernel, patterns: Sequence[AccessPattern], target: TritonTarget) -> None:
        self.kernel, self.patterns, self.target = kernel, patterns, target
        self.temporaries = _peak(kernel, target.has_dma)
        self.sweeps = [(sweep, needed(kernel, sweep.roots)) for sweep in schedule(kernel).sweeps]
        self.narrowest = min(_WORD, *(pattern.access.dtype.itemsize for pattern in patterns))
        # Broadcasts are made in full, and one that no loop changes is kept for the whole kernel.
        self.broadcasts = {
            (arg, kernel.axes_of[arg], kernel.axes_of[value])
            for value in kernel.values
            for arg in value.args
            if not isinstance(value, Load) and kernel.axes_of[arg] < kernel.axes_of[value]
            if not isinstance(arg, Const) or not _takes_scalars(value)
        }
        self._layouts: dict[tuple[Dims, Axes], list[tuple[Dims, int]]] = {}

    def alignment(self, dims: Dims) -> dict[int, int]:
        """Returns the number that each dim's extent must be a multiple of."""
        step = max(1, self.target.align_bytes // self.narrowest)
        transposes = any(pattern.transfer(dims) is Transfer.TRANSPOSED for pattern in self.patterns)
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
            total += math.prod(shape[:-1]) * ceil_div(shape[-1], block) * block * width
        return total

    def least_bytes(self, row: dict[int, int]) -> int:
        """Estimates the need of one whole row without double buffering, where all buffers are reused.

        The vendor's compiler falls back on that by itself.
        """
        kernel, dims = self.kernel, tuple(row)
        if not self.target.has_dma or any(pattern.transfer(dims) is not Transfer.ROWS for pattern in self.patterns):
            return self.bytes(row, kernel.inner_axes)
        width = _peak(kernel, True, kernel.inner_axes)[kernel.inner_axes] + _WORD // 2
        width += (_WORD + _WORD // 2) * sum(bool(store.combiner) for store in kernel.stores)
        # These are made once, and kept for the whole kernel.
        kept = {arg for arg, _, wider in self.broadcasts if isinstance(arg, Const) and wider & kernel.inner_axes}
        width += _WORD * (len(kept) + sum(isinstance(value, Position) for value in kernel.values))
        if any(extent != kernel.sizes[axis] for axis, extent in row.items()):
            paddings = {(value.combiner, value.dtype) for value in kernel.values if isinstance(value, Reduce | Scan)}
            width += _WORD * (2 + len(paddings))
        return _RESERVE + width * math.prod(row.values())

    def _layout(self, dims: Dims, whole: Axes) -> list[tuple[Dims, int]]:
        """Returns the bytes needed for each element, by the dims that a value has."""
        looped = not self.kernel.inner_axes <= whole
        needs = [*self.temporaries.items(), *self._accumulators(dims, looped)]
        strided: list[Axes] = []
        if self.target.has_dma:
            needs += [*self._coordinates(dims, whole), *self._broadcasts(dims, whole), *self._staging(dims, looped)]
            strided = [p.access.index.axes for p in self.patterns if p.transfer(dims) is Transfer.STRIDED]
        widths: Counter[Dims] = Counter()
        for axes, width in needs:
            # A block for each element spreads from a strided access to all that is computed with it.
            is_spread = any(axes >= source.intersection(dims) for source in strided)
            widths[_along(axes, dims)] += width * (self.target.align_bytes // _WORD if is_spread else 1)
        return list(widths.items())

    def _accumulators(self, dims: Dims, looped: bool) -> Needs:
        """Yields the accumulator of each loop, and the identity that stands in the lanes past the end."""
        inner = self.kernel.inner_axes
        for value in self.kernel.values:
            if isinstance(value, Reduce | Scan):
                padded = self.target.has_dma and (looped or not all(self._is_aligned(axis, dims) for axis in inner))
                copies = (looped and not is_taken_each_trip(self.kernel, value)) + padded * min(2, len(dims))
                yield self.kernel.axes_of[value] | inner, max(_WORD, value.dtype.itemsize) * copies
        for store in self.kernel.stores:
            if store.combiner and not self.kernel.scatters:
                yield inner, store.value.dtype.itemsize

    def _coordinates(self, dims: Dims, whole: Axes) -> Needs:
        """Yields the lanes' numbers and their sum with the tile's start, and for a mask the size to compare with."""
        for value in self.kernel.values:
            if isinstance(value, Position):
                yield value.index.axes, 2 * value.dtype.itemsize
        if any(isinstance(value, Reduce | Checked) for value in self.kernel.values):
            for axis in dims:
                if axis not in whole or not self._is_aligned(axis, dims):
                    yield frozenset([axis]), 3 * _WORD

    def _broadcasts(self, dims: Dims, whole: Axes) -> Needs:
        for arg, axes, wider in self.broadcasts:
            source, result = _along(axes, dims), _along(wider, dims)
            if source != result and (axes <= whole or arg.dtype == BOOL):
                yield wider, max(_WORD, arg.dtype.itemsize)
            if source and source[-1] != result[-1]:
                yield axes, self.target.align_bytes

    def _staging(self, dims: Dims, looped: bool) -> Needs:
        """Yields the buffers that the DMA fills and empties, with the temporaries of each kind of transfer."""
        for pattern in self.patterns:
            width = pattern.access.dtype.itemsize
            widening = 2 * _WORD if width == 1 else 0  # bytes are widened by way of fp16 and fp32
            temporaries = {
                Transfer.ROWS: 0,
                Transfer.TRANSPOSED: 2 * max(_WORD, width),
                Transfer.STRIDED: _WORD * self.target.copies,
                Transfer.ELEMENTS: 4 * _WORD,
            }[pattern.transfer(dims)]
            yield pattern.axes, width * self.target.copies * self._uses(pattern, looped) + widening + temporaries

    def _uses(self, pattern: AccessPattern, looped: bool) -> int:
        """Counts the transfers that the generated code makes for an access. Each has buffers of its own."""
        stores = sum(1 + bool(store.combiner) for store in self.kernel.stores if store.access == pattern.access)
        load = Load(pattern.access)
        rereads = sum(load in values for _, values in self.sweeps) if looped else 0
        return stores + max(rereads, load in self.kernel.axes_of)

    def _is_aligned(self, axis: int, dims: Dims) -> bool:
        size = self.kernel.sizes[axis]
        return isinstance(size, int) and size % self.alignment(dims)[axis] == 0


def _along(axes: Axes, dims: Dims) -> Dims:
    return tuple(axis for axis in dims if axis in axes)


def _takes_scalars(value: Value) -> bool:
    return isinstance(value, Op) and value.name in ("add", "sub", "mul", "minimum", "maximum")


def _scratch(value: Value) -> int:
    """Returns the words that an op needs while it runs, beside its result."""
    if isinstance(value, Op):
        return _SCRATCH.get(value.name, 3 if OPS[value.name].cost >= _COSTLY else 0)
    if isinstance(value, Scan):  # over a tile of few rows, it takes several times the tile's own size
        return 24
    return 2 if isinstance(value, Checked) else isinstance(value, Position | Reduce)


def _peak(kernel: Kernel, has_dma: bool, row: Axes = frozenset()) -> Counter[Axes]:
    """Finds, for each set of axes, the most bytes per element that its values take at one time.

    With `row`, it counts all that varies along those axes as one set, and transfers have no buffers of their own.
    """
    last_use = {arg: place for place, value in enumerate(kernel.values) for arg in value.args}
    for store in () if row else kernel.stores:
        last_use |= dict.fromkeys((store.value, *store.access.args), len(kernel.values))
    # These live in the buffers that the DMA fills and empties, which are counted apart.
    staged: set[Value] = {load for load in kernel.loads if load.access.dtype.itemsize >= _WORD}
    staged |= {store.value for store in kernel.stores if store.access.dtype.itemsize >= _WORD}

    def width(value: Value) -> int:
        return 0 if has_dma and value in staged and not row else max(_WORD, value.dtype.itemsize)

    def kind(axes: Axes) -> Axes:
        return row if axes & row else axes

    live: Counter[Axes] = Counter()
    peak: Counter[Axes] = Counter()
    for place, value in enumerate(kernel.values):
        axes = kind(kernel.axes_of[value])
        working = kind(axes | kernel.inner_axes) if isinstance(value, Reduce) else axes
        before = live[working]
        for arg in set(value.args):
            if last_use[arg] == place:
                live[kind(kernel.axes_of[arg])] -= width(arg)
        live[axes] += width(value)
        # A result takes the place of an operand that it outlives.
        # A thread needs temporaries only for the element that it is at.
        scratch = has_dma * _scratch(value) * max(_WORD, width(value))
        if row and isinstance(value, Op) and value.name in _ONE_INSTRUCTION:
            scratch = _WORD
        peak[working] = max(peak[working], max(before, live[working]) + scratch)
        peak[axes] = max(peak[axes], live[axes])
        if value not in last_use:
            live[axes] -= width(value)
    return peak
