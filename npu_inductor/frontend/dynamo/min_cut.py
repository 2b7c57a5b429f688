"""Splits a joint graph into forward and backward: what is saved, and what is computed again."""

import math
import operator
from typing import Any, cast

import torch
from torch import fx
from torch._functorch import config as functorch_config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import CheckpointPolicy

from npu_inductor.frontend import higher_order_ops
from npu_inductor.frontend.decompositions import rng_ops
from npu_inductor.frontend.dynamo import torch_api
from npu_inductor.frontend.lower import host_floats, tensors

aten = torch.ops.aten
_RANGE_OPS = (aten.arange.default, aten.add.Tensor, aten.mul.Tensor, aten._to_copy.default, aten.unsqueeze.default)


def partition(joint: fx.GraphModule, inputs: object, **settings: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Partitions by torch's minimum cut. A draw is always saved, so checkpointing keeps just the seeds."""
    checkpointed = {node.name for node in joint.graph.nodes if "recompute" in node.meta}
    for node in joint.graph.nodes:
        _canonicalize_view(node)
        if node.target is aten._log_softmax.default and aten.nll_loss_forward.default in (u.target for u in node.users):
            _save_only_statistics(node)
        if node.target is aten._unsafe_index_put.default:
            node.update_arg(1, fx.map_arg(node.args[1], _copy_range))
        if node.target is aten._conj.default:  # saved, it would be a view that kernels cannot read
            for each in (node, *(user for user in node.users if user.target is aten.clone.default)):
                _recompute(each)
        if node.target is aten.flip.default and all(higher_order_ops.find(user.target) for user in node.users):
            _recompute(node)  # a loop reads its rows from the end at no cost
        if rng_ops.draws(node.target, node.args, node.kwargs):
            if "recompute" in node.meta:
                _save(node)
        elif "recompute" in node.meta and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            node.target = _Untagged(node.target)
    for node in host_floats.from_sizes(joint.graph):  # saved, it would be a tensor that the host knows nothing of
        _recompute(node)
    # torch's CSE takes two draws for one, 0.0 for -0.0, and two results for one.
    with functorch_config.patch(cse=False):
        forward, backward = min_cut_rematerialization_partition(joint, inputs, **settings)
    for module in (forward, backward):
        for node in module.graph.nodes:
            node.target = node.target.op if isinstance(node.target, _Untagged) else node.target
    _draw_once(forward, backward, settings["num_fwd_outputs"])
    repeated = {node.name for node in forward.graph.nodes} - checkpointed
    for node in backward.graph.nodes:
        if node.name in repeated:
            node.meta = {**node.meta, torch_api.NOT_IN_EAGER: True}
    for module in (forward, backward):
        module.recompile()
    forward.meta["trains"] = backward.meta["trains"] = True
    return forward, backward


class _Untagged:
    """Stands in for an op that is tagged as random but draws nothing, as attention without dropout does.

    The cut would otherwise save and restore the generator's state around it.
    """

    def __init__(self, op: torch_api.OpOverload) -> None:
        self.op, self.__name__ = op, op.__name__

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.op(*args, **kwargs)


def _draw_once(forward: fx.GraphModule, backward: fx.GraphModule, user_outputs: int) -> None:
    """Saves the results of the random ops that stand in both graphs. Under a memory budget the cut repeats any op."""
    drawn = {node.name: node for node in forward.graph.nodes if rng_ops.draws(node.target, node.args, node.kwargs)}
    output = forward.graph.output_node()
    for repeated in [node for node in backward.graph.nodes if node.name in drawn and node.op == "call_function"]:
        original = drawn[repeated.name]
        for part in [repeated] if isinstance(repeated.meta["val"], torch.Tensor) else list(repeated.users):
            with forward.graph.inserting_before(output):
                saved = original if part is repeated else forward.graph.node_copy(part, lambda node: drawn[node.name])
            # The forward returns saved tensors and then ints, and the backward takes them the other way round.
            results = cast(tuple[fx.Node, ...], output.args[0])
            place = user_outputs if isinstance(part.meta["val"], torch.Tensor) else len(results)
            output.args = ((*results[:place], saved, *results[place:]),)
            placeholders = backward.graph.find_nodes(op="placeholder")
            first = next(node for node in placeholders if isinstance(node.meta.get("val"), torch.Tensor))
            with backward.graph.inserting_before(first):
                given = backward.graph.placeholder(f"saved_{part.name}")
            given.meta["val"] = part.meta["val"]
            part.replace_all_uses_with(given)
            backward.graph.erase_node(part)
        if not repeated._erased:
            backward.graph.erase_node(repeated)


def _save_only_statistics(node: fx.Node) -> None:
    """Decomposes a log-softmax so that two numbers a row are saved, and no matrix the size of the logits."""
    x, dim, _ = cast(tuple[fx.Node, int, bool], node.args)
    result = node.meta["val"]
    if not (result.ndim and torch_api.is_known(result.shape[dim] > 0)):
        return _recompute(node)

    def call(op: torch_api.OpOverload, *args: fx.node.Argument, **kwargs: fx.node.Argument) -> fx.Node:
        with node.graph.inserting_before(node):
            made = node.graph.call_function(op, args, kwargs)
        with torch_api.faking([result]):
            made.meta = {**node.meta, "val": op(*fx.map_arg(args, lambda given: given.meta["val"]), **kwargs)}
        made.meta.pop("tensor_meta", None)
        made.meta[torch_api.NOT_IN_EAGER] = True
        _recompute(made)
        return made

    wide = torch.promote_types(result.dtype, torch.float32)
    x = call(aten._to_copy.default, x, dtype=wide, memory_format=torch.contiguous_format)
    shifted = call(aten.sub.Tensor, x, top := call(aten.amax.default, x, [dim], True))
    spread = call(aten.log.default, call(aten.sum.dim_IntList, call(aten.exp.default, shifted), [dim], True))
    _save(top)
    _save(spread)
    node.target, node.args = aten._to_copy.default, (call(aten.sub.Tensor, shifted, spread),)
    node.kwargs = {"dtype": result.dtype}
    _recompute(node)


def _recompute(node: fx.Node) -> None:
    node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=math.inf)


def _canonicalize_view(node: fx.Node) -> None:
    """Rewrites a view as Inductor's decompositions do. The cut would save whatever precedes any other form."""
    if node.target is aten.detach.default:
        node.target = aten.alias.default
    elif node.target is aten.transpose.int and tensors.is_plain(node.meta["val"]) and (rank := node.meta["val"].ndim):
        base, first, second = cast(tuple[fx.Node, int, int], node.args)
        order = list(range(rank))
        order[first], order[second] = order[second], order[first]
        node.target, node.args = aten.permute.default, (base, order)


def _copy_range(node: fx.Node) -> fx.Node:
    """Copies the ops that compute an index from sizes alone, so that the backward's lowering sees what it holds."""
    operands = [given for given in node.all_input_nodes if isinstance(given.meta.get("val"), torch.Tensor)]
    if node.target not in _RANGE_OPS:
        return node
    copies = {operand: _copy_range(operand) for operand in operands}
    if any(copy is operand for operand, copy in copies.items()):
        return node
    with node.graph.inserting_before(node):
        return node.graph.node_copy(node, lambda given: copies.get(given, given))


def _save(node: fx.Node) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    for user in node.users:
        if user.target is operator.getitem:
            _save(user)
