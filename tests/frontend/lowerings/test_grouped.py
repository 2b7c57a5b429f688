"""Grouped matmuls, and matmuls with matrices that an index picks."""

import math

import pytest
import torch
from support import triton_checks
from support.device_checks import cond
from support.harness import TARGETS, check, compile_for

from npu_inductor.errors import KernelError, KernelIndexError

pytestmark = pytest.mark.skipif(torch.__version__ < "2.10", reason="eager's grouped matmul wants aligned memory")


def whole(*shape, dtype=torch.bfloat16):
    """Small integers, whose sums are exact in any order."""
    return torch.randint(-2, 3, shape).to(dtype)


def ends(*values):
    return torch.tensor(values, dtype=torch.int32)


def products(x, weights, other, offsets):
    by_rows = torch._grouped_mm(x, weights.mT, offsets)
    return by_rows, torch._grouped_mm(x.t(), other, offsets), torch._grouped_mm(weights, x.t(), offsets)


@pytest.mark.parametrize("target", ["interpreter", *TARGETS])
def test_groups_of_rows_depth_and_columns(target):
    operands = whole(72, 40), whole(5, 48, 40), whole(72, 24)
    calls = [(*operands, offsets) for offsets in (ends(0, 8, 8, 64, 72), ends(72, 72, 72, 72, 72))]
    check(products, *calls[0], more=calls[1:], target=target, graphs=1)


def test_all_compile_for_a_gpu():
    def function(x, weights, other, offsets, ids):
        return *products(x, weights, other, offsets), x[:2, None] @ weights[ids].mT

    call = whole(16, 40), whole(2, 48, 40), whole(16, 24), ends(8, 16), torch.tensor([1, 1])
    plan, _ = triton_checks.run(function, call, target="cuda")
    triton_checks.assert_compiles_for_sm90(plan)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_gradients_and_dynamic_sizes(target):
    weights = whole(3, 16, 24)
    calls = [(whole(rows, 16), weights, ends(first, first, rows)) for rows, first in ((9, 2), (70, 33))]
    for x, *_ in calls:
        torch._dynamo.mark_dynamic(x, 0)

    def function(x, weights, offsets):
        return torch._grouped_mm(x, weights, offsets) * 2

    check(function, *calls[0], more=calls[1:], target=target, backward=True, graphs=2, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("target", TARGETS)
def test_idle_experts_are_not_read_and_bad_offsets_raise(target):
    torch._dynamo.reset()
    compiled = compile_for(lambda x, weights, offsets: torch._grouped_mm(x, weights, offsets), target)
    x, weights = whole(6, 16), whole(3, 16, 8)
    weights[1] = math.nan
    wanted = torch.cat([x[:1] @ weights[0], x[1:4] @ weights[2], x.new_zeros(2, 8)])
    assert torch.equal(compiled(x, weights, ends(1, 1, 4)), wanted)
    for offsets in (ends(2, 1, 4), ends(1, 2, 7), ends(-1, 2, 6)):
        with pytest.raises(KernelError, match="offsets decrease, or lie outside"):
            compiled(x, weights, offsets)


def chosen(x, weights, ids):
    column = torch.bmm(weights[ids], x[:, 0, :, None])
    return column, torch.baddbmm(x[:, :, :1], x, weights[ids].mT), x[0] @ weights[ids[:1], 8:][0].t()


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_gathered_weights_are_not_copied(target):
    x, weights = whole(3, 2, 40, dtype=torch.float32), whole(5, 48, 40, dtype=torch.float32)
    report = check(chosen, x, weights, torch.tensor([4, -4, 4]), target=target)
    assert not report.library_calls
    assert not any(
        str(size) in kernel.ir.partition("\n")[0] for kernel in report.kernels for size in ("< 1920", "< 1600")
    )
    with pytest.raises(KernelIndexError):
        compile_for(chosen, target)(x, weights, torch.tensor([0, 5, 1]))


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_in_a_branch_and_under_check_numerics(target):
    def function(x, weights, offsets, taken):
        return cond(taken, lambda x: torch._grouped_mm(x, weights, offsets), lambda x: x + 1, (x,))

    calls = [(whole(9, 16), whole(2, 16, 16), ends(4, 9), torch.tensor(taken)) for taken in (True, False)]
    for options in ({}, {"check_numerics": True}):
        check(function, *calls[0], more=calls[1:], target=target, options=options)
