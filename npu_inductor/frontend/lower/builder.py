"""Provides the builder with which a lowering writes IR."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from npu_inductor.codegen.triton.passes.legalize import legalize
from npu_inductor.ir import nodes, sizes
from npu_inductor.ir.buffers import Buffer, Opaque, View
from npu_inductor.ir.contractions import CHANNELS_LAST
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel, Origin, Store
from npu_inductor.ir.scalar_ops import BOOL, F32, F64, I64, STORAGE
from npu_inductor.ir.sizes import Scalar, Size, Symbol
from npu_inductor.ir.steps import Effect
from npu_inductor.ir.values import Access, Checked, Const, Fault, Load, Position, Value, cast, convert, op, where
from npu_inductor.options import Options
from npu_inductor.targets.base import Target

Gathers = Sequence[tuple[Value, Size]]
_MIXER = 0x2545F4914F6CDD1D  # any odd number with well spread bits
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_DEVICE_SCALAR_OPS = ("add", "mul", "abs", "minimum", "maximum", *_COMPARISONS, "and", "or", "not")


class Layout(NamedTuple):
    """Describes a tensor as eager would make it."""

    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    device: torch.device

    def describes(self, view: View) -> bool:
        pairs = zip(self.shape, self.strides, view.strides)
        return 0 in self.shape or all(size == 1 or mine == theirs for size, mine, theirs in pairs)


@dataclasses.dataclass
class Seeds:
    """Holds the root of the seeds of random ops, and counts those that have been derived from it."""

    root: View | None = None
    is_given: bool = False  # the root is an operand, so that a backward can draw the same numbers again
    count: int = 0


class Builder:
    """Collects the steps of one program. `out` and `origin` describe the op being lowered."""

    def __init__(self, target: Target, options: Options, trains: bool = False) -> None:
        self.target, self.options, self.trains = target, options, trains
        self.steps: list[nodes.Step] = []
        self.bindings: list[nodes.Binding] = []
        self.constants: dict[Buffer | Opaque, Any] = {}
        self.inputs: set[Buffer] = set()
        # Scalars that were read from a tensor. Kernels load them from there, so that the host need not wait.
        self.sources: dict[Symbol, View] = {}
        # Images that come from a convolution, and that stay channels last on their way to the next.
        self.channels_last: set[Buffer] = set()
        self._follows_convolution = False
        self.seeds = Seeds()
        self.reads_storage = False
        self.out: Any = None
        self.host_scalars: set[View] = set()  # the op's 0-d operands that eager has on the CPU, beside a device's
        self.origin = Origin("")
        self.path: list[torch.fx.Node] = []  # the node being lowered, after the control flow around it
        self.reference_values: dict[Buffer, nodes.ReferenceValue] = {}
        self.named: dict[View, nodes.ReferenceValue] = {}  # views too, for the copies that are made of them
        self.eager_launches = 0
        self._numbers = itertools.count()

    def symbol(self, kind: type = int, lower: float = -math.inf, upper: float = math.inf, hint: float = 64) -> Symbol:
        return Symbol(f"s{next(self._numbers)}", kind, lower, upper, hint)

    def opaque(self) -> Opaque:
        return Opaque(f"obj{next(self._numbers)}")

    def buffer(self, layout: Layout) -> Buffer:
        return Buffer(f"buf{next(self._numbers)}", *layout)

    def new(self, dtype: torch.dtype, shape: Sequence[Size], strides: Sequence[Size] | None = None) -> View:
        strides = sizes.contiguous_strides(shape) if strides is None else tuple(strides)
        return self.buffer(Layout(dtype, tuple(shape), strides, self.target.device)).whole

    def like(self, layout: Layout | View, dtype: torch.dtype | None = None) -> View:
        """Returns a new tensor with the same order of dims in memory, and no gaps or overlaps."""
        return self.new(dtype or layout.dtype, layout.shape, dense_strides(layout.shape, layout.strides))

    def is_usable(self, view: View) -> bool:
        """Tells whether kernels can compute with a tensor: it is on their device, and in a type that they have."""
        return view.buffer.device == self.target.device and (view.dtype != F64 or self.target.has_fp64)

    def expect(self, out: object, operands: Sequence[View]) -> None:
        """Starts on an op that makes `out` from these operands."""
        self.out = out
        self._follows_convolution = any(view.rank == 4 and view.buffer in self.channels_last for view in operands)

    def result(self, position: int | None = None) -> View:
        """Returns a new tensor for the op's result."""
        layout = self.out if position is None else self.out[position]
        if not (self._follows_convolution and len(layout.shape) == 4):
            return self.like(layout)
        result = self.new(layout.dtype, layout.shape, sizes.contiguous_strides(layout.shape, CHANNELS_LAST))
        self.channels_last.add(result.buffer)
        return result

    @contextlib.contextmanager
    def loop(self, shape: Sequence[Size], inner: Sequence[int] = ()) -> Iterator["Loop"]:
        """Writes one kernel over `shape`. Reductions, scans and colliding stores run along the `inner` dims."""
        loop = Loop(self, tuple(shape), tuple(inner))
        yield loop
        extents = tuple(loop.shape[dim] for dim in loop.order)
        outer = len(extents) - len(inner)
        if loop.stores and 0 not in extents[:outer]:
            kernel = Kernel(extents, outer, tuple(loop.stores), (self.origin,)).simplified()
            self.steps.append(legalize(kernel, self.target) if self.target.language == "triton" else kernel)

    @contextlib.contextmanager
    def region(self) -> Iterator[list[nodes.Step]]:
        """Collects steps apart from the others."""
        outer, self.steps = self.steps, []
        try:
            yield self.steps
        finally:
            self.steps = outer

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        """Starts the steps made inside with one draw from torch's generator, if they need seeds."""
        outer, own, start = self.seeds, Seeds(), len(self.steps)
        self.seeds = own
        yield
        self.seeds = outer
        if own.root:
            origin, made = Origin("aten.random_.default"), own.root.buffer
            self.steps[start:start] = [
                nodes.Call("aten.empty.memory_format", ((),), {"dtype": I64, "device": made.device}, made, origin),
                nodes.Call(origin.op, (own.root,), {}, None, origin, mutates=(made,), effects=Effect.DRAWS),
            ]

    @contextlib.contextmanager
    def trip(self) -> Iterator[list[nodes.Step]]:
        """Collects a loop's region. Each trip derives its seeds from the last's, so none draws from the generator."""
        outer, own = self.seeds, Seeds()
        self.seeds = own
        with self.region() as steps:
            yield steps
            if own.root:
                self.copy(own.root, self.seed())
        self.seeds = outer
        if own.root:
            self.copy(own.root, self.seed())

    def seed(self) -> View:
        """Returns the next seed. It is not linear in the root, so that chains of seeds in nested loops do not meet."""
        seeds, out = self.seeds, self.new(I64, ())
        seeds.root = seeds.root or self.new(I64, ())
        seeds.count += 1
        with self.loop(()) as at:
            mixed = (at.load(seeds.root) + seeds.count) * _MIXER
            mixed = (mixed ^ (op("shr", mixed, 32) & 0x7FFFFFFF)) * _MIXER
            at.store(out, mixed ^ (op("shr", mixed, 32) & 0x7FFFFFFF))
        return out

    def copy(self, destination: View, source: View | Scalar) -> View:
        """Broadcasts and converts `source` into `destination`, which it may overlap."""
        if isinstance(source, View) and source.dtype.is_complex:
            self.copy(_as_pairs(destination), _as_pairs(source))
            return destination
        if isinstance(source, View) and source.buffer is destination.buffer:
            if source == destination:
                return destination
            source = self.copy(self.like(source), source)
        with self.loop(destination.shape) as at:
            at.store(destination, at.read(source, destination.dtype))
        return destination


