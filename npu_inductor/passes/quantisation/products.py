"""Moves the dequantisation of a weight into the product that reads it, so that the wide weight is never stored.

The product becomes a routine of the host's, a call of the vendor's, or a generated matmul with a prologue.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch

from npu_inductor.ir import dependence, nodes, sizes
from npu_inductor.ir.buffers import Buffer, View
from npu_inductor.ir.contractions import MATRIX_FLOATS, GroupedMatmul, Grouping, Lambda, Matmul, QuantisedMatmul
from npu_inductor.ir.index import Index, coalesce
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.rewriting import BufferCloner
from npu_inductor.ir.scalar_ops import F32, I32
from npu_inductor.ir.steps import Region, Step
from npu_inductor.ir.values import Load, Parameter, Position, Value
from npu_inductor.passes import Context
from npu_inductor.passes.dce import eliminate_dead_code
from npu_inductor.passes.fusion.merge import is_legal
from npu_inductor.passes.quantisation import vendor_matmuls
from npu_inductor.passes.quantisation.formulas import Formula, formula_of, is_in, stored
from npu_inductor.passes.quantisation.lookups import fuse_lookup
from npu_inductor.passes.quantisation.weights import BATCH, COLUMNS, DEPTH, WORDS, Producers, Weight

_BYTES = (torch.int8, torch.uint8)
_MOST_DIGITS = 4  # of a coordinate, in the host's routine
_MOST_PRODUCTS = 8  # that stand for one


def reads_integers(program: Program) -> bool:
    used = (resource for step in program.steps for resource in step.reads)
    return any(isinstance(buffer, Buffer) and buffer.dtype in WORDS for buffer in used)


def fuse_dequantisation(program: Program, context: Context) -> Program:
    fuser = _Fuser(program, context)
    return eliminate_dead_code(replace(program, steps=fuser.fuse(program.steps)), context)


class _Fuser:
    def __init__(self, program: Program, context: Context) -> None:
        self.producers, self.cloner, self.target = Producers(program), BufferCloner(program), context.target
        written = dependence.written(program.steps)
        self.constants = {holder: value for holder, value in program.constants.items() if holder not in written}
        self.generates = context.options.matmul != "library"
        # Tensors on the CPU stand in for the device's, and the vendor's ops do not take them.
        can_call = self.target.has_vendor_matmuls and self.target.device.type != "cpu"
        self.calls_vendor = can_call and context.options.matmul != "kernel"

    def fuse(self, region: Region) -> Region:
        steps: list[Step] = []
        for step in region:
            fused: Sequence[Step] | None = None
            if isinstance(step, nodes.Call) and (product := _of_wide_integers(step)):
                fused = self._integers(product, step)
            elif isinstance(step, Kernel) and (lookup := fuse_lookup(step, self.producers)):
                fused = [lookup] if is_legal(lookup, self.target) else None
            elif type(step) is Matmul and not step.prologue and 0 not in (*step.a.shape, *step.b.shape):
                if step.a.dtype in _BYTES:
                    fused = self._integers(step, step)
                elif step.a.dtype in MATRIX_FLOATS:
                    fused = self._weight_only(step, step) or self._weight_only(_transposed(step), step)
            elif isinstance(step, GroupedMatmul) and not self.target.has_routines:
                fused = self._experts(step)
            steps += fused or [step.with_regions(*map(self.fuse, step.regions))]
        return tuple(steps)

    def _integers(self, step: Matmul, reader: Step) -> Sequence[Step] | None:
        """Has a product of integers read them where they are stored as bytes."""

        def narrow(matrix: View) -> View:
            for found in self.producers.expansions(matrix, reader):
                load = stored(found.value) if found.kernel.rank == 3 else None
                matrix = found.view(load) if load and load.access.is_plain and load.access.dtype in _BYTES else matrix
            return matrix

        step, was_wide = replace(step, a=narrow(step.a), b=narrow(step.b)), step.library is None
        if self.calls_vendor and (steps := vendor_matmuls.of_integers(step, self.cloner)):
            return steps
        takes = _BYTES if self.target.has_routines else (torch.int8,)
        wanted = was_wide or self.target.has_routines or self.target.has_vendor_matmuls
        if self.generates and wanted and step.a.dtype in takes and step.b.dtype == torch.int8:
            return [replace(step, library=None)]
        return None

    def _weight_only(self, step: Matmul, reader: Step) -> Sequence[Step] | None:
        *_, weight = self.producers.expansions(step.b, reader)
        if not (words := weight.words) or len(weight.axes(BATCH)) > 1:
            return None
        bare, step = (
            step,
            replace(step, origins=tuple(dict.fromkeys(step.origins + weight.kernel.origins)), library=None),
        )
        formula = formula_of(weight, words, self.constants) if self.calls_vendor or self.target.has_routines else None
        if self.calls_vendor and formula:
            if steps := vendor_matmuls.weight_only(bare, weight, words, formula, self.cloner):
                return steps
        if not self.generates:
            return None
        if self.target.has_routines:
            return formula and self._for_routine(step, weight, words, formula)
        return _with_prologue(step, weight, words)

    def _experts(self, step: GroupedMatmul) -> Sequence[Step] | None:
        *_, weight = self.producers.expansions(step.b, step)
        kernel, is_plain = weight.kernel, len(weight.axes(BATCH)) == len(weight.axes(COLUMNS)) == 1
        counts_matrices = any(isinstance(value, Position) and 0 in value.index.axes for value in kernel.values)
        if step.grouping is Grouping.DEPTH or not (is_plain and (words := weight.words)) or counts_matrices:
            return None
        b, prologue = _as_prologue(kernel, words)
        return [replace(step, b=b, prologue=prologue, origins=tuple(dict.fromkeys(step.origins + kernel.origins)))]

    def _for_routine(self, step: Matmul, weight: Weight, words: Load, formula: Formula) -> list[Step] | None:
        depth, columns = weight.axes(DEPTH), weight.axes(COLUMNS)
        addresses = [words.access.index, formula.codes.shift]
        if any(len(coalesce(weight.kernel.sizes, addresses, axes)) > _MOST_DIGITS for axes in (depth, columns)):
            return None
        steps: list[Step] = []

        def factor(value: Value | None) -> View | None:
            if value is None:
                return None
            varies = weight.holding(value).axes_of[value]
            # The axes that count groups. Any before one along which the factor varies is among them.
            outer = [[axis for axis in axes if varies & set(axes[axes.index(axis) :])] for axes in (depth, columns)]
            if (load := stored(value)) and load.access.dtype in (*MATRIX_FLOATS, *_BYTES):
                if all(len(coalesce(weight.kernel.sizes, [load.access.index], axes)) <= 1 for axes in outer):
                    return weight.view(load)
            dtype = next((own for own in (torch.bfloat16, torch.float16) if is_in(value, own)), F32)
            view, kernel = weight.computed(value, [*varies & {0}, *outer[0], *outer[1]], dtype, self.cloner)
            steps.append(kernel)
            return view

        product = QuantisedMatmul(
            a=step.a,
            b=weight.view(words),
            out=step.out,
            epilogue=step.epilogue,
            origins=step.origins,
            codes=formula.codes,
            depth_dims=len(depth),
            zero=factor(formula.zero),
            scale=factor(formula.scale),
            offset=factor(formula.offset),
            rounding=formula.rounding,
        )
        return [*steps, product]


def _of_wide_integers(call: nodes.Call) -> Matmul | None:
    """Describes a product of int32 matrices, which may have been widened from bytes."""
    out = call.results
    if call.op not in ("aten.mm.default", "aten.bmm.default", "aten.matmul.default") or not isinstance(out, Buffer):
        return None
    views = [view for view in (*call.args, out.whole) if isinstance(view, View) and view.dtype == I32]
    if [view.rank for view in views] not in ([2] * 3, [3] * 3) or any(0 in view.shape for view in views):
        return None
    batch = out.shape[0] if len(out.shape) == 3 else 1
    a, b, result = (view.expand((batch, *view.shape[-2:])) for view in views)
    return Matmul(a=a, b=b, out=result, origins=call.origins)


def _transposed(step: Matmul) -> Matmul:
    def flipped(view: View) -> View:
        return view.permute([0, 2, 1])

    epilogue = step.epilogue
    if epilogue:
        epilogue = replace(epilogue, captured=tuple(flipped(view.expand(step.out.shape)) for view in epilogue.captured))
    return replace(step, a=flipped(step.b), b=flipped(step.a), out=flipped(step.out), epilogue=epilogue, library=None)


def _as_prologue(kernel: Kernel, words: Load) -> tuple[View, Lambda]:
    """Returns a weight's words, and the function that makes the weight of them."""
    loads = list(dict.fromkeys([words, *kernel.loads]))
    b, *captured = (Weight(kernel, ()).view(load) for load in loads)
    function = kernel.substitute({load: Parameter(k, load.dtype) for k, load in enumerate(loads)})
    return b, Lambda(function.stores[0].value, tuple(captured))


