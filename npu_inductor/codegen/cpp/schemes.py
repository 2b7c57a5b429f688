"""Chooses a kernel's loops: which axis is the vector, what is hoisted or kept, and how threads share the work.

Each scheme gathers what its template needs.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from npu_inductor.codegen.cpp.statements import Statements
from npu_inductor.ir import sizes, sweeps
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.scalar_ops import F32, OPS
from npu_inductor.ir.values import Access, Fault, Load, Op, Reduce, Scan, Value, walk
from npu_inductor.targets.host import HostTarget

# Work, in points times instructions, that earns a thread: a few microseconds, which is what waking one costs.
_GRAIN = 200_000
# With fewer rows than this, threads share each row instead.
_FEW_ROWS = 16
# An fp32 accumulator takes this many terms at most; longer sums are kept in fp64.
_SHORT_SUM = 128


def coordinates(text: Statements, axes: Sequence[int]) -> list[str]:
    """Statements that take the flat `row` apart into these axes."""
    extents = [text.kernel.sizes[axis] for axis in axes]
    lines: list[str] = []
    for axis, size, step in zip(axes, extents, sizes.contiguous_strides(extents)):
        value = "row" if step == 1 else f"row / {text.size(step)}"
        lines.append(f"i64 i{axis} = {value} % {text.size(size)};" if lines else f"i64 i{axis} = {value};")
    return lines


def _is_far(access: Access) -> bool:
    """Whether its buffer is too large to be found in a core's own cache."""
    return sizes.hint(access.buffer.span) * access.dtype.itemsize > 1 << 19


