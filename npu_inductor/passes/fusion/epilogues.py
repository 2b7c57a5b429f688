"""Splices the pointwise work after a matmul or convolution into it, to be done on each block while that is in cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from npu_inductor.ir import dependence, index, nodes, sizes
from npu_inductor.ir.contractions import Matmul, Matmuls, Product
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.steps import Origin, Region, Resource, Step
from npu_inductor.ir.values import Value
from npu_inductor.passes import Context
from npu_inductor.passes.extents import ample
from npu_inductor.passes.fusion.align_loops import align
from npu_inductor.targets.base import Target

# Of a product on a matrix unit. More would crowd its tile off the chip, and a shorter side would leave the unit idle.
_MOST_VALUES, _MOST_PRODUCTS, _LEAST_SIDE = 64, 4, 32


def splice_epilogues(program: Program, context: Context) -> Program:
    readers = dependence.readers(program)
    is_barrier = dependence.barrier_test(program)

    def splice(region: Region) -> Region:
        placed: list[Step | None] = []
        waiting: dict[Resource, tuple[int, Product]] = {}
        for step in region:
            if isinstance(step, Kernel) and not (step.inner_axes or step.scatters):
                found = sorted((waiting[read] for read in step.reads & waiting.keys()), key=lambda entry: -entry[0])
                # The products move down to the kernel, and read their operands while the epilogue writes.
                movable = [product for _, product in found if step.writes.isdisjoint(product.reads)]
                if spliced := _spliced(step, movable, context.target):
                    step, taken = spliced
                    for moved in taken:
                        placed[waiting.pop(moved.out.buffer)[0]] = None
            barrier = bool(waiting) and is_barrier(step) and not isinstance(step, nodes.Assert)
            for product, (_, producer) in list(waiting.items()):
                if barrier or product in step.reads or not step.writes.isdisjoint(producer.reads | producer.writes):
                    del waiting[product]
            if isinstance(step, Product) and not step.consumer:
                if readers[product := step.out.buffer] == 1:
                    waiting[product] = len(placed), step
            placed.append(step)
        return tuple(step for step in placed if step)

    return program.map_regions(splice)


def _spliced(kernel: Kernel, products: Sequence[Product], target: Target) -> tuple[Step, Sequence[Product]] | None:
    """Returns one step for the kernel and some of the products that it reads, and those products."""
    products = [product for product in products if _predicate(kernel) is product.when]
    consumer = replace(kernel, when=None)

    def origins(taken: Sequence[Product]) -> tuple[Origin, ...]:
        return tuple(dict.fromkeys(origin for step in (*taken, kernel) for origin in step.origins))

    for product in products:
        if target.has_routines:
            if epilogue := _over_product(consumer, product):
                return replace(product, consumer=epilogue, origins=origins([product])), [product]
        elif type(product) is Matmul and len(kernel.values) <= _MOST_VALUES:
            parts = tuple(other for other in products[::-1] if type(other) is Matmul and other.a == product.a)
            if 1 < len(parts) <= _MOST_PRODUCTS and place(consumer, parts):
                return Matmuls(parts=parts, consumer=consumer, when=product.when, origins=origins(parts)), parts
            if place(consumer, [product]):
                return replace(product, consumer=consumer, origins=origins([product])), [product]
    return None


def _predicate(kernel: Kernel) -> Value | None:
    """Returns a kernel's predicate as a contraction holds it."""
    return Kernel((), 0, (), when=kernel.when).rewrite(reindex=lambda address: Index((), address.offset)).when


class Placement(NamedTuple):
    """A consumer on axes over which the coordinates of the products that it reads are affine."""

    kernel: Kernel
    coordinates: tuple[Index, ...]  # of the batch, the row and the column
    # The axes that a tile spans, or None where the product has one row or one column.
    rows: int | None
    columns: int | None


def place(kernel: Kernel, parts: Sequence[Matmul]) -> Placement | None:
    """Places a kernel that reads each element of these products once, all at the same place, in tiles of some size."""
    first, buffers = parts[0], {part.out.buffer for part in parts}
    out, loads = first.out, [load.access for load in kernel.loads if load.access.buffer in buffers]
    layouts = {(part.out.shape, part.out.index, part.out.dtype, part.b.shape) for part in parts}
    if len(layouts) > 1 or len(loads) != len(parts) or not buffers.isdisjoint(kernel.writes):
        return None
    if not all(load.is_plain and (load.index, load.dtype) == (loads[0].index, out.dtype) for load in loads):
        return None
    read = loads[0].index
    if sizes.product(kernel.sizes) != out.numel or len(index.coalesce(kernel.sizes, [read], index.by_stride(read))) > 1:
        return None
    if any(size != 1 and stride == 0 for size, stride in zip(kernel.sizes, read.strides)):
        return None
    if not (solution := index.solve(out.index, out.shape, read, kernel.sizes)):
        return None
    domain, coordinates = solution
    tiled = [max(at.axes, key=lambda axis: sizes.hint(domain.sizes[axis]), default=None) for at in coordinates[1:]]
    for axis, size in zip(tiled, out.shape[1:]):
        if (1 if axis is None else sizes.hint(domain.sizes[axis])) < min(sizes.hint(size), _LEAST_SIDE):
            return None
    return Placement(kernel.over(domain.sizes, len(domain.sizes), domain.mapping), coordinates, tiled[0], tiled[1])


def _over_product(kernel: Kernel, producer: Product) -> Kernel | None:
    """Returns the kernel with axes that walk the product in order, if it reads each element of that once."""
    product = producer.matrix
    loads = [load.access for load in kernel.loads if load.access.buffer is product.buffer]
    rows, columns = sizes.product(product.shape[:2]), product.shape[2]
    if len(loads) != 1 or not loads[0].is_plain or loads[0].dtype != product.dtype or product.buffer in kernel.writes:
        return None
    extents, walk = ((columns,), Index((1,))) if rows == 1 else ((rows, columns), Index((columns, 1)))
    if not (aligned := align(Kernel(extents, len(extents), ()), kernel, [(walk, loads[0].index)])):
        return None
    epilogue = aligned[1]
    (load,) = (load for load in epilogue.loads if load.access.buffer is product.buffer)
    in_order = load.access.index == Index(sizes.contiguous_strides(epilogue.sizes))
    is_whole = epilogue.sizes[-1] == columns and sizes.product(epilogue.sizes) == product.numel
    return epilogue if in_order and is_whole and not _transposes(epilogue) else None


def _transposes(epilogue: Kernel) -> bool:
    """Tells whether it would store element by element, which costs more than a transpose in a pass of its own."""
    strides = [store.access.index.strides for store in epilogue.stores]
    return ample(epilogue.sizes[-1]) >= 8 and any(each[-1] != 1 and 1 in each for each in strides)
