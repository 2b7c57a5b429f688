"""The whole compiler between lowering and emission: the passes of each stage, and last the stages in order."""

from npu_inductor.codegen.cpp.weight_packing import pack_weights
from npu_inductor.codegen.triton import passes as triton
from npu_inductor.codegen.triton.contractions.autotune import time_against_library
from npu_inductor.codegen.triton.contractions.schedule import schedule_contractions
from npu_inductor.codegen.triton.loop_kernels.selection import loops_into_kernels
from npu_inductor.ir.nodes import If, Program, all_steps
from npu_inductor.passes import Pass
from npu_inductor.passes.align_matmuls import align_matmuls
from npu_inductor.passes.constant_folding import fold_constants
from npu_inductor.passes.control_flow import (
    generated_sides,
    hoist_sink,
    if_convert,
    integer_arguments,
    loop_invariants,
    loop_strategy,
    out_variants,
    simplify,
    strategy,
    switches,
)
from npu_inductor.passes.cost_model import capture_if_launch_bound
from npu_inductor.passes.cse import eliminate_common_subexpressions
from npu_inductor.passes.dce import eliminate_dead_code
from npu_inductor.passes.fusion import (
    biases,
    chosen_matrices,
    concatenations,
    epilogues,
    foreach,
    frozen_weights,
    grouped_heads,
    inline,
    merge,
    products,
)
from npu_inductor.passes.in_place import reuse_intermediates, update_in_place
from npu_inductor.passes.key_spans import find_key_spans
from npu_inductor.passes.loops import copies, distribution, one_core
from npu_inductor.passes.overlap_collectives import has_collectives, overlap_collectives
from npu_inductor.passes.peak_memory import free_before_allocating, overwrite_dying_operands
from npu_inductor.passes.quantisation.products import fuse_dequantisation, reads_integers
from npu_inductor.passes.select_implementation import drop_unused_statistics, select_implementations


def _if_it_branches(*passes: Pass) -> list[Pass]:
    def branches(program: Program) -> bool:
        return any(isinstance(step, If) for step in all_steps(program.steps))

    return [each._replace(applies=branches) for each in passes]


def _if_it_loops(*passes: Pass) -> list[Pass]:
    return [each._replace(applies=one_core.has_loops) for each in passes]


# Tracing is wrong about some results that nothing reads, so this one is not optional.
_DCE = Pass("dce", eliminate_dead_code, optional=False)
_RESOLVE_KNOWN = Pass("resolve_known_predicates", simplify.resolve_known)
_INLINE = [Pass("inline", inline.inline_producers), _DCE, Pass("cse", eliminate_common_subexpressions)]
_VERTICAL_MERGE = [Pass("vertical_fusion", merge.fuse_vertically), _DCE]
_VERTICAL_FUSION = [*_INLINE, *_VERTICAL_MERGE]
_HORIZONTAL_FUSION = [*_INLINE, Pass("horizontal_fusion", merge.fuse_horizontally), _DCE]

