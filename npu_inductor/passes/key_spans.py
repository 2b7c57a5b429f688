"""Finds the keys that an attention's mask leaves visible, on the device, so that its kernel reads no others.

One captured graph then serves every position of a cache, at the cost of its filled part. Layers that share a mask
share the search, by common subexpression elimination.
"""

import functools
import math
import operator
from dataclasses import replace

import torch

from npu_inductor.ir import sizes
from npu_inductor.ir.buffers import Buffer, View
from npu_inductor.ir.contractions import Attention, KeySpans
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.rewriting import BufferCloner
from npu_inductor.ir.scalar_ops import BOOL, F32, I32
from npu_inductor.ir.steps import Region, Step
from npu_inductor.ir.values import Access, Const, Load, Op, Position, Reduce, Value, op, walk, where
from npu_inductor.passes import Context

_QUERIES = 64  # that share a span
_LEAST_KEYS = 32  # a kernel's smallest tile holds as many
_ALWAYS = Const(True, BOOL)


def find_key_spans(program: Program, context: Context) -> Program:
    if context.target.has_routines:
        return program
    cloner = BufferCloner(program)

    def bounded(step: Step) -> Region:
        if type(step) is not Attention or step.blocks or sizes.known_le(step.k.shape[2], _LEAST_KEYS):
            return (step,)
        return _with_spans(step, cloner) or (step,)

    return program.map_regions(lambda region: tuple(made for step in region for made in bounded(step)))


def _hidden(value: Value, scores: Buffer) -> Value | None:
    """Returns a condition under which a modified score is -inf whatever finite score it came from, if one is known."""

    def is_fixed(part: Value) -> bool:
        return not any(isinstance(leaf, Load) and leaf.access.buffer is scores for leaf in walk([part]))

    def either(*conditions: Value | None) -> Value | None:
        known = [condition for condition in conditions if condition is not None]
        return functools.reduce(operator.or_, known) if known else None

    match value:
        case Const(value=number):
            return _ALWAYS if number == -math.inf else None
        case Op(name="where", args=(condition, *sides)) if is_fixed(condition):
            found = zip((condition, ~condition), (_hidden(side, scores) for side in sides))
            return either(*(taken if inner is _ALWAYS else taken & inner for taken, inner in found if inner))
        case Op(name="add" | "round_f16" | "round_bf16", args=args) if not is_fixed(value):
            return either(*(_hidden(arg, scores) for arg in args))
    return value.eq(-math.inf) if is_fixed(value) else None


def _with_spans(step: Attention, cloner: BufferCloner) -> Region | None:
    """Returns a kernel for the first visible key, one for the end of them, and the attention that reads both."""
    modifying, (batch, _, queries, keys) = step.score_kernel, step.scores.shape
    if not modifying or modifying.checks or not (hidden := _hidden(modifying.stores[0].value, step.scores.buffer)):
        return None
    # A mask may also hide by the least finite number. That holds only while the query sees some other key.
    mask = step.mask
    is_soft = mask and mask.dtype in (F32, torch.bfloat16) and mask.index.axes <= {0, 3} and not step.causal
    if mask and is_soft:
        hidden = Load(Access(mask.buffer, mask.dtype, mask.index)) <= torch.finfo(mask.dtype).min
    holder = Kernel(step.scores.shape, 4, (modifying.stores[0]._replace(value=hidden),), step.origins)
    if 3 not in (varying := holder.axes_of[hidden]):
        return None

    # The axes are the batch, the key's head and a block of queries, over its group, its queries and the keys.
    blocks = sizes.apply("floordiv", queries + _QUERIES - 1, _QUERIES)
    shape = (batch, step.k.shape[1], blocks)
    full = (*shape, step.group, sizes.apply("min", queries, _QUERIES), keys)
    extents = tuple(size if source in varying else 1 for size, source in zip(full, (0, 1, 2, 1, 2, 3)))
    query, key = Index((0, 0, _QUERIES, 0, 1, 0)), Index.axis(5, 6)
    holder = holder.over(extents, 3, [Index.axis(0, 6), Index((0, step.group, 0, 1, 0, 0)), query, key])
    hidden = holder.stores[0].value
    if 2 in varying and blocks != 1 and not sizes.divide(queries, _QUERIES):
        exists = Position(query) < queries
        holder = holder.rewrite(lambda value: _only_where(exists, value))
        hidden = holder.stores[0].value | ~exists

    first: Value = Reduce("minimum", where(hidden, keys, Position(key, I32)))
    end: Value = Reduce("maximum", where(hidden, 0, Position(key, I32) + 1))
    if is_soft:
        first, end = where(first.eq(keys), 0, first), where(end.eq(0), keys, end)
    kernels, bounds = [], list[View]()
    for value in (first, end):
        view = cloner.dense(I32, extents[:3], step.out.buffer.device)
        store = Store(Access(view.buffer, I32, Index((*view.index.strides, 0, 0, 0))), value)
        kernels.append(replace(holder, stores=(store,)).simplified())
        bounds.append(View(view.buffer, I32, shape, view.index.strides))
    return *kernels, replace(step, spans=KeySpans(bounds[0], bounds[1], _QUERIES))


def _only_where(condition: Value, value: Value) -> Value:
    """Keeps a load that may vary with the query from touching memory where the condition fails."""
    if not isinstance(value, Load) or not (value.access.gathers or 4 in value.access.index.axes):
        return value
    mask = value.access.mask
    return Load(value.access._replace(mask=condition if mask is None else op("and", mask, condition)))
