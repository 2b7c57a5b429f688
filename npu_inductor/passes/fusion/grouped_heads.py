"""Has attention read grouped heads where they lie, when the program has repeated them for each query head.

A fused attention gets the fewer heads. A batched product, as in attention that is written out, takes the rows of a
whole group against each matrix.
"""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from npu_inductor.ir import dependence, index, nodes, rewriting, sizes
from npu_inductor.ir.buffers import Buffer, View
from npu_inductor.ir.contractions import IDENTITY, Attention, Matmul
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.steps import Effect, Region, Resource, Step
from npu_inductor.ir.values import Access, Load
from npu_inductor.passes import Context
from npu_inductor.passes.select_implementation import FEW_ROWS, why_not_generated

# The library's ops that take fewer heads of keys than of queries.
_TAKE_GROUPS = ("flash_attention", "fusion_attention", "cudnn_attention")


class _Unrepeated(NamedTuple):
    view: View
    group: sizes.Size  # how often each of its entries stood in a row
    steps: Region  # that compute it, unless it is in memory already


def read_grouped_heads(program: Program, context: Context) -> Program:
    """Rewrites the readers, and leaves the repeated tensors to dead code elimination."""
    if not any(isinstance(step, Attention | Matmul) for step in nodes.all_steps(program.steps)):
        return program
    rewriter = _Rewriter(program, context)
    steps = nodes.map_regions(program.steps, rewriter.rewrite)
    steps, outputs = rewriting.rename((steps, program.outputs), rewriter.names)
    return replace(program, steps=steps, outputs=outputs)


class _Rewriter:
    def __init__(self, program: Program, context: Context) -> None:
        self.context = context
        self.writers, self.readers = dependence.writers(program), dependence.readers(program)
        self.is_barrier, self.cloner = dependence.barrier_test(program), rewriting.BufferCloner(program)
        self.names: dict[Buffer, Buffer] = {}
        self.makers: dict[Resource, tuple[Kernel, int]] = {}  # each with the time at which it ran
        self.changed: Counter[Resource] = Counter()  # the time of each last write

    def rewrite(self, region: Region) -> Region:
        self.makers, self.changed = {}, Counter()
        steps: list[Step] = []
        for time, step in enumerate(region, start=1):
            if type(step) is Attention:
                steps += self._attention(step) or [step]
            else:
                steps += (type(step) is Matmul and self._product(step)) or [step]
            if self.is_barrier(step) and not isinstance(step, nodes.Assert):
                self.makers.clear()
            for made in step.writes:
                self.changed[made] = time
            if isinstance(step, Kernel) and len(step.stores) == 1 and not (step.inner_axes or step.scatters):
                if self.writers[made := step.stores[0].access.buffer] == 1 and step.when is None:
                    self.makers[made] = step, time
        return tuple(steps)

    def _unrepeated(self, view: View, dim: int) -> _Unrepeated | None:
        """Finds that a pointwise kernel has given runs of entries along one dim the same values."""
        maker, time = self.makers.get(view.buffer, (None, 0))
        if not maker or maker.checks or any(self.changed[read] > time for read in maker.reads):
            return None
        if len(view.index.axes) < sum(size != 1 for size in view.shape):  # it is a broadcast already
            return None
        written = maker.stores[0].access
        solution = index.solve(written.index, maker.sizes, view.index, view.shape)
        if solution is None or written.dtype != view.dtype:
            return None
        domain, coordinates = solution
        moved = maker.over(domain.sizes, len(domain.sizes), coordinates)
        value, member = moved.stores[0].value, max(domain.mapping[dim].axes, default=None)
        if member is None or domain.sizes[member] == 1 or member in moved.axes_of[value]:
            return None
        group, extents = domain.sizes[member], (*domain.sizes[:member], 1, *domain.sizes[member + 1 :])
        pieces = [[axis for axis in sorted(image.axes) if axis != member] for image in domain.mapping]
        shape = tuple(sizes.product(extents[axis] for axis in axes) for axes in pieces)
        if isinstance(value, Load) and value.access.is_plain and value.access.dtype == view.dtype:
            source = value.access
            runs = [index.coalesce(extents, [source.index], axes) for axes in pieces]
            if all(len(run) < 2 for run in runs):
                strides = tuple(source.index.strides[run[0][0]] if run else old for run, old in zip(runs, view.strides))
                if all(new == 1 if old == 1 else sizes.known_le(1, new) for new, old in zip(strides, view.strides)):
                    return _Unrepeated(View(source.buffer, view.dtype, shape, strides, source.index.offset), group, ())
        if self.readers[view.buffer] > 1:  # it stays, so a second kernel would only add work
            return None
        order = sorted(range(view.rank), key=lambda k: -sizes.hint(view.strides[k]))
        fresh = self.cloner.dense(view.dtype, shape, view.buffer.device, order)
        mapping = index.split(
            [[extents[axis] for axis in sorted(image.axes)] or [1] for image in domain.mapping]
        ).mapping
        store = Store(Access(fresh.buffer, fresh.dtype, fresh.index.substitute(mapping, len(extents))), value)
        return _Unrepeated(fresh, group, (replace(moved, sizes=extents, stores=(store,)).simplified(),))

    def _attention(self, step: Attention) -> Region:
        keys, values = self._unrepeated(step.k, 1), self._unrepeated(step.v, 1)
        if not (keys and values and keys.group == values.group):
            return ()
        grouped, call = replace(step, k=keys.view, v=values.view), step.library
        if call and any(name in call.op for name in _TAKE_GROUPS) and Effect.DRAWS not in call.effects:
            args = tuple(keys.view if arg == step.k else values.view if arg == step.v else arg for arg in call.args)
            grouped = replace(grouped, library=replace(call, args=args))
        elif call:
            grouped = replace(grouped, library=None)
            option, unused = self.context.options.attention, step.writes - grouped.writes
            # With many queries the library's speed is worth more than the copies cost.
            pays = option == "kernel" or (option == "auto" and sizes.hint(step.q.shape[2]) <= FEW_ROWS)
            if (
                not pays
                or any(self.readers[made] for made in unused)
                or why_not_generated(grouped, self.context.target)
            ):
                return ()
        return *keys.steps, *values.steps, grouped

    def _product(self, step: Matmul) -> Region:
        old = step.out.buffer
        if step.prologue or step.epilogue or not step.library or not (matrices := self._unrepeated(step.b, 0)):
            return ()
        batch, group = matrices.view.shape[0], matrices.group
        rows, columns = step.a.shape[1], step.out.shape[2]
        a = step.a.unflatten(0, batch, group)
        runs, shape = index.coalesce(a.shape, [a.index], (1, 2)), (batch, sizes.normal(group * rows), columns)
        result = self.cloner.dense(step.out.dtype, shape, old.device).buffer
        if not step.out.is_contiguous:
            return ()
        steps = matrices.steps
        if len(runs) > 1:  # heads lie within a position, and this copy joins the kernel that makes the queries
            dense = self.cloner.dense(a.dtype, a.shape, a.buffer.device)
            steps, a, runs = (*steps, IDENTITY.over(a, dense, step.origins)), dense, [(2, shape[1])]
        a = replace(a, shape=(*shape[:2], a.shape[3]), strides=(a.strides[0], a.strides[runs[0][0]], a.strides[3]))
        call = replace(step.library, op="aten.bmm.default", args=(a, matrices.view), kwargs={}, results=result)
        self.names[old] = result
        return *steps, replace(step, a=a, b=matrices.view, out=result.whole, library=call)
