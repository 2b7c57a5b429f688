"""Writes the pieces that a contraction's template puts in its loops: loads of operands, and the work on results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from npu_inductor.codegen.triton.expressions import ExpressionWriter
from npu_inductor.codegen.triton.passes.tiling import Tiling
from npu_inductor.codegen.triton.scope import TYPES, Dims, Scope, Tile
from npu_inductor.ir import sizes as sz
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.scalar_ops import F32, I64, STORAGE
from npu_inductor.ir.values import Access, Fault, Load, Value
from npu_inductor.plan.triton_abi import FAULT
from npu_inductor.targets.triton import TritonTarget

Extents = Mapping[int, str]  # the length of each dim of a tile, a constant's name or a number, by its axis


class SharedScope(Scope):
    """Lets several kernels, and tiles of several shapes, share one function's parameters."""

    def __init__(
        self, kernels: Sequence[Kernel], constants: dict[str, int], target: TritonTarget, index_type: torch.dtype
    ) -> None:
        super().__init__(kernels[0], Tiling({}, frozenset(), 0), target, index_type)
        self.constants, self.checks = constants, any(kernel.checks for kernel in kernels)
        self.extents: Extents = {}
        self.variables: dict[sz.Size, str] = {}  # sizes that the template computes

    @property
    def signature(self) -> dict[str, str]:
        return super().signature | ({FAULT: "*i32"} if self.checks else {})

    def scalar(self, value: sz.Scalar, dtype: torch.dtype) -> str:
        return self.variables.get(value) or super().scalar(value, dtype)

    def enter(self, kernel: Kernel, extents: Extents) -> None:
        self.kernel, self.extents = kernel, extents
        lengths = {axis: self.constants.get(name) or int(name) for axis, name in extents.items()}
        self.tiling = Tiling(lengths, frozenset(), 0)

    def size(self, value: sz.Size) -> int | str:
        return self.variables.get(value) or super().size(value)

    def extent(self, axis: int) -> str:
        return self.extents[axis]


