"""Lays weights out as the host's routines read them: constants while compiling, and a convolution's at each call."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from npu_inductor.ir import dependence, sizes
from npu_inductor.ir.buffers import Buffer, View
from npu_inductor.ir.contractions import CHANNELS_LAST, Convolution, Product, QuantisedMatmul
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.steps import Region, Step
from npu_inductor.ir.tools.interpreter import Interpreter
from npu_inductor.ir.values import Access, Const, Load, Value
from npu_inductor.passes import Context
from npu_inductor.passes.constant_folding import drop_unused_constants
from npu_inductor.runtime.host import huge_pages

STRIP = 16  # columns
_STRIPS_AT_ONCE = 16  # so that there is never a second whole copy of a weight


def packed_shape(depth: int, columns: int, dtype: torch.dtype) -> tuple[int, int, int, int]:
    """Returns [strips, rows, columns, interleaved rows], as `dense.h` describes them."""
    pair = 2 if dtype == torch.bfloat16 else 1
    return -(-columns // STRIP), -(-depth // pair) | 4, STRIP, pair


def pack(matrix: torch.Tensor) -> torch.Tensor:
    """Packs a matrix of [depth, columns]."""
    depth, columns = matrix.shape
    _, rows, _, pair = shape = packed_shape(depth, columns, matrix.dtype)
    packed = huge_pages.advise(matrix.new_empty(shape))
    for strips, part in zip(packed.split(_STRIPS_AT_ONCE), matrix.split(_STRIPS_AT_ONCE * STRIP, 1)):
        padded = F.pad(part, (0, len(strips) * STRIP - part.shape[1], 0, rows * pair - depth))
        strips.copy_(padded.reshape(rows, pair, len(strips), STRIP).permute(2, 0, 3, 1))
    return packed


def pack_convolution(weight: torch.Tensor) -> torch.Tensor:
    """Packs a convolution's weight as a matrix with a column for each output channel."""
    return pack(weight.permute(2, 3, 1, 0).flatten(0, 2))


def pack_weights(program: Program, context: Context) -> Program:
    if not context.target.has_routines:
        return program
    constants = dict(program.constants)
    fixed = constants.keys() - dependence.written(program.steps)
    packed: dict[object, View] = {}

    def with_packed(step: Step) -> Region:
        if not isinstance(step, Product) or isinstance(step, QuantisedMatmul):
            return (step,)
        weight, name = step.b, f"{step.b.buffer.name}_packed{len(packed)}"
        is_known = weight.buffer in fixed and not sizes.symbols((*weight.shape, *weight.strides, weight.offset))
        is_float = weight.dtype.is_floating_point  # integers need only run along k
        if (
            is_known
            and (isinstance(step, Convolution) or weight.shape[0] == 1)
            and (is_float or weight.strides[1] != 1)
        ):
            if weight not in packed:
                value = Interpreter(constants).view(weight)
                if isinstance(step, Convolution):
                    value = pack_convolution(value)
                else:
                    value = pack(value[0]) if is_float else value.mT.contiguous().mT
                packed[weight] = Buffer(name, value.dtype, tuple(value.shape), value.stride(), value.device).whole
                constants[packed[weight].buffer] = value
            return (replace(step, b=packed[weight], packed=is_float),)
        if isinstance(step, Convolution):
            packed[step], kernels = _pack_at_each_call(step, name)
            return (*kernels, replace(step, b=packed[step], packed=True))
        return (step,)

    program = program.map_regions(lambda region: tuple(new for old in region for new in with_packed(old)))
    return drop_unused_constants(replace(program, constants=constants))


def _pack_at_each_call(step: Convolution, name: str) -> tuple[View, list[Kernel]]:
    weight, kernels = step.b.permute(CHANNELS_LAST), []
    columns, height, width, channels = map(int, weight.shape)
    shape = packed_shape(height * width * channels, columns, torch.float32)
    packed = Buffer(name, torch.float32, shape, sizes.contiguous_strides(shape), weight.buffer.device).whole
    strips = packed.select(3, 0).permute([0, 2, 1]).unflatten(2, height, width * channels).unflatten(3, width, channels)

    def write(view: View, value: Value) -> None:
        store = Store(Access(view.buffer, view.dtype, view.index), value)
        kernels.append(Kernel(view.shape, view.rank, (store,), step.origins[:1]).simplified())

    whole, rest = divmod(columns, STRIP)
    if rest:
        write(strips.narrow(0, whole, 1), Const(0, torch.float32))
    for first, count, length in ((0, whole, STRIP), (whole, 1, rest)):
        if count and length:
            source = weight.narrow(0, first * STRIP, count * length).unflatten(0, count, length)
            destination = strips.narrow(0, first, count).narrow(1, 0, length)
            write(destination, Load(Access(source.buffer, source.dtype, source.index)))
    return packed, kernels
