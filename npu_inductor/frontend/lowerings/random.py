"""Lowers the ops that random ops are decomposed into."""

from collections.abc import Sequence

import torch

from npu_inductor.frontend.decompositions import rng_ops
from npu_inductor.frontend.lower.builder import Builder, Seeds
from npu_inductor.frontend.lowerings.registry import lowering
from npu_inductor.frontend.lowerings.toolkit import each
from npu_inductor.ir import nodes, sizes
from npu_inductor.ir.buffers import View
from npu_inductor.ir.scalar_ops import I32, I64
from npu_inductor.ir.sizes import Size
from npu_inductor.ir.steps import Effect
from npu_inductor.ir.values import cast, op


@lowering("npu_inductor.seed")
def seed(b: Builder, device: torch.device | None = None) -> View:
    if not b.options.check_numerics:
        return b.seed()
    # A call of its own, so that the check can give it the seed that eager drew.
    out = b.new(I64, ())
    b.steps.append(nodes.Call("npu_inductor.seed.default", (device,), {}, out.buffer, b.origin, effects=Effect.ORDERED))
    return out


@lowering("npu_inductor.reseed")
def reseed(b: Builder, root: View) -> None:
    b.seeds = Seeds(root, is_given=True)


@lowering("npu_inductor.bits")
def bits(b: Builder, key: View, shape: Sequence[Size]) -> tuple[View, View]:
    outs = b.result(0), b.result(1)
    terms = list(enumerate(sizes.contiguous_strides(shape)))
    with b.loop(shape) as at:
        high = at.load(key)
        if sizes.known_le(sizes.product(shape), 2**31 - 1):
            place = at.position(*terms, dtype=I32)
        else:
            place = at.position(*terms)
            high ^= place
        counter = cast(place, I32), cast(op("shr", high, 32), I32)
        words = rng_ops.philox(cast(at.load(key), I32), *counter, lambda word, factor: op("mulhi", word, factor))
        for out, word in zip(outs, words):
            at.store(out, word)
    return outs


@lowering("npu_inductor.checked")
def checked(b: Builder, x: View, holds: View, message: str) -> View:
    return each(b, lambda at: at.check(at.load(x), at.load(holds), 1, message))
