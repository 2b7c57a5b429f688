"""Writes through index tensors: a copy of the operand, and then a kernel that scatters into it."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

import torch

from npu_inductor.codegen.triton.passes.atomics import has_atomic
from npu_inductor.codegen.triton.passes.parallel_writes import MANY_WRITES
from npu_inductor.frontend.lower.builder import Builder, Loop
from npu_inductor.frontend.lowerings import toolkit
from npu_inductor.frontend.lowerings.indexing import Indexed
from npu_inductor.frontend.lowerings.registry import lowering
from npu_inductor.frontend.lowerings.toolkit import Operand, combine, combiner_for, decline_if, flattened, require_fit
from npu_inductor.ir import sizes
from npu_inductor.ir.buffers import View
from npu_inductor.ir.scalar_ops import BOOL, F32, I32, I64, STORAGE, identity
from npu_inductor.ir.sizes import Scalar, Size
from npu_inductor.ir.values import Const, Op, Scan, Value, cast, op, where
from npu_inductor.passes.extents import ample
from npu_inductor.plan.reasons import Reason, Unsupported

_COMBINERS = {"sum": "add", "mean": "add", "prod": "mul", "multiply": "mul", "amax": "maximum", "amin": "minimum"}
_LONG_ROW = 1 << 15  # elements; one core takes longer over them than a launch does


def _write(b: Builder, out: View, indexed: Indexed, source: Operand, combiner: str | None, scale: Scalar = 1) -> View:
    def store(at: Loop, value: Value) -> None:
        if scale != 1:
            value = cast(combine("mul", value, at.read(scale, out.dtype)), out.dtype)
        _store(at, out, indexed, value, combiner)

    _scatter(b, indexed, source, out.dtype, store)
    return out


def _scatter(
    b: Builder, indexed: Indexed, source: Operand, dtype: torch.dtype, store: Callable[[Loop, Value], None]
) -> None:
    """Writes the kernel that hands each element of the source to `store`."""
    if b.options.scatter == "eager":
        raise Unsupported(Reason.OPTION, 'scatter="eager"')
    if 0 in indexed.shape:
        return
    if isinstance(source, View) and source.rank > len(indexed.shape):  # the extra leading dims have size 1
        source = source.permute(range(source.rank - len(indexed.shape), source.rank))
    with b.loop(indexed.shape, indexed.colliding) as at:
        store(at, at.read(source, dtype))


def _store(at: Loop, out: View, indexed: Indexed, value: Value, combiner: str | None) -> None:
    view, gathers, valid = indexed.locate(at, out)
    at.store(view, value, gathers, valid, combiner and combiner_for(combiner, out.dtype))


def _row_dims(x: View, indexed: Indexed) -> dict[int, int]:
    """Maps each dim of the domain along which whole rows are picked together to the dim of `x` that it walks."""
    indices = [index.expand(indexed.shape) for index in indexed.indices.values()]
    return {
        k: dim
        for k, dim in enumerate(indexed.dims)
        if dim is not None and dim < x.rank and indexed.shape[k] == x.shape[dim]
        if all(index.strides[k] == 0 for index in indices)
    }


def _new_hits(b: Builder, x: View, indexed: Indexed) -> View:
    """Returns room to count how often each element of `x` is picked. Whole rows share one count."""
    rows = _row_dims(x, indexed).values()
    return b.new(I32, [1 if dim in rows else size for dim, size in enumerate(x.shape)])


def _hits(b: Builder, x: View, indexed: Indexed) -> View:
    """Counts the picks in kernels of their own."""
    rows = _row_dims(x, indexed)
    domain = tuple(1 if k in rows else size for k, size in enumerate(indexed.shape))
    narrowed = {dim: replace(index.expand(indexed.shape), shape=domain) for dim, index in indexed.indices.items()}
    hits = b.copy(_new_hits(b, x, indexed), 0)
    return _write(b, hits, Indexed(domain, indexed.dims, narrowed, indexed.wrap), 1, "add")


def _count(at: Loop, hits: View, indexed: Indexed, rows: Collection[int]) -> None:
    """Counts the picks in the kernel that scatters. Only the first element of a row counts."""
    view, gathers, valid = indexed.locate(at, hits)
    steps = dict(zip(rows, sizes.contiguous_strides([at.shape[k] for k in rows])))
    # The address moves along the row, as a DMA needs, and the mask cuts that to one element.
    view = replace(view, strides=tuple(steps.get(k, stride) for k, stride in enumerate(view.strides)))
    first = [at.position(*steps.items()) < 1] if any(at.shape[k] != 1 for k in rows) else []
    at.store(view, Const(1, I32), gathers, toolkit.all_of([valid, *first] if valid else first), "add")


def _mean(total: Value, count: Value) -> Value:
    return op("div" if total.dtype.is_floating_point else "floordiv", total, cast(op("maximum", count, 1), total.dtype))


def _reduce_into(b: Builder, x: View, indexed: Indexed, source: Operand, reduce: str, include_self: bool) -> View:
    combiner = combiner_for(_COMBINERS[reduce], x.dtype)
    decline_if(reduce == "mean" and x.dtype == BOOL, "a mean of bools")
    if _needs_keys(b, x, indexed, combiner, include_self):
        return _extremes_by_keys(b, x, indexed, source, combiner, include_self)
    if include_self and reduce != "mean":
        return _write(b, b.copy(b.result(), x), indexed, source, combiner)
    if b.target.launch_bound:
        return _reduce_and_count(b, x, indexed, source, reduce, include_self)
    hits = _hits(b, x, indexed)
    neutral = Const(identity(combiner, x.dtype), STORAGE[x.dtype][0])
    start = toolkit.each(b, lambda at: at.load(x) if include_self else where(at.load(hits) > 0, neutral, at.load(x)))
    total = _write(b, start, indexed, source, combiner)
    if reduce != "mean":
        return total
    return toolkit.each(b, lambda at: _mean(at.load(total), at.load(hits) + int(include_self)))


def _reduce_and_count(b: Builder, x: View, indexed: Indexed, source: Operand, reduce: str, include_self: bool) -> View:
    """Takes three launches, of which the last fuses with the result's readers."""
    combiner, rows = combiner_for(_COMBINERS[reduce], x.dtype), _row_dims(x, indexed)
    total, hits = b.result(), _new_hits(b, x, indexed)
    # A kernel that starts both is shared among the cores by rows only.
    apart = ample(hits.numel) < MANY_WRITES and ample(x.numel) > _LONG_ROW * ample(hits.numel)
    with b.loop(x.shape, [] if apart else list(rows.values())) as at:
        at.store(total, at.load(x) if include_self else Const(identity(combiner, x.dtype), STORAGE[x.dtype][0]))
        if not apart:
            at.store(hits, Const(int(include_self), I32))
    if apart:
        b.copy(hits, int(include_self))

    def store(at: Loop, value: Value) -> None:
        _store(at, total, indexed, value, combiner)
        _count(at, hits, indexed, rows)

    def result(at: Loop) -> Value:
        reduced = _mean(at.load(total), at.load(hits)) if reduce == "mean" else at.load(total)
        return reduced if include_self else where(at.load(hits) > 0, reduced, at.load(x))

    _scatter(b, indexed, source, x.dtype, store)
    return toolkit.each(b, result)


