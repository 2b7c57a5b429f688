"""Defines matmul, convolution and attention as steps, on every target.

Each operand has its own element type, and sums are kept in fp32 or wider. Until `select_implementations` has run, a
step also holds the library call that does the same.
"""

import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from npu_inductor.ir import sizes
from npu_inductor.ir.buffers import Buffer, View
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.nodes import Call
from npu_inductor.ir.scalar_ops import F32, STORAGE
from npu_inductor.ir.sizes import Scalar, Size
from npu_inductor.ir.steps import Origin, Resources, Step, resources, union
from npu_inductor.ir.values import Access, Const, Fault, Load, Parameter, Position, Value, cast, walk
from npu_inductor.plan.def_use import leaves

Pair = tuple[Size, Size]  # along the height and the width
CHANNELS_LAST = (0, 2, 3, 1)
MATRIX_FLOATS = (F32, torch.bfloat16, torch.float16)  # the float types that our own contractions take


@dataclass(frozen=True)
class Lambda:
    """Holds a scalar function. Parameter 0 is its argument, and the others are the elements of `captured` there.

    A `score_mod` may also hold positions, loads and checks, with an axis for each dim of the scores.
    """

    result: Value
    captured: tuple[View, ...] = ()

    @property
    def operands(self) -> tuple[object, ...]:
        """Gives its captured views, and the scalars that its constants and positions hold."""
        values = walk([self.result])
        indices = [(value.index.strides, value.index.offset) for value in values if isinstance(value, Position)]
        return *self.captured, *indices, *(value.value for value in values if isinstance(value, Const))

    def at(self, argument: Value, shape: tuple[Size, ...], coordinates: Sequence[Index], rank: int) -> Value:
        """Returns its result at a point of its shape, given as indices over `rank` axes of a kernel."""
        captured = (Load(Access(view.buffer, view.dtype, view.expand(shape).index)) for view in self.captured)

        def moved(value: Value, args: Sequence[Value] = ()) -> Value:
            return value.rebuild(args, lambda index: index.substitute(coordinates, rank))

        given, new = (argument, *map(moved, captured)), dict[Value, Value]()
        for value in walk([self.result]):
            args = [new[arg] for arg in value.args]
            new[value] = given[value.position] if isinstance(value, Parameter) else moved(value, args)
        return new[self.result]

    def over(self, source: View, destination: View, origins: tuple[Origin, ...]) -> Kernel:
        """Returns the kernel that applies it to each element of `source`."""
        return self.along_dims(source, destination, origins).simplified()

    def along_dims(self, source: View, destination: View, origins: tuple[Origin, ...]) -> Kernel:
        """Returns that kernel with an axis for each dim."""
        shape = destination.shape
        accesses = [Access(view.buffer, view.dtype, view.expand(shape).index) for view in (source, *self.captured)]
        store = Store(Access(destination.buffer, destination.dtype, destination.index), self.result)
        kernel = Kernel(shape, len(shape), (store,), origins)
        kernel = kernel.rewrite(lambda value: Load(accesses[value.position]) if isinstance(value, Parameter) else value)
        widened = cast(kernel.stores[0].value, STORAGE[destination.dtype][0])
        return replace(kernel, stores=(store._replace(value=widened),))


@dataclass(frozen=True)
class Blocks:
    """Cuts the scores into blocks of `queries` by `keys`, both multiples of 16, and hides all but the visible."""

    visible: View  # bool [batch, head, block of queries, block of keys]
    queries: int
    keys: int


@dataclass(frozen=True)
class KeySpans:
    """Says for each block of `queries` that the keys before `first` and from `end` on are hidden anyway."""

    first: View  # int32 [batch, head of the keys, block of queries]
    end: View
    queries: int


def _bytes(view: View) -> int:
    lengths = [size for size, stride in zip(view.shape, view.strides) if stride != 0]
    return sizes.hint(sizes.product(lengths)) * view.dtype.itemsize


@dataclass(frozen=True, eq=False, kw_only=True)
class Contraction(Step):
    """Gives what matmul, convolution and attention share as steps.

    Nothing runs unless `when` holds, a scalar whose addresses have no axes. Only a generated step may have one.
    """

    origins: tuple[Origin, ...] = ()
    library: Call | None = None
    when: Value | None = None

    @property
    def title(self) -> str:
        """Names its kind, for the report and for messages."""
        return re.sub(r"\B(?=[A-Z])", " ", type(self).__name__).lower()

    @property
    def operands(self) -> tuple[object, ...]:
        """Gives the views, scalars and captured views that it reads."""
        raise NotImplementedError

    @property
    def results(self) -> tuple[View, ...]:
        raise NotImplementedError

    @property
    def flops(self) -> int:
        """Estimates its multiplications and additions."""
        raise NotImplementedError

    @property
    def bytes_moved(self) -> int:
        """Estimates its traffic, with each element that it touches counted once."""
        touched = (one.whole if isinstance(one, Buffer) else one for one in leaves((self.operands, self.results)))
        return sum(map(_bytes, {view for view in touched if isinstance(view, View)}))

    @cached_property
    def is_generated(self) -> bool:
        return self.library is None

    @cached_property
    def reads(self) -> Resources:
        layouts = resources(self.results) - {view.buffer for view in self.results}
        predicate = Kernel((), 0, (), when=self.when).reads
        return resources(self.operands) | layouts | predicate | (self.library.reads if self.library else Resources())

    @cached_property
    def writes(self) -> Resources:
        return self.library.writes if self.library else frozenset(view.buffer for view in self.results)


