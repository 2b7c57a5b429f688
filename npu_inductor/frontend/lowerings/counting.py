"""Lowers histograms: `histc` and `bincount`."""

import math
import operator
from collections.abc import Callable

import torch
from torch import fx

from npu_inductor.frontend.lower import extern_calls
from npu_inductor.frontend.lower.builder import Builder, Loop
from npu_inductor.frontend.lower.symbols import SymbolScope
from npu_inductor.frontend.lowerings.registry import lowering
from npu_inductor.frontend.lowerings.toolkit import coordinate, decline_if, flattened
from npu_inductor.ir import nodes, sizes
from npu_inductor.ir.buffers import View
from npu_inductor.ir.scalar_ops import BOOL, F32, F64, I32, I64
from npu_inductor.ir.sizes import Scalar, Size
from npu_inductor.ir.values import Const, Reduce, Value, cast, op, where

aten = torch.ops.aten

_FEW_COMPARISONS = 1 << 22  # they take less time than the launch that clears the bins for a scatter
_FEW_BINS = 1024  # comparing with so many, in vectors, beats scattering element by element
_LONG, _PARTS = 1 << 16, 16  # threads count so many elements in parts, each into bins of its own
_NO_BIN = -1


def _count(b: Builder, out: View, x: View, bin_of: Callable[[Loop, Value], Value], weights: View | None = None) -> View:
    """Adds 1, or its weight, to the bin of each element of a vector. `bin_of` gives an int32, or `_NO_BIN`."""
    (count,), (bins,) = x.shape, out.shape
    if count == 0 or bins == 0:
        return b.copy(out, 0)
    wide = out.dtype if weights else I32 if b.target.has_dma or sizes.known_le(count, 2**31 - 1) else I64
    places = b.new(I32, x.shape)
    with b.loop(x.shape) as at:
        at.store(places, bin_of(at, at.load(x)))

    is_small = sizes.hint(bins) * sizes.hint(count) <= _FEW_COMPARISONS and sizes.is_static(count)
    if (b.target.launch_bound and is_small) or (b.target.has_dma and sizes.known_le(bins, _FEW_BINS)):
        with b.loop((bins, count), [1]) as at:
            inside = at.load(places).eq(at.position((0, 1), dtype=I32))
            term = where(inside, at.read(weights, wide), 0) if weights else cast(inside, wide)
            at.store(out.unsqueeze(1), Reduce("add", term))
        return out

    # Weights are added in eager's order.
    is_long = not (weights or b.target.launch_bound) and sizes.hint(count) >= max(_LONG, 4 * _PARTS * sizes.hint(bins))
    parts = _PARTS if is_long else 1
    length = sizes.apply("floordiv", count + parts - 1, parts)
    totals = b.copy(b.new(wide, (parts, bins)), 0)
    with b.loop((parts, length), [1]) as at:
        exists = None if sizes.normal(length * parts) == count else coordinate(at, (0, length), (1, 1)) < count
        place = at.load(places.unflatten(0, parts, length), mask=exists)
        counted = place >= 0 if exists is None else (place >= 0) & exists
        term = at.read(weights, wide) if weights else Const(1, wide)
        at.store(totals.narrow(1, 0, 1), term, [(op("maximum", place, 0), 1)], counted, "add")
    if parts == 1:
        return b.copy(out, totals.select(0, 0))
    with b.loop(totals.shape, [0]) as at:
        at.store(out, Reduce("add", at.load(totals)))
    return out


def _range_of(b: Builder, x: View, dtype: torch.dtype) -> tuple[View, View]:
    """Finds the least and the greatest element, and moves them apart if they are equal."""
    decline_if(not sizes.known_le(1, x.numel), "no range, and maybe no elements")
    low, high = b.new(dtype, ()), b.new(dtype, ())
    with b.loop(x.shape, [0]) as at:
        least = Reduce("minimum", at.read(x, dtype))
        most: Value = Reduce("maximum", at.read(x, dtype))
        if dtype.is_floating_point:
            most = at.check(most, (least > -math.inf) & (most < math.inf), 0, "the range is not finite")
        margin = cast(least.eq(most), dtype)
        at.store(low, least - margin)
        at.store(high, most + margin)
    return low, high


