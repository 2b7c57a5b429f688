"""Estimates whether one core runs a loop faster than launches do, and turns the products in such loops into kernels.

As a reduction, a product needs no matrix unit, and so no handshake between Ascend's cube and vector cores.
"""

import math

from npu_inductor.ir import nodes
from npu_inductor.ir import sizes as sz
from npu_inductor.ir.buffers import View
from npu_inductor.ir.contractions import MATRIX_FLOATS, Matmul
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.rewriting import BufferCloner
from npu_inductor.ir.steps import Region, Step, all_steps
from npu_inductor.ir.values import Access, Load, Reduce
from npu_inductor.passes import Context
from npu_inductor.passes.extents import ample
from npu_inductor.passes.loops.trips import is_affine, moves
from npu_inductor.passes.select_implementation import unfused
from npu_inductor.plan.steps import TRIPS_PER_REPLAY
from npu_inductor.targets.base import Target

_BARRIERS_PER_LAUNCH = 4  # a guess at how many waits for memory take as long as the smallest kernel
_OPS_PER_BYTE = 4  # that a core does on single lanes, while its share of the bandwidth moves a byte
_THIN = 256  # the largest state of a state-space model, or head of linear attention
_MOST_KERNELS, _MOST_ARGUMENTS = 64, 256  # the device's compiler inlines each; half of what a CUDA kernel takes


def has_loops(program: nodes.Program) -> bool:
    return any(isinstance(step, nodes.LoopStep) for step in all_steps(program.steps))


def wants_loop_kernels(context: Context) -> bool:
    """A check of numerics stops after each kernel of each trip."""
    return context.target.launch_bound and not context.options.check_numerics


def trips(loop: nodes.LoopStep) -> int:
    """Gives the trips that an estimate counts."""
    return sz.hint(loop.count) if isinstance(loop, nodes.For) else TRIPS_PER_REPLAY


def one_core_us(region: Region, target: Target) -> float:
    """Estimates one core's time for kernels, and for the branches and loops around them."""
    costs, total = target.costs, 0.0
    for step in region:
        if isinstance(step, Kernel):
            arithmetic = math.prod(map(sz.hint, step.sizes)) * step.cost / _OPS_PER_BYTE
            waits = math.prod(map(sz.hint, step.sizes[step.outer :])) if step.collides else 1
            total += max(_bytes(step), arithmetic) * target.cores / costs.bytes_per_s * 1e6
            total += waits * costs.kernel_us / _BARRIERS_PER_LAUNCH
        times = [one_core_us(inner, target) for inner in step.regions]
        total += sum(times) * trips(step) if isinstance(step, nodes.LoopStep) else max(times, default=0)
    return total


def _launched_us(region: Region, target: Target) -> float:
    """Estimates the device's time for the same steps in a graph, which is the best that launches can do."""
    costs, total = target.costs, 0.0
    for step in region:
        if isinstance(step, Kernel):
            total += costs.kernel_us + _bytes(step) / costs.bytes_per_s * 1e6
        times = sum(_launched_us(inner, target) for inner in step.regions)
        total += times * trips(step) if isinstance(step, nodes.LoopStep) else times
        total += costs.node_us * trips(step) if isinstance(step, nodes.While) else 0
    return total


def _bytes(kernel: Kernel) -> int:
    return sum(map(kernel.footprint, kernel.accesses))


def fits_one_core(loop: nodes.LoopStep, context: Context) -> bool:
    """Tells whether one kernel can run the whole loop, and one core would be the faster at any sizes of a call."""
    steps = list(all_steps((loop,)))
    indices = {step.index for step in steps if isinstance(step, nodes.For)}
    for step in steps:
        match step:
            case Kernel():
                is_steady = all(ample(size) == sz.hint(size) for size in step.sizes)
                fits = is_steady and not step.may_fail_to_launch and is_affine(step, indices)
            case nodes.While():
                is_allowed = step.is_generated and context.options.branches != "host"
                fits = is_allowed and _is_flag(step.predicate, context.target)
            case nodes.If():
                fits = context.options.branches in ("auto", "kernel") and _is_flag(step.predicate, context.target)
            case nodes.For():
                fits = not sz.may_raise(step.count) and indices.isdisjoint(sz.symbols([step.count]))
            case _:
                fits = False
        if not fits:
            return False
    if len(steps) > _MOST_KERNELS or len(loop.reads | loop.writes) > _MOST_ARGUMENTS:
        return False
    return one_core_us((loop,), context.target) < _launched_us((loop,), context.target)


def _is_flag(predicate: View | sz.Scalar, target: Target) -> bool:
    return isinstance(predicate, View) and predicate.buffer.device == target.device and predicate.offset == 0


def reduce_products(program: nodes.Program, context: Context) -> nodes.Program:
    """Makes reductions of the products of a loop that then fits one core, and of those that a recurrence can fuse."""
    if context.options.check_numerics or context.options.matmul != "auto":
        return program
    cloner = BufferCloner(program)

    def expanded(step: Step) -> Region:
        if not (type(step) is Matmul and _is_plain(step)):
            return (step,)
        return tuple(_reduction(part) if isinstance(part, Matmul) else part for part in unfused(step, cloner))

    def change(loop: Step) -> Step:
        if not isinstance(loop, nodes.LoopStep):
            return loop
        (reducing,) = nodes.map_regions((loop,), lambda steps: tuple(new for old in steps for new in expanded(old)))
        assert isinstance(reducing, nodes.LoopStep)
        is_recurrent = isinstance(loop, nodes.For) and all(isinstance(s, Kernel) or _fuses(s, loop) for s in loop.body)
        return reducing if is_recurrent or (wants_loop_kernels(context) and fits_one_core(reducing, context)) else loop

    return program.map_regions(lambda region: tuple(map(change, region)))


def _is_plain(product: Matmul) -> bool:
    views = (product.a, product.b, product.out)
    return not product.consumer and all(v.rank == 3 and v.dtype in MATRIX_FLOATS and 0 not in v.shape for v in views)


def _fuses(step: Step, loop: nodes.For) -> bool:
    """Tells whether a product is an outer one, or that of a vector and a thin matrix that is new in each trip.

    A matrix unit gains nothing on those, since no element is used twice.
    """
    if not (type(step) is Matmul and _is_plain(step)):
        return False
    (_, rows, depth), columns = step.a.shape, step.b.shape[2]
    matrices = [matrix for matrix, others in ((step.a, columns), (step.b, rows)) if others == 1]
    return depth == 1 or any(
        (matrix.buffer in loop.writes or moves(matrix.index, loop)) and min(map(sz.hint, matrix.shape[1:])) <= _THIN
        for matrix in matrices
    )


def _reduction(product: Matmul) -> Kernel:
    """Returns a bare product as a kernel with axes for the batch, the rows, the columns and the depth."""
    views = (product.a.unsqueeze(2), product.b.permute((0, 2, 1)).unsqueeze(1), product.out.unsqueeze(3))
    a, b, out = (Access(view.buffer, view.dtype, view.index) for view in views)
    depth, term = product.a.shape[2], Load(a) * Load(b)
    store = Store(out, term if depth == 1 else Reduce("add", term))
    return Kernel((*product.out.shape, depth), 3, (store,), product.origins).simplified()
