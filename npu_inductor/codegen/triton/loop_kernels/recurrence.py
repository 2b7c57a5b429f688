"""Writes a recurrence: each program takes a tile through all the trips before it turns to its next tile."""

from dataclasses import replace

from npu_inductor.codegen import templates
from npu_inductor.codegen.triton.expressions import ExpressionWriter
from npu_inductor.codegen.triton.loops import LoopSchedule
from npu_inductor.codegen.triton.passes.variants import KernelVariant
from npu_inductor.codegen.triton.scope import Tile
from npu_inductor.ir import sizes as sz
from npu_inductor.ir.kernel import Store
from npu_inductor.ir.nodes import For
from npu_inductor.ir.scalar_ops import BOOL, I64
from npu_inductor.ir.sweeps import schedule
from npu_inductor.ir.values import Load, Value, cast
from npu_inductor.passes.loops.trips import moves

TRIP = "trip"


def as_carried(variant: KernelVariant, when: Value | None) -> KernelVariant:
    """Puts the kernel under the loop's predicate, and rounds each stored value as memory would."""
    kernel = variant.kernel
    stores = tuple(store._replace(value=cast(store.value, store.access.dtype)) for store in kernel.stores)
    return variant._replace(kernel=replace(kernel, stores=stores, when=None).predicated(when))


class RecurrenceSchedule(LoopSchedule):
    """Keeps the state on chip if a tile holds whole rows. Otherwise it is in memory, with a barrier after each trip."""

    def __init__(self, writer: ExpressionWriter, loop: For) -> None:
        super().__init__(writer)
        self.loop = loop
        loaded = {load.access for load in self.kernel.loads}
        state = [s for s in self.kernel.stores if s.access in loaded and not moves(s.access.index, loop)]
        self.on_chip: list[Store] = [] if self.looped else [store for store in state if store.access.dtype != BOOL]
        self.waits = len(self.on_chip) < len(state)

    def bytes_moved(self) -> int:
        held = sum(2 * self.kernel.footprint(store.access) for store in self.on_chip)
        return held + (super().bytes_moved() - held) * sz.hint(self.loop.count)

    def render(self) -> str:
        writer, scope, kernel = self.writer, self.scope, self.kernel
        predicate = self._start_prologue()
        prologue = scope.take_lines()

        tiles = self._outer_coordinates()
        state = [self._held(Load(store.access)) for store in self.on_chip]
        for load in kernel.loads if not self.looped else ():
            access = load.access
            if access.is_plain and access.buffer not in kernel.writes and not moves(access.index, self.loop):
                writer.compute(load)
        start = scope.take_lines()

        order, live = schedule(kernel), set(writer.needed(writer.operands(kernel.stores)))
        sweeps = [self._sweep(sweep._replace(stores=self._in_memory(sweep.stores)), live) for sweep in order.sweeps]
        self._compute(value for value in order.after if value in live)
        for store in self._in_memory(order.stores):
            writer.store(store)
        self._compute(writer.needed(store.value for store in self.on_chip))
        updates = [scope.broadcast(writer.tiles[s.value], held.dims).text for s, held in zip(self.on_chip, state)]
        if state:
            scope.lines.append(f"{', '.join(held.text for held in state)} = {', '.join(updates)}")
        epilogue = scope.take_lines()

        for store, held in zip(self.on_chip, state):
            writer.memory.store(store.access, writer.memory.address(store.access, {}), held)
        count = self.loop.count
        return templates.render(
            "triton/recurrence.py.j2",
            scope=scope,
            prologue=prologue,
            predicate=predicate,
            first_tile=scope.first_tile + self.widening,
            tiles=tiles,
            start=start,
            trip=TRIP,
            count=scope.size(count) if sz.is_static(count) else scope.scalar(count, I64),
            sweeps=sweeps,
            epilogue=epilogue,
            waits=self.waits,
            shares_lanes=scope.target.threads_share_lanes,
            finale=scope.take_lines(),
        )

    def _held(self, load: Load) -> Tile:
        """Loads a part of the state into a variable that the trips assign."""
        tile = self.writer.evaluate(load)
        self.writer.tiles[load] = self.scope.let(tile.text, tile.dims, "state")
        return self.writer.tiles[load]

    def _in_memory(self, stores: list[Store]) -> list[Store]:
        return [store for store in stores if store not in self.on_chip]
