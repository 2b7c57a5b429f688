"""A recurrence is one launch for all its trips, and so is any loop that is small enough for one core."""

import re

import pytest
import torch
from support import triton_checks
from support.harness import check
from support.loop_programs import SMALL_LOOPS, conjugate_gradient, recurrence, scan, selective_scan, system

import npu_inductor
from npu_inductor import plan as plans

TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}
IN_CI = ("conjugate gradient", "a branch inside")


def run(function, *args, target="ascend", **keywords):
    """Holds it against eager, and returns the report once it is known that the host drives no loop."""
    report = check(function, *args, target=target, **(TOLERANCE | keywords))
    for plan in report.plans:
        assert not any(isinstance(step, plans.While) for step in plans.steps.all_steps(plan.steps))
        assert {loop.strategy for loop in plan.loops} <= {"kernel"}
        if target == "cuda":
            triton_checks.assert_compiles_for_sm90(plan)
    return report


def estimate(function, *shapes, **options):
    args = (torch.empty(shape, device="meta") for shape in shapes)
    return npu_inductor.explain(function, *args, options={"target": "ascend", "dry_run": True, **options}).estimate


@pytest.mark.parametrize("target", ["ascend", pytest.param("cuda", marks=pytest.mark.slow)])
def test_a_selective_scan_is_one_launch_at_any_length(target):
    calls = [[torch.randn(n, 3, 4), torch.randn(n, 3, 4), torch.randn(n, 4), torch.randn(3, 4)] for n in (5, 7, 2)]
    report = run(selective_scan, *calls[0], more=calls[1:], target=target, dynamic=True, graphs=1, launches=1)
    assert report.estimate.compiled.syncs == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.bool])
def test_state_on_chip_is_rounded_as_memory_would_round_it(dtype):
    def function(x):
        return scan(lambda h, row: (h * row + row if h.dtype != torch.bool else h ^ row, h.clone()), x[0].clone(), x)

    x = torch.randn(9, 37) * 20
    report = run(function, x > 0 if dtype == torch.bool else x.to(dtype), exact=True, launches=1)
    assert bool(re.search(r"state\d", report.kernels[0].source)) == (dtype != torch.bool)


@pytest.mark.slow
def test_a_row_too_long_for_the_chip_keeps_its_state_in_memory():
    def function(x, start):
        return scan(lambda h, row: ((h + row).softmax(-1), h.amax(-1)), start, x)

    report = run(function, torch.randn(3, 2, 40_001), torch.randn(2, 40_001), launches=1)
    assert not re.search(r"state\d", report.kernels[0].source) and "debug_barrier" in report.kernels[0].source


def test_state_that_crosses_tiles_is_not_shared_among_cores():
    def function(x, start):
        return scan(lambda h, row: (h.roll(1, 0) + row, h.sum()), start, x)

    assert estimate(function, (50, 1 << 20), (1 << 20,)).compiled.launches >= 50
    report = run(function, torch.randn(4, 600), torch.randn(600), atol=1e-3)
    assert [kernel.max_programs for kernel in report.plans[0].kernels] == [1]


def test_the_estimate_counts_every_trip_and_the_state_once():
    found = estimate(recurrence, (100, 1 << 16), (100, 1 << 16)).compiled
    assert (found.launches, found.syncs) == (1, 0) and found.bytes == pytest.approx(3 * 100 * 4 << 16, rel=0.02)


@pytest.mark.parametrize(
    ("target", "name"),
    [
        pytest.param(target, name, marks=() if target == "ascend" and name in IN_CI else pytest.mark.slow)
        for target in ("ascend", "cuda")
        for name in SMALL_LOOPS
    ],
)
def test_a_small_loop_is_one_kernel(target, name):
    function, make = SMALL_LOOPS[name]
    report = run(function, *make(1.0), more=[make(0.1), make(100.0)], target=target, atol=1e-4)
    assert report.estimate.compiled.syncs == 0 and report.loops


def test_a_solver_compiles_for_a_gpu():
    run(conjugate_gradient, *system(1.0), target="cuda", atol=1e-4)


@pytest.mark.slow
def test_the_cost_model_decides_what_one_core_gets():
    small, larger, large = (estimate(conjugate_gradient, (n, n), (n,)).compiled for n in (32, 256, 4096))
    assert small.launches == larger.launches < large.launches
    # One core has a fortieth of the bandwidth.
    assert larger.time_us - small.time_us > 20 * (larger.bytes - small.bytes) / 0.83e6


@pytest.mark.parametrize("inside", [True, False])
def test_a_bad_index_ends_the_loop_that_it_would_keep_going(inside):
    def function(links, start):
        first = start.clone() if inside else links[start]
        return torch.while_loop(lambda at: at.sum() != 3, lambda at: (links[at] if inside else at * 1,), (first,))

    compiled = torch.compile(function, backend="npu", options={"target": "ascend"}, fullgraph=True)
    assert compiled(torch.tensor([1, 2, 3, 0]), torch.tensor([2]))[0].item() == 3
    with pytest.raises(IndexError):
        compiled(torch.tensor([1, 9, 3, 0]), torch.tensor([0 if inside else 9]))
