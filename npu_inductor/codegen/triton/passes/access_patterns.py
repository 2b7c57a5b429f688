"""How a tile of an access moves between memory and the chip.

Ascend's DMA moves a box: an affine address, and on each axis a range. For any other address or mask the vendor's
compiler makes a loop over elements, and a load then ignores its mask. Tiling and the emitter both decide by this.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from npu_inductor.ir import sizes as sz
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.scalar_ops import INTS
from npu_inductor.ir.values import Access, Const, Op, Position, Value


class Transfer(enum.Enum):
    ROWS = enum.auto()  # a box whose last axis is contiguous, or one element
    TRANSPOSED = enum.auto()  # a box of two axes whose first is contiguous
    STRIDED = enum.auto()  # any other box; on chip each element takes a block of its own
    ELEMENTS = enum.auto()  # no box


class Term(NamedTuple):
    """One of the conditions that a mask is the conjunction of."""

    value: Value
    axes: frozenset[int]
    form: Index | None  # if it is affine, it holds where this is not negative

    def is_range(self, dims: Sequence[int]) -> bool:
        """Tells whether it bounds just one dim of a tile."""
        along = self.axes.intersection(dims)
        return self.form is not None and len(along) == 1 and sz.is_static(self.form.strides[min(along)])


class AccessPattern(NamedTuple):
    """The facts about an access that decide its transfer, whichever axes are tiled."""

    access: Access
    strides: tuple[int, ...]  # typical
    gathered: frozenset[int]  # the axes that its gathers vary along
    terms: tuple[Term, ...]
    must_cover: frozenset[int]  # axes along which it has to be repeated, even at one address

    @property
    def axes(self) -> frozenset[int]:
        return self.access.index.axes.union(self.gathered, self.must_cover, *(term.axes for term in self.terms))

    def footprint(self, kernel: Kernel) -> int:
        """Estimates the bytes that it moves, without those that its mask cuts off the ends of an axis."""
        moved = kernel.footprint(self.access)
        for axis in self.access.index.axes:
            low, high = 0, (size := sz.hint(kernel.sizes[axis]))
            for form in (term.form for term in self.terms if term.form is not None and term.axes == {axis}):
                step, offset = sz.hint(form.strides[axis]), sz.hint(form.offset)
                low = max(low, -(offset // step)) if step > 0 else low
                high = min(high, offset // -step + 1) if step < 0 else high
            moved = moved * max(0, high - low) // max(1, size)
        return moved

    def has_rows(self, dims: Sequence[int]) -> bool:
        """Tells whether each row of a tile is contiguous, wherever it lies. Threads move many such rows at once."""
        return bool(dims) and dims[-1] not in self.gathered and self.access.index.strides[dims[-1]] == 1

    def transfer(self, dims: Sequence[int]) -> Transfer:
        for term in self.terms:
            if term.axes.intersection(dims) and not term.is_range(dims):
                return Transfer.ELEMENTS
        own = [axis for axis in dims if self.access.index.strides[axis] != 0]
        if self.gathered.intersection(dims) or not self.must_cover.intersection(dims) <= set(own):
            return Transfer.ELEMENTS
        if any(self.strides[axis] < 0 for axis in own):
            return Transfer.ELEMENTS
        if not own or self.access.index.strides[own[-1]] == 1:
            return Transfer.ROWS
        if len(dims) == len(own) == 2 and self.access.index.strides[own[0]] == 1:
            return Transfer.TRANSPOSED
        return Transfer.STRIDED


def access_patterns(kernel: Kernel) -> dict[Access, AccessPattern]:
    found = {load.access: _pattern(kernel, load.access, frozenset()) for load in kernel.loads}
    for store in kernel.stores:
        varying = frozenset[int]().union(*(kernel.axes_of[value] for value in (store.value, *store.access.args)))
        if store.combiner:  # one that does not scatter adds up a tile's rows on chip
            varying = frozenset(range(kernel.rank) if kernel.scatters else ())
        found[store.access] = _pattern(kernel, store.access, varying)
    return found


def ownership(kernel: Kernel) -> Value | None:
    """Finds the condition that a scatter's program owns the destination, if they are shared out.

    It is the last term of every mask, and varies along an outer axis that no address does.
    """
    access = kernel.stores[0].access
    if not kernel.collides or access.mask is None:
        return None
    last = _pattern(kernel, access, frozenset()).terms[-1]
    addressed = access.index.axes.union(*(kernel.axes_of[value] for value, _ in access.gathers))
    is_shared = all(last in _pattern(kernel, store.access, frozenset()).terms for store in kernel.stores)
    return last.value if is_shared and last.axes - addressed - kernel.inner_axes else None


def _pattern(kernel: Kernel, access: Access, must_cover: frozenset[int]) -> AccessPattern:
    gathered = frozenset[int]().union(*(kernel.axes_of[value] for value, _ in access.gathers))
    terms, pending = [], [] if access.mask is None else [access.mask]
    while pending:
        value = pending.pop()
        if isinstance(value, Op) and value.name == "and":
            pending += reversed(value.args)
            continue
        forms = _forms(value, kernel.rank)
        terms += [Term(value, form.axes, form) for form in forms] or [Term(value, kernel.axes_of[value], None)]
    return AccessPattern(access, tuple(map(sz.hint, access.index.strides)), gathered, tuple(terms), must_cover)


def _forms(value: Value, rank: int) -> list[Index]:
    """Returns affine forms that are all at least 0 exactly where a comparison of positions holds, if it is one."""
    opposites = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "ne": "eq"}
    negated = isinstance(value, Op) and value.name == "not"
    value = value.args[0] if negated else value
    if not isinstance(value, Op) or len(value.args) != 2:
        return []
    left, right = (_affine(arg, rank) for arg in value.args)
    if left is None or right is None:
        return []
    gaps = {
        "ge": [(left, right, 0)],
        "gt": [(left, right, 1)],
        "le": [(right, left, 0)],
        "lt": [(right, left, 1)],
        "eq": [(left, right, 0), (right, left, 0)],
    }.get(opposites.get(value.name, "") if negated else value.name, [])
    return [_difference(high, low, least) for high, low, least in gaps]


def _difference(high: Index, low: Index, less: int = 0) -> Index:
    strides = tuple(sz.normal(a - b) for a, b in zip(high.strides, low.strides))
    return Index(strides, sz.normal(high.offset - low.offset - less))


def _affine(value: Value, rank: int) -> Index | None:
    if value.dtype not in INTS:
        return None
    if isinstance(value, Position):
        return value.index
    if isinstance(value, Const) and sz.kind(value.value) is int:
        return Index.constant(value.value, rank)
    return None
