"""Splits each collective into its start and its waits, and puts between them the work that does not need its result.

Until this pass a collective is one step that includes its wait, so no other pass meets a buffer that is in flight.
"""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from npu_inductor.ir import dependence, nodes, rewriting, sizes
from npu_inductor.ir.buffers import Buffer
from npu_inductor.ir.nodes import Call, CallKind, Program
from npu_inductor.ir.steps import Effect, Region, Resource, Resources, Step, buffers_in
from npu_inductor.passes import Context
from npu_inductor.passes.control_flow.capturability import why_not_capturable
from npu_inductor.plan.steps import WAIT

# The bytes that overlapping may keep alive, or make early. Without a limit a backward would hold all its gradients.
_BUDGET = 256 << 20
# How many steps may be held back at once. It keeps compile time linear.
_REACH = 128
_ALL_REDUCE, _ALL_REDUCE_IN_PLACE = "_c10d_functional.all_reduce.default", "_c10d_functional.all_reduce_.default"


class _Flight(NamedTuple):
    waits: Region
    nbytes: int


def has_collectives(program: Program) -> bool:
    return any(Effect.COMMUNICATES in step.effects for step in program.steps)


def overlap_collectives(program: Program, context: Context) -> Program:
    is_barrier, cloner = dependence.barrier_test(program), rewriting.BufferCloner(program)

    def ends_overlap(step: Step) -> bool:
        """Tells whether nothing may be in flight across a step. A device graph may be cut there, for one."""
        if isinstance(step, Call) and context.target.has_device_graphs and why_not_capturable(step, context.target):
            return True
        return is_barrier(step) or bool(step.regions) or isinstance(step, nodes.Assign) or Effect.DRAWS in step.effects

    def schedule(region: Region) -> Region:
        scheduler = _Scheduler(cloner)
        for step in region:
            if ends_overlap(step):
                scheduler.finish()
                scheduler.add(step)
                scheduler.finish()
            else:
                scheduler.add(step)
        scheduler.finish()
        return tuple(scheduler.placed)

    return _reuse_operands(program).map_regions(schedule)


def _reuse_operands(program: Program) -> Program:
    """Has an all-reduce work in its operand's memory where nothing else needs that, which spares it a copy."""
    uses, names = dependence.all_uses(program), dict[Buffer, Buffer]()

    def reuse(region: Region) -> Region:
        steps, seen, foreign = [], Counter[Resource](), set[Resource]()
        for step in region:
            seen.update(dependence.uses((step,)))
            if isinstance(step, Call) and step.op == _ALL_REDUCE and step.effects == Effect.COMMUNICATES:
                operand, made = step.args[0], step.results
                buffer = operand.buffer
                assert isinstance(made, Buffer)
                foreign.add(made)
                is_whole = (operand.dtype, operand.numel, operand.offset) == (buffer.dtype, buffer.span, 0)
                if is_whole and seen[buffer] == uses[buffer] and buffer not in foreign:
                    step, names[made] = replace(step, op=_ALL_REDUCE_IN_PLACE, results=None, mutates=(buffer,)), buffer
            elif step.regions or (isinstance(step, Call) and not step.is_library):  # these may be held elsewhere
                foreign |= step.reads | step.writes
            steps.append(step)
        return tuple(steps)

    steps = nodes.map_regions(program.steps, reuse)
    return replace(program, steps=rewriting.rename(steps, names), outputs=rewriting.rename(program.outputs, names))


def _nbytes(used: Resources) -> int:
    return sum(sizes.hint(buffer.span) * buffer.dtype.itemsize for buffer in buffers_in(used))


class _Scheduler:
    """Places steps in their order, but holds back each that needs a collective in flight, and what depends on it."""

    def __init__(self, cloner: rewriting.BufferCloner) -> None:
        self.cloner = cloner
        self.placed: list[Step] = []
        self.flights: list[_Flight] = []
        self.held: list[Step] = []
        self.blocked = dependence.Footprint()  # of the waits to come, and of the steps held back
        self.early = 0  # the bytes made by steps that have overtaken others

    def add(self, step: Step) -> None:
        pending = [step]
        while pending:
            if self._take(pending[-1]):
                pending.pop()
            else:
                pending += reversed(self._land())

    def finish(self) -> None:
        while self.flights:
            for step in self._land():
                self.add(step)

    def _take(self, step: Step) -> bool:
        """Places a step or holds it back, unless too much memory is tied up."""
        starts = isinstance(step, Call) and step.kind is CallKind.COLLECTIVE
        if dependence.conflict(self.blocked, step):
            if len(self.held) >= _REACH:
                return False
            self.held.append(step)
            self.blocked.add(step)
            return True
        if (starts or self.held) and self.early + sum(flight.nbytes for flight in self.flights if starts) > _BUDGET:
            return False
        self.early += _nbytes(step.writes) if self.held else 0
        self.placed.append(self._start(step) if isinstance(step, Call) and starts else step)
        return True

    def _start(self, call: Call) -> Call:
        """Returns the start, whose results only the waits read. They give them the names that later steps know."""
        results = buffers_in(nodes.resources(call.results))
        pending = self.cloner.of(results)
        bare = Call(WAIT, (), {}, None, call.origin, CallKind.WAIT, holds=tuple(buffers_in(call.reads)))
        waits = tuple(replace(bare, args=(pending[made].whole,), results=made) for made in results)
        if call.mutates:
            waits = (replace(bare, args=call.args[:1], mutates=call.mutates),)
        for wait in waits:
            self.blocked.add(wait)
        self.flights.append(_Flight(waits, _nbytes(call.reads | call.writes)))
        return replace(call, results=rewriting.rename(call.results, pending))

    def _land(self) -> list[Step]:
        """Waits for the oldest collective. Returns the steps that were held back, to be placed anew."""
        self.placed += self.flights.pop(0).waits
        held, self.held, self.early, self.blocked = self.held, [], 0, dependence.Footprint()
        for flight in self.flights:
            for wait in flight.waits:
                self.blocked.add(wait)
        return held
