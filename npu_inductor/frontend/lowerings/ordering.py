"""Lowers sorting and searching.

Short rows are sorted by counting, for each element, those that come before it. That is quadratic, but it is a plain
reduction. Longer rows, and `topk`, are library calls, which neither wait for the device nor cut a device graph:
Triton has no sort on Ascend, and only the library knows eager's choice among the ties of `topk`.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

from npu_inductor.frontend.lower.builder import Builder, Loop
from npu_inductor.frontend.lowerings import toolkit
from npu_inductor.frontend.lowerings.registry import lowering
from npu_inductor.frontend.lowerings.toolkit import Operand, assert_at_call, common_type, decline_if, flattened, is_nan
from npu_inductor.ir import sizes
from npu_inductor.ir.buffers import View
from npu_inductor.ir.nodes import Call, CallKind
from npu_inductor.ir.scalar_ops import BOOL, F32, I32, I64
from npu_inductor.ir.values import Const, Reduce, Value, cast, op, where

_LONGEST_ROW = 64
_LONGEST_INTEGER_ROW = 256  # where the alternative is a sort for each digit
_DIGIT_BITS = 22  # fp32 holds such a digit exactly, and three make an int64
_LONGEST_SEQUENCE = 2**31 - 1
_STEPS_IN_A_STAGE = 8


def _is_short(length: sizes.Size, limit: int) -> bool:
    return sizes.known_le(1, length) and sizes.known_le(length, limit)


def _require_short(length: sizes.Size) -> None:
    is_short = _is_short(length, _LONGEST_ROW)
    decline_if(not is_short, f"rows that are not known to hold 1 to {_LONGEST_ROW} elements")


def _precedes(x: Value, y: Value) -> Value:
    return (x < y) | (is_nan(y) & ~is_nan(x)) if x.dtype.is_floating_point else x < y


def _ranks(b: Builder, x: View, dim: int, descending: bool) -> View:
    """Computes where each element goes in a stable sort. NaN counts as the largest."""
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


def _library(b: Builder, name: str, results: tuple[View, View], *args: object, **kwargs: object) -> tuple[View, View]:
    buffers = tuple(result.buffer for result in results)
    b.steps.append(Call(f"aten.{name}", args, kwargs, buffers, b.origin, CallKind.LIBRARY))
    return results


def _order_by_digits(b: Builder, x: View, dim: int, descending: bool) -> View:
    """Sorts integers by a stable sort of floats for each digit, from the lowest up. Returns where each came from."""
    order, bits = None, 8 * x.dtype.itemsize
    for shift in range(0, bits, _DIGIT_BITS):
        keys = b.new(F32, x.shape)
        with b.loop(x.shape) as at:
            value = at.load(x.narrow(dim, 0, 1), [(at.load(order), x.strides[dim])]) if order else at.load(x)
            digit = cast(op("shr", value, shift) if shift else value, I32)
            is_signed = shift + _DIGIT_BITS >= bits
            at.store(keys, digit if is_signed else digit & ((1 << _DIGIT_BITS) - 1))
        results = b.new(F32, x.shape), b.new(I64, x.shape)
        _, moves = _library(b, "sort.stable", results, keys, stable=True, dim=dim, descending=descending)
        if order:
            _gather_along(b, composed := b.new(I64, x.shape), order, dim, moves)
            moves = composed
        order = moves
    assert order
    return order


@lowering("topk")
def topk(
    b: Builder, x: View, k: sizes.Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[View, View]:
    return _library(b, "topk.default", (b.like(b.out[0]), b.like(b.out[1])), x, k, dim, largest, sorted)


@lowering("sort")
def sort(
    b: Builder, x: View, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[View, View]:
    values, places = b.like(b.out[0]), b.like(b.out[1])
    if not x.rank or 0 in x.shape:
        return b.copy(values, x), b.copy(places, 0)
    dim %= x.rank
    in_library = x.dtype.is_floating_point or b.target.sorts_integers
    if _is_short(x.shape[dim], _LONGEST_ROW if in_library else _LONGEST_INTEGER_ROW):
        ranks = _ranks(b, x, dim, descending)
        with b.loop((*x.shape[: dim + 1], *x.shape[dim:]), [dim]) as at:
            lands_here = at.load(ranks.unsqueeze(dim + 1)).eq(at.position((dim + 1, 1), dtype=I32))
            at.store(places.unsqueeze(dim), Reduce("add", where(lands_here, at.position((dim, 1), dtype=I32), 0)))
    elif in_library:
        return _library(b, "sort.stable", (values, places), x, stable=bool(stable), dim=dim, descending=descending)
    else:
        b.copy(places, _order_by_digits(b, x, dim, descending))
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


def _median(
    skips_nan: bool, b: Builder, x: View, dim: int | None = None, keepdim: bool = False
) -> View | tuple[View, View]:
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


def _bisect(low: Value, high: Value, steps: int, goes_right: Callable[[Value, Value], Value]) -> tuple[Value, Value]:
    """Takes steps of eager's own binary search, so that NaN and unsorted rows give its answers too."""
    for _ in range(steps):
        middle, searching = low + op("shr", high - low, 1), low < high
        right = goes_right(middle, searching) & searching
        low, high = where(right, middle + 1, low), where(right, high, middle)
    return low, high


