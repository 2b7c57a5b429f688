"""Splits a joint graph into forward and backward: what is saved, and what is computed again."""

import operator
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from npu_inductor.frontend import randomness, tensors, torch_api

aten = torch.ops.aten


def partition(joint: fx.GraphModule, inputs: Any, **settings: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """By torch's minimum cut. What draws from the generator is always saved, so checkpointing keeps just the seeds."""
    for node in joint.graph.nodes:
        _respell(node)
        if "recompute" in node.meta and randomness.draws(node.target, node.args, node.kwargs):
            _save(node)
    return torch_api.min_cut(joint, inputs, **settings)


def _respell(node: fx.Node) -> None:
    """The cut knows views only as Inductor's decompositions spell them, and would save whatever precedes any other."""
    if node.target is aten.detach.default:
        node.target = aten.alias.default
    elif node.target is aten.transpose.int and tensors.is_plain(node.meta["val"]) and (rank := node.meta["val"].ndim):
        base, first, second = node.args
        order = list(range(rank))
        order[first], order[second] = order[second], order[first]  # type: ignore[call-overload]
        node.target, node.args = aten.permute.default, (base, order)


def _save(node: fx.Node) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    for user in node.users:
        if user.target is operator.getitem:
            _save(user)
