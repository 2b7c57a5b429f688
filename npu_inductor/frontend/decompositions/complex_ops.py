"""Decomposes ops on complex tensors into ops on their real and imaginary parts. Those that are not here run eagerly."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from npu_inductor.frontend.dynamo.torch_api import Decomposition, OpOverload, OpOverloadPacket, schema

aten = torch.ops.aten
_Operand = torch.Tensor | complex


class _Parts(NamedTuple):
    real: torch.Tensor
    imag: torch.Tensor

    def joined(self) -> torch.Tensor:
        return torch.view_as_complex(_stack(torch.broadcast_tensors(*self), -1))


def _parts(x: torch.Tensor) -> _Parts:
    return _Parts(*torch.view_as_real(x).unbind(-1)) if x.is_complex() else _Parts(x, torch.zeros_like(x))


def _promoted(*operands: Any) -> list[_Parts]:
    """Splits two operands, in their common type. As in eager, a real one gets a zero that counts in products."""
    dtype = torch.result_type(*operands).to_real()
    device = max((x.device for x in operands if isinstance(x, torch.Tensor)), key=lambda device: device.type != "cpu")

    def split(x: Any) -> _Parts:
        if isinstance(x, torch.Tensor):
            return _Parts(*(part.to(dtype) for part in _parts(x)))
        numbers = (x.real, x.imag) if isinstance(x, complex) else (x, 0)
        return _Parts(*(torch.scalar_tensor(number, dtype=dtype, device=device) for number in numbers))

    return [split(x) for x in operands]


def _product(x: _Parts, y: _Parts) -> _Parts:
    return _Parts(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


def _quotient(x: _Parts, y: _Parts) -> _Parts:
    """Divides by Smith's method, as eager does, so that no square overflows."""
    is_wide, is_zero = y.real.abs() >= y.imag.abs(), (y.real == 0) & (y.imag == 0)
    large, small = torch.where(is_wide, y.real, y.imag), torch.where(is_wide, y.imag, y.real)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    real = torch.where(is_wide, x.real + x.imag * ratio, x.real * ratio + x.imag) * scale
    imag = torch.where(is_wide, x.imag - x.real * ratio, x.imag * ratio - x.real) * scale
    return _Parts(torch.where(is_zero, x.real * math.inf, real), torch.where(is_zero, x.imag * math.inf, imag))


def _add(x: _Operand, y: _Operand, alpha: complex = 1, sign: int = 1) -> torch.Tensor:
    left, right = _promoted(x, y)
    if alpha != 1:
        right = _product(*_promoted(right.joined(), alpha))
    return _Parts(*(a + b if sign > 0 else a - b for a, b in zip(left, right))).joined()


def _divide(x: _Operand, y: _Operand, *, rounding_mode: str | None = None) -> object:
    return NotImplemented if rounding_mode else _quotient(*_promoted(x, y)).joined()


def _equal(x: _Operand, y: _Operand) -> torch.Tensor:
    left, right = _promoted(x, y)
    return (left.real == right.real) & (left.imag == right.imag)


