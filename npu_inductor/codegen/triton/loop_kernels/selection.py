"""Chooses the loops that become one kernel, and tiles the kernels inside them."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from npu_inductor.codegen.triton.passes.access_patterns import Transfer, access_patterns
from npu_inductor.codegen.triton.passes.legalize import legalize_kernels
from npu_inductor.codegen.triton.passes.narrow_indices import narrow_indices
from npu_inductor.codegen.triton.passes.select_tiles import select_tiles
from npu_inductor.codegen.triton.passes.variants import Dispatch, KernelVariant
from npu_inductor.ir import dependence, nodes
from npu_inductor.ir import sizes as sz
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.steps import Region, Step, all_steps, buffers_in
from npu_inductor.ir.strategies import Decision, Why
from npu_inductor.passes import Context
from npu_inductor.passes.control_flow.strategy import record_decisions
from npu_inductor.passes.extents import all_of, ample
from npu_inductor.passes.loops.one_core import fits_one_core, wants_loop_kernels
from npu_inductor.passes.loops.trips import is_recurrence
from npu_inductor.targets.triton import TritonTarget

_MOST_TRIPS = 16  # that count toward smaller tiles; beyond that a transfer would be too short
Variants = dict[Step, list[KernelVariant]]  # of each kernel that stores something, the preferred one first


def loops_into_kernels(program: nodes.Program, context: Context) -> nodes.Program:
    """Makes a `LoopKernel` of each loop that can be one, from the outside in, so that it holds as much as it can."""
    target = context.target
    if not (isinstance(target, TritonTarget) and wants_loop_kernels(context)):
        return program
    writers = dependence.writers(program)
    decisions: dict[tuple[int, ...], Decision] = {}

    def choose(step: Step) -> Step:
        if isinstance(step, nodes.While | nodes.For):
            is_shared = isinstance(step, nodes.For) and is_recurrence(step)
            if is_shared or fits_one_core(step, context):
                inside = list(all_steps((step,)))
                fresh = (b for b in buffers_in(step.writes) if writers[b] == sum(b in s.own_writes for s in inside))
                if _sees_its_stores(made := nodes.LoopKernel(step, not is_shared, tuple(fresh)), target):
                    decisions.update((s.conds, Decision(Why.NATIVE_KERNEL)) for s in inside if isinstance(s, nodes.If))
                    return made
        return step.with_regions(*map(in_region, step.regions))

    def in_region(region: Region) -> Region:
        return tuple(map(choose, region))

    return record_decisions(replace(program, steps=in_region(program.steps)), decisions)


def tiled(step: nodes.LoopKernel, target: TritonTarget) -> Variants:
    """Schedules each kernel as one launch. What a variant serves, it serves on every trip."""
    inside = list(all_steps((step.loop,)))
    program = nodes.Program((), (), tuple(kernel for kernel in inside if isinstance(kernel, Kernel)), ())
    if isinstance(step.loop, nodes.For) and not step.on_one_core:
        cores = replace(target, trips=min(max(ample(step.loop.count), 1), _MOST_TRIPS))
    else:
        cores = replace(target, cores=1, programs_per_core=1)
    program = select_tiles(narrow_indices(legalize_kernels(program, cores), cores), cores)
    counted = [loop for loop in inside if isinstance(loop, nodes.For)]
    return {
        made.source: [one._replace(serves=_on_every_trip(one.serves, counted)) for one in made.splits[0].launches[0]]
        for made in program.steps
        if isinstance(made, Dispatch)
    }


def _on_every_trip(condition: sz.Scalar, loops: Sequence[nodes.For]) -> sz.Scalar:
    """Returns a condition that holds if this one does on every trip of these loops.

    The condition bounds magnitudes that are affine in the indices, so the first and the last trip decide.
    """
    if sz.is_static(condition):
        return condition
    ends = {loop.index: (0, loop.count - 1) for loop in loops if loop.index in condition.free_symbols}
    return all_of(condition.subs(dict(zip(ends, corner))) for corner in itertools.product(*ends.values()))


def _sees_its_stores(step: nodes.LoopKernel, target: TritonTarget) -> bool:
    """Tells whether each trip would load what the one before it stored.

    Beside DMA, a loop over elements reads through a scalar cache, which the kernel's own stores pass by.
    """
    variants = [variant for own in tiled(step, target).values() for variant in own]
    return bool(variants) and not any(
        pattern.transfer(variant.tiling.dims) is Transfer.ELEMENTS
        for variant in variants
        for access, pattern in access_patterns(variant.kernel).items()
        if target.has_dma and variant.tiling and access.buffer in step.writes & step.loop.reads
    )
