"""Takes in one sweep the reductions that would otherwise wait for another's result: online softmax and variance.

A summary is a few reductions of a piece of a row, from which those of several pieces can be joined. The pieces are the
trips of a loop, or the parts of a row that cores share. A row that stays on chip needs none of this.
"""

import abc
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from npu_inductor.codegen.triton.passes.variants import map_variants
from npu_inductor.ir import sizes as sz
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.scalar_ops import F32, FLOATS, I32, identity
from npu_inductor.ir.sweeps import needed, schedule
from npu_inductor.ir.values import Checked, Const, Load, Op, Position, Reduce, Value, cast, op, walk, where
from npu_inductor.targets.triton import TritonTarget

# Combines over the pieces a function of each one's fields.
Total = Callable[[str, Callable[..., Value]], Value]


@dataclass(frozen=True)
class Summary(abc.ABC):
    x: Value
    mask: Value | None = None  # which elements count

    @property
    @abc.abstractmethod
    def fields(self) -> tuple[Reduce, ...]:
        """Gives the reductions of a piece, each after those that it needs. An empty piece has their identities."""

    @abc.abstractmethod
    def joined(self, total: Total) -> tuple[Value, ...]:
        """Gives the fields of several pieces together."""

    def of_two(self, first: Sequence[Value], second: Sequence[Value]) -> tuple[Value, ...]:
        return self.joined(lambda combiner, term: op(combiner, term(*first), term(*second)))

    def of_parts(self, parts: Sequence[Value]) -> tuple[Value, ...]:
        """Joins the pieces that lie along a kernel's inner axes."""
        return self.joined(lambda combiner, term: Reduce(combiner, term(*parts)))

    def _reduce(self, combiner: str, term: Value) -> Reduce:
        return Reduce(combiner, term if self.mask is None else where(self.mask, term, identity(combiner, term.dtype)))


class Exponentials(Summary):
    """Holds the maximum, and the sum of exponentials that are measured from it."""

    @property
    def fields(self) -> tuple[Reduce, ...]:
        top = self._reduce("maximum", self.x)
        return top, self._reduce("add", op("exp", self.x - _finite(top)))

    def joined(self, total: Total) -> tuple[Value, ...]:
        highest = total("maximum", lambda top, _: top)
        return highest, total("add", lambda top, mass: mass * op("exp", _finite(top) - _finite(highest)))


class Moments(Summary):
    """Holds the count, a centre near the mean, and the sums of the distances from it and of their squares.

    The first sum measures the centre's rounding error, so a large mean costs no accuracy.
    """

    @property
    def fields(self) -> tuple[Reduce, ...]:
        count = self._reduce("add", Const(1, self.x.dtype))
        centre = self._reduce("add", self.x * _share(count))
        distance = self.x - centre
        return count, centre, self._reduce("add", distance), self._reduce("add", distance * distance)

    def joined(self, total: Total) -> tuple[Value, ...]:
        count = total("add", lambda own, *_: own)
        rough = total("add", lambda own, centre, *_: centre * (own * _share(count)))
        error = total("add", lambda *piece: _about(rough, *piece)[0]) * _share(count)
        mean = where(abs(error) < math.inf, rough + error, rough)
        return (
            count,
            mean,
            total("add", lambda *piece: _about(mean, *piece)[0]),
            total("add", lambda *piece: _about(mean, *piece)[1]),
        )


class ScaledMoments(Summary):
    """Holds the greatest magnitude, and the moments in a unit near that, so that no square overflows."""

    @property
    def fields(self) -> tuple[Reduce, ...]:
        top = self._reduce("maximum", abs(self.x))
        return top, *Moments(self.x * (1 / _unit(top)), self.mask).fields

    def joined(self, total: Total) -> tuple[Value, ...]:
        highest = total("maximum", lambda top, *_: top)

        def in_one_unit(combiner: str, term: Callable[..., Value]) -> Value:
            def converted(top: Value, count: Value, centre: Value, first: Value, second: Value) -> Value:
                ratio = _unit(top) / _unit(highest)
                return term(count, centre * ratio, first * ratio, second * ratio * ratio)

            return total(combiner, converted)

        return highest, *Moments(self.x).joined(in_one_unit)