def _where(condition: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return _Parts(*(torch.where(condition, a, b) for a, b in zip(*_promoted(x, y)))).joined()


def _masked_fill(x: torch.Tensor, mask: torch.Tensor, value: _Operand) -> object:
    if not (x.is_complex() and isinstance(value, int | float | complex)):
        return NotImplemented
    return _Parts(*(part.masked_fill(mask, fill) for part, fill in zip(_parts(x), (value.real, value.imag)))).joined()


def _complex(real: torch.Tensor, imag: torch.Tensor) -> object:
    return _Parts(real, imag).joined() if real.dtype == imag.dtype else NotImplemented


def _polar(size: torch.Tensor, angle: torch.Tensor) -> object:
    is_valid = size.dtype == angle.dtype and size.dtype in (torch.float32, torch.float64)
    return _complex(size * angle.cos(), size * angle.sin()) if is_valid else NotImplemented


def _exp(x: _Parts) -> _Parts:
    half = (x.real / 2).exp()  # the whole may overflow where its product with a cosine does not
    size = _Parts(half * x.imag.cos() * half, half * x.imag.sin() * half)
    vanishes = x.real == -math.inf  # whatever the angle
    imag = torch.where(x.imag == 0, x.imag, size.imag.masked_fill(vanishes & size.imag.isnan(), 0))
    return _Parts(torch.where(size.real.isnan() & x.real.isinf(), half, size.real), imag)


def _sign(x: _Parts) -> _Parts:
    size = torch.hypot(*x)
    return _Parts(*(torch.where(size == 0, 0, part / size) for part in x))


def _unary(function: Callable[[_Parts], _Parts]) -> Decomposition:
    return lambda x: function(_parts(x)).joined()


def _converted(x: torch.Tensor, dtype: torch.dtype) -> object:
    if dtype == torch.bool:
        return x != 0
    if x.dtype == dtype:
        return torch.view_as_complex(torch.view_as_real(x).clone(memory_format=torch.contiguous_format))
    parts = _Parts(*(part.to(dtype.to_real()) for part in _parts(x)))
    return parts.joined() if dtype.is_complex else parts.real


def _to(x: torch.Tensor, *, dtype: torch.dtype | None = None, **options: Any) -> object:
    is_local = options.get("device") in (None, x.device) and not options.get("pin_memory")
    return _converted(x, dtype or x.dtype) if is_local else NotImplemented


def _copy_into(destination: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> object:
    if not destination.is_complex():
        return NotImplemented
    torch.view_as_real(destination).copy_(torch.view_as_real(source.to(destination.dtype)))
    return destination


def _number(value: complex, *, dtype: torch.dtype | None = None, **options: Any) -> object:
    if not (dtype and dtype.is_complex and isinstance(value, int | float | complex)):
        return NotImplemented
    parts = (torch.scalar_tensor(part, dtype=dtype.to_real(), **options) for part in (value.real, value.imag))
    return _Parts(*parts).joined()


def _index(x: torch.Tensor, indices: list[torch.Tensor | None]) -> torch.Tensor:
    """Picks whole pairs, so that each index is checked once."""
    return torch.view_as_complex(aten.index.Tensor(torch.view_as_real(x), indices).contiguous())


def _stack(operands: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    """Stands for `torch.stack`, which cannot be decomposed again within its own decomposition."""
    return torch.cat([x.unsqueeze(dim) for x in operands], dim)


def _power(x: torch.Tensor, exponent: _Operand) -> object:
    """Covers a square, which eager computes as a product too, and its gradient."""
    if not (isinstance(exponent, int | float | complex) and exponent in (1, 2) and x.is_complex()):
        return NotImplemented
    return x * x if exponent == 2 else x.clone()


def _linear(op: OpOverload, *args: Any, **kwargs: Any) -> object:
    """Applies an op that only moves or adds elements to the real parts, and again to the imaginary ones."""
    operands = [x for arg in args for x in (arg if isinstance(arg, list) else [arg])]
    values = {x.dtype for x in operands if isinstance(x, torch.Tensor) and (x.is_complex() or x.is_floating_point())}
    if dtype := kwargs.get("dtype"):
        values.add(dtype)
        kwargs["dtype"] = dtype.to_real()
    is_mixed = len(values) != 1 or (op is aten.cat.default and not all(x.is_complex() for x in args[0]))
    if is_mixed or any(isinstance(x, complex) for x in operands):
        return NotImplemented

    def part(arg: Any, which: int) -> object:
        if isinstance(arg, list):
            return [part(x, which) for x in arg]
        return _parts(arg)[which] if isinstance(arg, torch.Tensor) and arg.is_complex() else arg

    return _Parts(*(op(*(part(arg, which) for arg in args), **kwargs) for which in (0, 1))).joined()


_LINEAR = (
    *(aten.cat, aten.flip, aten.roll, aten.repeat, aten.sum, aten.mean, aten.cumsum),
    *(aten.gather, aten.index_select, aten.index_put, aten.slice_scatter, aten.select_scatter),
    *(aten.slice_backward, aten.select_backward, aten.zero, aten.zeros, aten.zeros_like, aten.new_zeros),
)
_DECOMPOSITIONS: dict[OpOverloadPacket, Decomposition] = {
    aten.complex: _complex,
    aten.polar: _polar,
    aten.add: _add,
    aten.sub: functools.partial(_add, sign=-1),
    aten.rsub: lambda x, y, alpha=1: _add(y, x, alpha, -1),
    aten.mul: lambda x, y: _product(*_promoted(x, y)).joined(),
    aten.div: _divide,
    aten.reciprocal: lambda x: _divide(1, x),
    aten.neg: _unary(lambda x: _Parts(-x.real, -x.imag)),
    **dict.fromkeys((aten.conj_physical, aten._conj_physical), _unary(lambda x: _Parts(x.real, -x.imag))),
    aten.exp: _unary(_exp),
    aten.sgn: _unary(_sign),
    aten.abs: lambda x: torch.hypot(*_parts(x)),
    aten.angle: lambda x: torch.atan2(*_parts(x)[::-1]),
    aten.eq: _equal,
    aten.ne: lambda x, y: ~_equal(x, y),
    aten.where: _where,
    aten.masked_fill: _masked_fill,
    aten.index: _index,
    aten.stack: _stack,
    aten.pow: _power,
    aten.scalar_tensor: _number,
    **dict.fromkeys((aten.clone, aten._to_copy, aten.lift_fresh_copy), _to),
    aten.copy: lambda like, source, non_blocking=False: _converted(source.expand_as(like), like.dtype),
}


def find(op: OpOverload) -> Decomposition | None:
    if op is aten.copy_.default:
        return _copy_into
    if schema(op).is_mutable:
        return None
    return functools.partial(_linear, op) if op.overloadpacket in _LINEAR else _DECOMPOSITIONS.get(op.overloadpacket)
