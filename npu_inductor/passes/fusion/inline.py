"""Fusion by recomputation: a reader computes a pointwise result itself instead of loading it.

Unlike merging, this works through slices and broadcasts, and into scatters.
"""

import math
from collections import Counter
from dataclasses import replace

from npu_inductor.ir import dependence, index, nodes, sizes
from npu_inductor.ir.buffers import Buffer
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.steps import Region, Resource
from npu_inductor.ir.values import Load, cast, walk
from npu_inductor.passes import Context
from npu_inductor.passes.extents import ample
from npu_inductor.passes.fusion.merge import is_legal
from npu_inductor.targets.base import Target

# Arithmetic that costs about as much as loading its result would.
_CHEAP = 10


def inline_producers(program: Program, context: Context) -> Program:
    """Inlines where that pays, and leaves the producers to dead code elimination."""
    writers = dependence.writers(program)
    demand: Counter[Buffer] = Counter()
    stored = set(nodes.resources(program.outputs))
    for step in nodes.all_steps(program.steps):
        if not isinstance(step, Kernel):
            stored |= step.own_reads
            continue
        for load in step.loads:
            demand[load.access.buffer] += evaluations(step, load)
            if not load.access.is_plain:
                stored.add(load.access.buffer)
    is_barrier = dependence.barrier_test(program)

    def inline_region(region: Region) -> Region:
        offered: dict[Resource, Kernel] = {}
        depends_on: dict[Resource, list[Buffer]] = {}
        result = []
        for step in region:
            if isinstance(step, Kernel):
                step = _pull(step, offered, context.target)
            elif is_barrier(step) and not isinstance(step, nodes.Assert):
                offered.clear()
            for written in step.writes:
                for stale in depends_on.pop(written, ()):
                    offered.pop(stale, None)
            if isinstance(step, Kernel) and len(step.stores) == 1 and not (step.inner_axes or step.scatters):
                buffer = step.stores[0].access.buffer
                if writers[buffer] == 1 and step.when is None and pays(step, demand[buffer], buffer in stored):
                    offered[buffer] = step
                    for read in step.reads:
                        depends_on.setdefault(read, []).append(buffer)
            result.append(step)
        return tuple(result)

    return program.map_regions(inline_region)


def evaluations(kernel: Kernel, load: Load) -> int:
    """Counts the times that a kernel evaluates a load."""
    axes = load.access.index.axes
    looped = kernel.sizes if axes & kernel.inner_axes else kernel.sizes[: kernel.outer] if axes else ()
    return math.prod(map(ample, looped))


def pays(producer: Kernel, demand: int, stays_stored: bool) -> bool:
    """Tells whether recomputing a result at all its uses moves less memory, at no great cost in arithmetic."""
    points = math.prod(map(ample, producer.sizes))
    if producer.checks:  # every check must still run
        return demand == points and not stays_stored
    if demand <= points and not stays_stored:
        return True
    if producer.cost > (4 * _CHEAP if points == 1 else _CHEAP):
        return False
    loaded = sum(producer.footprint(load.access) for load in producer.loads)
    written = producer.footprint(producer.stores[0].access)
    return loaded < written if stays_stored else loaded <= 2 * written or points == 1 or 4 * points <= demand


def _pull(reader: Kernel, offered: dict[Resource, Kernel], target: Target) -> Kernel:
    for buffer in dict.fromkeys(load.access.buffer for load in reader.loads):
        if buffer in offered and (inlined := inline(offered[buffer], reader)) and is_legal(inlined, target):
            if not (target.shuffles_lanes and _shuffles(offered[buffer])) or _shuffles(inlined):
                reader = inlined
    return reader


def _shuffles(kernel: Kernel) -> bool:
    """Tells whether a map resizes or pads along its rows. In a reduction or a transpose that would be a slow gather."""
    last = {kernel.rank - 1}
    places = [value for load in kernel.loads if kernel.axes_of[load] != last for value, _ in load.access.gathers]
    along = [value for value in places if kernel.axes_of[value] == last]
    is_computed = bool(along) and not any(isinstance(value, Load) for value in walk(along))
    return is_computed and not (kernel.inner_axes or kernel.scatters)


def _reads_all(reader: Kernel, load: Load, producer: Kernel) -> bool:
    """Tells whether the load meets every point of the producer. Counting is not enough, as it may meet some twice."""
    steps = {load.access.index.strides[axis]: reader.sizes[axis] for axis in load.access.index.axes}
    covered: sizes.Size = 1
    while covered in steps:
        covered = sizes.normal(covered * steps.pop(covered))
    return covered == sizes.product(producer.sizes)


def inline(producer: Kernel, reader: Kernel) -> Kernel | None:
    """Returns the reader with all its loads of the producer's result replaced, if each has an affine answer."""
    written = producer.stores[0].access
    while load := next((load for load in reader.loads if load.access.buffer is written.buffer), None):
        if not load.access.is_plain or load.access.dtype != written.dtype:
            return None
        if producer.checks and not _reads_all(reader, load, producer):
            return None
        solution = index.solve(written.index, producer.sizes, load.access.index, reader.sizes)
        if solution is None:
            return None
        domain, coordinates = solution
        outer = sum(len(image.axes) for image in domain.mapping[: reader.outer])
        if reader.scans and len(domain.sizes) - outer > 1:
            return None
        rank = len(domain.sizes)
        moved = Load(load.access._replace(index=load.access.index.substitute(domain.mapping, rank)))
        value = cast(producer.over(domain.sizes, outer, coordinates).stores[0].value, written.dtype)
        reader = reader.over(domain.sizes, outer, domain.mapping).substitute({moved: value})
    return replace(reader, origins=tuple(dict.fromkeys(producer.origins + reader.origins))).simplified()
