"""Defines a program, and its steps other than kernels and contractions: calls, host scalars and control flow."""

import enum
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, Literal, NamedTuple

import torch
from typing_extensions import Self

from npu_inductor.ir.buffers import Buffer, Opaque, View
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.sizes import Scalar, Size, Symbol
from npu_inductor.ir.steps import Effect, Origin, Region, Resource, Resources, Step, all_steps, resources, union
from npu_inductor.ir.strategies import Cond, Decision
from npu_inductor.ir.values import Value
from npu_inductor.plan.reasons import Reason
from npu_inductor.plan.steps import PYTHON_CALL

__all__ = ["PYTHON_CALL", "Region", "Resource", "Step", "all_steps", "resources"]

Source = Literal["size", "stride", "storage_offset"]


class Binding(NamedTuple):
    """Reads a symbol off a tensor's layout."""

    symbol: Symbol
    tensor: Buffer | Opaque
    source: Source
    dim: int = 0


class CallKind(enum.Enum):
    TRANSFER = enum.auto()  # plumbing of our own, such as sending a number to the device
    LIBRARY = enum.auto()
    USER_KERNEL = enum.auto()  # its first argument launches a Triton kernel of the user's
    CUSTOM = enum.auto()  # a fused op of the vendor's, or an op that the user has declared safe to capture
    COLLECTIVE = enum.auto()  # it includes its wait, until `overlap_collectives` gives that a step of its own
    WAIT = enum.auto()
    EAGER = enum.auto()


class _FromOneOp(Step):
    origin: Origin

    @cached_property
    def origins(self) -> tuple[Origin, ...]:
        return (self.origin,)


@dataclass(frozen=True, eq=False)
class Call(_FromOneOp):
    """Has PyTorch run an op. An eager one has a `reason`.

    `results` nests as the op's result does, and None drops a part. A result is given its buffer's strides.
    """

    op: str  # "aten.mm.default"
    args: tuple[Any, ...]
    kwargs: Mapping[str, object]
    results: object
    origin: Origin
    kind: CallKind = CallKind.TRANSFER
    reason: Reason | None = None
    detail: str = ""
    bindings: tuple[Binding, ...] = ()
    mutates: tuple[Buffer | Opaque, ...] = ()
    effects: Effect = Effect.NONE
    holds: tuple[Buffer, ...] = ()  # no arguments of its own, but they must stay alive and unwritten until it has run

    @property
    def is_library(self) -> bool:
        return self.kind in (CallKind.LIBRARY, CallKind.USER_KERNEL, CallKind.CUSTOM)

    @property
    def by_cpu(self) -> bool:
        """Tells whether the vendor's op takes its arguments to the CPU, and brings the results back."""
        return self.reason is Reason.OLD_CANN

    @cached_property
    def reads(self) -> Resources:
        layouts = [made.whole for made in self.writes if isinstance(made, Buffer)]
        read = {name: value for name, value in self.kwargs.items() if name != "out"}
        return resources((self.args, read, self.holds)) | (resources((layouts, self.kwargs)) - self.writes)

    @cached_property
    def writes(self) -> Resources:
        return resources((self.results, self.mutates, [binding.symbol for binding in self.bindings]))


@dataclass(frozen=True, eq=False)
class Assign(_FromOneOp):
    """Gives a symbol the value of an expression, or of a one-element tensor, which waits for the device."""

    symbol: Symbol
    value: View | Scalar
    origin: Origin

    @cached_property
    def reads(self) -> Resources:
        return resources(self.value)

    @cached_property
    def writes(self) -> Resources:
        return frozenset([self.symbol])


@dataclass(frozen=True, eq=False)
class Assert(_FromOneOp):
    """Raises unless a host scalar holds. Later steps rely on it, so none moves across it."""

    condition: Scalar
    message: str
    origin: Origin
    effects = Effect.ORDERED

    @cached_property
    def reads(self) -> Resources:
        return resources(self.condition)


class Structured(_FromOneOp):
    """Holds regions. Its `reads` and `writes` include those of the steps inside it."""

    @cached_property
    def own_writes(self) -> Resources:
        return Resources()

    @cached_property
    def reads(self) -> Resources:
        return self.own_reads | union(step.reads for region in self.regions for step in region)

    @cached_property
    def writes(self) -> Resources:
        return self.own_writes | union(step.writes for region in self.regions for step in region)

    @cached_property
    def effects(self) -> Effect:
        return reduce(operator.or_, (step.effects for region in self.regions for step in region), Effect.NONE)


@dataclass(frozen=True, eq=False)
class Switch(Structured):
    """Runs the one region that an integer selects, clamped to those that there are.

    All regions write the same result buffers, so the merge is free.
    """

    selector: View | Scalar  # one element, or a host scalar
    regions: tuple[Region, ...] = field()
    origin: Origin = field()

    def with_regions(self, *regions: Region) -> Self:
        return replace(self, regions=regions)

    @cached_property
    def own_reads(self) -> Resources:
        return resources(self.selector)


@dataclass(frozen=True, eq=False)
class If(Switch):
    """Switches on a bool. Its first region runs if the selector holds."""

    decision: Decision | None = None
    negation: View | None = None  # of the predicate, for a second conditional node
    conds: tuple[int, ...] = ()  # the entries of `Program.branches` that it stands for
    is_generated = True

    @property
    def predicate(self) -> View | Scalar:
        return self.selector

    @property
    def both_sides(self) -> Region:
        return self.regions[0] + self.regions[1]

    @cached_property
    def own_reads(self) -> Resources:
        return resources((self.selector, self.negation))