class Scheme:
    """`template` and `fields` say how to render the kernel; `text` then knows its parameters."""

    def __init__(
        self, kernel: Kernel, target: HostTarget, fault_code: Callable[[Fault], int], axis: int | None = None
    ) -> None:
        self.kernel, self.lanes = kernel, target.lanes
        self.axis = self._vector_axis() if axis is None else axis
        self.text = Statements(kernel, self.axis, fault_code)
        self.hints = [sizes.hint(size) for size in kernel.sizes]

    def choose(self) -> tuple[str, dict[str, Any]]:
        kernel = self.kernel
        if kernel.scatters:
            return self._scatter()
        if not kernel.inner_axes:
            return self._pointwise()
        return self._columns() if self.axis is not None and self.axis < kernel.outer else self._rows()

    def _vector_axis(self) -> int | None:
        """The axis along which a step is cheapest for each element that it does."""
        kernel = self.kernel

        def price(axis: int) -> float:
            total = float(kernel.cost + 1)
            for access in kernel.accesses:
                by_lane = any(axis in kernel.axes_of[value] for value, _ in access.gathers)
                scattered = by_lane or access.index.strides[axis] not in (0, 1)
                # A strided store costs more than a strided load, which tiles can often avoid.
                total += (2 * self.lanes if access.buffer in kernel.writes else self.lanes) if scattered else 1
            length = max(sizes.hint(kernel.sizes[axis]), 1 if sizes.is_static(kernel.sizes[axis]) else self.lanes)
            steps = math.ceil(length / self.lanes)
            folds = 8 if axis >= kernel.outer else 0
            return (total * steps + folds) / length

        axes: Iterable[int] = range(kernel.rank)
        if kernel.scatters:  # lanes must not collide
            gathers = [value for store in kernel.stores for value, _ in store.access.gathers]
            axes = [axis for axis in range(kernel.outer) if not any(axis in kernel.axes_of[value] for value in gathers)]
            axes = [axis for axis in axes if all(store.access.index.strides[axis] == 1 for store in kernel.stores)]
        best = min(reversed(list(axes)), key=price, default=None)
        return None if best is None or (kernel.scans and best >= kernel.outer) else best

    def _threads(self) -> str | None:
        """How many threads the work is worth, or None if it is known to be too little for two."""
        weight = (self.kernel.cost + 3 * len(self.kernel.accesses)) * (8 if self.axis is None else 1)
        points, per_thread = sizes.product(self.kernel.sizes), max(_GRAIN // weight, 1)
        if sizes.is_static(points):
            return str(points // per_thread) if points >= 2 * per_thread else None
        return f"{self.text.size(points)} / {per_thread}"

    def loop(self, axis: int) -> dict[str, Any]:
        size = self.kernel.sizes[axis]
        ragged = sizes.divide(size, self.lanes) is None
        return {
            "var": f"i{axis}",
            "size": self.text.size(size),
            "ragged": str(ragged).lower(),
            "vector": axis == self.axis,
        }

    def _nest(self, rows: Sequence[int], last: int | None) -> dict[str, Any]:
        """Threads share the `rows` axes, flattened, or if those are few, the `last` axis."""
        count = sizes.product(self.kernel.sizes[axis] for axis in rows)
        share_last = last is not None and sizes.hint(count) < min(_FEW_ROWS, self.hints[last] // self.lanes + 1)
        share_last = last is not None and (share_last or not rows)
        outer = [size for size in self.kernel.sizes[: self.kernel.outer] if not sizes.known_le(1, size)]
        return {
            "rows": self.text.size(count),
            "coordinates": coordinates(self.text, rows),
            "last": None if last is None else self.loop(last),
            "share_last": share_last,
            "threads": self._threads(),
            "empty": " || ".join(f"{self.text.size(size)} <= 0" for size in outer),
        }

    def split(self, values: Sequence[Value], axes: set[int]) -> tuple[list[str], list[str]]:
        """Statements for the values that do not vary along these axes, and for those that do."""
        varies = [value for value in values if self.kernel.axes_of[value] & axes or value in self.text.vectors]
        moving = set(varies)
        return self.text.define(value for value in values if value not in moving), self.text.define(varies)

    def _stores(self, stores: Sequence[Store]) -> list[str]:
        return [self.text.store(store) for store in stores]

    def _pointwise(self) -> tuple[str, dict[str, Any]]:
        kernel, axis = self.kernel, self.axis
        rows = [k for k in range(kernel.rank) if k != axis]
        across, tiles = self._transposed()
        if across is None:
            hoisted, body = self.split(kernel.values, set() if axis is None else {axis})
            return "pointwise", {
                **self._nest(rows, axis),
                "hoisted": hoisted,
                "body": body + self._stores(kernel.stores),
            }
        assert axis is not None
        rows.remove(across)
        loads = []
        for number, load in enumerate(tiles):
            self.text.provided[load] = f"tile{number}[i{across} - top][u64(i{axis} - left) / W]"
            stride = self.text.size(load.access.index.strides[axis])
            loads.append(
                {"type": self.text.vector_type(load), "address": self.text.address(load.access), "stride": stride}
            )
        hoisted, body = self.split(kernel.values, {axis, across})
        fields = {
            "tiles": loads,
            "along": self.loop(axis),
            "hoisted": hoisted,
            "body": body + self._stores(kernel.stores),
        }
        # Long runs pay once the tensors leave the last cache. Until then, a tile that stays in the first does.
        height, width = (128, 256) if kernel.footprint(tiles[0].access) > 8 << 20 else (16, 64)
        return "transposed", {**self._nest(rows, across), **fields, "height": height, "width": width}

    def _transposed(self) -> tuple[int | None, list[Load]]:
        """The axis along which the strided loads are contiguous, if there is one, and those loads."""
        if self.axis is None:
            return None, []
        strided = [load for load in self.kernel.loads if load.access.is_plain]
        strided = [load for load in strided if load.access.index.strides[self.axis] not in (0, 1)]
        for load in strided:
            if (
                1 in load.access.index.strides
                and self.hints[across := load.access.index.strides.index(1)] >= self.lanes // 2
            ):
                return across, [other for other in strided if other.access.index.strides[across] == 1]
        return None, []

    def _scatter(self) -> tuple[str, dict[str, Any]]:
        kernel, axis, text = self.kernel, self.axis, self.text
        rows = [k for k in range(kernel.outer) if k != axis]
        inner = sorted(kernel.inner_axes)
        hoisted, body = self.split(kernel.values, set() if axis is None else {axis})
        fields = {
            "inner": [self.loop(k) for k in inner],
            "hoisted": hoisted,
            "body": body + self._stores(kernel.stores),
        }
        (store,) = kernel.stores
        whole_rows = inner and store.access.gathers and not store.access.index.axes & kernel.inner_axes
        if axis is None or not whole_rows or math.prod(self.hints[k] for k in rows) >= _FEW_ROWS:
            return "scatter", {**self._nest(rows, axis), **fields}
        # Each thread looks at every index, and takes the rows of the destination that it owns.
        (row, stride), buffer = store.access.gathers[0], store.access.buffer
        count = next((size for size, step in zip(buffer.shape, buffer.strides) if step == stride and size != 1), 1)
        rows_read = [a for a in kernel.accesses if a.index.strides[axis] == 1 and not text.vectors & set(a.args)]
        picking = {
            "pick": text.define(walk([row])),
            "destination": text.name(row),
            "destinations": text.size(count),
            "far": [text.address(access) for access in rows_read if _is_far(access)],
        }
        return "scatter_rows", {**self._nest(rows, axis), **fields, **picking}

    def _accumulator(self, value: Reduce | Scan, terms: sizes.Size) -> dict[str, Any]:
        vector = self.axis is not None
        wide = value.combiner == "add" and value.dtype == F32 and not sizes.known_le(terms, _SHORT_SUM)
        return {
            "name": self.text.name(value),
            "op": value.combiner,
            "wide": wide and isinstance(value, Reduce),
            "term": self.text.operand(value.args[0], vector),
            "identity": self.text.identity(value, vector),
            "scalar_identity": self.text.identity(value, False),
        }

    def _rows(self) -> tuple[str, dict[str, Any]]:
        kernel, axis, text = self.kernel, self.axis, self.text
        order = sweeps.schedule(kernel)
        inner = sorted(kernel.inner_axes, key=lambda k: k == axis)
        length = sizes.product(kernel.sizes[k] for k in inner)
        threads = self._threads()
        shared = bool(threads) and axis is not None and math.prod(self.hints[: kernel.outer]) < _FEW_ROWS // 4
        keep = axis is not None and len(inner) == 1 and not shared and sizes.hint(length) <= 1 << 16
        kept = self._kept(order.sweeps) if keep else {}

        passes = []
        for number, sweep in enumerate(order.sweeps):
            ready = [value for value, when in kept.items() if when < number]
            text.provided = {value: f"{text.name(value)}_row[i{axis} / W]" for value in ready}
            values = sweeps.needed(kernel, sweep.roots, ready)
            hoisted, body = self.split(values, {inner[-1]})
            body += [f"{text.name(v)}_row[i{axis} / W] = {text.name(v)};" for v, when in kept.items() if when == number]
            if number == 1 and kernel.outer and axis is not None and not shared:
                body += self._prefetch_next_row(axis)
            light = sum(OPS[value.name].cost for value in values if isinstance(value, Op)) <= 12
            slots = 4 if sweep.reduces and light and axis is not None and self.hints[axis] >= 8 * self.lanes else 1
            terms = sizes.apply("floordiv", length, slots * self.lanes if axis is not None else 1)
            passes.append(
                {
                    "before": text.define(sweep.before),
                    "reduces": [self._accumulator(value, terms) for value in sweep.reduces],
                    "scans": [self._accumulator(value, 1) for value in values if isinstance(value, Scan)],
                    "slots": slots,
                    "hoisted": hoisted,
                    "body": body + self._stores(sweep.stores),
                }
            )
        fields = {
            "inner": [self.loop(k) for k in inner],
            "sweeps": passes,
            "kept": [{"name": text.name(value), "type": text.vector_type(value)} for value in kept],
            "after": text.define(order.after) + self._stores(order.stores),
            "sweep_threads": threads if shared else None,
        }
        return "rows", {**self._nest(range(kernel.outer), None), **fields, **({"threads": None} if shared else {})}

    def _prefetch_next_row(self, axis: int) -> list[str]:
        """The first sweep waits for memory and the others do not touch it, unless one of them fetches ahead."""
        lines = []
        for access in self.kernel.accesses:
            step = access.index.strides[self.kernel.outer - 1]
            if access.is_plain and access.index.strides[axis] == 1 and step != 0 and _is_far(access):
                lines.append(f"__builtin_prefetch({self.text.address(access)} + {self.text.size(step)});")
        return lines if self.hints[axis] <= 8192 else []

    def _kept(self, passes: Sequence[sweeps.Sweep]) -> dict[Value, int]:
        """Values that are dearer to compute again in a later sweep than to keep, with the sweep that computes each."""
        first: dict[Value, int] = {}
        kept: dict[Value, int] = {}
        for number, sweep in enumerate(passes):
            wanted = set(sweep.roots)
            for value in reversed(sweeps.needed(self.kernel, sweep.roots)):
                if value not in wanted:
                    continue
                if value in first and value in self.text.vectors and self._price(value) >= 4:
                    kept[value] = first[value]
                else:
                    first.setdefault(value, number)
                    wanted.update(value.args)
        return kept

    def _price(self, value: Value) -> int:
        total = 0
        for part in sweeps.needed(self.kernel, [value]):
            if isinstance(part, Load) and self.axis is not None:
                total += 1 if part.access.is_plain and part.access.index.strides[self.axis] in (0, 1) else 4
            elif isinstance(part, Op):
                total += OPS[part.name].cost
        return total

    def _columns(self) -> tuple[str, dict[str, Any]]:
        kernel, axis, text = self.kernel, self.axis, self.text
        order = sweeps.schedule(kernel)
        length = sizes.product(kernel.sizes[kernel.outer :])
        reduces = {value: self._accumulator(value, length) for value in kernel.values if isinstance(value, Reduce)}
        for value, held in reduces.items():
            column = f"{held['name']}_columns[column]"
            text.provided[value] = f"op_cast<f32>({column})" if held["wide"] else column

        def fixed(roots: Iterable[Value]) -> list[str]:
            """What the roots need that is constant down a column. It is cheap enough to compute for each block."""
            wanted, found = set(roots), []
            for value in reversed(kernel.values):
                if value in wanted:
                    found += [] if kernel.axes_of[value] & kernel.inner_axes else [value]
                    wanted.update(() if isinstance(value, Reduce) else value.args)
            return text.define(reversed(found))

        passes = []
        for sweep in order.sweeps:
            values = sweeps.needed(kernel, sweep.roots)
            passes.append(
                {
                    "before": fixed(sweep.roots),
                    "reduces": [reduces[value] for value in sweep.reduces],
                    "scans": [self._accumulator(value, 1) for value in values if isinstance(value, Scan)],
                    "body": text.define(values) + self._stores(sweep.stores),
                }
            )
        fields = {
            "inner": [self.loop(k) for k in sorted(kernel.inner_axes)],
            "sweeps": passes,
            "after": fixed(store.value for store in order.stores) + self._stores(order.stores),
            # A strip that is swept again should still be in cache.
            "strip": 1024 if len(passes) == 1 else 256,
        }
        return "columns", {**self._nest([k for k in range(kernel.outer) if k != axis], axis), **fields}
