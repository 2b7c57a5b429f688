"""Lowers reductions and scans. An arg-reduction is two plain ones: the extreme, and the first place that holds it."""

import functools
import math
import re
from collections.abc import Callable, Sequence

import torch

from npu_inductor.frontend.lower.builder import Builder, Layout, Loop
from npu_inductor.frontend.lowerings import scans
from npu_inductor.frontend.lowerings.registry import lowering
from npu_inductor.frontend.lowerings.toolkit import assert_at_call, combiner_for, coordinate, decline_if, is_nan
from npu_inductor.ir import sizes
from npu_inductor.ir.buffers import View
from npu_inductor.ir.scalar_ops import BOOL, F32, F64, I32, I64, STORAGE, identity
from npu_inductor.ir.sizes import Scalar, Size
from npu_inductor.ir.values import Const, Op, Reduce, Scan, Value, cast, op, where

Dims = int | Sequence[int] | None
Results = View | tuple[View, ...]
_EXTREMES = re.compile(r"aten\.(a|arg)?(min|max|minmax)\.")


def reduced_dims(x: View, dims: Dims) -> list[int]:
    """Lists the dims that are reduced. None and an empty list both mean all."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted(dim % x.rank for dim in listed) if x.rank else []


def reduction(
    b: Builder, x: View, dims: Dims, compute: Callable[[Loop, list[int]], Value | Sequence[Value]]
) -> Results:
    """Computes the op's results once for every row of `x` along `dims`."""
    inner = reduced_dims(x, dims)
    if _EXTREMES.match(b.origin.op):  # tracing lets some extremes of nothing through, which eager refuses
        decline_if((count := _count(x, inner)) == 0, "no elements")
        if not sizes.known_le(1, count):
            assert_at_call(b, sizes.apply("gt", count, 0), f"{b.origin.text} needs at least one element")
    single = isinstance(b.out, Layout)
    outs = [b.result()] if single else [b.result(k) for k in range(len(b.out))]
    with b.loop(x.shape or (1,), inner or [0]) as at:
        values = compute(at, inner)
        for out, value in zip(outs, [values] if isinstance(values, Value) else values):
            for dim in inner if out.rank < x.rank else ():
                out = out.unsqueeze(dim)
            at.store(out, value)
    return outs[0] if single else tuple(outs)


def _count(x: View, dims: Sequence[int]) -> Size:
    return sizes.product(x.shape[dim] for dim in dims)


def _plain(name: str, b: Builder, x: View, dim: Dims = None, keepdim: bool = False, **dtype: object) -> Results:
    return reduction(b, x, dim, lambda at, _: Reduce(combiner_for(name, b.out.dtype), at.read(x, b.out.dtype)))


lowering("sum", "prims.sum")(functools.partial(_plain, "add"))
lowering("prod", "prims.prod")(functools.partial(_plain, "mul"))
lowering("amax", "max.default", "prims.amax")(functools.partial(_plain, "maximum"))
lowering("amin", "min.default", "prims.amin")(functools.partial(_plain, "minimum"))


def _truth(name: str, b: Builder, x: View, dim: Dims = None, keepdim: bool = False) -> Results:
    if dim == ():  # unlike the others, these two then reduce nothing
        x, dim = x.unsqueeze(0), 0
    return reduction(b, x, dim, lambda at, _: Reduce(name, at.read(x, BOOL)))


lowering("any")(functools.partial(_truth, "or"))
lowering("all")(functools.partial(_truth, "and"))


