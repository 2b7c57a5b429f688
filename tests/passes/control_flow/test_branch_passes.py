"""The passes on branches: what each leaves of a program, and that the result is eager's whichever side is taken."""

import pytest
import torch
from support import harness

import npu_inductor
from npu_inductor import plan as plans
from npu_inductor.errors import KernelIndexError, OptionError
from npu_inductor.ir.strategies import Why

YES, NO = torch.tensor(True), torch.tensor(False)


def check(function, *args, **settings):
    """With the predicate, which comes first, both ways."""
    return harness.check(function, YES, *args, more=[(NO, *args)], **settings)


def strategies(report):
    return [branch.strategy for branch in report.branches]


def calls(steps):
    return [step.op for step in plans.all_steps(steps) if isinstance(step, plans.Call)]


def the_if(report):
    (branch,) = (step for step in plans.all_steps(report.plans[0].steps) if isinstance(step, plans.If))
    return branch


def small(p, x):
    return torch.cond(p, lambda y: y * 2, lambda y: y - 1, (x + 1,)).relu()


def heavy(p, x, w):
    return torch.cond(p, lambda y: y @ w, lambda y: y.softmax(1), (x,))


@pytest.mark.parametrize("target", harness.TARGETS)
def test_a_small_branch_fuses_with_its_neighbours(target):
    report = check(small, torch.randn(33), target=target, kernels=1, exact=True)
    assert strategies(report) == ["kernel"]
    assert "test_branch_passes.py" in report.branches[0].location


@pytest.mark.parametrize("target", harness.TARGETS)
def test_a_select_leaks_no_nan_in_either_direction(target):
    def function(p, x):
        return torch.cond(p, lambda y: y * torch.nan, lambda y: y * 2, (x,))

    report = harness.check(function, NO, torch.randn(9), target=target, backward=True)
    assert [branch.reason for branch in report.branches] == [Why.SELECT.text] * 2


@pytest.mark.parametrize("target", harness.TARGETS)
def test_the_side_not_taken_checks_no_index(target):
    def function(p, x, index):
        return torch.cond(p, lambda: x[index], lambda: x[:2] + 1)

    compiled, x, bad = harness.compile_for(function, target), torch.randn(4), torch.tensor([0, 99])
    torch.testing.assert_close(compiled(NO.to(x.device), x, bad), x[:2] + 1)
    with pytest.raises(KernelIndexError):
        compiled(YES.to(x.device), x, bad)
        npu_inductor.check_faults()  # a device reports a bad index late


def test_a_check_ahead_of_a_branch_runs_whichever_side_needs_it():
    def function(p, x, index):
        picked = x[index]
        return torch.cond(p, lambda: picked.sin(), lambda: x[:2].cos())

    with pytest.raises(KernelIndexError):
        harness.compile_for(function)(NO, torch.randn(4), torch.tensor([0, 99]))


def test_common_work_is_hoisted():
    def function(p, x, w):
        return torch.cond(p, lambda: (x.sin() @ w).softmax(0), lambda: (x.sin() @ w).softmax(1))

    report = check(function, torch.randn(4, 8), torch.randn(8, 8), target="ascend")
    assert (len(report.library_calls), strategies(report)) == (1, ["kernel"])


def test_calls_that_differ_in_a_number_are_not_common():
    def function(p, x, w):
        return torch.cond(p, lambda: torch.addmm(x, x, w, alpha=2), lambda: torch.addmm(x, x, w, alpha=3))

    check(function, torch.randn(4, 8), torch.randn(8, 8), target="ascend")


@pytest.mark.parametrize(("cann", "strategy"), [("9.1.0", "node"), ("8.5.0", "kernel")])
def test_work_for_one_side_sinks_unless_that_costs_a_sync(cann, strategy):
    def function(p, x, w):
        product = x.sin() @ w
        return torch.cond(p, lambda: product.softmax(0), lambda: x.softmax(1))

    report = check(function, torch.randn(4, 8), torch.randn(8, 8), target="ascend", options={"cann_version": cann})
    assert strategies(report) == [strategy]
    if strategy == "node":
        assert calls(the_if(report).then) == calls(report.plans[0].steps) == ["aten.mm.default"]


def test_work_that_is_also_returned_stays():
    def function(p, x):
        y = x.softmax(0)
        return y, torch.cond(p, lambda: y.softmax(1), lambda: x.cos())

    check(function, torch.randn(4, 8))


def test_a_matmul_writes_the_result_itself():
    report = check(heavy, torch.randn(4, 8), torch.randn(8, 8), target="ascend", options={"cann_version": "9.1.0"})
    assert [type(step) for step in the_if(report).then] == [plans.Call]
    assert calls(the_if(report).then) == ["aten.mm.out"]


