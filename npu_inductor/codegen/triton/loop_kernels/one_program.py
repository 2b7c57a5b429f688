"""Writes a loop that one program runs: a function for each kernel, and the branches and loops that call them."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from npu_inductor import plan
from npu_inductor.codegen import templates
from npu_inductor.codegen.triton.bundles import Caller, PartScope
from npu_inductor.codegen.triton.loop_kernels.parts import TripScope, is_set, writer_in_loop
from npu_inductor.codegen.triton.loops import LoopSchedule
from npu_inductor.codegen.triton.passes.variants import KernelVariant
from npu_inductor.ir import nodes
from npu_inductor.ir import sizes as sz
from npu_inductor.ir.buffers import View
from npu_inductor.ir.steps import Region, Step, all_steps
from npu_inductor.ir.values import Fault, Load, Op, Value
from npu_inductor.passes.loops.one_core import trips
from npu_inductor.plan.triton_abi import FAULT
from npu_inductor.targets.triton import TritonTarget


class _Scope(TripScope, PartScope):
    @property
    def parameters(self) -> list[str]:
        return [*self.trips.values(), *super().parameters]


class _Statement(NamedTuple):
    """Holds a call, a branch or a loop. The template has a form for each kind."""

    kind: Literal["part", "counted", "loop", "branch"]
    head: str
    regions: tuple[list["_Statement"], ...] = ()


class LoopWriter(Caller):
    """Writes a whole loop as a kernel that one program runs.

    With `stops`, a `While` ends once a fault is recorded, since the harmless value may keep it going for ever.
    """

    def __init__(
        self,
        step: nodes.LoopKernel,
        variants: Mapping[Step, KernelVariant],
        target: TritonTarget,
        fault_code: Callable[[Fault], int],
        follows_checks: bool,
    ) -> None:
        super().__init__(target)
        self.step, self.variants, self.fault_code = step, variants, fault_code
        self.checks = any(variant.kernel.checks for variant in variants.values())
        has_while = any(isinstance(inner, nodes.While) for inner in all_steps((step.loop,)))
        self.stops = has_while and (self.checks or follows_checks)
        self.checks |= self.stops
        self._statements, self.bytes_moved = self._region((step.loop,), {})
        if step.when is not None:
            self._statements = [_Statement("branch", self._predicate(step.when), (self._statements,))]

    def render(self) -> str:
        faulted = is_set(FAULT, self.target) if self.stops else None
        return templates.render(
            "triton/one_program.py.j2", scope=self, functions=self.functions, steps=self._statements, faulted=faulted
        )

    def _region(self, region: Region, indices: dict[sz.Symbol, str]) -> tuple[list[_Statement], int]:
        """Gives the statements, and the bytes that they move."""
        statements, moved = [], 0
        for step in region:
            if step in self.variants:
                scope = _Scope(self.variants[step], self.target, indices)
                loops = LoopSchedule(writer_in_loop(scope, self.fault_code, self.step.writes))
                function, arguments = self.part(loops)
                arguments = [*indices.values(), "tl.program_id(0)", *arguments]
                statements.append(_Statement("part", f"{function}({', '.join(arguments)})"))
                moved += loops.bytes_moved()
            elif isinstance(step, nodes.For):
                name, count = f"trip{len(indices)}", self.given(plan.Computed(sz.to_plain(step.count)), "i64")
                body, each = self._region(step.body, indices | {step.index: name})
                statements.append(_Statement("counted", f"{name} in range(0, {count})", (body,)))
                moved += each * trips(step)
            elif isinstance(step, nodes.While | nodes.If):
                assert isinstance(step.predicate, View)
                regions, each_region = zip(*(self._region(inner, indices) for inner in step.regions))
                is_loop, flag = isinstance(step, nodes.While), self._flag(step.predicate.buffer.name)
                statements.append(_Statement("loop" if is_loop else "branch", flag, regions))
                moved += sum(each_region) if is_loop else max(each_region)
        return statements, moved

    def _flag(self, name: str, offset: sz.Size = 0) -> str:
        shift = "" if offset == 0 else f" + {self.given(plan.Computed(sz.to_plain(offset)), 'i64')}"
        return is_set(self.given(plan.Variable(name), "*i8") + shift, self.target)

    def _predicate(self, value: Value) -> str:
        """Spells the predicate of the branches around the loop, which joins flags and their negations."""
        if isinstance(value, Load):
            return self._flag(value.access.buffer.name, value.access.index.offset)
        assert isinstance(value, Op)
        return {"not": "({}) == 0", "and": "({}) & ({})"}[value.name].format(*map(self._predicate, value.args))
