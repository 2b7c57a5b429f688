"""Defines what a plan carries for the report alone. Running it needs none of this."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from npu_inductor.plan.codec import Tagged
from npu_inductor.plan.reasons import Reason, ReasonName
from npu_inductor.plan.steps import LoopStrategy, Strategy

EntryKind = Annotated[str, Literal["kernel", "library", "eager", "transfer", "branch", "loop"]]
# A library call whose op begins so is a user's own Triton kernel.
USER_KERNEL = "triton."


@dataclass(frozen=True)
class LibraryCall(Tagged, tag="LibraryCall"):
    op: str
    location: str


@dataclass(frozen=True)
class Fallback(Tagged, tag="Fallback"):
    op: str
    reason: str
    location: str
    kind: ReasonName

    @property
    def cause(self) -> Reason:
        return Reason[self.kind]


@dataclass(frozen=True)
class Branch(Tagged, tag="Branch"):
    strategy: Strategy
    reason: str
    location: str


@dataclass(frozen=True)
class Loop(Tagged, tag="Loop"):
    strategy: LoopStrategy
    reason: str
    location: str


@dataclass(frozen=True)
class Entry(Tagged, tag="Entry"):
    """Describes a step as the report shows it."""

    kind: EntryKind
    kernels: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    locations: tuple[str, ...] = ()
    note: str = ""
    after: tuple[int, ...] = ()  # the entries whose results it reads, numbered as in `all_entries`
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    regions: tuple[tuple["Entry", ...], ...] = ()
    predicated: bool = False  # a kernel of a branch, which runs or skips its body


@dataclass(frozen=True)
class Tally(Tagged, tag="Tally"):
    """Sums up the work of one call. The time is modelled."""

    launches: int  # kernels and ops, in a device graph or not
    replays: int
    syncs: int
    bytes: int  # through global memory
    time_us: float


@dataclass(frozen=True)
class Comparison(Tagged, tag="Comparison"):
    eager: Tally
    compiled: Tally
    source: str  # of the model's figures


def all_entries(entries: tuple[Entry, ...]) -> Iterator[Entry]:
    """Yields each entry, followed by those inside it."""
    for entry in entries:
        yield entry
        for region in entry.regions:
            yield from all_entries(region)
