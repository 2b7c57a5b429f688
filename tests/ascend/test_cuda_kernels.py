"""The same kernels with a GPU's tiles. They run on a GPU if there is one, and otherwise in the interpreter."""

import pytest
import torch
from ascend.kernel_cases import CASES, DYNAMIC, randn
from triton_checks import assert_compiles_for_sm90, run


@pytest.mark.parametrize("name", CASES)
def test_static_sizes(name):
    case = CASES[name]
    plan, _ = run(case.function, case.args, target="cuda", **case.tolerances or {})
    assert_compiles_for_sm90(plan)


@pytest.mark.parametrize("name", ["softmax", "gathered"])
def test_dynamic_sizes(name):
    function, calls = DYNAMIC[name]
    assert_compiles_for_sm90(run(function, *calls, target="cuda", dynamic=True)[0])


def test_doubles_and_the_math_library():
    def function(x, y):
        return torch.erfc(x) + torch.lgamma(y) * 0.1 + x.fmod(y) + x.round() + torch.where(x > 1e-300, -0.0, x).sqrt()

    plan, _ = run(function, (randn(99).double(), randn(99).double()), target="cuda", rtol=1e-13, atol=1e-13)
    assert_compiles_for_sm90(plan)
