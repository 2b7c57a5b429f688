"""A norm's backward makes its row and column sums in one pass."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from support.kernel_cases import randn
from support.triton_checks import needs_vendor, plans, run, verdicts

import npu_inductor
from npu_inductor.targets import ascend, cuda

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture
def few_cores(monkeypatch):
    for module in (ascend, cuda):

        def describe(*args, original=module.describe):
            return dataclasses.replace(original(*args), max_tile=512, max_row=512, cores=4, max_programs=4)

        monkeypatch.setattr(module, "describe", describe)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


def rms_norm_after_a_bias(x, weight, bias):
    x = x + bias
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def compiled(function, target, dynamic=False):
    torch._dynamo.reset()
    return torch.compile(function, backend="npu_inductor", options={"target": target}, dynamic=dynamic)


def hold(fast, function, shape):
    args, slope = [randn(*size).requires_grad_() for size in (shape, shape[-1:], shape[-1:])], randn(*shape)
    torch.testing.assert_close(*(torch.autograd.grad(each(*args), args, slope) for each in (fast, function)), **CLOSE)


@pytest.mark.usefixtures("few_cores")
@pytest.mark.parametrize("target", ["ascend", "cuda"])
@pytest.mark.parametrize("function", [layer_norm, rms_norm_after_a_bias])
def test_the_operands_are_read_once(function, target):
    with plans() as found:
        hold(compiled(function, target), function, (3, 67, 50))
    assert sum(kernel.bytes_moved for kernel in found[-1].kernels) < 3.2 * 3 * 67 * 50 * 4


@pytest.mark.usefixtures("few_cores")
@pytest.mark.parametrize("target", [pytest.param("ascend", marks=pytest.mark.slow), "cuda"])
def test_a_call_may_bring_fewer_rows_than_programs_and_rows_that_do_not_fit(target):
    fast = compiled(layer_norm, target, dynamic=True)
    for shape in [(21, 50), (2, 9), (7, 700)]:
        hold(fast, layer_norm, shape)


@pytest.mark.usefixtures("few_cores")
def test_rows_that_need_the_column_sums_wait_for_them():
    plan, _ = run(lambda x: (x - x.sum(0)).softmax(1), (randn(40, 30),), target="cuda", **CLOSE)
    assert len(plan.kernels) == 2


@pytest.mark.usefixtures("few_cores")
def test_rows_that_are_only_summed_are_not_stored():
    x = randn(200, 30)
    plan, _ = run(lambda x: x.softmax(1).sum(0), (x,), target="cuda", **CLOSE)
    assert sum(kernel.bytes_moved for kernel in plan.kernels) < 1.2 * x.nbytes


@needs_vendor
@pytest.mark.parametrize("length", [5120, 8192])
def test_a_long_row_stays_on_an_ascend_core(length):
    def add_norm(x, y, weight):
        return F.rms_norm(total := x + y, weight.shape, weight), total

    x, weight = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((4096, length), (length,)))
    report = npu_inductor.explain(add_norm, x, x.clone(), weight, options={"target": "ascend", "dry_run": True})
    (plan,) = report.plans
    assert plan.kernels[0].bytes_moved == 4 * x.nbytes + weight.nbytes
    assert [verdict.error for verdict in verdicts(plan)[:1]] == [None]
