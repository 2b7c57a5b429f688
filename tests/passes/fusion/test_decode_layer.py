"""The fusions of a decode layer: grouped heads, norms and rotary into a cache, shared products and shared launches."""

import pytest
import torch
import torch.nn.functional as F
from support.harness import check
from support.triton_checks import assert_compiles_for_sm90
from torch import randn

import npu_inductor

slow = pytest.mark.slow


def expanded(x, group):
    batch, heads, length, width = x.shape
    return x[:, :, None].expand(batch, heads, group, length, width).reshape(batch, heads * group, length, width)


def written_out(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


def heads(batch, queries, kv_heads):
    """Gives queries as a projection leaves them, and keys and values as a cache holds them."""
    return randn(batch, queries, 6, 16).transpose(1, 2), *randn(2, batch, kv_heads, 50, 16).unbind()


def largest_result(report):
    """Counts the elements of the largest tensor that any step writes."""
    shapes = (text[text.index("[") + 1 : -1] for entry in report.plans[0].outline for text in entry.writes)
    return max(torch.Size(int(size) for size in shape.split(",") if size).numel() for shape in shapes)


REPEATS = {"expand": expanded, "repeat_interleave": lambda x, group: x.repeat_interleave(group, 1)}
ATTENTIONS = {"fused": F.scaled_dot_product_attention, "written out": written_out}


@pytest.mark.parametrize(
    ("attention", "repeat", "batch", "queries", "kv_heads", "target"),
    [
        ("fused", "expand", 2, 1, 2, "host"),
        ("fused", "repeat_interleave", 1, 3, 1, "ascend"),
        ("written out", "expand", 2, 3, 3, "ascend"),
        pytest.param("written out", "repeat_interleave", 2, 1, 1, "host", marks=slow),
        pytest.param("written out", "expand", 1, 3, 2, "cuda", marks=slow),
    ],
)
def test_grouped_heads_are_not_repeated(attention, repeat, batch, queries, kv_heads, target):
    def function(q, k, v):
        return ATTENTIONS[attention](q, *(REPEATS[repeat](x, 6 // kv_heads) for x in (k, v)))

    report = check(function, *heads(batch, queries, kv_heads), target=target)
    assert largest_result(report) <= batch * 6 * queries * 50


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["written out", pytest.param("fused", marks=slow)])
def test_computed_heads_are_computed_once(attention):
    def function(q, k, v):
        return ATTENTIONS[attention](q, expanded(k.sin(), 3), expanded(v * 2, 3))

    q, k, v = heads(2, 3, 2)
    assert largest_result(check(function, q, k, v, target="cuda")) == k.numel()
    check(function, q, k, v, more=[heads(3, 4, 2)], target="interpreter", dynamic=True, backward=True)


def overwrites_the_source(q, k, v):
    keys, values = expanded(k, 3), expanded(v, 3)
    k[:, :, 2] = 7
    return F.scaled_dot_product_attention(q, keys, values)


@pytest.mark.parametrize(
    "function",
    [
        overwrites_the_source,
        lambda q, k, v: F.scaled_dot_product_attention(q, k.repeat(1, 3, 1, 1), v.repeat(1, 3, 1, 1)),
        lambda q, k, v: F.scaled_dot_product_attention(q, expanded(k, 3), expanded(v[:, :1], 6)),
        lambda q, k, v: written_out(q, expanded(k, 3) * torch.arange(6)[:, None, None], v.repeat(1, 3, 1, 1)),
    ],
)
def test_heads_that_are_no_groups_stay(function):
    q, k, v = heads(2, 3, 2)
    check(function, q, k.clone(), v.clone(), target="interpreter", rtol=1e-4, atol=1e-4)


def halves(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), -1)


def pairs(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


@pytest.mark.parametrize("target", ["interpreter", pytest.param("ascend", marks=slow)])
def test_a_partial_interleaved_rotary_joins_the_cache_write(target):
    def function(q, k, angles, keys, position):
        cos, sin = (x.repeat_interleave(2) for x in angles)
        q, k = (torch.cat([x[..., :16] * cos + pairs(x[..., :16]) * sin, x[..., 16:]], -1) for x in (q, k))
        keys.index_copy_(2, position, k)
        return q

    arguments = randn(2, 6, 1, 32), randn(2, 2, 1, 32), randn(2, 8), randn(2, 2, 9, 32), torch.tensor([4])
    check(function, *arguments, target=target, launches=1)


@pytest.mark.parametrize(
    ("rotate", "norm", "dtype", "target", "dynamic"),
    [
        (halves, F.rms_norm, torch.bfloat16, "ascend", False),
        pytest.param(pairs, F.layer_norm, torch.float32, "cuda", False, marks=slow),
        pytest.param(halves, F.layer_norm, torch.float16, "ascend", True, marks=slow),
        pytest.param(pairs, F.rms_norm, torch.float32, "ascend", False, marks=slow),
        pytest.param(halves, F.rms_norm, torch.float32, "host", False, marks=slow),
    ],
)
def test_norms_rotary_and_cache_writes_are_one_launch(rotate, norm, dtype, target, dynamic):
    def function(q, k, v, cos, sin, keys, values, position):
        q, k = (y * cos + rotate(y) * sin for y in (norm(x, (32,)) for x in (q, k)))
        keys.index_copy_(2, position, k)
        values[:, :, position] = v
        return q

    def arguments(batch):
        shapes = [(batch, 6, 1, 32), *[(batch, 2, 1, 32)] * 2, *[(32,)] * 2, *[(batch, 2, 9, 32)] * 2]
        return *(randn(shape).to(dtype) for shape in shapes), torch.tensor([batch])

    tolerance = {} if dtype == torch.float32 else {"rtol": 0.02, "atol": 0.02}
    more = [arguments(5)] * dynamic
    report = check(function, *arguments(3), more=more, target=target, dynamic=dynamic, **tolerance)
    assert target == "host" or report.launches_after == 1
    if target == "cuda":
        assert_compiles_for_sm90(report.plans[0])


def unlike(x, y, table, rows):
    return x.sin(), y.softmax(1), table[rows], y.t().cumsum(1)


def unlike_arguments(length):
    return randn(length), randn(3, 70), randn(9, 5), torch.tensor([8, 0, 3])


@pytest.mark.parametrize("target", ["ascend", pytest.param("cuda", marks=slow)])
def test_independent_kernels_of_any_shape_share_a_launch(target):
    check(unlike, *unlike_arguments(5000), target=target, launches=1)
    with pytest.raises(IndexError, match="index out of range"):
        check(unlike, *unlike_arguments(5000)[:3], torch.tensor([1, 2, 9]), target=target)


def test_a_shared_launch_parts_at_sizes_that_are_not_small():
    def function(x, y):
        return x + 1, y.sum(1)

    small, large = ((randn(length), randn(3, 7)) for length in (40, 600_000))
    check(function, *small, more=[large], target="cuda", dynamic=True, launches=1, graphs=1)


def test_a_kernel_never_shares_a_launch_with_one_that_it_must_follow():
    def function(x, y):
        before = x.flip(0) * 2
        x[2:5] = y.sum(0)
        return before, x.flip(0) + 1

    check(function, randn(9), randn(4, 3), target="cuda", launches=3)


class Projections(torch.nn.Module):
    def __init__(self, biases):
        super().__init__()
        self.linears = torch.nn.ModuleList(torch.nn.Linear(32, n, bias) for n, bias in zip((64, 32, 32), biases))

    def forward(self, x):
        q, k, v = (linear(x).unflatten(-1, (-1, 16)).transpose(1, 2) for linear in self.linears)
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


@pytest.mark.parametrize("target", ["ascend", pytest.param("cuda", marks=slow)])
@torch.no_grad()
def test_products_of_one_input_are_one_launch_with_no_copy_of_the_weights(target):
    (plan,) = check(Projections([True, False, True]), randn(2, 3, 32), target=target).plans
    assert [entry.note for entry in plan.outline if "matmul" in entry.note] == ["matmuls"]
    assert not plan.constants and not any("mm" in call.op for call in plan.library_calls)


@pytest.mark.parametrize("biases", [[True, False, True], pytest.param([False] * 3, marks=slow)])
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=slow)])
@torch.no_grad()
def test_frozen_weights_are_concatenated_for_the_library(biases, dynamic):
    options = {"freezing": True, "attention": "library"}
    more = [(randn(3, 17, 32),)] * dynamic
    check(Projections(biases), randn(2, 20, 32), more=more, target="cuda", options=options, dynamic=dynamic, launches=2)


@pytest.mark.parametrize(("target", "bias"), [("ascend", True), pytest.param("cuda", False, marks=slow)])
def test_a_gate_and_an_up_projection_in_one_weight_are_one_launch(target, bias):
    def function(x, weight, bias):
        gate, up = F.linear(x, weight, bias).chunk(2, -1)
        return F.silu(gate) * up

    check(function, randn(2, 3, 32), randn(96, 32) / 4, randn(96) if bias else None, target=target, launches=1)


def test_a_product_waits_for_the_update_of_its_input():
    def function(x, a, b):
        first = x @ a
        x[0] = 1
        return first, x @ b

    check(function, randn(2, 16), randn(16, 32), randn(16, 32), target="cuda")


@slow
def test_a_shared_launch_is_exported(tmp_path):
    class Unlike(torch.nn.Module):
        forward = staticmethod(unlike)

    arguments = unlike_arguments(5000)
    npu_inductor.export(Unlike(), arguments, tmp_path / "unlike.npuz", options={"target": "ascend"})
    torch.testing.assert_close(npu_inductor.load(tmp_path / "unlike.npuz")(*arguments), unlike(*arguments))
