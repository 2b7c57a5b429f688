"""Turns a small branch into a select: both sides are computed, and fuse with their neighbours into one kernel.

The side not taken must have no effect, so it may hold no check and no gather. A select takes one value and drops the
other without arithmetic, so a NaN does not leak.
"""

import functools
import math
from collections import Counter
from dataclasses import replace

from npu_inductor.ir import dependence, nodes, rewriting, sizes
from npu_inductor.ir.buffers import Buffer, View
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.steps import Region, Resource, Step
from npu_inductor.ir.strategies import Decision, Why
from npu_inductor.ir.values import Access, Load, Reduce, Value, where
from npu_inductor.passes import Context
from npu_inductor.passes.control_flow.strategy import record_decisions
from npu_inductor.targets.base import Target
from npu_inductor.targets.costs import Kind, Work

# The arithmetic of both sides together. On the host a native `if` is free, so the select must stay bound by memory.
_HOST_COST, _DEVICE_COST = 8, 48
# Below this many elements a device's launch costs more than any arithmetic.
_LAUNCH_BOUND, _LAUNCH_BOUND_COST = 1 << 14, 160

# Selects on reductions of each other's results fuse into one kernel, whose every sweep computes all before it again.
_LONGEST_CHAIN = 2


def if_convert(program: Program, context: Context) -> Program:
    if context.options.branches not in ("auto", "kernel"):
        return program
    everywhere, writers, cloner = (
        dependence.all_uses(program),
        dependence.writers(program),
        rewriting.BufferCloner(program),
    )
    decisions, chained, target = {}, _chained(program), context.target

    def convert(region: Region) -> Region:
        steps: list[Step] = []
        for step in region:
            results = _results(step, everywhere, writers) if isinstance(step, nodes.If) else None
            if not (isinstance(step, nodes.If) and results and _pays(step, results, target, step.conds in chained)):
                steps.append(step)
                continue
            ours, theirs = (cloner.of(dependence.written(side)) for side in step.regions)
            made = (*rewriting.rename(step.regions[0], ours), *rewriting.rename(step.regions[1], theirs))
            made += tuple(_select(step, result, ours[result], theirs[result]) for result in results)
            everywhere.subtract(dependence.uses((step,)))
            everywhere.update(dependence.uses(made))
            writers.subtract(buffer for kernel in step.both_sides for buffer in kernel.writes)
            writers.update(buffer for kernel in made for buffer in kernel.writes)
            decisions[step.conds] = Decision(Why.SELECT)
            steps += made
        return tuple(steps)

    return record_decisions(program.map_regions(convert), decisions)


def merge_sides(program: Program, context: Context) -> Program:
    """Makes one kernel of a branch whose sides have each fused into one loop nest, the same for both.

    This comes after fusion, so it serves the chains that `if_convert` leaves: a link is one launch, and one to join
    the reduction for the next predicate.
    """
    target, decisions = context.target, {}
    if context.options.branches not in ("auto", "kernel") or not target.launch_bound:
        return program

    def merge(step: Step) -> Step:
        if not isinstance(step, nodes.If) or (merged := _merged(step)) is None:
            return step
        if not _pays(step, sorted(merged.writes, key=lambda buffer: buffer.name), target, chained=False):
            return step
        decisions[step.conds] = Decision(Why.SELECT)
        return merged

    return record_decisions(program.map_regions(lambda region: tuple(map(merge, region))), decisions)


def _merged(branch: nodes.If) -> Kernel | None:
    predicate = branch.predicate
    match branch.regions:
        case ((Kernel() as then,), (Kernel() as otherwise,)) if isinstance(predicate, View):
            pass
        case _:
            return None
    theirs = {store.access: store.value for store in otherwise.stores}
    if (then.sizes, then.outer, {store.access for store in then.stores}) != (
        otherwise.sizes,
        otherwise.outer,
        {*theirs},
    ):
        return None
    if predicate.buffer in branch.writes or not all(_is_harmless(k) and not k.scans for k in (then, otherwise)):
        return None
    holds = Load(Access(predicate.buffer, predicate.dtype, Index.constant(predicate.offset, then.rank)))

    @functools.cache
    def select(ours: Value, other: Value) -> Value:
        """Selects ahead of a reduction that both sides have, so that it is done once."""
        differing = [pair for pair in zip(ours.args, other.args) if pair[0] is not pair[1]]
        is_alike = [arg.dtype for arg in ours.args] == [arg.dtype for arg in other.args]
        if len(differing) == 1 and is_alike and ours.rebuild(other.args) is other:
            if isinstance(ours, Reduce) or then.depth_of[differing[0][0]]:
                return ours.rebuild([select(*pair) for pair in zip(ours.args, other.args)])
        return ours if ours is other else where(holds, ours, other)

    stores = tuple(store._replace(value=select(store.value, theirs[store.access])) for store in then.stores)
    merged = replace(then, stores=stores, origins=tuple(dict.fromkeys((*then.origins, *otherwise.origins))))
    ours, other, both = (sum(isinstance(value, Reduce) for value in k.values) for k in (then, otherwise, merged))
    return merged if both == ours == other else None


