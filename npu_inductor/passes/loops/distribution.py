"""Loop distribution: gives each kernel of a counted loop all its trips at once.

A kernel that carries state becomes a recurrence of its own, and any other gets the trips as one more axis. So a `map`
is no loop at all. What passed from kernel to kernel within a trip is kept for every trip, which is scalar expansion.
"""

import graphlib
from collections import Counter
from dataclasses import replace

from npu_inductor.ir import dependence, nodes
from npu_inductor.ir import sizes as sz
from npu_inductor.ir.buffers import Buffer
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.rewriting import BufferCloner
from npu_inductor.ir.steps import Region, Resource, Step
from npu_inductor.ir.values import Access, Load, Value
from npu_inductor.passes import Context
from npu_inductor.passes.dce import eliminate_dead_code
from npu_inductor.passes.extents import ample
from npu_inductor.passes.fusion.inline import inline_producers
from npu_inductor.passes.fusion.merge import fuse_vertically
from npu_inductor.passes.loops.trips import is_recurrence, moves, with_trip_axis

# Expansion may add this many times the bytes of the rows that the loop walks anyway, or else this many bytes.
_GROWTH, _NEGLIGIBLE_BYTES = 2, 16 << 20


def distribute_loops(program: nodes.Program, context: Context) -> nodes.Program:
    if context.options.check_numerics or dependence.has_aliases(program):
        return program
    cloner, readers = BufferCloner(program), dependence.readers(program)

    def change(step: Step) -> Region:
        # A loop inside may have been distributed just now, so only reads from outside are counted ahead.
        return (isinstance(step, nodes.For) and _distributed(step, outside[step.index], cloner)) or (step,)

    loops = (step for step in nodes.all_steps(program.steps) if isinstance(step, nodes.For))
    outside = {loop.index: set(readers - _readers(loop)) for loop in loops}
    changed = program.map_regions(lambda region: tuple(new for old in region for new in change(old)))
    # The kernels that have left their loops have new neighbours.
    for tidy in (inline_producers, eliminate_dead_code, fuse_vertically, eliminate_dead_code):
        changed = tidy(changed, context)
    return changed


def _readers(loop: nodes.For) -> Counter[Resource]:
    return Counter(read for step in nodes.all_steps(loop.body) for read in step.own_reads)


def _distributed(loop: nodes.For, read_outside: set[Resource], cloner: BufferCloner) -> Region | None:
    kernels = [step for step in loop.body if isinstance(step, Kernel) and is_recurrence(replace(loop, body=(step,)))]
    writer = {buffer: k for k, kernel in enumerate(kernels) for buffer in kernel.writes}
    if len(kernels) < len(loop.body) or len(writer) < sum(len(kernel.writes) for kernel in kernels):
        return None
    inputs = {
        k: [b for b in dict.fromkeys(load.access.buffer for load in kernel.loads) if writer.get(b, k) != k]
        for k, kernel in enumerate(kernels)
    }
    try:
        order = list(graphlib.TopologicalSorter({k: [writer[b] for b in inputs[k]] for k in inputs}).static_order())
    except graphlib.CycleError:
        return None

    walked = sum(k.footprint(access) for k in kernels for access in k.accesses if moves(access.index, loop))
    histories: dict[tuple[Buffer, bool], Buffer] = {}
    for k, buffers in inputs.items():
        for buffer in buffers:
            source = writer[buffer]
            store = _whole_store(kernels[source], buffer, loop)
            if store is None or any(a.buffer is buffer and a.dtype != buffer.dtype for a in kernels[k].accesses):
                return None
            if (key := (buffer, is_old := k < source)) not in histories:
                new = cloner.of([buffer])[buffer]
                histories[key] = replace(new, shape=(loop.count, *new.shape), strides=(new.span, *new.strides))
                kept = Store(_row(store.access, histories[key], loop), Load(store.access) if is_old else store.value)
                kernels[source] = replace(kernels[source], stores=(*kernels[source].stores, kept))
            kernels[k] = _reading(kernels[k], buffer, histories[key], loop)
    added = [buffer.span * buffer.dtype.itemsize for buffer, _ in histories]
    if sum(map(sz.hint, added)) > _GROWTH * walked and ample(sz.normal(sum(added) * loop.count)) > _NEGLIGIBLE_BYTES:
        return None

    steps = list[Step]()
    for kernel in (kernels[k] for k in order):
        live = read_outside.union(histories.values(), (load.access.buffer for load in kernel.loads))
        kernel = replace(kernel, stores=tuple(store for store in kernel.stores if store.access.buffer in live))
        if not kernel.stores:  # it is there for an assertion
            return None
        if all(moves(store.access.index, loop) for store in kernel.stores):
            steps.append(with_trip_axis(kernel, loop).simplified())
        else:
            results = tuple(buffer for buffer in (*loop.results, *histories.values()) if buffer in kernel.writes)
            steps.append(replace(loop, body=(kernel,), results=results))
    return tuple(steps)


def _whole_store(kernel: Kernel, buffer: Buffer, loop: nodes.For) -> Store | None:
    """Finds the one store with which each trip writes all of a buffer."""
    store, *others = (store for store in kernel.stores if store.access.buffer is buffer)
    points = sz.product(kernel.sizes[axis] for axis in store.access.index.axes)
    is_whole = store.access.dtype == buffer.dtype and sz.normal(points - buffer.span) == 0
    return store if is_whole and not others and not moves(store.access.index, loop) else None


def _row(access: Access, history: Buffer, loop: nodes.For) -> Access:
    """Returns the same place in this trip's row of a history."""
    offset = sz.normal(access.index.offset + loop.index * history.strides[0])
    return access._replace(buffer=history, index=Index(access.index.strides, offset))


def _reading(kernel: Kernel, buffer: Buffer, history: Buffer, loop: nodes.For) -> Kernel:
    def moved(value: Value) -> Value:
        if isinstance(value, Load) and value.access.buffer is buffer:
            return Load(_row(value.access, history, loop))
        return value

    return kernel.rewrite(moved)
