"""Calls torch_npu's quantised matmuls, for the products that are within their documented limits."""

from dataclasses import replace

import torch

from npu_inductor.ir import sizes
from npu_inductor.ir.buffers import View
from npu_inductor.ir.contractions import IDENTITY, Lambda, Matmul, adding
from npu_inductor.ir.index import Index, coalesce
from npu_inductor.ir.nodes import Call, CallKind
from npu_inductor.ir.rewriting import BufferCloner
from npu_inductor.ir.scalar_ops import F32, I32
from npu_inductor.ir.sizes import Size
from npu_inductor.ir.steps import Step
from npu_inductor.ir.values import Const, Load, Parameter, Value
from npu_inductor.passes.quantisation.formulas import Formula, is_in, stored
from npu_inductor.passes.quantisation.weights import COLUMNS, DEPTH, Weight

_LONGEST, _GROUP_UNIT, _NIBBLES = 65_535, 32, 8


def scaling(scales: View) -> Lambda:
    """Returns the epilogue that multiplies by these scales."""
    return Lambda(Parameter(0, F32) * Parameter(1, F32), (scales,))


class _Steps:
    """Collects a vendor's call, and the small kernels that give it its operands as it wants them."""

    def __init__(self, step: Matmul, cloner: BufferCloner) -> None:
        self.step, self.cloner, self.steps = step, cloner, list[Step]()

    def new(self, dtype: torch.dtype, *shape: Size) -> View:
        return self.cloner.dense(dtype, shape, self.step.out.buffer.device)

    def dense(self, view: View, dtype: torch.dtype) -> View:
        if view.dtype == dtype and view.is_contiguous:
            return replace(view, strides=sizes.contiguous_strides(view.shape))
        copy = self.new(dtype, *view.shape)
        self.steps.append(IDENTITY.over(view, copy, self.step.origins))
        return copy

    def one(self, dtype: torch.dtype) -> View:
        one = self.new(dtype, 1)
        self.steps.append(Lambda(Const(1, F32)).over(one, one, self.step.origins))
        return one

    def call(self, name: str, args: tuple[object, ...], then: Lambda | None = None, **kwargs: object) -> list[Step]:
        out, origins = self.step.out.select(0, 0), self.step.origins
        is_whole = out.is_contiguous and out.buffer.shape == out.shape and not then
        result = out if is_whole else self.new(out.dtype, *out.shape)
        self.steps.append(Call(f"npu.{name}.default", args, kwargs, result.buffer, origins[0], CallKind.LIBRARY))
        if result is not out:
            self.steps.append((then or IDENTITY).over(result.unsqueeze(0), self.step.out, origins))
        return self.steps


def _is_within_limits(step: Matmul) -> bool:
    """Tells whether the vendor's ops take a product of these sizes.

    The ops take one matrix, and none that is empty. Only a size that is known can be held to the longest side.
    """
    (batch, rows, depth), columns = step.a.shape, step.out.shape[2]
    sides_fit = all(sizes.known_le(1, side) and sizes.known_le(side, _LONGEST) for side in (depth, columns))
    return batch == 1 and sizes.known_le(1, rows) and sides_fit


def of_integers(step: Matmul, cloner: BufferCloner) -> list[Step] | None:
    """Returns the steps that call the vendor's op for two int8 matrices, or None if it cannot serve."""
    right = step.b.select(0, 0)
    is_plain = right.is_contiguous or right.permute([1, 0]).is_contiguous
    if not (_is_within_limits(step) and is_plain and step.a.dtype == right.dtype == torch.int8):
        return None
    steps = _Steps(step, cloner)
    left = steps.dense(step.a.select(0, 0), torch.int8)
    return steps.call("npu_quant_matmul", (left, right, steps.one(F32)), output_dtype=I32)


