"""The ops with which a mixture of experts routes, and a language model samples."""

import math

import pytest
import torch
from support import triton_checks
from support.harness import TARGETS, check, compile_for
from torch import randint, randn

from npu_inductor.errors import KernelError


@pytest.fixture(params=TARGETS)
def target(request):
    return request.param


mostly_on_the_host = pytest.mark.parametrize(
    "target", [pytest.param(t, marks=[pytest.mark.slow] * (t == "ascend")) for t in TARGETS]
)


def compiled(function, target, **options):
    torch._dynamo.reset()
    return compile_for(function, target, {"fallback": "error", **options})


@mostly_on_the_host
def test_long_rows_are_ordered_as_in_eager(target):
    x = (randn(3, 300) * 3).round()
    x[:, ::37] = math.nan

    def ordered(x):
        return *x.sort(stable=True), x.argsort(descending=True), *x.topk(8), *x.t().topk(2, 0, largest=False)

    check(ordered, x, target=target, exact=True)
    check(lambda x: x.softmax(-1).topk(4).values, randn(3, 128), target=target, backward=True)


@pytest.mark.parametrize("dtype", [torch.int64, pytest.param(torch.int32, marks=pytest.mark.slow)])
def test_ascend_sorts_integers_as_digits(dtype):
    limits = torch.iinfo(dtype)
    values = torch.cat([randint(limits.min, limits.max, (60,)), torch.tensor([limits.min, limits.max, -1, 0, 1])])
    x = values[randint(65, (2, 400))].to(dtype)
    check(lambda x: (*x.sort(stable=True), x.t().argsort(dim=0, descending=True, stable=True)), x, target="ascend")


def test_histograms(target):
    def histograms(x, ids, many):
        return x.histc(7, -1, 1.5), x[2:].histc(5), x[2:3].histc(3), ids.histc(60, 0, 59), many.histc(1500, -3, 3)

    x = torch.cat([torch.tensor([math.nan, math.inf, -1, 1.5]), randn(200)])
    check(histograms, x, randint(-1, 62, (9, 30)).float(), randn(100_003 if target == "host" else 3000), target=target)


@pytest.mark.slow
def test_a_histogram_of_no_finite_range_raises(target):
    with pytest.raises(KernelError, match="not finite"):
        compiled(lambda x: x.histc(4), target)(torch.tensor([1, math.inf]))


def test_one_hot_checks_its_classes(target):
    """Nothing reads what its assertions store."""
    count = compiled(lambda ids: torch.nn.functional.one_hot(ids, 4).sum(0), target)
    assert count(torch.tensor([3, 1, 3])).tolist() == [0, 1, 0, 2]
    with pytest.raises(RuntimeError, match="one_hot"):
        count(torch.tensor([3, 4, 3]))


@mostly_on_the_host
def test_repeats_of_a_known_total(target):
    def repeated(x, counts):
        return x.repeat_interleave(counts, 0, output_size=6), torch.repeat_interleave(counts.int(), output_size=6)

    check(repeated, randn(4, 3), torch.tensor([2, 0, 4, 0]), target=target)
    for counts in ([2, 0, 4, 1], [2, -1, 4, 1]):
        with pytest.raises(RuntimeError, match="do not add up"):
            compile_for(repeated, target, {"fallback": "error"})(randn(4, 3), torch.tensor(counts))


def _promised(ids):
    counts = ids.bincount(minlength=8)
    torch._check(counts.shape[0] == 8)
    return counts.cumsum(0)


@pytest.mark.slow
def test_bincount(target):
    ids, weights = randint(7, (50,)), randn(50)
    check(_promised, ids, target=target)
    check(lambda ids, w: ids.bincount(w, minlength=4)[:4] * 2, ids, weights, target=target)
    check(lambda ids: ids.bincount(minlength=9) + 1, ids, more=[(ids * 3,)], target=target)


@pytest.mark.slow
@pytest.mark.parametrize("bad", [-1, 8])
def test_bincount_checks_its_values(bad, target):
    with pytest.raises(KernelError, match="negative, or past the size"):
        compiled(_promised, target)(torch.tensor([1, bad, 3]))


@pytest.mark.parametrize(
    "length, dynamic", [(9000, False), (9001, False), pytest.param(9001, True, marks=pytest.mark.slow)]
)
def test_long_scans_are_shared_among_the_cores(length, dynamic):
    calls = [(randint(-9, 9, (2, size)).float(),) for size in (length, *[5] * dynamic)]
    _, report = triton_checks.run(lambda x: x.cumsum(-1) + 1, *calls, dynamic=dynamic, exact=True)
    assert "reduce_add" in report.kernels[0].ir and "scan_add" in report.kernels[1].ir


@mostly_on_the_host
def test_multinomial_draws_each_category_as_often_as_it_should(target):
    weights, draws = torch.tensor([0, 4.0, 1, 0, 2, 3, 0]), 4000

    def sample(rows):
        return rows.multinomial(1), rows.multinomial(3), rows[0].multinomial(draws, True)

    one, distinct, repeated = compiled(sample, target)(weights.repeat(draws, 1))
    assert (one.shape, distinct.shape, repeated.shape) == ((draws, 1), (draws, 3), (draws,))
    assert (distinct.sort().values.diff() > 0).all() and (weights[distinct] > 0).all()
    p = weights / weights.sum()
    second = p * ((p / (1 - p)).sum() - p / (1 - p))
    for chosen, wanted in ((one[:, 0], p), (distinct[:, 0], p), (distinct[:, 1], second), (repeated, p)):
        error = chosen.bincount(minlength=7) / draws - wanted
        assert (error.abs() <= 4.5 * (wanted * (1 - wanted) / draws).sqrt()).all()


@mostly_on_the_host
def test_multinomial_reports_bad_probabilities(target):
    sample = compiled(lambda p: p.multinomial(1), target)
    for row in ([1, -1.0], [1, math.nan], [1, math.inf], [0, 0.0]):
        with pytest.raises(KernelError, match="probabilities hold"):
            sample(torch.tensor([[1, 1.0], row]))


@pytest.mark.slow
def test_multinomial_gives_torchs_own_numbers_if_asked():
    p = torch.rand(5, 100)
    torch._dynamo.reset()
    torch.manual_seed(3)
    got = compile_for(lambda p: p.multinomial(4), options={"random": "eager"})(p)
    torch.manual_seed(3)
    assert torch.equal(got, p.multinomial(4))