def _needs_keys(b: Builder, x: View, indexed: Indexed, combiner: str, own: bool) -> bool:
    """Tells whether many extremes of floats go by keys: for want of atomics, or to spare a count of the picks."""
    if b.target.language != "triton" or STORAGE[x.dtype][0] != F32 or combiner not in ("minimum", "maximum"):
        return False
    few = sizes.known_le(sizes.product([indexed.shape[k] for k in indexed.colliding]), MANY_WRITES - 1)
    return not few and has_atomic(b.target, combiner, I32) and not (own and has_atomic(b.target, combiner, x.dtype))


def _extremes_by_keys(b: Builder, x: View, indexed: Indexed, source: Operand, combiner: str, own: bool) -> View:
    """Takes the extremes of integers that are ordered as the floats are.

    Both ends of their range stand for NaN. Each NaN goes to the end that wins, so the other marks what is untouched.
    """
    untouched = identity(combiner, I32)

    def flipped(bits: Value) -> Value:
        return bits ^ (op("shr", bits, 31) & 0x7FFFFFFF)

    def key(value: Value) -> Value:
        return where(toolkit.is_nan(value), -1 - untouched, flipped(Op("bitcast", I32, (value,))))

    def result(at: Loop) -> Value:
        extreme = Op("bitcast", F32, (flipped(at.load(keys)),))
        return extreme if own else where(at.load(keys).eq(untouched), at.load(x), extreme)

    keys = b.like(x, I32)
    with b.loop(x.shape) as at:
        at.store(keys, key(at.load(x)) if own else Const(untouched, I32))
    _scatter(b, indexed, source, x.dtype, lambda at, value: _store(at, keys, indexed, key(value), combiner))
    return toolkit.each(b, result)


