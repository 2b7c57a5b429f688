"""Copy propagation across the edges of a counted loop.

torch reverses a scan, as in every backward, by flipping its rows before the loop and its results after it. The loop
can walk the originals from the end instead. Its first state is often a clone or a fill, which it need not load either.
"""

from dataclasses import replace

from npu_inductor.ir import dependence, index, nodes
from npu_inductor.ir import sizes as sz
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.steps import Effect, Region, Resource, Step
from npu_inductor.ir.values import Access, Const, Load, Value, cast
from npu_inductor.passes import Context
from npu_inductor.passes.loops.trips import across_trips, is_affine


def propagate_copies(program: nodes.Program, context: Context) -> nodes.Program:
    """Leaves the copies ahead of a loop to dead code elimination."""
    if context.options.check_numerics or dependence.has_aliases(program):
        return program
    writers, readers = dependence.writers(program), dependence.readers(program)

    def in_region(region: Region) -> Region:
        steps, copies, filled = list[Step](), dict[Resource, Kernel](), dict[Resource, int]()
        for step in region:
            if Effect.ORDERED in step.effects:
                copies, filled = {}, {}
            copies = {made: copy for made, copy in copies.items() if step.writes.isdisjoint(copy.reads)}
            if isinstance(step, nodes.For):
                step = replace(step, body=tuple(_reading_sources(inner, copies, step) for inner in step.body))
                filled.update((made, len(steps)) for made in step.results if (writers[made], readers[made]) == (2, 1))
            elif isinstance(step, Kernel) and _is_copy(step) and writers[made := step.stores[0].access.buffer] == 1:
                position = filled.get(step.loads[0].access.buffer) if step.loads else None
                if position is not None and (loop := _writing_destination(steps[position], step)):
                    steps[position] = loop
                    continue
                copies[made] = step
            steps.append(step)
        return tuple(steps)

    return program.map_regions(in_region)


def _is_copy(kernel: Kernel) -> bool:
    """Tells whether a kernel only copies or fills."""
    if len(kernel.stores) != 1 or kernel.inner_axes or kernel.scatters or kernel.when is not None:
        return False
    access, value, _ = kernel.stores[0]
    if isinstance(value, Load):
        return value.access.is_plain and value.access.dtype == access.dtype
    return isinstance(value, Const) and sz.is_static(value.value)


def _through(access: Access, kernel: Kernel, loop: nodes.For, near: Access, far: Access, copy: Kernel) -> Access | None:
    """Moves an access from one end of a copy to the other, if it then walks memory just as it did within a trip."""
    if not access.is_plain or access.dtype != near.dtype:
        return None
    shape = (loop.count, *kernel.sizes)
    solution = index.solve(near.index, copy.sizes, across_trips(access.index, loop.index), shape)
    if solution is None or tuple(solution[0].sizes) != shape:
        return None
    moved = far.index.substitute(solution[1], len(shape))
    address = Index(access.index.strides, sz.normal(moved.offset + moved.strides[0] * loop.index))
    return far._replace(index=address) if moved.strides[1:] == address.strides else None


def _reading_sources(step: Step, copies: dict[Resource, Kernel], loop: nodes.For) -> Step:
    if not (isinstance(step, Kernel) and is_affine(step, [loop.index])):
        return step
    replacements: dict[Value, Value] = {}
    for load in step.loads:
        if copy := copies.get(load.access.buffer):
            near, value, _ = copy.stores[0]
            if not isinstance(value, Load):
                if load.access.is_plain and load.access.dtype == near.dtype:
                    replacements[load] = cast(value, near.dtype)
            elif source := _through(load.access, step, loop, near, value.access, copy):
                replacements[load] = Load(source)
    return step.substitute(replacements)


def _writing_destination(loop: Step, copy: Kernel) -> nodes.For | None:
    """Returns the loop with its stack stored where a flip would put it."""
    assert isinstance(loop, nodes.For)
    strides = copy.loads[0].access.index.strides
    axes = [Index.axis(k, copy.rank) for k in range(copy.rank)]
    forwards = [
        Index(tuple(-s for s in axis.strides), sz.normal(size - 1)) if sz.hint(stride) < 0 else axis
        for axis, size, stride in zip(axes, copy.sizes, strides)
    ]
    copy = copy.over(copy.sizes, copy.outer, forwards)
    near, far = copy.loads[0].access, copy.stores[0].access
    writer = next((step for step in loop.body if near.buffer in step.writes), None)
    if not (isinstance(writer, Kernel) and len(writer.stores) == 1 and is_affine(writer, [loop.index])):
        return None
    if near.buffer.shape != far.buffer.shape or len(near.index.axes) < copy.rank:
        return None
    if (destination := _through(writer.stores[0].access, writer, loop, near, far, copy)) is None:
        return None
    changed = replace(writer, stores=(writer.stores[0]._replace(access=destination),))
    results = tuple(far.buffer if made is near.buffer else made for made in loop.results)
    return replace(loop, body=tuple(changed if step is writer else step for step in loop.body), results=results)
