"""Splits a joint graph into forward and backward: what is saved, and what is computed again."""

import operator
from typing import Any

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from npu_inductor.frontend import randomness, torch_api


def partition(joint: fx.GraphModule, inputs: Any, **settings: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """By torch's minimum cut. What draws from the generator is always saved, so checkpointing keeps just the seeds."""
    for node in joint.graph.nodes:
        if "recompute" in node.meta and randomness.draws(node.target, node.args, node.kwargs):
            _save(node)
    return torch_api.min_cut(joint, inputs, **settings)


def _save(node: fx.Node) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    for user in node.users:
        if user.target is operator.getitem:
            _save(user)
