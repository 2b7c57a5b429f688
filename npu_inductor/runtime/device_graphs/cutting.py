"""Runs a plan on a device: directly, as device graphs of its own, or into the user's capture.

For graphs, the plan is cut wherever the host has to take part. What lies between two cuts is a `Segment`, and a
generated function calls those and does the host's steps. Most plans are one segment.
"""

import functools
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable

import torch

from npu_inductor import plan as plans
from npu_inductor.errors import CaptureError
from npu_inductor.plan import def_use
from npu_inductor.plan.expressions import identifier
from npu_inductor.plan.reasons import Reason
from npu_inductor.plan.steps import TRIPS_PER_REPLAY
from npu_inductor.runtime.device_graphs import capture, segment_writer
from npu_inductor.runtime.device_graphs.capturing_writer import CapturingWriter
from npu_inductor.runtime.device_graphs.loop_flag import LoopFlag
from npu_inductor.runtime.device_graphs.memory import GraphMemory, StaticScalar
from npu_inductor.runtime.device_graphs.replay import Segment
from npu_inductor.runtime.device_graphs.segment_writer import Signature, names
from npu_inductor.runtime.function_writer import Function
from npu_inductor.runtime.plan_writer import LoadedPlan, PlanWriter
from npu_inductor.runtime.triton import faults

log = logging.getLogger("npu_inductor")

_MAY_KEEP_ARGUMENTS = (Reason.CUSTOM_OP, Reason.EFFECT, Reason.DTYPE)  # or return views of them


def device_function(loaded: LoadedPlan, boxed: bool, memory: GraphMemory) -> Function:
    assert loaded.launcher
    is_capturing = loaded.launcher.is_capturing
    direct = functools.cache(lambda: PlanWriter(loaded).program(boxed))
    captured = functools.cache(lambda: CapturingWriter(loaded).program(boxed))
    ordinary = _replaying(_Cuts(loaded, memory), boxed, direct) if loaded.plan.graphs else direct()

    def run(*args: object) -> object:
        if is_capturing():
            return captured()(*args)
        faults.raise_arrived()
        return ordinary(*args)

    return run


def _replaying(cuts: "_Cuts", boxed: bool, direct: Callable[[], Function]) -> Function:
    memory, function = cuts.memory, functools.cache(lambda: _CuttingWriter(cuts).program(boxed))

    def run(*args: object) -> object:
        if not cuts.can_capture:
            return direct()(*args)
        with memory.lock:
            if memory.is_running:  # from one of its own eager ops
                return direct()(*args)
            try:
                memory.begin_call()
                return function()(*args)
            finally:
                memory.is_running = False

    return run


def _kept_arguments(step: plans.Step) -> list[str]:
    if isinstance(step, plans.Call) and step.cause in _MAY_KEEP_ARGUMENTS:
        return def_use.variables_in((step.args, list(step.kwargs.values())))
    return []


