"""Spells host scalars and types in C++."""

import math

import torch

from npu_inductor.codegen.cpp.forms import Declarator
from npu_inductor.ir import sizes
from npu_inductor.ir.sizes import Scalar, Size

STORAGE_TYPES = {
    torch.float32: "f32",
    torch.float64: "f64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.bool: "b8",
}


def value_type(dtype: torch.dtype) -> str:
    return "bool" if dtype == torch.bool else STORAGE_TYPES[dtype]


def literal(number: float, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "true" if number else "false"
    if not dtype.is_floating_point:
        text = f"{number + 1} - 1" if number == -(2**63) else str(number)
    elif math.isfinite(number):
        text = repr(float(number))
    else:
        text = '__builtin_nan("")' if math.isnan(number) else "-" * (number < 0) + "__builtin_inf()"
    return f"{value_type(dtype)}({text})"


class Scalars:
    """Spells sizes in one function. Polynomials are computed there; their atoms, and all floats, are parameters."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.names: dict[Scalar, str] = {}
        self.indices: dict[Scalar, str] = {}  # of the function's own counted loops

    def __call__(self, value: Scalar) -> str:
        value = sizes.normal(value)
        if sizes.is_static(value):
            return literal(value, torch.float64) if isinstance(value, float) else str(int(value))
        if sizes.kind(value) is not float:
            if value.is_Add:
                return f"({' + '.join(map(self, value.as_ordered_terms()))})"
            if value.is_Mul:
                return f"({' * '.join(map(self, value.as_ordered_factors()))})"
            if value.is_Pow:
                return f"({' * '.join([self(value.base)] * int(value.exp))})"
        return self.indices.get(value) or self.names.setdefault(value, f"{self.prefix}{len(self.names)}")

    def term(self, factor: Size, variable: str) -> str:
        return variable if factor == 1 else f"{self(factor)} * {variable}"

    def parameters(self) -> list[Declarator]:
        return [Declarator("f64" if sizes.kind(value) is float else "i64", name) for value, name in self.names.items()]
