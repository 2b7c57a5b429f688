"""Matmul, convolution and attention through the whole compiler, with and without frozen weights."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from support.harness import check, compile_for
from torch import nn, randn

import npu_inductor
from npu_inductor.targets import host

CLOSE = {"rtol": 1e-4, "atol": 1e-4}

PRODUCTS = {
    "bias and activation": (lambda x, w, b: F.gelu(F.linear(x, w, b)), [(3, 19, 33), (70, 33), (70,)], 1),
    "residual": (lambda x, w, r: (x @ w).relu() + r, [(130, 64), (64, 200), (130, 200)], 1),
    "row-wise operand": (lambda x, w, p: x @ w + p, [(4, 9, 16), (16, 21), (9, 21)], 1),
    "gate of two products": (lambda x, a, b: F.silu(x @ a) * (x @ b), [(9, 16), (16, 40), (16, 40)], 2),
    "batched and transposed": (lambda a, b: (a @ b.mT * 0.5).tanh(), [(5, 7, 12), (5, 9, 12)], 1),
    "alpha and beta": (lambda c, a, b: torch.baddbmm(c, a, b, beta=-2, alpha=0.3), [(6,), (2, 5, 4), (2, 4, 6)], 1),
    "matrix and vector": (lambda a, x, b: (a @ x - b).abs(), [(40, 37), (37,), (40,)], 1),
    "dot": (lambda x, y: x @ y, [(100,), (100,)], 1),
    "outer product": (lambda x, y: x @ y + 1, [(5, 1), (1, 40)], 1),
    "product used twice": (lambda x, w: ((y := x @ w).sum(1), y.exp()), [(8, 8), (8, 24)], 2),
}


@pytest.mark.parametrize("target", ["host", "interpreter"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_take_their_epilogue(name, target):
    function, shapes, kernels = PRODUCTS[name]
    report = check(function, *map(randn, shapes), target=target, kernels=kernels, **CLOSE)
    assert not report.library_calls


def test_an_epilogue_does_not_overwrite_its_own_operand():
    def step(state, w):
        state.copy_((state @ w).tanh())

    check(step, randn(300, 256), randn(256, 256) / 16, **CLOSE)


def test_beta_zero_ignores_nan():
    check(lambda c, a, b: torch.addmm(c, a, b, beta=0), torch.full((4,), torch.nan), randn(3, 5), randn(5, 4))


def test_half_precision_is_rounded_once():
    x, w, b = (torch.randint(-9, 9, shape).bfloat16() for shape in ((20, 64), (33, 64), (33,)))
    check(lambda *args: F.linear(*args) * 1.5, x, w, b, exact=True, kernels=1)


def test_other_types_are_library_calls():
    report = check(torch.mm, randn(3, 4).double(), randn(4, 5).double())
    assert [call.op for call in report.library_calls] == ["aten.mm.default"]


@pytest.mark.parametrize("causal", [False, True])
def test_attention_and_its_gradient(causal):
    def attend(q, k, v):
        mask = None if causal else torch.arange(k.shape[1]) % 3 > 0
        heads = (t.transpose(1, 2) for t in (q, k, v))
        return F.scaled_dot_product_attention(*heads, mask if causal else mask[None], is_causal=causal)

    calls = [tuple(randn(batch, length, 3, 16) for _ in range(3)) for batch, length in ((2, 21), (4, 9))]
    report = check(attend, *calls[0], more=calls[1:], backward=True, dynamic=True, **CLOSE)
    assert not report.library_calls


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 20, 5, stride=2, padding=2)
        self.square = nn.Conv2d(20, 20, 3, padding=1, bias=False)
        self.depthwise = nn.Conv2d(20, 20, 3, padding=2, dilation=2, groups=20)
        self.line = nn.Conv1d(20, 7, 3, padding=1)
        self.norm = nn.BatchNorm2d(20)
        self.head = nn.Linear(20, 5)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x).relu(), 3, 1, 1)
        x = self.depthwise((self.norm(self.square(x)) + x).relu())
        return x, self.head(x.mean((2, 3))), self.line(x.flatten(2))


@pytest.mark.parametrize("target", ["host", "interpreter"])
def test_convolutions_keep_eagers_layout(target):
    with torch.no_grad():
        report = check(Block().eval(), randn(2, 3, 17, 22), target=target, **CLOSE)
    assert not report.library_calls


@pytest.mark.parametrize(
    "function, shapes",
    [
        (lambda x, w, b: F.conv2d(x, w, b, padding=1, groups=5).relu(), [(2, 5, 3, 37), (5, 1, 3, 3), (5,)]),
        (lambda x, w: F.conv2d(x[..., 1:], w, None, 1, (3, 0), (2, 3), 5), [(2, 5, 2, 21), (5, 1, 2, 4)]),
        (lambda x, w, b: F.silu(F.conv1d(x, w, b, padding=3, groups=5)), [(2, 5, 19), (5, 1, 4), (5,)]),
    ],
    ids=["3x3", "dilated", "1-d"],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_small_depthwise_convolution_along_rows_is_one_kernel(function, shapes, dynamic):
    x, *weights = map(randn, shapes)
    for weight in weights:
        torch._dynamo.mark_static(weight)
    more = [(randn(3, *x.shape[1:-1], 13), *weights)] * dynamic
    report = check(function, x, *weights, more=more, dynamic=dynamic, **CLOSE)
    assert {len(plan.kernels) for plan in report.plans} == {1} and not report.library_calls


def test_views_of_a_convolution_share_its_memory():
    check(lambda x, w: (y := F.conv2d(x, w), y[0], y.flatten(1)), randn(2, 4, 6, 6), randn(4, 4, 1, 1), **CLOSE)


def test_convolutions_train():
    check(Block().eval(), randn(2, 3, 9, 8), backward=True, **CLOSE)


@torch.no_grad()
def test_frozen_weights_are_folded_and_packed():
    model, calls = Block().eval(), [(randn(2, 3, 17, 22),), (randn(3, 3, 12, 15),)]
    report = check(model, *calls[0], more=calls[1:], options={"freezing": True}, **CLOSE)
    (square,) = (kernel for kernel in report.plans[0].kernels if "batch_norm" in "".join(kernel.ops))
    assert "aten.convolution.default" in square.ops and "packed" in square.ir and "sqrt" not in square.ir


@torch.no_grad()
def test_freezing_never_serves_stale_weights():
    torch._dynamo.reset()
    first, second, x = nn.Sequential(nn.Linear(8, 8)), nn.Sequential(nn.Linear(8, 8)), randn(4, 8)
    run = compile_for(lambda model, x: model(x), options={"freezing": True})
    with npu_inductor.record() as report:
        for model in (first, second, first):
            torch.testing.assert_close(run(model, x), model(x))
        first[0].weight.mul_(2)
        torch.testing.assert_close(run(first, x), first(x))
    assert len(report.plans) == 3


def fused_step(model):
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


UNCOUNTED_UPDATES = {
    "running statistics": lambda model: model.train()(randn(4, 8)),
    "fused optimizer": fused_step,
    "new data": lambda model: setattr(model[0].weight, "data", randn(8, 8)),
    "write through data": lambda model: model[0].weight.data.mul_(2),
    "moved memory": lambda model: model.share_memory()[0].bias.data[-1].add_(1),
}


@pytest.mark.parametrize("name", UNCOUNTED_UPDATES)
@torch.no_grad()
def test_freezing_sees_updates_that_torch_does_not_count(name):
    torch._dynamo.reset()
    model, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval(), randn(4, 8)
    compiled = compile_for(model, options={"freezing": True})
    compiled(x)
    UNCOUNTED_UPDATES[name](model)
    model.eval()
    torch.testing.assert_close(compiled(x), model(x), **CLOSE)


def test_an_eager_view_does_not_hand_out_a_folded_constant():
    torch._dynamo.reset()
    compiled = compile_for(lambda x: (torch.view_as_complex(torch.tensor([1.0, 2.0]) * 2), x + 1))
    compiled(randn(3))[0].zero_()
    assert compiled(randn(3))[0] == 2 + 4j


@pytest.mark.parametrize("has_tiles", [False, True])
def test_large_bf16_products_go_to_the_library_where_that_has_a_matrix_unit(has_tiles, monkeypatch):
    described = dataclasses.replace(host.describe(), has_bf16_tiles=has_tiles)
    monkeypatch.setattr(host, "describe", lambda: described)
    x, w = (torch.randint(-2, 3, shape).bfloat16() for shape in ((40, 256), (256, 256)))
    report = check(lambda x, w: (x @ w, x[:4] @ w, x.float() @ w.float()), x, w)
    assert len(report.library_calls) == has_tiles