class _Cuts:
    """Decides where a plan is cut, and what passes between the segments."""

    def __init__(self, loaded: LoadedPlan, memory: GraphMemory) -> None:
        self.loaded, self.memory, plan = loaded, memory, loaded.plan
        self.device = plan.device
        self.layouts = {given.name: given for given in plan.inputs if isinstance(given, plans.Tensor)}
        self.layouts |= def_use.layouts(plan.steps)
        self.mentions = Counter(def_use.variables(plan.steps) + def_use.variables_in(plan.outputs))
        self.refused: set[int] = set()  # steps that the device would not capture, by identity
        self.can_capture = True  # until the device refuses to begin a capture
        self._loops = [step for step in plans.all_steps(plan.steps) if isinstance(step, plans.While | plans.For)]
        self.repeated = {id(step) for step in plans.all_steps(self._loops)}

    @functools.cached_property
    def leaving(self) -> set[str]:
        """Finds the tensors that the user's code gets."""
        plan = self.loaded.plan
        leaving = set(def_use.variables_in(plan.outputs))
        leaving.update(name for step in plan.steps if not self._is_captured(step) for name in _kept_arguments(step))
        # The state of a loop that is cut stays at one address, so that one graph serves each trip of each call.
        return leaving - set(def_use.variables(itertools.filterfalse(self.fits_graph, self._loops)))

    def _is_captured(self, step: plans.Step) -> bool:
        return isinstance(step, plans.Call) and self.fits_graph(step)

    @functools.cached_property
    def has_nodes(self) -> bool:
        """Probes the device for conditional nodes, since the plan may have been made on another machine."""
        found = bool(capture.probe_nodes(self.memory.device))
        if not found and not capture.was_refused(self.memory.device):
            log.warning("%s has no conditional nodes, so the host reads the predicates instead", self.device)
        return found

    @functools.cached_property
    def has_while_nodes(self) -> bool:
        return bool(capture.probe_while_nodes(self.memory.device))

    def several_trips(self, loop: plans.While) -> plans.For | None:
        """Gives the trips of one replay, if those past the loop's end can be kept from having an effect."""
        trip = loop.body + loop.test
        if loop.strategy == "host" or not all(map(self.fits_graph, trip)):
            return None
        if not loop.is_predicated:
            if not self.has_nodes:
                return None
            trip = (plans.If(loop.predicate, trip, (), "node", loop.location, in_capture="node"),)
        return plans.For("trip", TRIPS_PER_REPLAY, trip, loop.location)

    def fits_graph(self, step: plans.Step) -> bool:
        if id(step) in self.refused:
            return False
        if isinstance(step, plans.While):
            is_node = step.strategy == "node" and self.has_while_nodes
            return is_node and all(map(self.fits_graph, step.test + step.body))
        if isinstance(step, plans.If):
            decided = isinstance(step.predicate, plans.Computed) or (step.strategy == "node" and self.has_nodes)
            return decided and all(map(self.fits_graph, step.then + step.otherwise))
        if isinstance(step, plans.For):
            return all(map(self.fits_graph, step.body))
        if isinstance(step, plans.Assign):
            return isinstance(step.value, plans.Computed)
        if isinstance(step, plans.Call):
            return not step.obstacle
        return not isinstance(step, plans.Tensor) or step.device == self.device

    def signature(self, steps: plans.Region) -> Signature:
        made, mentions = def_use.layouts(steps), Counter(def_use.variables(steps))
        assigned = {step.symbol for step in plans.all_steps(steps) if isinstance(step, plans.Assign)}
        tensors = [name for name in mentions if name not in made and name not in self.loaded.constants]
        scalars = def_use.symbols([*steps, *(self.layouts[name] for name in tensors)]) - assigned
        scalars -= {step.index for step in plans.all_steps(steps) if isinstance(step, plans.For)}
        # The first test of a loop that is cut may be among the steps, and its later ones need the same operands.
        tests = [loop.test for loop in self._loops if isinstance(loop, plans.While) and not self.fits_graph(loop)]
        retested = {name for test in tests for name in def_use.variables(test) - def_use.layouts(test).keys()}
        results = [name for name in made if self.mentions[name] > mentions[name] or name in retested]
        leaving = [name for name in results if name in self.leaving]
        kept = [name for name in results if name not in self.leaving]
        return Signature(sorted(scalars), tensors, leaving, kept, sorted(assigned))

    def segment(self, steps: plans.Region, signature: Signature) -> Segment:
        plan = self.loaded.plan
        # Directly, a node would cost a sync. And a loop copies once for all its trips.
        must_replay = any(
            id(step) in self.repeated or (isinstance(step, plans.If) and step.strategy == "node")
            for step in plans.all_steps(steps)
        )
        updated = frozenset(k for k, name in enumerate(signature.tensors) if name in plan.mutated)
        code = segment_writer.write(self.loaded, steps, signature, not must_replay)
        return Segment(self.memory, code, updated, plan.reads_storage)


class _SplittableSegment:
    """Runs steps as one segment, and cuts them anew wherever the device refuses to capture one."""

    def __init__(self, cuts: _Cuts, steps: plans.Region, signature: Signature) -> None:
        self._cuts, self._steps, self._signature = cuts, steps, signature
        self.segment = cuts.segment(steps, signature)
        self._run: Function = self.segment

    def __call__(self, *args: object) -> object:
        try:
            return self._run(*args) if self._cuts.can_capture else None
        except capture.Refused:
            self._cuts.can_capture = False
            return None
        except CaptureError as error:
            if not any(step is error.step for step in plans.all_steps(self._steps)):
                raise
            log.warning("%s. The graph is split there.", str(error).rstrip("."))
            self._cuts.refused.update(map(id, def_use.in_flight_with(error.step, self._steps)))
        signature, writer = self._signature, _CuttingWriter(self._cuts)
        writer.line(f"[{names(signature.scalars)}], [{names(signature.tensors)}] = scalars, tensors")
        writer.unset(signature)
        with writer.guarded():
            writer.steps(self._steps)
        writer.line(f"return ({names(signature.returned)})")
        self._run = writer.finish(["scalars", "*tensors"])
        return self._run(*args)


