"""Lowers view ops. They emit nothing: the traced result says where in the operand's buffer it lies."""

from collections.abc import Sequence
from typing import cast

import torch

from npu_inductor.frontend.dynamo import torch_api
from npu_inductor.frontend.lower import tensors
from npu_inductor.frontend.lower.builder import Builder, Gathers, Loop
from npu_inductor.frontend.lower.symbols import SymbolScope
from npu_inductor.frontend.lower.tensors import Application
from npu_inductor.ir import nodes, sizes
from npu_inductor.ir.buffers import View
from npu_inductor.ir.sizes import Size, apply, normal
from npu_inductor.ir.values import Value
from npu_inductor.plan.reasons import Reason, Unsupported

aten = torch.ops.aten
# Their schemas do not say that they are views.
_UNMARKED = (aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)


def may_be_view(op: object) -> bool:
    return (
        isinstance(op, torch_api.OpOverload) and (op.is_view or op in _UNMARKED) and op.namespace in ("aten", "prims")
    )


def is_view(call: Application) -> bool:
    if not (isinstance(op := call.op, torch_api.OpOverload) and may_be_view(op)):
        return False
    base = cast(torch.Tensor, call.traced_args[0])
    # Some, such as `reshape` and `to`, only may be views.
    certain = op in _UNMARKED or torch_api.decomposition(op) != op.decompose
    return certain or all(part.untyped_storage() is base.untyped_storage() for part in call.traced_results)


def lower(b: Builder, scope: SymbolScope, call: Application) -> object:
    op, args, kwargs, traced_base = call.op, call.args, call.kwargs, cast(torch.Tensor, call.traced_args[0])
    base = tensors.restride(b, scope, args[0], traced_base)
    if op is aten.select.int and not sizes.is_static(args[2]):
        if not is_gathered(b, base, *args[1:]):
            return selected(b, base, *args[1:])
        out = b.like(base.select(args[1] % base.rank, 0))
        with b.loop(out.shape) as at:
            at.store(out, at.load(*located(at, base, *args[1:])[:2]))
        return out
    traced = cast(torch.Tensor, call.traced)
    if op is aten.slice.Tensor and any(map(scope.unbound, (*traced.shape, traced.storage_offset()))):
        view = sliced(base, *args[1:], **kwargs)
        for traced_size, size in zip(traced.shape, view.shape):
            scope.bind(traced_size, size)
        return view
    if op is aten.as_strided.default:
        b.reads_storage |= base.buffer in b.inputs
        return _as_strided(b, scope, base, traced_base, *args[1:], **kwargs)

    def place(part: torch.Tensor) -> View:
        dtype, shape, strides, _ = tensors.layout(scope, part)
        start, base_start = (torch_api.expression(t.storage_offset()) * t.dtype.itemsize for t in (part, traced_base))
        offset = sizes.divide(
            normal(scope.convert(start - base_start) + base.offset * base.dtype.itemsize), dtype.itemsize
        )
        if offset is None:
            raise Unsupported(Reason.ARGUMENTS, "a bit cast at an unaligned offset")
        return View(base.buffer, dtype, shape, strides, offset)

    return tensors.map_nest(place, traced)


def is_gathered(b: Builder, base: View, dim: int, position: Size) -> bool:
    """Tells whether a kernel is to find a selected row, since the host would have to wait for its position.

    The row is then a copy, so this is for a side or a trip, whose results are never views.
    """
    is_on_device = b.target.launch_bound and not sizes.symbols([position]).isdisjoint(b.sources)
    is_plain = b.is_usable(base) and not base.dtype.is_complex and sizes.known_le(1, base.shape[dim])
    return is_on_device and is_plain and len(b.path) > 1


def located(at: Loop, base: View, dim: int, position: Size) -> tuple[View, Gathers, Value]:
    """Returns the view, gathers and validity that address a selected row."""
    row, valid = at.index(at.read(position, torch.int64), base.shape[dim], wrap=True)
    return base.select(dim % base.rank, 0), [(row, base.strides[dim])], valid


def selected(b: Builder, base: View, dim: int, position: Size) -> View:
    dim %= base.rank
    size = base.shape[dim]
    if sizes.known_le(position, -1):
        position += size
    elif not sizes.known_le(0, position):
        position = apply("where", apply("lt", position, 0), position + size, position)
    if not (sizes.known_le(0, position) and sizes.known_le(position, size - 1)):
        inside = apply("and", apply("ge", position, 0), apply("lt", position, size))
        b.steps.append(nodes.Assert(inside, "index out of range in select", b.origin))
    return base.select(dim, position)


def sliced(base: View, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1, length: Size = None) -> View:
    """Slices as Python does. Pass `length` where it is known."""
    dim %= base.rank
    size = base.shape[dim]

    def clamp(bound: Size, least: Size) -> Size:
        wrapped = apply("where", apply("lt", bound, 0), bound + size, bound)
        return apply("min", apply("max", bound if sizes.known_le(0, bound) else wrapped, least), size)

    start = 0 if start is None else clamp(start, 0)
    if length is None:
        length = apply("floordiv", (size if end is None else clamp(end, start)) - start + step - 1, step)
    return base.narrow(dim, start, length, step)


def _as_strided(
    b: Builder,
    scope: SymbolScope,
    base: View,
    traced_base: torch.Tensor,
    size: Sequence[Size],
    stride: Sequence[Size],
    storage_offset: Size = None,
) -> View:
    offset = base.offset
    if storage_offset is not None and base.buffer in b.inputs:
        # The offset counts from the start of the storage, and no guard fixes where in it an input begins.
        if base.dtype != base.buffer.dtype:
            raise Unsupported(Reason.ARGUMENTS, "as_strided of a bit cast")
        start = b.symbol(int, 0, hint=0)
        b.bindings.append(nodes.Binding(start, base.buffer, "storage_offset"))
        offset = storage_offset - start
    elif storage_offset is not None:
        offset += storage_offset - scope.convert(traced_base.storage_offset())
    view = View(base.buffer, base.dtype, tuple(size), tuple(stride), normal(offset))
    extent = view.index.extent(view.shape)
    if base.buffer not in b.inputs and 0 not in view.shape and extent and base.dtype == base.buffer.dtype:
        if sizes.known_le(extent[0], -1) or sizes.known_le(base.buffer.span, extent[1]):
            raise Unsupported(Reason.ARGUMENTS, "it reaches outside its operand")
    return view