@dataclass(frozen=True, eq=False, kw_only=True)
class Product(Contraction):
    """Computes `out = epilogue(a · prologue(b))`.

    With a `consumer`, a pointwise kernel whose axes walk `matrix` in order and whose last axis is its columns, the
    result goes to that kernel alone and is never stored. With `packed`, `b` is in the layout of the target's routine.
    """

    a: View
    b: View
    out: View
    prologue: Lambda | None = None
    epilogue: Lambda | None = None
    consumer: Kernel | None = None
    packed: bool = False

    @property
    def matrix(self) -> View:
        """Gives the result as [batch, rows, columns]."""
        return self.out

    @property
    def operands(self) -> tuple[object, ...]:
        fused = self.consumer.reads - {self.out.buffer} if self.consumer else ()
        return self.a, self.b, *(function.operands for function in (self.prologue, self.epilogue) if function), *fused

    @property
    def results(self) -> tuple[View, ...]:
        return (self.out,)

    @cached_property
    def writes(self) -> Resources:
        return self.consumer.writes if self.consumer else frozenset([self.out.buffer])


@dataclass(frozen=True, eq=False, kw_only=True)
class Matmul(Product):
    """Multiplies `a` [batch, m, k] by `b` [batch, k, n].

    For a Triton target `b` may have k in several dims, outermost first, and the prologue may hold positions along
    the dims of `b`. The consumer's axes there are any along which the result is read once.
    """

    @property
    def flops(self) -> int:
        return 2 * sizes.hint(sizes.product((*self.out.shape, self.a.shape[-1])))


@dataclass(frozen=True, eq=False, kw_only=True)
class Matmuls(Contraction):
    """Does several generated products of one matrix `a` in one launch. None reads what another writes.

    With a `consumer`, a pointwise kernel that reads all their results at the same place, none of those is stored.
    """

    parts: tuple[Matmul, ...]
    consumer: Kernel | None = None

    @property
    def operands(self) -> tuple[object, ...]:
        fused = self.consumer.reads - {part.out.buffer for part in self.parts} if self.consumer else ()
        return *dict.fromkeys(operand for part in self.parts for operand in part.operands), *fused

    @property
    def results(self) -> tuple[View, ...]:
        return tuple(part.out for part in self.parts)

    @property
    def flops(self) -> int:
        return sum(part.flops for part in self.parts)

    @cached_property
    def writes(self) -> Resources:
        return self.consumer.writes if self.consumer else union(part.writes for part in self.parts)


class Codes(NamedTuple):
    """Says how integers are stored: each is `bias` plus a field of its word, which starts `shift` bits up."""

    bits: int
    signed: bool
    shift: Index
    bias: int


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantisedMatmul(Product):
    """Multiplies `a` [batch, m, k] by `(code - zero) * scale + offset`, for a routine of the target's.

    `b` holds the codes' words. It and the factors have a dim for the batch, `depth_dims` that split k, and then those
    that split n. Along both, a factor's dims walk its groups as one, and then come those that stay within a group.
    """

    codes: Codes
    depth_dims: int
    zero: View | None
    scale: View | None
    offset: View | None
    rounding: tuple[torch.dtype, ...]  # the types that the difference, the product and the sum go through

    @property
    def operands(self) -> tuple[object, ...]:
        return *super().operands, self.zero, self.scale, self.offset

    @property
    def flops(self) -> int:
        return 2 * sizes.hint(sizes.product((*self.out.shape, self.a.shape[-1])))


