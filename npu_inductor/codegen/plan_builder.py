"""Turns a program into a plan: hands steps to the emitter, and places each tensor's allocation and release."""

import itertools
from collections import Counter
from collections.abc import Iterator, Set
from typing import Any

from npu_inductor import plan
from npu_inductor.codegen import outline
from npu_inductor.codegen.emitter import Emitter
from npu_inductor.ir import dependence, nodes, sizes
from npu_inductor.ir.buffers import Buffer, Opaque, View
from npu_inductor.ir.steps import buffers_in, name_order
from npu_inductor.ir.strategies import Cond, Decision, Why
from npu_inductor.ir.tools.printer import dtype_name
from npu_inductor.passes.control_flow.capturability import why_not_capturable
from npu_inductor.passes.cost_model import copy_budget
from npu_inductor.passes.extents import ample
from npu_inductor.runtime.torch_internals import to_literal
from npu_inductor.targets.base import Nodes, Target

_LARGE = 1 << 19  # bytes; the work on a tensor of this size dwarfs a return to Python


def make_plan(program: nodes.Program, target: Target, emitter: Emitter) -> plan.Plan:
    planner = _Planner(program, target, emitter)
    steps = planner.region(program.steps, set(program.given), nodes.resources(program.outputs))
    every = list(nodes.all_steps(program.steps))
    calls = [step for step in every if isinstance(step, nodes.Call)]
    written = dependence.written(program.steps)
    return plan.Plan(
        target=target.name,
        device=str(target.device),
        inputs=tuple(map(_holder, program.inputs)),
        bindings=tuple(map(_binding, program.bindings)),
        constants=tuple(holder.name for holder in program.constants),
        steps=steps,
        outputs=tuple(map(argument, program.outputs)),
        mutated=tuple(holder.name for holder in program.inputs if holder and holder in written),
        library_calls=tuple(
            plan.LibraryCall(call.origin.op, call.origin.location)
            for call in calls
            if call.is_library or call.kind is nodes.CallKind.COLLECTIVE
        ),
        fallbacks=tuple(
            plan.Fallback(call.origin.op, call.reason.explain(call.detail), call.origin.location, call.reason.name)
            for call in calls
            if call.reason
        ),
        branches=tuple(map(_branch, program.branches)),
        loops=tuple(_loops(program.steps)),
        graphs=program.graphs,
        copy_budget=copy_budget(program, target) if program.graphs else None,
        has_nodes=None if target.nodes is Nodes.UNTRIED else target.nodes is Nodes.WORK,
        reads_storage=program.reads_storage,
        trains=program.trains,
        outline=outline.entries(program, emitter.names),
        lines=outline.user_lines(program),
        eager_launches=program.eager_launches,
        **emitter.finish(),
    )


def _branch(cond: Cond) -> plan.Branch:
    merged = f"; {cond.merged} conds on this predicate are merged" if cond.merged > 1 else ""
    return plan.Branch(cond.decision.strategy.value, cond.decision.reason + merged, cond.location)


def _loops(region: nodes.Region) -> Iterator[plan.Loop]:
    for step in nodes.all_steps(region):
        if isinstance(step, nodes.LoopKernel):
            why = Why.ONE_CORE if step.on_one_core else Why.RECURRENCE
            inside = (inner for inner in nodes.all_steps((step.loop,)) if isinstance(inner, nodes.LoopStep))
            yield from (plan.Loop(why.strategy.value, why.text, loop.origin.location) for loop in inside)
        elif isinstance(step, nodes.LoopStep) and step.decision:
            yield plan.Loop(step.decision.strategy.value, step.decision.reason, step.origin.location)


def argument(value: object) -> Any:
    """Converts an IR argument to the form in which a plan holds it."""
    if isinstance(value, View):
        if value == value.buffer.whole:
            return plan.Variable(value.buffer.name)
        dtype = None if value.dtype == value.buffer.dtype else dtype_name(value.dtype)
        return plan.Strided(
            value.buffer.name, _plain(value.shape), _plain(value.strides), sizes.to_plain(value.offset), dtype
        )
    if isinstance(value, Opaque):
        return plan.Variable(value.name)
    if isinstance(value, tuple | list):
        return tuple(map(argument, value))
    if literal := to_literal(value):
        return literal
    if isinstance(value, complex):
        return plan.Literal("complex", repr(value))
    if not sizes.is_static(value):
        return plan.Computed(sizes.to_plain(value))
    return plan.Literal("op", str(value)) if callable(value) else value


def layout(buffer: Buffer) -> plan.Tensor:
    return plan.Tensor(
        buffer.name, dtype_name(buffer.dtype), _plain(buffer.shape), _plain(buffer.strides), str(buffer.device)
    )


def _plain(values: tuple[sizes.Size, ...]) -> tuple[Any, ...]:
    return tuple(map(sizes.to_plain, values))


def _holder(holder: Any) -> Any:
    if isinstance(holder, tuple):
        return tuple(map(_holder, holder))
    return layout(holder) if isinstance(holder, Buffer) else None if holder is None else plan.Variable(holder.name)


def _binding(binding: nodes.Binding) -> plan.Binding:
    return plan.Binding(binding.symbol.name, binding.tensor.name, binding.source, binding.dim)


def _scalar(value: Any) -> Any:
    return argument(value) if isinstance(value, View | Opaque) else plan.Computed(sizes.to_plain(value))


def _is_sized_by(buffer: Buffer, written: Set[nodes.Resource]) -> bool:
    return not nodes.resources(buffer.whole).isdisjoint(written - {buffer})


