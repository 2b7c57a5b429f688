"""Lowers grouped matmuls, whose offsets stay on the device: torch's, and transformers' for other dtypes."""

from npu_inductor.frontend.lower.builder import Builder
from npu_inductor.frontend.lowerings.registry import lowering
from npu_inductor.frontend.lowerings.toolkit import decline_if
from npu_inductor.ir.buffers import View
from npu_inductor.ir.contractions import MATRIX_FLOATS, GroupedMatmul, Grouping
from npu_inductor.ir.scalar_ops import I32, I64
from npu_inductor.plan.reasons import Reason, Unsupported


def _transposed(view: View) -> View:
    return view.permute([*range(view.rank - 2), view.rank - 1, view.rank - 2])


def _multiply(b: Builder, out: View, x: View, y: View, ends: View) -> View:
    """Multiplies group by group. A matrix is cut where it meets a batch, and two matrices along their shared dim."""
    if b.options.matmul == "library":
        raise Unsupported(Reason.OPTION, 'matmul is "library"')
    decline_if(not (x.dtype == y.dtype and x.dtype in MATRIX_FLOATS), "these dtypes")
    decline_if(ends.dtype not in (I32, I64), "offsets that are no integers")
    if 0 in (*x.shape, *y.shape, *ends.shape):
        return b.copy(out, 0)
    views = (_transposed(y), _transposed(x), _transposed(out)) if x.rank == 3 else (x, y, out)
    left, right, result = (view if view.rank == 3 else view.unsqueeze(0) for view in views)
    grouping = Grouping.DEPTH if out.rank == 3 else Grouping.ROWS
    b.steps.append(GroupedMatmul(a=left, b=right, out=result, groups=ends, grouping=grouping, origins=(b.origin,)))
    return out


@lowering("_grouped_mm", "transformers.grouped_mm_fallback")
def grouped_mm(
    b: Builder, x: View, y: View, offs: View | None = None, bias: View | None = None, out_dtype: object = None
) -> View:
    decline_if(bool(bias) or not offs or x.rank == y.rank == 3, "a bias, or no offsets")
    assert offs
    return _multiply(b, b.result(), x, y, offs)


@lowering("transformers.grouped_mm_fallback_backward")
def grouped_mm_backward(b: Builder, x: View, weights: View, offs: View, grad: View) -> tuple[View, View]:
    return (
        _multiply(b, b.result(0), grad, _transposed(weights), offs),
        _multiply(b, b.result(1), _transposed(x), grad, offs),
    )
