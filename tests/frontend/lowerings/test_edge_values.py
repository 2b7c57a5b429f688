"""Values at which a shortcut in the arithmetic shows: infinities, huge masked values, flat rows and factors of 0."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.harness import TARGETS, check, compile_for
from support.triton_checks import device_for
from torch import nn, randn

import npu_inductor

LEAST = torch.finfo(torch.float32).min


@pytest.mark.parametrize("way", ["plain", "frozen", "exported"])
@torch.no_grad()
def test_a_pixel_reaches_only_the_windows_that_hold_it(way, tmp_path):
    torch._dynamo.reset()
    model, x = nn.Sequential(nn.Conv2d(16, 20, 3, padding=1)).eval(), randn(2, 16, 8, 9)
    if way == "exported":
        npu_inductor.export(model, (x,), tmp_path / "model")
        run = npu_inductor.load(tmp_path / "model")
    else:
        run = compile_for(model, options={"freezing": way == "frozen"})
    for value in (math.inf, -math.inf, math.nan, 1e30, LEAST):
        x[0, 0, 4, 4] = x[1, 15, 0, 8] = value
        torch.testing.assert_close(run(x), model(x), rtol=1e-4, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("queries", [2, 20])
@pytest.mark.parametrize("hidden", [-math.inf, LEAST, -1e30])
def test_masked_keys_and_rows_of_attention(queries, hidden):
    q, k, v, mask = randn(1, 2, queries, 8), randn(1, 2, 21, 8), randn(1, 2, 21, 8), torch.zeros(queries, 21)
    mask[:, 17:], k[:, :, 17:] = hidden, 1e20
    mask[1] = hidden
    v[:, :, 17:] = 1e30
    check(F.scaled_dot_product_attention, q, k, v, mask, rtol=1e-4, atol=1e-5)


def norms(x):
    return (
        F.layer_norm(x, x.shape[-1:], eps=1e-12),
        F.group_norm(x, x.shape[1], eps=1e-12),
        F.instance_norm(x, eps=1e-12),
        F.batch_norm(x, None, None, training=True, eps=1e-12),
        x.var(-1),
        x.std((0, 2)),
    )


# The vendor's compiler takes a minute over the many forms of these norms with dynamic sizes.
@pytest.mark.parametrize(
    "target, dynamic",
    [
        *((target, False) for target in ("host", "ascend")),
        *(pytest.param(target, True, marks=[pytest.mark.slow] * (target == "ascend")) for target in TARGETS),
    ],
)
def test_the_norm_of_a_flat_row_is_zero(target, dynamic):
    torch._dynamo.reset()
    compiled = compile_for(norms, target, dynamic=dynamic)
    device = "cpu" if target == "host" else device_for(target)
    levels = torch.tensor([3.3, -0.1, 12345.678, 1e-20, 7e30, 0.0], device=device)
    for length in (7, 771, 5001) if dynamic else (7,):
        results = compiled(levels[:, None].repeat(2, 1, length))
        assert [result.count_nonzero().item() for result in results] == [0] * len(results)


@pytest.mark.parametrize("target", TARGETS)
def test_norms_of_rows_with_an_infinity_or_a_large_mean(target):
    x = randn(4, 50)
    x[0, 3], x[1, 7] = math.inf, math.nan
    x[2] += 100
    check(lambda x: (F.layer_norm(x, (50,)), x.var(1)), x, target=target, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [3, 20])
@pytest.mark.parametrize("factors", [{"alpha": 0}, {"beta": 0}, {"alpha": 1e-60}], ids=str)
def test_a_factor_of_zero_hides_what_it_hides_in_eager(factors, size, dtype):
    def products(base, x):
        return (
            torch.addmm(base, x[0], x[1], **factors),
            torch.addmm(base, x[0, :, :0], x[1, :0], **factors),
            torch.baddbmm(base, x, x, **factors),
            torch.addbmm(base, x, x, **factors),
            torch.addmv(base[0], x[0], x[1, 0], **factors),
            torch.addr(base, x[0, 0], x[1, 0], **factors),
        )

    base, x = torch.ones(size, size, dtype=dtype), torch.ones(2, size, size, dtype=dtype)
    base[0, 2], x[0, 0, 0], x[:, 0, 1] = math.nan, math.inf, 1e30
    check(products, base, x, target="interpreter")


def test_factors_that_are_zero_only_at_some_calls():
    def scaled(base, x, n):
        return torch.addmm(base, x, x, beta=n.shape[0] - 3), torch.addmm(x, base, base, alpha=n.shape[0] - 3)

    calls = [(torch.full((5, 5), math.nan), randn(5, 5), randn(count)) for count in (4, 3)]
    check(scaled, *calls[0], more=calls[1:], dynamic=True)
