"""Defines the whole plan: its inputs, steps and outputs, and the kernels that they run."""

from dataclasses import dataclass, field

from npu_inductor.plan.codec import Tagged
from npu_inductor.plan.debug_info import Branch, Comparison, Entry, Fallback, LibraryCall, Loop
from npu_inductor.plan.steps import Binding, Region, Tensor, Variable

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Kernel(Tagged, tag="Kernel"):
    """Holds a generated kernel. `signature`, `constants` and all after `ir` are for Triton only."""

    name: str
    source: str
    ops: tuple[str, ...]
    locations: tuple[str, ...] = ()
    signature: dict[str, str] = field(default_factory=dict)
    constants: dict[str, int] = field(default_factory=dict)
    ir: str = ""
    # Each axis that programs share out: its size, as a number or an argument's name, and its tile, likewise.
    grid: tuple[tuple[int | str, int | str], ...] = ()
    max_programs: int = 1
    tile: tuple[int, ...] = ()
    buffer_bytes: int = 0  # on chip, as estimated
    candidates: tuple[dict[str, int], ...] = ()  # other constants, worth timing on a device
    repeatable: bool = True  # bit for bit
    bytes_moved: int = 0  # through global memory, at the sizes that it was compiled for


@dataclass(frozen=True)
class Check(Tagged, tag="Check"):
    """Describes the error behind a fault code. Code n is `Plan.checks[n - 1]`."""

    message: str
    is_index: bool


@dataclass(frozen=True)
class Plan(Tagged, tag="Plan"):
    target: str
    device: str
    inputs: tuple[Tensor | Variable | None, ...]
    bindings: tuple[Binding, ...]
    constants: tuple[str, ...]  # their values travel beside the plan
    steps: Region
    outputs: tuple[object, ...]
    mutated: tuple[str, ...] = ()  # inputs that are written
    kernels: tuple[Kernel, ...] = ()
    checks: tuple[Check, ...] = ()
    isa: str = ""  # host: the instruction set that its library is built for
    header: str = ""  # host: the C++ that stands before each unit, and before a kernel's source
    units: tuple[str, ...] = ()  # host: the translation units of its library
    library_calls: tuple[LibraryCall, ...] = ()
    fallbacks: tuple[Fallback, ...] = ()
    branches: tuple[Branch, ...] = ()
    alternatives: tuple[Kernel, ...] = ()  # Triton: the kernels that launches name as such
    soc: str | None = None
    cann: str | None = None
    graphs: bool = False  # whether it is captured and replayed
    # The bytes that a replay may copy and still be no slower than launching, were no tensor's size dynamic.
    copy_budget: int | None = None
    has_nodes: bool | None = None  # whether it was made for conditional nodes, if that made a difference
    reads_storage: bool = False  # it may reach parts of an input's storage that a copy of the input would lack
    trains: bool = False  # it is a forward or a backward
    outline: tuple[Entry, ...] = ()
    lines: dict[str, str] = field(default_factory=dict)  # the user's code at each location
    eager_launches: int = 0  # the traced ops that compute something
    costs: Comparison | None = None
    loops: tuple[Loop, ...] = ()

    @property
    def is_native(self) -> bool:
        """Says whether its kernels are C++ in a library. Otherwise they are Triton's, and need a launcher."""
        return self.target == "host"  # a plan with no kernels has no `isa`

    @property
    def sources(self) -> list[str]:
        """Gives the whole text of each translation unit of its library."""
        return [self.header + unit for unit in self.units]
