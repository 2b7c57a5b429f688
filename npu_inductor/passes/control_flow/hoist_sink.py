"""Moves steps into and out of branches."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from npu_inductor.ir import dependence, nodes, rewriting
from npu_inductor.ir.contractions import Attention, Contraction
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.steps import Effect, Region, Resource, Step
from npu_inductor.passes import Context
from npu_inductor.passes.control_flow.strategy import may_gain_calls
from npu_inductor.passes.select_implementation import becomes_call

# How many steps away from a branch a step may stand and still be moved into it.
_REACH = 256
# Arithmetic that costs about as much as a pass over memory.
_CHEAP = 10


def hoist(program: Program, context: Context) -> Program:
    """Moves what both sides would do first ahead of the branch."""
    writers, is_barrier = dependence.writers(program), dependence.barrier_test(program)

    def can_lead(side: Region) -> list[Step]:
        leading = []
        for position, step in enumerate(side[:_REACH]):
            if is_barrier(step):
                break
            waits = any(dependence.conflict(step, earlier) for earlier in side[:position])
            if not waits and Effect.DRAWS not in step.effects:
                leading.append(step)
        return leading

    def take_common(branch: nodes.If) -> tuple[list[Step], nodes.If]:
        common, names = [], {}
        ours, theirs = can_lead(branch.regions[0]), can_lead(branch.regions[1])
        for step in ours:
            for twin in theirs if step.writes.isdisjoint(nodes.resources(branch.predicate)) else ():
                found = rewriting.same_work(step, twin)
                if found is not None and all(writers[buffer] == 1 for buffer in (*found, *found.values())):
                    common.append((step, twin))
                    names.update(found)
                    theirs.remove(twin)
                    break
        then, otherwise = (
            tuple(step for step in side if all(step is not pair[k] for pair in common))
            for k, side in enumerate(branch.regions)
        )
        return [step for step, _ in common], branch.with_regions(then, rewriting.rename(otherwise, names))

    def hoist_region(region: Region) -> Region:
        steps: list[Step] = []
        for step in region:
            while isinstance(step, nodes.If) and (found := take_common(step))[0]:
                steps += found[0]
                step = found[1]
            steps.append(step)
        return tuple(steps)

    return program.map_regions(hoist_region)


def sink(program: Program, context: Context) -> Program:
    """Moves what only one side needs into it. A step that could raise stays, because eager would raise either way."""
    everywhere, is_barrier = dependence.all_uses(program), dependence.barrier_test(program)

    def sink_into(branch: nodes.If, placed: list[Step], ahead: Counter[Resource]) -> nodes.If:
        """Takes steps out of `placed`. `ahead` counts the uses in those that have not been looked at yet."""
        sides = [list(side) for side in branch.regions]
        inside = [dependence.uses(side) for side in branch.regions]
        passed: list[Step] = []
        while placed and len(passed) < _REACH and not is_barrier(placed[-1]):
            step = placed.pop()
            own = dependence.uses((step,))
            for side, used in zip(sides, inside):
                if (
                    _cannot_raise(step)
                    and any(used[made] for made in step.writes)
                    and all(ahead[made] + used[made] == everywhere[made] for made in step.writes)
                    and not any(dependence.conflict(step, later) for later in passed)
                    and (not becomes_call(step, context.target) or may_gain_calls(branch, context))
                ):
                    side.insert(0, step)
                    used.update(own)
                    break
            else:
                passed.append(step)
            ahead.subtract(own)
        placed += reversed(passed)
        return branch.with_regions(*map(tuple, sides))

    def sink_region(region: Region) -> Region:
        placed: list[Step] = []
        for step in region:
            if isinstance(step, nodes.If):
                step = sink_into(step, placed, dependence.uses(tuple(placed[-_REACH:])))
            placed.append(step)
        return tuple(step.with_regions(*map(sink_region, step.regions)) for step in placed)

    return replace(program, steps=sink_region(program.steps))


def _cannot_raise(step: Step) -> bool:
    if isinstance(step, nodes.Call):
        return step.is_library and not (Effect.DRAWS in step.effects or step.bindings)
    if isinstance(step, Attention) and step.score_kernel:
        return _cannot_raise(step.score_kernel)
    return isinstance(step, Contraction) or (isinstance(step, Kernel) and not (step.checks or step.may_fail_to_launch))


def absorb_neighbours(program: Program, context: Context) -> Program:
    """Copies into both sides a kernel that feeds a branch, or one that reads its result, so that they can fuse there.

    Each saves a pass over memory. In a chain of conds on data, the next predicate thus comes with the value.
    """
    everywhere, is_barrier = dependence.all_uses(program), dependence.barrier_test(program)
    cloner = rewriting.BufferCloner(program)

    def feeds(products: frozenset[Resource], kernel: Kernel, branch: nodes.If) -> bool:
        if kernel.inner_axes or kernel.scatters or kernel.checks or kernel.cost > _CHEAP or kernel.reads & products:
            return False
        readers = dependence.uses(tuple(step for step in branch.both_sides if isinstance(step, Kernel)))
        read_only_there = all(readers[made] + 1 == everywhere[made] for made in kernel.writes)
        return read_only_there and kernel.writes.isdisjoint(branch.writes)

    def follows(kernel: Kernel, branch: nodes.If) -> bool:
        passing = kernel.reads & branch.writes
        makers = [step for step in branch.both_sides if step.writes & passing]
        fusible = all(isinstance(step, Kernel) and not step.scatters for step in (kernel, *makers))
        # A result whose size depends on the side taken is allocated there, and only the branch's own may be.
        sized_inside = any(isinstance(step, nodes.Assign) for step in nodes.all_steps((branch,)))
        return bool(passing) and fusible and not sized_inside

    def absorb(region: Region) -> Region:
        products = dependence.written(step for step in region if isinstance(step, Contraction))
        steps = list(region)
        for branch in (step for step in region if isinstance(step, nodes.If) and not is_barrier(step)):
            position = steps.index(branch)
            before = _nearest(branch, steps[:position][::-1], is_barrier, functools.partial(feeds, products))
            after = _nearest(branch, steps[position + 1 :], is_barrier, follows)
            then, otherwise = ((*before, *side, *after) for side in branch.regions)
            copies = cloner.of(dependence.written(before))
            steps[position] = branch.with_regions(then, rewriting.rename(otherwise, copies))
            for kernel in (*before, *after):
                steps.remove(kernel)
                everywhere.update(dependence.uses((kernel,)))
        return tuple(steps)

    return program.map_regions(absorb)


def _nearest(
    branch: nodes.If,
    steps: list[Step],
    is_barrier: Callable[[Step], bool],
    suits: Callable[[Kernel, nodes.If], bool],
) -> list[Kernel]:
    """Finds the first of these steps, which lead away from the branch, that suits and can be moved up to it."""
    for position, step in enumerate(steps[:_REACH]):
        if is_barrier(step):
            break
        if (
            isinstance(step, Kernel)
            and not step.may_fail_to_launch
            and step.writes.isdisjoint(nodes.resources(branch.predicate))
            and suits(step, branch)
        ):
            return [] if any(dependence.conflict(step, nearer) for nearer in steps[:position]) else [step]
    return []
