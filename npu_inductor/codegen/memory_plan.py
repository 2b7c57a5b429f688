"""Plans an arena: buffers whose lifetimes do not overlap share a slot."""

from collections.abc import Set

from npu_inductor.ir import nodes, sizes
from npu_inductor.ir.buffers import Buffer


def assign_slots(region: nodes.Region, buffers: Set[Buffer]) -> list[list[Buffer]]:
    """Groups buffers into slots. Each is as large as the largest of its buffers turns out at run time."""
    slots: list[list[Buffer]] = []
    capacity: dict[int, int] = {}
    busy_until: dict[int, int] = {}
    for buffer, (first, last) in _lifetimes(region, buffers).items():
        size = sizes.hint(buffer.span) * buffer.dtype.itemsize
        free = [k for k, until in busy_until.items() if until < first]
        # The tightest fit, or else the least growth; between equals, the one used last, which is still in cache.
        slot = min(free, key=lambda k: (capacity[k] < size, abs(capacity[k] - size), -busy_until[k]), default=None)
        if slot is None:
            slot = len(slots)
            slots.append([])
        slots[slot].append(buffer)
        capacity[slot], busy_until[slot] = max(capacity.get(slot, size), size), last
    return slots


def _lifetimes(region: nodes.Region, buffers: Set[Buffer]) -> dict[Buffer, tuple[int, int]]:
    """Gives each buffer's first and last use, by position among all steps, in order of first use."""
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    position = 0

    def touch(used: Set[nodes.Resource]) -> None:
        for buffer in sorted(buffers & used, key=lambda buffer: buffer.name):
            lifetimes[buffer] = (lifetimes.get(buffer, (position, position))[0], position)

    def visit(steps: nodes.Region) -> None:
        nonlocal position
        for step in steps:
            position += 1
            # What a loop finds in place must last through all its trips.
            is_loop = isinstance(step, nodes.LoopStep)
            touch(step.own_writes)
            lasting = (step.reads | step.writes) & lifetimes.keys() | step.own_reads if is_loop else set()
            touch(set() if is_loop else step.own_reads)
            for inner in step.regions:
                visit(inner)
            touch(lasting)

    visit(region)
    return lifetimes
