"""Generates attention: a tile of rows meets the keys a tile at a time, under a softmax that is rescaled as it goes.

The rows are queries, or with few queries the heads of a group, which then read their keys and values once.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from npu_inductor.codegen import templates
from npu_inductor.codegen.triton.contractions.fragments import Fragments, power_of_two, spanning
from npu_inductor.codegen.triton.contractions.template import Constants, Grid, Template, Tiles, neighbours
from npu_inductor.codegen.triton.scope import TYPES, Tile
from npu_inductor.ir import sizes as sz
from npu_inductor.ir.buffers import Buffer, View
from npu_inductor.ir.contractions import Attention
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.rewriting import BufferCloner
from npu_inductor.ir.scalar_ops import F32
from npu_inductor.ir.steps import Region
from npu_inductor.ir.values import Access, Const, Load, Position, Reduce, Value, cast, op, where
from npu_inductor.plan.triton_abi import WARPS
from npu_inductor.targets.triton import TritonTarget

# The axes of all its kernels. The outer ones end with the features of a value.
BATCH, HEAD, GROUP, QUERY, PART, FEATURE, KEY, DEPTH, QUERY_BLOCK, KEY_BLOCK = range(_RANK := 10)
ROWS, KEYS = "TILE_M", "TILE_N"
_LEAST, _MOST_ROWS, _MOST_FEATURES = 16, 64, 256
_LEAST_PART = 256  # keys
_END = sz.Symbol("end_of_keys")  # stands for a variable of the template


@dataclass(frozen=True, eq=False, kw_only=True)
class PartialAttention(Attention):
    """Attends to equal parts of the visible keys, each on its own. Both results have a last dim for the part."""


def split_keys(step: Attention, target: TritonTarget, cloner: BufferCloner) -> Region:
    """Shares the keys among idle cores and combines the parts, where that is estimated to be worth a second launch."""
    rows = _row_axis(step)
    shape = _sizes(step)
    programs = math.prod(sz.hint(shape[axis]) for axis in (BATCH, HEAD, GROUP + QUERY - rows))
    programs *= sz.ceil_div(sz.hint(shape[rows]), _MOST_ROWS)
    unit, costs = target.matrix_unit, target.costs
    parts = min(unit.cores // programs, sz.hint(shape[KEY]) // _LEAST_PART)
    if parts < 2 or step.causal:
        return (step,)
    # A core has its share of the bandwidth. Under a mask, half the keys are taken to be visible.
    read = sz.hint(step.k.numel + step.v.numel) * step.k.dtype.itemsize // (2 if step.spans or step.blocks else 1)
    alone_us = read / costs.bytes_per_s * 1e6 * unit.cores / programs
    if alone_us - alone_us / parts < 2 * costs.kernel_us:
        return (step,)

    outs = cloner.dense(F32, (*step.out.shape, parts), step.out.buffer.device, (0, 1, 2, 4, 3))
    sums = cloner.dense(F32, (*step.out.shape[:3], parts), step.out.buffer.device)
    fields = vars(replace(step, out=outs, logsumexp=sums, empty_logsumexp=-math.inf))
    return PartialAttention(**fields), *_combine(step, outs, sums)


def _combine(step: Attention, outs: View, sums: View) -> list[Kernel]:
    def access(view: View, absent: int | None = None) -> Access:
        padded = view if absent is None else view.unsqueeze(absent)
        return Access(view.buffer, view.dtype, padded.index)

    def weighing(own: Value) -> tuple[Value, Value, Value]:
        highest = Reduce("maximum", own)
        top = where(highest.eq(-math.inf), 0, highest)
        weight = op("exp", own - top)
        return top, weight, Reduce("add", weight)

    _, weight, total = weighing(Load(access(sums, 3)))
    out = Reduce("add", weight * Load(access(outs))) / where(total.eq(0), 1, total)
    kernels = [Kernel(outs.shape, 4, (Store(access(step.out, 4), cast(out, step.out.dtype)),), step.origins)]
    if step.logsumexp:
        top, _, total = weighing(Load(access(sums)))
        value = where(total.eq(0), step.empty_logsumexp, top + op("log", total))
        kernels.append(Kernel(sums.shape, 3, (Store(access(step.logsumexp, 3), value),), step.origins))
    return [kernel.simplified().predicated(step.when) for kernel in kernels]


def _sizes(step: Attention) -> tuple[sz.Size, ...]:
    (batch, _, queries, depth), (_, heads, keys, features) = step.q.shape, step.v.shape
    parts = step.out.shape[4] if isinstance(step, PartialAttention) else 1
    query_blocks = step.blocks.visible.shape[2] if step.blocks else step.spans.first.shape[2] if step.spans else 1
    key_blocks = step.blocks.visible.shape[3] if step.blocks else 1
    return batch, heads, step.group, queries, parts, features, keys, depth, query_blocks, key_blocks


def _row_axis(step: Attention) -> int:
    queries = step.q.shape[2]
    blocks_differ = step.blocks and step.blocks.visible.index.strides[1] != 0
    return GROUP if isinstance(queries, int) and queries < sz.hint(step.group) and not blocks_differ else QUERY


class _Pieces(NamedTuple):
    """The kernels of an attention, each with one store. Those that only compute a value store it to a placeholder."""

    q: Kernel
    k: Kernel
    v: Kernel
    scores: Kernel
    out: Kernel
    logsumexp: Kernel | None
    first: Kernel | None
    end: Kernel | None
    visible: Kernel | None


class AttentionTemplate(Template):
    def __init__(self, step: Attention, target: TritonTarget, autotune: bool) -> None:
        self.step, self.target, self.autotune = step, target, autotune
        self.sizes, self.rows = _sizes(step), _row_axis(step)
        # These two are literals in the source: no loop makes up for a depth that has been halved.
        self.depth, self.features = (power_of_two(self.sizes[k], _LEAST, _MOST_FEATURES) for k in (DEPTH, FEATURE))
        span = sz.normal(sum(self.sizes))
        self.held = Buffer("tile", F32, (span,), (1,), step.out.buffer.device)
        self.pieces = self._pieces()

    def _pieces(self) -> _Pieces:
        step, rows, spans, blocks = self.step, self.rows, self.step.spans, self.step.blocks
        at = [Index.axis(axis, _RANK) for axis in range(_RANK)]
        head = Index((0, step.group, 1, *[0] * (_RANK - 3)))
        placeholder = Access(self.held, F32, Index((1,) * _RANK))

        def access(view: View, *coordinates: Index) -> Access:
            return Access(view.buffer, view.dtype, view.index.substitute(coordinates, _RANK))

        def computing(value: Value) -> Kernel:
            holder = replace(self.held, dtype=value.dtype)
            store = Store(placeholder._replace(buffer=holder, dtype=value.dtype), value)
            return Kernel(self.sizes, 0, (store,), step.origins)

        def matrix(view: View, own_head: Index, dims: tuple[int, int], position: int, feature: int) -> Kernel:
            element = access(view, at[BATCH], own_head, at[position], at[feature])
            return computing(Load(spanning(element, self.sizes, dims)))

        def storing(destination: Access) -> Kernel:
            result = Load(placeholder._replace(index=Index(tuple(int(s != 0) for s in destination.index.strides))))
            return Kernel(self.sizes, 0, (Store(destination, cast(result, destination.dtype)),), step.origins)

        score = Load(placeholder) * Const(step.scale, F32)
        if modifying := step.score_kernel:
            modifying, given = modifying.over(self.sizes, 0, (at[BATCH], head, at[QUERY], at[KEY])), score
            own = [load for load in modifying.loads if load.access.buffer is step.scores.buffer]
            score = modifying.substitute(dict.fromkeys(own, given)).stores[0].value
        if step.causal:
            score = where(Position(at[KEY]) > Position(at[QUERY]), -math.inf, score)

        out = spanning(access(step.out, at[BATCH], head, at[QUERY], at[FEATURE], at[PART]), self.sizes, (rows, FEATURE))
        sums = access(step.logsumexp, at[BATCH], head, at[QUERY], at[PART]) if step.logsumexp else None
        block = (at[BATCH], head, at[QUERY_BLOCK], at[KEY_BLOCK])
        span = (at[BATCH], at[HEAD], at[QUERY_BLOCK])
        return _Pieces(
            matrix(step.q, head, (rows, DEPTH), QUERY, DEPTH).predicated(step.when),
            matrix(step.k, at[HEAD], (DEPTH, KEY), KEY, DEPTH),
            matrix(step.v, at[HEAD], (KEY, FEATURE), KEY, FEATURE),
            computing(score),
            storing(out),
            storing(spanning(sums, self.sizes, (rows, rows))) if sums else None,
            computing(Load(access(spans.first, *span))) if spans else None,
            computing(Load(access(spans.end, *span))) if spans else None,
            computing(Load(access(blocks.visible, *block))) if blocks else None,
        )

    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(kernel for kernel in self.pieces if kernel)

    def tiles(self) -> list[Tiles]:
        rows = self.sizes[self.rows]
        first = {ROWS: power_of_two(rows, _LEAST, _MOST_ROWS) if isinstance(rows, int) else _MOST_ROWS}
        keys = self.sizes[KEY]
        first[KEYS] = power_of_two(keys if isinstance(keys, int) else _LEAST_PART, _LEAST, _LEAST_PART)
        if blocks := self.step.blocks:
            first = {name: math.gcd(first[name], side) for name, side in ((ROWS, blocks.queries), (KEYS, blocks.keys))}
        while not self._fits(first) and max(first.values()) > _LEAST:
            first[KEYS if first[KEYS] >= first[ROWS] else ROWS] //= 2
        first |= {WARPS: 4} if self.target.max_warps else {}
        others = [one for one in neighbours(first) if self._fits(one)] if self.autotune else []
        return [Tiles(first, tuple(others))]

    def _fits(self, tile: Constants) -> bool:
        step, unit = self.step, self.target.matrix_unit
        shared = step.blocks or step.spans
        if self.rows == QUERY and shared and shared.queries % tile[ROWS]:
            return False
        if step.blocks and step.blocks.keys % tile[KEYS]:
            return False
        loads = sum({self.rows, KEY} <= self.pieces.scores.axes_of[load] for load in self.pieces.scores.loads)
        live = tile[ROWS] * ((2 + loads) * tile[KEYS] + 3 * self.features) * 4
        operands = tile[KEYS] * (self.depth + self.features) * step.q.dtype.itemsize
        return operands <= unit.operand_bytes and live <= unit.result_bytes

    def render(self, kernels: tuple[Kernel, ...], fragments: Fragments) -> tuple[str, Grid]:
        given = iter(kernels)
        pieces = _Pieces(*(kernel and next(given) for kernel in self.pieces))  # type: ignore[arg-type]
        step, scope, rows, dtype = self.step, fragments.scope, self.rows, self.step.q.dtype
        depth, features = str(self.depth), str(self.features)
        scope.variables[_END] = "end"

        def bounded(kernel: Kernel) -> Kernel:
            """Ends the keys where the loop over them does, so that no later one is read."""
            return replace(kernel, sizes=(*self.sizes[:KEY], _END, *self.sizes[KEY + 1 :]))

        def scalar(name: str, kernel: Kernel | None) -> str | None:
            return fragments.scalar(name, kernel, kernel.stores[0].value) if kernel else None

        def matrix(name: str, kernel: Kernel, extents: dict[int, str]) -> str:
            return fragments.operand(name, bounded(kernel), kernel.stores[0].value, extents, dtype)

        def storing(name: str, kernel: Kernel | None, extents: dict[int, str]) -> str | None:
            return fragments.epilogue(kernel, {kernel.loads[0]: name}, extents) if kernel else None

        # The heads of a group run together, since they read the same keys.
        order = (BATCH, HEAD, PART, QUERY, GROUP, FEATURE)
        extents = {rows: ROWS, FEATURE: features}
        coordinates, tiles = fragments.coordinates({axis: self.sizes[axis] for axis in order}, extents)
        steps: dict[int, int | str] = {rows: ROWS, FEATURE: self.features}
        grid = tuple((scope.size(self.sizes[axis]), steps.get(axis, 1)) for axis in order)
        text = templates.render(
            "triton/attention.py.j2",
            scope=scope,
            step=step,
            widening=fragments.widening,
            predicate=fragments.predicate(pieces.q),
            tiles=tiles,
            coordinates=coordinates,
            first_query=f"first{QUERY}" if rows == QUERY else f"i{QUERY}",
            queries_in_tile=ROWS if rows == QUERY else 1,
            keys=scope.size(self.sizes[KEY]),
            parts=self.sizes[PART],
            features=features,
            depth_tile=depth,
            long_depth=None if sz.known_le(self.sizes[DEPTH], self.depth) else scope.size(self.sizes[DEPTH]),
            load_first=scalar("begin", pieces.first),
            load_end=scalar("end", pieces.end),
            load_visible=scalar("visible", pieces.visible),
            load_q=matrix("q", pieces.q, {rows: ROWS, DEPTH: depth}),
            load_k=matrix("k", pieces.k, {DEPTH: depth, KEY: KEYS}),
            load_v=matrix("v", pieces.v, {KEY: KEYS, FEATURE: features}),
            modify=self._modify(bounded(pieces.scores), fragments),
            dot=lambda left, right, total=None: fragments.dot(left, right, dtype, total),
            element=TYPES[dtype][1],
            store_out=storing("out", pieces.out, extents),
            store_logsumexp=storing("logsumexp", pieces.logsumexp, {rows: ROWS}),
            empty_logsumexp=f"float({str(step.empty_logsumexp)!r})",
        )
        return text, grid

    def _modify(self, kernel: Kernel, fragments: Fragments) -> str:
        """Returns statements that turn `products` into `scores`, which are -inf past the end of the keys."""
        dims, scope = (self.rows, KEY), fragments.scope
        writer = fragments.writer(kernel, {self.rows: ROWS, KEY: KEYS})
        writer.tiles.update((load, Tile("products", dims)) for load in kernel.loads if load.access.buffer is self.held)
        scores = scope.broadcast(writer.padded(kernel.stores[0].value, (KEY,), -math.inf), dims)
        scope.lines.append(f"scores = {scores.text}")
        return fragments.take()
