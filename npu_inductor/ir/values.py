"""Defines what a kernel computes at one point of its domain: a graph of immutable, interned values.

Interning makes equal values the same object, so common subexpressions are shared without a pass.
"""

import ctypes
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from typing_extensions import Self

from npu_inductor.ir import sizes
from npu_inductor.ir.buffers import Buffer
from npu_inductor.ir.index import Index
from npu_inductor.ir.scalar_ops import BOOL, I64, OPS, STORAGE

_interned: "weakref.WeakValueDictionary[Any, Any]" = weakref.WeakValueDictionary()
_interning = threading.Lock()


def _operator(name: str) -> Callable[["Value", "Operand"], "Value"]:
    return lambda value, other: op(name, value, other)


def _reflected(name: str) -> Callable[["Value", "Operand"], "Value"]:
    return lambda value, other: op(name, other, value)


class Value:
    """Stands for a scalar of one of the five value types. Python's arithmetic and ordering operators build new ones."""

    dtype: torch.dtype
    args: tuple["Value", ...]

    @classmethod
    def _intern(cls, dtype: torch.dtype, args: tuple["Value", ...], **fields: object) -> Self:
        key = (cls, dtype, args, *fields.values())
        with _interning:
            if (value := _interned.get(key)) is None:
                value = _interned[key] = object.__new__(cls)
                value.__dict__.update(fields, dtype=dtype, args=args)
        return value

    def rebuild(self, args: Sequence["Value"], reindex: Callable[[Index], Index] | None = None) -> "Value":
        """Returns the same node over other arguments, and with its index rewritten."""
        return self

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lt__ = _operator("lt")
    __le__ = _operator("le")
    __gt__ = _operator("gt")
    __ge__ = _operator("ge")
    eq = _operator("eq")  # `==` compares identity, which interning makes structural
    ne = _operator("ne")

    def __neg__(self) -> "Value":
        return op("neg", self)

    def __abs__(self) -> "Value":
        return op("abs", self)

    def __invert__(self) -> "Value":
        return op("not", self)


Operand = Value | sizes.Scalar


class Const(Value):
    """Holds a number, or a host scalar that is known at run time, converted to `dtype`."""

    value: sizes.Scalar

    def __new__(cls, value: sizes.Scalar, dtype: torch.dtype) -> "Const":
        value = sizes.normal(value)
        if sizes.is_static(value):
            value = convert(value, dtype)
        # The text tells -0.0 from 0.0, and one NaN object makes NaN equal to itself in a key.
        text = repr(value) if sizes.is_static(value) else None
        return cls._intern(dtype, (), value=math.nan if text == "nan" else value, text=text)


class Parameter(Value):
    """Stands for an argument of a `Lambda`. No kernel holds one."""

    position: int

    def __new__(cls, position: int, dtype: torch.dtype) -> "Parameter":
        return cls._intern(dtype, (), position=position)


class Position(Value):
    """Gives an affine function of the axes, as an integer."""

    index: Index

    def __new__(cls, index: Index, dtype: torch.dtype = I64) -> Any:
        return cls._intern(dtype, (), index=index) if index.axes else Const(index.offset, dtype)

    def rebuild(self, args: Sequence[Value], reindex: Callable[[Index], Index] | None = None) -> Value:
        return Position(reindex(self.index), self.dtype) if reindex else self


class Access(NamedTuple):
    """Addresses one element of a buffer: at `index` plus each gathered integer times its stride, where `mask` holds."""

    buffer: Buffer
    dtype: torch.dtype  # as stored
    index: Index  # type: ignore[assignment]  # it hides tuple's method
    gathers: tuple[tuple[Value, sizes.Size], ...] = ()
    mask: Value | None = None

    @property
    def args(self) -> tuple[Value, ...]:
        return tuple(value for value, _ in self.gathers) + (() if self.mask is None else (self.mask,))

    @property
    def is_plain(self) -> bool:
        return not self.gathers and self.mask is None

    def rebuild(self, args: Sequence[Value], reindex: Callable[[Index], Index] | None = None) -> "Access":
        gathers = tuple((value, stride) for value, (_, stride) in zip(args, self.gathers))
        index = reindex(self.index) if reindex else self.index
        return Access(self.buffer, self.dtype, index, gathers, None if self.mask is None else args[-1])