def _corner(source: Operand, index: View) -> Operand:
    """Returns the part of the source that the index covers."""
    if not isinstance(source, View) or not source.rank:
        return source
    return replace(source, shape=index.shape) if source.rank == index.rank else source.narrow(0, 0, 1)


@lowering("scatter")
def scatter(b: Builder, x: View, dim: int, index: View, source: Operand, *, reduce: str | None = None) -> View:
    require_fit(source, x.dtype)
    combiner = _COMBINERS["sum" if reduce == "add" else reduce] if reduce else None
    return _write(b, b.copy(b.result(), x), Indexed.along(x, dim, index), _corner(source, index), combiner)


lowering("scatter_add")(functools.partial(scatter, reduce="add"))


@lowering("scatter_reduce")
def scatter_reduce(
    b: Builder, x: View, dim: int, index: View, source: View, reduce: str, *, include_self: bool = True
) -> View:
    if b.options.scatter != "kernel" and (refusal := b.target.scatter_reduce_refusal()):
        raise Unsupported(Reason.OLD_CANN, refusal)
    return _reduce_into(b, x, Indexed.along(x, dim, index), _corner(source, index), reduce, include_self)


def _require_equal(b: Builder, pairs: Iterable[tuple[Size, Size]]) -> None:
    """Checks that sizes match. Tracing compares none of a scatter's, and a kernel would read out of bounds."""
    for wanted, given in pairs:
        if wanted == given:
            continue
        decline_if(sizes.is_static(wanted) and sizes.is_static(given), "shapes that eager refuses")
        toolkit.assert_at_call(b, sizes.apply("eq", wanted, given), "the operands' shapes do not match")


def _require_broadcast(b: Builder, shape: Sequence[Size], view: View) -> None:
    pairs = itertools.zip_longest(reversed(shape), reversed(view.shape), fillvalue=1)
    differing = [(wanted, given) for wanted, given in pairs if given not in (1, wanted)]
    if not all(sizes.known_le(1, given) for _, given in differing):
        raise Unsupported(Reason.ARGUMENTS, "a size that depends on the data, and so may be 1 and broadcast")
    _require_equal(b, differing)


def _rows(b: Builder, x: View, dim: int, index: View, source: View) -> Indexed:
    indexed = Indexed.rows(x, dim, index)
    decline_if(index.rank > 1 or len(indexed.shape) != max(source.rank, 1), "shapes that eager refuses")
    _require_equal(b, zip(indexed.shape, source.shape or (1,)))
    return indexed


@lowering("index_add")
def index_add(b: Builder, x: View, dim: int, index: View, source: View, *, alpha: Scalar = 1) -> View:
    return _write(b, b.copy(b.result(), x), _rows(b, x, dim, index, source), source, "add", alpha)


@lowering("index_reduce")
def index_reduce(
    b: Builder, x: View, dim: int, index: View, source: View, reduce: str, *, include_self: bool = True
) -> View:
    return _reduce_into(b, x, _rows(b, x, dim, index, source), source, reduce, include_self)


@lowering("index_copy")
def index_copy(b: Builder, x: View, dim: int, index: View, source: View) -> View:
    return _write(b, b.copy(b.result(), x), _rows(b, x, dim, index, source), source, None)