def _finite(value: Value) -> Value:
    most = torch.finfo(value.dtype).max
    return op("minimum", op("maximum", value, -most), most)


def _share(count: Value) -> Value:
    return 1 / op("maximum", count, 1)


def _unit(top: Value) -> Value:
    """Gives a power of two, from 1 to 2^126, that is near an fp32 magnitude."""
    bounded = op("minimum", op("maximum", top, 1), 2.0**126)
    return Op("bitcast", F32, (Op("bitcast", I32, (bounded,)) & 0x7F800000,))


def _about(point: Value, count: Value, centre: Value, first: Value, second: Value) -> tuple[Value, Value]:
    """Gives the sums of the distances from another point, and of their squares."""
    step = centre - point
    moved = first + count * step
    return moved, where(second < math.inf, second + step * (first + moved), second)


class SummarisedKernel(Kernel):
    """Computes all the fields of a summary in one sweep. It means what a plain kernel of the same values does."""

    @cached_property
    def summaries(self) -> list[Summary]:
        reduces = [value for value in self.values if isinstance(value, Reduce)]
        found = ((one, reduce) for reduce in reduces for one in _might_end_in(reduce.args[0]))
        return [one for one, last in found if one.fields[-1] is last and set(one.fields) <= set(reduces)]

    @cached_property
    def depth_of(self) -> dict[Value, int]:
        sources: dict[Value, tuple[Value, ...]]
        sources = {field: one.fields[0].args for one in self.summaries for field in one.fields[1:]}
        result: dict[Value, int] = {}
        for value in self.values:
            args = sources.get(value, value.args)
            result[value] = max((result.get(arg, 0) for arg in args), default=0) + isinstance(value, Reduce)
        return result


def summaries_in(kernel: Kernel, reduces: Sequence[Value]) -> list[Summary]:
    """Lists a kernel's summaries whose fields are among these reductions."""
    return (
        [one for one in kernel.summaries if one.fields[-1] in reduces] if isinstance(kernel, SummarisedKernel) else []
    )


def _might_end_in(term: Value, mask: Value | None = None) -> Iterator[Summary]:
    match term:
        case Op(name="where", args=(inside, masked, _)) if mask is None:
            yield from _might_end_in(masked, inside)
        case Op(name="exp", args=(Op(name="sub", args=(x, _)),)):
            yield Exponentials(x, mask)
        case Op(name="mul", args=(Op(name="sub", args=(x, _)), _)) if x.dtype in FLOATS:
            scaled = ScaledMoments(x.args[0], mask) if _is(x, "mul") and x.dtype == F32 else None
            yield scaled if scaled and scaled.fields[-1] is Moments(x, mask).fields[-1] else Moments(x, mask)


def allow_summaries(program: Program, target: TritonTarget) -> Program:
    """Lets later passes summarise. Only they know whether a row will be in pieces."""
    return map_variants(program, lambda variant: [variant._replace(may_summarise=True)])


def summarise(kernel: Kernel, target: TritonTarget) -> Kernel:
    """Returns a kernel with the same results and fewer sweeps, or else the one given."""
    if not kernel.inner_axes or kernel.scans or kernel.scatters or type(kernel) is not Kernel:
        return kernel
    if not sz.known_le(1, sz.product(kernel.sizes[kernel.outer :])):
        return kernel
    new: dict[Value, Value] = {}
    for value in kernel.values:
        made = None
        if isinstance(value, Reduce) and value.combiner == "add" and value.dtype in FLOATS:
            (term,) = value.args
            made = _exponentials(term, new) or _moments(kernel, term, new) or _picked(kernel, term, new, target)
        new[value] = made or value.rebuild([new[arg] for arg in value.args])
    stores = tuple(store._replace(value=new[store.value]) for store in kernel.stores)
    result = SummarisedKernel(kernel.sizes, kernel.outer, stores, kernel.origins, kernel.when)
    return result.simplified() if len(schedule(result).sweeps) < len(schedule(kernel).sweeps) else kernel


def _is(value: Value, *names: str) -> bool:
    return isinstance(value, Op) and value.name in names


