"""Writes the statements that compute, load and store a kernel's values on tiles, for a template to put in its loops."""

import math
from collections.abc import Callable, Iterable, Mapping

import torch

from npu_inductor.codegen.triton.memory import Address, Memory
from npu_inductor.codegen.triton.scope import TYPES, Dims, Scope, Tile, conjunction
from npu_inductor.ir import sizes as sz
from npu_inductor.ir.kernel import Store
from npu_inductor.ir.scalar_ops import BOOL, F32, F64, I32, I64, OPS, STORAGE
from npu_inductor.ir.values import Checked, Const, Fault, Load, Op, Position, Value
from npu_inductor.plan.triton_abi import FAULT

_ATOMICS = {"add": "atomic_add", "minimum": "atomic_min", "maximum": "atomic_max"}
_CORRECTLY_ROUNDED = {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}
_INFIX = frozenset(["add", "sub", "mul", "div", "truncdiv", "and", "or", "xor", "eq", "ne", "lt", "le", "gt", "ge"])
_SHIFTS = {
    "shl": ("<<", "(a << (b & {top})) * ((b >= 0) & (b <= {top})).to(a.dtype)"),
    "shr": (">>", "a >> (b + ({top} - b) * ((b < 0) | (b > {top})).to(a.dtype))"),
}


