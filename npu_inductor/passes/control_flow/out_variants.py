"""Where a library matmul is only copied into its branch's result, gives it that result as its `out`."""

from dataclasses import replace

from npu_inductor.ir import dependence, sizes
from npu_inductor.ir.buffers import Buffer, View
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.nodes import Call, If, Program
from npu_inductor.ir.steps import Region, Step
from npu_inductor.ir.values import Access, Load
from npu_inductor.passes import Context
from npu_inductor.plan.copies import OUT_VARIANTS, has_out_variant


def use_out_variants(program: Program, context: Context) -> Program:
    uses = dependence.all_uses(program)

    def in_side(side: Region) -> Region:
        steps = list(side)
        for call in side:
            if not (isinstance(call, Call) and isinstance(call.results, Buffer)):
                continue
            if not has_out_variant(call.op, call.results):
                continue
            made, later = call.results, steps[steps.index(call) + 1 :]
            copy = next((step for step in later if made in step.reads), None)
            if uses[made] != 2 or not isinstance(copy, Kernel) or (out := _copied_whole(copy, made)) is None:
                continue
            if not any(out.buffer in step.reads | step.writes for step in (call, *later[: later.index(copy)])):
                direct = replace(call, op=OUT_VARIANTS[call.op], kwargs={**call.kwargs, "out": out}, results=None)
                steps[steps.index(call)] = replace(direct, mutates=(out.buffer,))
                steps.remove(copy)
        return tuple(steps)

    def in_branch(step: Step) -> Step:
        return step.with_regions(*map(in_side, step.regions)) if isinstance(step, If) else step

    return program.map_regions(lambda region: tuple(map(in_branch, region)))


def _copied_whole(kernel: Kernel, source: Buffer) -> View | None:
    """Finds where a kernel that does nothing else copies a contiguous buffer to, in the shape of that buffer."""
    access, value, _ = kernel.stores[0]
    if len(kernel.stores) > 1 or kernel.scatters or kernel.when is not None or not isinstance(value, Load):
        return None
    in_order = Access(source, source.dtype, Index((1,)))
    count, target = sizes.product(source.shape), access.buffer
    same = value.access == in_order == access._replace(buffer=source) and target.dtype == source.dtype
    whole = kernel.sizes == (count,) and sizes.product(target.shape) == count
    contiguous = source.strides == sizes.contiguous_strides(source.shape)
    return replace(source.whole, buffer=target) if same and whole and contiguous else None
