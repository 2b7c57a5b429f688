"""Shares the scan of a long row among the cores, where there are too few rows to keep them busy."""

from npu_inductor.frontend.lower.builder import Builder, Loop
from npu_inductor.frontend.lowerings.toolkit import coordinate
from npu_inductor.ir import sizes
from npu_inductor.ir.buffers import View
from npu_inductor.ir.scalar_ops import BOOL, I32, STORAGE, identity
from npu_inductor.ir.values import Reduce, Scan, Value, cast, op, where

_LONG_ROW = 1 << 13  # elements; one core takes longer over them than a launch does
_LEAST_PART = 1 << 10


def parts_for(b: Builder, x: View, dim: int) -> int:
    """Returns the number of parts in which to scan each row. Any number is right at any size."""
    if not x.rank or 0 in x.shape or b.out.dtype == BOOL:
        return 1
    size = x.shape[dim]
    length = sizes.hint(size)
    if length < _LONG_ROW or x.strides[dim] != 1:
        return 1
    most = min(b.target.cores * length // max(sizes.hint(x.numel), 1), length // _LEAST_PART, _LEAST_PART)
    # Parts of equal length need no mask, and so fuse with what computes the row.
    return next((n for n in range(most, most // 2, -1) if sizes.is_static(size) and size % n == 0), max(most, 1))


def scan_in_parts(b: Builder, combiner: str, x: View, dim: int, parts: int) -> View:
    """Reduces each part of a row, and then scans each part from the total of those before it."""
    dim %= x.rank
    size, dtype = x.shape[dim], b.out.dtype
    length = sizes.apply("max", sizes.apply("floordiv", size + parts - 1, parts), parts)
    rows, wide = x.unflatten(dim, parts, length), STORAGE[dtype][0]
    is_exact, neutral = sizes.normal(length * parts) == size, identity(combiner, wide)

    def term(at: Loop) -> Value:
        if is_exact:
            return at.read(rows, dtype)
        exists = coordinate(at, (dim, length), (dim + 1, 1)) < size
        return where(exists, cast(at.load(rows, mask=exists), dtype), neutral)

    totals = b.new(wide, (*x.shape[:dim], parts, *x.shape[dim + 1 :]))
    with b.loop(rows.shape, [dim + 1]) as at:
        at.store(totals.unsqueeze(dim + 1), Reduce(combiner, term(at)))
    padded = b.new(dtype, (*x.shape[:dim], sizes.normal(length * parts), *x.shape[dim + 1 :]))
    with b.loop(rows.shape, [dim + 1]) as at:
        # The inner axis is no shorter than there are parts, so it can walk their totals too.
        part, other = (at.position((axis, 1), dtype=I32) for axis in (dim, dim + 1))
        total = at.load(totals.narrow(dim, 0, length).unsqueeze(dim), mask=other < parts)
        before = Reduce(combiner, where(other < part, total, neutral))
        at.store(padded.unflatten(dim, parts, length), op(combiner, before, Scan(combiner, term(at))))
    return b.copy(b.result(), padded.narrow(dim, 0, size))
