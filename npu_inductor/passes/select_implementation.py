"""Chooses who computes each contraction: a routine of the target's own, or PyTorch's library."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from npu_inductor.errors import OptionError
from npu_inductor.ir import dependence, sizes
from npu_inductor.ir.buffers import View
from npu_inductor.ir.contractions import (
    CHANNELS_LAST,
    IDENTITY,
    MATRIX_FLOATS,
    Attention,
    AttentionBackward,
    Contraction,
    Convolution,
    GroupedMatmul,
    Matmul,
    Product,
    QuantisedMatmul,
)
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.nodes import Call, CallKind, Program
from npu_inductor.ir.rewriting import BufferCloner
from npu_inductor.ir.scalar_ops import F32, STORAGE
from npu_inductor.ir.steps import Effect, Region, Resource, Step
from npu_inductor.passes import Context
from npu_inductor.passes.fusion.epilogues import place
from npu_inductor.targets.base import Target

# From these sizes on a product is bound by arithmetic, of which a matrix unit has several times more than vectors have.
_TILE_ROWS, _TILE_SIDE = 32, 256
FEW_ROWS = 16  # one tile of a matrix unit holds them, and memory bounds their product
_CONTRACTIONS = re.compile(r"attention|matmul|linear|(mm|mv|dot)\.")


def has_routine(step: Contraction, target: Target) -> bool:
    """Tells whether the target's own code can compute a contraction, and should."""
    views = [view for view in (*step.operands, *step.results) if isinstance(view, View)]
    if not target.has_routines:
        return step.library is None and not why_not_generated(step, target)
    if any(0 in view.shape for view in views):
        return False
    match step:
        case GroupedMatmul():
            return True
        case QuantisedMatmul() | Matmul(a=View(dtype=torch.int8 | torch.uint8), b=View(dtype=torch.int8)):
            return True
        case Matmul(a=a, b=b):
            large = sizes.hint(a.shape[1]) >= _TILE_ROWS and min(map(sizes.hint, b.shape[1:])) >= _TILE_SIDE
            for_tiles = large and a.dtype == torch.bfloat16 and target.has_bf16_tiles and step.library is not None
            return a.dtype in MATRIX_FLOATS and not for_tiles
        case Convolution(a=a, b=b, groups=groups):
            return a.dtype == F32 and (groups == 1 or groups == a.shape[1] == b.shape[0]) and not sizes.symbols(b.shape)
        case Attention(q=q, k=k, v=v):
            is_forward = not isinstance(step, AttentionBackward)
            grouped = k.shape[:3] == v.shape[:3] and q.shape[0] == k.shape[0] and sizes.divide(q.shape[1], k.shape[1])
            rows_dense = all(view.strides[3] == 1 for view in views if view.rank == 4)
            is_plain = k.shape == v.shape and (step.score_mod is None or step.mask is not None)
            return bool(
                q.dtype in MATRIX_FLOATS and grouped and rows_dense and (is_forward or is_plain) and step.logsumexp
            )
    return False


def why_not_generated(step: Contraction, target: Target) -> str:
    """Says why the target's own code cannot compute a contraction, or gives "" if it can."""
    if any(isinstance(view, View) and 0 in view.shape for view in (*step.operands, *step.results)):
        return "one of its tensors has no elements"
    if target.has_routines:
        return "" if has_routine(replace(step, library=None), target) else "no routine takes its types and layout"
    match step:
        case Matmul(a=a):
            return "" if a.dtype in (*MATRIX_FLOATS, torch.int8) else f"a matrix unit takes no {a.dtype}"
        case AttentionBackward():
            return "no kernel computes this gradient"
        case Attention(q=q, k=k, v=v):
            if step.library and step.library.writes - {view.buffer for view in step.results}:
                return "its gradient needs statistics in the library's own form"
            if k.shape[:3] != v.shape[:3] or q.shape[0] != k.shape[0]:
                return "its tensors differ in their batch or heads"
            return (
                ""
                if q.dtype == k.dtype == v.dtype and q.dtype in MATRIX_FLOATS
                else f"a matrix unit takes no {q.dtype}"
            )
        case GroupedMatmul():
            return ""
    return f"no template generates {step.title}"


def can_share_launch(parts: Sequence[Matmul], target: Target) -> bool:
    """Tells whether independent generated products can be the parts of one `Matmuls`."""
    alike = all(type(part) is Matmul and (part.a, part.when) == (parts[0].a, parts[0].when) for part in parts)
    # They share one tile. One that suits some ways to split k can overflow the chip with others.
    return alike and len({part.b.shape[1:-1] for part in parts}) == 1 and not target.has_routines


def becomes_call(step: Step, target: Target) -> bool:
    """Tells whether PyTorch runs the step, or will unless an option or its neighbours speak for a kernel."""
    return isinstance(step, Call) or (isinstance(step, Contraction) and not has_routine(step, target))


def drop_unused_statistics(program: Program, context: Context) -> Program:
    """Takes from each attention the results for a backward that nothing reads. The host's routine always makes them."""
    readers = dependence.readers(program)

    def trimmed(step: Step) -> Step:
        if type(step) is not Attention or context.target.has_routines:
            return step
        if (call := step.library) and isinstance(call.results, tuple):
            kept = tuple(made if readers[made] or made is step.out.buffer else None for made in call.results)
            step = replace(step, library=call if call.bindings else replace(call, results=kept))
        return replace(step, logsumexp=None) if step.logsumexp and not readers[step.logsumexp.buffer] else step

    return program.map_regions(lambda region: tuple(map(trimmed, region)))


