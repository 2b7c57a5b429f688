"""Defines sizes and other host scalars: Python numbers when static, expanded sympy polynomials when not.

Static programs never reach sympy. Whatever is no polynomial is an opaque `Apply` atom.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import sympy
from typing_extensions import TypeIs

from npu_inductor.plan import expressions

Size: TypeAlias = int | sympy.Expr
Scalar: TypeAlias = int | float | sympy.Expr
_Number = TypeVar("_Number", bound=Scalar)


class Symbol(sympy.Symbol):
    """Names a scalar known only at run time. `hint` steers heuristics; only the bounds may decide correctness."""

    kind_of: type
    lower: float
    upper: float
    hint: float

    def __new__(
        cls, name: str, kind: type = int, lower: float = -math.inf, upper: float = math.inf, hint: float = 64
    ) -> "Symbol":
        self = sympy.Symbol.__xnew__(cls, name)
        self.kind_of, self.lower, self.upper, self.hint = kind, lower, upper, hint
        return self

    def _hashable_content(self) -> tuple[Any, ...]:
        return (self.name, self.kind_of.__name__, self.lower, self.upper, self.hint)


class Apply(sympy.Function):
    """Applies one of `expressions.FUNCTIONS`, named by its subclass."""

    def _sympystr(self, printer: Any) -> str:
        # sympy would go by the class's name, and so take `int` or `floor` for its own.
        return f"{type(self).__name__}({', '.join(map(printer.doprint, self.args))})"


_APPLY = {name: type(name, (Apply,), {}) for name in expressions.FUNCTIONS}
# These have a value whatever their arguments are.
_TOTAL = ("max", "min", "abs", "where", "float", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not")


def is_static(value: object) -> TypeIs[int | float]:
    return not isinstance(value, sympy.Basic)


def normal(value: _Number) -> _Number:
    """Returns the one spelling of a value, so that `==` compares polynomials."""
    return _expand(value) if isinstance(value, sympy.Basic) else value


@functools.lru_cache(maxsize=1 << 14, typed=True)
def _expand(value: sympy.Expr) -> sympy.Expr:
    if kind(value) is int:
        value = sympy.expand(value)
    if value.is_Integer:
        return int(value)
    return float(value) if value.is_number and not value.has(Apply) else value


def apply(name: str, *args: Scalar) -> sympy.Expr:
    args = tuple(map(normal, args))
    if all(map(is_static, args)):
        return expressions.evaluate((name, *args), {})
    if name == "where" and is_static(args[0]):
        return args[1] if args[0] else args[2]
    if name == "floordiv" and kind(args[0]) is int and (quotient := divide(*args)) is not None:
        return quotient
    if name in ("min", "max") and all(kind(arg) is int for arg in args):
        for low, high in (args, args[::-1]):
            if known_le(low, high):
                return low if name == "min" else high
    return _APPLY[name](*(int(arg) if isinstance(arg, bool) else arg for arg in args))


def product(values: Iterable[Size]) -> Size:
    return normal(math.prod(values))


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def next_power_of_two(count: int) -> int:
    """Gives the smallest power of two that is no less than a positive count."""
    return 1 << (count - 1).bit_length()


def contiguous_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> tuple[Size, ...]:
    """Returns dense strides, with the dims of `order` running from outermost to innermost."""
    strides: list[Size] = [1] * len(shape)
    step: Size = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step = normal(step * (shape[dim] or 1))
    return tuple(strides)


def divide(dividend: Size, divisor: Size) -> Size | None:
    """Returns the quotient, if the division is provably exact."""
    if divisor == 0:
        return None
    if is_static(dividend) and is_static(divisor):
        return dividend // divisor if dividend % divisor == 0 else None
    return _divide(sympy.sympify(dividend), sympy.sympify(divisor))


@functools.lru_cache(maxsize=1 << 14)
def _divide(dividend: sympy.Expr, divisor: sympy.Expr) -> Size | None:
    quotient = sympy.expand(sympy.cancel(dividend / divisor) if divisor.is_Add else dividend / divisor)
    for term in sympy.Add.make_args(quotient):
        factor, rest = term.as_coeff_Mul()
        if not factor.is_Integer or any(part.is_Pow and part.exp.is_negative for part in sympy.Mul.make_args(rest)):
            return None
    return normal(quotient)


def known_le(low: Size, high: Size) -> bool:
    """Tells whether `low <= high` for every value that the symbols may take."""
    gap = normal(high - low)
    return gap >= 0 if is_static(gap) else _known_nonnegative(gap)


@functools.lru_cache(maxsize=1 << 14)
def _known_nonnegative(value: sympy.Expr) -> bool:
    if bounds(value)[0] >= 0:
        return True
    shifted = {}
    for term in sympy.Add.make_args(value):
        for factor in sympy.Mul.make_args(term):
            atom = factor.as_base_exp()[0]
            if not atom.is_Number:
                if not math.isfinite(lower := bounds(atom)[0]):
                    return False
                shifted[atom] = sympy.Dummy() + int(lower)
    return all(factor >= 0 for factor in sympy.expand(value.xreplace(shifted)).as_coefficients_dict().values())


def bounds(value: Size) -> tuple[float, float]:
    """Returns an interval that holds the value."""
    if is_static(value) or value.is_Number:
        number = int(value) if math.isfinite(value) and value == int(value) else float(value)
        return number, number
    if isinstance(value, Symbol):
        return value.lower, value.upper
    parts = [bounds(arg) for arg in value.args]
    name = type(value).__name__
    if value.is_Add:
        return sum(low for low, _ in parts), sum(high for _, high in parts)
    if value.is_Mul or (value.is_Pow and value.exp.is_Integer and value.exp > 0):
        low, high = 1.0, 1.0
        for part in parts if value.is_Mul else [parts[0]] * int(value.exp):
            corners = [a * b if a and b else 0 for a in (low, high) for b in part]
            low, high = min(corners), max(corners)
        return low, high
    if name in ("min", "max"):
        pick = min if name == "min" else max
        return pick(low for low, _ in parts), pick(high for _, high in parts)
    if name == "where":
        return min(low for low, _ in parts[1:]), max(high for _, high in parts[1:])
    if name == "mod" and parts[1][0] > 0:
        return 0, parts[1][1] - 1
    if name == "floordiv" and parts[0][0] >= 0 and parts[1][0] > 0:
        (low, high), (least, most) = parts
        return low // most if math.isfinite(most) else 0, high // least if math.isfinite(high) else high
    return -math.inf, math.inf


def kind(value: Scalar) -> type:
    """Returns `bool`, `int` or `float`."""
    if is_static(value):
        return type(value)
    if isinstance(value, Symbol):
        return value.kind_of
    if value.is_Number:
        return int if value.is_Integer else float
    if isinstance(value, Apply) and (result := expressions.FUNCTIONS[type(value).__name__].kind):
        return result
    return float if any(kind(arg) is float for arg in value.args) else int


def may_raise(value: Scalar) -> bool:
    """Tells whether evaluating it can fail, as a division by zero does."""
    return not (is_static(value) or all(map(_is_defined, value.atoms(Apply))))


def _is_defined(call: Apply) -> bool:
    name = type(call).__name__
    if name in ("div", "floordiv", "mod"):
        return _is_positive(call.args[1])
    if name in ("sqrt", "log", "log2", "pow"):
        return _is_positive(call.args[0])
    if name in ("int", "floor", "ceil", "round"):  # only a float from outside can be infinite or NaN
        return all(kind(symbol) is not float for symbol in call.free_symbols)
    return name in _TOTAL


def _is_positive(value: sympy.Expr) -> bool:
    return _is_positive(value.args[0]) if type(value).__name__ in ("float", "sqrt", "pow") else bounds(value)[0] > 0


def hint(value: Size) -> int:
    """Returns a typical value, for heuristics."""
    return _hint(value) if isinstance(value, sympy.Basic) else value


@functools.lru_cache(maxsize=1 << 14)
def _hint(value: sympy.Expr) -> int:
    scope = {symbol.name: symbol.hint for symbol in value.free_symbols}
    try:
        return int(expressions.evaluate(to_plain(value), scope))
    except (ArithmeticError, ValueError):  # the hints of data-dependent symbols are guesses
        return 1


def symbols(values: Iterable[Scalar]) -> frozenset[Symbol]:
    return frozenset(symbol for value in values if not is_static(value) for symbol in value.free_symbols)


def to_plain(value: Scalar) -> expressions.Expr:
    """Returns the value as a plan holds it."""
    if is_static(value):
        return value
    if isinstance(value, Symbol):
        return value.name
    if value.is_number and not value.has(Apply):
        return int(value) if value.is_Integer else float(value)
    args = [to_plain(arg) for arg in value.args]
    if value.is_Add or value.is_Mul:
        return functools.reduce(lambda a, b: ("add" if value.is_Add else "mul", a, b), args)
    if value.is_Pow:
        return functools.reduce(lambda a, b: ("mul", a, b), [args[0]] * int(value.exp))
    return (type(value).__name__, *args)


def drop_empty_guard(stride: Size) -> Size:
    """Returns a stride with each `max(1, size)` replaced by the size. They differ only in tensors with no elements."""
    if is_static(stride):
        return stride
    return normal(stride.replace(_APPLY["max"], lambda a, b: b if a == 1 else a if b == 1 else _APPLY["max"](a, b)))
