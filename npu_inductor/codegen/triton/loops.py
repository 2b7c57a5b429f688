"""The loop schedule of a tiled kernel: a loop over tiles, and inside it the sweeps of `ir.sweeps`."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from npu_inductor.codegen import templates
from npu_inductor.codegen.triton.expressions import ExpressionWriter, combining, filled
from npu_inductor.codegen.triton.memory import Address
from npu_inductor.codegen.triton.passes.access_patterns import ownership
from npu_inductor.codegen.triton.passes.column_sums import SummingKernel
from npu_inductor.codegen.triton.passes.summaries import Summary, summaries_in
from npu_inductor.codegen.triton.scope import Tile
from npu_inductor.ir import sizes as sz
from npu_inductor.ir.kernel import Store
from npu_inductor.ir.scalar_ops import I64, identity
from npu_inductor.ir.sweeps import Sweep, needed, schedule
from npu_inductor.ir.values import Const, Load, Parameter, Reduce, Scan, Value, walk


class SweepText(NamedTuple):
    before: list[str]
    loops: list[str]
    head: list[str]
    guard: str | None  # the body is skipped unless it holds
    body: list[str]


class LoopSchedule:
    """Decides in which loop each value is computed, and carries reductions and scans from trip to trip."""

    def __init__(self, writer: ExpressionWriter) -> None:
        self.writer, self.scope, self.kernel = writer, writer.scope, writer.scope.kernel
        self.carries: dict[Value, Tile] = {}
        self.sums: dict[Store, Tile] = {}
        self.inner = self.scope.dims(self.kernel.inner_axes)
        self.looped = sorted(self.kernel.inner_axes - self.scope.tiling.whole)
        self.widening = ".to(tl.int64)" if self.scope.index_type == I64 else ""

    def render(self) -> str:
        writer, scope, kernel = self.writer, self.scope, self.kernel
        predicate = self._start_prologue()
        self._start_sums()
        prologue = scope.take_lines()

        tiles = self._outer_coordinates()
        order = schedule(kernel)
        live = set(writer.needed(writer.operands(kernel.stores)))
        sweeps = [self._sweep(sweep, live) for sweep in order.sweeps]
        self._compute(value for value in order.after if value in live)
        for store in order.stores:
            writer.store(store)
        epilogue = scope.take_lines()
        for store, total in self.sums.items():
            writer.memory.store(store.access, self._own_sums(store), total)
        return templates.render(
            "triton/loops.py.j2",
            scope=scope,
            prologue=prologue,
            predicate=predicate,
            first_tile=scope.first_tile + self.widening,
            tiles=tiles,
            unrolling=scope.tiling.unrolling,
            sweeps=sweeps,
            epilogue=epilogue,
            finale=scope.take_lines(),
        )

    def grid(self) -> tuple[tuple[int | str, int | str], ...]:
        """Gives the size of each outer axis, and the step along it from one tile to the next."""
        scope, kernel, tile = self.scope, self.kernel, self.scope.tiling
        if isinstance(kernel, SummingKernel):
            return ((scope.size(kernel.programs), 1),)
        # A dim that spans a dynamic axis is listed too, so that nothing is launched when the axis is empty.
        fixed = tile.whole | (set(range(kernel.outer)) - set(tile.dims))
        steps = (tile.extents.get(axis, 1) if axis in fixed else f"TILE{axis}" for axis in range(kernel.outer))
        return tuple(zip(map(scope.size, kernel.sizes[: kernel.outer]), steps))

    def bytes_moved(self) -> int:
        """Counts global memory traffic. An element counts for each sweep that loads it, and a combining store twice."""
        kernel, loads = self.kernel, list(self.kernel.loads)
        if self.looped:
            loads = [load for load in loads if not kernel.axes_of[load] & kernel.inner_axes]
            for sweep in schedule(kernel).sweeps:
                loads += [value for value in needed(kernel, sweep.roots) if isinstance(value, Load)]
        repeats = 2
        if isinstance(kernel, SummingKernel):
            extents = self.scope.tiling.extents
            tiles = (sz.ceil_div(sz.hint(kernel.sizes[k]), extents.get(k, 1)) for k in range(kernel.outer))
            repeats = sz.hint(kernel.programs) + 2 * math.prod(tiles) * bool(self.looped)
        patterns = self.writer.memory.patterns
        stored = sum(patterns[one.access].footprint(kernel) * (repeats if one.combiner else 1) for one in kernel.stores)
        return stored + sum(patterns[load.access].footprint(kernel) for load in loads)

    def _start_prologue(self) -> str | None:
        """Writes the predicate and the coordinates of the axes that a tile spans, and returns the predicate."""
        writer, scope, kernel = self.writer, self.scope, self.kernel
        predicate = None if kernel.when is None else writer.evaluate(kernel.when).text
        for axis in scope.dims(scope.tiling.whole):
            scope.lines.append(f"i{axis} = tl.arange(0, {scope.extent(axis)}){self.widening}")
        return predicate

    def _start_sums(self) -> None:
        """Clears the program's sums across the rows. They are on chip if a row is, and otherwise in memory."""
        scope = self.scope
        for store in self.kernel.stores if isinstance(self.kernel, SummingKernel) else ():
            if not store.combiner:
                continue
            zeros = scope.let(filled(0, store.value.dtype, scope.shape(self.inner)), self.inner, "acc")
            if not self.looped:
                self.sums[store] = zeros
                continue
            before, loops = scope.take_lines(), [self._open_loop(axis) for axis in self.looped]
            self.writer.memory.store(store.access, self._own_sums(store), zeros)
            body = scope.take_lines()
            scope.lines += before + [f"{'    ' * depth}for {header}:" for depth, header in enumerate(loops)]
            scope.lines += ["    " * len(loops) + line for line in body]

    def _own_sums(self, store: Store) -> Address:
        address, stride = self.writer.memory.address(store.access, {}), self.scope.size(store.access.buffer.strides[0])
        return address._replace(offset=f"tl.program_id(0){self.widening} * {stride} + {address.offset}")

    def _add_to_sums(self, store: Store) -> None:
        writer, scope = self.writer, self.scope
        rows = scope.dims(range(self.kernel.outer))
        terms = scope.broadcast(writer.padded(store.value, rows, 0), scope.tiling.dims)
        total = writer.reduce(terms, "add", store.value.dtype, rows)
        if not self.looped:
            self._update(self.sums[store], total, "add", store.value.dtype)
            return
        address = self._own_sums(store)
        scope.lines.append("tl.debug_barrier()")
        total = scope.apply("{} + {}", writer.memory.load(store.access, address), total)
        scope.lines.append("tl.debug_barrier()")
        writer.memory.store(store.access, address, total)

    def _outer_coordinates(self) -> str:
        """Delinearizes the tile's number into coordinates, and returns the number of tiles."""
        scope, counts, number = self.scope, [], "tile"
        shared = [axis for axis in range(self.kernel.outer) if axis not in scope.tiling.whole]
        for axis in reversed(shared):
            size, tiled = scope.size(self.kernel.sizes[axis]), axis in scope.tiling.dims
            counts.append(f"(({size} - 1) // TILE{axis} + 1)" if tiled else str(size))
            step = number
            if axis != shared[0]:
                number = scope.let(f"{number} // {counts[-1]}", prefix="rest").text
                step = f"({step} - {number} * {counts[-1]})"
            lanes = f" * TILE{axis} + tl.arange(0, TILE{axis})" if tiled else ""
            scope.lines.append(f"i{axis} = {step}{lanes}")
        if self.widening:
            counts.append("tl.full([], 1, tl.int64)")
        return " * ".join(reversed(counts)) or "1"

    def _compute(self, values: Iterable[Value]) -> None:
        for value in values:
            if isinstance(value, Scan):
                self.writer.tiles[value] = self._scan(value)
            else:
                self.writer.compute(value)

    def _sweep(self, sweep: Sweep, live: set[Value]) -> SweepText:
        writer, scope = self.writer, self.scope
        self._compute(value for value in sweep.before if value in live)
        summaries = summaries_in(self.kernel, sweep.reduces)
        fields = dict.fromkeys(field for summary in summaries for field in summary.fields)
        reduces = [reduce for reduce in sweep.reduces if reduce not in fields]
        terms = [reduce.args[0] for reduce in reduces] + [summary.x for summary in summaries]
        values = writer.needed(terms + writer.operands(sweep.stores))
        if self.looped:
            for reduce in reduces:
                self._start_carry(reduce, self.kernel.axes_of[reduce] | self.kernel.inner_axes)
            for field in fields:
                self._start_carry(field, self.kernel.axes_of[field])
            for scan in values:
                if isinstance(scan, Scan):
                    self._start_carry(scan, self.kernel.axes_of[scan] - self.kernel.inner_axes)
        before, outside = scope.take_lines(), dict(writer.tiles)

        loops = [self._open_loop(axis) for axis in self.looped]
        owns = ownership(self.kernel)
        guard = writer.evaluate(owns).text if owns else None
        head = scope.take_lines()
        self._compute(values)
        partials = {reduce: self._accumulate(reduce) for reduce in reduces}
        for field in fields:
            writer.tiles[field] = self._of_trip(field)
        if self.looped:
            self._join(summaries)
        for store in sweep.stores:
            if store.combiner and isinstance(self.kernel, SummingKernel):
                self._add_to_sums(store)
            else:
                writer.store(store)
        body = scope.take_lines()
        if self.looped:
            writer.tiles = outside | {field: self.carries[field] for field in fields}
        for reduce, partial in partials.items():
            writer.tiles[reduce] = writer.reduce(partial, reduce.combiner, reduce.dtype, self.inner)
        return SweepText(before, loops, head, guard, body)

    def _open_loop(self, axis: int) -> str:
        """Writes the coordinate of a loop over an inner axis, and returns the loop's header."""
        size, tiled = self.scope.size(self.kernel.sizes[axis]), axis in self.inner
        step, lanes = (f", TILE{axis}", f" + tl.arange(0, TILE{axis})") if tiled else ("", "")
        self.scope.lines.append(f"i{axis} = start{axis}{self.widening}{lanes}")
        return f"start{axis} in range(0, {size}{step})"

    def _start_carry(self, value: Reduce | Scan, axes: frozenset[int]) -> None:
        dims = self.scope.dims(axes)
        start = filled(identity(value.combiner, value.dtype), value.dtype, self.scope.shape(dims))
        self.carries[value] = self.scope.let(start, dims, "acc")

    def _update(self, carry: Tile, tile: Tile, combiner: str, dtype: torch.dtype) -> Tile:
        combined = combining(combiner, dtype).format(carry.text, tile.along(carry.dims))
        self.scope.lines.append(f"{carry.text} = {combined}")
        return carry

    def _accumulate(self, reduce: Reduce) -> Tile:
        """Adds one trip's terms to a reduction, lane by lane. The lanes are combined only once, after the loop."""
        tile = self.writer.padded(reduce.args[0], self.inner, identity(reduce.combiner, reduce.dtype))
        if not self.looped:
            return self.scope.broadcast(tile, self.scope.dims(tile.dims, self.inner))
        return self._update(self.carries[reduce], tile, reduce.combiner, reduce.dtype)

    def _of_trip(self, reduce: Reduce) -> Tile:
        """Reduces one trip's terms alone."""
        scope, (term,) = self.scope, reduce.args
        if term is Const(1, reduce.dtype):
            lanes = (
                f"tl.minimum({size} - start{axis}, TILE{axis})" if axis in self.looped else str(size)
                for axis in self.inner
                for size in [scope.size(self.kernel.sizes[axis])]
            )
            return scope.let(" * ".join([filled(1, reduce.dtype), *lanes]))
        tile = self.writer.padded(term, self.inner, identity(reduce.combiner, reduce.dtype))
        tile = scope.broadcast(tile, scope.dims(tile.dims, self.inner))
        return self.writer.reduce(tile, reduce.combiner, reduce.dtype, self.inner)

    def _join(self, summaries: Iterable[Summary]) -> None:
        """Joins each summary of one trip to that of the trips before."""
        writer, joined = self.writer, dict[Reduce, Tile]()
        for summary in summaries:
            fields, known = summary.fields, writer.tiles
            pieces = [Parameter(position, field.dtype) for position, field in enumerate(fields * 2)]
            writer.tiles = dict(zip(pieces, [*map(self.carries.__getitem__, fields), *map(known.__getitem__, fields)]))
            results = summary.of_two(pieces[: len(fields)], pieces[len(fields) :])
            self._compute(walk(results))
            joined.update((field, writer.tiles[result]) for field, result in zip(fields, results))
            writer.tiles = known
        for field, tile in joined.items():
            carry = self.carries[field]
            self.scope.lines.append(f"{carry.text} = {self.scope.broadcast(tile, carry.dims).text}")

    def _scan(self, scan: Scan) -> Tile:
        writer, scope = self.writer, self.scope
        tile = writer.tiles[scan.args[0]]
        result = tile = scope.broadcast(tile, scope.dims(tile.dims, self.inner))
        if self.inner:
            result = writer.across(tile, self.inner[0], scan.combiner, scan.dtype, scan=True)
        if self.looped:
            # Lanes past the end spoil the carry only in the last trip.
            result = scope.apply(combining(scan.combiner, scan.dtype), self.carries[scan], result)
            total = writer.reduce(tile, scan.combiner, scan.dtype, self.inner)
            self._update(self.carries[scan], total, scan.combiner, scan.dtype)
        return result
