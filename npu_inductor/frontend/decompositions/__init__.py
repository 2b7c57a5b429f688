"""Rewrites ops as other ops that can be compiled.

They are decomposed while lowering, not while tracing: the graph keeps eager's strides and the user's op names, and an
op whose parts cannot all be compiled runs eagerly as a whole. `WHILE_TRACING` has the exceptions.
"""

import functools
import math
from collections.abc import Callable

import torch

from npu_inductor.frontend.decompositions import out_dtype, result_strides, rng, vendor
from npu_inductor.frontend.dynamo import torch_api
from npu_inductor.frontend.dynamo.torch_api import Decomposition, OpOverload, OpOverloadPacket
from npu_inductor.options import Options
from npu_inductor.targets.eager import rules_on

aten = torch.ops.aten

_OURS: dict[OpOverload | OpOverloadPacket, Decomposition] = dict(rng.DECOMPOSITIONS.items())
# torch's decompositions of these differ from eager: in the signs of zeros, or in where an absolute offset counts from.
_REFUSED = (aten.grid_sampler_2d, aten.as_strided_scatter)


def decomposition(*ops: OpOverload | OpOverloadPacket) -> Callable[[Decomposition], Decomposition]:
    """Registers a decomposition, which takes the place of torch's. It may return NotImplemented."""

    def register(function: Decomposition) -> Decomposition:
        _OURS.update(dict.fromkeys(ops, function))
        return function

    return register


def find(op: OpOverload) -> Decomposition | None:
    if op.overloadpacket in _REFUSED:
        return None
    if ours := _OURS.get(op) or _OURS.get(op.overloadpacket):
        return ours
    # torch's own for random ops would draw other numbers than eager, and torchair replaces some with stubs.
    return None if torch.Tag.nondeterministic_seeded in op.tags else torch_api.decomposition(op)


@decomposition(aten.detach_copy.default)
def _detach_copy(x: torch.Tensor) -> object:
    return x.clone()


def _view_copy(view: OpOverload, *args: object, **kwargs: object) -> object:
    """Copies a view. The body of a scan that has a backward holds these ops in place of its views."""
    parts = view(*args, **kwargs)
    copy = functools.partial(torch.clone, memory_format=torch.contiguous_format)
    return copy(parts) if isinstance(parts, torch.Tensor) else [*map(copy, parts)]


for _copying, _view in (
    (aten.select_copy.int, aten.select.int),
    (aten.slice_copy.Tensor, aten.slice.Tensor),
    (aten.split_copy.Tensor, aten.split.Tensor),
    (aten._reshape_alias_copy.default, aten._reshape_alias.default),
):
    _OURS[_copying] = functools.partial(_view_copy, _view)


@decomposition(aten.embedding_dense_backward.default)
def _embedding_backward(grad: torch.Tensor, rows: torch.Tensor, count: int, padding: int, by_frequency: bool) -> object:
    if by_frequency:
        return NotImplemented
    rows = rows.reshape(-1)
    grad = grad.reshape(rows.shape[0], grad.shape[-1])
    if padding >= 0:
        grad = grad.masked_fill((rows == padding)[:, None], 0)
    return grad.new_zeros(count, grad.shape[1]).index_add(0, rows, grad)


@decomposition(aten.repeat_interleave.Tensor)
def _repeat_interleave(counts: torch.Tensor, *, output_size: int | None = None) -> object:
    """Searches the running counts for each place. Only a size that is given keeps the host from waiting for them."""
    if output_size is None or counts.dim() != 1 or counts.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    is_valid = (counts >= 0).all() & (counts.sum() == output_size)
    aten._assert_async.msg(is_valid, "the repeats of repeat_interleave are negative, or do not add up to output_size")
    places = torch.arange(output_size, device=counts.device)
    return torch.searchsorted(counts.cumsum(0), places, right=True).to(counts.dtype)


@decomposition(aten.addr.default)
def _addr(base: torch.Tensor, x: torch.Tensor, y: torch.Tensor, *, beta: float = 1, alpha: float = 1) -> object:
    """Scales `x` first, as eager does: with an alpha of 0, a product that would overflow is still 0."""
    if not (base.is_floating_point() and base.dtype == x.dtype == y.dtype and x.dim() == y.dim() == 1):
        theirs = torch_api.decomposition(aten.addr.default)
        return theirs(base, x, y, beta=beta, alpha=alpha) if theirs else NotImplemented
    product = (_rounded(alpha, x) * x)[:, None] * y
    return product if beta == 0 else _rounded(beta, base) * base.expand(product.shape) + product


def _reduced(losses: torch.Tensor, reduction: int) -> torch.Tensor:
    return (torch.clone, torch.mean, torch.sum)[reduction](losses)


def _rounded(number: float, like: torch.Tensor) -> torch.Tensor:
    return torch.scalar_tensor(number, dtype=like.dtype, device=like.device)


# Eager rounds after each step of these losses, where torch's decompositions work in fp32.
@decomposition(aten.mse_loss.default)
def _mse(x: torch.Tensor, target: torch.Tensor, reduction: int = 1) -> torch.Tensor:
    error = x - target
    return _reduced(error * error, reduction)


@decomposition(aten.mse_loss_backward.default)
def _mse_backward(grad: torch.Tensor, x: torch.Tensor, target: torch.Tensor, reduction: int) -> torch.Tensor:
    error = x - target
    return _rounded(2 / torch.sym_max(x.numel(), 1) if reduction == 1 else 2, error) * error * grad


