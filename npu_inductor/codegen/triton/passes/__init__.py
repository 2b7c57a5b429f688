"""The passes that only Triton targets need. They run last, and turn each kernel into a `Dispatch` of tiled variants."""

from collections.abc import Callable

from npu_inductor.codegen.triton.passes.atomics import use_atomics
from npu_inductor.codegen.triton.passes.bundles import bundle_launches
from npu_inductor.codegen.triton.passes.column_sums import fuse_column_sums
from npu_inductor.codegen.triton.passes.legalize import legalize_kernels
from npu_inductor.codegen.triton.passes.narrow_indices import narrow_indices
from npu_inductor.codegen.triton.passes.parallel_writes import elect_writers, parallelize_writes, share_destinations
from npu_inductor.codegen.triton.passes.select_tiles import select_tiles
from npu_inductor.codegen.triton.passes.split_reduction import split_reductions
from npu_inductor.codegen.triton.passes.summaries import allow_summaries
from npu_inductor.ir.nodes import Program
from npu_inductor.passes import Context, Pass
from npu_inductor.targets.triton import TritonTarget


def _pass(name: str, change: Callable[[Program, TritonTarget], Program], optional: bool) -> Pass:
    def run(program: Program, context: Context) -> Program:
        assert isinstance(context.target, TritonTarget)
        return change(program, context.target)

    return Pass(name, run, optional)


PASSES = [
    _pass("fuse_column_sums", fuse_column_sums, optional=True),
    _pass("elect_writers", elect_writers, optional=True),
    _pass("legalize", legalize_kernels, optional=False),
    _pass("summarise", allow_summaries, optional=True),
    _pass("split_reductions", split_reductions, optional=True),
    _pass("parallelize_writes", parallelize_writes, optional=True),
    _pass("use_atomics", use_atomics, optional=True),
    _pass("share_destinations", share_destinations, optional=True),
    _pass("narrow_indices", narrow_indices, optional=True),
    _pass("select_tiles", select_tiles, optional=False),
    Pass("bundle_launches", bundle_launches),
]
