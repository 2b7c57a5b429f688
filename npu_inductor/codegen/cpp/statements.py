"""A kernel's values and stores as C++ statements: vectors where they vary along the vector axis, else scalars."""

import re
from collections.abc import Callable, Iterable

import torch

from npu_inductor.codegen.cpp.scalars import STORAGE_TYPES, Scalars, literal, value_type
from npu_inductor.ir import sizes
from npu_inductor.ir.buffers import Buffer
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.scalar_ops import I64, identity
from npu_inductor.ir.values import Access, Checked, Const, Fault, Load, Op, Position, Reduce, Scan, Value

_DEFINITION = re.compile(r"auto (v\d+) = (.*);")


def side_by_side(lines: list[str], variable: str) -> list[str]:
    """The statements of a step of `sweep` as those of a step of `abreast`, where each value is an array."""
    arrays = {found[1]: f"{found[1]}[k]" for found in map(_DEFINITION.fullmatch, lines) if found}
    arrays[variable] = "steps[k]"

    def indexed(text: str) -> str:
        return re.sub(r"\b\w+\b", lambda word: arrays.get(word[0], word[0]), text)

    return [
        f"NPU_LET({found[1]}, {indexed(found[2])});"
        if (found := _DEFINITION.fullmatch(line))
        else f"NPU_EACH {indexed(line)}"
        for line in lines
    ]


