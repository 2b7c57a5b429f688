"""Defines the custom ops that random ops are decomposed into, and tests whether an op draws.

`seed` alone draws from torch's generator, and `bits` is a pure function of a seed. In a subgraph, `reseed` makes the
seeds that follow depend on an operand instead.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import fx

from npu_inductor.errors import KernelError
from npu_inductor.frontend.dynamo import torch_api
from npu_inductor.ir.values import Value

_Word = TypeVar("_Word", torch.Tensor, Value)

# Philox 2x32 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"), with its constants as signed words.
ROUNDS, MULTIPLIER, KEY_STEP = 10, 0xD256D193 - (1 << 32), 0x9E3779B9 - (1 << 32)

_library = torch.library.Library("npu_inductor", "FRAGMENT")
_library.define("seed(Device device) -> Tensor", tags=(torch.Tag.nondeterministic_seeded,))
_library.define("bits(Tensor seed, SymInt[] size) -> (Tensor, Tensor)")
_library.define("checked(Tensor x, Tensor holds, str message) -> Tensor")
_library.define("reseed(Tensor seed) -> ()")
ops = torch.ops.npu_inductor
fx.node.has_side_effect(ops.reseed.default)


def philox(key: _Word, low: _Word, high: _Word, multiply_high: Callable[[_Word, int], _Word]) -> tuple[_Word, _Word]:
    """Computes two random int32 words from a key and a counter of two words."""
    for _ in range(ROUNDS):
        low, high = multiply_high(low, MULTIPLIER) ^ key ^ high, low * MULTIPLIER
        key = key + KEY_STEP
    return low, high


def _eager_bits(seed: torch.Tensor, size: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
    def multiply_high(word: torch.Tensor, factor: int) -> torch.Tensor:
        return ((word.long() & 0xFFFFFFFF) * (factor & 0xFFFFFFFF) >> 32).int()

    place = torch.arange(math.prod(size), device=seed.device).view(size)
    return philox(seed.int(), place.int(), ((seed ^ place) >> 32).int(), multiply_high)


def _eager_seed(device: torch.device) -> torch.Tensor:
    return torch.empty((), dtype=torch.int64, device=device).random_()


def _eager_checked(x: torch.Tensor, holds: torch.Tensor, message: str) -> torch.Tensor:
    if not holds.all():
        raise KernelError(message)
    return x.clone()


for _name, _real, _fake in (
    ("checked", _eager_checked, lambda x, holds, message: torch.empty_like(x)),
    ("seed", _eager_seed, lambda device: torch.empty((), dtype=torch.int64, device=device)),
    ("bits", _eager_bits, lambda seed, size: tuple(seed.new_empty(size, dtype=torch.int32) for _ in range(2))),
    ("reseed", lambda seed: None, lambda seed: None),
):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"npu_inductor::{_name}", _fake, lib=_library)


def draws(op: object, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Tells whether a call uses torch's generator. An attention does so only with dropout, whatever its tags say."""
    if not isinstance(op, torch_api.OpOverload):
        return False
    is_vendors = str(op).startswith("npu.npu_fusion_attention") and "_grad" not in str(op)
    if not (is_vendors or torch.Tag.nondeterministic_seeded in op.tags):
        return False
    declared = torch_api.schema(op).arguments
    named = {**{a.name: a.default_value for a in declared}, **{a.name: x for a, x in zip(declared, args)}, **kwargs}
    return named.get("dropout_p") != 0 and named.get("keep_prob") != 1
