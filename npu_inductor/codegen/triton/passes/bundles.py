"""Gives independent kernels one launch, whatever their shapes, where a launch would cost more than their work.

Each keeps its own loops and its own tile. The programs of the launch go through the kernels one after another.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from npu_inductor.codegen.triton.passes.variants import Dispatch, KernelVariant
from npu_inductor.ir import dependence, nodes
from npu_inductor.ir import sizes as sz
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.steps import Origin, Region, Resource, Resources, Step, union
from npu_inductor.passes import Context
from npu_inductor.passes.extents import all_of, at_most
from npu_inductor.targets.triton import TritonTarget

_SMALL = 1 << 19  # points; a device is done with them in about the time that a launch takes
_MOST_ARGUMENTS = 256  # half of what the 4 KiB for a CUDA kernel's parameters hold
_MOST_MEMBERS = 64  # the device's compiler inlines each
_REACH = 64  # steps that a kernel may move ahead, which its results live longer by


class Member(NamedTuple):
    dispatch: Dispatch
    variant: KernelVariant
    serves: sz.Scalar  # whether that variant is right, and the work small, at the sizes of a call
    programs: int  # that it keeps busy, as estimated


@dataclass(frozen=True, eq=False)
class Bundle(Step):
    """Runs independent kernels in one launch, or each in its own at the sizes that one of them does not serve."""

    members: tuple[Member, ...]

    @cached_property
    def reads(self) -> Resources:
        return union(member.dispatch.reads for member in self.members)

    @cached_property
    def writes(self) -> Resources:
        return union(member.dispatch.writes for member in self.members)

    @cached_property
    def origins(self) -> tuple[Origin, ...]:
        return tuple(dict.fromkeys(origin for member in self.members for origin in member.dispatch.origins))

    @cached_property
    def forms(self) -> tuple[tuple[str, Kernel], ...]:
        variants = enumerate((member.variant for member in self.members), start=1)
        return tuple((f"part {number}: {variant.caption}", variant.kernel) for number, variant in variants)

    @property
    def serves(self) -> sz.Scalar:
        return all_of(dict.fromkeys(member.serves for member in self.members))


@dataclass
class _Slot:
    """A place in a region: one step, and the kernels that have joined it."""

    step: Step
    members: list[Member] = field(default_factory=list)
    arguments: set[Resource] = field(default_factory=set)

    def takes(self, member: Member) -> bool:
        arguments = self.arguments.union(member.dispatch.reads, member.dispatch.writes)
        if fits := len(self.members) < _MOST_MEMBERS and len(arguments) <= _MOST_ARGUMENTS:
            self.members.append(member)
            self.arguments = arguments
        return fits


def bundle_launches(program: nodes.Program, context: Context) -> nodes.Program:
    target = context.target
    assert isinstance(target, TritonTarget)
    if context.options.check_numerics:  # it runs the kernels one at a time, and names each
        return program
    writers, is_barrier = dependence.writers(program), dependence.barrier_test(program)
    assignments = (step for step in program.steps if isinstance(step, nodes.Assign) and writers[step.symbol] == 1)
    fixed: dict[sz.Size, int] = {step.symbol: step.value for step in assignments if isinstance(step.value, int)}
    return program.map_regions(
        lambda region: _bundled(region, lambda step: _as_member(step, program.given, fixed, target), is_barrier)
    )


def _bundled(region: Region, as_member: Callable[[Step], Member | None], is_barrier: Callable[[Step], bool]) -> Region:
    """Moves each kernel to the first bundle that follows all that it must, so that chains advance side by side."""
    slots: list[_Slot] = []
    floor, after_write, after_use = 0, Counter[Resource](), Counter[Resource]()
    for step in region:
        member, place = None if is_barrier(step) else as_member(step), len(slots)
        if member:
            needs = (*(after_write[used] for used in step.reads), *(after_use[made] for made in step.writes))
            reached = range(max(floor, place - _REACH, *needs), place)
            place = next((k for k in reached if slots[k].members and slots[k].takes(member)), place)
        if place == len(slots):
            slots.append(_Slot(step, [member] if member else [], {*step.reads, *step.writes}))
        for used in step.reads | step.writes:
            after_use[used] = max(after_use[used], place + 1)
        for made in step.writes:
            after_write[made] = place + 1
        floor = len(slots) if is_barrier(step) else floor
    return tuple(Bundle(tuple(slot.members)) if len(slot.members) > 1 else slot.step for slot in slots)


def _as_member(step: Step, given: Resources, fixed: Mapping[sz.Size, int], target: TritonTarget) -> Member | None:
    if not isinstance(step, Dispatch) or step.source.may_fail_to_launch:
        return None
    *others, whole = step.splits
    variant = next((variant for variant in whole.launches[0] if _can_shrink(variant, target)), None)
    if not variant or len(whole.launches) > 1 or any(sz.hint(split.wanted) for split in others):
        return None
    kernel, tile = variant.kernel, variant.tiling
    # A kernel of a special kind may count on the number of its programs.
    if not (tile and variant.is_repeatable and type(kernel) is Kernel) or variant.is_fallback:
        return None
    extents = [fixed.get(size, size) for size in kernel.sizes]
    if not all(sz.known_le(1, size) for size in extents[: kernel.outer]):
        return None
    # An update in place allocates nothing, and is not tuned, so it loses nothing by being large.
    points = sz.product(extents)
    is_small = (sz.is_static(points) and step.writes <= given & step.reads) or at_most(points, _SMALL)
    if not sz.hint(serves := all_of([variant.serves, is_small])):
        return None
    tiles = math.prod(sz.ceil_div(sz.hint(extents[k]), tile.extents.get(k, 1)) for k in range(kernel.outer))
    return Member(step, variant, serves, max(tiles, target.cores) if sz.symbols(extents[: kernel.outer]) else tiles)


def _can_shrink(variant: KernelVariant, target: TritonTarget) -> bool:
    """Tells whether its tile can fall to half the on-chip buffer, should the device's compiler find it too large."""
    tile = variant.tiling
    assert tile is not None
    adjustable = math.prod(extent for axis, extent in tile.extents.items() if axis not in tile.whole)
    return not (target.has_dma and tile.whole) or 2 * tile.buffer_bytes <= target.buffer_bytes * adjustable
