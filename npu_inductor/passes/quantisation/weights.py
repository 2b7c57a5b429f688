"""Finds the matrices that a program computes from integers, each as one expression over what is stored.

Reshapes split the matrix's axes, so a group and the place of a nibble in its word are axes of their own.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from npu_inductor.ir import dependence, index, nodes, sizes
from npu_inductor.ir.buffers import Buffer, View
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.rewriting import BufferCloner
from npu_inductor.ir.scalar_ops import I32, INTS
from npu_inductor.ir.steps import Resource, Step
from npu_inductor.ir.values import Access, Const, Load, Op, Position, Value, cast, where

WORDS = (torch.int8, torch.uint8, torch.int16, torch.int32)  # the types in which codes are stored
BATCH, DEPTH, COLUMNS = range(3)
_MOST_VALUES, _MOST_PARTS = 96, 8
_LEAST_WEIGHT = 256  # bytes


class Weight(NamedTuple):
    """A matrix [batch, k, n], as a kernel whose axes split those dims. Its one store says only what value it gives."""

    kernel: Kernel
    dims: tuple[int, ...]  # of the matrix, for each axis

    @property
    def value(self) -> Value:
        return self.kernel.stores[0].value

    def axes(self, dim: int) -> list[int]:
        return [axis for axis, own in enumerate(self.dims) if own == dim]

    def view(self, load: Load) -> View:
        access = load.access
        return View(access.buffer, access.dtype, self.kernel.sizes, access.index.strides, access.index.offset)

    def holding(self, value: Value) -> Kernel:
        """Returns the kernel that gives another value over the same axes."""
        return replace(self.kernel, stores=(self.kernel.stores[0]._replace(value=value),))

    def computed(self, value: Value, axes: list[int], dtype: torch.dtype, cloner: BufferCloner) -> tuple[View, Kernel]:
        """Stores a value densely along these axes, outside which it is constant. Returns it over all the axes."""
        shape, rank = tuple(self.kernel.sizes[axis] for axis in axes), len(axes)
        whole = cloner.dense(dtype, shape, self.kernel.stores[0].access.buffer.device)
        mapping = [Index.axis(axes.index(axis) if axis in axes else -1, rank) for axis in range(self.kernel.rank)]
        kernel = self.holding(value).over(shape, rank, mapping)
        store = Store(Access(whole.buffer, dtype, whole.index), kernel.stores[0].value)
        strides = tuple(whole.strides[axes.index(axis)] if axis in axes else 0 for axis in range(self.kernel.rank))
        return replace(whole, shape=self.kernel.sizes, strides=strides), replace(kernel, stores=(store,)).simplified()

    @property
    def words(self) -> Load | None:
        """Gives the load of the codes: of integers, along both k and n, and larger than any other."""
        if not all(load.access.is_plain for load in self.kernel.loads) or self.kernel.checks:
            return None
        count = {load: self.kernel.footprint(load.access) // load.access.dtype.itemsize for load in self.kernel.loads}
        largest = [load for load in count if count[load] == max(count.values())]
        if len(largest) != 1 or largest[0].access.dtype not in WORDS:
            return None
        return largest[0] if {self.dims[axis] for axis in largest[0].access.index.axes} >= {DEPTH, COLUMNS} else None


def unpacks_weight(kernel: Kernel) -> bool:
    """Tells whether a kernel goes over a matrix of codes, and stores at least as many bytes as those take."""
    codes = [load.access for load in kernel.loads if load.access.dtype in WORDS and len(load.access.buffer.shape) > 1]
    read = max(map(kernel.footprint, codes), default=0)
    return _LEAST_WEIGHT <= read <= sum(kernel.footprint(store.access) for store in kernel.stores)


class Producers:
    """Knows the pointwise kernels whose results a later step may compute again."""

    def __init__(self, program: nodes.Program) -> None:
        self._given = program.given
        self._writers: dict[Resource, list[Step]] = {}
        self._order: dict[Step, int] = {}
        for step in nodes.all_steps(program.steps):
            self._order[step] = len(self._order)
            for written in step.own_writes:
                self._writers.setdefault(written, []).append(step)
        self._regions: dict[Step, nodes.Region] = {
            step: region for outer in self._order for region in outer.regions for step in region
        }
        self._may_alias = dependence.has_aliases(program) and not self._given.isdisjoint(self._writers)

    def expansions(self, matrix: View, reader: Step) -> Iterator[Weight]:
        """Describes an operand of `reader` again and again, each time with one more producer inlined."""
        access = Access(matrix.buffer, matrix.dtype, matrix.index)
        nowhere = access._replace(index=Index.constant(0, 3))
        weight: Weight | None = Weight(
            Kernel(matrix.shape, 3, (Store(nowhere, Load(access)),)), (BATCH, DEPTH, COLUMNS)
        )
        while weight and len(weight.kernel.values) <= _MOST_VALUES:
            yield weight
            weight = next(filter(None, (self._inlined(weight, load, reader) for load in weight.kernel.loads)), None)

    def _inlined(self, weight: Weight, load: Load, reader: Step) -> Weight | None:
        parts = self._parts(load.access.buffer, reader)
        if not (load.access.is_plain and parts and (producer := _joined(parts))):
            return None
        written, kernel = producer.stores[0].access, weight.kernel
        solution = index.solve(written.index, producer.sizes, load.access.index, kernel.sizes)
        if solution is None or load.access.dtype != written.dtype:
            return None
        domain, coordinates = solution
        rank = len(domain.sizes)
        dims = tuple(dim for dim, image in zip(weight.dims, domain.mapping) for _ in image.axes)
        moved = Load(load.access._replace(index=load.access.index.substitute(domain.mapping, rank)))
        value = cast(producer.over(domain.sizes, rank, coordinates).stores[0].value, written.dtype)
        kernel = kernel.over(domain.sizes, rank, domain.mapping).substitute({moved: value})
        origins = tuple(dict.fromkeys(producer.origins + kernel.origins))
        return Weight(replace(kernel, origins=origins), dims) if len(dims) == rank else None

    def _parts(self, buffer: Buffer, reader: Step) -> list[Kernel] | None:
        """Lists the kernels that write a buffer, if each would give the same at `reader`."""
        writers = self._writers.get(buffer, [])
        parts = [part for part in writers if isinstance(part, Kernel) and self._is_repeatable(part, reader)]
        if buffer in self._given or len(parts) != len(writers) or not self._is_settled(buffer, reader):
            return None
        if len(parts) > 1 and sizes.product(parts[0].sizes) == buffer.span:
            # An assignment to a slice starts from a copy. What the slices do not cover cannot be inlined.
            (store,) = parts.pop(0).stores
            if isinstance(store.value, Load) and store.value.access._replace(buffer=buffer) == store.access:
                earlier = self._parts(store.value.access.buffer, reader) or []
                parts[:0] = [part for part in earlier if sizes.product(part.sizes) != buffer.span]
        return parts

    def _is_repeatable(self, step: Kernel, reader: Step) -> bool:
        if len(step.stores) > 1 or step.inner_axes or step.scatters or step.when:
            return False
        region = self._regions.get(step)
        in_reach = region is None or reader in nodes.all_steps(region)
        return in_reach and not self._may_alias and all(self._is_settled(read, step) for read in step.reads)

    def _is_settled(self, resource: Resource, step: Step) -> bool:
        """Tells whether nothing writes a resource from this step on."""
        return all(self._order[writer] < self._order[step] for writer in self._writers.get(resource, ()))


def _joined(parts: Sequence[Kernel]) -> Kernel | None:
    """Returns the parts of a concatenation as one kernel, whose first axis counts them."""
    if len(parts) == 1:
        return parts[0]
    if len(parts) > _MOST_PARTS or any(part.sizes != parts[0].sizes for part in parts):
        return None
    parts = sorted(parts, key=lambda part: sizes.hint(part.stores[0].access.index.offset))
    shape, rank = (len(parts), *parts[0].sizes), parts[0].rank + 1
    stores = [part.over(shape, rank, [Index.axis(axis, rank) for axis in range(1, rank)]).stores[0] for part in parts]
    written = _progression([store.access.index for store in stores])
    if not written or len(written.axes) < rank or len(index.coalesce(shape, [written], index.by_stride(written))) > 1:
        return None
    store = Store(stores[0].access._replace(index=written), _unified([store.value for store in stores], rank))
    return Kernel(shape, rank, (store,), tuple(dict.fromkeys(origin for part in parts for origin in part.origins)))


def _progression(indices: Sequence[Index]) -> Index | None:
    """Returns the index that gives each of these in turn along axis 0, if their offsets are evenly spaced."""
    first, step = indices[0], sizes.normal(indices[1].offset - indices[0].offset)
    even = all(own == first._replace(offset=sizes.normal(first.offset + k * step)) for k, own in enumerate(indices))
    return Index((step, *first.strides[1:]), first.offset) if even else None


def _unified(values: Sequence[Value], rank: int) -> Value:
    """Returns the value that is each of these in turn along axis 0. It selects only where they differ in form."""
    first = values[0]
    if len(set(values)) == 1:
        return first
    ops = [value for value in values if isinstance(value, Op)]
    if len(ops) == len(values) and len({(op.name, op.dtype, op.args[-1].dtype) for op in ops}) == 1:
        if sum(len(set(args)) > 1 for args in zip(*(op.args for op in ops))) == 1 or ops[0].dtype not in INTS:
            return first.rebuild([_unified(args, rank) for args in zip(*(op.args for op in ops))])
    accesses = [value.access for value in values if isinstance(value, Load)]
    if len(accesses) == len(values) and len({access._replace(index=Index(())) for access in accesses}) == 1:
        if address := _progression([access.index for access in accesses]):
            return Load(accesses[0]._replace(index=address))
    numbers = [value.value for value in values if isinstance(value, Const) and value.dtype in INTS]
    if len(numbers) == len(values) and (line := _progression([Index.constant(number, rank) for number in numbers])):
        return Position(line, first.dtype)
    part = Position(Index.axis(0, rank), I32)
    return functools.reduce(lambda rest, k: where(part.eq(k), values[k], rest), range(1, len(values)), first)
