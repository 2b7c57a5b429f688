"""Schedules the maps that gather along their rows from the same places in each, as resizing and padding do."""

from dataclasses import dataclass

from npu_inductor.codegen.cpp.forms import Body, Declarator, Form, OuterLoops
from npu_inductor.codegen.cpp.schedules.nest import NestBuilder
from npu_inductor.ir import sizes
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.values import Load, Position, Value, cast, op, walk
from npu_inductor.passes.extents import ample

_TABLE_BYTES = 32 << 10  # of a strip, roughly, so that they stay in the first cache
_LEAST_ROWS = 4  # that repay a table
_MOST_TABLES = 24  # they lie on the stack


@dataclass
class ColumnGather(Form):
    template = "column_gather"
    nest: OuterLoops
    strip: int  # the most columns in one
    strips: str
    overlaps: bool  # whether a row may end in a whole vector that repeats some columns
    tables: list[Declarator]
    tabulate: list[str]
    body: Body


def column_gather(builder: NestBuilder) -> Form | None:
    """Schedules a map, if it has a gather whose places along the vector axis are the same in every row."""
    kernel, axis, text = builder.kernel, builder.axis, builder.text
    rows = [k for k in range(kernel.rank) if k != axis]
    if axis is None or ample(builder.points(rows)) < _LEAST_ROWS:
        return None
    by_column = {value for value in text.vectors if kernel.axes_of[value] == {axis}}
    gathers = [
        load
        for load in kernel.loads
        if load not in by_column and load.access.mask is None and (places := text.lane_places(load.access))
        if all(value in by_column for value, _ in places.gathers)
    ]
    wanted, values, tabulated = {store.value for store in kernel.stores}, list[Value](), list[Value]()
    for value in (value for value in reversed(kernel.values) if value in wanted):
        values.insert(0, value)
        if value in by_column:
            tabulated.insert(0, value)
        else:
            wanted.update(arg for arg in value.args if value not in gathers or arg not in by_column)
    shuffles = dict.fromkeys(filter(None, (text.lane_places(load.access) for load in gathers)))
    if not gathers or len(shuffles) + len(tabulated) > _MOST_TABLES:
        return None

    roots = [*tabulated, *(value for places in shuffles for value, _ in places.gathers)]
    tables, tabulate, place = list[Declarator](), text.define(walk(roots)), "[u64({} - left + W - 1) / W]"

    def table(kind: str, entry: str) -> str:
        tables.append(Declarator(kind, f"table{len(tables)}"))
        tabulate.append(f"{tables[-1].name}{place.format(text.variable(axis))} = {entry};")
        return tables[-1].name + place

    text.provided = {value: table(text.vector_type(value), text.name(value)).format for value in tabulated}
    text.shuffles = {
        each: table("Shuffle", f"shuffle_of({text.offsets(each)}, lanes.mask())").format for each in shuffles
    }
    nest = builder.nest(rows, None, non_temporal=True)
    strip = max(_TABLE_BYTES // (8 * len(tables)) // 64 * 64, 256)
    strips = f"(({text.size(kernel.sizes[axis])} + {strip - 1}) / {strip})"
    body = builder.body(values, (), lambda step: step.stores(kernel.stores), interleaves=False)
    is_one_strip = sizes.known_le(builder.lanes, kernel.sizes[axis]) and sizes.known_le(kernel.sizes[axis], strip)
    overlaps = is_one_strip and builder.loop(axis).ragged and kernel.writes.isdisjoint(kernel.reads)
    return ColumnGather(nest._replace(units=f"{strips} * {nest.rows}"), strip, strips, overlaps, tables, tabulate, body)


def with_short_rows_joined(kernel: Kernel, lanes: int) -> Kernel:
    """Joins a map's last two axes where the last would leave most lanes idle. Some loads then become gathers."""
    if kernel.inner_axes or kernel.scatters or kernel.rank < 3:
        return kernel
    *outer, length, short = kernel.sizes
    both, rank = {kernel.rank - 2, kernel.rank - 1}, kernel.rank
    if not (sizes.known_le(short, lanes // 2) and sizes.is_static(short) and sizes.known_le(16, sizes.product(outer))):
        return kernel

    def is_joined(index: Index) -> bool:
        return index.strides[-2] == sizes.normal(index.strides[-1] * short)

    def is_near(load: Load) -> bool:
        access = load.access
        moving = [(value, step) for value, step in access.gathers if kernel.axes_of[value] & both]
        if is_joined(access.index) and not moving:
            return access.index.strides[-1] in (0, 1)
        steps = [
            (access.index.strides[-1], 1),
            *((step, 2 * short) for _, step in (*moving, (0, access.index.strides[-2]))),
        ]
        is_small = all(sizes.is_static(step) and abs(step) <= most for step, most in steps)
        return is_small and access.mask is None and all(kernel.axes_of[value] <= both for value, _ in moving)

    stored = all(store.access.index.strides[-2:] == (short, 1) for store in kernel.stores)
    if not (stored and all(map(is_near, kernel.loads))):
        return kernel
    column = Position(Index.axis(rank - 1, rank))
    parts = op("floordiv", column, short), op("mod", column, short)

    def without_both(index: Index) -> Index:
        return Index((*index.strides[:-2], 0, 0), index.offset)

    def by_column(value: Value) -> Value:
        if isinstance(value, Load) and not is_joined(index := (access := value.access).index):
            steps = tuple((part, step) for part, step in zip(parts, index.strides[-2:]) if step != 0)
            return Load(access._replace(index=without_both(index), gathers=access.gathers + steps))
        if isinstance(value, Position) and not is_joined(index := value.index):
            total = Position(without_both(index)) + parts[0] * index.strides[-2] + parts[1] * index.strides[-1]
            return cast(total, value.dtype)
        return value

    mapping = [
        *(Index.axis(k, rank - 1) for k in range(rank - 2)),
        Index.constant(0, rank - 1),
        Index.axis(rank - 2, rank - 1),
    ]
    return kernel.rewrite(by_column).over((*outer, sizes.normal(length * short)), rank - 1, mapping)
