"""Fusion by merging loop nests: a producer with its consumer, or two kernels that read the same memory.

Each kernel joins the earlier one with which it saves the most memory traffic. A value that passes between the two is
narrowed just as its store would have narrowed it, so fusion never changes a result.
"""

import itertools
from dataclasses import replace

from npu_inductor.ir import dependence
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.steps import Region, Step
from npu_inductor.ir.values import Access, Value, cast, walk
from npu_inductor.passes import Context
from npu_inductor.passes.fusion.align_loops import align, folds
from npu_inductor.targets.base import Target

# How many steps back a partner is looked for. It keeps compile time linear, and lifetimes short.
_VERTICAL_REACH, _HORIZONTAL_REACH = 128, 32

_BESIDE_A_SCAN = 3  # vector instructions, which the latency of the scan's own additions hides


def fuse_vertically(program: Program, context: Context) -> Program:
    """Merges producers with their consumers."""
    return program.map_regions(_Merger(program, context.target, horizontal=False).merge_region)


def fuse_horizontally(program: Program, context: Context) -> Program:
    """Merges independent kernels too. Done early, that could keep a kernel from joining its own consumer."""
    return program.map_regions(_Merger(program, context.target, horizontal=True).merge_region)


def is_legal(kernel: Kernel, target: Target) -> bool:
    """Tells whether a kernel is within the target's limits, and free of races."""
    if (
        len(kernel.values) > target.max_values
        or len({access.buffer for access in kernel.accesses}) > target.max_buffers
    ):
        return False
    if kernel.inner_axes and max(kernel.depth_of.values()) > target.max_depth:
        return False
    if kernel.scans and not target.launch_bound and _slows_down_to_a_scan(kernel):
        return False
    if not target.float_indices:
        indices = walk(value for access in kernel.accesses for value, _ in access.gathers)
        if any(value.dtype.is_floating_point for value in indices):
            return False
    return not has_race(kernel)


def _slows_down_to_a_scan(kernel: Kernel) -> bool:
    """Tells whether there is more than a little work beside a scan along memory, which goes one element at a time."""
    along_memory = all(1 not in store.access.index.strides[: kernel.outer] for store in kernel.stores)
    return along_memory and (kernel.cost > _BESIDE_A_SCAN or max(kernel.depth_of.values()) > 0)


def has_race(kernel: Kernel) -> bool:
    """Tells whether a point of the kernel may load what another has written."""
    return any(
        load.access != store.access or store.scatters or kernel.scatters
        for load in kernel.loads
        if load.access.buffer in kernel.writes
        for store in kernel.stores
        if store.access.buffer is load.access.buffer
    )