class Statements:
    """Axis k is the variable `ik`. Vector statements stand in a step of `sweep`, which provides `lanes`."""

    def __init__(self, kernel: Kernel, vector_axis: int | None, fault_code: Callable[[Fault], int]) -> None:
        self.kernel, self.vector_axis, self.fault_code = kernel, vector_axis, fault_code
        self.size = Scalars("n")
        self.written = kernel.writes
        self.pointers: dict[tuple[Buffer, torch.dtype], str] = {}
        self.faults: dict[Fault, str] = {}
        # Values that a loop scheme provides in its own way, as expressions.
        self.provided: dict[Value, str] = {}
        self.streamed: set[Access] = set()  # stores that go through the kernel's `streaming`
        self._names = {value: f"v{k}" for k, value in enumerate(v for v in kernel.values if not isinstance(v, Const))}
        self.vectors: set[Value] = set()
        for value in kernel.values:
            if isinstance(value, Reduce | Scan):
                is_vector = vector_axis is not None and vector_axis < kernel.outer
            else:
                is_vector = vector_axis in kernel.axes_of[value] or any(arg in self.vectors for arg in value.args)
            if is_vector:
                self.vectors.add(value)

    def name(self, value: Value) -> str:
        if not isinstance(value, Const):
            return self._names[value]
        if sizes.is_static(value.value):
            return literal(value.value, value.dtype)
        return f"{value_type(value.dtype)}({self.size(value.value)})"

    def vector_type(self, value: Value) -> str:
        return f"Vec<{value_type(value.dtype)}>"

    def operand(self, value: Value, as_vector: bool) -> str:
        return f"splat({self.name(value)})" if as_vector and value not in self.vectors else self.name(value)

    def define(self, values: Iterable[Value]) -> list[str]:
        return [
            f"auto {self.name(value)} = {self.provided.get(value) or self._expression(value)};"
            for value in values
            if not isinstance(value, Const)
        ]

    def store(self, store: Store) -> str:
        access, vector = store.access, self.vector_axis in store.access.index.axes
        value = self.operand(store.value, vector)
        if store.combiner:
            present = self._read(access._replace(mask=None) if self._uniform(access) else access, vector)
            value = f"op_{store.combiner}({present}, {value})"
        stride = access.index.strides[self.vector_axis] if vector and self.vector_axis is not None else 0
        if not vector:
            text = f"put({self.address(access)}, {value});"
        elif stride == 1:
            lanes = "lanes" if self._uniform(access) else self._mask(access)
            text = f"{'streaming.' * (access in self.streamed)}store({self.address(access)}, {value}, {lanes});"
        else:
            text = f"store_strided({self.address(access)}, {self.size(stride)}, {value}, {self._mask(access)});"
        return f"if ({self.name(access.mask)}) {text}" if access.mask is not None and self._uniform(access) else text

    def identity(self, value: Reduce | Scan, vector: bool) -> str:
        text = literal(identity(value.combiner, value.dtype), value.dtype)
        return f"splat({text})" if vector else text

    def index(self, index: Index, extra: Iterable[str] = ()) -> str:
        terms = [*(self.size.term(index.strides[axis], f"i{axis}") for axis in sorted(index.axes)), *extra]
        return " + ".join(terms if terms and index.offset == 0 else [*terms, self.size(index.offset)])

    def address(self, access: Access) -> str:
        """Of the first lane, without the gathers that differ by lane."""
        pointer = self.pointers.setdefault((access.buffer, access.dtype), f"p{len(self.pointers)}")
        scalar = [self.size.term(s, f"i64({self.name(v)})") for v, s in access.gathers if v not in self.vectors]
        offset = self.index(access.index, scalar)
        return pointer if offset == "0" else f"{pointer} + ({offset})"

    def parameters(self) -> list[str]:
        pointers = [
            f"{'' if buffer in self.written else 'const '}{STORAGE_TYPES[dtype]}* __restrict {name}"
            for (buffer, dtype), name in self.pointers.items()
        ]
        return ["Context& ctx", *pointers, *self.size.declarations(), *(f"int {name}" for name in self.faults.values())]

    def arguments(self, size: Scalars) -> list[str]:
        """What a region passes. Fault codes are arguments, so that kernels from different lines can share a text."""
        pointers = [f"({STORAGE_TYPES[dtype]}*){buffer.name}" for buffer, dtype in self.pointers]
        return ["ctx", *pointers, *map(size, self.size.names), *(str(self.fault_code(fault)) for fault in self.faults)]

    def _uniform(self, access: Access) -> bool:
        return access.mask not in self.vectors

    def _mask(self, access: Access) -> str:
        return "lanes.mask()" if access.mask is None else f"op_and({self.operand(access.mask, True)}, lanes.mask())"

    def _read(self, access: Access, vector: bool) -> str:
        address = self.address(access)
        if not vector or self.vector_axis is None:
            return f"get({address})" if access.mask is None else f"get_if({self.name(access.mask)}, {address})"
        stride = access.index.strides[self.vector_axis]
        if by_lane := [(value, step) for value, step in access.gathers if value in self.vectors]:
            offsets = f"iota<i64>(0, {self.size(stride)})"
            for value, step in by_lane:
                term = self.name(value) if value.dtype == I64 else f"op_cast<i64>({self.name(value)})"
                term = term if step == 1 else f"op_mul({term}, splat(i64({self.size(step)})))"
                offsets = term if offsets == "iota<i64>(0, 0)" else f"op_add({offsets}, {term})"
            return f"gather({address}, {offsets}, {self._mask(access)})"
        if stride == 1:
            return f"load({address}, {'lanes' if access.mask is None else self._mask(access)})"
        return f"load_strided({address}, {self.size(stride)}, {self._mask(access)})"

    def _expression(self, value: Value) -> str:
        vector = value in self.vectors
        if isinstance(value, Load):
            return self._read(value.access, vector)
        kind = value_type(value.dtype)
        if isinstance(value, Position):
            if vector and self.vector_axis is not None:
                return f"iota<{kind}>({self.index(value.index)}, {self.size(value.index.strides[self.vector_axis])})"
            return f"{kind}({self.index(value.index)})"
        args = ", ".join(self.operand(arg, vector) for arg in value.args)
        if isinstance(value, Checked):
            code = self.faults.setdefault(value.fault, f"fault{len(self.faults)}")
            return f"checked(ctx, {code}, {args}{', lanes' if vector else ''})"
        if isinstance(value, Scan):
            return f"{self.name(value)}_sum = op_{value.combiner}({self.name(value)}_sum, {args})"
        assert isinstance(value, Op), value
        return f"op_{value.name}<{kind}>({args})" if value.name in ("cast", "bitcast") else f"op_{value.name}({args})"
