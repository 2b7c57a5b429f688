"""Writes a bundle's source: a function for each distinct kernel, and one that calls them in turn."""

from collections.abc import Callable
from typing import NamedTuple

from npu_inductor import plan
from npu_inductor.codegen import templates
from npu_inductor.codegen.emitter import NAME
from npu_inductor.codegen.triton import tuning
from npu_inductor.codegen.triton.expressions import ExpressionWriter
from npu_inductor.codegen.triton.loops import LoopSchedule
from npu_inductor.codegen.triton.passes.bundles import Bundle, Member
from npu_inductor.codegen.triton.scope import Scope
from npu_inductor.ir.values import Fault
from npu_inductor.plan.triton_abi import FAULT, WARPS
from npu_inductor.targets.triton import TritonTarget


class _PartScope(Scope):
    """The scope of a kernel that another calls. It is told which tile is this program's first."""

    name, first_tile, is_called = "PART_NAME", "first", True

    @property
    def parameters(self) -> list[str]:
        return [self.first_tile, *(name for name in super().parameters if not name.startswith(WARPS))]


class _Call(NamedTuple):
    function: str
    start: int  # the program that takes its first tile
    arguments: list[str]


class BundleWriter:
    """Holds the scope of the kernel that is launched. Its tiles may shrink, since any number of programs serves."""

    name, is_called = NAME, False

    def __init__(self, bundle: Bundle, target: TritonTarget, fault_code: Callable[[Fault], int]) -> None:
        self.target, self.fault_code = target, fault_code
        kernels = [member.variant.kernel for member in bundle.members]
        most = max(tuning.max_programs(kernel, target) for kernel in kernels)
        self.programs = min(most, sum(member.programs for member in bundle.members))
        self.checks = any(kernel.checks for kernel in kernels)
        self.uses_libdevice = False
        self.helpers: dict[str, str] = {}
        self.constants: dict[str, int] = {}
        self._functions: dict[tuple[str, tuple[int, ...]], str] = {}
        self._given: dict[tuple[plan.Variable | plan.Computed, str], str] = {}
        self._warps = self.bytes_moved = self.buffer_bytes = 0
        self._calls, start = list[_Call](), 0
        for member in bundle.members:
            self._calls.append(self._call(member, start))
            start = (start + member.programs) % self.programs
        self.constants |= {WARPS: self._warps} if self._warps else {}

    @property
    def arguments(self) -> list[plan.Variable | plan.Computed]:
        return [argument for argument, _ in self._given]

    @property
    def signature(self) -> dict[str, str]:
        return {name: kind for (_, kind), name in self._given.items()} | ({FAULT: "*i32"} if self.checks else {})

    @property
    def parameters(self) -> list[str]:
        return [*self.signature, *(f"{name}: tl.constexpr" for name in self.constants)]

    def render(self) -> str:
        functions = [text.replace(_PartScope.name, name) for (text, _), name in self._functions.items()]
        return templates.render("triton/bundle.py.j2", scope=self, functions=functions, calls=self._calls)

    def _call(self, member: Member, start: int) -> _Call:
        variant = member.variant
        assert variant.tiling is not None
        scope = _PartScope(variant.kernel, variant.tiling, self.target, variant.index_type)
        loops = LoopSchedule(ExpressionWriter(scope, self.fault_code, variant.atomic))
        text = loops.render()
        self.bytes_moved += loops.bytes_moved()
        self.buffer_bytes = max(self.buffer_bytes, variant.tiling.buffer_bytes)  # the parts use the same room in turn
        self.uses_libdevice |= scope.uses_libdevice
        self.helpers |= scope.helpers
        tiles = {name: extent for name, extent in scope.constants.items() if name != WARPS}
        self._warps = max(self._warps, scope.constants.get(WARPS, 0))
        function = self._functions.setdefault((text, tuple(tiles.values())), f"part{len(self._functions)}")
        constants = {f"{function.upper()}_{name}": extent for name, extent in tiles.items()}
        self.constants |= constants
        typed = zip(scope.arguments, scope.signature.values())
        names = [self._given.setdefault(pair, f"arg{len(self._given)}") for pair in typed]
        return _Call(function, start, [*names, *[FAULT] * variant.kernel.checks, *constants])
