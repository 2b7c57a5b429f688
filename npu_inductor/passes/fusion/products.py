"""Gives one launch to the products that share an input, as those for Q, K and V do."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from npu_inductor.ir import dependence, index, nodes, sizes
from npu_inductor.ir.buffers import Buffer, View
from npu_inductor.ir.contractions import Matmul, Matmuls, adding
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.rewriting import BufferCloner
from npu_inductor.ir.steps import Origin, Region, Resource, Step
from npu_inductor.ir.tools.interpreter import Interpreter
from npu_inductor.ir.values import Access, Load, Value
from npu_inductor.passes import Context
from npu_inductor.passes.constant_folding import drop_unused_constants
from npu_inductor.passes.fusion.epilogues import place
from npu_inductor.passes.relocation import Immovable, relocated
from npu_inductor.passes.select_implementation import FEW_ROWS, can_share_launch, why_not_generated

_MOST_PARTS = 4
_REACH = 64  # steps that a product may move ahead, which its result lives longer by
_ALIGNED = 16  # columns; the library's attention needs its operands to start at such a multiple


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
                placed[position] = Matmuls(parts=products, when=product.when, origins=_origins(products))
                return True
        return False

    def merge(region: Region) -> Region:
        placed: list[Step] = []
        for step in region:
            if not (isinstance(step, Matmul) and not is_barrier(step) and join(placed, step)):
                placed.append(step)
        return tuple(placed)

    return program.map_regions(merge)


def _origins(products: Sequence[Matmul]) -> tuple[Origin, ...]:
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


def concatenate_weights(program: Program, context: Context) -> Program:
    """Makes one library call of the products of frozen weights. Their readers take columns of its result."""
    target, options = context
    if not (options.freezing and target.launch_bound) or options.matmul == "kernel":
        return program
    writers, results = dependence.writers(program), nodes.resources(program.outputs)
    groups: dict[View, list[Matmul]] = defaultdict(list)

    def is_frozen(view: View) -> bool:
        return view.buffer in program.constants and writers[view.buffer] == 1

    for step in program.steps:
        if type(step) is not Matmul or not step.library or step.prologue or step.a.shape[0] != 1:
            continue
        # Products of few rows are generated, and so share a launch already.
        is_for_library = sizes.hint(step.a.shape[1]) > FEW_ROWS or options.matmul == "library"
        is_plain = not step.epilogue or ((bias := _bias(step)) is not None and is_frozen(bias))
        is_steady = writers[step.a.buffer] == writers[step.out.buffer] == 1 and step.out.buffer not in results
        if is_for_library and is_plain and is_steady and is_frozen(step.b) and not sizes.symbols(step.b.shape):
            if step.b.shape[2] % _ALIGNED == 0 and step.out.buffer.whole.is_contiguous:
                groups[step.a].append(step)
    cloner = BufferCloner(program)
    for products in groups.values():
        if len(products) > 1 and not dependence.has_aliases(program):
            program = _concatenated(program, [product.out.buffer for product in products], cloner)
    return drop_unused_constants(program)


def _bias(product: Matmul) -> View | None:
    """Gives the vector that the epilogue adds to each row, if that is all that it does."""
    if not (product.epilogue and len(product.epilogue.captured) == 1):
        return None
    (addend,) = product.epilogue.captured
    rows = addend.expand(product.out.shape)
    is_bias = product.epilogue == adding(addend) and not rows.index.strides[1] and addend.dtype == product.a.dtype
    return rows.select(0, 0).select(0, 0) if is_bias else None


def _concatenated(program: Program, results: Sequence[Buffer], cloner: BufferCloner) -> Program:
    """Returns the program with one product for these results, unless a reader needs its own to be dense."""
    products = [step for step in program.steps if isinstance(step, Matmul) and step.out.buffer in results]
    first, columns = products[0], sum(product.b.shape[2] for product in products)
    assert first.library

    def fresh(shape: tuple[sizes.Size, ...]) -> Buffer:
        return cloner.dense(first.a.dtype, shape, results[0].device).buffer

    out, steps, start = fresh((first.a.shape[1], columns)), [s for s in program.steps if s not in products[1:]], 0
    position = steps.index(first)
    for product in products:
        own = product.out.buffer
        if own.shape[-1] != product.b.shape[2]:
            return program
        strides = (*(sizes.normal(stride * columns) for stride in sizes.contiguous_strides(own.shape[:-1])), 1)
        part = View(out, own.dtype, own.shape, strides, start)
        try:
            steps = [relocated(step, own, part) if own in step.reads else step for step in steps]
        except Immovable:
            return program
        start += product.b.shape[2]

    values = Interpreter(dict(program.constants))
    matrices = [values.view(product.b)[0].T for product in products]
    weight, bias = fresh((columns, first.a.shape[2])), fresh((columns,))
    constants = {**program.constants, weight: torch.cat(matrices).contiguous()}
    b, vectors = weight.whole.permute([1, 0]), list(map(_bias, products))
    call = replace(first.library, op="aten.mm.default", args=(first.a.select(0, 0), b), kwargs={}, results=out)
    if any(vectors):
        parts = (values.view(v) if v else matrix.new_zeros(len(matrix)) for v, matrix in zip(vectors, matrices))
        constants[bias] = torch.cat(list(parts))
        call = replace(call, op="aten.addmm.default", args=(bias.whole, *call.args))
    epilogue = adding(bias.whole.expand(out.shape)) if any(vectors) else None
    joined = replace(first, b=b.unsqueeze(0), out=out.whole.unsqueeze(0), epilogue=epilogue, library=call)
    steps[position] = replace(joined, origins=_origins(products))
    return replace(program, steps=tuple(steps), constants=constants)
