"""Sorting and searching.

Short rows are sorted by counting, for each element, those that come before it. That is quadratic, but it is a plain
reduction; long rows run eagerly. So do `topk`, `kthvalue` and `mode`, whose choice among ties is eager's own.
"""

import functools
from collections.abc import Callable
from typing import Any

from npu_inductor.frontend.builder import Builder, Loop
from npu_inductor.frontend.lowerings.movement import flattened
from npu_inductor.frontend.lowerings.pointwise import Operand, common_type, each, is_nan
from npu_inductor.frontend.lowerings.registry import lowering
from npu_inductor.ir import sizes
from npu_inductor.ir.buffers import View
from npu_inductor.ir.scalar_ops import BOOL, I32, I64
from npu_inductor.ir.values import Const, Reduce, Value, cast, op, where
from npu_inductor.runtime.reasons import Reason, Unsupported

_LONGEST_ROW = 64


def _require_short(length: sizes.Size) -> None:
    if not (sizes.known_le(1, length) and sizes.known_le(length, _LONGEST_ROW)):
        raise Unsupported(Reason.ARGUMENTS, f"rows that are not known to hold 1 to {_LONGEST_ROW} elements")


def _precedes(x: Value, y: Value) -> Value:
    return (x < y) | (is_nan(y) & ~is_nan(x)) if x.dtype.is_floating_point else x < y


def _ranks(b: Builder, x: View, dim: int, descending: bool) -> View:
    """Where each element goes in a stable sort. NaN counts as the largest."""
    _require_short(x.shape[dim])
    ranks = b.new(I32, x.shape)
    with b.loop((*x.shape[: dim + 1], *x.shape[dim:]), [dim]) as at:
        own, other = (at.read(x.unsqueeze(k), I32 if x.dtype == BOOL else x.dtype) for k in (dim, dim + 1))
        if descending:
            own, other = other, own
        less, greater = _precedes(other, own), _precedes(own, other)
        earlier = at.position((dim, 1), (dim + 1, -1), dtype=I32) < 0
        at.store(ranks.unsqueeze(dim), Reduce("add", cast(less | (earlier & ~greater), I32)))
    return ranks


def _gather_along(b: Builder, out: View, x: View, dim: int, places: View) -> None:
    with b.loop(places.shape) as at:
        at.store(out, at.load(x.narrow(dim, 0, 1), [(at.load(places), x.strides[dim])]))


@lowering("sort")
def sort(b: Builder, x: View, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Any:
    values, places = b.result(0), b.result(1)
    if not x.rank or 0 in x.shape:
        return b.copy(values, x), b.copy(places, 0)
    dim %= x.rank
    ranks = _ranks(b, x, dim, descending)
    with b.loop((*x.shape[: dim + 1], *x.shape[dim:]), [dim]) as at:
        lands_here = at.load(ranks.unsqueeze(dim + 1)).eq(at.position((dim + 1, 1), dtype=I32))
        at.store(places.unsqueeze(dim), Reduce("add", where(lands_here, at.position((dim, 1), dtype=I32), 0)))
    _gather_along(b, values, x, dim, places)
    return values, places


def _median_place(b: Builder, x: View, dim: int, skips_nan: bool) -> View:
    ranks, size = _ranks(b, x, dim, descending=False), x.shape[dim]
    places = b.new(I64, (*x.shape[:dim], 1, *x.shape[dim + 1 :]))
    with b.loop(x.shape, [dim]) as at:
        numbers = Reduce("add", cast(~is_nan(at.load(x)), I32))
        middle = op("shr", where(numbers > 0, numbers, size) - 1, 1)
        # The first NaN ranks just behind the numbers.
        wanted = middle if skips_nan else where(numbers < size, numbers, middle)
        at.store(places, Reduce("add", where(at.load(ranks).eq(wanted), at.position((dim, 1), dtype=I32), 0)))
    return places


def _median(skips_nan: bool, b: Builder, x: View, dim: int | None = None, keepdim: bool = False) -> Any:
    _require_short(x.numel if dim is None or not x.rank else x.shape[dim])
    if dim is None:
        x, out = flattened(b, x), b.result()
        _gather_along(b, out, x, 0, _median_place(b, x, 0, skips_nan))
        return out
    values, indices = b.result(0), b.result(1)
    x = x if x.rank else x.unsqueeze(0)
    dim %= x.rank
    places = _median_place(b, x, dim, skips_nan)
    kept = [out if out.rank == x.rank else out.unsqueeze(dim) for out in (values, indices)]
    _gather_along(b, kept[0], x, dim, places)
    b.copy(kept[1], places)
    return values, indices


lowering("median")(functools.partial(_median, False))
lowering("nanmedian")(functools.partial(_median, True))


def _bisect(count: int, goes_right: Callable[[Value, Value], Value]) -> Value:
    """Eager's binary search, step for step, so that NaN and unsorted rows give its answers too."""
    low: Value = Const(0, I32)
    high: Value = Const(count, I32)
    for _ in range(count.bit_length()):
        middle, searching = low + op("shr", high - low, 1), low < high
        right = goes_right(middle, searching) & searching
        low, high = where(right, middle + 1, low), where(right, high, middle)
    return low


@lowering("searchsorted")
def searchsorted(
    b: Builder,
    rows: View,
    x: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: View | None = None,
) -> View:
    dtype, count = common_type(rows, x), rows.shape[-1]
    if sorter is not None or dtype == BOOL or not sizes.is_static(count) or count >= 2**31:
        raise Unsupported(Reason.ARGUMENTS, "a sorter, bools, or a sequence whose length varies")
    if side not in (None, "right") and (side != "left" or right):
        raise Unsupported(Reason.ARGUMENTS, "a side that eager refuses")
    first = rows.narrow(rows.rank - 1, 0, 1) if rows.rank > 1 else rows.select(0, 0)

    def compute(at: Loop) -> Value:
        def goes_right(middle: Value, searching: Value) -> Value:
            bound = cast(at.load(first, [(middle, rows.strides[-1])], searching), dtype)
            return ~op("gt" if right or side == "right" else "ge", bound, at.read(x, dtype))

        return _bisect(count, goes_right)

    return each(b, compute)


@lowering("bucketize")
def bucketize(b: Builder, x: Operand, boundaries: View, **options: Any) -> View:
    if boundaries.rank != 1:
        raise Unsupported(Reason.ARGUMENTS, "boundaries with several dims")
    return searchsorted(b, boundaries, x, **options)


@lowering("isin.Tensor_Tensor")
def isin(b: Builder, x: View, members: View, *, assume_unique: bool = False, invert: bool = False) -> View:
    _require_short(members.numel)
    if assume_unique:  # a promise that eager's answer depends on
        raise Unsupported(Reason.ARGUMENTS, "assume_unique")
    out, dtype, members = b.result(), common_type(x, members), flattened(b, members)
    with b.loop((*x.shape, *members.shape), [x.rank]) as at:
        found = Reduce("or", at.read(x.unsqueeze(x.rank), dtype).eq(at.read(members, dtype)))
        at.store(out.unsqueeze(x.rank), ~found if invert else found)
    return out
