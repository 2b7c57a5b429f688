"""Has a matmul read in place the matrices that an index picks, as in `bmm(x, experts[ids])`, with no copy."""

from dataclasses import replace

from npu_inductor.ir import dependence, index, sizes
from npu_inductor.ir.buffers import View
from npu_inductor.ir.contractions import MATRIX_FLOATS, GroupedMatmul, Grouping, Matmul
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.rewriting import BufferCloner
from npu_inductor.ir.scalar_ops import F32, I32
from npu_inductor.ir.steps import Region, Resource, Step
from npu_inductor.ir.values import Access, Load, cast
from npu_inductor.passes import Context

_TRANSPOSE = (0, 2, 1)


def read_chosen_matrices(program: Program, context: Context) -> Program:
    """Rewrites the matmuls, and leaves the copies to dead code elimination."""
    if context.options.matmul == "library" or dependence.has_aliases(program):
        return program
    cloner, writers = BufferCloner(program), dependence.writers(program)

    def rewrite(region: Region) -> Region:
        gathers: dict[Resource, Kernel] = {}
        steps: list[Step] = []
        for step in region:
            steps += (type(step) is Matmul and _grouped(step, gathers, cloner)) or (step,)
            gathers = {made: kernel for made, kernel in gathers.items() if kernel.reads.isdisjoint(step.writes)}
            if isinstance(step, Kernel) and _is_gather(step) and all(writers[made] == 1 for made in step.writes):
                gathers.update(dict.fromkeys(step.writes, step))
        return tuple(steps)

    return program.map_regions(rewrite)


def _is_gather(kernel: Kernel) -> bool:
    if len(kernel.stores) != 1 or kernel.inner_axes or kernel.scatters or kernel.when is not None:
        return False
    written, value, _ = kernel.stores[0]
    if not isinstance(value, Load):
        return False
    return len(value.access.gathers) == 1 and value.access.mask is None and value.access.dtype == written.dtype


def _grouped(step: Matmul, gathers: dict[Resource, Kernel], cloner: BufferCloner) -> Region:
    """Returns the steps that replace a matmul, or none if its larger operand is not a batch of gathered matrices."""
    a, b = step.a, step.b
    is_plain = not (step.prologue or step.consumer or step.when) and b.rank == 3 and 0 not in (*a.shape, *b.shape)
    if not (is_plain and a.dtype == b.dtype and a.dtype in MATRIX_FLOATS):
        return ()
    is_left = sizes.hint(a.numel) > sizes.hint(b.numel)
    a, b = (b.permute(_TRANSPOSE), a.permute(_TRANSPOSE)) if is_left else (a, b)
    if b.buffer not in gathers or not (found := _choices(gathers[b.buffer], b, cloner)):
        return ()
    matrices, choosing = found
    product = cloner.dense(F32, step.out.shape, step.out.buffer.device) if step.epilogue else step.out
    grouped = GroupedMatmul(
        a=a,
        b=matrices,
        out=product.permute(_TRANSPOSE) if is_left else product,
        groups=choosing.stores[0].access.buffer.whole,
        grouping=Grouping.CHOICES,
        origins=step.origins,
    )
    return choosing, grouped, *([step.epilogue.over(product, step.out, step.origins)] if step.epilogue else [])


def _choices(gather: Kernel, copy: View, cloner: BufferCloner) -> tuple[View, Kernel] | None:
    """Returns the matrices that a copy is picked from, and a kernel that stores the number of each pick."""
    written = gather.stores[0].access
    solution = index.solve(written.index, gather.sizes, copy.index, copy.shape)
    if solution is None or solution[0].sizes != copy.shape or copy.dtype != written.dtype or 1 in copy.shape[1:]:
        return None
    moved = gather.over(copy.shape, 3, solution[1])
    load = moved.stores[0].value
    assert isinstance(load, Load)
    source, ((choice, stride),) = load.access, load.access.gathers
    # Each index of the gather must still be checked.
    picks = sizes.product(gather.sizes[axis] for axis in gather.axes_of[gather.stores[0].value.args[0]])
    is_whole = moved.axes_of[choice] <= {0} and picks == (copy.shape[0] if moved.axes_of[choice] else 1)
    if not is_whole or source.index.strides[0] != 0 or source.dtype != source.buffer.dtype:
        return None
    counts = [size for size, step in zip(source.buffer.shape, source.buffer.strides) if step == stride and size != 1]
    extent = source.index.extent(copy.shape)
    if not (extent and sizes.known_le(1, stride)):
        return None
    count = counts[0] if counts else sizes.apply("floordiv", source.buffer.span - 1 - extent[1], stride) + 1
    if not sizes.known_le(1, count):
        return None
    shape, strides = (sizes.normal(count), *copy.shape[1:]), (stride, *source.index.strides[1:])
    numbers = cloner.dense(I32, copy.shape[:1], copy.buffer.device).buffer
    store = Store(Access(numbers, I32, Index((1, 0, 0))), cast(choice, I32))
    choosing = replace(moved, sizes=(copy.shape[0], 1, 1), stores=(store,)).simplified()
    return View(source.buffer, source.dtype, shape, strides, source.index.offset), choosing
