"""Writes a kernel's values and stores as C++: vectors where they vary along the vector axis, and else scalars."""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from npu_inductor.codegen.cpp.forms import Declarator
from npu_inductor.codegen.cpp.scalars import STORAGE_TYPES, Scalars, literal, value_type
from npu_inductor.ir import sizes
from npu_inductor.ir.buffers import Buffer
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.scalar_ops import I64, identity
from npu_inductor.ir.values import Access, Checked, Const, Fault, Load, Op, Position, Reduce, Scan, Value


class LanePlaces(NamedTuple):
    """Holds the terms of a gather's address that differ by lane."""

    stride: sizes.Size
    gathers: tuple[tuple[Value, sizes.Size], ...]


class Statements:
    """Writes statements, and collects the parameters that they use.

    Axis k is the variable `ik`. Vector statements stand in a step of `sweep` or `interleave`, which provides `lanes`.
    """

    def __init__(self, kernel: Kernel, vector_axis: int | None, fault_code: Callable[[Fault], int]) -> None:
        self.kernel, self.fault_code = kernel, fault_code
        self.size = Scalars("n")
        self.written = kernel.writes
        self.pointers: dict[tuple[Buffer, torch.dtype], str] = {}
        self.faults: dict[Fault, str] = {}
        # The schedule's own expressions for some values, given the position on the vector axis.
        self.provided: dict[Value, Callable[[str], str]] = {}
        self.shuffles: dict[LanePlaces, Callable[[str], str]] = {}  # likewise, for gathers that it has prepared
        self.non_temporal: set[Access] = set()
        self.symbols = {value: f"v{k}" for k, value in enumerate(v for v in kernel.values if not isinstance(v, Const))}
        self._unrolled: set[Value] = set()
        self.vectorize(vector_axis)

    def vectorize(self, vector_axis: int | None) -> None:
        """Sets the vector axis of the statements that are written from now on."""
        kernel, self.vector_axis = self.kernel, vector_axis
        self.vectors: set[Value] = set()
        for value in kernel.values:
            if isinstance(value, Reduce | Scan):
                is_vector = vector_axis is not None and vector_axis < kernel.outer
            else:
                is_vector = vector_axis in kernel.axes_of[value] or any(arg in self.vectors for arg in value.args)
            if is_vector:
                self.vectors.add(value)

    def interleaved(self, values: set[Value]) -> "Statements":
        """Returns a writer for a step of `interleave`, where these values are arrays. It shares the parameters."""
        step = copy.copy(self)
        step._unrolled = values
        return step

    def variable(self, axis: int | None) -> str:
        return "steps[k]" if self._unrolled and axis == self.vector_axis else f"i{axis}"

    def name(self, value: Value) -> str:
        if not isinstance(value, Const):
            return f"{self.symbols[value]}[k]" if value in self._unrolled else self.symbols[value]
        if sizes.is_static(value.value):
            return literal(value.value, value.dtype)
        return f"{value_type(value.dtype)}({self.size(value.value)})"

    def vector_type(self, value: Value) -> str:
        return f"Vec<{value_type(value.dtype)}>"

    def operand(self, value: Value, as_vector: bool) -> str:
        return f"splat({self.name(value)})" if as_vector and value not in self.vectors else self.name(value)

    def coordinates(self, axes: Sequence[int]) -> list[str]:
        """Defines the variables of these axes from their flat index, `row`."""
        return [f"i64 {declarator};" for declarator in self.unflattened(axes)]

    def unflattened(self, axes: Sequence[int]) -> list[str]:
        extents = [self.kernel.sizes[axis] for axis in axes]
        declarators: list[str] = []
        for axis, size, step in zip(axes, extents, sizes.contiguous_strides(extents)):
            value = "row" if step == 1 else f"row / {self.size(step)}"
            declarators.append(f"i{axis} = {value} % {self.size(size)}" if declarators else f"i{axis} = {value}")
        return declarators

    def define(self, values: Iterable[Value]) -> list[str]:
        form = "NPU_LET({}, {});" if self._unrolled else "auto {} = {};"
        return [form.format(self.symbols[v], self._expression(v)) for v in values if not isinstance(v, Const)]

    def stores(self, stores: Iterable[Store]) -> list[str]:
        return [self._store(store) for store in stores]

    def _store(self, store: Store) -> str:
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
            function = "non_temporal.store" if access in self.non_temporal else "store"
            text = f"{function}({self.address(access)}, {value}, {lanes});"
        else:
            text = f"store_strided({self.address(access)}, {self.size(stride)}, {value}, {self._mask(access)});"
        return f"if ({self.name(access.mask)}) {text}" if access.mask is not None and self._uniform(access) else text

    def identity(self, value: Reduce | Scan, vector: bool) -> str:
        text = literal(identity(value.combiner, value.dtype), value.dtype)
        return f"splat({text})" if vector else text

    def index(self, index: Index, extra: Iterable[str] = ()) -> str:
        terms = [*(self.size.term(index.strides[axis], self.variable(axis)) for axis in sorted(index.axes)), *extra]
        return " + ".join(terms if terms and index.offset == 0 else [*terms, self.size(index.offset)])

    def address(self, access: Access) -> str:
        """Writes the address of the first lane, without the gathers that differ by lane."""
        pointer = self.pointers.setdefault((access.buffer, access.dtype), f"p{len(self.pointers)}")
        scalar = [self.size.term(s, f"i64({self.name(v)})") for v, s in access.gathers if v not in self.vectors]
        offset = self.index(access.index, scalar)
        return pointer if offset == "0" else f"{pointer} + ({offset})"

    def lane_places(self, access: Access) -> LanePlaces | None:
        by_lane = tuple((value, step) for value, step in access.gathers if value in self.vectors)
        if self.vector_axis is None or not by_lane:
            return None
        return LanePlaces(access.index.strides[self.vector_axis], by_lane)

    def offsets(self, places: LanePlaces) -> str:
        """Writes each lane's distance from `address`."""
        terms = [] if places.stride == 0 else [f"iota<i64>(0, {self.size(places.stride)})"]
        for value, step in places.gathers:
            term = self.name(value) if value.dtype == I64 else f"op_cast<i64>({self.name(value)})"
            terms.append(term if step == 1 else f"op_mul({term}, splat(i64({self.size(step)})))")
        return functools.reduce("op_add({}, {})".format, terms)

    def parameters(self) -> list[Declarator]:
        pointers = [
            Declarator(f"{'' if buffer in self.written else 'const '}{STORAGE_TYPES[dtype]}* __restrict", name)
            for (buffer, dtype), name in self.pointers.items()
        ]
        faults = [Declarator("int", name) for name in self.faults.values()]
        return [Declarator("Context&", "ctx"), *pointers, *self.size.parameters(), *faults]

    def arguments(self, size: Scalars) -> list[str]:
        """Writes what a region passes. Fault codes are among it, so that kernels of different lines share a text."""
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
        if places := self.lane_places(access):
            if places in self.shuffles and access.mask is None:
                return f"gather({address}, {self.shuffles[places](self.variable(self.vector_axis))})"
            return f"gather({address}, {self.offsets(places)}, {self._mask(access)})"
        if stride == 1:
            return f"load({address}, {'lanes' if access.mask is None else self._mask(access)})"
        return f"load_strided({address}, {self.size(stride)}, {self._mask(access)})"

    def _expression(self, value: Value) -> str:
        if value in self.provided:
            return self.provided[value](self.variable(self.vector_axis))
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