class Loop:
    """Writes a kernel's loads and stores at one point of its domain. Views broadcast against the domain's shape."""

    def __init__(self, builder: Builder, shape: tuple[Size, ...], inner: tuple[int, ...]) -> None:
        self.builder, self.shape = builder, shape
        self.order = [dim for dim in range(len(shape)) if dim not in inner] + sorted(inner)
        self.stores: list[Store] = []

    def _access(self, view: View, gathers: Gathers, mask: Value | None) -> Access:
        return Access(view.buffer, view.dtype, view.expand(self.shape).permute(self.order).index, tuple(gathers), mask)

    def load(self, view: View, gathers: Gathers = (), mask: Value | None = None) -> Value:
        if 0 in view.buffer.shape:  # there is no memory, and no point of the domain may use the value
            return Const(0, STORAGE[view.dtype][0])
        return Load(self._access(view, gathers, mask))

    def read(self, operand: View | Scalar, dtype: torch.dtype) -> Value:
        """Returns a tensor's element or a scalar, converted to `dtype`."""
        if isinstance(operand, View):
            return cast(self.load(operand), dtype)
        if sizes.is_static(operand):
            return Const(convert(operand, dtype), STORAGE[dtype][0])
        if sizes.symbols([operand]) & self.builder.sources.keys() and (value := self._on_device(operand)) is not None:
            return cast(value, dtype)
        return cast(Const(operand, STORAGE[dtype][0]), dtype)

    def _on_device(self, scalar: Scalar) -> Value | None:
        if scalar in self.builder.sources:
            return self.load(self.builder.sources[scalar])
        if sizes.is_static(scalar) or not sizes.symbols([scalar]) & self.builder.sources.keys():
            return Const(scalar, {bool: BOOL, int: I64, float: F64}[sizes.kind(scalar)])
        name = type(scalar).__name__.lower()
        name = {"max": "maximum", "min": "minimum"}.get(name, name)
        args = [sizes.normal(arg) for arg in scalar.args]
        floating = any(sizes.kind(arg) is float for arg in args)
        if name == "where" and not floating:
            return where(self.read(args[0], BOOL), self.read(args[1], I64), self.read(args[2], I64))
        divides = name in ("mod", "floordiv") and not floating and sizes.known_le(1, args[1])
        if not (divides or name in _DEVICE_SCALAR_OPS):
            return None
        if floating and not self.builder.target.has_fp64:
            return self._compared_in_fp32(name, args) if name in _COMPARISONS else None
        dtype = BOOL if name in ("and", "or", "not") else F64 if floating else I64
        values = [self.read(arg, dtype) for arg in args]
        return op(name, *values) if len(values) == 1 else functools.reduce(lambda a, b: op(name, a, b), values)

    def _compared_in_fp32(self, name: str, args: Sequence[Scalar]) -> Value | None:
        """Compares floats from tensors, or one with a constant, with the outcome that fp64 would give."""
        values = []
        for arg, rounds_up in zip(args, (name in ("le", "gt"), name in ("lt", "ge"))):
            if sizes.is_static(arg):
                if (bound := _rounded_to_fp32(arg, rounds_up)) != arg and name in ("eq", "ne"):
                    return Const(name == "ne", BOOL)
                values.append(self.read(bound, F32))
                continue
            is_absolute = type(arg).__name__ == "abs"
            source = self.builder.sources.get(arg.args[0] if is_absolute else arg)
            if source is None or not source.dtype.is_floating_point:
                return None
            values.append(op("abs", self.read(source, F32)) if is_absolute else self.read(source, F32))
        return op(name, *values)

    def position(self, *terms: tuple[int, Size], offset: Size = 0, dtype: torch.dtype = I64) -> Value:
        """Returns the sum of coordinates times factors, each given as (dim, factor)."""
        factors = {dim: sizes.normal(factor) for dim, factor in terms if self.shape[dim] != 1}
        return Position(Index(tuple(factors.get(dim, 0) for dim in self.order), sizes.normal(offset)), dtype)

    def store(
        self, view: View, value: Value, gathers: Gathers = (), mask: Value | None = None, combiner: str | None = None
    ) -> None:
        if 0 not in view.shape:
            wide = cast(value, STORAGE[view.dtype][0])  # the store narrows it
            self.stores.append(Store(self._access(view, gathers, mask), wide, combiner))

    def check(self, value: Value, holds: Value, harmless: int, message: str, is_index: bool = False) -> Value:
        text = f"{message} in {self.builder.origin.text}"
        return Checked(value, holds, Const(harmless, value.dtype), Fault(text, is_index))

    def index(self, value: Value, size: Size, wrap: bool = False) -> tuple[Value, Value]:
        """Returns a user's index, made safe, and whether it was valid. With `wrap`, negatives count from the end."""
        if value.dtype != I64 and sizes.bounds(size)[1] >= 2**31:
            value = cast(value, I64)
        if wrap:
            value = where(value < 0, value + size, value)
        valid = (value >= 0) & (value < size)
        limit = f" for size {size}" if sizes.is_static(size) else ""
        return self.check(value, valid, 0, f"index out of range{limit}", is_index=True), valid


