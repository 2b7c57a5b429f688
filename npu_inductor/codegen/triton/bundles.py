"""Writes a bundle's source: a function for each distinct kernel, and one that calls them in turn."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from npu_inductor import plan
from npu_inductor.codegen import templates
from npu_inductor.codegen.emitter import NAME
from npu_inductor.codegen.triton import tuning
from npu_inductor.codegen.triton.expressions import ExpressionWriter
from npu_inductor.codegen.triton.loops import LoopSchedule
from npu_inductor.codegen.triton.passes.bundles import Bundle
from npu_inductor.codegen.triton.scope import Scope
from npu_inductor.ir.values import Fault
from npu_inductor.plan.triton_abi import FAULT, WARPS
from npu_inductor.targets.triton import TritonTarget


class PartScope(Scope):
    """The scope of a kernel that another calls. It is told which tile is this program's first."""

    name, first_tile, is_called = "PART_NAME", "first", True

    @property
    def parameters(self) -> list[str]:
        return [self.first_tile, *(name for name in super().parameters if not name.startswith(WARPS))]


class _Call(NamedTuple):
    function: str
    start: int  # the program that takes its first tile
    arguments: list[str]


class Caller:
    """Holds the scope of a kernel that is launched, and that calls others as functions."""

    name, is_called = NAME, False

    def __init__(self, target: TritonTarget) -> None:
        self.target = target
        self.checks = self.uses_libdevice = False
        self.helpers: dict[str, str] = {}
        self._tiles: dict[str, int] = {}
        self._functions: dict[tuple[str, tuple[int, ...]], str] = {}
        self._given: dict[tuple[plan.Variable | plan.Computed, str], str] = {}
        self._passings = Counter[str]()
        self._warps = self.bytes_moved = self.buffer_bytes = 0

    @property
    def constants(self) -> dict[str, int]:
        return self._tiles | ({WARPS: self._warps} if self._warps else {})

    @property
    def arguments(self) -> list[plan.Variable | plan.Computed]:
        return [argument for argument, _ in self._given]

    @property
    def signature(self) -> dict[str, str]:
        return {name: kind for (_, kind), name in self._given.items()} | ({FAULT: "*i32"} if self.checks else {})

    @property
    def parameters(self) -> list[str]:
        return [*self.signature, *(f"{name}: tl.constexpr" for name in self.constants)]

    @property
    def functions(self) -> list[str]:
        return [text.replace(PartScope.name, name) for (text, _), name in self._functions.items()]

    def given(self, argument: plan.Variable | plan.Computed, kind: str) -> str:
        """Returns the parameter that carries an argument of the launch."""
        return self._given.setdefault((argument, kind), f"arg{len(self._given)}")

    def _passed(self, argument: plan.Variable | plan.Computed, kind: str) -> str:
        """Spells an argument of a part. On Ascend a pointer that is passed again gets a zero, spelled anew each time.

        Its compiler would merge the equal addresses of two parts, and then fails if only one of them broadcasts.
        """
        name = self.given(argument, kind)
        times = self._passings[name]
        self._passings[name] += 1
        return f"{name} + tl.program_id(1) * {times}" if times and kind[0] == "*" and self.target.has_dma else name

    def part(self, loops: LoopSchedule) -> tuple[str, list[str]]:
        """Writes a kernel's function, and returns its name and the arguments that follow its first tile."""
        scope, text = loops.scope, loops.render()
        self.bytes_moved += loops.bytes_moved()
        self.buffer_bytes = max(self.buffer_bytes, scope.tiling.buffer_bytes)  # the parts use the same room in turn
        self.checks |= scope.kernel.checks
        self.uses_libdevice |= scope.uses_libdevice
        self.helpers |= scope.helpers
        tiles = {name: extent for name, extent in scope.constants.items() if name != WARPS}
        self._warps = max(self._warps, scope.constants.get(WARPS, 0))
        function = self._functions.setdefault((text, tuple(tiles.values())), f"part{len(self._functions)}")
        constants = {f"{function.upper()}_{name}": extent for name, extent in tiles.items()}
        self._tiles |= constants
        names = map(self._passed, scope.arguments, scope.signature.values())
        return function, [*names, *[FAULT] * scope.kernel.checks, *constants]


class BundleWriter(Caller):
    """Writes the kernel that calls each member of a bundle. Tiles may shrink, as any number of programs serves."""

    def __init__(self, bundle: Bundle, target: TritonTarget, fault_code: Callable[[Fault], int]) -> None:
        super().__init__(target)
        most = max(tuning.max_programs(member.variant.kernel, target) for member in bundle.members)
        self.programs = min(most, sum(member.programs for member in bundle.members))
        self._calls, start = list[_Call](), 0
        for member in bundle.members:
            variant = member.variant
            assert variant.tiling is not None
            scope = PartScope(variant.kernel, variant.tiling, target, variant.index_type)
            function, arguments = self.part(LoopSchedule(ExpressionWriter(scope, fault_code, variant.atomic)))
            self._calls.append(_Call(function, start, arguments))
            start = (start + member.programs) % self.programs

    def render(self) -> str:
        return templates.render("triton/bundle.py.j2", scope=self, functions=self.functions, calls=self._calls)