class Fragments:
    """Returns statements as text. The template defines `i<axis>`, the coordinates along each axis of the kernel."""

    def __init__(self, scope: SharedScope, fault_code: Callable[[Fault], int]) -> None:
        self.scope, self.fault_code = scope, fault_code
        self.widening = ".to(tl.int64)" if scope.index_type == I64 else ""

    def writer(self, kernel: Kernel, extents: Extents) -> ExpressionWriter:
        self.scope.enter(kernel, extents)
        return ExpressionWriter(self.scope, self.fault_code)

    def take(self) -> str:
        return "\n".join(self.scope.take_lines())

    def predicate(self, kernel: Kernel) -> str:
        """Returns statements that compute `taken`, or nothing if the kernel always runs."""
        return "" if kernel.when is None else self.scalar("taken", kernel, kernel.when)

    def scalar(self, name: str, kernel: Kernel, value: Value) -> str:
        """Returns statements that put a value in `name`, which varies along no dim of a tile."""
        text = self.writer(kernel, {}).evaluate(value).text
        self.scope.lines.append(f"{name} = {text}")
        return self.take()

    def operand(self, name: str, kernel: Kernel, value: Value, extents: Extents, dtype: torch.dtype) -> str:
        """Returns statements that put a matrix of this storage type in `name`. It is zero past the axes' ends."""
        scope, dims = self.scope, tuple(extents)
        layout = _memory_order(kernel, value, dims)
        writer = self.writer(kernel, {axis: extents[axis] for axis in layout})
        if (text := self._direct_load(writer, value, layout, dtype)) is None:
            tile = scope.broadcast(writer.padded(value, layout, 0), layout)
            text = tile.text if dtype == F32 else f"{tile.text}.to({TYPES[dtype][1]})"
        scope.lines.append(f"{name} = {text if layout == dims else f'tl.trans({text})'}")
        return self.take()

    def _direct_load(self, writer: ExpressionWriter, value: Value, dims: Dims, dtype: torch.dtype) -> str | None:
        """Loads a matrix as it is stored, so that it reaches the matrix unit without passing through vectors."""
        if not (isinstance(value, Load) and value.access.dtype == dtype and value.access.index.axes >= set(dims)):
            return None
        for operand in writer.memory.operands(value.access):
            writer.evaluate(operand)
        address = writer.memory.address(value.access, writer.tiles)
        if address.transposed or (self.scope.target.has_dma and not address.is_box):
            return None
        return f"tl.load({address.pointer}, {address.mask}, other=0)"

    def epilogue(self, kernel: Kernel, results: Mapping[Value, str], extents: Extents) -> str:
        """Returns statements that do the kernel's stores, given the whole tiles that hold some of its values."""
        writer = self.writer(kernel, extents)
        writer.tiles.update((value, Tile(name, tuple(extents))) for value, name in results.items())
        return writer.epilogue({})

    def dot(self, left: str, right: str, dtype: torch.dtype, total: str | None = None) -> str:
        """Spells a product of two matrices of this storage type, added to `total`."""
        unit = self.scope.target.matrix_unit
        extra = f', input_precision="{unit.fp32_precision}"' if dtype == F32 else ""
        extra += "" if dtype.is_floating_point else f", out_dtype={TYPES[STORAGE[dtype][0]][1]}"
        return f"tl.dot({left}, {right}{f', {total}' if total else ''}{extra})"

    def count(self, size: sz.Size, extent: str | None) -> str:
        """Spells the number of tiles along an axis."""
        length = self.scope.size(size)
        return f"(({length} + {extent} - 1) // {extent})" if extent else str(length)

    def coordinates(self, sizes: Mapping[int, sz.Size], extents: Extents) -> tuple[str, str]:
        """Returns statements that turn the number `tile` into coordinates, the last fastest, and the count of tiles."""
        lines, number = [], "tile"
        counts = {axis: self.count(size, extents.get(axis)) for axis, size in sizes.items()}
        for position, axis in reversed(list(enumerate(counts))):
            step = number
            if position:
                lines.append(f"rest{axis} = {number} // {counts[axis]}")
                step, number = f"({number} - rest{axis} * {counts[axis]})", f"rest{axis}"
            if axis in extents:
                lines += [f"first{axis} = {step} * {extents[axis]}"]
                step = f"first{axis} + tl.arange(0, {extents[axis]})"
            lines.append(f"i{axis} = {step}")
        return "\n".join(lines), " * ".join([*["tl.full([], 1, tl.int64)"] * bool(self.widening), *counts.values()])


def _memory_order(kernel: Kernel, value: Value, dims: Dims) -> Dims:
    """Orders a matrix's two axes as they lie in memory, going by the largest tensor that it is computed from."""
    loads = replace(kernel, stores=(kernel.stores[0]._replace(value=value),), when=None).loads
    both = [load.access for load in loads if load.access.index.axes >= set(dims)]
    strides = max(both, key=kernel.footprint).index.strides if both else None
    return dims[::-1] if strides and strides[dims[0]] == 1 != strides[dims[1]] else dims


def spanning(access: Access, sizes: Sequence[sz.Size], dims: Dims) -> Access:
    """Gives an access a stride along each of these axes that has one point, so that its tile has that dim too."""
    strides = list(access.index.strides)
    for axis, other in (dims[::-1], dims):
        if sizes[axis] == 1 and strides[axis] == 0:
            strides[axis] = sz.normal(strides[other] * sizes[other]) if strides[other] == 1 != sizes[other] else 1
    return access._replace(index=Index(tuple(strides), access.index.offset))


def power_of_two(size: sz.Size, least: int, most: int) -> int:
    """Gives the smallest power of two within the limits that covers a typical value of the size."""
    return min(most, max(least, sz.next_power_of_two(max(sz.hint(size), 1))))