class _CuttingWriter(PlanWriter):
    def __init__(self, cuts: _Cuts) -> None:
        super().__init__(cuts.loaded)
        self.cuts = cuts
        self._is_direct = False  # whether it is writing what runs in place of a replay

    def calls_torch(self) -> bool:
        """Spares a plan that is one replay the guards, which cost as much as the rest of its call."""
        return not all(map(self.cuts.fits_graph, self.plan.steps))

    def body(self) -> None:
        returned = def_use.variables_in(self.plan.outputs)
        given = {given.name for given in self.plan.inputs if given} - set(self.plan.mutated)
        for name in given.intersection(returned):  # a view of an input must be a view of the caller's tensor
            self.line(f"{identifier(name)}_kept = {name}")
        self.steps(self.plan.steps)
        for name in given.intersection(returned):
            self.line(f"{name} = {name}_kept")
        self._release(name for name in returned if name not in given)

    def _release(self, listed: Iterable[str]) -> None:
        layouts = self.cuts.layouts
        if held := names(name for name in listed if name in layouts and layouts[name].device == self.cuts.device):
            self.line(f"[{held}] = {self.hold(self.cuts.memory)}.release({held})")

    def steps(self, steps: Iterable[plans.Step]) -> None:
        if self._is_direct:
            return super().steps(steps)
        steps = [part for step in steps for part in (*self._first_test(step), step)]
        for fits, group in itertools.groupby(steps, self.cuts.fits_graph):
            run = tuple(group)
            works = any(isinstance(step, plans.Launch | plans.Call | plans.Tensor) for step in plans.all_steps(run))
            if fits and works:
                self._segment(run)
            else:
                super().steps(run)

    def _first_test(self, step: plans.Step) -> plans.Region:
        """Gives the test of a loop that is cut, which goes into the graph before it the first time."""
        if not isinstance(step, plans.While) or self.cuts.fits_graph(step):
            return ()
        return tuple(part for inner in step.test for part in (*self._first_test(inner), inner))

    def unset(self, signature: Signature) -> None:
        """Writes what a result is if a branch does not set it."""
        if results := signature.returned[len(signature.tensors) :]:
            self.line(f"{' = '.join(map(identifier, results))} = None")

    def _segment(self, steps: plans.Region) -> None:
        signature = self.cuts.signature(steps)
        splittable = _SplittableSegment(self.cuts, steps, signature)
        self.line(f"replayed = {self.hold(splittable)}(({names(signature.scalars)}), {names(signature.tensors)})")
        with self.block("if replayed is not None:"):
            self.line(f"[{names(signature.returned)}], replayed = replayed, None")
            freed = {name for step in steps if isinstance(step, plans.Free) for name in step.names}
            local = def_use.layouts(steps).keys() - signature.returned
            if dead := tuple(name for name in sorted(freed) if name not in local):
                self.step(plans.Free(dead))
        # Here, and not in a function of their own, the steps free each input when they are done with it.
        with self.block("else:"):
            self.unset(signature)
            self._is_direct = True
            with self.guarded():
                self.with_arena(steps)
            self._is_direct = False
            self.line(f"if {self.hold(self.cuts)}.can_capture: {self.hold(splittable.segment)}.ran()")

    def _while(self, step: plans.While) -> None:
        if self._is_direct:
            return super()._while(step)
        if not (trips := self.cuts.several_trips(step)):
            return self._trips(step)
        assert self.launcher
        flag = self.hold(LoopFlag(self.cuts.memory.device, self.launcher.faults if self.plan.checks else None))
        self.line(f"{flag}.begin()")
        with self.block("while True:"):
            self._segment((trips,))
            self.line(f"if not {flag}.goes_on({self.argument(step.predicate)}): break")

    def _call(self, step: plans.Call) -> None:
        result = step.results
        if self.uploads(step) and step.cause is None and isinstance(result, plans.Tensor) and not result.shape:
            number = StaticScalar(getattr(torch, result.dtype), self.cuts.memory.device)
            return self.line(f"{identifier(result.name)} = {self.hold(number)}({self.argument(step.args[0])})")
        if not self._is_direct:
            self._release(_kept_arguments(step))
        super()._call(step)
