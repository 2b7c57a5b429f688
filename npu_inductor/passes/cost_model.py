"""Lists the work of one call of a program, for the target's cost model, and captures a program that is launch-bound.

The dearer side of each branch counts, and of each `While` the trips of one replay.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from npu_inductor.ir import dependence, nodes, sizes
from npu_inductor.ir.buffers import Buffer, View
from npu_inductor.ir.contractions import Contraction
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.steps import Region, Resource, Step, all_steps, buffers_in
from npu_inductor.ir.strategies import Strategy, Why
from npu_inductor.passes import Context
from npu_inductor.passes.control_flow.capturability import why_not_capturable
from npu_inductor.passes.control_flow.float_arguments import read_floats_from_memory
from npu_inductor.passes.loops.one_core import one_core_us
from npu_inductor.passes.loops.trips import is_recurrence
from npu_inductor.plan.copies import NEGLIGIBLE_BYTES, has_out_variant
from npu_inductor.plan.def_use import leaves
from npu_inductor.plan.steps import TRIPS_PER_REPLAY
from npu_inductor.targets.base import Nodes, Target
from npu_inductor.targets.costs import Extent, Kind, Work, op_work

# A graph holds memory and the model is rough, so the gain must be at least this factor.
_WORTH_CAPTURING = 1.5
# A step of a large decoder keeps the device busy, but also takes milliseconds of a host that has the next request to
# prepare. Its intermediates are so small that a graph holds next to nothing.
_MANY_LAUNCHES, _SMALL_BYTES = 100, 4 << 20
_SYNC = Work(Kind.SYNC)
# Gives the bytes that each kernel of a generated step moves, with 0 where no emitter has counted them.
_Launches = Callable[[Step], Sequence[int]]


def capture_if_launch_bound(program: nodes.Program, context: Context) -> nodes.Program:
    """Turns device graphs on if the time would go to launching.

    Sizes must be steady, or that may hold for no other call: static, or those of a state that calls update in place.
    """
    target, options = context
    if options.graphs != "auto" or program.graphs or options.check_numerics:
        return program
    if not target.has_device_graphs or target.nodes is Nodes.CAPTURE_REFUSED:
        return program
    if not _has_steady_sizes(program):
        return program
    captured = replace(program, graphs=True)
    # Nobody asked for a graph, so it must pay even if no address repeats but those of parameters and updated inputs.
    given = {holder for holder in program.inputs if isinstance(holder, Buffer) and holder.device == target.device}
    moving = given - {*program.static_inputs, *dependence.written(program.steps)}
    used, direct = dependence.uses(program.steps).keys(), work_of(program, target)
    replayed = [*_copies(moving & used), *work_of(captured, target), *_copies(_results(program))]
    made = _extents(buffers_in(used - program.given))
    is_free = len(direct) >= _MANY_LAUNCHES and all(extent.bytes <= _SMALL_BYTES for extent in made)
    # The model is not so exact that a replay within a hundredth is slower.
    if target.costs.time_us(replayed) * (0.99 if is_free else _WORTH_CAPTURING) < target.costs.time_us(direct):
        return read_floats_from_memory(captured, target)
    return program


def work_of(program: nodes.Program, target: Target, launches: _Launches = lambda step: (0,)) -> list[Work]:
    """Lists the work of a warm call, whose inputs and results have the addresses of an earlier one."""
    work = _Walk(target, program.graphs, launches).region(program.steps)
    if not any(piece.replayed for piece in work):
        return work
    steps, results = list(all_steps(program.steps)), _results(program)
    calls = (step for step in steps if isinstance(step, nodes.Call) and not why_not_capturable(step, target))
    elsewhere = (call.results for call in calls if not has_out_variant(call.op, call.results))
    copied = [made for made in leaves(list(elsewhere)) if made in results]
    inside = [piece._replace(replayed=True) for made in copied for piece in _copies({made})]
    loops = [step for step in steps if isinstance(step, nodes.LoopStep)]
    if inside and not loops and all(piece.kind is not Kind.NODE for piece in work):
        if sum(piece.bytes for piece in inside) // 2 > max(copy_budget(program, target), NEGLIGIBLE_BYTES):
            return _Walk(target, False, launches).region(program.steps)
    cut = tuple(loop for loop in loops if not all(piece.replayed for piece in _Walk(target, True, launches).step(loop)))
    return [*_with_replays(work), *inside, *_copies(results & dependence.uses(cut).keys())]


def copy_budget(program: nodes.Program, target: Target) -> int:
    """Estimates the bytes that a device can copy in the time that a replay saves. Steps of dynamic size move none."""
    direct, replayed = (
        _Walk(target, graphs, lambda step: (0,), True).region(program.steps) for graphs in (False, True)
    )
    saved_us = target.costs.time_us(direct) - target.costs.time_us(_with_replays(replayed))
    return max(0, int(saved_us * target.costs.bytes_per_s / 2e6))


def _has_steady_sizes(program: nodes.Program) -> bool:
    def symbols(used: Iterable[Resource]) -> frozenset[sizes.Symbol]:
        return sizes.symbols(size for buffer in buffers_in(used) for size in buffer.shape)

    steady = symbols(program.given & dependence.written(program.steps))
    others, examples = symbols(dependence.uses(program.steps)) - steady, {size.hint for size in steady}
    # A Python integer may name one of those sizes again, as a cache's length does for the mask.
    integers = program.given - symbols(program.given)
    return all(size in integers and size.hint in examples for size in others)


def _is_dynamic(step: Step) -> bool:
    return any(isinstance(used, Buffer) and sizes.symbols(used.shape) for used in step.own_reads | step.own_writes)


def _results(program: nodes.Program) -> set[Buffer]:
    return {view.buffer for view in program.outputs if isinstance(view, View) and view.buffer not in program.given}


def _copies(buffers: set[Buffer]) -> list[Work]:
    return [Work(Kind.OP, 2 * sum(extent.bytes for extent in _extents(buffers)))] if buffers else []


def _with_replays(work: Iterable[Work]) -> Iterator[Work]:
    for replayed, run in itertools.groupby(work, lambda piece: piece.replayed):
        if replayed:
            yield Work(Kind.REPLAY)
        yield from run


@dataclass
class _Walk:
    target: Target
    graphs: bool
    launches: _Launches
    skips_dynamic_traffic: bool = False

    def region(self, steps: Region) -> list[Work]:
        found: list[Work] = []
        for shares, run in itertools.groupby(steps, lambda step: self.target.launch_bound and isinstance(step, Kernel)):
            group = tuple(run)
            work = [self.counted(step, work) for step in group for work in self.step(step)]
            found += _bundled(group, work) if shares and len(work) == len(group) else work
        return found

    def counted(self, step: Step, work: Work) -> Work:
        return work._replace(bytes=0, flops=0) if self.skips_dynamic_traffic and _is_dynamic(step) else work

    def step(self, step: Step) -> list[Work]:
        match step:
            case nodes.Call():
                return self.call(step)
            case nodes.Assign():
                return self.reading(step.value)
            case nodes.Switch():
                dearer = max(map(self.region, step.regions), key=self.target.costs.time_us)
                if isinstance(step, nodes.If) and step.decision and step.decision.strategy is Strategy.NODE:
                    return [Work(Kind.NODE, replayed=self.graphs)] * 2 + dearer
                return self.reading(step.selector) + dearer
            case nodes.While():
                return self.loop(step)
            case nodes.For() if not self.target.launch_bound and is_recurrence(step):
                return [work._replace(bytes=work.bytes * sizes.hint(step.count)) for work in self.region(step.body)]
            case nodes.For():
                return self.region(step.body) * sizes.hint(step.count)
            case nodes.LoopKernel():
                return [self.loop_kernel(step)]
            case nodes.Assert():
                return []
        moved, flops = _generated(step)
        kernels = self.launches(step)
        return [Work(Kind.KERNEL, own or moved // len(kernels), flops // len(kernels), self.graphs) for own in kernels]

    def loop_kernel(self, step: nodes.LoopKernel) -> Work:
        launched = _Walk(self.target, False, lambda inner: (0,)).step(step.loop)
        moved = self.launches(step)[0] or sum(piece.bytes for piece in launched)
        least_us = one_core_us((step.loop,), self.target) if step.on_one_core else 0.0
        return Work(Kind.KERNEL, moved, replayed=self.graphs, least_us=least_us)

    def loop(self, loop: nodes.While) -> list[Work]:
        test, why = self.region(loop.test), loop.decision.why if loop.decision and self.graphs else None
        trip, node = self.region(loop.body) + test, [Work(Kind.NODE, replayed=True)]
        if why is Why.WHILE_NODE:
            return test + (node + trip) * TRIPS_PER_REPLAY
        if why in (Why.TRIPS_IN_NODES, Why.PREDICATED_TRIPS):
            trips = (node + trip if why is Why.TRIPS_IN_NODES else trip) * TRIPS_PER_REPLAY
            return [*test, Work(Kind.REPLAY, replayed=True), *trips, _SYNC]
        read = self.reading(loop.predicate)
        return test + read + (trip + read) * TRIPS_PER_REPLAY

    def reading(self, value: object) -> list[Work]:
        return [_SYNC] if isinstance(value, View) and value.buffer.device == self.target.device else []

    def call(self, call: nodes.Call) -> list[Work]:
        read = [view for view in leaves((call.args, tuple(call.kwargs.values()))) if isinstance(view, View)]
        written = [made for made in leaves((call.results, call.mutates)) if isinstance(made, Buffer)]
        devices = [{view.buffer.device for view in read}, {buffer.device for buffer in written}]
        if self.target.device not in devices[0] | devices[1] or call.kind is nodes.CallKind.WAIT:
            return []
        work = op_work(call.op, _extents(read), _extents(written))
        if not why_not_capturable(call, self.target):
            return [work._replace(replayed=self.graphs)]
        gives_numbers = any(isinstance(made, sizes.Symbol) for made in call.writes)
        return [work, _SYNC] if call.by_cpu or gives_numbers or devices[1] - {self.target.device} else [work]


def _bundled(kernels: Region, work: Sequence[Work]) -> list[Work]:
    """Joins the work of the kernels that will share a launch: those at one depth in a run, as none needs another."""
    depths: list[int] = []
    joined: dict[int, Work] = {}
    for needs, own in zip(dependence.predecessors(kernels), work):
        depths.append(depth := max((depths[k] + 1 for k in needs), default=0))
        joined[depth] = own._replace(bytes=own.bytes + joined[depth].bytes) if depth in joined else own
    return list(joined.values())


def _generated(step: Step) -> tuple[int, int]:
    """Estimates the bytes that a kernel or a routine moves, and the flops of its products."""
    if isinstance(step, Contraction):
        return step.bytes_moved, step.flops
    kernel = step.forms[0][1] if step.forms else step
    assert isinstance(kernel, Kernel)
    moved = 0
    for accesses in ({load.access for load in kernel.loads}, {store.access for store in kernel.stores}):
        for buffer in {access.buffer for access in accesses}:
            touched = sum(kernel.footprint(access) for access in accesses if access.buffer is buffer)
            moved += min(touched, sizes.hint(buffer.span) * buffer.dtype.itemsize)
    return moved, 0


def _extents(tensors: Iterable[View | Buffer]) -> list[Extent]:
    return [
        Extent.of([*map(sizes.hint, tensor.shape)], [*map(sizes.hint, tensor.strides)], tensor.dtype.itemsize)
        for tensor in tensors
    ]
