"""A counted loop of generated kernels takes a few launches, however many trips it makes, in the backward too."""

import functools

import pytest
import torch
from support.harness import check
from support.loop_programs import affine_scan, linear_attention, mamba, map_rows, recurrence, scan, selective_scan

import npu_inductor

TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}


def old_and_new_state(x, w):
    def trip(h, row):
        new = h * w + row
        return new, (h.sum(0), new.sum(1), h.t() * 2)

    return scan(trip, x[0].clone(), x)


def flips_of_its_own(x):
    rows = scan(lambda h, row: (h + row, h * row), x[0].clone(), x.flip(0, 1))[1]
    return rows, rows.flip(0), scan(lambda h, row: (h * row, h.sin()), x[1].clone(), x)[1].flip(0, 1)


def nested_maps(x, w):
    return map_rows(lambda rows, w: map_rows(lambda row, w: row.softmax(0) * w, rows, w), x, w)


# Each function, its arguments' shapes, and the most kernels of its forward and its backward together.
CASES = {
    "reversed": (functools.partial(recurrence, reverse=True), [(9, 3, 8)] * 2, 2),
    "mamba": (mamba, [(4, 2, 6), (4, 2, 6), (4, 2, 3), (4, 2, 3), (6, 3)], 6),
    "linear attention": (linear_attention, [(9, 2, 4), (9, 2, 4), (9, 2, 3)], 7),
    "old and new state": (old_and_new_state, [(9, 3, 4), (4,)], 7),
    "flips of its own": (flips_of_its_own, [(9, 4)], 9),
    "nested maps": (nested_maps, [(9, 3, 4), (4,)], 5),
}
IN_CI = [("ascend", "reversed"), ("interpreter", "old and new state")]


@pytest.mark.parametrize(
    ("target", "name"),
    [
        pytest.param(target, name, marks=() if (target, name) in IN_CI else pytest.mark.slow)
        for target in ("interpreter", "host", "ascend", "cuda")
        for name in CASES
    ],
)
def test_values_gradients_and_launches(target, name):
    function, shapes, most = CASES[name]
    report = check(function, *(torch.randn(shape) / 2 for shape in shapes), target=target, backward=True, **TOLERANCE)
    if target in ("ascend", "cuda"):
        assert {loop.strategy for loop in report.loops} <= {"kernel"} and report.estimate.compiled.launches <= most


def test_a_map_is_one_kernel_and_no_loop():
    report = check(nested_maps, torch.randn(5, 3, 4), torch.randn(4), target="ascend", launches=1)
    assert not report.loops


def test_mamba_is_one_launch_on_all_cores():
    shapes = [(1024, 2, 1536)] * 2 + [(1024, 2, 16)] * 2 + [(1536, 16)]
    args = (torch.empty(shape, device="meta") for shape in shapes)
    (plan,) = npu_inductor.explain(mamba, *args, options={"target": "ascend", "dry_run": True}).plans
    (kernel,) = plan.kernels
    assert 2 * -(-1536 // kernel.constants["TILE1"]) >= 0.9 * kernel.max_programs


def test_a_large_state_is_not_kept_for_every_trip():
    def function(x, start):
        return scan(lambda h, row: (h * row + 1, (h.sum(0).amax(), h.sum(1).amax())), start, x)

    args = (torch.empty(shape, device="meta") for shape in [(100,), (2048, 2048)])
    (loop,) = npu_inductor.explain(function, *args, options={"target": "ascend", "dry_run": True}).loops
    assert loop.strategy == "unrolled"


def test_the_hosts_threads_start_once_for_all_trips():
    args = torch.randn(40, 701, 16) / 2 - 1, torch.randn(40, 701, 16), torch.randn(40, 16), torch.randn(701, 16)
    (kernel,) = check(selective_scan, *args, **TOLERANCE).kernels
    assert kernel.source.index("trip <") < kernel.source.rindex("parallel(")


@pytest.mark.parametrize(
    ("lengths", "dynamic"), [((300,), False), pytest.param((290, 2, 18, 19, 700), True, marks=pytest.mark.slow)]
)
def test_a_long_associative_scan_goes_in_chunks(lengths, dynamic):
    calls = [(torch.rand(length, 3), torch.randn(length, 3)) for length in lengths]
    report = check(affine_scan, *calls[0], more=calls[1:], target="ascend", dynamic=dynamic, graphs=1, **TOLERANCE)
    assert [loop.strategy for loop in report.loops] == ["kernel"] * 4
