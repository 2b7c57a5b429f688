"""Lists the work of one call of a program, for the target's cost model, and captures a program that is launch-bound.

The dearer side of each branch counts, and one trip of each `While`.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from npu_inductor.ir import dependence, nodes, sizes
from npu_inductor.ir.buffers import Buffer, View
from npu_inductor.ir.contractions import Contraction
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.steps import Region, Step, all_steps
from npu_inductor.ir.strategies import Strategy
from npu_inductor.passes import Context
from npu_inductor.passes.control_flow.capturability import why_not_capturable
from npu_inductor.plan.def_use import leaves
from npu_inductor.targets.base import Nodes, Target
from npu_inductor.targets.costs import Extent, Kind, Work, op_work

# A graph holds memory and the model is rough, so the gain must be at least this factor.
_WORTH_CAPTURING = 1.5
_SYNC = Work(Kind.SYNC)
# Gives the bytes that each kernel of a generated step moves, with 0 where no emitter has counted them.
_Launches = Callable[[Step], Sequence[int]]


def capture_if_launch_bound(program: nodes.Program, context: Context) -> nodes.Program:
    """Turns device graphs on if the time would go to launching. Sizes must be static, or that may hold for no other."""
    target, options = context
    if options.graphs != "auto" or program.graphs or options.check_numerics:
        return program
    used = (resource for step in all_steps(program.steps) for resource in step.own_reads | step.own_writes)
    if not target.has_device_graphs or target.nodes is Nodes.CAPTURE_REFUSED:
        return program
    if any(isinstance(resource, Buffer) and sizes.symbols(resource.shape) for resource in used):
        return program
    captured = replace(program, graphs=True)
    direct, replayed = (target.costs.time_us(work_of(form, target)) for form in (program, captured))
    return captured if replayed * _WORTH_CAPTURING < direct else program


def work_of(program: nodes.Program, target: Target, launches: _Launches = lambda step: (0,)) -> list[Work]:
    """Lists the work of a warm call."""
    work = _Walk(target, program.graphs, launches).region(program.steps)
    if not any(piece.replayed for piece in work):
        return work
    # A graph has fixed addresses, so other inputs are copied in, and results and updates are copied out.
    given = {holder for holder in program.inputs if isinstance(holder, Buffer) and holder.device == target.device}
    staged = (given - set(program.static_inputs)) & dependence.uses(program.steps).keys()
    results = {view.buffer for view in program.outputs if isinstance(view, View)} - given
    copied_back = results | (staged & dependence.written(program.steps))
    return [*_copies(staged), *_with_replays(work), *_copies(copied_back)]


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

    def region(self, steps: Region) -> list[Work]:
        return [work for step in steps for work in self.step(step)]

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
                return self.region(step.test) + self.reading(step.predicate) + self.region(step.body)
            case nodes.For():
                return self.region(step.body) * sizes.hint(step.count)
            case nodes.Assert():
                return []
        moved, flops = _generated(step)
        kernels = self.launches(step)
        return [Work(Kind.KERNEL, own or moved // len(kernels), flops // len(kernels), self.graphs) for own in kernels]

    def reading(self, value: object) -> list[Work]:
        return [_SYNC] if isinstance(value, View) and value.buffer.device == self.target.device else []

    def call(self, call: nodes.Call) -> list[Work]:
        read = [view for view in leaves((call.args, tuple(call.kwargs.values()))) if isinstance(view, View)]
        written = [made for made in leaves((call.results, call.mutates)) if isinstance(made, Buffer)]
        devices = [{view.buffer.device for view in read}, {buffer.device for buffer in written}]
        if self.target.device not in devices[0] | devices[1]:
            return []
        work = op_work(call.op, _extents(read), _extents(written))
        if not why_not_capturable(call, self.target):
            return [work._replace(replayed=self.graphs)]
        gives_numbers = any(isinstance(made, sizes.Symbol) for made in call.writes)
        return [work, _SYNC] if call.by_cpu or gives_numbers or devices[1] - {self.target.device} else [work]


def _generated(step: Step) -> tuple[int, int]:
    """Estimates the bytes that a kernel or a routine moves, and the flops of its products."""
    if isinstance(step, Contraction):
        views = [view for view in leaves((step.operands, step.results)) if isinstance(view, View)]
        return sum(extent.bytes for extent in _extents(views)), step.flops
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