def _exponentials(term: Value, new: dict[Value, Value]) -> Value | None:
    """Rewrites the sum of `exp(x - shift)`, where the shift is the maximum wherever that is finite."""
    if not (_is(term, "exp") and _is(term.args[0], "sub")):
        return None
    x, shift = term.args[0].args
    top = Reduce("maximum", x)
    if shift not in (top, where(abs(top).eq(math.inf), 0, top)):
        return None
    top, mass = Exponentials(new[x]).fields
    # The factor is 1, but for a maximum that is not finite, where it gives what the sum would have been.
    return mass * op("exp", top - new[shift])


def _moments(kernel: Kernel, term: Value, new: dict[Value, Value]) -> Value | None:
    """Rewrites the sum of `(x - mean) * factor` or of its square. The factor is optional."""
    is_square = _is(term, "mul") and term.args[0] is term.args[1]
    distance, factor = term.args[0] if is_square else term, None
    if not (is_square or Reduce("add", term * term) in kernel.axes_of):
        return None
    if _is(distance, "mul") and term.dtype == F32 and not kernel.axes_of[distance.args[1]] & kernel.inner_axes:
        distance, factor = distance.args
    if not _is(distance, "sub"):
        return None
    x, mean = distance.args
    # The count is one value for all summaries, so they must share the first sweep.
    if kernel.depth_of[x] or kernel.axes_of[mean] & kernel.inner_axes or not _is_mean(mean, x):
        return None
    if factor is None:
        first, second = _about(new[mean], *Moments(x).fields)
    else:
        top, *fields = ScaledMoments(x).fields
        first, second = _about(new[mean] * (1 / _unit(top)), *fields)
        ratio = _unit(top) * new[factor]
        first, second = first * ratio, second * ratio * ratio
    return op("maximum", second, 0) if is_square else first


def _is_mean(value: Value, x: Value) -> bool:
    """Tells whether a value is made of the sum of `x`. Then an infinite element makes the variance NaN."""
    match value:
        case Op(name="mul" | "div", args=(total, _)):
            return total is Reduce("add", x)
        case Op(name="where", args=(_, extreme, mean)):
            return extreme is Reduce("maximum", x) and _is_mean(mean, x)
    return False


def _picked(kernel: Kernel, term: Value, new: dict[Value, Value], target: TritonTarget) -> Value | None:
    """Rewrites the sum of a term that is zero but at one place of the row, as in a cross-entropy, to that term."""
    choice, axis = term, kernel.rank - 1
    while _is(choice, "round_f16", "round_bf16"):
        choice = choice.args[0]
    if not (_is(choice, "where") and _is(choice.args[0], "eq") and choice.args[2] is Const(0, term.dtype)):
        return None
    place, label = choice.args[0].args
    if not isinstance(place, Position) or place.index != Index.axis(axis, kernel.rank) or kernel.outer != axis:
        return None
    if axis in kernel.axes_of[label] or any(value.dtype in FLOATS for value in walk([label])):
        return None
    along = needed(kernel, [term])
    loads = [value.access for value in along if isinstance(value, Load)]
    if any(isinstance(value, Checked) for value in along) or any(one.buffer in kernel.writes for one in loads):
        return None
    # A tile of several rows would fetch these elements one by one. Only a contiguous row makes a tile by itself.
    if target.has_dma and any(one.index.strides[axis] != 1 for one in loads):
        return None
    inside = op("minimum", op("maximum", new[label], 0), kernel.sizes[axis] - 1)
    at = dict(new)
    for value in along:
        made = value.rebuild([at[arg] for arg in value.args])
        if isinstance(made, Position):
            step = made.index.strides[axis]
            made = Position(_without_last(made.index), made.dtype) + cast(inside, made.dtype) * step
        elif isinstance(made, Load) and axis in (index := made.access.index).axes:
            gathers = (*made.access.gathers, (inside, index.strides[axis]))
            made = Load(made.access._replace(index=_without_last(index), gathers=gathers))
        at[value] = made
    return at[term] + 0  # a sum is never -0.0


def _without_last(index: Index) -> Index:
    return index._replace(strides=(*index.strides[:-1], 0))
