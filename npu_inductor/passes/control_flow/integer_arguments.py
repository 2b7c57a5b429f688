"""Has kernels load the Python integers that they only compute with, so that one device graph serves every value."""

from dataclasses import replace

import torch

from npu_inductor.ir import dependence, nodes, sizes
from npu_inductor.ir.buffers import Buffer
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.rewriting import BufferCloner
from npu_inductor.ir.scalar_ops import I64
from npu_inductor.ir.steps import Origin, Step
from npu_inductor.ir.values import Access, Const, Load, Value, cast
from npu_inductor.passes import Context


def read_integers_from_memory(program: nodes.Program, context: Context) -> nodes.Program:
    """Sends each to the device ahead of the graph. One that is also a size or an address picks the graph anyway."""
    device = context.target.device
    given = {held for held in program.inputs if isinstance(held, sizes.Symbol) and held.kind_of is int}
    if not (program.graphs and given) or device.type == "cpu":
        return program
    given &= dependence.uses(program.steps).keys()
    loading, _ = _loading(program, given, device)
    if not (given := given - dependence.uses(loading.steps).keys()):
        return program
    loading, uploads = _loading(program, given, device)
    return replace(loading, steps=(*uploads, *loading.steps))


def _loading(
    program: nodes.Program, symbols: set[sizes.Symbol], device: torch.device
) -> tuple[nodes.Program, list[Step]]:
    """Returns the program with loads for the integers that are made of these symbols, and the steps that send them."""
    cloner, sent, uploads = BufferCloner(program), dict[sizes.Scalar, Buffer](), list[Step]()

    def send(number: sizes.Scalar, origin: Origin) -> Buffer:
        if number not in sent:
            here, there = (Buffer(next(cloner.names), I64, (), (), place) for place in (torch.device("cpu"), device))
            for op, source, made in (("scalar_tensor", number, here), ("_to_copy", here.whole, there)):
                options = {"dtype": I64, "device": made.device}
                uploads.append(nodes.Call(f"aten.{op}.default", (source,), options, made, origin))
            sent[number] = there
        return sent[number]

    def is_sent(number: sizes.Scalar) -> bool:
        used = sizes.symbols([number])
        return bool(used) and used <= symbols and sizes.kind(number) is int and not sizes.may_raise(number)

    def loading(step: Step) -> Step:
        if not isinstance(step, Kernel) or symbols.isdisjoint(step.reads):
            return step
        loads: dict[Value, Value] = {}
        for value in step.values:
            if isinstance(value, Const) and is_sent(value.value):
                access = Access(send(value.value, step.origins[0]), I64, Index.constant(0, step.rank))
                loads[value] = cast(Load(access), value.dtype)
        return step.substitute(loads)

    return program.map_regions(lambda region: tuple(map(loading, region))), uploads
