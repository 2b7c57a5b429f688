"""Ops that go into graphs to work around the limits of torch's backward for `cond` and `while_loop`."""

from typing import Any

import torch

_BITS = 22  # a float32 holds a third of an int64 exactly
_MASK = (1 << _BITS) - 1


class _OwnLayout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(tensor)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(ctx.saved_tensors[0]).copy_(gradient)


def with_own_layout(tensor: torch.Tensor) -> torch.Tensor:
    """Gives a tensor's gradient the tensor's layout, since both sides of a cond must give the same."""
    result: torch.Tensor = _OwnLayout.apply(tensor)
    return result


def encoded(tensor: torch.Tensor) -> torch.Tensor:
    """Turns bools or integers into floats without loss. A cond that returns any others has no backward."""
    if tensor.dtype == torch.bool:
        return tensor.float()
    wide = tensor.long().contiguous()
    return torch.stack([wide & _MASK, (wide >> _BITS) & _MASK, wide >> 2 * _BITS]).float()


def decoded(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.bool:
        return tensor != 0
    low, middle, high = tensor.detach().long()
    return (low + (middle << _BITS) + (high << 2 * _BITS)).to(dtype)


def tied(tensor: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
    """Makes a loop's variable need a gradient from the start, or none would pass through it from trip to trip."""
    anchor = next((other for other in others if other.requires_grad), None)
    if tensor.requires_grad or anchor is None:
        return tensor
    return torch.where(torch.ones_like(tensor, dtype=torch.bool), tensor, anchor.sum().to(tensor))