def weight_only(step: Matmul, weight: Weight, words: Load, formula: Formula, cloner: BufferCloner) -> list[Step] | None:
    """Returns the steps that call the vendor's op for a quantised weight, or None if it cannot serve.

    The op computes `(code + offset) * scale` in the type of x, so it takes the factors that this type holds.
    """
    dtype, (depth, columns) = step.a.dtype, step.b.shape[1:]
    if dtype == F32 or not _is_within_limits(step) or not (matrix := _codes(step, weight, words, formula)):
        return None
    factors = [value for value in (formula.zero, formula.scale) if value]
    if formula.offset or formula.codes.bias or not {*formula.rounding} <= {F32, dtype}:
        return None
    if not all(is_in(value, dtype) for value in factors):
        return None

    varies = set[int]().union(*(weight.holding(value).axes_of[value] for value in factors))
    grouping = [axis for axis in weight.axes(DEPTH) if axis <= max(varies & {*weight.axes(DEPTH)}, default=0)]
    groups = sizes.product(weight.kernel.sizes[axis] for axis in grouping)
    group = 0 if groups == 1 else sizes.divide(depth, groups)
    if not isinstance(group, int) or group % _GROUP_UNIT:
        return None
    steps, is_transposed = _Steps(step, cloner), not matrix.is_contiguous

    def factor(value: Value) -> View:
        """Gives it as [groups, n], transposed if the weight is."""
        order = [*weight.axes(COLUMNS), *grouping] if is_transposed else [*grouping, *weight.axes(COLUMNS)]
        load = stored(value)
        if not (load and load.access.dtype == dtype and (view := weight.view(load)).permute(order).is_contiguous):
            view, kernel = weight.computed(value, order, dtype, cloner)
            steps.steps.append(kernel)
        if not group:
            return replace(view, shape=(columns,), strides=(1,))
        return replace(view, shape=(groups, columns), strides=(1, groups) if is_transposed else (columns, 1))

    scale, bias, then = factor(formula.scale or Const(1, F32)) if factors else None, None, None
    if step.epilogue:
        added = step.epilogue.captured[0].expand(step.out.shape) if step.epilogue.captured else None
        if not added or added.index.axes - {2}:
            return None
        row = added.select(0, 0).select(0, 0)
        if step.epilogue == adding(step.epilogue.captured[0]):
            bias = steps.dense(row, F32 if dtype == torch.bfloat16 else dtype)
        elif step.epilogue != scaling(step.epilogue.captured[0]):
            return None
        elif dtype == torch.bfloat16:
            then = step.epilogue
        elif not scale and row.dtype == dtype:  # the sums of unscaled codes would overflow fp16
            scale = steps.dense(row, dtype)
        else:
            return None
    x, offset = steps.dense(step.a.select(0, 0), dtype), formula.zero and factor(-formula.zero)
    arguments = (x, matrix, scale or steps.one(dtype), offset, None, None, bias, group)
    return steps.call("npu_weight_quant_batchmatmul", arguments, then)


def _codes(step: Matmul, weight: Weight, words: Load, formula: Formula) -> View | None:
    """Returns the codes as the op takes them: signed, and dense along k or n, as int8 or as int32 of eight nibbles."""
    (bits, signed, shift, _), stored_as, (depth, columns) = formula.codes, weight.view(words), step.b.shape[1:]
    width = 8 * stored_as.dtype.itemsize
    address = Index(tuple(sizes.normal(width * a + b) for a, b in zip(stored_as.index.strides, shift.strides)))
    runs = [coalesce(stored_as.shape, [address], weight.axes(dim)) for dim in (DEPTH, COLUMNS)]
    dtype, together = (torch.int8, 1) if bits == 8 else (I32, _NIBBLES)
    offset = sizes.divide(sizes.normal(stored_as.offset * width + shift.offset), 8 * dtype.itemsize)
    if not signed or offset is None or [len(run) for run in runs] != [1, 1]:
        return None
    strides = tuple(address.strides[run[0][0]] for run in runs)
    if strides == (bits, sizes.normal(bits * depth)) and (length := sizes.divide(depth, together)) not in (None, 1):
        # The op sees that words are transposed only by the sizes with which their storage was made.
        is_seen = bits == 8 or (stored_as.buffer.dtype, stored_as.buffer.shape) == (I32, (columns, length))
        return View(stored_as.buffer, dtype, (length, columns), (1, length), offset) if is_seen else None
    if strides == (sizes.normal(bits * columns), bits) and (length := sizes.divide(columns, together)) not in (None, 1):
        return View(stored_as.buffer, dtype, (depth, length), (length, 1), offset)
    return None
