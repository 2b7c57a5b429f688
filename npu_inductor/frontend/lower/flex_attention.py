"""Lowers `flex_attention` to an `Attention` step, and its backward to plain kernels and matmuls.

`score_mod` and `mask_mod` are lowered as ops on the whole matrix of scores. Those kernels are then inlined into one
scalar function, so the matrix is never stored.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from npu_inductor.frontend.decompositions import flex_attention as plain
from npu_inductor.frontend.dynamo import torch_api
from npu_inductor.frontend.lower import tensors
from npu_inductor.frontend.lower.builder import Builder
from npu_inductor.frontend.lower.symbols import SymbolScope
from npu_inductor.frontend.lower.tensors import Application
from npu_inductor.ir import nodes, sizes
from npu_inductor.ir.buffers import View
from npu_inductor.ir.contractions import Attention, Blocks, Lambda
from npu_inductor.ir.scalar_ops import BOOL, F32, I32
from npu_inductor.ir.values import Parameter, Reduce, op
from npu_inductor.passes.fusion.scalar_functions import as_function
from npu_inductor.passes.select_implementation import has_routine
from npu_inductor.plan.reasons import Reason, Unsupported

_NO_BLOCKS = 1 << 30  # the block size of a call with no block mask
_STRIP = 16  # what the sides of `Blocks` are multiples of


class Follower(Protocol):
    """Declares what is asked of the dispatcher."""

    b: Builder
    scope: SymbolScope

    def follow(self, call: Application) -> Any: ...

    def as_new_tensors(self, call: Application, parts: object) -> Any: ...


class _Call:
    """Reads the arguments that the op and its backward share: q, k and v first, and the same five from `start` on."""

    def __init__(self, dispatcher: Follower, call: Application, score_mod: int, start: int) -> None:
        self.dispatcher, self.b, self.call, self.score_mod, self.start = (
            dispatcher,
            dispatcher.b,
            call,
            score_mod,
            start,
        )
        if any(isinstance(part, Tensor) and not tensors.is_plain(part) for part in tensors.leaves(call.traced_args)):
            raise Unsupported(Reason.DTYPE)
        self.q, self.k, self.v = call.args[:3]
        self.shape = (*self.q.shape[:3], self.k.shape[2])
        self.scale = call.args[start + 1]

    def block_mask(self) -> Blocks | None:
        """Turns the lists of blocks to visit into a flag for each block. Its sides may be of any length."""
        b, (batch, heads, queries, keys) = self.b, self.shape
        traced: Any = self.call.traced_args[self.start]
        rows, columns = map(int, traced[-3:-1])  # which guards a symbolic size
        given = self.call.args[self.start]
        lists = [(counts, listed) for counts, listed in (given[2:4], given[4:6]) if counts]
        if rows == columns == _NO_BLOCKS:
            return None
        # One that does not broadcast says nothing certain. Eager goes by `mask_mod` alone.
        if any(x.rank != 3 or x.shape[0] not in (1, batch) or x.shape[1] not in (1, heads) for x, _ in lists):
            return None
        down, across = (sizes.apply("floordiv", n + side - 1, side) for n, side in ((queries, rows), (keys, columns)))
        shape = (*lists[0][0].shape[:2], down, across)
        visible = None
        for counts, listed in lists:
            for held in dict.fromkeys((counts.shape[2], listed.shape[2])):
                if not sizes.known_le(down, held):
                    message = "the block mask has too few rows for the queries"
                    b.steps.append(nodes.Assert(sizes.apply("le", down, held), message, b.origin))
            counts, listed = (view.narrow(2, 0, down).unsqueeze(3) for view in (counts, listed))
            before, visible = visible, b.new(BOOL, shape)
            with b.loop((*shape, listed.shape[4]), [4]) as at:
                is_listed = at.position((4, 1), dtype=I32) < at.read(counts.unsqueeze(4), I32)
                found = Reduce("or", is_listed & at.read(listed, I32).eq(at.position((3, 1), dtype=I32)))
                at.store(visible.unsqueeze(4), found | at.load(before.unsqueeze(4)) if before else found)
        assert visible
        return Blocks(visible.expand((batch, heads, down, across)), rows, columns)

    def shown(self, blocks: Blocks | None) -> View | None:
        """Spreads the flags of the blocks over the scores."""
        if blocks is None:
            return None
        visible, out = blocks.visible, self.b.new(BOOL, self.shape)
        with self.b.loop(self.shape) as at:
            sides = ((2, blocks.queries), (3, blocks.keys))
            gathers = [(op("floordiv", at.position((dim, 1)), side), visible.strides[dim]) for dim, side in sides]
            at.store(out, at.load(visible.narrow(2, 0, 1).narrow(3, 0, 1), gathers))
        return out

    def follow(self, function: Callable[..., object], shown: View | None, *positions: int) -> Any:
        """Lowers `function(modifiers, q, k, v, scale, ...)`, with the op's arguments at these positions last."""
        call, start = self.call, self.start
        q, k = call.traced_args[:2]
        assert isinstance(q, Tensor) and isinstance(k, Tensor)
        with torch_api.faking([q]):
            traced_shown = shown and q.new_empty((*q.shape[:3], k.shape[2]), dtype=BOOL)

        def run(shown: Tensor | None, *args: Any) -> object:
            modifiers = plain.Modifiers(args[self.score_mod], args[start + 3], args[start][-1], args[start + 4], shown)
            return function(modifiers, *args[:3], args[start + 1], *(args[position] for position in positions))

        given = call._replace(op=run, args=(shown, *call.args), traced_args=(traced_shown, *call.traced_args))
        return self.dispatcher.follow(given)

    def score_function(self, shown: View | None) -> Lambda | None:
        """Joins `score_mod` and `mask_mod` into one function of the score, if they work on each score alone."""

        def modify(modifiers: plain.Modifiers, q: Tensor, k: Tensor, *_: object) -> tuple[Tensor, Tensor]:
            scores = q.new_empty((*q.shape[:3], k.shape[2]), dtype=F32)
            return scores, modifiers.apply(scores)

        scores, result = self.follow(modify, shown)
        if found := as_function(self.b.steps, scores, result):
            function, self.b.steps[:] = found
            return function
        return None


