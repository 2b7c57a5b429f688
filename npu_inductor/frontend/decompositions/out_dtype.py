"""Takes apart `out_dtype`, the higher-order op that runs another op in a wider type."""

import functools

import torch

from npu_inductor.frontend.dynamo.torch_api import Decomposition, OpOverload

aten = torch.ops.aten


def _out_dtype(op: OpOverload, dtype: torch.dtype, *args: object) -> torch.Tensor:
    types = [arg.dtype for arg in args if isinstance(arg, torch.Tensor)]
    if op is aten.mm.default and (*types, dtype) == (torch.int8, torch.int8, torch.int32):
        return aten._int_mm.default(*args)
    wide = functools.reduce(torch.promote_types, types, dtype)
    if not wide.is_floating_point and any(isinstance(arg, float) for arg in args):
        wide = torch.get_default_dtype()
    return op(*(arg.to(wide) if isinstance(arg, torch.Tensor) else arg for arg in args)).to(dtype)


WHILE_TRACING: dict[OpOverload, Decomposition] = {torch.ops.higher_order.out_dtype: _out_dtype}
