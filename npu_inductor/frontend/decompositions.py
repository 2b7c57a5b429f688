"""Ops that are compiled as other ops.

They are decomposed while lowering, not while tracing: the graph keeps eager's strides and the user's op names, and an op
whose parts cannot all be compiled runs eagerly as a whole.
"""

from collections.abc import Callable
from typing import Any

import torch

from npu_inductor.frontend import randomness, torch_api

aten = torch.ops.aten

_OURS: dict[Any, Callable[..., Any]] = dict(randomness.DECOMPOSITIONS)


def decomposition(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a decomposition, which takes the place of torch's. It may return NotImplemented."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _OURS.update(dict.fromkeys(ops, function))
        return function

    return register


def find(op: Any) -> Callable[..., Any] | None:
    if ours := _OURS.get(op) or _OURS.get(op.overloadpacket):
        return ours
    # torch's own for random ops would draw other numbers than eager, and torchair replaces some with stubs.
    return None if torch.Tag.nondeterministic_seeded in op.tags else torch_api.decomposition(op)


@decomposition(aten.embedding_dense_backward.default)
def _embedding_backward(grad: torch.Tensor, rows: torch.Tensor, count: int, padding: int, by_frequency: bool) -> Any:
    if by_frequency:
        return NotImplemented
    rows = rows.reshape(-1)
    grad = grad.reshape(rows.shape[0], grad.shape[-1])
    if padding >= 0:
        grad = grad.masked_fill((rows == padding)[:, None], 0)
    return grad.new_zeros(count, grad.shape[1]).index_add(0, rows, grad)