@pytest.mark.parametrize("target", harness.TARGETS)
def test_conds_on_one_predicate_merge(target):
    def function(x, w):
        first = torch.cond(x.sum() > 0, lambda: x @ w, lambda: x.softmax(1))
        aside, between = first.sum(0), first.sin()
        return aside, torch.cond(x.sum() > 0, lambda: between @ w, lambda: between.softmax(0))

    x, w = torch.rand(4, 8), torch.randn(8, 8)
    report = harness.check(function, x, w, more=[(-x, w)], target=target, options={"matmul": "library"})
    assert ["merged" in branch.reason for branch in report.branches] == [True, True]
    assert target == "host" or the_if(report)


def test_conds_on_predicates_that_only_look_alike_stay_apart():
    def function(x):
        y = torch.cond(x.sum() > 0, lambda: -x.softmax(0), lambda: x.exp())
        return torch.cond(y.sum() > 0, lambda: y.softmax(0), lambda: y.cos())

    x = torch.rand(8)
    report = harness.check(function, x, more=[(-x,)])
    assert not any("merged" in branch.reason for branch in report.branches)


def test_dissolved_conds_are_still_reported():
    def function(p, x):
        y = torch.cond(torch.ones((), dtype=torch.bool), lambda: x.sin(), lambda: x.cos())
        return torch.cond(p, lambda: torch.cond(p, lambda: y.exp(), lambda: y.tan()), lambda: y.softmax(0))

    report = check(function, torch.randn(8))
    assert ["only one side" in branch.reason for branch in report.branches] == [True, False, True]
    assert "native branch, with no sync" in report.branches[1].reason
    assert not {"aten.cos.default", "aten.tan.default"} & {op for kernel in report.kernels for op in kernel.ops}


@pytest.mark.parametrize("target", harness.TARGETS)
@pytest.mark.parametrize("sides", [(torch.sin, torch.tanh), (lambda x: x - 1, lambda x: x * 0.5 + 2)])
def test_the_next_predicate_is_computed_with_the_value(target, sides):
    def chain(x):
        for _ in range(3):
            x = torch.cond(x.sum() > 0, lambda y: sides[0](y), lambda y: sides[1](y), (x,))
        return x

    x = torch.rand(70)
    report = harness.check(chain, x, more=[(-x,)], target=target)
    assert len(report.branches) == 3
    alone = [kernel for kernel in report.kernels if set(kernel.ops) <= {"aten.sum.default", "aten.gt.Scalar"}]
    assert len(alone) <= 1  # the first predicate's
    assert target != "host" or strategies(report) == ["host"] * 3
    assert any("aten.sum.default" in kernel.ops for kernel in report.kernels if kernel not in alone)


@pytest.mark.parametrize("strategy", ["node", "kernel", "host"])
def test_a_strategy_can_be_forced(strategy):
    options = {"branches": strategy, "cann_version": "9.1.0"}
    assert strategies(check(small, torch.randn(9), target="ascend", options=options)) == [strategy]


@pytest.mark.parametrize(
    ("target", "options", "why"),
    [
        (
            "ascend",
            {"branches": "kernel", "matmul": "library"},
            r"aten.mm.default at .*passes.py:\d+ is not a generated",
        ),
        ("ascend", {"branches": "node", "cann_version": "8.5.0"}, "no conditional nodes"),
        ("host", {"branches": "node"}, "the host has no device graphs"),
    ],
)
def test_a_strategy_that_cannot_serve_says_why(target, options, why):
    with pytest.raises(OptionError, match=why):
        npu_inductor.explain(heavy, YES, torch.randn(4, 8), torch.randn(8, 8), options={"target": target, **options})


@pytest.mark.parametrize("target", harness.TARGETS)
@pytest.mark.parametrize("function", [small, heavy])
def test_numerics_are_checked_on_the_side_taken(target, function):
    args = [torch.randn(4, 8), torch.randn(8, 8)][: function.__code__.co_argcount - 1]
    check(function, *args, target=target, options={"check_numerics": True})


@pytest.mark.parametrize("target", harness.TARGETS)
@pytest.mark.parametrize("number", [lambda n: 1 / n, lambda n: 7 // n, lambda n: 7 % n])
@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_the_numbers_of_a_side_not_taken_are_not_computed(number, target):
    def scale(x, count):
        n = count.item()
        return torch.cond(n != 0, lambda x: x * number(n), lambda x: x + 1, (x,))

    harness.check(scale, torch.randn(5), torch.tensor(2), more=[(torch.randn(5), torch.tensor(0))], target=target)
