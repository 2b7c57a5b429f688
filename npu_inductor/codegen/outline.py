"""Describes a program's steps for the report. A plan carries this, so a cache hit is reported like a compile."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from npu_inductor.ir import nodes
from npu_inductor.ir.contractions import Contraction
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.steps import buffers_in
from npu_inductor.ir.tools.printer import declaration
from npu_inductor.plan import Entry
from npu_inductor.plan.reasons import Reason


def entries(program: nodes.Program, names: Mapping[nodes.Step, Sequence[str]]) -> tuple[Entry, ...]:
    """Describes the program's steps. `names` has the kernels that each step became."""
    numbers = itertools.count()
    writers: dict[nodes.Resource, list[int]] = {}

    def entry(step: nodes.Step) -> Entry:
        number, reads = next(numbers), step.own_reads
        after = sorted({writer for read in reads for writer in writers.get(read, ())})
        for written in step.own_writes:
            writers.setdefault(written, []).append(number)
        kind, note = _kind(step)
        return Entry(
            kind,
            tuple(names.get(step, ())),
            tuple(origin.op for origin in step.origins),
            tuple(dict.fromkeys(origin.location for origin in step.origins if origin.location)),
            note,
            tuple(after),
            _tensors(reads),
            _tensors(step.own_writes),
            tuple(map(region, step.regions)),
            any(kernel.when is not None for kernel in _kernels(step)),
        )

    def region(steps: nodes.Region) -> tuple[Entry, ...]:
        return tuple(entry(step) for step in steps if is_shown(step))

    return region(program.steps)


def user_lines(program: nodes.Program) -> dict[str, str]:
    """Gives the user's code at each location."""
    origins = (origin for step in nodes.all_steps(program.steps) for origin in step.origins)
    return {origin.location: origin.code for origin in origins if origin.location}


def is_shown(step: nodes.Step) -> bool:
    is_wait = isinstance(step, nodes.Call) and step.kind is nodes.CallKind.WAIT
    return not (is_wait or isinstance(step, nodes.Assign | nodes.Assert))


def _kernels(step: nodes.Step) -> list[Kernel]:
    return [form for form in [form for _, form in step.forms] or [step] if isinstance(form, Kernel)]


def _kind(step: nodes.Step) -> tuple[str, str]:
    match step:
        case nodes.Call(reason=Reason() as reason):
            return "eager", reason.explain(step.detail)
        case nodes.Call(kind=nodes.CallKind.COLLECTIVE):
            return "library", ""
        case nodes.Call():
            return "library" if step.is_library else "transfer", ""
        case nodes.If(decision=decision):
            return "branch", f"{decision.strategy.value}: {decision.reason}" if decision else "host"
        case nodes.LoopStep(decision=decision):
            return "loop", f"{decision.strategy.value}: {decision.reason}" if decision else "host"
        case nodes.LoopKernel():
            return "kernel", "a whole loop, on one core" if step.on_one_core else "all trips of a recurrence"
        case Contraction():
            return "kernel", step.title
    kernel = _kernels(step)[0]
    extents = [str(size) for size in kernel.sizes]
    note = " × ".join(extents[: kernel.outer]) or "1"
    if kernel.inner_axes:
        note += f", {'scattering' if kernel.collides else 'reducing'} {' × '.join(extents[kernel.outer :])}"
    return "kernel", note


def _tensors(resources: Iterable[nodes.Resource]) -> tuple[str, ...]:
    return tuple(map(declaration, buffers_in(resources)))
