"""Has kernels load the Python floats that they took as arguments, whose values a device graph would keep."""

from dataclasses import replace

from npu_inductor.ir import dependence, nodes
from npu_inductor.ir.buffers import Buffer, View
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.rewriting import BufferCloner
from npu_inductor.ir.scalar_ops import F32
from npu_inductor.ir.steps import Step
from npu_inductor.ir.values import Access, Const, Load, Value
from npu_inductor.targets.base import Target


def read_floats_from_memory(program: nodes.Program, target: Target) -> nodes.Program:
    """Sends each float to the device where the host had read it. Any other use of it keeps the host's number."""
    cloner = BufferCloner(program)
    sent = {
        step: Buffer(next(cloner.names), F32, (), (), target.device)
        for step in program.steps
        if isinstance(step, nodes.Assign) and step.symbol.kind_of is float and _is_on_cpu(step.value)
    }
    if not sent:
        return program

    def loading(step: Step) -> Step:
        if not isinstance(step, Kernel):
            return step
        loads: dict[Value, Value] = {
            Const(read.symbol, F32): Load(Access(buffer, F32, Index.constant(0, step.rank)))
            for read, buffer in sent.items()
            if read.symbol in step.reads
        }
        return step.substitute(loads)

    program = program.map_regions(lambda region: tuple(map(loading, region)))
    used, steps = dependence.all_uses(program), list[Step]()
    for step in program.steps:
        if isinstance(step, nodes.Assign) and step in sent:
            options = {"dtype": F32, "device": target.device}
            upload = nodes.Call("aten._to_copy.default", (step.value,), options, sent[step], step.origin)
            steps += [upload] * bool(used[sent[step]]) + [step] * (used[step.symbol] > 1)
        else:
            steps.append(step)
    return replace(program, steps=tuple(steps))


def _is_on_cpu(value: object) -> bool:
    return isinstance(value, View) and value.buffer.device.type == "cpu" and not value.shape