class Grouping(enum.Enum):
    """Says what the integers of a grouped matmul mean. A range begins where the one before it ends."""

    ROWS = enum.auto()  # where each range of rows ends: out[0, range] = a[0, range] · b[g]. Any further rows are zero.
    DEPTH = enum.auto()  # where each range of k ends: out[g] = a[0, :, range] · b[0, range]
    CHOICES = enum.auto()  # which matrix to take, checked already: out[g] = a[g] · b[groups[g]]


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupedMatmul(Contraction):
    """Multiplies parts of `a` [batch, m, k] and `b` [batch, k, n] that integers on the device pick, one a group.

    For a Triton target, whole matrices of `b` may have a prologue and k in several dims, as those of a `Matmul`.
    """

    a: View
    b: View
    out: View
    groups: View
    grouping: Grouping
    prologue: Lambda | None = None

    @property
    def fault(self) -> Fault:
        return Fault(f"offsets decrease, or lie outside the matrix, in {self.origins[0].text}", is_index=False)

    @property
    def busy_groups(self) -> int:
        """Estimates how many groups may have work."""
        count = sizes.hint(self.groups.numel)
        return min(count, sizes.hint(self.a.shape[1])) if self.grouping is Grouping.ROWS else count

    @property
    def operands(self) -> tuple[object, ...]:
        return self.a, self.b, self.groups, self.prologue and self.prologue.operands

    @property
    def results(self) -> tuple[View, ...]:
        return (self.out,)

    @property
    def flops(self) -> int:
        return 2 * sizes.hint(sizes.product((*self.a.shape, self.b.shape[-1])))

    @property
    def bytes_moved(self) -> int:
        unread = max(sizes.hint(self.b.shape[0]) - self.busy_groups, 0)
        stacked = (
            view for view in (self.b, *(self.prologue.captured if self.prologue else ())) if view.strides[0] != 0
        )
        return super().bytes_moved - unread * sum(_bytes(view.select(0, 0)) for view in stacked)


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolution(Product):
    """Convolves `a` [image, channel, y, x] with `b` [output channel, channel of its group, y, x]."""

    window: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: Size

    @property
    def matrix(self) -> View:
        """Gives a channels-last result as one matrix, with a row for each pixel."""
        images, channels, height, width = self.out.shape
        shape = (1, sizes.product((images, height, width)), channels)
        return replace(self.out, shape=shape, strides=sizes.contiguous_strides(shape))

    @property
    def operands(self) -> tuple[object, ...]:
        return *super().operands, self.stride, self.padding, self.dilation, self.groups

    @property
    def flops(self) -> int:
        taps = sizes.hint(sizes.product((self.a.shape[1], *self.window))) // sizes.hint(self.groups)
        return 2 * sizes.hint(sizes.product(self.out.shape)) * taps


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(Contraction):
    """Computes `out = softmax(score_mod(scale · q k')) v` on [batch, head, position, feature]. Heads may be grouped."""

    q: View
    k: View
    v: View
    out: View
    logsumexp: View | None  # None if the statistics for the backward are in the library's own form
    scale: Scalar
    causal: bool  # query i sees keys 0 to i
    score_mod: Lambda | None = None
    blocks: Blocks | None = None
    spans: KeySpans | None = None
    empty_logsumexp: float = 0.0  # of a query that sees no key. Its `out` is zero.

    @property
    def group(self) -> Size:
        """Counts the query heads that share a head of the keys."""
        return sizes.apply("floordiv", self.q.shape[1], self.k.shape[1])

    @cached_property
    def scores(self) -> View:
        """Stands for the scores [batch, head, query, key], which are never stored."""
        shape = (*self.q.shape[:3], self.k.shape[2])
        return Buffer("scores", F32, shape, sizes.contiguous_strides(shape), self.out.buffer.device).whole

    @cached_property
    def score_kernel(self) -> Kernel | None:
        """Gives `score_mod` as a kernel that updates `scores` in place, with an axis for each dim."""
        return self.score_mod.along_dims(self.scores, self.scores, self.origins) if self.score_mod else None

    @property
    def mask(self) -> View | None:
        """Gives the tensor that `score_mod` adds to the scores, if that is all that it does."""
        if not (self.score_mod and len(self.score_mod.captured) == 1):
            return None
        return self.score_mod.captured[0] if self.score_mod == adding(self.score_mod.captured[0]) else None

    @property
    def operands(self) -> tuple[object, ...]:
        modifying = tuple(self.score_kernel.reads - {self.scores.buffer}) if self.score_kernel else ()
        spans = self.spans and (self.spans.first, self.spans.end)
        return self.q, self.k, self.v, self.scale, modifying, self.blocks and (self.blocks.visible,), spans

    @property
    def results(self) -> tuple[View, ...]:
        return (self.out, self.logsumexp) if self.logsumexp else (self.out,)

    @property
    def flops(self) -> int:
        return 4 * sizes.hint(sizes.product((*self.q.shape, self.k.shape[2])))


@dataclass(frozen=True, eq=False, kw_only=True)
class AttentionBackward(Attention):
    """Computes the gradients of q, k and v. It reads `out` and `logsumexp`."""

    grad: View
    gradients: tuple[View, ...]

    @property
    def operands(self) -> tuple[object, ...]:
        return *super().operands, self.out, self.logsumexp, self.grad

    @property
    def results(self) -> tuple[View, ...]:
        return self.gradients

    @property
    def flops(self) -> int:
        return super().flops * 5 // 2


IDENTITY = Lambda(Parameter(0, torch.float32))  # `at` and `over` pass on an argument of any type


def adding(addend: View) -> Lambda:
    """Returns the function that adds a bias or an additive mask."""
    wide = STORAGE[addend.dtype][0]
    return Lambda(Parameter(0, wide) + Parameter(1, wide), (addend,))
