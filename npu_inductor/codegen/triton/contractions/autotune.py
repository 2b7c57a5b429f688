"""Times a generated matmul against the library's on the device, and remembers the winner for that model of device."""

import hashlib
import os
from dataclasses import replace

import torch

from npu_inductor.cache import store
from npu_inductor.codegen.plan_builder import make_plan
from npu_inductor.codegen.triton.contractions.schedule import schedule_contractions
from npu_inductor.codegen.triton.emitter import TritonEmitter
from npu_inductor.codegen.triton.passes import PASSES
from npu_inductor.ir import dependence, sizes
from npu_inductor.ir.buffers import Buffer
from npu_inductor.ir.contractions import Matmul
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.steps import Region, Resource, Step, buffers_in, name_order, resources, union
from npu_inductor.passes import Context
from npu_inductor.passes.fusion.epilogues import place, splice_epilogues
from npu_inductor.passes.select_implementation import saving_launches, why_not_generated
from npu_inductor.runtime.executor import Executable
from npu_inductor.runtime.triton.drivers import driver_for


def time_against_library(program: Program, context: Context) -> Program:
    """Has each product generated that is faster so, with the kernel that it would take in, at the example's sizes."""
    target, options = context
    if not options.autotune or options.matmul != "auto" or options.dry_run or target.has_routines:
        return program
    if not driver_for(target.device).is_timed or os.environ.get("NPU_INDUCTOR_AUTOTUNE") == "0":
        return program
    if program.reads_storage or torch.get_device_module(target.device).is_current_stream_capturing():
        return program
    readers = dependence.readers(program)

    def choose(region: Region) -> Region:
        decided = saving_launches(region, target)

        def chosen(step: Step) -> Step:
            if type(step) is not Matmul or not step.library or step in decided or why_not_generated(step, target):
                return step
            alone = readers[step.out.buffer] == 1
            after = tuple(other for other in region if alone and _may_be_timed_with(other, step))
            return replace(step, library=None) if _generated_wins(step, after, context) else step

        return tuple(map(chosen, region))

    return program.map_regions(choose)


def _may_be_timed_with(step: Step, product: Matmul) -> bool:
    """Tells whether a step is a consumer of the product that runs safely on made-up data."""
    if not isinstance(step, Kernel) or product.out.buffer not in step.reads or step.inner_axes or step.checks:
        return False
    return all(access.is_plain for access in step.accesses) and place(step, [product]) is not None


def _generated_wins(step: Matmul, after: Region, context: Context) -> bool:
    assert step.library
    ours = _load((replace(step, library=None), *after), context)
    plan, launcher = ours[0].plan, ours[0].launcher
    assert launcher
    # Neither names nor comments count, so the layers of a model are timed once.
    code = [line for line in plan.kernels[0].source.splitlines() if not line.startswith(("#", "def "))]
    layouts = [_example_layout(held) for held in ours[1]]
    identity = repr((launcher.device_name(), torch.__version__, step.library.op, code, layouts))
    key = hashlib.sha256(identity.encode()).hexdigest()[:32]
    if (winner := store.read("tiles", key)) is None:
        times = []
        for executable, inputs in (ours, _load((step.library, *after), context)):
            function, args = executable.function(), list(map(_example, inputs))
            with torch.no_grad(), torch.autocast(context.target.device.type, enabled=False):
                times.append(launcher.time(lambda: function(*args)))  # noqa: B023
        store.write("tiles", key, winner := b"kernel" if times[0] < times[1] else b"library")
    return winner == b"kernel"


def _load(steps: Region, context: Context) -> tuple[Executable, list[Resource]]:
    """Compiles steps as a program of their own, and lists its inputs."""
    results = tuple(buffer.whole for buffer in buffers_in(steps[-1].writes))
    used = union(step.reads for step in steps) - steps[0].writes
    used |= resources([buffer.whole for buffer in buffers_in(used)])
    inputs = sorted(used, key=name_order)
    program = schedule_contractions(splice_epilogues(Program(tuple(inputs), (), steps, results), context), context)
    for each in PASSES:
        program = each.run(program, context)
    emitter = TritonEmitter(context.target, autotune=True)
    return Executable(make_plan(program, context.target, emitter), {}), inputs


def _example_layout(held: Resource) -> object:
    if not isinstance(held, Buffer):
        return _example(held)
    return held.dtype, [*map(sizes.hint, held.shape)], [*map(sizes.hint, held.strides)]


def _example(held: Resource) -> object:
    if isinstance(held, sizes.Symbol):
        return held.kind_of(held.hint)
    assert isinstance(held, Buffer)
    memory = torch.zeros(sizes.hint(held.span), dtype=held.dtype, device=held.device)
    return memory.as_strided([*map(sizes.hint, held.shape)], [*map(sizes.hint, held.strides)])
