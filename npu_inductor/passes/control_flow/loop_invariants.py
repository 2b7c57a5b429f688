"""Moves the kernels that give the same result on every trip out of their loop."""

from npu_inductor.ir import dependence, nodes
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.steps import Effect, Region, Step
from npu_inductor.passes import Context


def hoist_invariants(program: Program, context: Context) -> Program:
    """Leaves in what can raise, since a loop may make no trip."""
    writers = dependence.writers(program)

    def hoist(loop: Step) -> Region:
        if not isinstance(loop, nodes.LoopStep) or Effect.ORDERED in loop.effects:
            return (loop,)
        varying, moved = set(loop.writes), list[Step]()
        for step in (step for region in loop.regions for step in region):
            if isinstance(step, Kernel) and not (step.checks or step.may_fail_to_launch):
                if varying.isdisjoint(step.reads) and all(writers[buffer] == 1 for buffer in step.writes):
                    moved.append(step)
                    varying -= step.writes
        kept = (tuple(step for step in region if step not in moved) for region in loop.regions)
        return (*moved, loop.with_regions(*kept))

    if dependence.has_aliases(program):
        return program
    return program.map_regions(lambda region: tuple(new for old in region for new in hoist(old)))
