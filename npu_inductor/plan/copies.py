"""Holds what the cost model and the runtime must agree on about copies."""

from dataclasses import replace

from npu_inductor.plan.steps import Call, Tensor, Variable

# A copy of this size is lost in the time of its launch, so it never keeps a program from being replayed.
NEGLIGIBLE_BYTES = 1 << 18

# The library calls that can write their result where they are told to. Any other's has to be copied there.
OUT_VARIANTS = {f"aten.{name}.default": f"aten.{name}.out" for name in ("mm", "addmm", "bmm", "baddbmm", "matmul")}


def with_out(call: Call) -> Call:
    """Gives the call that writes its result to the tensor that already has the result's name."""
    assert isinstance(call.results, Tensor)
    return replace(
        call, op=OUT_VARIANTS[call.op], kwargs={**call.kwargs, "out": Variable(call.results.name)}, results=None
    )
