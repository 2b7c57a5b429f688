"""`scan`, `map`, `associative_scan` and `switch` are compiled, forward and backward.

The oracle is the loop in plain Python, since eager's own ops compile at every call.
"""

import pytest
import torch
import torch.nn.functional as F
from support.harness import check
from support.loop_programs import cond, map_rows, scan, selective_scan
from torch._higher_order_ops.associative_scan import associative_scan, associative_scan_op

import npu_inductor
from npu_inductor import plan as plans

switch = getattr(torch._higher_order_ops, "switch", None)


def recurrent(x, w):
    def trip(h, row):
        h = (h @ w + row).tanh()
        return h, h * 2

    return scan(trip, torch.zeros_like(x[0]), x, reverse=True)


def swapping(x, a, b):
    return scan(lambda state, row: ((state[1] + row, state[0].t().clone().t()), state[0].clone()), (a, b), x)


def twin_results(x):
    return scan(lambda total, row: (total + row, (row * 2, row * 2)), torch.zeros_like(x[0]), x)


def layers(x, weights):
    return scan(lambda h, w: (F.gelu(h @ w), h.mean()), x, weights)


def nested(x):
    return map_rows(lambda rows: scan(lambda total, row: (total * row + 1, total.sin()), rows[0] * 1, rows)[1], x)


def branching(x, w):
    return map_rows(lambda row, w: cond(row.sum() > 0, lambda r: (r @ w).cos(), lambda r: r * 2, row), x, w)


CASES = {
    "selective scan": (selective_scan, [(5, 3, 4), (5, 3, 4), (5, 4), (3, 4)]),
    "recurrent, reversed": (recurrent, [(4, 2, 3), (3, 3)]),
    "state that changes places": (swapping, [(3, 2, 4), (2, 4), (2, 4)]),
    "equal results": (twin_results, [(3, 5)]),
    "over stacked weights": (layers, [(2, 3), (4, 3, 3)]),
    "map of columns": (lambda x, w: map_rows(lambda row, w: row.softmax(0) * w, x.t(), w) * 2, [(4, 5), (4,)]),
    "a scan in a map": (nested, [(2, 3, 4)]),
    "a branch in a map": (branching, [(4, 3), (3, 3)]),
}
IN_CI = {"host": ["recurrent, reversed"], "ascend": ["equal results"], "interpreter": CASES}


def arguments(shapes, grown=0):
    return tuple(torch.randn(shape[0] + grown * (shape[0] == shapes[0][0]), *shape[1:]) for shape in shapes)


@pytest.mark.parametrize(
    ("target", "name"),
    [
        pytest.param(target, name, marks=() if name in IN_CI.get(target, ()) else pytest.mark.slow)
        for target in ("interpreter", "host", "ascend", "cuda")
        for name in CASES
    ],
)
def test_values_and_gradients(target, name):
    function, shapes = CASES[name]
    check(function, *arguments(shapes), target=target, backward=True, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("target", ["host", "ascend"])
def test_one_plan_serves_every_length(target):
    function, shapes = CASES["selective scan"]
    more = [arguments(shapes, grown) for grown in (1, 4)]
    check(function, *arguments(shapes), more=more, target=target, dynamic=True, graphs=1, rtol=1e-4, atol=1e-5)


def test_a_recurrence_is_one_kernel_and_one_native_call():
    function, shapes = CASES["selective scan"]
    (plan,) = check(function, *arguments(shapes), kernels=1, rtol=1e-4, atol=1e-5).plans
    assert [type(step) for step in plan.steps if not isinstance(step, plans.Tensor | plans.Free)] == [plans.Native]


def test_stacked_weights_are_read_where_they_are():
    x, weights = torch.empty(1, 512, device="meta"), torch.empty(6, 512, 512, device="meta")
    report = npu_inductor.explain(layers, x, weights, options={"target": "ascend", "dry_run": True, "graphs": False})
    assert weights.nbytes < report.estimate.compiled.bytes < 1.1 * weights.nbytes


def test_what_no_trip_changes_is_computed_once():
    def function(x, w):
        return scan(lambda h, row: (h @ w.exp() + row, h.sum()), x[0], x)

    x, w = torch.empty(50, 1, 512, device="meta"), torch.empty(512, 512, device="meta")
    report = npu_inductor.explain(function, x, w, options={"target": "ascend", "dry_run": True, "graphs": False})
    assert report.estimate.compiled.bytes < (50 + 3) * w.nbytes


@pytest.mark.parametrize("options", [{"check_numerics": True}, {"matmul": "library"}])
def test_with_python_in_the_loop(options):
    function, shapes = CASES["recurrent, reversed"]
    check(function, *arguments(shapes), options=options, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("loop", [map_rows, lambda body, x: scan(lambda n, row: (n + 1, body(row)), x[0] * 0, x)[1]])
def test_each_row_draws_its_own_numbers_and_the_backward_the_same(loop):
    torch.compiler.reset()
    x = torch.ones(3, 64, requires_grad=True)
    compiled = torch.compile(lambda x: loop(lambda row: F.dropout(row, 0.5), x), backend="npu", fullgraph=True)
    with torch.enable_grad():
        (kept := compiled(x)).sum().backward()
    assert torch.equal(x.grad, kept) and len({tuple(row) for row in kept.tolist()}) == 3


def affine(a, b):
    return a[0] * b[0], a[1] * b[0] + b[1]


@pytest.mark.parametrize("mode", [pytest.param("generic", marks=pytest.mark.slow), "pointwise"])
def test_an_associative_scan(mode):
    def scanned(combine, *xs):
        if mode == "generic":
            return associative_scan(combine, xs, 0, combine_mode=mode)
        # torch's own function lets only a GPU's tensors through to this op.
        return associative_scan_op(lambda *rows: [*combine(rows[: len(xs)], rows[len(xs) :])], [*xs], ())

    def function(decay, drive):
        if not torch.compiler.is_compiling():
            return decay.cumprod(0), scan(lambda h, rows: (h := rows[0] * h + rows[1], h), 0, (decay, drive))[
                1
            ].detach()
        # The op's own backward misses what one of several tensors does to another, in eager too.
        return scanned(lambda a, b: (a[0] * b[0],), decay)[0], scanned(affine, decay.detach(), drive.detach())[1]

    check(function, torch.randn(5, 3), torch.randn(5, 3), backward=True, rtol=1e-4, atol=1e-5)


@pytest.mark.skipif(switch is None, reason="switch came in torch 2.14")
@pytest.mark.parametrize("target", ["host", "ascend"])
def test_a_switch(target):
    def function(index, x, w):
        sides = (lambda x: x.sin(), lambda x: x @ w, lambda x: x.softmax(0))
        if torch.compiler.is_compiling():
            return switch(index, sides, (x,)) + w.sum()
        return sides[min(max(int(index), 0), 2)](x) + w.sum()

    calls = [(torch.tensor(index), torch.randn(3, 3), torch.randn(3, 3)) for index in (0, 1, 2, -4, 9)]
    report = check(function, *calls[0], more=calls[1:], target=target, backward=True)
    assert report.branches
