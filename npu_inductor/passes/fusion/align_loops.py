"""Finds one set of axes on which two kernels walk the memory that they share in step."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from npu_inductor.ir import index, sizes
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.values import Reduce, Value, op

_MOST_FOLDS = 8  # each holds tiles of its own on chip


@dataclass(eq=False)
class _Piece:
    """A factor of a kernel's axis: `size` steps of `step` along it."""

    axis: int
    size: sizes.Size
    step: sizes.Size
    inner: bool
    partner: "_Piece | None" = None

    def stride(self, address: Index) -> sizes.Size:
        return sizes.normal(address.strides[self.axis] * self.step)


def align(first: Kernel, second: Kernel, shared: Sequence[tuple[Index, Index]]) -> tuple[Kernel, Kernel] | None:
    """Returns both kernels over the same axes: those matched by the addresses in `shared`, then the rest in order.

    A pointwise kernel ends up spanning either all axes or just the outer ones. The caller checks the addresses.
    """
    ours, theirs = (
        [_Piece(axis, size, 1, axis >= kernel.outer) for axis, size in enumerate(kernel.sizes)]
        for kernel in (first, second)
    )
    for left, right in shared:
        while any(
            _pair(ours, a, theirs, b)
            for a in _single(ours)
            for b in _single(theirs)
            if a.stride(left) != 0 and a.stride(left) == b.stride(right)
        ):
            pass
    # A pointwise kernel with nothing left over spans the outer axes, so those are matched first.
    if sizes.product(p.size for p in ours) != sizes.product(p.size for p in theirs):
        _pair_in_order(ours, theirs, outer_only=True)
    _pair_in_order(ours, theirs, outer_only=False)

    axes = ours + _single(theirs)
    inner = [piece for piece in axes if piece.inner or (piece.partner and piece.partner.inner)]
    outer = [piece for piece in axes if piece not in inner]
    if (first.scans or second.scans) and len(inner) > 1:
        return None
    place = {piece: k for k, own in enumerate(outer + inner) for piece in (own, own.partner) if piece}
    extents = [piece.size for piece in outer + inner]
    result = []
    for kernel, pieces in ((first, ours), (second, theirs)):
        spanned = sorted(place[piece] for piece in pieces)
        if kernel.inner_axes and sum(piece.inner for piece in pieces) != len(inner):
            return None
        if spanned not in (list(range(len(outer))), list(range(len(axes)))):
            return None
        strides = [[0] * len(axes) for _ in kernel.sizes]
        for piece in pieces:
            strides[piece.axis][place[piece]] = piece.step
        result.append(kernel.over(extents, len(outer), [index.Index(tuple(row)) for row in strides]))
    return result[0], result[1]


def folds(reducer: Kernel, reader: Kernel) -> Iterator[Kernel]:
    """Yields a reduction on shorter rows, to suit a reader that takes several elements of a row at each point.

    Those are first taken to lie in equal chunks of the row, and then side by side.
    """
    count = sizes.divide(sizes.product(reducer.sizes), sizes.product(reader.sizes))
    if not (isinstance(count, int) and 1 < count <= _MOST_FOLDS):
        return
    if reader.inner_axes or reducer.scans or len(reducer.inner_axes) != 1:
        return
    if (length := sizes.divide(reducer.sizes[-1], count)) not in (None, 1):
        yield _folded(reducer, length, 1, [sizes.normal(k * length) for k in range(count)])
        yield _folded(reducer, length, count, range(count))


def _folded(kernel: Kernel, length: sizes.Size, step: int, starts: Sequence[sizes.Size]) -> Kernel:
    """Returns the kernel with element `start + step * i` of the row at point `i`, for each of the starts."""

    def reindex(start: sizes.Size, address: Index) -> Index:
        *outer, stride = address.strides
        return Index((*outer, sizes.normal(stride * step)), sizes.normal(address.offset + stride * start))

    chunks = [(functools.partial(reindex, start), dict[Value, Value]()) for start in starts]
    for value in kernel.values:
        for moved, new in chunks:
            if isinstance(value, Reduce):
                terms = (other[value.args[0]] for _, other in chunks)
                new[value] = Reduce(value.combiner, functools.reduce(functools.partial(op, value.combiner), terms))
            else:
                new[value] = value.rebuild([new[arg] for arg in value.args], moved)
    stores = dict.fromkeys(
        Store(at.rebuild((), moved), new[value]) for moved, new in chunks for at, value, _ in kernel.stores
    )
    return replace(kernel, sizes=(*kernel.sizes[:-1], length), stores=tuple(stores))


def _single(pieces: list[_Piece]) -> list[_Piece]:
    return [piece for piece in pieces if piece.partner is None]


def _pair_in_order(ours: list[_Piece], theirs: list[_Piece], outer_only: bool) -> None:
    while True:
        left, right = ([p for p in _single(pieces) if not (outer_only and p.inner)] for pieces in (ours, theirs))
        if not (left and right and _pair(ours, left[-1], theirs, right[-1])):
            return


def _pair(ours: list[_Piece], a: _Piece, theirs: list[_Piece], b: _Piece) -> bool:
    """Makes partners of two pieces, first cutting the longer down to the other's size."""
    if a.size != b.size and not (_cut(ours, a, b.size) or _cut(theirs, b, a.size)):
        return False
    a.partner, b.partner = b, a
    return True


def _cut(pieces: list[_Piece], piece: _Piece, size: sizes.Size) -> bool:
    if size == 1 or not sizes.known_le(1, size) or (rest := sizes.divide(piece.size, size)) is None:
        return False
    pieces.insert(pieces.index(piece), _Piece(piece.axis, rest, sizes.normal(piece.step * size), piece.inner))
    piece.size = size
    return True