def _with_prologue(step: Matmul, weight: Weight, words: Load) -> list[Step] | None:
    """Returns generated products. Their columns are one axis: another that splits n is the batch, or is unrolled."""
    extents, columns = weight.kernel.sizes, weight.axes(COLUMNS)
    *unrolled, column = sorted(columns, key=lambda axis: sizes.hint(extents[axis]))
    batch = unrolled.pop() if unrolled and extents[0] == 1 else 0
    counts = [extents[axis] for axis in unrolled]
    if sizes.symbols(counts) or sizes.product(counts) > _MOST_PRODUCTS:
        return None
    kept = [batch, *weight.axes(DEPTH), column]
    shape, rank = tuple(extents[axis] for axis in kept), len(kept)

    def product(point: dict[int, int]) -> Matmul:
        def part(view: View) -> View:
            """Takes these columns from something that broadcasts against the result."""
            view = view.expand(step.out.shape)
            steps = dict(zip(columns, sizes.contiguous_strides([extents[axis] for axis in columns])))
            strides = {0: view.strides[0]} | {axis: sizes.normal(steps[axis] * view.strides[2]) for axis in columns}
            offset = sizes.normal(view.offset + sum(at * strides[axis] for axis, at in point.items()))
            layout = (shape[0], view.shape[1], shape[-1]), (strides[batch], view.strides[1], strides[column])
            return View(view.buffer, view.dtype, *layout, offset)

        mapping = [
            Index.axis(kept.index(axis), rank) if axis in kept else Index.constant(point.get(axis, 0), rank)
            for axis in range(len(extents))
        ]
        kernel = weight.kernel.over(shape, rank, mapping)
        first = words.rebuild((), lambda address: address.substitute(mapping, rank))
        assert isinstance(first, Load)
        b, prologue = _as_prologue(kernel, first)
        epilogue = step.epilogue and replace(step.epilogue, captured=tuple(map(part, step.epilogue.captured)))
        a = step.a.expand((shape[0], *step.a.shape[1:]))
        return replace(step, a=a, b=b, out=part(step.out), prologue=prologue, epilogue=epilogue)

    return [product(dict(zip(unrolled, point))) for point in itertools.product(*map(range, counts))]
