"""Turns each generated contraction into a `Templated` step, with its kernels legalized and its tiles chosen."""

from collections.abc import Callable
from typing import Any

from npu_inductor.codegen.triton.contractions.attention import AttentionTemplate, PartialAttention, split_keys
from npu_inductor.codegen.triton.contractions.grouped import GroupedTemplate
from npu_inductor.codegen.triton.contractions.matmul import MatmulTemplate
from npu_inductor.codegen.triton.contractions.template import Template, Templated, Variant
from npu_inductor.codegen.triton.passes.legalize import legalize
from npu_inductor.codegen.triton.passes.narrow_indices import narrow
from npu_inductor.ir.contractions import Attention, Contraction, GroupedMatmul, Matmul, Matmuls
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.rewriting import BufferCloner
from npu_inductor.ir.scalar_ops import I32, I64
from npu_inductor.ir.steps import Region, Step
from npu_inductor.passes import Context
from npu_inductor.passes.extents import all_of
from npu_inductor.targets.triton import TritonTarget

# Each takes the step, the target, and whether to offer more tiles for timing.
TEMPLATES: dict[type[Contraction], Callable[[Any, TritonTarget, bool], Template]] = {
    Matmul: MatmulTemplate,
    Matmuls: MatmulTemplate,
    Attention: AttentionTemplate,
    PartialAttention: AttentionTemplate,
    GroupedMatmul: GroupedTemplate,
}


def schedule_contractions(program: Program, context: Context) -> Program:
    target = context.target
    assert isinstance(target, TritonTarget)

    def scheduled(step: Step) -> Step:
        if not isinstance(step, Contraction):
            return step
        template = TEMPLATES[type(step)](step, target, context.options.autotune)
        variants = _variants(template, target)
        return Templated(source=step, template=template, variants=variants, origins=step.origins, when=step.when)

    def split(step: Step) -> Region:
        return split_keys(step, target, cloner) if isinstance(step, Attention) else (step,)

    cloner = BufferCloner(program)
    return program.map_regions(lambda region: tuple(scheduled(part) for step in region for part in split(step)))


def _variants(template: Template, target: TritonTarget) -> tuple[Variant, ...]:
    """Lists each tile with 32-bit addresses, and the last with 64-bit ones if a call may need them."""
    wide, tiles = tuple(legalize(kernel, target) for kernel in template.kernels()), template.tiles()
    fallback = Variant(wide, I64, tiles[-1])
    narrowed = [found for kernel in wide if (found := narrow(kernel))]
    if len(narrowed) < len(wide):
        return (fallback,)
    kernels, holds = tuple(found.kernel for found in narrowed), all_of(dict.fromkeys(one.holds for one in narrowed))
    variants = tuple(Variant(kernels, I32, tile._replace(serves=all_of([tile.serves, holds]))) for tile in tiles)
    return variants if holds is True else (*variants, fallback)
