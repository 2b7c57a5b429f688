"""Defines what every step has: the resources that it touches, its effects, and the regions that it holds."""

import enum
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from typing_extensions import Self

from npu_inductor.ir import sizes
from npu_inductor.ir.buffers import Buffer, Opaque, View

Resource = Buffer | Opaque | sizes.Symbol
Resources = frozenset[Resource]


class Origin(NamedTuple):
    """Names an op of the traced graph, and the user's line that it came from."""

    op: str
    location: str = ""  # "file:line"
    code: str = ""
    node: str = ""  # its name in the graph

    @property
    def text(self) -> str:
        """Names the op and the line, for a message."""
        return f"{self.op} at {self.location}" if self.location else self.op


class Effect(enum.Flag):
    """Says what a step does that its reads and writes do not show."""

    NONE = 0
    ORDERED = enum.auto()  # it stays even if its results are unused, and no step moves across it
    DRAWS = enum.auto()  # it advances torch's generator
    ALIASES = enum.auto()  # a result may share memory with an argument
    COMMUNICATES = enum.auto()  # other processes count on it, so it stays, and in order with its like


class Step:
    """Gives the defaults of all steps, which are immutable dataclasses that are equal only to themselves."""

    @cached_property
    def reads(self) -> Resources:
        return Resources()

    @cached_property
    def writes(self) -> Resources:
        return Resources()

    @cached_property
    def origins(self) -> tuple[Origin, ...]:
        return ()

    @cached_property
    def effects(self) -> Effect:
        return Effect.NONE

    @cached_property
    def is_generated(self) -> bool:
        """Tells whether generated code can do its own work, with no help from Python."""
        return False

    @cached_property
    def forms(self) -> tuple[tuple[str, "Step"], ...]:
        """Gives the kernels inside a step that a back end defines, with captions, for the verifier and the printer."""
        return ()

    @cached_property
    def regions(self) -> tuple["Region", ...]:
        return ()

    def with_regions(self, *regions: "Region") -> Self:
        return self

    @cached_property
    def own_reads(self) -> Resources:
        """Gives what it reads itself, apart from the steps inside it."""
        return self.reads

    @cached_property
    def own_writes(self) -> Resources:
        return self.writes


Region = tuple[Step, ...]


def resources(tree: object) -> Resources:
    """Collects all that a nest of arguments refers to."""
    match tree:
        case View():
            return sizes.symbols((*tree.shape, *tree.strides, tree.offset)) | {tree.buffer}
        case Buffer() | Opaque():
            return frozenset([tree])
        case Mapping():
            return resources(list(tree.values()))
        case list() | tuple():
            return union(map(resources, tree))
    return sizes.symbols([tree])


def union(groups: Iterable[Resources]) -> Resources:
    return Resources().union(*groups)


def buffers_in(used: Iterable[Resource]) -> list[Buffer]:
    """Lists the buffers among these resources, in the order of the numbers in their names."""
    return sorted((buffer for buffer in used if isinstance(buffer, Buffer)), key=name_order)


def name_order(resource: Resource) -> tuple[int, str]:
    return len(resource.name), resource.name


def all_steps(region: Iterable[Step]) -> Iterator[Step]:
    """Yields the steps of a region, each followed by those inside it."""
    for step in region:
        yield step
        for inner in step.regions:
            yield from all_steps(inner)