class _Stage:
    """Holds the ranges left by steps of a search that run only in a sequence of at least `least` elements.

    In a shorter one their first dim has size 0, so the stage's kernel has no work, and needs no branch around it.
    """

    def __init__(self, b: Builder, count: sizes.Size, least: int) -> None:
        runs, (first, *rest) = sizes.apply("min", sizes.apply("floordiv", count, least), 1), b.out.shape or (1,)
        self.ran, self.shape = Const(sizes.apply("gt", runs, 0), BOOL), (sizes.normal(runs * first), *rest)
        # On Ascend a load that is masked off still reads the first element, so there must be one.
        memory = [b.new(I32, (sizes.product(self.shape) + 1,)) for _ in range(2)]
        self.ends = [replace(flat, shape=self.shape, strides=sizes.contiguous_strides(self.shape)) for flat in memory]

    def resume(self, at: Loop, *whole: Value) -> list[Value]:
        """Returns the ends of the range that it left if it has run, and otherwise those of the whole sequence."""
        ends = (replace(end, shape=at.shape, strides=end.strides[: len(at.shape)]) for end in self.ends)
        return [where(self.ran, at.load(end, mask=self.ran), start) for end, start in zip(ends, whole)]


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
    too_long = sizes.hint(count) > _LONGEST_SEQUENCE
    decline_if(bool(sorter) or dtype == BOOL or too_long, "a sorter, bools, or a sequence of 2**31 elements or more")
    decline_if(side not in (None, "right") and (side != "left" or right), "a side that eager refuses")
    decline_if(b.target.has_dma and count != 0 and not sizes.known_le(1, count), "a sequence that may be empty")
    first = rows.narrow(rows.rank - 1, 0, 1) if rows.rank > 1 else rows.select(0, 0)

    if not sizes.known_le(count, _LONGEST_SEQUENCE):
        assert_at_call(b, sizes.apply("lt", count, 2**31), f"{b.origin.text} takes fewer than 2**31 sorted elements")

    def search(at: Loop, steps: int, earlier: _Stage | None) -> tuple[Value, Value]:
        def goes_right(middle: Value, searching: Value) -> Value:
            bound = cast(at.load(first, [(middle, rows.strides[-1])], searching), dtype)
            return ~op("gt" if right or side == "right" else "ge", bound, at.read(x, dtype))

        low: Value = Const(0, I32)
        high: Value = Const(count, I32)
        if earlier:
            low, high = earlier.resume(at, low, high)
        return _bisect(low, high, steps, goes_right)

    # Each step halves the range. The steps that only a long sequence needs come first, in stages of their own.
    steps, stage = int(min(sizes.bounds(count)[1], _LONGEST_SEQUENCE)).bit_length(), None
    while steps > _STEPS_IN_A_STAGE and not sizes.is_static(count):
        steps -= _STEPS_IN_A_STAGE
        earlier, stage = stage, _Stage(b, count, 2**steps)
        with b.loop(stage.shape) as at:
            for end, value in zip(stage.ends, search(at, _STEPS_IN_A_STAGE, earlier)):
                at.store(end, value)
    return toolkit.each(b, lambda at: search(at, steps, stage)[0])


@lowering("bucketize")
def bucketize(b: Builder, x: Operand, boundaries: View, **options: bool) -> View:
    decline_if(boundaries.rank != 1, "boundaries with several dims")
    return searchsorted(b, boundaries, x, side=None, sorter=None, **options)


@lowering("isin.Tensor_Tensor")
def isin(b: Builder, x: View, members: View, *, assume_unique: bool = False, invert: bool = False) -> View:
    _require_short(members.numel)
    decline_if(assume_unique, "assume_unique")  # a promise that eager's answer depends on
    out, dtype, members = b.result(), common_type(x, members), flattened(b, members)
    with b.loop((*x.shape, *members.shape), [x.rank]) as at:
        found = Reduce("or", at.read(x.unsqueeze(x.rank), dtype).eq(at.read(members, dtype)))
        at.store(out.unsqueeze(x.rank), ~found if invert else found)
    return out
