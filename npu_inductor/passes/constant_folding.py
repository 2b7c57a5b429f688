"""Runs the kernels that read only constants, once, while compiling."""

from dataclasses import replace

import torch

from npu_inductor.errors import KernelError
from npu_inductor.ir import dependence, nodes
from npu_inductor.ir.buffers import Buffer, Opaque
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.steps import Effect, Region, buffers_in
from npu_inductor.ir.tools.interpreter import Interpreter
from npu_inductor.passes import Context
from npu_inductor.passes.quantisation.weights import unpacks_weight


def fold_constants(program: Program, context: Context) -> Program:
    """Folds each result that is no larger than twice what it is made from, and widens no quantised weight."""
    constants = dict(program.constants)
    writers = dependence.writers(program)
    writers.update(nodes.resources(program.outputs) - program.given)  # a result must be a new tensor at each call
    for call in nodes.all_steps(program.steps):  # and an eager view may be one
        if isinstance(call, nodes.Call) and Effect.ALIASES in call.effects:
            writers.update(call.reads - program.given)
    fixed = {holder for holder in constants if isinstance(holder, Buffer) and writers[holder] == 1}

    def fold(region: Region) -> Region:
        kept = []
        for step in region:
            if step.regions:
                step = step.with_regions(*map(fold, step.regions))
            elif isinstance(step, Kernel) and step.reads and step.reads <= fixed and not unpacks_weight(step):
                read = sum(step.footprint(load.access) for load in step.loads)
                small = sum(step.footprint(store.access) for store in step.stores) <= 2 * read
                if small and all(writers[buffer] == 1 for buffer in step.writes) and _run(step, constants):
                    fixed.update(step.writes)
                    continue
            kept.append(step)
        return tuple(kept)

    return drop_unused_constants(replace(program, steps=fold(program.steps), constants=constants)) if fixed else program


def _run(kernel: Kernel, constants: dict[Buffer | Opaque, torch.Tensor]) -> bool:
    """Runs a kernel on the CPU, and adds its results to the constants. Returns False if it has to stay."""
    state: dict[Buffer, torch.Tensor] = {holder: constants[holder].cpu() for holder in buffers_in(kernel.reads)}
    if any(copy.stride() != constants[holder].stride() for holder, copy in state.items()):  # its gaps were closed
        return False
    try:
        Interpreter(state).run((kernel,))
    except KernelError:  # it is raised when the kernel runs, if it ever does
        return False
    constants.update({buffer: state[buffer].to(buffer.device) for buffer in buffers_in(kernel.writes)})
    return True


def drop_unused_constants(program: Program) -> Program:
    used = nodes.resources(program.outputs).union(*(step.reads | step.writes for step in program.steps))
    return replace(program, constants={holder: value for holder, value in program.constants.items() if holder in used})
