"""Decomposes random ops into pure functions of a seed, so that they fuse and can be recomputed."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from npu_inductor.frontend.decompositions.rng_ops import ops
from npu_inductor.frontend.dynamo.torch_api import Decomposition, OpOverload
from npu_inductor.options import Options

aten = torch.ops.aten
_Sampler = Callable[..., torch.Tensor | None]


def _words(like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return ops.bits.default(ops.seed.default(like.device), like.shape)


def _fraction(word: torch.Tensor, digits: int = 24) -> torch.Tensor:
    """Maps a word to [0, 1), with no more bits than the result's type holds, so that it never rounds up to 1."""
    return (word & ((1 << digits) - 1)).float() * 2.0**-digits


def _wide(words: Sequence[torch.Tensor], digits: int) -> torch.Tensor:
    return (words[0].long() * (1 << 32) + words[1].long()) & ((1 << digits) - 1)


def _uniform(like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.float64:
        return _wide(_words(like), 53).double() * 2.0**-53
    return _fraction(_words(like)[0], 1 - round(math.log2(torch.finfo(dtype).eps)))


def _gaussian(like: torch.Tensor) -> torch.Tensor:
    """Draws standard normal values by the Box-Muller transform."""
    if like.dtype == torch.float64:
        radius, angle = (_uniform(like, like.dtype) for _ in range(2))
    else:
        radius, angle = map(_fraction, _words(like))
    return (-2 * (1 - radius).log()).sqrt() * (2 * math.pi * angle).cos()


def _waiting_times(like: torch.Tensor) -> torch.Tensor:
    """Draws standard exponential values. None is zero, since samplers divide by it or take its logarithm."""
    fraction = _uniform(like, torch.promote_types(like.dtype, torch.float32))
    return (-(-fraction).log1p()).clamp(min=torch.finfo(fraction.dtype).eps / 2)


def _is_float(like: torch.Tensor) -> bool:
    return like.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _numbers(*values: object) -> bool:
    return all(isinstance(value, int | float) and math.isfinite(value) for value in values)


# Each sampler gives values for a tensor like `x`, or None for what eager should do or refuse.


def _between(x: torch.Tensor, low: float = 0, high: float = 1) -> torch.Tensor | None:
    if not (_is_float(x) and _numbers(low, high) and 0 <= high - low <= torch.finfo(x.dtype).max):
        return None
    if (low, high) == (0, 1):
        return _uniform(x, x.dtype)
    value = (_uniform(x, x.dtype) * (high - low) + low).to(x.dtype)
    return value.masked_fill(value == high, low)  # rounding may reach the open end


def _normal(x: torch.Tensor, mean: torch.Tensor | float = 0, std: float = 1) -> torch.Tensor | None:
    if not (_is_float(x) and _numbers(std) and std >= 0):
        return None
    return _gaussian(x) * std + mean


def _exponential(x: torch.Tensor, rate: float = 1) -> torch.Tensor | None:
    return _waiting_times(x) / rate if _is_float(x) and _numbers(rate) and rate > 0 else None


def _integers(x: torch.Tensor, low: int, high: int) -> torch.Tensor | None:
    if x.dtype not in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8) or not _numbers(low, high):
        return None
    limits = torch.iinfo(x.dtype)
    # The bias of a remainder is the range over 2**63.
    if not limits.min <= low < high <= min(limits.max + 1, low + (1 << 40)):
        return None
    return _wide(_words(x), 63) % (high - low) + low


def _bernoulli(x: torch.Tensor, p: float = 0.5) -> torch.Tensor | None:
    if not (_numbers(p) and 0 <= p <= 1):
        return None
    return (_words(x)[0] & 0x7FFFFFFF) <= round(p * 2**31) - 1


def _bernoulli_of_tensor(x: torch.Tensor, p: torch.Tensor | None = None) -> torch.Tensor | None:
    p = x if p is None else p
    if not _is_float(p) or p.device != x.device:
        return None
    p = ops.checked.default(p, (p >= 0) & (p <= 1), "a probability is not between 0 and 1")
    return _uniform(x, torch.promote_types(p.dtype, torch.float32)) < p


