"""Turns each switch into nested two-way branches, which is what conditional nodes and predicated kernels offer."""

from npu_inductor.ir import sizes
from npu_inductor.ir.buffers import View
from npu_inductor.ir.contractions import Lambda
from npu_inductor.ir.nodes import If, Program, Switch
from npu_inductor.ir.rewriting import BufferCloner
from npu_inductor.ir.scalar_ops import BOOL, STORAGE
from npu_inductor.ir.steps import Region, Step
from npu_inductor.ir.values import Parameter
from npu_inductor.passes import Context


def expand_switches(program: Program, context: Context) -> Program:
    cloner = BufferCloner(program)

    def expand(step: Step) -> Region:
        if not isinstance(step, Switch) or isinstance(step, If):
            return (step,)
        selector, tests, chain = step.selector, list[Step](), step.regions[-1]
        for case in reversed(range(len(step.regions) - 1)):
            predicate: View | sizes.Scalar
            if isinstance(selector, View):
                predicate = cloner.dense(BOOL, (), selector.buffer.device)
                is_case = Lambda(Parameter(0, STORAGE[selector.dtype][0]) <= case)
                tests.append(is_case.over(selector, predicate, step.origins))
            else:
                predicate = sizes.apply("le", selector, case)
            chain = (If(predicate, (step.regions[case], chain), step.origin),)
        return (*tests, *chain)

    return program.map_regions(lambda region: tuple(new for old in region for new in expand(old)))
