"""A row that does not stay on chip takes one sweep for its softmax or variance, and the results stay eager's."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from support.kernel_cases import randint, randn
from support.triton_checks import run

from npu_inductor.targets import ascend, cuda

INF, NAN = torch.inf, torch.nan
on_both = pytest.mark.parametrize("target", ["ascend", "cuda"])


@pytest.fixture(autouse=True)
def small_chips(monkeypatch):
    """Makes a row of 1,500 take several trips, and eight rows fill the cores."""
    for module in (ascend, cuda):

        def describe(*args, original=module.describe):
            return dataclasses.replace(original(*args), max_tile=512, max_row=512, cores=4, max_programs=4)

        monkeypatch.setattr(module, "describe", describe)


def reads(plan, x):
    """Counts the passes over a tensor of this size, loads and stores together."""
    return round(sum(kernel.bytes_moved for kernel in plan.kernels) / x.nbytes)


def scores(length):
    x = randn(8, length) * 5
    x[0], x[1, :-7], x[2, 7:], x[3, [5, -5]], x[4, length // 2] = -INF, -INF, -INF, INF, NAN
    x[5], x[6] = torch.finfo().min, torch.linspace(-300, 300, length)
    return x


def written_out_softmax(x):
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def written_out_variance(x):
    return (x - x.mean(-1, keepdim=True)).square().mean(-1)


@on_both
@pytest.mark.parametrize(
    ("function", "passes"),
    [(lambda x: x.log_softmax(-1), 3), (lambda x: x.logsumexp(-1), 1), (written_out_softmax, 3)],
    ids=["log_softmax", "logsumexp", "written out"],
)
def test_online_softmax(function, passes, target):
    x = scores(1500)
    plan, _ = run(function, (x,), target=target)
    assert reads(plan, x) == passes


@on_both
def test_a_softmax_that_cores_share_takes_three_launches(target):
    x = scores(33_013)
    plan, _ = run(lambda x: x.softmax(-1), *[(x[rows],) for rows in ([0, 1], [3, 6])], target=target)
    assert len(plan.kernels) == 3 and reads(plan, x[:2]) == 3


@on_both
def test_cross_entropy_reads_its_scores_once(target):
    x, labels = scores(1500), randint(0, 1500, 8)
    labels[1], labels[4], labels[7] = 1499, -100, 0
    plan, _ = run(lambda x, labels: F.cross_entropy(x, labels, reduction="none"), (x, labels), target=target)
    assert reads(plan, x) == 1


def samples(length):
    x = randn(8, length)
    x[0], x[1], x[2, :600], x[3], x[4, 700], x[5, 0] = 0.1, x[1] + 1e6, 1e4, x[3] * 1e30, INF, NAN
    x[6, 0] = 1e5
    return x


@pytest.mark.parametrize("dim", [0, 1])
def test_a_deviation_is_exact_for_equal_values_and_survives_large_ones(dim):
    x = samples(1500).movedim(1, dim).contiguous()
    plan, _ = run(lambda x: x.std(dim), (x,), rtol=2e-6, atol=0)
    assert reads(plan, x) == 1


def test_a_variance_that_cores_share():
    x = samples(33_013)
    plan, _ = run(lambda x: x.var(1), (x[:2],), (x[[2, 4]],), rtol=2e-6, atol=0)
    assert len(plan.kernels) == 2 and reads(plan, x[:2]) == 1


@on_both
def test_a_written_out_variance(target):
    x = samples(1500)
    x[:2] = randn(2, 1500) + 100  # eager's own mean is too rough for the hardest rows
    plan, _ = run(written_out_variance, (x,), target=target, rtol=2e-6, atol=0)
    assert reads(plan, x) == 1


@on_both
def test_a_norm_with_a_large_mean(target):
    x = samples(1500)[[0, 1, 2, 4, 5, 6, 7, 7]]
    compiled = torch.compile(
        lambda x: torch.native_layer_norm(x, (1500,), None, None, 1e-12),
        backend="npu_inductor",
        options={"target": target},
        dynamic=False,
    )
    out, _, scale = compiled(x)
    exact = torch.native_layer_norm(x.double(), (1500,), None, None, 1e-12)[2].float()
    torch.testing.assert_close(scale, exact, rtol=2e-6, atol=0, equal_nan=True)
    assert not out[0].any()


@pytest.mark.parametrize(("length", "launches"), [(36_000, 2), (33_013, 3)])
def test_equal_parts_store_what_they_reduce(length, launches):
    plan, _ = run(lambda x: (y := x.exp(), y.sum()), (randn(length),), target="cuda")
    assert len(plan.kernels) == launches


def test_a_dynamic_row_is_summarised_only_where_it_is_long():
    plan, _ = run(lambda x: x.logsumexp(1), (scores(100),), (scores(1500),), target="cuda", dynamic=True)
    assert {kernel.source.count("tl.load(in0") for kernel in plan.kernels} == {1}


def test_it_can_be_turned_off():
    x = scores(1500)
    plan, _ = run(lambda x: x.logsumexp(1), (x,), target="cuda", options={"disable_passes": "summarise"})
    assert reads(plan, x) == 2
