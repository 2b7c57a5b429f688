"""Decomposes the ops that torch_npu puts into traced graphs, where they would not fuse or their metas are wrong."""

from collections.abc import Sequence

import torch

from npu_inductor.frontend.decompositions import rng
from npu_inductor.frontend.dynamo import torch_api
from npu_inductor.frontend.dynamo.torch_api import Decomposition, OpOverload
from npu_inductor.options import Options

aten = torch.ops.aten


def _cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return aten._to_copy.default(x, dtype=dtype, memory_format=torch.contiguous_format)


def _dropout_backward(grad: torch.Tensor, mask: torch.Tensor, p: float) -> object:
    return rng.DECOMPOSITIONS[aten.native_dropout_backward.default](grad, mask, 1 / (1 - p) if p < 1 else 0)


def _eager_dropout(x: torch.Tensor, p: float, train: bool | None) -> object:
    """Traces the op that eager's calls, whose meta knows that the mask is packed into bits."""
    if p == 1 and train is not False:  # eager's `dropout` draws nothing here, but this op would
        return x * 0, torch.zeros_like(x, dtype=torch.bool)
    is_packed = x.device.type == "npu" and train is not False and 0 < p < 1
    return torch.ops.npu._npu_dropout.default(x, p) if is_packed else NotImplemented


def _eager_dropout_backward(grad: torch.Tensor, mask: torch.Tensor, scale: float) -> object:
    is_packed = grad.device.type == "npu" and mask.dtype == torch.uint8
    return torch.ops.npu.npu_dropout_backward.default(grad, mask, 1 - 1 / scale) if is_packed else NotImplemented


def _matmul_backward(grad: torch.Tensor, left: torch.Tensor, right: torch.Tensor, mask: Sequence[bool]) -> object:
    """Sums the gradient of a broadcast operand. The kernel does not, though on torch_npu 2.9.0 its meta says so."""

    def keeps_its_shape(x: torch.Tensor) -> bool:
        same_batch = all(torch_api.is_known(a == b) for a, b in zip(x.shape[:-2], grad.shape))
        return x.dim() == 2 or (x.dim() == grad.dim() and same_batch)

    if min(left.dim(), right.dim()) > 1 and all(keeps_its_shape(x) for x, needed in zip((left, right), mask) if needed):
        return NotImplemented
    return _two_products(grad, left, right, mask)


def _two_products(grad: torch.Tensor, left: torch.Tensor, right: torch.Tensor, mask: Sequence[bool]) -> object:
    a, b = left, right
    if right.dim() == 1:
        b, grad = right.unsqueeze(-1), grad.unsqueeze(-1)
    if left.dim() == 1:
        a, grad = left.unsqueeze(0), grad.unsqueeze(-2)
    return (
        (grad @ b.mH).sum_to_size(a.shape).reshape(left.shape) if mask[0] else None,
        (a.mH @ grad).sum_to_size(b.shape).reshape(right.shape) if mask[1] else None,
    )


CASTS: dict[str, Decomposition] = {"_npu_dtype_cast": _cast, "_npu_dtype_cast_backward": _cast}
_RANDOM: dict[str, Decomposition] = {
    "_npu_dropout": lambda x, p: rng.DECOMPOSITIONS[aten.native_dropout.default](x, p, True),
    "npu_dropout_backward": _dropout_backward,
}


def while_tracing(options: Options) -> dict[OpOverload, Decomposition]:
    """Returns the table for the ops that exist now. They come with torch_npu, which may be imported at any time."""
    by_name = CASTS | (_RANDOM if options.random == "fused" else {})
    found = {op.default: by_name[name] for name in by_name if (op := getattr(torch.ops.npu, name, None))}
    if options.random == "eager":
        found[aten.native_dropout.default] = _eager_dropout
        found[aten.native_dropout_backward.default] = _eager_dropout_backward
    return {aten.matmul_backward.default: _two_products if options.matmul == "kernel" else _matmul_backward, **found}