class _Planner:
    def __init__(self, program: nodes.Program, target: Target, emitter: Emitter) -> None:
        self.target, self.emitter = target, emitter
        self.top, self.trains = program.steps, program.trains
        self.uses = dependence.uses(program.steps)
        written = dependence.written(program.steps).difference(program.donated_inputs)
        self.uses.update(nodes.resources((program.outputs, list(program.constants))) | (written & program.given))
        # These come into being by being assigned.
        self.assigned = {
            made
            for step in nodes.all_steps(program.steps)
            if isinstance(step, nodes.Call | nodes.While)
            for made in (nodes.resources(step.results) if isinstance(step, nodes.Call) else step.own_writes)
        }

    def region(
        self, region: nodes.Region, existing: set[nodes.Resource], results: Set[nodes.Resource] = frozenset()
    ) -> tuple[plan.Step, ...]:
        """Plans a region. A tensor is allocated at its first use, and freed by the innermost region with all uses.

        `existing` has what is there already, and grows. Each of the `results` exists when the region ends.
        """
        steps: list[plan.Step] = []
        seen: Counter[nodes.Resource] = Counter()
        inherited = frozenset() if region is self.top else frozenset(existing)
        for group, emitted in self._groups(region):
            uses, written = dependence.uses(group), dependence.written(group)
            local = self._local(group, emitted, uses, region) - existing
            # A result whose size depends on the branch taken is allocated inside the branch.
            for buffer in buffers_in(uses.keys() - existing - local - self.assigned):
                if not _is_sized_by(buffer, written):
                    steps.append(layout(buffer))
                    existing.add(buffer)
            if emitted:
                steps += self.emitter.emit(group, frozenset(buffers_in(local - self.assigned)))
            else:
                steps += self._steps(group[0], existing, written - local)
            existing |= written - local

            seen.update(uses)
            dead = (used for used in existing.intersection(uses) - inherited if seen[used] == self.uses[used])
            if names := [used.name for used in sorted(dead, key=name_order) if not isinstance(used, sizes.Symbol)]:
                steps.append(plan.Free(tuple(names)))
        # No kernel writes a tensor that has no elements.
        return (*steps, *map(layout, buffers_in(results - existing)))

    def _local(
        self, group: nodes.Region, emitted: bool, uses: Counter[nodes.Resource], region: nodes.Region
    ) -> set[nodes.Resource]:
        """Finds what only this group uses and also provides: in the emitter's arena, or in a region of its own."""
        if not (emitted or group[0].regions):
            return set()
        local = {used for used, count in uses.items() if count == self.uses[used]}
        if not emitted:  # a counted loop's results last from trip to trip, as does another's predicate
            if isinstance(group[0], nodes.While):
                return local - nodes.resources(group[0].predicate)
            return local - group[0].own_writes if isinstance(group[0], nodes.For) else local
        return {used for used in local if not self._is_freed_early(used)} if region is self.top else local

    def _groups(self, region: nodes.Region) -> Iterator[tuple[nodes.Region, bool]]:
        last_users = {}
        if self.trains and region is self.top:
            last_users = {used: step for step in region for used in step.reads if self._is_freed_early(used)}
        ends = set(last_users.values())
        for emitted, run in itertools.groupby(region, self.emitter.takes):
            group: list[nodes.Step] = []
            for step in run:
                group.append(step)
                if step in ends or not (emitted and self.emitter.gathers_runs):
                    yield tuple(group), emitted
                    group = []
            if group:
                yield tuple(group), emitted

    def _is_freed_early(self, used: nodes.Resource) -> bool:
        """Tells whether a tensor stays out of the arena, which in training would lie idle on top of the peak."""
        return self.trains and isinstance(used, Buffer) and ample(used.span) * used.dtype.itemsize >= _LARGE

    def _steps(self, step: nodes.Step, existing: set[nodes.Resource], results: Set[nodes.Resource]) -> list[plan.Step]:
        location = step.origins[0].location
        match step:
            case nodes.Call():
                return [self._call(step)]
            case nodes.Assign():
                return [plan.Assign(step.symbol.name, _scalar(step.value), location)]
            case nodes.Assert():
                return [plan.Assert(sizes.to_plain(step.condition), step.message)]
            case nodes.If():
                then, otherwise = (self.region(inner, set(existing), results) for inner in step.regions)
                decision = step.decision or Decision(Why.OPTION)
                how = (decision.strategy.value, location, decision.reason, decision.in_capture.value)
                return [plan.If(_scalar(step.predicate), then, otherwise, *how, argument(step.negation))]
            case nodes.While():
                test, body = (self.region(inner, set(existing)) for inner in step.regions)
                history = tuple((argument(view), layout(buffer)) for view, buffer in step.history)
                trips = step.trips and step.trips.name
                decision = step.decision or Decision(Why.OPTION)
                way = (decision.strategy.value, decision.reason, decision.in_capture.value)
                skips = decision.why is Why.PREDICATED_TRIPS
                return [plan.While(test, _scalar(step.predicate), body, history, trips, location, *way, skips)]
            case nodes.For():
                body = self.region(step.body, set(existing))
                return [plan.For(step.index.name, sizes.to_plain(step.count), body, location)]
        raise TypeError(f"no plan has a form of {step!r}")

    def _call(self, step: nodes.Call) -> plan.Call:
        return plan.Call(
            step.op,
            argument(step.args),
            {key: argument(value) for key, value in step.kwargs.items()},
            _holder(step.results),
            tuple(map(_binding, step.bindings)),
            step.by_cpu,
            step.reason.name if step.reason else None,
            step.origin.location,
            why_not_capturable(step, self.target) if self.target.has_device_graphs else "",
        )