class Load(Value):
    """Reads an element. Where its mask fails it gives zero, and touches no memory."""

    access: Access

    def __new__(cls, access: Access) -> "Load":
        return cls._intern(STORAGE[access.dtype][0], access.args, access=access)

    def rebuild(self, args: Sequence[Value], reindex: Callable[[Index], Index] | None = None) -> Value:
        return Load(self.access.rebuild(args, reindex))


class Op(Value):
    """Applies a row of `scalar_ops.OPS`. Build it with `op` or `cast`."""

    name: str

    def __new__(cls, name: str, dtype: torch.dtype, args: Sequence[Value]) -> Any:
        return cls._intern(dtype, tuple(args), name=name)

    def rebuild(self, args: Sequence[Value], reindex: Callable[[Index], Index] | None = None) -> Value:
        return Op(self.name, self.dtype, args)


class _Combination(Value):
    combiner: str

    def __new__(cls, combiner: str, value: Value) -> Self:
        return cls._intern(value.dtype, (value,), combiner=combiner)

    def rebuild(self, args: Sequence[Value], reindex: Callable[[Index], Index] | None = None) -> Value:
        return type(self)(self.combiner, args[0])


class Reduce(_Combination):
    """Combines its argument over all the inner axes of the kernel."""


class Scan(_Combination):
    """Combines its argument up to and including this point of the kernel's one inner axis."""


class Fault(NamedTuple):
    """Describes what a failed check raises."""

    message: str
    is_index: bool


class Assertion(Fault):
    """Is the fault of a check that the user asked for, which is made though nothing uses its value."""


class Checked(Value):
    """Gives `args[0]` where `args[1]` holds. Elsewhere it gives the harmless `args[2]`, and the call raises `fault`."""

    fault: Fault

    def __new__(cls, value: Value, holds: Value, harmless: Value, fault: Fault) -> "Checked":
        return cls._intern(value.dtype, (value, holds, harmless), fault=fault)

    def rebuild(self, args: Sequence[Value], reindex: Callable[[Index], Index] | None = None) -> Value:
        return Checked(args[0], args[1], args[2], self.fault)


def convert(number: bool | int | float, dtype: torch.dtype) -> bool | int | float:
    """Returns a Python number as a tensor of this type would hold it."""
    if dtype == BOOL:
        return bool(number)
    if dtype.is_floating_point:
        return float(number) if dtype == torch.float64 else _round_float(float(number), dtype)
    info = torch.iinfo(dtype)
    return (int(number) - info.min) % (1 << info.bits) + info.min


def _round_float(number: float, dtype: torch.dtype) -> float:
    # Done by hand because real tensors cannot be made while a graph is traced.
    number = ctypes.c_float(number).value
    if dtype == torch.float32 or not math.isfinite(number):
        return number
    info = torch.finfo(dtype)
    spacing = max(math.ldexp(0.5, math.frexp(number)[1]), info.smallest_normal) * info.eps
    rounded = abs(round(number / spacing) * spacing)
    return math.copysign(rounded if rounded <= info.max else math.inf, number)


def op(name: str, *args: Operand) -> Value:
    """Applies a scalar op. Python numbers take the type of the other operands."""
    operands = args[1:] if name == "where" else args
    condition = [arg for arg in args[: len(args) - len(operands)] if isinstance(arg, Value)]
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Value))
    values = [operand if isinstance(operand, Value) else Const(operand, dtype) for operand in operands]
    return Op(name, OPS[name].gives or dtype, (*condition, *values))


def where(condition: Value, then: Operand, otherwise: Operand) -> Value:
    return op("where", condition, then, otherwise)


def cast(value: Value, dtype: torch.dtype) -> Value:
    """Returns the value as it would be after conversion to any storage type."""
    wide, narrowing = STORAGE[dtype]
    if value.dtype != wide:
        value = Op("cast", wide, (value,))
    if narrowing is None or (isinstance(value, Load) and value.access.dtype == dtype):
        return value
    return value if isinstance(value, Op) and value.name == narrowing else op(narrowing, value)


def walk(roots: Iterable[Value]) -> list[Value]:
    """Returns every value under the roots, once, each after its arguments."""
    order: list[Value] = []
    seen: set[Value] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, expanded = stack.pop()
        if expanded:
            order.append(value)
        elif value not in seen:
            seen.add(value)
            stack.append((value, True))
            stack.extend((arg, False) for arg in reversed(value.args) if arg not in seen)
    return order
