"""Defines the kernel: one loop nest, and what it stores. Every op lowers to these, and fusion joins them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from npu_inductor.ir import sizes as sz
from npu_inductor.ir.buffers import Buffer
from npu_inductor.ir.index import Index, coalesce
from npu_inductor.ir.scalar_ops import OPS
from npu_inductor.ir.steps import Origin, Step
from npu_inductor.ir.values import Access, Checked, Const, Load, Op, Position, Reduce, Scan, Value, walk


class Store(NamedTuple):
    """Writes a value, narrowed to the storage type. With a combiner, it is combined with what is there."""

    access: Access
    value: Value
    combiner: str | None = None

    @property
    def scatters(self) -> bool:
        return self.combiner is not None or not self.access.is_plain


@dataclass(frozen=True, eq=False)
class Kernel(Step):
    """Runs a loop nest whose first `outer` axes are independent: no two of their points touch one stored element.

    The inner axes are what `Reduce` and `Scan` run over. In a scatter that holds neither, they are those along which
    stores may collide, and the last in row-major order wins. One that reduces, which only a Triton target gets, has no
    collisions. A plain store writes once at each point of the axes that its index uses. Loads see memory as it was
    before the kernel. Nothing runs unless `when`, a scalar, holds.
    """

    sizes: tuple[sz.Size, ...]
    outer: int
    stores: tuple[Store, ...]
    origins: tuple[Origin, ...] = ()
    when: Value | None = None
    is_generated = True

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def inner_axes(self) -> frozenset[int]:
        return frozenset(range(self.outer, self.rank))

    @cached_property
    def values(self) -> list[Value]:
        """Lists the values, each after its arguments."""
        roots = [value for store in self.stores for value in (store.value, *store.access.args)]
        return walk(roots if self.when is None else [self.when, *roots])

    @cached_property
    def loads(self) -> list[Load]:
        return [value for value in self.values if isinstance(value, Load)]

    @cached_property
    def accesses(self) -> list[Access]:
        return [store.access for store in self.stores] + [load.access for load in self.loads]

    @cached_property
    def indices(self) -> list[Index]:
        positions = [value.index for value in self.values if isinstance(value, Position)]
        return [access.index for access in self.accesses] + positions

    @cached_property
    def scatters(self) -> bool:
        return any(store.scatters for store in self.stores)

    @cached_property
    def reduces(self) -> bool:
        return any(isinstance(value, Reduce) for value in self.values)

    @property
    def collides(self) -> bool:
        """Tells whether stores along the inner axes may meet, and so must keep their order."""
        return self.scatters and bool(self.inner_axes) and not self.reduces

    @cached_property
    def scans(self) -> bool:
        return any(isinstance(value, Scan) for value in self.values)

    @cached_property
    def checks(self) -> bool:
        return any(isinstance(value, Checked) for value in self.values)

    @cached_property
    def may_fail_to_launch(self) -> bool:
        """Tells whether the host can fail to compute its scalars. It then must not try unless the kernel is to run."""
        return any(map(sz.may_raise, self._scalars()))

    @cached_property
    def cost(self) -> int:
        """Estimates the arithmetic at one point, roughly in vector instructions."""
        return sum(OPS[value.name].cost for value in self.values if isinstance(value, Op))

    @cached_property
    def writes(self) -> frozenset[Buffer]:
        return frozenset(store.access.buffer for store in self.stores)

    @cached_property
    def reads(self) -> frozenset[Buffer | sz.Symbol]:
        updated = [store.access.buffer for store in self.stores if store.scatters]
        return frozenset([load.access.buffer for load in self.loads] + updated) | sz.symbols(self._scalars())

    def _scalars(self) -> Iterator[sz.Scalar]:
        yield from self.sizes
        for index in self.indices:
            yield from (*index.strides, index.offset)
        for access in self.accesses:
            yield from (stride for _, stride in access.gathers)
        for buffer in self.writes:
            yield from (*buffer.shape, *buffer.strides)
        yield from (value.value for value in self.values if isinstance(value, Const))

    @cached_property
    def axes_of(self) -> dict[Value, frozenset[int]]:
        """Gives the axes along which each value varies."""
        result: dict[Value, frozenset[int]] = {}
        for value in self.values:
            axes = frozenset[int]().union(*(result[arg] for arg in value.args))
            if isinstance(value, Load):
                axes |= value.access.index.axes
            elif isinstance(value, Position):
                axes = value.index.axes
            elif isinstance(value, Reduce):
                axes -= self.inner_axes
            elif isinstance(value, Scan):
                axes |= self.inner_axes
            result[value] = axes
        return result

    @cached_property
    def depth_of(self) -> dict[Value, int]:
        """Gives the longest chain of reductions that leads to each value."""
        result: dict[Value, int] = {}
        for value in self.values:
            result[value] = max((result[arg] for arg in value.args), default=0) + isinstance(value, Reduce)
        return result

    def footprint(self, access: Access) -> int:
        """Estimates the bytes that an access moves through memory."""
        axes = access.index.axes.union(*(self.axes_of[arg] for arg, _ in access.gathers))
        return math.prod(sz.hint(self.sizes[axis]) for axis in axes) * access.dtype.itemsize

    def substitute(self, replacements: Mapping[Value, Value]) -> "Kernel":
        """Returns the kernel with some leaves replaced."""
        return self.rewrite(lambda value: replacements.get(value, value)) if replacements else self

    def rewrite(
        self, change: Callable[[Value], Value] | None = None, reindex: Callable[[Index], Index] | None = None
    ) -> "Kernel":
        """Rebuilds each value from its new arguments and index, and then passes it through `change`."""
        new: dict[Value, Value] = {}
        for value in self.values:
            args = tuple(new[arg] for arg in value.args)
            same = args == value.args and not (reindex and isinstance(value, Load | Position))
            rebuilt = value if same else value.rebuild(args, reindex)
            new[value] = change(rebuilt) if change else rebuilt
        stores = tuple(
            Store(access.rebuild([new[arg] for arg in access.args], reindex), new[value], combiner)
            for access, value, combiner in self.stores
        )
        return replace(self, stores=stores, when=None if self.when is None else new[self.when])

    def over(self, sizes: Sequence[sz.Size], outer: int, mapping: Sequence[Index]) -> "Kernel":
        """Returns the same kernel on new axes, with old axis k standing for `mapping[k]`."""
        rank = len(sizes)
        if rank == self.rank and all(image == Index.axis(k, rank) for k, image in enumerate(mapping)):
            unchanged = (tuple(sizes), outer) == (self.sizes, self.outer)
            return self if unchanged else replace(self, sizes=tuple(sizes), outer=outer)
        moved = self.rewrite(reindex=cache(lambda index: index.substitute(mapping, rank)))
        return replace(moved, sizes=tuple(sizes), outer=outer)

    def predicated(self, when: Value | None) -> "Kernel":
        """Returns the kernel under the predicate of a contraction or a loop, whose addresses have no axes."""
        if when is None:
            return self
        holder = Kernel((), 0, (), when=when).rewrite(reindex=lambda index: Index.constant(index.offset, self.rank))
        return replace(self, when=holder.when)

    def simplified(self) -> "Kernel":
        """Coalesces the axes, and orders them as memory is. Inner axes of a scatter keep their order."""
        outer, inner = list(range(self.outer)), list(range(self.outer, self.rank))
        sweeps = any(isinstance(value, Reduce | Scan) for value in self.values)
        if not (sweeps or self.scatters):  # the reduction may have died, leaving pointwise work of one or two shapes
            along = {bool(store.access.index.axes & self.inner_axes) for store in self.stores}
            if len(along) == 1:
                outer, inner = outer + inner if True in along else outer, []
        # Stores decide the order of a pointwise kernel, and the largest accesses that of any other.
        guides = sorted(self.accesses, key=lambda access: -self.footprint(access)) if inner else self.accesses
        outer = _memory_order(outer, guides)
        inner = inner if self.scatters else _memory_order(inner, guides)
        runs = coalesce(self.sizes, self.indices, outer)
        count = len(runs)
        runs += coalesce(self.sizes, self.indices, inner)
        if len(runs) == count and sweeps:
            runs.append((-1, 1))
        place = {axis: k for k, (axis, _) in enumerate(runs)}
        mapping = [Index.axis(place.get(axis, -1), len(runs)) for axis in range(self.rank)]
        return self.over([size for _, size in runs], count, mapping)


def _memory_order(axes: list[int], guides: Sequence[Access]) -> list[int]:
    """Orders axes from the outermost in. The first guide that walks both of two axes decides between them."""

    def outside(a: int, b: int) -> bool:
        for access in guides:
            first, second = (abs(sz.hint(access.index.strides[axis])) for axis in (a, b))
            if first and second and first != second:
                return first > second
        return False

    order: list[int] = []
    for axis in axes:
        order.insert(next((k for k, placed in enumerate(order) if outside(axis, placed)), len(order)), axis)
    return order
