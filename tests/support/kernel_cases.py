"""Programs that between them take every path through tiling and the Triton emitter."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

NAN, INF = float("nan"), float("inf")
SUMS = {"rtol": 1e-4, "atol": 1e-3}  # the order of a long sum differs from eager's
_generator = torch.Generator().manual_seed(0)


class Case(NamedTuple):
    function: object
    args: tuple
    launches: int | None = 1
    per_element: bool = False  # it gathers, scatters or reverses single elements
    tolerances: dict | None = None


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=_generator).to(dtype)


def randint(low, high, *shape, dtype=torch.int64):
    return torch.randint(low, high, shape, generator=_generator).to(dtype)


def with_nan(x):
    x.view(-1)[::97] = NAN
    return x


def causal(scores, mask):
    place = torch.arange(scores.shape[-1], device=scores.device)
    allowed = (place[None, :] <= place[:, None]) & mask[:, None, None, :].bool()
    return scores.masked_fill(~allowed, -1e9).softmax(-1)


def divisions(a, b):
    return a // b, a % b, torch.div(a, b, rounding_mode="trunc"), a.fmod(b), a // 8, a % 8, a // -7


CASES = {
    "scalar": Case(lambda a, b: (a * b).exp().tanh(), (randn(), randn())),
    "long": Case(lambda a, b: a + b, (randn(300_001), randn(300_001))),
    "bias_gelu_residual": Case(lambda x, b, r: F.gelu(x + b) + r, (randn(70, 1536), randn(1536), randn(70, 1536))),
    "outer_product": Case(lambda a, b: a[:, None] * b, (randn(301), randn(77))),
    "transposed": Case(lambda a, b: a + b.t(), (randn(130, 201), randn(201, 130))),
    "transposed_flags": Case(lambda a, b: a & b.t(), (randn(70, 90) > 0, randn(90, 70) > 0)),
    "heads": Case(lambda x: x.permute(0, 2, 1, 3).contiguous(), (randn(3, 50, 12, 64),)),
    "channels_last": Case(lambda x: x.permute(0, 2, 3, 1).contiguous(), (randn(2, 40, 9, 11),)),
    "six_axes": Case(lambda a, b: a + b, (randn(2, 1, 4, 1, 3, 5), randn(3, 1, 6, 1, 1))),
    "every_other": Case(lambda x: x[::2, 1::3] * 2, (randn(90, 400),)),
    "reversed_rows": Case(lambda x: x.flip(0), (randn(40, 100),)),
    "reversed_columns": Case(lambda x: x.flip(1), (randn(40, 100),), per_element=True),
    "padded": Case(lambda x: F.pad(x, (3, 2, 1, -4), value=7.0), (randn(3, 50, 70),)),
    "padded_column": Case(lambda x: F.pad(x, (2, 30)), (randn(50, 1),)),
    "joined": Case(lambda a, b: torch.cat([a * 2, b.exp()], 1), (randn(30, 17), randn(30, 17)), None),
    "half": Case(lambda a, b: (a * b + a).sigmoid(), (randn(99, 77).half(), randn(77).half())),
    "bfloat": Case(lambda a, b: torch.where(a > b, a * b, -0.0), (randn(5000).bfloat16(), randn(5000).bfloat16())),
    "bytes": Case(
        lambda a, b: (a * 3 + 200, a + b, b >> 1), (randint(0, 256, 999).byte(), randint(-99, 99, 999).char())
    ),
    "bit_cast": Case(lambda x: (x.view(torch.int32) & -65536).view(torch.float32), (randn(40, 50),)),
    "int32_division": Case(divisions, (randint(-(2**31), 2**31, 500).int(), randint(1, 9, 500).int() * -3)),
    "int64_division": Case(divisions, (randint(-(2**62), 2**62, 500), randint(1, 2**40, 500))),
    "int64_where": Case(lambda a, b: torch.where(a > 0, a, b), (randint(-(2**63), 2**63 - 1, 2, 500)).unbind()),
    "shifts": Case(lambda a, n: (a << n, a >> n), (randint(-999, 999, 99).int(), randint(-3, 40, 99).int())),
    "add_layer_norm": Case(
        lambda x, r, w, b: F.layer_norm(x + r, [768], w, b), (randn(90, 768), randn(90, 768), randn(768), randn(768))
    ),
    "masked_softmax": Case(causal, (randn(2, 3, 37, 37), randint(0, 2, 2, 37).bool())),
    "looped_softmax": Case(lambda x: x.softmax(-1), (randn(21, 20_001),)),
    "vocabulary_softmax": Case(lambda x: x.log_softmax(-1), (randn(2, 128_000),), 3),
    "column_softmax": Case(lambda x: x.softmax(0), (randn(50, 300),)),
    "row_sums": Case(lambda x: x.sum(1), (randn(3000, 7),)),
    "column_sums": Case(lambda x: x.sum(0), (randn(500, 768),), tolerances=SUMS),
    "few_long_columns": Case(lambda x: x.sum(0), (randn(50_001, 3),), 2, tolerances=SUMS),
    "sum_of_all": Case(lambda x: x.exp().mean(), (randn(300_007),), 2),
    "channel_means": Case(lambda x: x.mean((0, 2, 3)), (randn(4, 24, 14, 14),)),
    "empty_rows": Case(lambda x: (x.sum(1), x.prod(1)), (randn(5, 0),), None),
    "extremes": Case(lambda x: (x.amax(1), x.amin(1), x.argmax(1)), (with_nan(randn(60, 45)),)),
    "argmax_of_all": Case(lambda x: x.argmax(), (randint(0, 999, 100_003).float(),), 4),
    "counts": Case(lambda x: ((x > 1).sum(1), (x > 2).any(1), (x > -2).all(1)), (randn(33, 130),)),
    "products": Case(lambda x: x.prod(1), (randn(40, 9),)),
    "max_pool": Case(lambda x: F.max_pool2d(x, 3, 2, 1), (randn(2, 5, 28, 28),)),
    "average_pool": Case(lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), (randn(2, 3, 13, 17),)),
    "short_scan": Case(lambda x: x.cumsum(1), (randint(-9, 9, 20, 50),)),
    "long_scan": Case(lambda x: x.cumsum(1), (randn(2, 30_001),), 2, tolerances=SUMS),
    "column_scan": Case(lambda x: x.cumprod(0), (randn(9, 200),)),
    "rows_gathered": Case(lambda t, i: F.layer_norm(F.embedding(i, t), [96]), (randn(50, 96), randint(0, 50, 3, 7))),
    "rows_wrapped": Case(lambda t, i: t[i] + 1, (randn(50, 6), randint(-50, 50, 30))),
    "elements_gathered": Case(lambda x, i: x.gather(1, i), (randn(30, 50), randint(0, 50, 30, 21)), per_element=True),
    "rows_added": Case(lambda x, i, s: x.index_add(0, i, s), (randn(9, 70), randint(0, 9, 40), randn(40, 70)), 2),
    "rows_put": Case(lambda x, i, s: x.index_copy(0, i, s), (randn(9, 70), torch.tensor([4, 0, 8]), randn(3, 70)), 2),
    "elements_added": Case(
        lambda x, i, s: x.scatter_add(1, i, s.exp()), (randn(9, 5), randint(0, 5, 9, 31), randn(9, 31)), 2, True
    ),
    "last_write_wins": Case(
        lambda x, i, s: x.scatter(0, i, s), (randn(3, 11), randint(0, 3, 20, 11), randn(20, 11)), 2, True
    ),
    "in_place": Case(lambda x: x.sub_(x.mean(1, keepdim=True)).relu_() + 1, (randn(30, 200),), None),
}

# Each function with arguments of several sizes, which one compilation must serve.
DYNAMIC = {
    "pointwise": (lambda a, b: a * b + a.shape[0], [(randn(m, n), randn(n)) for m, n in ((5, 7), (300, 2), (3, 9001))]),
    "softmax": (lambda x: x.softmax(-1), [(randn(m, n),) for m, n in ((5, 33), (70, 128), (2, 129), (3, 9001))]),
    "split_sum": (lambda x: x.square().mean(), [(randn(n),) for n in (100_003, 2, 39, 41)]),
    "transposed": (lambda a: a.t().contiguous(), [(randn(m, n),) for m, n in ((5, 7), (130, 67))]),
    "positions": (causal, [(randn(b, 3, n, n), randint(0, 2, b, n)) for b, n in ((2, 9), (4, 140))]),
    "padded": (lambda x: F.pad(x, (2, 1, 0, 3)), [(randn(m, n),) for m, n in ((5, 7), (70, 201))]),
    "gathered": (lambda t, i: t[i], [(randn(m, n), randint(-m, m, k)) for m, n, k in ((5, 7, 9), (70, 300, 4))]),
}