def _multinomial(p: torch.Tensor, count: int, replacement: bool = False, *, generator: object = None) -> object:
    is_valid = _is_float(p) and p.dim() in (1, 2) and count > 0 and p.shape[-1] >= (1 if replacement else count)
    if generator is not None or not is_valid or p.device.type == "meta":
        return NotImplemented
    p = p.to(torch.promote_types(p.dtype, torch.float32))
    least, most = p.amin(-1, keepdim=True), p.amax(-1, keepdim=True)
    holds = (least >= 0) & (most > 0) & (most < math.inf)
    most = ops.checked.default(most, holds, "probabilities hold inf, nan or an element < 0, or are all 0")
    tiny = torch.finfo(p.dtype).tiny
    weights = p * (1 / most.clamp(tiny, 1 / tiny))  # near 1 at most, so that nothing below overflows
    if count == 1 or not replacement:
        # Each category arrives after an exponential time whose rate is its weight, and the first to arrive are taken.
        speeds = weights / _waiting_times(weights)
        return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count).indices.contiguous()
    # Sums of integers are exact in any order, so a category of no weight never gets a share by rounding.
    shares = (weights * (2.0**30 / weights.sum(-1, keepdim=True)) + 0.5).int()
    ends = shares.cumsum(-1, dtype=torch.int32)
    word, _ = _words(ends.new_empty((*p.shape[:-1], count)))
    points = ((word.long() & 0xFFFFFFFF) * ends[..., -1:] >> 32).int()
    return torch.searchsorted(ends, points, right=True)


def _filling(draw: _Sampler) -> Decomposition:
    def decompose(x: torch.Tensor, *args: object, generator: object = None) -> object:
        plain = generator is None and x.layout == torch.strided and x.device.type != "meta"
        values = draw(x, *args) if plain else None
        return NotImplemented if values is None else aten.copy.default(torch.empty_like(x), values)

    return decompose


def _like(draw: _Sampler) -> Decomposition:
    return lambda x, *args, **options: _filling(draw)(torch.empty_like(x, **options), *args)


def _of_size(draw: _Sampler, dtype: torch.dtype | None = None) -> Decomposition:
    def decompose(*args: Any, generator: object = None, **options: Any) -> object:
        if generator is not None or options.get("pin_memory"):
            return NotImplemented
        return _filling(draw)(torch.empty(args[-1], **{**options, "dtype": options.get("dtype") or dtype}), *args[:-1])

    return decompose


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> object:
    if not (_is_float(x) and _numbers(p) and 0 <= p <= 1) or train is False:
        return NotImplemented
    mask = _filling(_bernoulli)(torch.empty_like(x, dtype=torch.bool), 1 - p)
    return (x * mask * (1 / (1 - p) if p < 1 else 0), mask) if isinstance(mask, torch.Tensor) else NotImplemented


def _dropout_backward(grad: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
    # Eager on an npu packs its mask into bytes, and its backward takes no other kind.
    return grad * mask * scale if mask.dtype == torch.bool else NotImplemented


DECOMPOSITIONS: dict[OpOverload, Decomposition] = {
    aten.rand.default: _of_size(_between),
    aten.randn.default: _of_size(_normal),
    aten.randint.default: _of_size(lambda x, high: _integers(x, 0, high), torch.int64),
    aten.randint.low: _of_size(_integers, torch.int64),
    aten.normal.float_float: _of_size(_normal),
    aten.rand_like.default: _like(_between),
    aten.randn_like.default: _like(_normal),
    aten.randint_like.default: _like(lambda x, high: _integers(x, 0, high)),
    aten.randint_like.low_dtype: _like(_integers),
    aten.uniform.default: _filling(_between),
    aten.normal_functional.default: _filling(_normal),
    aten.normal.Tensor_float: _filling(lambda mean, std=1: _normal(mean, mean, std)),
    aten.exponential.default: _filling(_exponential),
    aten.bernoulli.p: _filling(_bernoulli),
    aten.bernoulli.default: _filling(_bernoulli_of_tensor),
    aten.bernoulli.Tensor: _filling(_bernoulli_of_tensor),
    aten.multinomial.default: _multinomial,
    aten.native_dropout.default: _dropout,
    aten.native_dropout_backward.default: _dropout_backward,
}


def for_options(table: dict[OpOverload, Decomposition], options: Options) -> dict[OpOverload, Decomposition]:
    """Returns a table of decompositions without the random ones, if the options ask for eager's numbers."""
    return table if options.random == "fused" else {op: table[op] for op in table.keys() - DECOMPOSITIONS.keys()}
