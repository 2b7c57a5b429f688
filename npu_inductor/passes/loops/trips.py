"""Reads a counted loop's index as one more axis of the kernels inside it, and proves which trips are independent."""

import itertools
from collections.abc import Iterable, Sequence

from npu_inductor.ir import sizes as sz
from npu_inductor.ir.buffers import Buffer
from npu_inductor.ir.index import Index, by_stride
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.nodes import For
from npu_inductor.ir.values import Const, Position, Value, cast, walk


def per_trip(value: sz.Scalar, index: sz.Symbol) -> sz.Size | None:
    """Gives what each trip adds to a value, if that is always the same."""
    if sz.is_static(value) or index not in value.free_symbols:
        return 0
    step = sz.normal(value.xreplace({index: index + 1}) - value)
    return step if sz.kind(value) is int and index not in sz.symbols([step]) else None


def moves(address: Index, loop: For) -> bool:
    return loop.index in sz.symbols([address.offset])


def across_trips(address: Index, index: sz.Symbol) -> Index:
    """Returns an address with a new first axis for the trips."""
    step = per_trip(address.offset, index)
    assert step is not None
    return Index((step, *address.strides), sz.normal(address.offset - step * index))


def is_affine(kernel: Kernel, indices: Iterable[sz.Symbol]) -> bool:
    """Tells whether the indices of the loops around a kernel only shift its addresses and its integers."""
    indices = frozenset(indices)
    masks = walk(access.mask for access in kernel.accesses if access.mask is not None)
    fixed = [
        *kernel.sizes,
        *(stride for address in kernel.indices for stride in address.strides),
        *(stride for access in kernel.accesses for _, stride in access.gathers),
        *(value.value for value in masks if isinstance(value, Const)),
        *(value.index.offset for value in masks if isinstance(value, Position)),
    ]
    shifted = [address.offset for address in kernel.indices] + [v.value for v in kernel.values if isinstance(v, Const)]
    steps = [per_trip(value, index) for value in shifted for index in indices]
    return None not in steps and indices.isdisjoint(sz.symbols([*fixed, *steps]))


def with_trip_axis(kernel: Kernel, loop: For) -> Kernel:
    """Returns an affine kernel with a new first axis in place of the loop's index."""

    def positioned(value: Value) -> Value:
        if isinstance(value, Const) and loop.index in sz.symbols([value.value]):
            return cast(Position(across_trips(Index.constant(value.value, kernel.rank), loop.index)), value.dtype)
        return value

    moved = kernel.rewrite(positioned, lambda address: across_trips(address, loop.index))
    return Kernel((loop.count, *kernel.sizes), kernel.outer + 1, moved.stores, kernel.origins, moved.when)


def has_own_rows(kernel: Kernel, buffer: Buffer, loop: For) -> bool:
    """Tells whether no two trips of an affine kernel touch one element of a buffer."""
    accesses = {access for access in kernel.accesses if access.buffer is buffer}
    if any(access.gathers or access.dtype != buffer.dtype for access in accesses):
        return False
    addresses = [across_trips(access.index, loop.index) for access in accesses]
    if len({address.strides for address in addresses}) > 1:
        return False
    # Several accesses count as one, with one more axis from the first of them to the last.
    offsets = sorted((address.offset for address in addresses), key=sz.hint)
    gaps = {sz.normal(high - low) for low, high in itertools.pairwise(offsets)} or {0}
    joined = Index((*addresses[0].strides, gaps.pop()))
    return not gaps and 0 in joined.axes and _is_injective(joined, (loop.count, *kernel.sizes, len(offsets)))


def _is_injective(address: Index, sizes: Sequence[sz.Size]) -> bool:
    """Tells whether each stride steps over all that the smaller ones reach."""
    span: sz.Size = 1
    for axis in reversed(by_stride(address)):
        stride = address.strides[axis] if sz.hint(address.strides[axis]) > 0 else -address.strides[axis]
        if sizes[axis] != 1 and not sz.known_le(span, stride):
            return False
        span = sz.normal(span + stride * (sizes[axis] - 1))
    return True


def is_recurrence(loop: For) -> bool:
    """Tells whether the body is one kernel, each of whose outer points keeps to elements of its own in all trips.

    A kernel loads what it stores only at the store's address. So that address must stay, or never come back.
    """
    if len(loop.body) != 1 or not isinstance(kernel := loop.body[0], Kernel):
        return False
    if kernel.scatters or kernel.when is not None or kernel.may_fail_to_launch or not is_affine(kernel, [loop.index]):
        return False
    moving = {store.access.buffer for store in kernel.stores if moves(store.access.index, loop)}
    return all(has_own_rows(kernel, buffer, loop) for buffer in moving)