def forward(dispatcher: Follower, call: Application) -> object:
    flex, b = _Call(dispatcher, call, score_mod=3, start=4), dispatcher.b
    blocks = flex.block_mask()
    if not _needs_maxima(b.path[-1]) and b.options.attention != "library":
        with b.region() as steps:
            results = _fused(flex, blocks)
        if results:
            b.steps += steps
            return results
    return dispatcher.as_new_tensors(call, flex.follow(plain.forward, flex.shown(blocks)))


def _needs_maxima(node: torch.fx.Node) -> bool:
    return any(user.target is not operator.getitem or (user.args[1] == 2 and user.users) for user in node.users)


def _fused(flex: _Call, blocks: Blocks | None) -> Sequence[View | None] | None:
    b, (traced_out, traced_logsumexp, _) = flex.b, flex.call.traced
    if not (flex.q.dtype == flex.k.dtype == flex.v.dtype and all(map(b.is_usable, (flex.q, flex.k, flex.v)))):
        return None
    q, k, v = (x if x.strides[3] == 1 else b.copy(b.new(x.dtype, x.shape), x) for x in (flex.q, flex.k, flex.v))
    k, v = (x.expand((q.shape[0], *x.shape[1:])) for x in (k, v))
    out = b.like(tensors.layout(flex.dispatcher.scope, traced_out))
    natural = b.new(F32, q.shape[:3])
    skipped = blocks if blocks and blocks.queries % _STRIP == blocks.keys % _STRIP == 0 else None
    with b.region() as steps:
        score_mod = flex.score_function(None if skipped else flex.shown(blocks))
    step = Attention(q=q, k=k, v=v, out=out, logsumexp=natural, scale=flex.scale, causal=False, origins=(b.origin,))
    step = replace(step, score_mod=score_mod, blocks=skipped, empty_logsumexp=-math.inf)
    if score_mod is None or not has_routine(step, b.target):
        return None
    b.steps += [*steps, replace(step, score_mod=None) if isinstance(score_mod.result, Parameter) else step]
    logsumexp = b.new(traced_logsumexp.dtype, natural.shape)
    with b.loop(natural.shape) as at:
        at.store(logsumexp, at.load(natural) / math.log(2))
    return out, logsumexp, None


def backward(dispatcher: Follower, call: Application) -> object:
    flex = _Call(dispatcher, call, score_mod=7, start=9)
    joint, grad_out, grad_logsumexp = 8, 5, 6
    parts = flex.follow(plain.backward, flex.shown(flex.block_mask()), joint, grad_out, grad_logsumexp)
    return dispatcher.as_new_tensors(call, parts)


LOWERINGS = {"higher_order.flex_attention": forward, "higher_order.flex_attention_backward": backward}
