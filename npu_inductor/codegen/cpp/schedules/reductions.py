"""Schedules reductions and scans: by rows when they run along the vector axis, and by columns when across it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from npu_inductor.codegen.cpp.forms import AxisLoop, Body, Condition, Form, OuterLoops
from npu_inductor.codegen.cpp.schedules.nest import LIGHT, MANY_POINTS, NestBuilder, all_of, cost, exceeds_l2
from npu_inductor.codegen.cpp.statements import Statements
from npu_inductor.ir import sizes, sweeps
from npu_inductor.ir.scalar_ops import F32
from npu_inductor.ir.values import Load, Reduce, Scan, Value
from npu_inductor.passes.extents import ample

# An fp32 accumulator takes this many terms at most; longer sums are kept in fp64.
_SHORT_SUM = 128
_MOST_SHARES = 128  # kMaxShares
# Rows of up to this many elements are swept in groups of this many rows, at most kMaxGroup.
_SHORT_ROW, _GROUP = 256, 8
_FEW_VALUES = 24  # a kernel with no more repays a second form, for when its dynamic rows are very short
_TALL = 256  # rows from which threads do best to split a matrix of narrow columns


class Accumulator(NamedTuple):
    name: str
    op: str
    wide: bool  # whether its total is kept in fp64
    term: str
    identity: str
    scalar_identity: str


class SweepCode(NamedTuple):
    before: list[str]
    reduces: list[Accumulator]
    scans: list[Accumulator]
    body: Body
    block: int = 0  # vectors after which the wide sums of a row go into their totals
    unrolled: bool = False  # down a column


@dataclass
class Reduction(Form):
    nest: OuterLoops
    inner: list[AxisLoop]
    sweeps: list[SweepCode]
    after: list[str]


@dataclass
class Rows(Reduction):
    template = "rows"
    kept: dict[str, str]  # the type of each value that a later sweep reads back
    kept_bytes: int
    group: str  # rows that take each sweep together


@dataclass
class SplitRows(Reduction):
    template = "split_rows"
    split: int  # which of the inner loops threads share
    threads: str


@dataclass
class Columns(Reduction):
    template = "columns"
    strip: int


@dataclass
class SplitColumns(Columns):
    template = "split_columns"
    split: int
    threads: str


def rows(builder: NestBuilder) -> Form:
    """Schedules a kernel whose rows are swept by one thread each, or if they are few and long, by all threads."""
    kernel = builder.kernel
    splits = builder.axis is not None and _starves(builder, builder.points(range(kernel.outer)))
    along = partial(builder.either, splits, partial(_split_rows, builder), partial(_whole_rows, builder))
    if builder.axis is None or not kernel.outer or len(kernel.values) > _FEW_VALUES:
        return along()
    length = builder.points(kernel.inner_axes)
    if sizes.is_static(length) or builder.extents[kernel.outer - 1] < MANY_POINTS:
        return along()

    def across() -> Form:
        builder.text.vectorize(kernel.outer - 1)
        return _columns(NestBuilder(builder.text, builder.lanes, builder.trips), kernel.outer - 1, splits=False)

    # A static size has had its say in the choice of the vector axis.
    return builder.either(builder.less(builder.lanes // 3 + 1, length), along, across)


def _starves(builder: NestBuilder, units: sizes.Size) -> Condition:
    """Tells whether so many independent units keep far fewer threads busy than one row alone is worth."""
    kernel, size = builder.kernel, builder.text.size
    enough = builder.less(3 * units * builder.points_per_thread(), 2 * _row_points(builder) + 1)
    if not builder.threads() or kernel.scans or enough is False or sizes.known_le(_MOST_SHARES, units):
        return False
    return units == 1 or all_of(f"3 * {size(units)} <= 2 * least(ctx.threads, kMaxShares)", enough)


def _row_points(builder: NestBuilder) -> sizes.Size:
    return builder.points({*builder.kernel.inner_axes, *(() if builder.axis is None else [builder.axis])})


def _split(builder: NestBuilder, axes: Sequence[int]) -> tuple[int, str]:
    """Picks which of the inner axes threads share, and tells how many threads a row is worth."""
    steps = [builder.extents[k] // (8 * builder.lanes if k == builder.axis else 1) for k in axes]
    split = max(range(len(axes)), key=lambda place: min(steps[place], _MOST_SHARES))
    return split, f"{builder.text.size(_row_points(builder))} / {builder.points_per_thread()}"


def _inner_axes(builder: NestBuilder) -> list[int]:
    return sorted(builder.kernel.inner_axes, key=lambda k: k == builder.axis)


def _split_rows(builder: NestBuilder) -> Form:
    text, order = builder.text, sweeps.schedule(builder.kernel)
    nest = builder.nest(range(builder.kernel.outer), None, threaded=False)
    inner = [builder.loop(k) for k in _inner_axes(builder)]
    passes = [_row_sweep(builder, sweep) for sweep in order.sweeps]
    after = text.define(order.after) + text.stores(order.stores)
    return SplitRows(nest, inner, passes, after, *_split(builder, _inner_axes(builder)))


def _whole_rows(builder: NestBuilder) -> Form:
    kernel, text, order = builder.kernel, builder.text, sweeps.schedule(builder.kernel)
    nest = builder.nest(range(kernel.outer), None, non_temporal=True)
    inner = [builder.loop(k) for k in _inner_axes(builder)]
    # A kept row that outgrows the cache costs about what computing it again does, so it earns no form of its own.
    may_keep = len(inner) == 1 and not sizes.known_le((1 << 16) + 1, kernel.sizes[-1])
    kept = _kept(text, order.sweeps) if may_keep else {}
    passes = []
    for number, sweep in enumerate(order.sweeps):
        text.provided = {value: partial(_kept_element, text, value) for value, when in kept.items() if when < number}
        saved = [value for value, when in kept.items() if when == number]
        passes.append(_row_sweep(builder, sweep, saved, prefetch=number == 1))
    after = text.define(order.after) + text.stores(order.stores)
    types = {text.symbols[value]: text.vector_type(value) for value in kept}
    waits = len(passes) > 1 and kernel.outer > 0 and builder.axis is not None
    short = waits and builder.less(builder.points(kernel.inner_axes), _SHORT_ROW + 1)
    group = f"{short} ? {_GROUP} : 1" if isinstance(short, str) else str(_GROUP if short else 1)
    return Rows(nest, inner, passes, after, types, max((4, *(value.dtype.itemsize for value in kept))), group)


def _row_sweep(
    builder: NestBuilder, sweep: sweeps.Sweep, saved: Sequence[Value] = (), prefetch: bool = False
) -> SweepCode:
    kernel, axis, text, lanes = builder.kernel, builder.axis, builder.text, builder.lanes
    values = sweeps.needed(kernel, sweep.roots, text.provided)
    long = axis is not None and builder.extents[axis] >= 8 * lanes
    slots = 4 if sweep.reduces and long and cost(values) <= LIGHT else 1
    terms = sizes.apply("floordiv", builder.points(kernel.inner_axes), 1 if axis is None else slots * lanes)
    sums = [_accumulator(text, value, terms) for value in sweep.reduces]

    def effects(step: Statements) -> list[str]:
        saves = [f"{_kept_element(text, value, step.variable(axis))} = {step.name(value)};" for value in saved]
        prefetches = _prefetch_next_row(builder, step) if prefetch else []
        updates = [_accumulate(_accumulator(step, value, terms), axis is not None) for value in sweep.reduces]
        return saves + prefetches + step.stores(sweep.stores) + updates

    body = builder.body(values, _inner_axes(builder)[-1:], effects, slots)
    block = slots * _SHORT_SUM // 2 if any(held.wide for held in sums) else 0
    return SweepCode(text.define(sweep.before), sums, _scans(text, values), body, block)


def _accumulator(text: Statements, value: Reduce | Scan, terms: sizes.Size) -> Accumulator:
    vector = text.vector_axis is not None
    return Accumulator(
        name=text.symbols[value],
        op=value.combiner,
        wide=value.combiner == "add" and value.dtype == F32 and not sizes.known_le(terms, _SHORT_SUM),
        term=text.operand(value.args[0], vector),
        identity=text.identity(value, vector),
        scalar_identity=text.identity(value, False),
    )


def _scans(text: Statements, values: Iterable[Value]) -> list[Accumulator]:
    return [_accumulator(text, value, 1) for value in values if isinstance(value, Scan)]


def _accumulate(held: Accumulator, vector: bool) -> str:
    name, op, term = held.name, held.op, held.term
    if vector:  # a wide sum goes into fp64 a block at a time
        return f"{name}_sum[slot] = op_{op}({name}_sum[slot], within(lanes, {term}, {held.identity}));"
    return f"{name}_total += {term};" if held.wide else f"{name}_sum[0] = op_{op}({name}_sum[0], {term});"


def _prefetch_next_row(builder: NestBuilder, step: Statements) -> list[str]:
    """Writes prefetches for a later sweep to issue, since only the first would otherwise touch memory."""
    kernel, axis, lines = builder.kernel, builder.axis, list[str]()
    if axis is None or not kernel.outer or not (short := builder.less(kernel.sizes[axis], 8193)):
        return lines
    for access in kernel.accesses:
        row_stride = access.index.strides[kernel.outer - 1]
        if access.is_plain and access.index.strides[axis] == 1 and row_stride != 0 and exceeds_l2(access):
            wanted = all_of(short, access not in step.non_temporal or "!non_temporal.on")
            guard = "" if wanted is True else f"if ({wanted}) "
            lines.append(f"{guard}__builtin_prefetch({step.address(access)} + group * {step.size(row_stride)});")
    return lines


def _kept_element(text: Statements, value: Value, position: str) -> str:
    return f"{text.symbols[value]}_row[{position} / W]"


def _kept(text: Statements, passes: Sequence[sweeps.Sweep]) -> dict[Value, int]:
    """Finds the vectors that are dearer to recompute in a later sweep than to keep, and the sweep of each."""
    first: dict[Value, int] = {}
    kept: dict[Value, int] = {}
    for number, sweep in enumerate(passes):
        wanted = set(sweep.roots)
        for value in reversed(sweeps.needed(text.kernel, sweep.roots)):
            if value not in wanted:
                continue
            if value in first and value in text.vectors and _recompute_cost(text, value) >= 4:
                kept[value] = first[value]
            else:
                first.setdefault(value, number)
                wanted.update(value.args)
    return kept


def _recompute_cost(text: Statements, value: Value) -> int:
    assert text.vector_axis is not None
    parts = sweeps.needed(text.kernel, [value])
    loads = [part.access for part in parts if isinstance(part, Load)]
    return cost(parts) + sum(1 if a.is_plain and a.index.strides[text.vector_axis] in (0, 1) else 4 for a in loads)


def columns(builder: NestBuilder, axis: int) -> Form:
    """Schedules a kernel in which each lane reduces a column of its own."""
    kernel = builder.kernel
    rows, width = builder.points(k for k in range(kernel.outer) if k != axis), kernel.sizes[axis]
    splits = _starves(builder, rows * sizes.apply("floordiv", width + builder.lanes - 1, builder.lanes))
    if rows == 1 and builder.threads() and not kernel.scans and len(sweeps.schedule(kernel).sweeps) == 1:
        # Each thread then reads one run of memory, and not a piece of every row.
        splits = all_of(builder.less(width, 1025), builder.less(_TALL - 1, builder.points(kernel.inner_axes)))
    return builder.either(splits, partial(_columns, builder, axis, True), partial(_columns, builder, axis, False))


def _columns(builder: NestBuilder, axis: int, splits: bool) -> Form:
    kernel, text, order = builder.kernel, builder.text, sweeps.schedule(builder.kernel)
    length = builder.points(kernel.inner_axes)
    reduces = {value: _accumulator(text, value, length) for value in kernel.values if isinstance(value, Reduce)}

    def total(held: Accumulator, position: str) -> str:
        return f"op_cast<f32>({held.name}_columns[column])" if held.wide else f"{held.name}_columns[column]"

    def invariant(roots: Iterable[Value]) -> list[str]:
        """Defines what the roots need that is constant down a column, which is cheap to recompute for each block."""
        wanted, found = set(roots), []
        for value in reversed(kernel.values):
            if value in wanted:
                found += [] if kernel.axes_of[value] & kernel.inner_axes else [value]
                wanted.update(() if isinstance(value, Reduce) else value.args)
        return text.define(reversed(found))

    text.provided = {value: partial(total, held) for value, held in reduces.items()}
    nest, passes = (
        builder.nest([k for k in range(kernel.outer) if k != axis], axis, threaded=not splits),
        list[SweepCode](),
    )
    for sweep in order.sweeps:
        before, values = invariant(sweep.roots), sweeps.needed(kernel, sweep.roots)
        below = [(a, a.index.strides[-1]) for a in builder.streams() if not passes]
        ahead = [f"prefetch_far({text.address(a)} + most(8 * {text.size(step)}, 512));" for a, step in below]
        body = Body(nest.last, [], text.define(values) + ahead + text.stores(sweep.stores), slots=1, interleaved=False)
        along = all(access.is_plain and access.index.strides[axis] in (0, 1) for access in kernel.accesses)
        unrolled = along and cost(values) <= LIGHT and ample(sizes.product(kernel.sizes)) >= MANY_POINTS
        sums = [reduces[value] for value in sweep.reduces]
        passes.append(SweepCode(before, sums, _scans(text, values), body, unrolled=unrolled))
    after = invariant(store.value for store in order.stores) + text.stores(order.stores)
    strip = 1024 if len(passes) == 1 else 256  # a strip that is swept again should still be in cache
    inner = [builder.loop(k) for k in sorted(kernel.inner_axes)]
    if not splits:
        return Columns(nest, inner, passes, after, strip)
    split, threads = _split(builder, sorted(kernel.inner_axes))
    # One thread combines all the partial results, which must stay a small part of the work.
    threads = f"least({threads}, __builtin_sqrt({text.size(length)}) / 2)"
    return SplitColumns(nest, inner, passes, after, strip, split, threads)