class _Merger:
    def __init__(self, program: Program, target: Target, horizontal: bool) -> None:
        self.target, self.horizontal = target, horizontal
        # Done early, that would take a concatenation's parts away from the kernel that reads them all.
        self.joins_rows = horizontal and target.launch_bound
        self.is_barrier = dependence.barrier_test(program)
        self.readers = dependence.readers(program)

    def merge_region(self, region: Region) -> Region:
        placed: list[Step] = []
        floor = 0
        for step in region:
            if self.is_barrier(step):
                floor = len(placed) + 1
            displaced: list[Step] = []
            while isinstance(step, Kernel) and (found := self._merge_back(step, placed, floor)):
                step, position, ancestors = found
                between = placed[position + 1 :]
                placed[position:] = [other for other in between if other in ancestors]
                displaced[:0] = [other for other in between if other not in ancestors]
            placed += [step, *displaced]
        return tuple(placed)

    def _merge_back(self, kernel: Kernel, placed: list[Step], floor: int) -> tuple[Kernel, int, set[Step]] | None:
        """Returns the merged kernel, its partner's position, and the steps that must stay ahead of it."""
        if kernel.scatters and not (self.joins_rows and _is_placing(kernel)):
            return None
        ancestors: set[Step] = set()
        theirs = dependence.Footprint()
        candidates = []
        for position in reversed(range(max(floor, len(placed) - _VERTICAL_REACH), len(placed))):
            other = placed[position]
            indirect = dependence.conflict(other, theirs)
            if isinstance(other, Kernel) and not (indirect or other.scatters) and other.when is kernel.when:
                if saving := self._saving(other, kernel, len(placed) - position):
                    candidates.append((saving, position, other))
            if indirect or dependence.conflict(other, kernel):
                ancestors.add(other)
                theirs.add(other)
        for _, position, other in sorted(candidates, key=lambda candidate: candidate[:2], reverse=True)[:4]:
            feeds = self.joins_rows and other.reduces and not other.writes.isdisjoint(kernel.reads)
            if kernel.scatters and not feeds:
                continue
            for form in itertools.chain([other], folds(other, kernel) if feeds else ()):
                if merged := self._merge(form, kernel):
                    return merged, position, ancestors
        return None

    def _saving(self, first: Kernel, second: Kernel, distance: int) -> int:
        """Counts the bytes that would no longer move. A saved launch counts as one."""
        beside = self.horizontal and distance <= _HORIZONTAL_REACH
        if not beside and first.writes.isdisjoint(second.reads):
            return 0
        saved = sum(second.footprint(theirs) for _, theirs in _shared(first, second))
        if not first.writes.isdisjoint(second.reads):
            return saved + 1
        if 8 * saved >= min(sum(map(kernel.footprint, kernel.accesses)) for kernel in (first, second)):
            return saved
        return int(self.target.launch_bound and (first.sizes, first.outer) == (second.sizes, second.outer))

    def _merge(self, first: Kernel, second: Kernel) -> Kernel | None:
        aligned = align(first, second, [(ours.index, theirs.index) for ours, theirs in _shared(first, second)])
        if aligned is None:
            return None
        ahead, behind = aligned
        stores = {store.access: store for store in ahead.stores}
        # One kernel's stores to a buffer are disjoint. Those of two might overlap at different points.
        if any(store.access.buffer in ahead.writes and store.access not in stores for store in behind.stores):
            return None
        forwarded: dict[Value, Value] = {}
        for load in behind.loads:
            if load.access.buffer in ahead.writes:
                if load.access not in stores:
                    return None
                forwarded[load] = cast(stores[load.access].value, load.access.dtype)
        behind = behind.substitute(forwarded)
        stores.update((store.access, store) for store in behind.stores)

        # A result that only the second kernel read need not be stored any more.
        passing = {buffer for buffer in first.writes & second.reads if self.readers[buffer] == 1} - second.writes
        kept = tuple(store for store in stores.values() if store.access.buffer not in passing)
        merged = replace(behind, stores=kept, origins=tuple(dict.fromkeys(first.origins + second.origins)))
        if not is_legal(merged, self.target):
            return None
        merged = merged.simplified()
        self.readers.subtract([*first.reads, *second.reads])
        self.readers.update(merged.reads)
        return merged


def _is_placing(kernel: Kernel) -> bool:
    """Tells whether a scatter only puts values in places of their own, as a write to one position of a cache does."""
    return not kernel.inner_axes and not any(store.combiner for store in kernel.stores)


def _shared(first: Kernel, second: Kernel) -> list[tuple[Access, Access]]:
    """Pairs the accesses that may walk the same elements. Those that order the kernels come first, then the large."""
    if first.writes.isdisjoint(second.reads | second.writes) and first.reads.isdisjoint(second.reads | second.writes):
        return []
    ours = {(access.buffer, access.index.offset): access for access in reversed(first.accesses) if access.is_plain}
    pairs = [
        (ours[key], access)
        for access in second.accesses
        if access.is_plain and (key := (access.buffer, access.index.offset)) in ours
    ]
    ordering = first.writes | second.writes
    return sorted(pairs, key=lambda pair: (pair[0].buffer not in ordering, -second.footprint(pair[1])))
