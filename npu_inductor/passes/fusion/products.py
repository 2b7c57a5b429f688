"""Gives one launch to the generated products that share an input, as those for Q, K and V do."""

from collections.abc import Sequence
from dataclasses import replace

from npu_inductor.ir import dependence, index, sizes
from npu_inductor.ir.contractions import Matmul, Matmuls
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.rewriting import BufferCloner
from npu_inductor.ir.steps import Origin, Region, Resource, Step
from npu_inductor.ir.values import Access, Load, Value
from npu_inductor.passes import Context
from npu_inductor.passes.fusion.epilogues import place
from npu_inductor.passes.select_implementation import FEW_ROWS, can_share_launch, why_not_generated

_MOST_PARTS = 4
_REACH = 64  # steps that a product may move ahead, which its result lives longer by


def merge_products(program: Program, context: Context) -> Program:
    """Joins generated products, each of which goes on reading its own weights."""
    is_barrier = dependence.barrier_test(program)

    def join(placed: list[Step], product: Matmul) -> bool:
        for position in reversed(range(max(0, len(placed) - _REACH), len(placed))):
            other = placed[position]
            if is_barrier(other) or dependence.conflict(other, product):
                break
            parts = other.parts if isinstance(other, Matmuls) and not other.consumer else (other,)
            products = (*(part for part in parts if isinstance(part, Matmul)), product)
            if 1 < len(products) <= _MOST_PARTS and can_share_launch(products, context.target):
                placed[position] = Matmuls(parts=products, when=product.when, origins=joint_origins(products))
                return True
        return False

    def merge(region: Region) -> Region:
        placed: list[Step] = []
        for step in region:
            if not (isinstance(step, Matmul) and not is_barrier(step) and join(placed, step)):
                placed.append(step)
        return tuple(placed)

    return program.map_regions(merge)


def joint_origins(products: Sequence[Matmul]) -> tuple[Origin, ...]:
    """Lists the origins of all these products, each once."""
    return tuple(dict.fromkeys(origin for product in products for origin in product.origins))


def split_products(program: Program, context: Context) -> Program:
    """Cuts a product of few rows into the equal ranges of columns that one pointwise kernel combines.

    That is a gate and an up projection in one weight. The kernel can then be spliced into the launch of the parts.
    """
    target, options = context
    if target.has_routines or not target.launch_bound or options.matmul == "library":
        return program
    uses, cloner = dependence.all_uses(program), BufferCloner(program)

    def split(region: Region) -> Region:
        placed: list[Region] = []
        waiting: dict[Resource, tuple[int, Matmul]] = {}
        for step in region:
            for position, product in sorted(waiting.pop(read) for read in step.reads & waiting.keys()):
                if isinstance(step, Kernel) and (found := _in_parts(product, step, cloner)):
                    placed[position], step = found
            if type(step) is Matmul and uses[step.out.buffer] == 2 and not step.prologue:
                if sizes.hint(step.a.shape[1]) <= FEW_ROWS and not why_not_generated(step, target):
                    waiting[step.out.buffer] = len(placed), step
            placed.append((step,))
        return tuple(step for steps in placed for step in steps)

    return program.map_regions(split)


def _in_parts(product: Matmul, reader: Kernel, cloner: BufferCloner) -> tuple[Region, Kernel] | None:
    out, loads = product.out, [load for load in reader.loads if load.access.buffer is product.out.buffer]
    width = sizes.divide(out.shape[2], len(loads) or 1)
    if reader.inner_axes or reader.scatters or not 1 < len(loads) <= _MOST_PARTS or width is None:
        return None
    parts, moved, shape = list[Matmul](), dict[Value, Value](), (*out.shape[:2], width)
    for number, load in enumerate(sorted(loads, key=lambda load: sizes.hint(load.access.index.offset))):
        access, start = load.access, sizes.normal(number * width)
        solution = index.solve(out.narrow(2, start, width).index, shape, access.index, reader.sizes)
        if not (solution and solution[0].sizes == reader.sizes and access.is_plain and access.dtype == out.dtype):
            return None
        own = cloner.dense(out.dtype, shape, out.buffer.device)
        moved[load] = Load(Access(own.buffer, own.dtype, own.index.substitute(solution[1], reader.rank)))
        if epilogue := product.epilogue:
            captured = tuple(view.expand(out.shape).narrow(2, start, width) for view in epilogue.captured)
            epilogue = replace(epilogue, captured=captured)
        parts.append(replace(product, b=product.b.narrow(2, start, width), out=own, epilogue=epilogue, library=None))
    reader = reader.substitute(moved).simplified()
    return (tuple(parts), reader) if place(reader, parts) else None