class ExpressionWriter:
    """Appends statements to the scope's lines. Its caller owns the loops, and so supplies each reduction and scan.

    `operand` and `epilogue` return the statements as text instead, for a template whose loops are its own.
    """

    def __init__(self, scope: Scope, fault_code: Callable[[Fault], int], atomic: bool = False) -> None:
        self.scope, self.kernel, self.atomic, self.fault_code = scope, scope.kernel, atomic, fault_code
        self.memory = Memory(scope)
        self.tiles: dict[Value, Tile] = {}  # the values that are in scope

    def operand(self, name: str, value: Value, axes: Iterable[int]) -> str:
        """Returns statements that load or compute a value into `name`, as a tile that is zero past the axes' ends."""
        dims = self.scope.dims(axes)
        tile = self.scope.broadcast(self.padded(value, dims, 0), dims)
        self.scope.lines.append(f"{name} = {tile.text}")
        return self._take_fragment()

    def epilogue(self, results: Mapping[Value, str]) -> str:
        """Returns statements that do the kernel's stores, given the variables that hold some of its values."""
        for value, name in results.items():
            self.tiles[value] = Tile(name, self.scope.dims(self.kernel.axes_of[value]))
        for value in self.needed(self.operands(self.kernel.stores)):
            self.compute(value)
        for store in self.kernel.stores:
            self.store(store)
        return self._take_fragment()

    def _take_fragment(self) -> str:
        self.tiles = {}  # the next fragment may stand in another loop
        return "\n".join(self.scope.take_lines())

    def operands(self, stores: Iterable[Store]) -> list[Value]:
        """Returns the values that must be computed before these stores."""
        return [value for store in stores for value in (_stored(store), *self.memory.operands(store.access))]

    def needed(self, roots: Iterable[Value]) -> list[Value]:
        """Returns what is still to be computed for the roots, in order."""
        wanted, order = set(roots), []
        for value in reversed(self.kernel.values):
            if value in wanted and value not in self.tiles:
                order.append(value)
                wanted.update(self.memory.operands(value.access) if isinstance(value, Load) else value.args)
        return order[::-1]

    def evaluate(self, root: Value) -> Tile:
        """Computes a value, and all that it still needs."""
        for value in self.needed([root]):
            self.compute(value)
        return self.tiles[root]

    def padded(self, value: Value, dims: Dims, padding: float) -> Tile:
        """Computes a value, with `padding` in the lanes that lie past the ends of these dims."""
        scope, tile = self.scope, self.evaluate(value)
        # A mask has only the dims that it tests. A term that is constant along another must still count at each point.
        ragged = tuple(axis for axis in dims if scope.overhangs(axis))
        if not ragged:
            return tile
        mask = scope.let(conjunction(scope.inside(ragged)), ragged, "mask")
        return scope.select(mask, tile, self._literal(Const(padding, value.dtype)), value.dtype)

    def across(self, tile: Tile, axis: int, combiner: str, dtype: torch.dtype, scan: bool = False) -> Tile:
        """Reduces or scans one dim of a tile."""
        text, suffix = tile.text, ""
        if dtype == BOOL:
            text, suffix, dtype = f"{text}.to(tl.float32)", " != 0", F32
            combiner = "minimum" if combiner in ("and", "mul", "minimum") else "maximum"
        position = tile.dims.index(axis)
        if combiner == "add":
            call = f"tl.{'cumsum' if scan else 'sum'}({text}, {position})"
        else:
            helper = f"combine_{combiner}"
            self.scope.helpers[helper] = combining(combiner, dtype).format("a", "b")
            call = f"tl.{'associative_scan' if scan else 'reduce'}({text}, {position}, {helper})"
        return self.scope.let(call + suffix, tile.dims if scan else tile.dims[:position] + tile.dims[position + 1 :])

    def reduce(self, tile: Tile, combiner: str, dtype: torch.dtype, axes: tuple[int, ...]) -> Tile:
        for axis in axes:
            tile = self.across(tile, axis, combiner, dtype)
        return tile

    def compute(self, value: Value) -> None:
        """Computes a value whose operands are in scope, unless it is in scope itself."""
        if value not in self.tiles:
            self.tiles[value] = self._value(value)

    def _value(self, value: Value) -> Tile:
        scope = self.scope
        match value:
            case Const(value=number, dtype=dtype):
                if sz.is_static(number):
                    return Tile(filled(number, dtype))
                name = scope.scalar(number, dtype)
                return Tile(f"({name} != 0)" if dtype == BOOL else name)
            case Position(index=index, dtype=dtype):
                dims = scope.dims(index.axes)
                text = scope.affine(index, dims)
                return scope.let(text if dtype == scope.index_type else f"({text}).to({TYPES[dtype][1]})", dims)
            case Load(access=access):
                return self.memory.load(access, self.memory.address(access, self.tiles))
            case Checked():
                return self._checked(value)
            case Op():
                return self._op(value)
        raise AssertionError(f"the template did not supply a {type(value).__name__}")

    def _literal(self, value: Value) -> Tile:
        """Spells a constant as a bare literal where Triton gives it the right type beside a tile."""
        if isinstance(value, Const) and sz.is_static(value.value):
            number = value.value
            plain = value.dtype == F32 and (1e-37 < abs(number) < 1e38 or repr(number) == "0.0")
            if plain or (value.dtype in (I32, I64) and abs(number) < 2**31):
                return Tile(repr(number))
            return Tile(filled(number, value.dtype))
        return self.tiles[value]

    def _op(self, value: Op) -> Tile:
        scope, name = self.scope, value.name
        args = [self.tiles[arg] for arg in value.args]
        if name in _INFIX or name == "where":
            variable = [k for k in (-1, -2) if not isinstance(value.args[k], Const)]
            literal = -2 if variable == [-1] else -1
            args[literal] = self._literal(value.args[literal])
        if name == "where":
            return scope.select(args[0], args[1], args[2], value.dtype)
        if name == "cast" and value.dtype == BOOL:
            return scope.apply("{} != 0", *args)
        if name in _SHIFTS:
            count, top = value.args[1], value.dtype.itemsize * 8 - 1
            operator, general = _SHIFTS[name]
            if isinstance(count, Const) and sz.is_static(count.value) and 0 <= count.value <= top:
                return scope.apply(f"{{}} {operator} {count.value}", args[0])
            scope.helpers[f"{name}{top + 1}"] = general.format(top=top)
            return scope.apply(f"{name}{top + 1}({{}}, {{}})", *args)
        spelling = OPS[name].triton.replace("{dtype}", TYPES[value.dtype][1])
        if name in scope.target.approximate_math:
            spelling = f"libdevice.{name}({{}})"
        elif scope.target.approximate_division and name in _CORRECTLY_ROUNDED and value.dtype == F32:
            spelling, args = _CORRECTLY_ROUNDED[name], [self.tiles[arg] for arg in value.args]
        scope.uses_libdevice |= spelling.startswith("libdevice.")
        if len(args) > 1 and spelling.startswith(("libdevice.", "tl.fma", "tl.div_rn")):
            dims = scope.dims(*(arg.dims for arg in args))
            args = [scope.broadcast(arg, dims) for arg in args]
        return scope.apply(spelling, *args)

    def _checked(self, value: Checked) -> Tile:
        scope = self.scope
        checked, holds, harmless = (self.tiles[arg] for arg in value.args)
        failed = scope.let(conjunction([f"~{holds.text}", *scope.inside(holds.dims)]), holds.dims, "bad")
        code = self.fault_code(value.fault)
        if holds.dims and not scope.target.has_dma:  # each lane reports for itself, so no thread waits for another
            scope.lines.append(
                f"tl.store({FAULT} + tl.zeros({scope.shape(holds.dims)}, tl.int32), {code}, {failed.text})"
            )
        else:
            failed = self.reduce(failed, "or", BOOL, holds.dims)
            scope.lines += [f"if {failed.text}:", f"    tl.store({FAULT}, {code})"]
        return scope.select(holds, checked, harmless, value.dtype)

    def _extreme(self, store: Store, address: Address, tile: Tile) -> tuple[Address, Tile]:
        """Returns where an atomic minimum or maximum of floats must write, and what.

        It compares bits as integers, so a NaN wins only if it has the right sign. That goes for a NaN which is there
        already too: each thread looks before it writes, so the first to write has seen it. A value that loses to what
        was seen is not sent, since a destination moves one way only.
        """
        scope, dtype, is_maximum = self.scope, store.access.dtype, store.combiner == "maximum"
        seen, tile = self.memory.load(store.access, address), scope.broadcast(tile, address.dims)
        bits = I64 if dtype == F64 else I32
        nan = f"{filled(torch.iinfo(bits).max if is_maximum else -1, bits)}.to({TYPES[dtype][1]}, bitcast=True)"
        wins = scope.apply(f"~({{}} {'<=' if is_maximum else '>='} {{}})", tile, seen).text
        tile = scope.apply(f"tl.where(({{0}} != {{0}}) | ({{1}} != {{1}}), {nan}, {{0}})", tile, seen)
        return address._replace(mask=conjunction([wins, address.mask] if address.mask else [wins])), tile

    def store(self, store: Store) -> None:
        scope, access = self.scope, store.access
        address, tile = self.memory.address(access, self.tiles), self.tiles[_stored(store)]
        if self.atomic and store.combiner:
            if store.combiner != "add" and access.dtype.is_floating_point:
                address, tile = self._extreme(store, address, tile)
            self.memory.store(access, address, tile, _ATOMICS[store.combiner])
            return
        ordered = store.scatters and self.kernel.collides
        if store.combiner:
            tile = scope.apply(combining(store.combiner, store.value.dtype), self.memory.load(access, address), tile)
        is_loaded = any(load.access.buffer is access.buffer for load in self.kernel.loads)
        if store.combiner or (scope.target.threads_share_lanes and is_loaded):
            # All threads that hold a lane must have read before one writes.
            scope.lines.append("tl.debug_barrier()")
        self.memory.store(access, address, tile)
        if ordered:
            scope.lines.append("tl.debug_barrier()")


def _stored(store: Store) -> Value:
    """Returns the value to store without its last rounding, which the store does itself."""
    value = store.value
    rounds = isinstance(value, Op) and value.name == STORAGE[store.access.dtype][1] and value.dtype == F32
    return value.args[0] if rounds and not store.combiner else value


def combining(combiner: str, dtype: torch.dtype) -> str:
    if dtype == BOOL:
        combiner = "and" if combiner in ("and", "mul", "minimum") else "or"
    return OPS[combiner].triton


def filled(number: bool | int | float, dtype: torch.dtype, shape: str = "[]") -> str:
    if dtype == BOOL:
        return f"tl.full({shape}, {int(number)}, tl.int1)"
    kind = TYPES[dtype][1]
    if repr(number) == "-0.0":
        # Triton takes any constant that equals 0 for +0.
        bits = I64 if dtype == F64 else I32
        return f"{filled(torch.iinfo(bits).min, bits, shape)}.to({kind}, bitcast=True)"
    return f"tl.full({shape}, {number if math.isfinite(number) else f'float({str(number)!r})'}, {kind})"