def select_implementations(program: Program, context: Context) -> Program:
    cloner, target = BufferCloner(program), context.target

    def select(region: Region) -> Region:
        gaining = saving_launches(region, target)
        chosen: list[Step] = []
        for step in region:
            if isinstance(step, Call):
                _check_undescribed(step, context)
            if not isinstance(step, Contraction):
                chosen.append(step)
            elif not _is_generated(step, step in gaining or _saves_bytes(step, target), context) and step.library:
                chosen.append(step.library)
            else:
                step = replace(step, library=None)
                chosen += unfused(step, cloner) if isinstance(step, Product) and target.has_routines else (step,)
        return tuple(chosen)

    return program.map_regions(select)


def _is_generated(step: Contraction, gains: bool, context: Context) -> bool:
    option = "attention" if isinstance(step, Attention) else "" if isinstance(step, Convolution) else "matmul"
    forced, why_not = getattr(context.options, option, "auto"), why_not_generated(step, context.target)
    if forced == "auto":
        return has_routine(step, context.target) or (gains and not why_not)
    if why := why_not if forced == "kernel" else "" if step.library else "the library has no op that computes it":
        raise OptionError(f'{option}="{forced}" cannot serve {step.origins[0].text}: {why}.')
    return forced == "kernel"


def _check_undescribed(call: Call, context: Context) -> None:
    """Refuses a library call that no contraction describes, if an option asks for a kernel."""
    option = "attention" if "attention" in call.op else "" if "convolution" in call.op else "matmul"
    is_contraction = call.kind is CallKind.LIBRARY and _CONTRACTIONS.search(call.op)
    if is_contraction and getattr(context.options, option, "auto") == "kernel":
        why = "it drops weights at random" if Effect.DRAWS in call.effects else "no kernel takes these arguments"
        why = "no kernel computes this gradient" if re.search("backward|grad", call.op) else why
        raise OptionError(f'{option}="kernel" cannot serve {call.origin.text}: {why}.')


def is_decoding(queries: object, keys: int) -> bool:
    """Tells whether an attention has one query, or at every call a few against many keys."""
    return isinstance(queries, int) and (queries == 1 or queries <= min(FEW_ROWS, keys // FEW_ROWS))


def _saves_bytes(step: Contraction, target: Target) -> bool:
    """Tells whether memory bounds an attention, and the library would read hidden keys or copies of grouped heads."""
    if not (isinstance(step, Attention) and step.library and is_decoding(step.q.shape[2], sizes.hint(step.k.shape[2]))):
        return False
    return not target.has_routines and (step.score_mod is not None or step.k.buffer not in step.library.reads)


def saving_launches(region: Region, target: Target) -> set[Step]:
    """Finds the products of few rows that can share a launch. Memory bounds them either way, so one launch wins.

    They share it with others of their input, or while decoding with the activation that leads to the next product.
    """
    # A short prompt says nothing of the next one's length.
    takes_prompts = any(isinstance(step, Attention) and sizes.symbols([step.q.shape[2]]) for step in region)
    sharing: dict[View, list[Matmul]] = defaultdict(list)
    for step in region:
        if type(step) is Matmul and not why_not_generated(step, target):
            rows = step.a.shape[1]
            if sizes.known_le(rows, FEW_ROWS) or (sizes.hint(rows) <= FEW_ROWS and not takes_prompts):
                sharing[step.a].append(step)
    found: set[Step] = {part for parts in sharing.values() if len(parts) > 1 for part in parts}
    if any(
        isinstance(step, Attention) and is_decoding(step.q.shape[2], sizes.hint(step.k.shape[2])) for step in region
    ):
        found.update(_before_activations(region, [parts[0] for parts in sharing.values()]))
    return found if target.launch_bound else set()


def _before_activations(region: Region, products: Sequence[Matmul]) -> Iterator[Matmul]:
    readers: dict[Resource, list[Step]] = defaultdict(list)
    for step in region:
        for read in step.reads:
            readers[read].append(step)
    for product in products:
        match readers[product.out.buffer]:
            case [Kernel() as kernel] if not (kernel.inner_axes or kernel.scatters) and place(kernel, [product]):
                if all(readers[made] and all(type(step) is Matmul for step in readers[made]) for made in kernel.writes):
                    yield product


def unfused(step: Product, cloner: BufferCloner) -> Region:
    """Returns a bare product into 32 bits, between kernels for its prologue and epilogue, which fusion then takes."""
    order = CHANNELS_LAST if isinstance(step, Convolution) else None
    bare, before, after = replace(step, prologue=None, epilogue=None), list[Step](), list[Step]()
    if step.prologue or (step.b.dtype != step.a.dtype and step.b.dtype.is_floating_point):
        bare = replace(bare, b=cloner.dense(step.a.dtype, step.b.shape, step.b.buffer.device))
        before.append((step.prologue or IDENTITY).over(step.b, bare.b, step.origins))
    product = cloner.dense(STORAGE[step.a.dtype][0], step.out.shape, step.out.buffer.device, order)
    if step.epilogue or (step.out.dtype, step.out.index) != (product.dtype, product.index):
        bare = replace(bare, out=product)
        after.append((step.epilogue or IDENTITY).over(product, step.out, step.origins))
    return (*before, bare, *after)