def _is_harmless(kernel: Kernel) -> bool:
    """Tells whether a kernel may be computed although its side is not taken."""
    gathers = any(access.gathers for access in kernel.accesses)
    return not (kernel.may_fail_to_launch or kernel.scatters or kernel.checks or gathers or kernel.when is not None)


def _chained(program: Program) -> set[tuple[int, ...]]:
    """Finds the conds whose predicates come from reductions, if there are many."""
    reduced: set[Resource] = set()
    found = set()
    for step in nodes.all_steps(program.steps):
        if isinstance(step, Kernel) and not step.outer and (step.inner_axes or step.reads & reduced):
            reduced |= step.writes
        elif isinstance(step, nodes.If) and nodes.resources(step.predicate) & reduced:
            found.add(step.conds)
    return found if len(found) > _LONGEST_CHAIN else set()


def _results(branch: nodes.If, everywhere: Counter[Resource], writers: Counter[Resource]) -> list[Buffer] | None:
    """Lists what the branch gives to later steps, if it is safe to run both its sides."""
    steps = branch.both_sides
    kernels = [step for step in steps if isinstance(step, Kernel)]
    # A host predicate may be all that keeps a side's sizes in range.
    if not isinstance(branch.predicate, View) or len(kernels) < len(steps):
        return None
    if any(kernel.inner_axes or not _is_harmless(kernel) for kernel in kernels):
        return None
    own, inside = Counter(buffer for kernel in kernels for buffer in kernel.writes), dependence.uses(steps)
    results = sorted((buffer for buffer in own if everywhere[buffer] > inside[buffer]), key=lambda buffer: buffer.name)
    in_both = dependence.written(branch.regions[0]) & dependence.written(branch.regions[1])
    return results if in_both >= set(results) and all(writers[buffer] == own[buffer] for buffer in own) else None


def _pays(branch: nodes.If, results: list[Buffer], target: Target, chained: bool) -> bool:
    sides = [[step for step in side if isinstance(step, Kernel)] for side in branch.regions]
    kernels = sides[0] + sides[1]
    points = max(math.prod(map(sizes.hint, kernel.sizes)) for kernel in kernels)
    cost = sum(kernel.cost for kernel in kernels)
    if target.launch_bound and points <= _LAUNCH_BOUND:
        return cost <= _LAUNCH_BOUND_COST
    if chained:
        return False
    ours, theirs = ({load.access.buffer: k.footprint(load.access) for k in side for load in k.loads} for side in sides)
    wasted = sum(size for buffer, size in (ours | theirs).items() if buffer in (ours.keys() ^ theirs) - branch.writes)
    stored = sum(sizes.hint(result.span) * result.dtype.itemsize for result in results)
    if not target.launch_bound:
        return cost <= _HOST_COST and 8 * wasted <= stored
    # Predicated, every kernel of both sides is launched. The select is one, but reads what only the other side needs.
    select = [Work(Kind.KERNEL, stored + wasted, replayed=True)]
    predicated = [Work(Kind.KERNEL, stored // len(kernels), replayed=True)] * len(kernels)
    return cost <= _DEVICE_COST and target.costs.time_us(select) <= target.costs.time_us(predicated)


def _select(branch: nodes.If, result: Buffer, then: Buffer, otherwise: Buffer) -> Kernel:
    assert isinstance(branch.predicate, View)
    predicate, whole = branch.predicate, result.whole
    holds = Load(Access(predicate.buffer, predicate.dtype, Index.constant(predicate.offset, whole.rank)))
    chosen = where(holds, *(Load(Access(side, whole.dtype, whole.index)) for side in (then, otherwise)))
    store = Store(Access(result, whole.dtype, whole.index), chosen)
    return Kernel(whole.shape, whole.rank, (store,), (branch.origin,)).simplified()
