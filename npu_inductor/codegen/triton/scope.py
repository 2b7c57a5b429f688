"""The state of one Triton kernel while it is written: its parameters, its lines, and the tile's coordinates."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from npu_inductor import plan
from npu_inductor.codegen.emitter import NAME
from npu_inductor.codegen.triton.passes.tiling import Tiling
from npu_inductor.codegen.triton.tuning import first_constants
from npu_inductor.ir import sizes as sz
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.scalar_ops import BOOL, F32, F64, I32, I64
from npu_inductor.ir.values import Access
from npu_inductor.plan.triton_abi import FAULT
from npu_inductor.targets.triton import TritonTarget

Dims = tuple[int, ...]

# In a signature and in code. Ascend has few unsigned or one-bit instructions, so all single bytes are stored as int8.
TYPES = {
    F32: ("fp32", "tl.float32"),
    F64: ("fp64", "tl.float64"),
    I32: ("i32", "tl.int32"),
    I64: ("i64", "tl.int64"),
    torch.float16: ("fp16", "tl.float16"),
    torch.bfloat16: ("bf16", "tl.bfloat16"),
    torch.int16: ("i16", "tl.int16"),
    **dict.fromkeys((torch.int8, torch.uint8, BOOL), ("i8", "tl.int8")),
}


class Tile(NamedTuple):
    """A value in the generated code. It has only the dims along which it varies, and with none it is a scalar."""

    text: str
    dims: Dims = ()

    def along(self, dims: Dims) -> str:
        """Returns its text, indexed so as to broadcast against a tile with more dims."""
        if not self.dims or self.dims == dims:
            return self.text
        return f"{self.text}[{', '.join(':' if axis in self.dims else 'None' for axis in dims)}]"


class Scope:
    """Names what a kernel's code refers to. The template defines `i<axis>`, the coordinates along each axis."""

    name, first_tile, is_called = NAME, "tl.program_id(0)", False

    def __init__(self, kernel: Kernel, tiling: Tiling, target: TritonTarget, index_type: torch.dtype) -> None:
        self.kernel, self.tiling, self.target, self.index_type = kernel, tiling, target, index_type
        self.constants = first_constants(kernel, tiling, target)
        self.uses_libdevice = False
        self.lines: list[str] = []
        self.helpers: dict[str, str] = {}  # functions of `a` and `b`, by name
        self._pointers: dict[tuple[plan.Variable, str], str] = {}
        self._scalars: dict[tuple[plan.Computed, str], str] = {}
        self._count = 0

    @property
    def arguments(self) -> list[plan.Variable | plan.Computed]:
        return [argument for argument, _ in self._pointers | self._scalars]

    @property
    def signature(self) -> dict[str, str]:
        types = {name: kind for (_, kind), name in (self._pointers | self._scalars).items()}
        return types | ({FAULT: "*i32"} if self.kernel.checks else {})

    @property
    def parameters(self) -> list[str]:
        return [*self.signature, *(f"{name}: tl.constexpr" for name in self.constants)]

    def pointer(self, access: Access) -> str:
        key = (plan.Variable(access.buffer.name), f"*{TYPES[access.dtype][0]}")
        prefix = "out" if access.buffer in self.kernel.writes else "in"
        number = sum(name.startswith(prefix) for name in self._pointers.values())
        return self._pointers.setdefault(key, f"{prefix}{number}")

    def scalar(self, value: sz.Scalar, dtype: torch.dtype) -> str:
        """Returns the parameter that carries a host scalar."""
        expr = sz.to_plain(value)
        if dtype == BOOL:
            expr, dtype = ("ne", expr, 0), I32
        return self._scalars.setdefault((plan.Computed(expr), TYPES[dtype][0]), f"s{len(self._scalars)}")

    def size(self, value: sz.Size) -> int | str:
        """Returns a size as a literal or a parameter. Triton takes some literals past 32 bits for unsigned."""
        return value if isinstance(value, int) and abs(value) < 2**31 else self.scalar(value, self.index_type)

    def take_lines(self) -> list[str]:
        lines, self.lines = self.lines, []
        return lines

    def let(self, text: str, dims: Dims = (), prefix: str = "v") -> Tile:
        name, self._count = f"{prefix}{self._count}", self._count + 1
        self.lines.append(f"{name} = {text}")
        return Tile(name, dims)

    def dims(self, *groups: Iterable[int]) -> Dims:
        axes = set[int]().union(*groups)
        return tuple(axis for axis in self.tiling.dims if axis in axes)

    def apply(self, spelling: str, *args: Tile) -> Tile:
        dims = self.dims(*(arg.dims for arg in args))
        return self.let(spelling.format(*(arg.along(dims) for arg in args)), dims)

    def select(self, condition: Tile, then: Tile, otherwise: Tile, dtype: torch.dtype) -> Tile:
        if not self.target.selects_int64 and dtype == I64 and (condition.dims or then.dims or otherwise.dims):
            # This wraps around to the exact value.
            return self.apply("{2} + ({1} - {2}) * {0}.to(tl.int64)", condition, then, otherwise)
        return self.apply("tl.where({}, {}, {})", condition, then, otherwise)

    def extent(self, axis: int) -> str:
        return str(self.tiling.extents[axis]) if axis in self.tiling.whole else f"TILE{axis}"

    def shape(self, dims: Dims) -> str:
        return f"[{', '.join(map(self.extent, dims))}]"

    def broadcast(self, tile: Tile, dims: Dims) -> Tile:
        return tile if tile.dims == dims else self.let(f"tl.broadcast_to({tile.along(dims)}, {self.shape(dims)})", dims)

    def coordinate(self, axis: int) -> Tile:
        return Tile(f"i{axis}", self.dims([axis]))

    def overhangs(self, axis: int) -> bool:
        """Returns whether the tile may have lanes past the end of an axis."""
        return axis not in self.tiling.whole or self.tiling.extents[axis] != self.kernel.sizes[axis]

    def inside(self, dims: Dims) -> list[str]:
        """Returns conditions that together hold in the lanes that exist."""
        sizes = self.kernel.sizes
        return [f"{self.coordinate(k).along(dims)} < {self.size(sizes[k])}" for k in dims if self.overhangs(k)]

    def affine(self, index: Index, dims: Dims, more: Iterable[tuple[str, sz.Size]] = ()) -> str:
        """Writes the sum of an index and further terms, each a text and its stride."""
        terms = [(self.coordinate(axis).along(dims), index.strides[axis]) for axis in sorted(index.axes)]
        parts = [text if stride == 1 else f"{text} * {self.size(stride)}" for text, stride in [*terms, *more]]
        total, offset = " + ".join(parts), self.size(index.offset)
        if not total or offset == 0:
            return total or str(offset)
        return f"{total} - {-offset}" if isinstance(offset, int) and offset < 0 else f"{total} + {offset}"


def conjunction(conditions: list[str]) -> str:
    return conditions[0] if len(conditions) == 1 else " & ".join(f"({condition})" for condition in conditions)