@lowering("histc")
def histc(b: Builder, x: View, bins: int = 100, min: Scalar = 0, max: Scalar = 0) -> View:
    is_float = x.dtype.is_floating_point
    decline_if(is_float and x.dtype not in (F32, F64), "16-bit floats, in which eager also counts")
    decline_if(x.dtype == BOOL or (not is_float and x.buffer.device.type == "cpu"), "a dtype that eager refuses")
    decline_if(not all(map(sizes.is_static, (bins, min, max))), "bins that vary")
    is_valid = 0 < bins < 2**24 and -(2**31) < min <= max < 2**31 and (is_float or min % 1 == max % 1 == 0)
    decline_if(not is_valid, "bins that eager may refuse, or a vast range")
    x, dtype = flattened(b, x), x.dtype if is_float else I64
    ends = _range_of(b, x, dtype) if min == max else (min, max)
    # An integer is then its own bin, which spares a division.
    is_identity = not is_float and min != max and bins - (max - min) in (0, 1)

    def bin_of(at: Loop, value: Value) -> Value:
        value = value if is_identity else cast(value, dtype)
        low, high = (at.read(end, value.dtype) for end in ends)
        place = value - low
        if not is_identity:
            place = op("div" if is_float else "truncdiv", place * bins, high - low)
        place = op("maximum", op("minimum", cast(place, I32), bins - 1), 0)
        return where((value >= low) & (value <= high), place, _NO_BIN)

    return _count(b, b.result(), x, bin_of)


def _needs_only_first(node: fx.Node, count: Size) -> bool:
    """Tells whether the graph looks at no more than so many elements of a vector, and not at its length."""

    def is_prefix(user: fx.Node) -> bool:
        ends = user.args[2:4] if user.target is aten.slice.Tensor else ()
        return len(ends) == 2 and all(isinstance(end, int) and end >= 0 and sizes.known_le(end, count) for end in ends)

    def is_lower_bound(test: fx.Node) -> bool:
        bound = test.args[1] if test.target is operator.ge else None
        return isinstance(bound, int) and sizes.known_le(bound, count)

    return all(
        all(map(is_lower_bound, user.users)) if user.target is aten.sym_size.int else is_prefix(user)
        for user in node.users
    )


def bincount(
    b: Builder, scope: SymbolScope, traced: torch.Tensor, x: View, weights: View | None = None, minlength: Size = 0
) -> View:
    """Counts into `minlength` bins if the graph says that there are no more, or ignores any more.

    Otherwise the result's size depends on the data, and the host reads it.
    """
    is_valid = x.rank == 1 and not x.dtype.is_floating_point and x.dtype != BOOL and sizes.known_le(0, minlength)
    decline_if(not is_valid or not all(map(b.is_usable, filter(None, (x, weights)))), "operands that eager may refuse")
    if weights:
        is_usual = weights.shape == x.shape and weights.dtype == traced.dtype and sizes.known_le(1, x.numel)
        decline_if(not is_usual, "weights of another shape or dtype")
    (length,), node = traced.shape, b.path[-1]
    is_promised = not scope.unbound(length) and scope.convert(length) == minlength
    if is_promised or (node.target is aten.bincount.default and _needs_only_first(node, minlength)):
        bins = minlength
    else:
        needed, bins = b.new(I64, ()), scope.fresh(length, is_size=True)
        with b.loop(x.shape, [0]) as at:
            most = op("maximum", Reduce("maximum", at.read(x, I64)), at.read(minlength, I64) - 1)
            least = Reduce("minimum", at.read(x, I64))
            at.store(needed, at.check(most + 1, (least >= 0) & (most < 2**31 - 1), 0, "a value is negative or vast"))
        b.steps.append(nodes.Assign(bins, needed, b.origin))
        extern_calls.expect(b, scope, bins, length)
    scope.bind(length, bins)

    def bin_of(at: Loop, value: Value) -> Value:
        fits = value < at.read(bins, value.dtype)
        if is_promised:
            value = at.check(value, (value >= 0) & fits, 0, "a value is negative, or past the size that was promised")
        else:
            value = at.check(value, value >= 0, 0, "a value is negative")
        return where(fits, cast(value, I32), _NO_BIN)

    return _count(b, b.new(traced.dtype, (bins,)), x, bin_of, weights)