@lowering("index_fill")
def index_fill(b: Builder, x: View, dim: int, index: View, value: Operand) -> View:
    """Fills rows. Unlike the other `index_` ops, it takes negative indices."""
    require_fit(value, x.dtype)
    if index.rank > 1 or index.dtype != I64 or (isinstance(value, View) and value.rank):
        raise Unsupported(Reason.ARGUMENTS, "operands that eager refuses")
    indexed = Indexed.rows(x, dim, index)
    indexed.wrap = True
    return _write(b, b.copy(b.result(), x), indexed, value, None)


@lowering("index_put", "_index_put_impl")
def index_put(
    b: Builder, x: View, indices: Sequence[View | None], values: View, accumulate: bool = False, *unsafe: bool
) -> View:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    ranks = sum(index.rank if index and index.dtype == BOOL else 1 for index in indices)
    if not given or ranks > x.rank or (values.dtype != x.dtype and values.rank):
        raise Unsupported(Reason.ARGUMENTS, "operands that eager may refuse")
    if len(given) == 1 and given[0][1].dtype == torch.bool and values.numel == 1:
        return _put_where(b, x, *given[0], values.permute([]), accumulate)
    indexed = Indexed.advanced(x, indices)
    for view in (*indexed.indices.values(), values):
        _require_broadcast(b, indexed.shape, view)
    return _write(b, b.copy(b.result(), x), indexed, values, "add" if accumulate else None)


def _put_where(b: Builder, x: View, dim: int, mask: View, value: View, accumulate: bool) -> View:
    """Lowers `x[mask] = value`, which needs no count of the mask."""
    _require_equal(b, zip(x.shape[dim:], mask.shape))
    while mask.rank < x.rank - dim:
        mask = mask.unsqueeze(mask.rank)
    out = b.result()
    with b.loop(x.shape) as at:
        new = at.read(value, x.dtype)
        at.store(out, where(at.load(mask), combine("add", at.load(x), new) if accumulate else new, at.load(x)))
    return out


@lowering("put")
def put(b: Builder, x: View, index: View, source: View, accumulate: bool = False) -> View:
    if index.numel != source.numel or index.dtype != I64 or source.dtype != x.dtype:
        raise Unsupported(Reason.ARGUMENTS, "operands that may not match")
    out = b.copy(b.new(x.dtype, x.shape), x)
    flat = flattened(b, out)
    _write(b, flat, Indexed.advanced(flat, [flattened(b, index)]), flattened(b, source), "add" if accumulate else None)
    return out


def _mask_ranks(b: Builder, mask: View) -> View:
    """Counts, for each true element of a mask, how many come before it in row-major order."""
    ranks = b.new(I64, mask.shape)
    flat = flattened(b, mask)
    with b.loop(flat.shape, [0]) as at:
        count = at.read(flat, I64)
        at.store(flattened(b, ranks), (count if flat.shape == (1,) else Scan("add", count)) - 1)
    return ranks


@lowering("masked_scatter")
def masked_scatter(b: Builder, x: View, mask: View, source: View) -> View:
    if not sizes.known_le(1, source.numel) or mask.dtype != BOOL:
        raise Unsupported(Reason.ARGUMENTS, "a source that may be empty, or a mask of numbers")
    out, flat = b.result(), flattened(b, source)
    ranks = _mask_ranks(b, mask.expand(out.shape))
    with b.loop(out.shape) as at:
        rank = where(at.load(mask), at.load(ranks), 0)
        rank = at.check(rank, rank < flat.shape[0], 0, "the source has fewer elements than the mask has ones")
        at.store(out, where(at.load(mask), at.load(flat.select(0, 0), [(rank, 1)]), at.load(x)))
    return out


@lowering("masked_scatter_backward")
def masked_scatter_backward(b: Builder, grad: View, mask: View, shape: Sequence[Scalar]) -> View:
    if mask.rank > grad.rank or any(a not in (1, c) for a, c in zip(mask.shape[::-1], grad.shape[::-1])):
        raise Unsupported(Reason.ARGUMENTS, "a gradient that is broadcast")
    out, ranks = b.copy(b.new(grad.dtype, shape), 0), _mask_ranks(b, mask.expand(grad.shape))
    with b.loop(grad.shape, range(grad.rank)) as at:
        chosen = at.load(mask) & (at.load(ranks) < out.numel)
        at.store(out.permute([]), at.load(grad), [(at.load(ranks), 1)], chosen)
    return out
