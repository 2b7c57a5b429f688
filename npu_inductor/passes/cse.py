"""Computes once what a program computes again and again, such as the attention mask that each layer converts."""

from collections import Counter

from npu_inductor.ir import dependence, nodes, rewriting
from npu_inductor.ir.buffers import Buffer
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.steps import Effect, Region, Resource
from npu_inductor.passes import Context
from npu_inductor.plan.reasons import Reason


def eliminate_common_subexpressions(program: Program, context: Context) -> Program:
    writers = dependence.writers(program)
    # Tensors that the user can reach must not come to share memory.
    eager = [step for step in nodes.all_steps(program.steps) if isinstance(step, nodes.Call) and step.reason]
    visible = nodes.resources(program.outputs).union(*(call.reads for call in eager))
    # Memory may then change where no step says so. A custom op writes only to buffers of its own.
    if any(Effect.ALIASES in c.effects or (c.mutates and c.reason is not Reason.CUSTOM_OP) for c in eager):
        return program

    def remove(region: Region) -> Region:
        first: dict[object, Buffer] = {}
        names: dict[Buffer, Buffer] = {}
        versions: Counter[Resource] = Counter()  # how often each has been written so far
        kept = []
        for step in region:
            step = rewriting.rename(step, names)
            if isinstance(step, Kernel) and len(step.stores) == 1 and not step.scatters:
                access, value, _ = step.stores[0]
                result = access.buffer
                if result not in visible and writers[result] == 1:
                    layout = (result.dtype, result.shape, result.strides, access.dtype, access.index)
                    read = frozenset((used, versions[used]) for used in step.reads)
                    earlier = first.setdefault((step.sizes, step.outer, step.when, value, layout, read), result)
                    if earlier is not result:
                        names[result] = earlier
                        continue
            versions.update(step.writes)
            kept.append(step)
        return tuple(kept)

    return program.map_regions(remove)
