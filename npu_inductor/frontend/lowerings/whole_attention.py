"""Lowers the attention that `frontend/whole_attention.py` has kept as one op."""

import math
from collections.abc import Sequence

from npu_inductor.frontend.lower.builder import Builder
from npu_inductor.frontend.lowerings.registry import lowering
from npu_inductor.ir import sizes
from npu_inductor.ir.buffers import View
from npu_inductor.ir.contractions import Attention, Lambda, adding
from npu_inductor.ir.scalar_ops import BOOL, F32
from npu_inductor.ir.sizes import Scalar
from npu_inductor.ir.values import Parameter, where


@lowering("npu_inductor.attention")
def attention(
    b: Builder, q: View, k: View, v: View, mask: View | None, causal: bool, scale: Scalar | None, order: Sequence[int]
) -> View:
    out, score_mod = b.like(b.out), None
    if mask:
        mask = mask.expand((*q.shape[:3], k.shape[2]))
        showing = Lambda(where(Parameter(1, BOOL), Parameter(0, F32), -math.inf), (mask,))
        score_mod = showing if mask.dtype == BOOL else adding(mask)
    b.steps.append(
        Attention(
            q=q,
            k=k,
            v=v,
            out=out,
            logsumexp=b.new(F32, q.shape[:3]),
            scale=sizes.apply("pow", q.shape[3], -0.5) if scale is None else scale,
            causal=causal,
            score_mod=score_mod,
            origins=(b.origin,),
        )
    )
    return out
