"""Holds what the cost model and the runtime must agree on about copies."""

from dataclasses import replace

from npu_inductor.plan.steps import Call, Tensor, Variable

# A copy of this size is lost in the time of its launch, so it never keeps a program from being replayed.
NEGLIGIBLE_BYTES = 1 << 18

# The library calls that can write their result where they are told to. Any other's has to be copied there.
OUT_VARIANTS = {f"aten.{name}.default": f"aten.{name}.out" for name in ("mm", "addmm", "bmm", "baddbmm", "matmul")}


def has_out_variant(op: str, result: object) -> bool:
    """Leaves out a `matmul` that gives a vector, since torch resizes the `out` of a vector by a matrix, and warns."""
    return op in OUT_VARIANTS and (op != "aten.matmul.default" or len(getattr(result, "shape", ())) != 1)


def with_out(call: Call) -> Call:
    """Gives the call that writes its result to the tensor that already has the result's name."""
    assert isinstance(call.results, Tensor)
    return replace(
        call, op=OUT_VARIANTS[call.op], kwargs={**call.kwargs, "out": Variable(call.results.name)}, results=None
    )
