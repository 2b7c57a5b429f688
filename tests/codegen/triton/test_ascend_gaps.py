"""What Ascend lacks or gets wrong is rewritten, or runs eagerly with that reason."""

import pytest
import torch
from support.kernel_cases import INF, NAN, randint, randn
from support.triton_checks import run

SPECIAL = torch.tensor([0, 0.5, 1, 1.5, 2.5, 0.49999997, 1 + 2**-23, 2**23 + 1, 89, 3e38, INF, NAN])
MAGNITUDES = torch.cat([SPECIAL, torch.logspace(-30, 30, 400), torch.linspace(0, 3, 400)])
NUMBERS = torch.cat([MAGNITUDES, -MAGNITUDES])


@pytest.mark.parametrize(
    "name", ["log1p", "expm1", "log10", "sinh", "cosh", "asinh", "acosh", "atanh", "asin", "acos", "trunc", "round"]
)
def test_functions_keep_their_relative_accuracy(name):
    function = getattr(torch, name)
    exact = name in ("trunc", "round")
    # Eager's own sinh and cosh overflow early.
    x = NUMBERS[NUMBERS.abs() != 89] if name in ("sinh", "cosh") else NUMBERS
    run(lambda x: (function(x), function(x[x.shape[0] // 2]).reciprocal()), (x,), rtol=0 if exact else 5e-7, atol=0)


@pytest.mark.parametrize("function", [torch.atan2, torch.hypot, torch.copysign])
def test_functions_of_two_arguments(function):
    x = torch.cat([SPECIAL, -SPECIAL, torch.tensor([1e-30, 1e25])])
    run(lambda a, b: function(a[:, None], b), (x, x[~x.isnan()]), rtol=5e-7, atol=1e-37)


@pytest.mark.parametrize(
    ("function", "args", "detail"),
    [
        (lambda x: (x.double() * 3).float(), (randn(40),), "fp64"),
        (lambda x: x.fmod(1e-3), (randn(40) * 1e6,), "fmod"),
        (lambda x: x.lgamma(), (randn(40),), "lgamma"),
        (lambda x: x**x, (randint(0, 15, 40),), "integer power"),
    ],
)
def test_the_rest_runs_eagerly_between_kernels(function, args, detail):
    plan, report = run(lambda x: function(x * 2) - 1, args, options={"fallback": "allow"})
    assert report.fallbacks and all(detail in fallback.reason for fallback in report.fallbacks)
    assert len(plan.kernels) == 2


def test_the_vendor_accepts_a_bundle_that_reads_a_vector_in_two_ways():
    run(lambda matrix, vector: (matrix * vector, vector.softmax(0)), (randn(24, 24), randn(24)))