def _rounded_to_fp32(value: float, up: bool) -> float:
    nearest = convert(value, F32)
    if nearest == value or (nearest > value) == up:
        return nearest
    with np.errstate(over="ignore"):
        return float(np.nextafter(np.float32(nearest), np.float32(math.inf if up else -math.inf)))


def _as_pairs(view: View) -> View:
    *strides, offset = (sizes.normal(2 * step) for step in (*view.strides, view.offset))
    return View(view.buffer, view.dtype.to_real(), (*view.shape, 2), (*strides, 1), offset)


def dense_strides(shape: Sequence[Size], strides: Sequence[Size]) -> tuple[Size, ...]:
    """Returns strides with no gaps or overlaps, in the order of the given ones. Dense strides come back unchanged."""
    if any(stride == 0 and size != 1 for size, stride in zip(shape, strides)):
        return sizes.contiguous_strides(shape)
    order = sorted(range(len(shape)), key=lambda dim: -sizes.hint(strides[dim]))
    dense = sizes.contiguous_strides(shape, order)
    # A size that may be 0 stands in torch's strides as max(1, size), which hints cannot tell from dense.
    if all(size == 1 or sizes.drop_empty_guard(a) == b for size, a, b in zip(shape, strides, dense)):
        return tuple(strides)
    return dense
