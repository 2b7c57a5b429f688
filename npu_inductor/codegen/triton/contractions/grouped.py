"""Generates grouped matmuls. Each is a product over (group, row, column, depth), within bounds that it loads."""

from dataclasses import replace

from npu_inductor.codegen import templates
from npu_inductor.codegen.triton.contractions import matmul
from npu_inductor.codegen.triton.contractions.fragments import Fragments, spanning
from npu_inductor.codegen.triton.contractions.matmul import COLUMNS, DEPTH, ROWS
from npu_inductor.codegen.triton.contractions.template import Grid, Template, Tiles
from npu_inductor.codegen.triton.scope import TYPES
from npu_inductor.ir import sizes as sz
from npu_inductor.ir.buffers import View
from npu_inductor.ir.contractions import IDENTITY, GroupedMatmul, Grouping
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.scalar_ops import I32
from npu_inductor.ir.values import Access, Checked, Const, Load, Reduce, Value, cast, walk
from npu_inductor.passes.extents import at_most
from npu_inductor.passes.select_implementation import FEW_ROWS
from npu_inductor.targets.triton import TritonTarget

_GROUP, _M, _N = range(3)
# Variables of the template: the group's number, where it begins and ends, and how deep its product is.
_VARIABLES = _NUMBER, _BEGIN, _END, _DEPTH = [sz.Symbol(name, lower=0) for name in ("number", "begin", "end", "depth")]


class GroupedTemplate(Template):
    def __init__(self, step: GroupedMatmul, target: TritonTarget, autotune: bool) -> None:
        self.step, self.target, self.autotune = step, target, autotune
        depths, pieces, depth = matmul.depth_axes(step.b, 3)
        self.sizes = extents = (*step.groups.shape, *step.out.shape[1:], *depths)
        rank, number = len(extents), Const(_NUMBER, I32)
        group, row, column, k = *(Index.axis(axis, rank) for axis in (_GROUP, _M, _N)), rank - 1

        def access(view: View, *coordinates: Index) -> Access:
            return Access(view.buffer, view.dtype, view.index.substitute(coordinates, rank))

        def picked(load: Value, matrix: Value) -> Value:
            if not isinstance(load, Load) or (stride := load.access.index.strides[_GROUP]) == 0:
                return load
            within = load.access.index._replace(strides=(0, *load.access.index.strides[1:]))
            return Load(load.access._replace(index=within, gathers=((matrix, stride),)))

        self.group: Value = Load(access(step.groups, group))
        if step.grouping is Grouping.ROWS:
            self.group = picked(self.group, number)
            extents = (1, *extents[1:])  # the groups share one result
        left, at = Load(spanning(access(step.a, group, row, depth), self.sizes, (_M, k))), (group, *pieces, column)
        right: Value = Load(spanning(access(step.b, *at), self.sizes, (k, _N)))
        right = cast((step.prologue or IDENTITY).at(right, step.b.shape, at, rank), step.a.dtype)
        if step.grouping is not Grouping.DEPTH:
            matrix, new = self.group if step.grouping is Grouping.CHOICES else number, dict[Value, Value]()
            for value in walk([right]):
                new[value] = picked(value.rebuild([new[arg] for arg in value.args]), matrix)
            right = new[right]
        total, result = (
            Reduce("add", left * right),
            spanning(access(step.out, group, row, column), self.sizes, (_M, _N)),
        )
        if step.out.shape[0] == 1:
            result = result._replace(index=result.index._replace(strides=(1, *result.index.strides[1:])))
        store = Store(result, cast(total, step.out.dtype))
        self.kernel = Kernel(extents, 3, (store,), step.origins).predicated(step.when)

    def kernels(self) -> tuple[Kernel, ...]:
        return (self.kernel,)

    def tiles(self) -> list[Tiles]:
        """Fits the tile to the rows of a typical group. Where their number varies, few get a tile of their own."""
        groups, rows = self.sizes[:2]
        sharing = groups if self.step.grouping is Grouping.ROWS else 1
        typical = min(sz.hint(rows), sz.ceil_div(2 * sz.hint(rows), sz.hint(sharing)))
        if isinstance(rows, int):
            return [self._tiles(typical)]
        few = self._tiles(FEW_ROWS)._replace(serves=at_most(rows, sz.normal(FEW_ROWS * sharing)))
        return [few, self._tiles(max(typical, self.target.matrix_unit.rows // 2))]

    def _tiles(self, rows: int) -> Tiles:
        busy = replace(self.kernel, sizes=(self.step.busy_groups, rows, *self.sizes[_N:]))
        return matmul.tiles_for([busy], rows, self.step.a.dtype, self.target, self.autotune)

    def render(self, kernels: tuple[Kernel, ...], fragments: Fragments) -> tuple[str, Grid]:
        (kernel,), scope, grouping = kernels, fragments.scope, self.step.grouping
        groups, rows, columns, *loops, depth = self.sizes
        predicate, bound = fragments.predicate(kernel), ""
        scope.variables.update((symbol, symbol.name) for symbol in _VARIABLES)
        if grouping is Grouping.ROWS:
            bound = self._end(kernel, rows, fragments)
            kernel = replace(kernel, sizes=(groups, _END, columns, *loops, _DEPTH))
        elif grouping is Grouping.DEPTH:
            bound = self._end(kernel, depth, fragments)
            kernel = replace(kernel, sizes=(groups, rows, columns, _END))
        product = matmul.product_text(kernel, self.step.a.dtype, fragments)
        if grouping is Grouping.DEPTH:
            product = product._replace(loops=[f"start in range(begin, end, {DEPTH})"])
        across, down = (_tiles(size, scope.constants[name]) for size, name in ((columns, COLUMNS), (rows, ROWS)))
        tiles = down * groups
        if grouping is Grouping.ROWS:  # every program walks all the groups, so there are no more than run at once
            tiles = sz.apply("min", down + groups, rows)
        most = self.target.matrix_unit.cores * self.target.programs_per_core
        programs = scope.size(sz.apply("min", sz.normal(tiles * across), most))
        text = templates.render(
            "triton/grouped_matmul.py.j2",
            scope=scope,
            predicate=predicate,
            product=product,
            bound=bound,
            cuts_rows=grouping is Grouping.ROWS,
            widening=fragments.widening,
            index_type=TYPES[scope.index_type][1],
            column_tiles=fragments.count(columns, COLUMNS),
            **{name: scope.size(size) for name, size in (("groups", groups), ("rows", rows), ("depth", depth))},
        )
        return text, ((programs, 1),)

    def _end(self, kernel: Kernel, limit: sz.Size, fragments: Fragments) -> str:
        """Returns statements that load and check `end`."""
        scope, dtype = fragments.scope, self.group.dtype
        begin = Const(_BEGIN, dtype)
        holds: Value = (self.group >= begin) & (self.group <= limit)
        end = Checked(self.group, holds, begin, self.step.fault)
        scope.checks = True
        writer = fragments.writer(replace(kernel, stores=(kernel.stores[0]._replace(value=end),), when=None), {})
        tile = writer.evaluate(end)
        scope.lines.append(f"end = {tile.text}.to({TYPES[scope.index_type][1]})")
        return fragments.take()


def _tiles(size: sz.Size, extent: int) -> sz.Size:
    return sz.apply("floordiv", size + extent - 1, extent)