_CANONICALISE = [
    Pass("expand_switches", switches.expand_switches, optional=False),
    Pass("number_branches", simplify.number_branches, optional=False),
    Pass("choose_graphs", strategy.choose_graphs, optional=False),
    _DCE,
    Pass("update_in_place", update_in_place),
]
_SIMPLIFY_BRANCHES = [
    *_if_it_branches(Pass("share_predicates", simplify.share_predicates), _RESOLVE_KNOWN, _DCE),
    *_if_it_branches(Pass("merge_conds", simplify.merge_conds), _RESOLVE_KNOWN, _DCE),
    *_if_it_branches(Pass("hoist", hoist_sink.hoist), _DCE, Pass("sink", hoist_sink.sink)),
    *_if_it_branches(Pass("if_convert", if_convert.if_convert)),
]
_PREPARE_OPERANDS = [
    Pass("read_chosen_matrices", chosen_matrices.read_chosen_matrices),
    _DCE,
    Pass("fuse_dequantisation", fuse_dequantisation, applies=reads_integers),
    Pass("align_matmuls", align_matmuls),
    Pass("fold_constants", fold_constants),
    Pass("concatenate_weights", frozen_weights.concatenate_weights),
]
_FUSE_VERTICALLY = [
    Pass("gather_updates", foreach.gather_updates),
    *_if_it_loops(Pass("propagate_copies", copies.propagate_copies), _DCE) * 2,  # a backward may flip twice
    *_INLINE,
    Pass("read_grouped_heads", grouped_heads.read_grouped_heads),
    _DCE,
    *_VERTICAL_MERGE,
    Pass("reuse_intermediates", reuse_intermediates),
    Pass("fuse_concatenations", concatenations.fuse_concatenations),
    Pass("hoist_invariants", loop_invariants.hoist_invariants),
    *_if_it_loops(Pass("reduce_products", one_core.reduce_products), *_VERTICAL_FUSION),
]
_SELECT_IMPLEMENTATIONS = [
    Pass("split_products", products.split_products),
    Pass("fuse_biases", biases.fuse_biases),
    Pass("drop_unused_statistics", drop_unused_statistics, optional=False),
    *_if_it_branches(Pass("generate_sides", generated_sides.generate_sides, optional=False)),
    Pass("time_against_library", time_against_library),
    Pass("select_implementations", select_implementations, optional=False),
    Pass("find_key_spans", find_key_spans),
]
_FUSE_HORIZONTALLY = [
    *_HORIZONTAL_FUSION,
    *_if_it_branches(Pass("absorb_neighbours", hoist_sink.absorb_neighbours), *_VERTICAL_FUSION, *_HORIZONTAL_FUSION),
    *_if_it_branches(Pass("merge_sides", if_convert.merge_sides)),
    *_if_it_loops(Pass("distribute_loops", distribution.distribute_loops)),
    Pass("share_updates", foreach.share_updates),
]
_CHOOSE_STRATEGIES = [
    *_if_it_loops(Pass("loops_into_kernels", loops_into_kernels)),
    *_if_it_branches(Pass("choose_strategies", strategy.choose_strategies, optional=False)),
    Pass("choose_loop_strategies", loop_strategy.choose_loop_strategies, optional=False),
    *_if_it_branches(Pass("fuse_negations", strategy.fuse_negations)),
    *_if_it_branches(Pass("use_out_variants", out_variants.use_out_variants)),
]
_PLAN_LAUNCHES = [
    Pass("splice_epilogues", epilogues.splice_epilogues),
    Pass("merge_products", products.merge_products),
    Pass("overlap_collectives", overlap_collectives, optional=False, applies=has_collectives),
    Pass("capture_if_launch_bound", capture_if_launch_bound),
    Pass("read_integers_from_memory", integer_arguments.read_integers_from_memory),
]

# For every target. The IR interpreter can run the result of each.
PORTABLE = [
    *_CANONICALISE,  # one form for branches, and updates in place
    *_SIMPLIFY_BRANCHES,  # merging, code motion and if-conversion
    *_PREPARE_OPERANDS,  # gathered, quantised, padded and constant matrices
    *_FUSE_VERTICALLY,  # producers into their consumers
    *_SELECT_IMPLEMENTATIONS,  # a generated contraction, or the library
    *_FUSE_HORIZONTALLY,  # side by side, and across branches and loops
    *_CHOOSE_STRATEGIES,  # how each branch and loop runs
    *_PLAN_LAUNCHES,  # shared launches, collectives and device graphs
]
# For the target's own routines, if it has any.
LAYOUT = [Pass("pack_weights", pack_weights, optional=False)]
_SCHEDULE_CONTRACTIONS = Pass("schedule_contractions", schedule_contractions, optional=False)
# By the language of the target's kernels. `check_numerics` puts its probes in ahead of these.
SCHEDULING: dict[str, list[Pass]] = {
    "cpp": [
        Pass("free_before_allocating", free_before_allocating),
        Pass("overwrite_dying_operands", overwrite_dying_operands),
    ],
    "triton": [_SCHEDULE_CONTRACTIONS, *triton.PASSES],
}