@decomposition(aten.huber_loss.default)
def _huber(x: torch.Tensor, target: torch.Tensor, reduction: int = 1, delta: float = 1.0) -> object:
    dtype = torch.result_type(x, target)
    wide = torch.float32 if dtype == torch.float16 and torch.__version__ >= "2.10" else dtype
    size = (x.to(wide) - target.to(wide)).abs()
    bend = _rounded(delta, size)
    losses = torch.where(size < bend, 0.5 * size * size, bend * (size - 0.5 * bend))
    return _reduced(losses.to(dtype), reduction) if delta > 0 else NotImplemented


@decomposition(aten.smooth_l1_loss.default)
def _smooth_l1(x: torch.Tensor, target: torch.Tensor, reduction: int = 1, beta: float = 1.0) -> object:
    dtype = torch.result_type(x, target)
    wide = torch.float32 if dtype == torch.bfloat16 else dtype
    size = (x.to(wide) - target.to(wide)).abs()
    bend = _rounded(beta, size)
    losses = torch.where(size < bend, 0.5 * size * size / bend, size - 0.5 * bend)
    return _reduced(losses.to(dtype), reduction) if beta >= 0 else NotImplemented


@decomposition(aten.soft_margin_loss.default)
def _soft_margin(x: torch.Tensor, target: torch.Tensor, reduction: int = 1) -> torch.Tensor:
    return _reduced((-x * target).to(x.dtype).exp().log1p(), reduction)


@decomposition(aten.soft_margin_loss_backward.default)
def _soft_margin_backward(grad: torch.Tensor, x: torch.Tensor, target: torch.Tensor, reduction: int) -> torch.Tensor:
    odds = (-target * x).exp()
    scale = -1 / torch.sym_max(x.numel(), 1) if reduction == 1 else -1
    return (target * odds).to(x.dtype) * scale / (odds + 1) * grad


@decomposition(aten.max_unpool2d.default, aten.max_unpool3d.default)
def _max_unpool(x: torch.Tensor, places: torch.Tensor, size: list[int], *geometry: object) -> object:
    """Scatters plane by plane. torch's decomposition lets a bad index spill over, and forgets channels last."""
    lead = x.dim() - len(size)
    if lead not in (1, 2) or places.shape != x.shape or places.dtype != torch.int64:
        return NotImplemented
    planes = x.new_zeros(*x.shape[:lead], math.prod(size)).scatter(lead, places.flatten(lead), x.flatten(lead))
    keeps_format = len(size) == 2 and rules_on(x.device).unpools_channels_last
    layout = torch_api.suggest_memory_format(x) if keeps_format else torch.contiguous_format
    return planes.unflatten(lead, size).clone(memory_format=layout)


def _unique_along(
    unique: Callable[[torch.Tensor], tuple[torch.Tensor, ...]], x: torch.Tensor, dim: int | None
) -> object:
    """Works with that dim outermost and leaves the result so, as eager does."""
    if not dim or not x.dim():
        return NotImplemented
    values, *rest = unique(x.movedim(dim, 0))
    return values.movedim(0, dim), *rest


def _unique_consecutive(x: torch.Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None) -> object:
    return _unique_along(lambda rows: aten.unique_consecutive(rows, inverse, counts, 0), x, dim)


def _unique_dim(x: torch.Tensor, dim: int, *options: bool) -> object:
    return _unique_along(lambda rows: aten.unique_dim(rows, 0, *options), x, dim)


def _mixed_soft_margin(x: torch.Tensor, target: torch.Tensor, reduction: int = 1) -> object:
    """Keeps the type of `x` as eager does, where tracing would promote."""
    return NotImplemented if x.dtype == target.dtype else _soft_margin(x, target, reduction)


def _into_broadcast(op: OpOverload, base: torch.Tensor, *args: object, **kwargs: object) -> object:
    """Makes a broadcast base contiguous, or tracing would take the result to be broadcast too."""
    repeats = any(isinstance(stride, int) and stride == 0 for stride in base.stride())
    return op(base.contiguous(), *args, **kwargs) if repeats and not base.is_contiguous() else NotImplemented


_VIEW_SCATTERS = (aten.select_scatter, aten.slice_scatter, aten.diagonal_scatter, aten.as_strided_scatter)
# Random ops, and ops for whose results tracing would predict other strides or shapes than eager's.
_EARLY: dict[OpOverload, Decomposition] = {
    **rng.DECOMPOSITIONS,
    aten.max_unpool2d.default: _max_unpool,
    aten.unique_consecutive.default: _unique_consecutive,
    aten.unique_dim.default: _unique_dim,
    aten.soft_margin_loss.default: _mixed_soft_margin,
    **{op.default: functools.partial(_into_broadcast, op.default) for op in _VIEW_SCATTERS},
}
WHILE_TRACING = result_strides.corrected(_EARLY)


def while_tracing(options: Options) -> dict[OpOverload, Decomposition]:
    """Returns the table that AOTAutograd traces with."""
    return rng.for_options(WHILE_TRACING, options) | vendor.while_tracing(options) | out_dtype.WHILE_TRACING


def _wide_range(op: OpOverload, *args: object, **kwargs: object) -> object:
    """Decomposes a range only in fp32 or fp64. Eager rounds the step, and each multiple of it, to a narrower type."""
    is_wide = (kwargs.get("dtype") or torch.get_default_dtype()) in (torch.float32, torch.float64)
    return theirs(*args, **kwargs) if is_wide and (theirs := torch_api.decomposition(op)) else NotImplemented


for _packet in (aten.linspace, aten.logspace):
    for _op in (getattr(_packet, name) for name in _packet.overloads()):
        _OURS[_op] = functools.partial(_wide_range, _op)
