"""Writes calls of the routines in `dense.h`, each with its epilogue, as kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from npu_inductor.codegen.cpp import quantised
from npu_inductor.codegen.cpp.forms import Body, Form
from npu_inductor.codegen.cpp.scalars import literal
from npu_inductor.codegen.cpp.schedules.nest import NestBuilder
from npu_inductor.codegen.cpp.statements import Statements
from npu_inductor.ir import sizes
from npu_inductor.ir.buffers import Buffer, View
from npu_inductor.ir.contractions import (
    CHANNELS_LAST,
    Attention,
    AttentionBackward,
    Contraction,
    Convolution,
    GroupedMatmul,
    Matmul,
    Product,
    QuantisedMatmul,
)
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.scalar_ops import F32
from npu_inductor.ir.values import Access, Fault, Load, walk


class Routine(NamedTuple):
    function: str
    problem: str  # the struct that describes a call
    file: str
    users: tuple[str, ...] = ()  # the torch functions that may come down to it
    calls: tuple[str, ...] = ()  # the files of other routines that it needs

    @property
    def instance(self) -> str:
        """Gives the line that makes its file define the function, if that is a template."""
        line = f"namespace npu {{ template void {self.function}(Context&, const {self.problem}&); }}\n"
        return line if self.function.endswith(">") else ""


ROUTINES: dict[type[Contraction], Routine] = {
    Matmul: Routine("npu_matmul", "Matmul", "matmul.cpp", ("linear", "addmm", "mm", "bmm")),
    GroupedMatmul: Routine("npu_grouped_matmul", "GroupedMatmul", "grouped_matmul.cpp", calls=("matmul.cpp",)),
    Convolution: Routine("npu_convolution", "Convolution", "convolution.cpp", ("conv1d", "conv2d")),
    Attention: Routine(
        "npu_attention", "Attention", "attention.cpp", ("scaled_dot_product_attention", "flex_attention")
    ),
    AttentionBackward: Routine("npu_attention_backward", "Attention", "attention.cpp"),
}
_ELEMENTS = {torch.float32: "Element::kF32", torch.bfloat16: "Element::kBF16", torch.float16: "Element::kF16"}
_ELEMENTS |= {torch.int8: "Element::kI8", torch.uint8: "Element::kU8"}
_IN_TILE = "tile + (m - top) * ld + ({} - left)"


def routine_of(step: Contraction) -> Routine:
    if isinstance(step, QuantisedMatmul):
        variant = quantised.variant(step)
        calls = ("integer_matmul.cpp",) * (variant == "Code::kI8, Formula::kCode")
        return Routine(f"npu_quantised_matmul<{variant}>", "QuantisedMatmul", "quantised_matmul.cpp", calls=calls)
    if isinstance(step, Matmul) and not step.a.dtype.is_floating_point:
        return Routine("npu_integer_matmul", "IntegerMatmul", "integer_matmul.cpp")
    return ROUTINES[type(step)]


def _braced(*fields: str) -> str:
    return f"{{{', '.join(fields)}}}"


class Epilogue(NamedTuple):
    rows: str
    coordinates: list[str]
    body: Body
    element: str = "const f32"  # of the tile


@dataclass
class RoutineCall(Form):
    template = "routine_call"
    routine: Routine
    problem: list[str]
    epilogue: Epilogue | None
    gradients: str | None


class CallWriter:
    """Writes the kernel that calls a routine. After `form`, `text` knows its parameters."""

    def __init__(self, step: Contraction, lanes: int, fault_code: Callable[[Fault], int]) -> None:
        self.step, self.lanes = step, lanes
        consumer = step.consumer if isinstance(step, Product) else None
        if isinstance(step, Attention) and not step.mask:
            consumer = step.score_kernel
        self.text = Statements(consumer or Kernel((), 0, ()), consumer.rank - 1 if consumer else None, fault_code)
        self.text.written = frozenset(buffer for buffer in step.writes if isinstance(buffer, Buffer))

    def form(self) -> Form:
        step, epilogue, gradients = self.step, None, None
        if isinstance(step, Attention):
            if isinstance(step, AttentionBackward):
                gradients = ", ".join(map(self._heads, (step.grad, *step.gradients)))
            epilogue, problem = self._score_mod(step), self._attention(step)
        elif isinstance(step, GroupedMatmul):
            problem = self._grouped(step)
        else:
            assert isinstance(step, Product)
            epilogue = self._epilogue(step)
            problem = self._convolution(step) if isinstance(step, Convolution) else self._matmul(step)
        return RoutineCall(routine_of(step), problem, epilogue, gradients)

    def _sizes(self, *values: sizes.Scalar) -> str:
        return ", ".join(map(self.text.size, values))

    def _pointer(self, view: View) -> str:
        return self.text.address(Access(view.buffer, view.dtype, Index((), view.offset)))

    def _matmul(self, step: Product) -> list[str]:
        a = step.a
        return [
            f"{_ELEMENTS[a.dtype]}, {self._sizes(*step.out.shape, a.shape[2])}",
            f"{self._pointer(a)}, {self._sizes(*a.strides)}",
            *(self._quantised(step) if isinstance(step, QuantisedMatmul) else [self._right(step)]),
            self._destination(step),
        ]

    def _right(self, step: Product) -> str:
        return f"{self._pointer(step.b)}, {self._sizes(*(0, 0, 0, 1) if step.packed else (*step.b.strides, 0))}"

    def _quantised(self, step: QuantisedMatmul) -> list[str]:
        words = step.b
        lines = [f"{self._pointer(words)}, {self._sizes(words.index.strides[0] * words.dtype.itemsize)}"]
        for first, digits in quantised.bit_axes(step):
            lines.append(_braced(str(first), _braced(*(_braced(self._sizes(*digit)) for digit in digits))))
        lines.append(str(step.codes.bias))
        for view in (step.zero, step.scale, step.offset):
            layout = view and (self._pointer(view), _ELEMENTS[view.dtype], self._sizes(*quantised.groups(step, view)))
            lines.append(_braced(*layout or ()))
        return [*lines, _braced(*(_ELEMENTS[dtype] for dtype in quantised.rounding(step)))]

    def _grouped(self, step: GroupedMatmul) -> list[str]:
        a, out, groups = step.a, step.out, step.groups
        return [
            f"GroupedMatmul::k{step.grouping.name.title()}, {_ELEMENTS[a.dtype]}, {_ELEMENTS[out.dtype]}",
            self._sizes(*groups.shape, *out.shape[1:], a.shape[2]),
            *(f"{self._pointer(view)}, {self._sizes(*view.strides)}" for view in (a, step.b, out, groups)),
            f"{int(groups.dtype == torch.int64)}, {self.text.faults.setdefault(step.fault, 'fault')}",
        ]

    def _convolution(self, step: Convolution) -> list[str]:
        x, out = step.a.permute(CHANNELS_LAST), step.out.permute(CHANNELS_LAST)
        return [
            self._sizes(*x.shape, *out.shape[1:]),
            self._sizes(*step.window, *step.stride, *step.padding, *step.dilation),
            f"{self._pointer(x)}, {self._sizes(*x.strides[:3])}",
            f"Convolution::{'kDirect' if step.groups == 1 else 'kDepthwise'}, {self._pointer(step.b)}",
            self._destination(step),
        ]

    def _destination(self, step: Product) -> str:
        kernel, product = step.consumer, step.out
        if kernel is None:
            return f"nullptr, {self._pointer(product)}, {{{{{self._pointer(product)}, 4}}}}"
        in_order = sizes.contiguous_strides(kernel.sizes)
        streams = [
            a for a in kernel.accesses if a.is_plain and a.index.strides == in_order and a.buffer is not product.buffer
        ]
        starts = [View(a.buffer, a.dtype, (), (), a.index.offset) for a in streams[:2]]
        touched = ", ".join(f"{{{self._pointer(view)}, {view.dtype.itemsize}}}" for view in starts)
        return f"through<decltype(finish)>, &finish, {{{touched}}}"

    def _heads(self, view: View | None) -> str:
        return "{}" if view is None else f"{{(void*)({self._pointer(view)}), {self._sizes(*view.strides[:3])}}}"

    def _attention(self, step: Attention) -> list[str]:
        q, k, mask, blocks = step.q, step.k, step.mask, step.blocks
        shape = (blocks.visible.strides[3], blocks.queries, blocks.keys) if blocks else ()
        return [
            f"{_ELEMENTS[q.dtype]}, {self._sizes(*q.shape[:2], k.shape[1], q.shape[2], k.shape[2], q.shape[3])}",
            *map(self._heads, (q, k, step.v, step.out, step.logsumexp, mask)),
            f"{self._sizes(mask.strides[3] if mask else 0)}, {_ELEMENTS[(mask or q).dtype]}",
            f"{int(step.causal)}, f64({self.text.size(step.scale)}), {literal(step.empty_logsumexp, F32)}",
            self._sizes(step.v.shape[3]),
            f"{{{self._heads(blocks.visible)}, {self._sizes(*shape)}}}" if blocks else "{}",
            "through<decltype(finish), f32>, &finish" if step.score_mod and not mask else "nullptr, nullptr",
        ]

    def _score_mod(self, step: Attention) -> Epilogue | None:
        if step.mask or not (kernel := step.score_kernel):
            return None
        (access, result, _), text = kernel.stores[0], self.text
        text.provided[Load(access)] = f"load({_IN_TILE})".format
        text.vectors.update(value for value in kernel.values if Load(access) in walk([value]))  # even of one key

        def store(inner: Statements) -> list[str]:
            return [f"store({_IN_TILE.format(inner.variable(3))}, {inner.operand(result, True)});"]

        body = NestBuilder(text, self.lanes).body(kernel.values, (), store)
        return Epilogue(text.size(kernel.sizes[2]), text.coordinates(range(3)), body, "f32")

    def _epilogue(self, step: Product) -> Epilogue | None:
        if not (kernel := step.consumer):
            return None
        product, axis = step.matrix, kernel.rank - 1
        (load,) = (load for load in kernel.loads if load.access.buffer is product.buffer)
        as_stored = "" if product.dtype.is_floating_point else "(const i32*)"
        self.text.provided[load] = f"load({as_stored}{_IN_TILE})".format
        body = NestBuilder(self.text, self.lanes).whole_body()
        return Epilogue(self.text.size(product.shape[1]), self.text.coordinates(range(axis)), body)
