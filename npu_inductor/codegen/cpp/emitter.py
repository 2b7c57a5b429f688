"""Emits consecutive kernels for the host, with the branches and loops around them, as one C function."""

import functools
from collections.abc import Set
from typing import Any

from npu_inductor import plan
from npu_inductor.codegen import templates
from npu_inductor.codegen.cpp.forms import Prototype
from npu_inductor.codegen.cpp.routines import ROUTINES, CallWriter, routine_of
from npu_inductor.codegen.cpp.scalars import Scalars
from npu_inductor.codegen.cpp.schedules import Scheme
from npu_inductor.codegen.cpp.statements import Statements
from npu_inductor.codegen.emitter import NAME, Emitter
from npu_inductor.codegen.memory_plan import assign_slots
from npu_inductor.ir import nodes, sizes
from npu_inductor.ir.buffers import Buffer, View
from npu_inductor.ir.contractions import Contraction
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.steps import union
from npu_inductor.passes.loops.trips import is_recurrence
from npu_inductor.runtime.host import toolchain
from npu_inductor.targets.base import Target
from npu_inductor.targets.host import HostTarget

HEADERS = (
    "runtime.h",
    "threads.h",
    "simd.h",
    "simd_ops.h",
    "simd_memory.h",
    "vecmath.h",
    "dense.h",
    "loops.h",
    "scatter.h",
)
# Kernels go into translation units of about this many characters, which build in parallel.
_UNIT_SIZE = 12_000


class CppEmitter(Emitter):
    gathers_runs = True

    def __init__(self, target: Target) -> None:
        super().__init__()
        assert isinstance(target, HostTarget)
        self.target = target
        self._prototypes: dict[str, str] = {}
        self._regions: list[str] = []
        self._routines: dict[tuple[str, str], None] = {}

    def takes(self, step: nodes.Step) -> bool:
        return nodes.is_native(step)

    def emit(self, steps: nodes.Region, private: frozenset[Buffer]) -> list[plan.Step]:
        size, called = Scalars("s"), dict[str, None]()
        body = self._region(steps, size, called)
        used = union(step.reads | step.writes for step in steps)
        tensors = sorted(buffer.name for buffer in used - private if isinstance(buffer, Buffer))
        slots = [
            {"buffers": [buffer.name for buffer in slot], "bytes": _largest(slot, size)}
            for slot in assign_slots(steps, private)
        ]
        floats = [value for value in size.names if sizes.kind(value) is float]
        integers = [value for value in size.names if value not in floats]
        name = f"region_{len(self._regions)}"
        text = templates.render(
            "cpp/region.j2",
            name=name,
            tensors=tensors,
            integers=[size.names[value] for value in integers],
            floats=[size.names[value] for value in floats],
            slots=slots,
            loops=any(isinstance(step, nodes.LoopStep) for step in nodes.all_steps(steps)),
            body=body,
        )
        self._regions.append(text)
        plain_integers, plain_floats = (tuple(map(sizes.to_plain, values)) for values in (integers, floats))
        return [plan.Native(name, tuple(tensors), plain_integers, plain_floats, tuple(called))]

    def finish(self) -> dict[str, Any]:
        if not self._regions:
            return super().finish()
        units = [""]
        for kernel in self.kernels:
            if len(units[-1]) > _UNIT_SIZE:
                units.append("")
            units[-1] += kernel.source + "\n"
        units[-1] += "".join(self._prototypes.values()) + "\n" + "\n".join(self._regions)
        units += (routine_unit(file) + instance for file, instance in self._routines)
        return {**super().finish(), "isa": self.target.isa, "header": header(), "units": tuple(units)}

    def _region(self, steps: nodes.Region, size: Scalars, called: dict[str, None]) -> list[str]:
        lines = []
        for step in steps:
            loop = step if isinstance(step, nodes.For) and is_recurrence(step) else None
            if isinstance(work := loop.body[0] if loop else step, Kernel | Contraction):
                name, text = self._define(work, loop)
                called[name] = None
                self.names[work] = [name]
                lines.append(f"NPU_RUN({name}, {', '.join(text.arguments(size))});")
                continue
            if isinstance(step, nodes.For):
                size.indices[step.index] = index = f"trip{len(size.indices)}"
                body = self._region(step.body, size, called)
                lines.append(templates.render("cpp/for.j2", index=index, count=size(step.count), body=body).rstrip())
                continue
            assert isinstance(step, nodes.If | nodes.While), step
            regions = [self._region(inner, size, called) for inner in step.regions]
            predicate = step.predicate
            holds = (
                f"{predicate.buffer.name}[{size(predicate.offset)}]" if isinstance(predicate, View) else size(predicate)
            )
            template = "cpp/if.j2" if isinstance(step, nodes.If) else "cpp/while.j2"
            lines.append(templates.render(template, holds=holds, regions=regions).rstrip())
        return lines

    def _define(self, step: Kernel | Contraction, loop: nodes.For | None) -> tuple[str, Statements]:
        """Registers a step's kernel, which also makes the trips of `loop`. Returns its name and its writer."""
        if isinstance(step, Kernel):
            writer: Scheme | CallWriter = Scheme(step, self.target.lanes, self.fault_code, loop)
        else:
            routine = routine_of(step)
            self._routines[routine.file, routine.instance] = None
            self._routines.update(dict.fromkeys((file, "") for file in routine.calls))
            writer = CallWriter(step, self.target.lanes, self.fault_code)
        form = writer.form()
        function = Prototype(NAME, writer.text.parameters())
        name = self.register(step, form.render(function), "//")
        self._prototypes[name] = f"NPU_KERNEL void {name}({function.declared});\n"
        return name, writer.text


def header() -> str:
    return "".join(templates.library_file(name) for name in HEADERS)


def routine_unit(file: str) -> str:
    return templates.library_file("microkernel.h") + templates.library_file(file)


def build_ahead(functions: Set[str]) -> None:
    """Starts on the routines that these torch functions may need. They take seconds, and depend on no graph."""
    if files := {routine.file for routine in ROUTINES.values() if not functions.isdisjoint(routine.users)}:
        toolchain.build_ahead([header() + routine_unit(file) for file in files], toolchain.best_isa())


def _largest(buffers: list[Buffer], size: Scalars) -> str:
    """Writes the size in bytes of the largest buffer. The span of an empty tensor can come out negative."""
    spans = dict.fromkeys(sizes.normal(buffer.span * buffer.dtype.itemsize) for buffer in buffers)
    fixed = max((span for span in spans if sizes.is_static(span)), default=0)
    return functools.reduce(
        lambda a, b: f"most({a}, {size(b)})", [s for s in spans if not sizes.is_static(s)], str(fixed)
    )
