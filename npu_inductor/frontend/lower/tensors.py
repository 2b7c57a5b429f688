"""Converts traced values to IR values: decides which tensors kernels can use, and how each is laid out."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from npu_inductor.frontend.dynamo import torch_api
from npu_inductor.frontend.lower.builder import Builder, Layout
from npu_inductor.frontend.lower.symbols import SymbolScope
from npu_inductor.ir import nodes, sizes
from npu_inductor.ir.buffers import Buffer, Opaque, View
from npu_inductor.ir.scalar_ops import STORAGE
from npu_inductor.plan.reasons import Unsupported

_Holder = TypeVar("_Holder")


class Application(NamedTuple):
    """Holds one op and its arguments, each as lowered and as traced, with its traced result."""

    op: Callable[..., object]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    traced_args: tuple[object, ...]
    traced_kwargs: dict[str, object]
    traced: Any

    @property
    def operands(self) -> list[object]:
        return leaves((self.args, self.kwargs))

    @property
    def views(self) -> list[View]:
        return [operand for operand in self.operands if isinstance(operand, View)]

    @property
    def traced_results(self) -> list[torch.Tensor]:
        return [part for part in leaves(self.traced) if isinstance(part, torch.Tensor)]


def map_nest(change: Callable[..., object], nest: object, *others: Any) -> Any:
    """Applies a function to the leaves of lists, tuples and dicts of the same form."""
    if isinstance(nest, dict):
        return {key: map_nest(change, value, *(other[key] for other in others)) for key, value in nest.items()}
    if isinstance(nest, list | tuple) and not isinstance(nest, Layout):
        return tuple(map_nest(change, *parts) for parts in zip(nest, *others))
    return change(nest, *others)


def leaves(nest: object) -> list[Any]:
    found: list[Any] = []
    map_nest(found.append, nest)
    return found


def is_plain(value: object) -> bool:
    """Tells whether it is a tensor whose elements a kernel can address. A complex one is addressed as pairs."""
    return (
        isinstance(value, torch.Tensor)
        and (value.dtype in STORAGE or value.dtype in (torch.complex64, torch.complex128))
        and value.layout == torch.strided
        and not (value.is_neg() or value.is_conj() or value.is_nested or value.device.type == "meta")
    )


def layout(scope: SymbolScope, traced: torch.Tensor) -> Layout:
    shape, strides = (tuple(map(scope.convert, values)) for values in (traced.shape, traced.stride()))
    return Layout(traced.dtype, shape, strides, traced.device)


def bind_sizes(scope: SymbolScope, tensors: list[tuple[torch.Tensor, Buffer | Opaque]]) -> list[nodes.Binding]:
    """Gives each unknown symbol in these tensors' layouts a place to be read from at run time."""
    bindings = []
    sources: tuple[nodes.Source, ...] = ("size", "stride")
    found = [
        (value, holder, source, dim)
        for traced, holder in tensors
        for source, values in zip(sources, (traced.shape, traced.stride() if is_plain(traced) else ()))
        for dim, value in enumerate(values)
        if scope.unbound(value) and not torch_api.is_nested_int(value)
    ]
    # Bare symbols first: the others are usually made of them.
    for value, holder, source, dim in sorted(found, key=lambda item: not torch_api.expression(item[0]).is_Symbol):
        if scope.unbound(value) and scope.bind(value, symbol := scope.fresh(value, is_size=True)):
            bindings.append(nodes.Binding(symbol, holder, source, dim))
    return bindings


def receive(b: Builder, scope: SymbolScope, traced: object) -> tuple[Any, list[nodes.Binding]]:
    """Makes holders for values that come from outside: a nest of buffers, symbols, opaque values and None."""
    tensors: list[tuple[torch.Tensor, Buffer | Opaque]] = []

    def hold(value: object) -> nodes.Resource | None:
        if value is None:
            return None
        if isinstance(value, (*torch_api.SYMBOLIC, int, float)):
            scope.bind(value, symbol := scope.fresh(value))
            return symbol
        holder = b.opaque()
        if isinstance(value, torch.Tensor):
            tensors.append((value, holder))
        return holder

    holders = map_nest(hold, traced)
    bindings = bind_sizes(scope, tensors)
    buffers: dict[object, Buffer] = {}
    for value, holder in tensors:
        if is_plain(value):
            with contextlib.suppress(Unsupported):  # its sizes cannot be expressed, so it stays opaque
                buffers[holder] = b.buffer(layout(scope, value))
    bindings = [binding._replace(tensor=buffers.get(binding.tensor, binding.tensor)) for binding in bindings]
    return map_nest(lambda holder: buffers.get(holder, holder), holders), bindings


def as_value(holder: _Holder) -> _Holder | View:
    return holder.whole if isinstance(holder, Buffer) else holder


def constant(b: Builder, value: Any) -> View | Opaque:
    holder: Buffer | Opaque = b.opaque()
    if is_plain(value):
        holder = b.buffer(Layout(value.dtype, tuple(value.shape), value.stride(), value.device))
    b.constants[holder] = value
    return holder.whole if isinstance(holder, Buffer) else holder


def restride(b: Builder, scope: SymbolScope, value: _Holder, traced: torch.Tensor) -> _Holder | View:
    """Returns the value with the strides that eager gives it. Inside a program it may have others."""
    if not isinstance(value, View):
        return value
    wanted = layout(scope, traced)
    source: View = value
    if wanted.describes(value):
        return View(value.buffer, value.dtype, value.shape, wanted.strides, value.offset)
    whole = target = b.new(value.dtype, value.shape, wanted.strides)
    if b.named and value in b.named:
        b.reference_values[whole.buffer] = b.named[value]._replace(view=whole)
    for dim, stride in enumerate(wanted.strides):
        if stride == 0:
            target, source = (view.narrow(dim, 0, sizes.apply("min", view.shape[dim], 1)) for view in (target, source))
    b.copy(target, source)
    return whole