@lowering("mean")
def mean(b: Builder, x: View, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Results:
    wide = F64 if b.out.dtype == F64 else F32
    return reduction(b, x, dim, lambda at, dims: Reduce("add", at.read(x, wide)) / _count(x, dims))


def _extreme(name: str, at: Loop, x: View, dims: list[int]) -> tuple[Value, Value]:
    value = at.load(x)
    best = Reduce(combiner_for(name, value.dtype), value)
    place = coordinate(at, *zip(dims, sizes.contiguous_strides([x.shape[dim] for dim in dims])))
    return best, Reduce("minimum", where(value.eq(best) | is_nan(value), place, identity("minimum", place.dtype)))


def _with_place(name: str, b: Builder, x: View, dim: int, keepdim: bool = False) -> Results:
    return reduction(b, x, dim, lambda at, dims: _extreme(name, at, x, dims))


def _place(name: str, b: Builder, x: View, dim: int | None = None, keepdim: bool = False) -> Results:
    return reduction(b, x, dim, lambda at, dims: _extreme(name, at, x, dims)[1])


for _name in ("maximum", "minimum"):
    lowering(f"{_name[:3]}.dim")(functools.partial(_with_place, _name))
    lowering(f"arg{_name[:3]}")(functools.partial(_place, _name))


def _spread(at: Loop, x: View, dims: list[int], correction: Scalar | None) -> tuple[Value, Value, Value]:
    """Returns the mean, and the variance as a value and a scale whose square multiplies it.

    Eager works in doubles, so neither a large mean nor squares past fp32's range may cost accuracy.
    """
    count = _count(x, dims)
    freedom = sizes.apply("max", count - (1 if correction is None else correction), 0)
    value = at.load(x)
    if value.dtype == F32 and at.builder.target.has_fp64 and sizes.known_le(1, count):
        # One sweep. Measured from a sample, the cancellation is at most `count`-fold, which doubles absorb.
        first = functools.reduce(lambda view, dim: view.narrow(dim, 0, 1), dims, x)
        shift = at.read(first, F64)
        shift = where(abs(shift) < math.inf, shift, 0)
        distance = cast(value, F64) - shift
        total, squares = Reduce("add", distance), Reduce("add", distance * distance)
        variance = op("maximum", squares - total * total / count, 0) / freedom
        return shift + total / count, variance, Const(1, F64)
    least, most = Reduce("minimum", value), Reduce("maximum", value)
    # The sum of equal elements rounds, but their variance must be exactly 0.
    centre = where(least.eq(most), most, Reduce("add", value) / count)
    # A power of two near the largest magnitude, so that scaling is exact.
    bits = Op("bitcast", I32 if value.dtype == F32 else I64, (op("maximum", op("maximum", most, -least), 1),))
    scale = Op("bitcast", value.dtype, (bits & (0x7F800000 if value.dtype == F32 else 0x7FF << 52),))
    scale = op("minimum", scale, 2.0**126 if value.dtype == F32 else 1)
    distance = (value - centre) * (1 / scale)
    total, squares = Reduce("add", distance), Reduce("add", distance * distance)
    return centre, op("maximum", squares - total * total / count, 0) / freedom, scale


def _variance(
    root: bool, b: Builder, x: View, dim: Dims = None, *, correction: Scalar | None = None, keepdim: bool = False
) -> Results:
    def compute(at: Loop, dims: list[int]) -> Sequence[Value]:
        centre, variance, scale = _spread(at, x, dims, correction)
        result = op("sqrt", variance) * scale if root else variance * scale * scale
        return result, centre  # `var` and `std` have no place for the second

    return reduction(b, x, dim, compute)


lowering("var.correction", "var_mean.correction")(functools.partial(_variance, False))
lowering("std.correction", "std_mean.correction")(functools.partial(_variance, True))


def _scan(name: str, b: Builder, x: View, dim: int, *, dtype: torch.dtype | None = None) -> View:
    if (parts := scans.parts_for(b, x, dim)) > 1:
        return scans.scan_in_parts(b, name, x, dim, parts)
    out = b.result()
    with b.loop(x.shape or (1,), reduced_dims(x, dim) or [0]) as at:
        value = at.read(x, out.dtype)
        if out.dtype == F32 and b.target.eager.scans_in_fp64 and b.target.has_fp64:
            value = cast(value, F64)
        # A single element is its own scan.
        at.store(out, Scan(combiner_for(name, value.dtype), value) if x.rank and x.shape[dim] != 1 else value)
    return out


lowering("cumsum")(functools.partial(_scan, "add"))
lowering("cumprod")(functools.partial(_scan, "mul"))


def _running_extreme(name: str, b: Builder, x: View, dim: int) -> tuple[View, View]:
    """Scans for extremes and their places. Eager points at the last of equal ones, and at the last NaN."""
    values, places = b.result(0), b.result(1)
    if not x.rank or x.shape[dim] == 1:
        return b.copy(values, x), b.copy(places, 0)
    dim %= x.rank
    with b.loop(x.shape, [dim]) as at:
        value = at.load(x)
        best = Scan(combiner_for(name, value.dtype), value)
        # Of two zeros, the later one stands.
        at.store(values, where(value.eq(best), value, best))
        at.store(places, Scan("maximum", where(value.eq(best) | is_nan(value), coordinate(at, (dim, 1)), 0)))
    return values, places


lowering("cummax")(functools.partial(_running_extreme, "maximum"))
lowering("cummin")(functools.partial(_running_extreme, "minimum"))


def _log_add_exp(x: Value, y: Value) -> Value:
    low, high = op("minimum", x, y), op("maximum", x, y)
    return where(low.eq(high) & abs(low).eq(math.inf), low, high + op("log1p", op("exp", low - high)))


@lowering("logcumsumexp")
def logcumsumexp(b: Builder, x: View, dim: int) -> View:
    """Scans by doubling: after round k, each element covers the 2^k up to itself."""
    size = x.shape[dim] if x.rank else 1
    decline_if(not isinstance(size, int), "a dim whose length varies")
    for reach in (1 << k for k in range(max(size - 1, 0).bit_length())):
        dim %= x.rank
        wider = b.like(b.out, STORAGE[b.out.dtype][0])
        with b.loop(x.shape) as at:
            inside = coordinate(at, (dim, 1)) >= reach
            earlier = at.load(x.narrow(dim, -reach, size), mask=inside)
            at.store(wider, where(inside, _log_add_exp(earlier, at.load(x)), at.load(x)))
        x = wider
    return b.copy(b.result(), x)
