"""Defines the steps of a plan, and their operands."""

import typing
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from npu_inductor.plan.codec import Tagged
from npu_inductor.plan.expressions import Expr
from npu_inductor.plan.reasons import Reason, ReasonName

# The op of a call whose first argument is the Python function to call.
PYTHON_CALL = "python.call"
# The op that waits for a collective. From its start until then, the operands and the result are in flight.
WAIT = "_c10d_functional.wait_tensor.default"
# Of a loop with the strategy "predicated". The estimate counts as many for any `While`.
TRIPS_PER_REPLAY = 8
# The codec refuses any other string.
Strategy = Annotated[str, typing.Literal["host", "kernel", "node"]]
LoopStrategy = Annotated[str, typing.Literal["host", "kernel", "node", "predicated", "unrolled"]]
InCapture = Annotated[str, typing.Literal["", "node", "both"]]
BindingSource = Annotated[str, typing.Literal["size", "stride", "storage_offset"]]
LiteralKind = Annotated[str, typing.Literal["dtype", "device", "layout", "memory_format", "complex", "op"]]


@dataclass(frozen=True)
class Variable(Tagged, tag="Variable"):
    """Names a whole tensor or object, as an argument or a result."""

    name: str


@dataclass(frozen=True)
class Strided(Tagged, tag="Strided"):
    """Views a tensor variable. `offset` counts from its data pointer, and `dtype` is set only in a bit cast."""

    name: str
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    offset: Expr = 0
    dtype: str | None = None


@dataclass(frozen=True)
class Computed(Tagged, tag="Computed"):
    """Passes a host scalar as an argument."""

    expr: Expr


Operand = Variable | Strided | Computed


@dataclass(frozen=True)
class Literal(Tagged, tag="Literal"):
    """Spells an argument that has no JSON form, such as a dtype."""

    kind: LiteralKind
    text: str


@dataclass(frozen=True)
class Binding(Tagged, tag="Binding"):
    """Sets a symbol to `tensor.source(dim)`."""

    symbol: str
    tensor: str
    source: BindingSource
    dim: int


@dataclass(frozen=True)
class Tensor(Tagged, tag="Tensor"):
    """Gives the layout of a tensor variable. As a step, it allocates one."""

    name: str
    dtype: str
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    device: str


@dataclass(frozen=True)
class Free(Tagged, tag="Free"):
    names: tuple[str, ...]


@dataclass(frozen=True)
class Native(Tagged, tag="Native"):
    """Calls a function of the plan's host library, which runs a whole region."""

    function: str
    tensors: tuple[str, ...]
    integers: tuple[Expr, ...]
    floats: tuple[Expr, ...]
    kernels: tuple[str, ...]  # those that it may run


@dataclass(frozen=True)
class Launch(Tagged, tag="Launch"):
    """Launches a Triton kernel, or the one among its `alternatives` that suits the call best.

    With alternatives, `args` holds for each kernel in turn its merit at these sizes, and then its arguments. A false
    merit cannot serve. The greatest wins, and the first among equals.
    """

    kernel: str
    args: tuple[Operand, ...]
    alternatives: tuple[str, ...] = ()


@dataclass(frozen=True)
class Call(Tagged, tag="Call"):
    """Calls a PyTorch op. Its arguments are nested tuples of operands, `Literal`s and JSON's own scalars.

    `results` nests as the op's result does, over `Tensor` (forced to that layout), `Variable` and None.
    """

    op: str
    args: tuple[object, ...]
    kwargs: dict[str, object]
    results: Tensor | Variable | tuple[Any, ...] | None
    bindings: tuple[Binding, ...] = ()
    by_cpu: bool = False
    reason: ReasonName | None = None  # set for an eager op
    location: str = ""
    obstacle: str = ""  # why a device graph cannot hold it, if it cannot

    @property
    def cause(self) -> Reason | None:
        return Reason[self.reason] if self.reason else None


@dataclass(frozen=True)
class Assign(Tagged, tag="Assign"):
    """Sets a symbol from an expression, or by reading a one-element tensor."""

    symbol: str
    value: Operand
    location: str = ""


@dataclass(frozen=True)
class Assert(Tagged, tag="Assert"):
    condition: Expr
    message: str


@dataclass(frozen=True)
class If(Tagged, tag="If"):
    """Runs one of two regions.

    `in_capture` says what serves where the host cannot read a predicate on the device: "node" for conditional
    nodes, "both" if the sides may both run because their kernels are predicated, or "" for nothing.
    """

    predicate: Operand
    then: "Region"
    otherwise: "Region"
    strategy: Strategy = "host"
    location: str = ""
    reason: str = ""
    in_capture: InCapture = ""
    negation: Variable | Strided | None = None  # of the predicate, if a kernel has computed that too

    @property
    def regions(self) -> tuple["Region", ...]:
        return self.then, self.otherwise


@dataclass(frozen=True)
class While(Tagged, tag="While"):
    """Runs `test`, and then `body` and `test` for as long as the predicate holds.

    Each `history` tensor stacks its view after every trip, or before the first if there is none. The `strategy` is
    what a device graph should try first, and `in_capture` is "node" if a while node can hold it.
    """

    test: "Region"
    predicate: Operand
    body: "Region"
    history: tuple[tuple[Variable | Strided, Tensor], ...] = ()
    trips: str | None = None
    location: str = ""
    strategy: LoopStrategy = "host"
    reason: str = ""
    in_capture: InCapture = ""
    is_predicated: bool = False  # its kernels are, so a trip past the end has no effect

    @property
    def regions(self) -> tuple["Region", ...]:
        return self.test, self.body


@dataclass(frozen=True)
class For(Tagged, tag="For"):
    """Runs `body` with the symbol `index` at 0, 1, and so on up to `count`. A device graph holds every trip."""

    index: str
    count: Expr
    body: "Region"
    location: str = ""

    @property
    def regions(self) -> tuple["Region", ...]:
        return (self.body,)


ControlFlow = If | While | For  # each has a `location` and `regions`
Step = Tensor | Free | Native | Launch | Call | Assign | Assert | ControlFlow
Region = tuple[Step, ...]


def all_steps(steps: Iterable[Step]) -> Iterator[Step]:
    """Yields each step, followed by those inside it."""
    for step in steps:
        yield step
        for region in step.regions if isinstance(step, ControlFlow) else ():
            yield from all_steps(region)
