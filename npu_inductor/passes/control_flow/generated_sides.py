"""Has kernels compute the matmuls and attention in a branch, where the library's calls would cost it a sync.

Kernels run under the predicate, so such a branch needs no conditional node.
"""

from dataclasses import replace

from npu_inductor.ir import nodes
from npu_inductor.ir.buffers import View
from npu_inductor.ir.contractions import Attention, Contraction
from npu_inductor.ir.nodes import Call, If, Program
from npu_inductor.ir.steps import Region, Step, all_steps
from npu_inductor.passes import Context
from npu_inductor.passes.control_flow.strategy import why_it_needs_the_host
from npu_inductor.passes.select_implementation import why_not_generated
from npu_inductor.targets.base import Nodes
from npu_inductor.targets.costs import Costs, Kind, Work

# Users of triton-ascend report matmuls at 0.15 to 0.88 of the library's speed.
_SPEED = 0.5


def generate_sides(program: Program, context: Context) -> Program:
    target, options = context
    needs_kernels = options.branches == "kernel" or (options.branches == "auto" and target.nodes is not Nodes.WORK)
    if not (target.has_device_graphs and needs_kernels):
        return program

    def generated(region: Region) -> Region:
        return tuple(replace(step, library=None) if isinstance(step, Contraction) else step for step in region)

    def choose(step: Step) -> Step:
        if isinstance(step, If) and _can_be_predicated(step, context):
            costs = target.costs
            if options.branches == "kernel" or _loss_us((step,), costs) < costs.sync_us + costs.replay_us:
                return step.with_regions(*(nodes.map_regions(side, generated) for side in step.regions))
        return step

    return program.map_regions(lambda region: tuple(map(choose, region)))


def _can_be_predicated(branch: If, context: Context) -> bool:
    if not isinstance(branch.predicate, View) or branch.predicate.buffer in branch.writes:
        return False
    for step in all_steps((branch,)):
        if isinstance(step, Contraction):
            forced = context.options.attention if isinstance(step, Attention) else context.options.matmul
            if forced == "library" or why_not_generated(step, context.target):
                return False
        elif isinstance(step, Call):
            return False
    return not why_it_needs_the_host(branch, context)


def _loss_us(region: Region, costs: Costs) -> float:
    """Estimates how much longer kernels take than the library, on the dearest path."""
    loss = 0.0
    for step in region:
        if isinstance(step, Contraction) and step.library:
            streaming = costs.device_us(Work(Kind.OP, step.bytes_moved, step.flops)) - costs.matmul_us
            loss += streaming / _SPEED - streaming
        loss += max((_loss_us(side, costs) for side in step.regions), default=0.0)
    return loss
