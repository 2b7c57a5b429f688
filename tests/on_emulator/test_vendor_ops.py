"""Compiled code beside torch_npu's own ops, where their kernels differ from their metas and tags."""

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from support.device_checks import compile_it, run, same, spent, to_npu
from torch.utils.checkpoint import checkpoint

import npu_inductor
from npu_inductor import emulator

pytestmark = pytest.mark.filterwarnings("ignore:Device do not support double")


def check_gradients(function, *inputs, **options):
    """Holds a compiled function and its gradients to eager on the device, twice, and returns the report."""

    def train(function):
        leaves = [x.npu().requires_grad_() for x in inputs]
        torch.manual_seed(1)
        result = function(*leaves)
        return result, torch.autograd.grad(result, leaves, result.detach().cos())

    compiled = compile_it(function, **options)
    with npu_inductor.record() as report:
        for _ in range(2):
            same(train(compiled), train(function), rtol=2e-3, atol=2e-3)
    return report


@pytest.mark.parametrize(("keep", "dynamic"), [(1.0, False), (0.5, False), (0.5, True)])
def test_the_attention_that_returns_ints(stack, keep, dynamic):
    def function(x):
        return torch_npu.npu_fusion_attention(x.sin(), x, x, 2, "BSND", keep_prob=keep)[0] * 2

    assert not check_gradients(function, torch.randn(3, 5, 2, 4), dynamic=dynamic).fallbacks


@pytest.mark.parametrize(("soc", "release"), [("910B3", "2.9.0"), ("950", "2.13.0")])
def test_without_dropout_that_attention_is_one_replay(soc, release):
    emulator.install(soc, torch_npu=release)
    calls = [(torch.randn(1, 2, 5, 4),)]
    _, report, (cost,) = run(lambda x: F.scaled_dot_product_attention(x, x, x) @ x.mT, calls, graphs=True)
    assert report.library_calls[0].op == "npu.npu_fusion_attention.default"
    assert (cost.graph_replays, cost.host_syncs) == (1, 0)


def attend(x, value):
    return F.scaled_dot_product_attention(x.sin(), x, value * 1, dropout_p=0.5) * 1


def attend_in_a_loop(x, value):
    trip = torch.zeros((), dtype=torch.int64, device="npu")
    return torch.while_loop(lambda n, y: n < 1, lambda n, y: (n + 1, attend(x, y)), (trip, value))[1]


RECOMPUTED = {
    "checkpoint": lambda x, value: checkpoint(attend, x, value, use_reentrant=False),
    "cond": lambda x, value: torch.cond(x.abs().sum() > 0, attend, lambda x, value: x + value, (x, value)),
    "while_loop": attend_in_a_loop,
    "budget": attend,
    "graphs": attend,
}


@pytest.mark.slow
@pytest.mark.parametrize("how", RECOMPUTED)
def test_attentions_backward_drops_the_forwards_weights(stack, how):
    """With an identity for values the result is the dropped weights, and the values' gradient their transpose."""
    compiled = compile_it(RECOMPUTED[how], graphs=how == "graphs" or "auto")
    x, results = torch.randn(1, 1, 8, 8).npu().requires_grad_(), set()
    value = torch.eye(8).view(1, 1, 8, 8).npu().requires_grad_()
    with torch._functorch.config.patch(activation_memory_budget=0.0 if how == "budget" else 1.0):
        for _ in range(4):
            weights = compiled(x, value)
            same(torch.autograd.grad(weights, (x, value), value.detach())[1], weights.mT)
            results.add(tuple((weights == 0).flatten().tolist()))
    assert len(results) == 4


def test_two_attentions_with_dropout_are_two_draws(stack):
    x = torch.randn(1, 1, 8, 8).npu()
    assert not torch.equal(*compile_it(lambda x: [F.scaled_dot_product_attention(x, x, x, None, 0.5) for _ in "ab"])(x))


def test_a_cast_to_double_gives_eagers_fp32(stack):
    def function(x):
        return (x.double() * 3).to(torch.float64).sum(0) + x.half().to(dtype=torch.float64)

    assert not check_gradients(function, torch.randn(4, 3)).fallbacks


def test_a_cast_that_names_the_device_gives_fp64(stack):
    run(lambda x: x.to(x.device, torch.float64) / 3, [(torch.randn(4),)], rounds=1)


def test_exported_casts_to_double_keep_their_meaning(stack, tmp_path):
    x = torch.randn(4)
    for example in (x, x.npu()):
        npu_inductor.export(lambda x: x.double() / 3, (example,), tmp_path / "model", options={"target": "ascend"})
        same(npu_inductor.load(tmp_path / "model")(x.npu()), example.double() / 3)


def test_broadcast_matmul_gradients(stack):
    def function(a, b, vector, matrix):
        return (a @ b).sum() + (vector @ b).sum() + (a @ vector).sum() + vector @ vector + (vector @ matrix).sum()

    assert not check_gradients(function, *map(torch.randn, [(2, 1, 3, 4), (5, 4, 2), (4,), (4, 6)])).fallbacks


def test_casts_and_dropout_fuse(stack):
    x = torch.ones(50, 8).npu().requires_grad_()
    with npu_inductor.record() as report:
        result, forward = spent(compile_it(lambda x: F.dropout(x.half() * 2, 0.5).float() / 2), x)
        (gradient,), backward = spent(torch.autograd.grad, result, x, x.detach())
    same(gradient, result)
    assert result.cpu().unique().tolist() == [0, 2] and not report.fallbacks
    assert (forward.kernel_launches, backward.kernel_launches) == (2, 1)  # one draws the seed


def test_casts_inside_decompositions_fuse(stack):
    def function(x):
        return F.smooth_l1_loss(x.t().bfloat16(), x.t().cos().bfloat16()).float() + F.max_pool2d(x[None], 2).sum()

    assert not check_gradients(function, torch.randn(4, 6)).fallbacks


def test_eagers_dropout_can_be_asked_for(stack):
    check_gradients(lambda x: F.dropout(x * 2, 0.5), torch.randn(40), random="eager")


def test_integers_are_counted_by_histc():
    x = to_npu(torch.tensor([0, 2, 2], dtype=torch.int32))
    same(compile_it(lambda x: x.histc(3, 0, 2) + 1)(x), torch.tensor([2, 1, 3], dtype=torch.int32))


def test_dropout_still_fuses_when_a_stack_is_played_again():
    for release in ("2.9.0", "2.13", "2.9.0"):
        npu_inductor.emulator.install(torch_npu=release)
        x = torch.ones(8).npu().requires_grad_()
        assert not npu_inductor.explain(lambda x: F.dropout(x, 0.5), x).fallbacks
