"""Concatenates the frozen weights of products that share an input, so that the library computes them in one call."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from npu_inductor.ir import dependence, nodes, sizes
from npu_inductor.ir.buffers import Buffer, View
from npu_inductor.ir.contractions import Matmul, adding
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.rewriting import BufferCloner
from npu_inductor.ir.tools.interpreter import Interpreter
from npu_inductor.passes import Context
from npu_inductor.passes.constant_folding import drop_unused_constants
from npu_inductor.passes.fusion.products import joint_origins
from npu_inductor.passes.relocation import Immovable, relocated
from npu_inductor.passes.select_implementation import FEW_ROWS

_ALIGNED = 16  # columns; the library's attention needs its operands to start at such a multiple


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
    steps[position] = replace(joined, origins=joint_origins(products))
    return replace(program, steps=tuple(steps), constants=constants)