class LoopStep(Structured):
    """Runs its regions any number of times. They update its state in place."""

    decision: Decision | None


@dataclass(frozen=True, eq=False)
class While(LoopStep):
    """Runs `test`, and while `predicate` then holds, `body`.

    Each `history` buffer stacks a view after every trip, or as it began if there is none. `trips` is its length.
    """

    test: Region
    predicate: View | Scalar
    body: Region
    origin: Origin
    history: tuple[tuple[View, Buffer], ...] = ()
    trips: Symbol | None = None
    decision: Decision | None = None

    @cached_property
    def regions(self) -> tuple[Region, ...]:
        return self.test, self.body

    def with_regions(self, *regions: Region) -> Self:
        return replace(self, test=regions[0], body=regions[1])

    @cached_property
    def is_generated(self) -> bool:
        return self.trips is None

    @cached_property
    def own_reads(self) -> Resources:
        return resources((self.predicate, [view for view, _ in self.history]))

    @cached_property
    def own_writes(self) -> Resources:
        return resources((self.trips, [buffer for _, buffer in self.history]))


@dataclass(frozen=True, eq=False)
class For(LoopStep):
    """Runs `body` with `index` at 0, 1, and so on up to `count`.

    The `results` get their first values from the trips, in parts. It counts as a writer of those itself, so that no
    pass takes a step of the body to define one.
    """

    index: Symbol
    count: Size
    body: Region
    origin: Origin
    results: tuple[Buffer, ...] = ()
    decision: Decision | None = None
    is_generated = True

    @cached_property
    def regions(self) -> tuple[Region, ...]:
        return (self.body,)

    def with_regions(self, *regions: Region) -> Self:
        return replace(self, body=regions[0])

    @cached_property
    def own_reads(self) -> Resources:
        return resources(self.count)

    @cached_property
    def own_writes(self) -> Resources:
        return frozenset([self.index, *self.results])


@dataclass(frozen=True, eq=False)
class LoopKernel(Step):
    """Runs a whole loop in one launch, unless `when` fails. To passes it is one step, with no regions.

    One core runs it all, or else it is a recurrence, whose outer points the cores share.
    """

    loop: While | For
    on_one_core: bool
    fresh: tuple[Buffer, ...]  # those that get their first values inside it
    when: Value | None = None
    is_generated = True

    @cached_property
    def reads(self) -> Resources:
        indices = {made for made in self.loop.writes if isinstance(made, Symbol)}
        return self.loop.reads.difference(self.fresh, indices) | Kernel((), 0, (), when=self.when).reads

    @cached_property
    def writes(self) -> Resources:
        return frozenset(made for made in self.loop.writes if isinstance(made, Buffer))

    @cached_property
    def origins(self) -> tuple[Origin, ...]:
        return tuple(dict.fromkeys(origin for step in all_steps((self.loop,)) for origin in step.origins))

    @cached_property
    def forms(self) -> tuple[tuple[str, Step], ...]:
        return tuple(("in the loop", step) for step in all_steps((self.loop,)) if isinstance(step, Kernel))


class ReferenceValue(NamedTuple):
    """Says which value of the traced graph a view holds, once it is written.

    `path` has the value's node, after the control-flow nodes around it. `part` counts among that node's results.
    """

    view: View
    path: tuple[torch.fx.Node, ...]
    part: int


@dataclass(frozen=True, eq=False)
class Program:
    """Runs steps in order over buffers and host scalars. Passes may reorder those that do not conflict."""

    inputs: tuple[Resource | None, ...]
    bindings: tuple[Binding, ...]
    steps: Region
    outputs: tuple[object, ...]  # views, opaque values, scalars and None
    constants: Mapping[Buffer | Opaque, torch.Tensor] = field(default_factory=dict)
    # Only under `check_numerics`. A pass that changes what a buffer holds must make a new buffer.
    reference_values: Mapping[Buffer, ReferenceValue] = field(default_factory=dict)
    eager_launches: int = 0
    static_inputs: tuple[Buffer, ...] = ()  # those that keep their address from call to call, such as parameters
    donated_inputs: tuple[Buffer, ...] = ()  # those of a backward that it may overwrite
    branches: tuple[Cond, ...] = ()
    graphs: bool = False  # whether it is captured and replayed
    reads_storage: bool = False  # whether it may reach parts of an input's storage that lie outside the input
    trains: bool = False  # whether it is a forward or a backward, whose large tensors must be freed as they die

    @cached_property
    def given(self) -> Resources:
        """Gives what exists before the first step."""
        return resources((self.inputs, list(self.constants), [binding.symbol for binding in self.bindings]))

    def map_regions(self, change: Callable[[Region], Region]) -> "Program":
        """Applies a change to every region, innermost first."""
        return replace(self, steps=map_regions(self.steps, change))


def map_regions(region: Region, change: Callable[[Region], Region]) -> Region:
    return change(tuple(step.with_regions(*(map_regions(inner, change) for inner in step.regions)) for step in region))


def is_native(step: Step) -> bool:
    """Tells whether the host's generated code can run the step and all inside it, with no Python."""
    steps = list(all_steps((step,)))
    # The scalars of a region are all computed before it is called, also those of a side that is not taken.
    if any(isinstance(inner, Kernel) and inner.may_fail_to_launch for inner in steps[1:]):
        return False
    return all(inner.is_generated for inner in steps)
