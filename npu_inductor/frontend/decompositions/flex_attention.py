"""Spells out `flex_attention` and its backward as ATen ops on the whole matrix of scores."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from npu_inductor.frontend.dynamo import torch_api

_SCATTER = "flex_lib.zeros_and_scatter.default"  # the gradient of an index into a captured tensor


class Modifiers(NamedTuple):
    """Holds the traced `score_mod` and `mask_mod`, what each captures, and the scores that the block mask leaves."""

    score_mod: fx.GraphModule
    score_captures: Sequence[object]
    mask_mod: fx.GraphModule
    mask_captures: Sequence[object]
    shown: Tensor | None

    def visible(self, scores: Tensor) -> Tensor:
        mask = _at_each_score(lambda _, *place: self.mask_mod(*place, *self.mask_captures), scores)
        return mask if self.shown is None else mask & self.shown

    def apply(self, scores: Tensor) -> Tensor:
        changed = _at_each_score(lambda *point: self.score_mod(*point, *self.score_captures), scores)
        return torch.where(self.visible(scores), changed.to(scores.dtype), -math.inf)


def _at_each_score(function: Callable[..., object], scores: Tensor, *alike: Tensor, out_dims: Any = 0) -> Any:
    """Calls `function(score, batch, head, query, key, *elements)` at each point of the scores."""
    for dim in reversed(range(4)):
        in_dims = (0, *(0 if k == dim else None for k in range(4)), *[0] * len(alike))
        function = torch.vmap(function, in_dims, out_dims)
    return function(scores, *(torch.arange(size, device=scores.device) for size in scores.shape), *alike)


def _for_each_head(x: Tensor, q: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).repeat_interleave(q.shape[1] // x.shape[1], 1).expand(q.shape[0], -1, -1, -1)


def _scores(q: Tensor, k: Tensor, scale: float) -> Tensor:
    wide = torch.promote_types(q.dtype, torch.float32)
    return q.to(wide) @ _for_each_head(k, q, wide).mT * scale


def _softmax(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the weights, the logsumexp and the maximum of each row. A row that is all hidden has no weights."""
    peak = scores.amax(-1, keepdim=True)
    is_empty = peak == -math.inf
    weights = (scores - torch.where(is_empty, 0, peak)).exp()
    total = torch.where(is_empty, 1, weights.sum(-1, keepdim=True))
    return weights / total, (peak + total.log()).squeeze(-1), peak.squeeze(-1)


def forward(modifiers: Modifiers, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, ...]:
    """Returns the result, and the logsumexp and the maximum of each row, both to base 2."""
    weights, logsumexp, peak = _softmax(modifiers.apply(_scores(q, k, scale)))
    return weights.to(q.dtype) @ _for_each_head(v, q, q.dtype), logsumexp / math.log(2), peak / math.log(2)


def backward(
    modifiers: Modifiers,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    joint: fx.GraphModule,
    grad_out: Tensor | None,
    grad_logsumexp: Tensor | None,
) -> tuple[object, ...]:
    """Returns the gradients of q, k and v, and a tuple of those of what `score_mod` captures."""
    scores = _scores(q, k, scale)
    weights, _, _ = _softmax(modifiers.apply(scores))
    grad_out = q.new_zeros((*q.shape[:3], v.shape[3])) if grad_out is None else grad_out
    grad_weights = grad_out.to(scores.dtype) @ _for_each_head(v, q, scores.dtype).mT
    grad_weights = grad_weights - (weights * grad_weights).sum(-1, keepdim=True)
    if grad_logsumexp is not None:
        grad_weights = grad_weights + grad_logsumexp.unsqueeze(-1) / math.log(2)
    grad_scores, *grad_captures = _through_score_mod(modifiers, joint, scores, weights * grad_weights)
    grad_scores = torch.where(modifiers.visible(scores), grad_scores * scale, 0).to(q.dtype)

    def over_group(grad: Tensor, x: Tensor) -> Tensor:
        return grad.unflatten(1, (x.shape[1], q.shape[1] // x.shape[1])).sum(2).sum_to_size(x.shape)

    grad_k, grad_v = over_group(grad_scores.mT @ q, k), over_group(weights.to(q.dtype).mT @ grad_out, v)
    return grad_scores @ _for_each_head(k, q, q.dtype), grad_k, grad_v, tuple(grad_captures)


def _through_score_mod(modifiers: Modifiers, joint: fx.GraphModule, scores: Tensor, grad: Tensor) -> list[Tensor]:
    """Runs the joint graph of `score_mod`. Returns the gradient of the scores, and that of each captured value."""
    summed: set[fx.Node] = set()  # over all the scores, as vmap does with a scatter
    for node in joint.graph.nodes:
        if str(node.target) == _SCATTER or not summed.isdisjoint(node.all_input_nodes):
            summed.add(node)
    outputs: Any = joint.graph.output_node().args[0]
    wanted = [k for k in (0, *range(5, len(outputs))) if outputs[k] is not None]

    def gradients(*point: Tensor) -> tuple[Tensor, ...]:
        results = joint(*point, *modifiers.score_captures)
        return tuple(results[k] for k in wanted)

    out_dims = tuple(None if outputs[k] in summed else 0 for k in wanted)
    with _PlainScatters():
        found = dict(zip(wanted, _at_each_score(gradients, scores, grad, out_dims=out_dims) if wanted else ()))
    results = [found.get(0, torch.zeros_like(scores))]
    for k, captured in enumerate(modifiers.score_captures, 5):
        if k in found:
            results.append(found[k] if outputs[k] in summed else found[k].sum((0, 1, 2, 3)))
        else:
            results.append(torch.zeros_like(captured) if isinstance(captured, Tensor) else None)
    return results


class _PlainScatters(torch_api.TorchDispatchMode):
    def __torch_dispatch__(
        self, func: torch_api.OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if str(func) != _SCATTER:
            return func(*args, **(kwargs or {}))
        shape, indices, values = args
        return values.new_zeros(shape).index_put(tuple(indices), values, accumulate=True) if indices else values.sum()
