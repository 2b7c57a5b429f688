"""Holds what the C++ templates are filled with: a record for each template, and the parts that they share."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from npu_inductor.codegen import templates

Condition = bool | str  # known now, or C++ that tells at the call


class Declarator(NamedTuple):
    type: str
    name: str


class Prototype(NamedTuple):
    name: str
    parameters: list[Declarator]

    @property
    def declared(self) -> str:
        return ", ".join(f"{parameter.type} {parameter.name}" for parameter in self.parameters)

    @property
    def forwarded(self) -> str:
        return ", ".join(parameter.name for parameter in self.parameters)


class AxisLoop(NamedTuple):
    var: str
    start: str
    stop: str
    ragged: bool  # whether it may end inside a vector


class Body(NamedTuple):
    """Holds the statements of an innermost loop, and says how that loop is unrolled."""

    vector: AxisLoop | None
    hoisted: list[str]
    statements: list[str]
    slots: int  # independent accumulators
    interleaved: bool


class OuterLoops(NamedTuple):
    """Describes a kernel's outer loops. Threads share units: the flattened rows, or vectors of their `last` axis."""

    rows: str
    coordinates: list[str]  # declarators of the axes' variables, from `row`
    advance: list[str]  # what takes those to the next row
    last: AxisLoop | None
    share_last: bool
    units: str
    threads: str | None
    trips: str | None  # of a recurrence
    empty: str  # holds when there is nothing to do
    non_temporal: str | None  # the arguments that decide on non-temporal stores at the call


class Form:
    """Names a template. Each subclass is a dataclass whose fields are that template's variables."""

    template: ClassVar[str]

    def render(self, function: Prototype) -> str:
        return templates.render(f"cpp/{self.template}.j2", function=function, **vars(self))


@dataclass
class Multiversioned(Form):
    template = "multiversioned"
    condition: str
    then: Form
    otherwise: Form
