"""Lowerings and decompositions against eager: a function, its inputs, and what must hold."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.harness import TARGETS, check, compile_for
from support.triton_checks import device_for
from torch import randint, randn, special, tensor

import npu_inductor

INF, NAN = math.inf, math.nan


def labels():
    return tensor([3, -100, 0, 36, 5, 5])


def edges():
    return tensor([0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 3.0, -3.0, 6.0, 20.0, 100.0, -100.0, INF, -INF, NAN])


def ties():
    return tensor([[2.0, NAN, -1.0, 2.0, INF, -1.0, NAN], [1.0, 1.0, 0.0, 3.0, 3.0, -INF, 0.0]])


def channels_last(*shape):
    return randn(shape).contiguous(memory_format=torch.channels_last)


def batch_norm(x, weight, bias):
    mean, variance = weight.new_zeros(4), weight.new_ones(4)
    return F.batch_norm(x, mean, variance, weight, bias, training=True), mean, variance


def pads(x):
    return [F.pad(x, pad, mode) for mode in ("reflect", "replicate") for pad in ((2, 1, 0, 3), (-3, 4, 1, -1))]


def unpool(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)


def activations(x):
    clipped = F.relu(x), F.relu6(x), F.hardtanh(x), F.hardswish(x), F.hardsigmoid(x), F.leaky_relu(x)
    return *clipped, F.elu(x), F.softplus(x), F.logsigmoid(x), F.threshold(x, 1, 7)


# Each runs forward and backward, on both targets. The number is the host's count of kernels.
TRAINED = {
    "cross entropy": (lambda x, y: F.cross_entropy(x, y), lambda: [randn(6, 37), labels()], 3),
    "weighted nll": (
        lambda x, y: [F.nll_loss(x, y, torch.arange(37.0, device=x.device), reduction=how) for how in ("none", "mean")],
        lambda: [randn(6, 37), labels()],
        None,
    ),
    "nll of images": (lambda x, y: F.nll_loss(x, y.view(1, 2, 3)), lambda: [randn(1, 37, 2, 3), labels()], None),
    "binary cross entropy": (lambda x, y: F.binary_cross_entropy(x.sigmoid(), y.sigmoid()), lambda: randn(2, 9), None),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (37,), w, b), lambda: [randn(2, 5, 37), randn(37), randn(37)], 3),
    "group norm": (lambda x, w, b: F.group_norm(x, 2, w, b), lambda: [randn(2, 4, 3, 5), randn(4), randn(4)], 3),
    "batch norm": (batch_norm, lambda: [randn(3, 4, 3, 5), randn(4), randn(4)], 2),
    "batch norm, channels last": (batch_norm, lambda: [channels_last(3, 4, 3, 5), randn(4), randn(4)], None),
    "roll": (lambda x: (x.roll((2, -9, 1), (0, 1, 0)), x.t().roll(4)), lambda: [randn(5, 7)], None),
    "padding": (pads, lambda: [randn(2, 4, 6)], None),
    "unpooling keeps channels last": (unpool, lambda: [channels_last(2, 3, 4, 6)], None),
    "nearest upsampling": (lambda x: F.interpolate(x, scale_factor=(2, 3)), lambda: [randn(2, 3, 4, 5)], 2),
    "uneven upsampling": (lambda x: F.interpolate(x, size=(7, 10)), lambda: [channels_last(2, 3, 4, 5)], None),
    "filling rows from the end": (lambda x, i: x.index_fill(1, i, 2.5), lambda: [randn(3, 4), tensor([-1, 0])], None),
    "log cumulative sum": (lambda x: x.logcumsumexp(1), lambda: [randn(3, 5)], None),
    "take and put": (
        lambda x, i, j: x.t().put(i, x.take(j), True),
        lambda: [randn(3, 4), tensor([1, -1, 1]), tensor([0, -2, 7])],
        None,
    ),
    "masked scatter": (lambda x, y: x.masked_scatter(x[0] > 0, y.t()), lambda: [randn(3, 7), randn(5, 6)], None),
    "distances": (lambda x, y: [torch.cdist(x, y, p) for p in (1, 3, INF)], lambda: [randn(4, 5), randn(3, 5)], None),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", TRAINED)
def test_forward_and_backward(name, target):
    function, make, kernels = TRAINED[name]
    args = [x.clone() for x in make()]
    check(function, *args, target=target, backward=True, kernels=kernels if target == "host" else None)


def skipping_nan(x):
    """On whole operands: in some builds of torch the loop for a broadcast picks the other zero."""
    left, right = (part.contiguous() for part in torch.broadcast_tensors(x, x[:, None]))
    return left.fmax(right), left.fmin(right)


EXACT = {
    "running extremes": (lambda x: (*x.cummax(1), *x.cummin(1), *x.cummax(0), *(x > 1).cummax(1)), ties),
    "stable sort": (
        lambda x: (*x.sort(stable=True), *x.sort(descending=True, stable=True), x.argsort(dim=0, stable=True)),
        ties,
    ),
    "medians": (lambda x: (*x.median(1), *x.nanmedian(1, True), x.median(), x.nanmedian()), ties),
    "search": (
        lambda x: [torch.bucketize(x, x.new_tensor([-1.0, 0, 0, 3, 7]), right=side) for side in (True, False)],
        edges,
    ),
    "membership": (lambda x: (torch.isin(x, x[3:9]), torch.isin(x, x[-2:], invert=True)), edges),
    "extremes that skip NaN keep the first zero": (skipping_nan, edges),
    "a comparison of one element, broadcast": (lambda x: torch.logical_or(x, x[0]), edges),
    "a norm with no bias gives no negative zero": (lambda x: F.layer_norm(x[2:8, None], (1,), x[5:6]), edges),
    "fmax of bf16 keeps the zero that eager keeps": (skipping_nan, lambda: edges().bfloat16()),
    "a mask and a list of indices": (
        lambda x: torch.ops.aten._unsafe_masked_index(x, x > 0, [torch.arange(15, device=x.device).flip(0)], 7),
        edges,
    ),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", EXACT)
def test_exactly(name, target):
    function, make = EXACT[name]
    check(function, make(), target=target, exact=True)


def test_a_sort_that_need_not_be_stable_orders_ties_as_the_cpu_does():
    check(lambda x: (*x.sort(), x.argsort(0)), ties(), exact=True)


@pytest.mark.parametrize("target", TARGETS)
def test_activations_and_their_slopes_at_corners(target):
    check(
        lambda xs: [activations(x)[k] for k, x in enumerate(xs)],
        [edges() for _ in range(10)],
        target=target,
        backward=True,
    )


SPECIAL = {
    "gamma": lambda x: (x.digamma(), x.abs().polygamma(1), x.polygamma(2), x.polygamma(5)),
    "error": lambda x: (
        (x / 6).erfinv(),
        special.ndtri(x / 6),
        special.ndtri(x * 1e-200),
        special.erfcx(x),
        special.log_ndtr(x),
    ),
    "bessel i": lambda x: (x.i0(), special.i0e(x), special.i1(x), special.i1e(x), special.spherical_bessel_j0(x)),
    "bessel k": lambda x: (special.modified_bessel_k0(x), special.scaled_modified_bessel_k1(x)),
}


@pytest.mark.parametrize("name", SPECIAL)
def test_special_functions_in_fp64(name):
    points = torch.cat(
        [edges().double()[[0, 1, 2, 4, 5, 8, 9, 10, -1]], torch.logspace(-9, 2, 99, dtype=torch.float64) * 1.01]
    )
    # Eager's own trigamma has only nine digits.
    check(SPECIAL[name], torch.cat([points, -points[9:]]), rtol=1e-8 if name == "gamma" else 1e-11, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_ops_that_round_between_their_steps(dtype):
    def steps(x, y):
        losses = [loss(x, y, reduction="none") for loss in (F.mse_loss, F.huber_loss, F.smooth_l1_loss)]
        slopes = torch.ops.aten.sigmoid_backward(x, y), torch.ops.aten.mse_loss_backward(x, y, x, 0)
        return x**3, x**-2, x.xlogy(y.abs()), losses, slopes

    check(steps, (randn(512) * 2).to(dtype), randn(512).to(dtype), exact=True)


def test_upsampling_by_whole_factors_checks_no_index():
    report = check(lambda x: F.interpolate(x, scale_factor=2.0), randn(2, 3, 4, 5), backward=True, kernels=2)
    assert not any(plan.checks for plan in report.plans)


def test_the_gradient_of_a_fill_value_for_a_tensor_with_no_dims():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(lambda x, value: x.index_fill(0, tensor([0]), value), randn(()), randn(()), backward=True, fallbacks=None)


@pytest.mark.parametrize("unique", [torch.unique, torch.unique_consecutive])
def test_unique_along_the_last_dim(unique):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(lambda x: unique(x + 1, dim=-1), tensor([[1, 1, 2, 5], [3, 3, 4, 0]]), fallbacks=None)


def test_a_floor_quotient_that_overflows_is_infinite():
    check(torch.floor_divide, tensor([1e30, -1e30] * 16), torch.full((32,), 1e-30), exact=True)


def test_batch_norm_of_bf16_keeps_fp32_statistics_for_its_backward():
    x, weight, bias = (randn(8, 4, 5, 5) + 30).bfloat16(), randn(4), randn(4)
    check(batch_norm, x, weight, bias, backward=True, rtol=1e-2, atol=1e-3)


def test_a_loss_does_not_store_its_log_probabilities():
    report = check(lambda x, y: F.cross_entropy(x, y), randn(6, 37), labels(), kernels=2)
    assert not any("gather" in kernel.source.partition(kernel.name)[2] for kernel in report.kernels)


def _sized(x, weight):
    labels = torch.arange(x.shape[0]) % x.shape[1]
    images = F.group_norm(F.pad(x, (2, 1), "reflect").roll(3, 2), 2, weight)
    return F.cross_entropy(F.layer_norm(images, images.shape[2:]).sum(2), labels)


def test_one_compile_serves_all_sizes():
    calls = [(randn(batch, 4, length), randn(4)) for batch, length in ((3, 7), (6, 19))]
    for x, _ in calls:
        torch._dynamo.mark_dynamic(x, (0, 2))
    check(_sized, *calls[0], more=calls[1:], backward=True, graphs=2)


EAGER = {
    "a long median": (lambda x: x.repeat(9).median() + 1, "aten.median.default"),
    "a k-th value, whose ties are eager's": (lambda x: x.round().kthvalue(5).indices + 1, "aten.kthvalue.default"),
    "a range in bf16": (lambda x: torch.linspace(-3, 4, 50, dtype=torch.bfloat16) + x[0], "aten.linspace.default"),
    "sampling outside an image": (
        lambda x: F.grid_sample(-x.abs().view(1, 1, 4, 4), x.view(1, 2, 4, 2) * 9, align_corners=False),
        "aten.grid_sampler_2d.default",
    ),
}


@pytest.mark.parametrize("name", EAGER)
def test_runs_eagerly(name):
    function, op = EAGER[name]
    check(function, randn(16), exact=True, fallbacks=[op])


def test_bags_of_bf16_embeddings():
    def bags(table):
        return F.embedding_bag(tensor([[0, 3, 3], [1, 2, 0]]), table, mode="sum") * 2

    check(bags, randn(4, 8).bfloat16(), backward=True, fallbacks=None)


BAD = {
    "a class past the last": (lambda x, i: F.cross_entropy(x, i), tensor([0, 4, 1])),
    "a negative class": (lambda x, i: F.nll_loss(x, i), tensor([0, -1, 1])),
    "a probability above one": (lambda x, p: F.binary_cross_entropy(p, x.sigmoid()), torch.full((3, 4), 1.5)),
    "unpooling into the next plane": (
        lambda x, i: F.max_unpool2d(x.view(3, 2, 2), i, 2),
        tensor([16, 1, 2, 3, *range(8)]).view(3, 2, 2),
    ),
    "a source too short for its mask": (lambda x, source: x.masked_scatter(x == x, source), randn(11)),
    "a fill that fp16 cannot hold": (lambda x, mask: x.half().masked_fill(mask, -1e9), tensor(True)),
    "too few rows to put": (lambda x, i: x.index_put((i,), x[:2]), tensor([0, 1, 2])),
    "indices that do not broadcast": (lambda x, i: x.index_put((i, i[:2]), x[0, 0]), tensor([0, 1, 2])),
    "a mask of another shape": (lambda x, mask: x.index_put((mask,), x[0, 0]), tensor([True, False])),
    "a slice of another shape": (lambda x, part: x.slice_scatter(part, 0, 0, 1), randn(2, 4)),
    "rows picked by a matrix": (lambda x, i: x.index_select(0, i), tensor([[0, 1, 2]])),
    "take": (lambda x, i: x.take(i), tensor([12])),
    "a source of another shape": (lambda x, i: x.index_add(0, i, x[0, :2]), randint(3, (2,))),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", BAD)
def test_raises_where_eager_does(name, target):
    function, bad = BAD[name]
    # On the CPU, since a GPU's eager meets a bad index with an assertion that ends the process's use of the device.
    with torch.device("cpu"), pytest.raises((IndexError, RuntimeError)) as eager:
        function(randn(3, 4), bad)
    device = "cpu" if target == "host" else device_for(target)
    torch._dynamo.reset()
    with npu_inductor.record() as report, pytest.raises(eager.type):
        compile_for(function, target)(randn(3, 4).to(device), bad.to(device))
        npu_inductor.check_faults()  # a device reports late
    assert report.plans, "it was tracing that raised"
