"""Collectives are captured with their neighbours. One rank does here, since "hccl" works only when it is waited for."""

import sys

import pytest
import torch
import torch.distributed as dist
from support.device_checks import compile_it, cond, same, spent, to_npu
from torch.distributed import _functional_collectives as collectives

import npu_inductor
from npu_inductor import emulator, plan
from npu_inductor.passes import overlap_collectives


@pytest.fixture(scope="module")
def group():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def check(function, alone, **options):
    """Returns the launches of a warm call, its cost, and the report."""
    compiled = compile_it(function, graphs=True, matmul="library", **options)
    with npu_inductor.record() as report:
        for args in torch.randn(5, 2, 4, 4):
            given = to_npu([x.clone() for x in args])
            with emulator.launch_log() as names:
                result, cost = spent(compiled, *given)
            same((result, given), (alone(*args), list(args)))
    assert not report.fallbacks
    return [name.partition("::")[2] or "kernel" for name in names if "copy" not in name], cost, report


def test_the_stand_in_shows_a_missing_wait(group):
    ops = torch.ops._c10d_functional
    gathered = ops.all_gather_into_tensor(given := torch.ones(2, device="npu"), 1, group.group_name)
    assert gathered.isnan().all()
    same(ops.wait_tensor(gathered), given)


def test_collectives_cut_no_graph_and_wait_late(group):
    def function(x, w):
        before = x.sin()
        summed = collectives.all_reduce(x @ w, "sum", group).tanh()
        gathered = collectives.all_gather_tensor(x.t(), 0, group)
        x.add_(1)
        return summed + before.cos(), gathered, w @ w

    def alone(x, w):
        old = x.clone()
        x.add_(1)
        return (old @ w).tanh() + old.sin().cos(), old.t(), w @ w

    names, cost, _ = check(function, alone)
    assert (cost.graph_replays, cost.host_syncs) == (1, 0)
    calls = [name.replace("matmul", "mm") for name in names if name != "kernel"]
    assert calls == ["mm", "mm", "all_reduce", "all_gather"]


def test_no_capture_depends_on_addresses_which_differ_between_ranks(group, monkeypatch):
    begun, begin = [], torch.npu.NPUGraph.capture_begin
    monkeypatch.setattr(torch.npu.NPUGraph, "capture_begin", lambda *a, **k: (begun.append(1), begin(*a, **k)))
    compiled = compile_it(lambda x: collectives.all_gather_tensor(x.sin(), 0, group), graphs=True)
    inputs = [torch.randn(5).npu() for _ in range(3)] * 2
    results, costs = zip(*(spent(compiled, x) for x in inputs))
    same(results, [x.sin() for x in inputs])
    assert [cost.graph_replays for cost in costs] == [0] + [1] * 5 and len(begun) == 1


def test_an_operand_is_not_written_in_flight(group):
    def function(x, w):
        gathered = collectives.all_gather_tensor(x, 0, group)
        x.copy_(w @ w)
        return gathered

    check(function, lambda x, w: (x.clone(), x.copy_(w @ w))[0])


def test_what_is_in_flight_stays_within_a_budget(group, monkeypatch):
    def function(x, w):
        return [collectives.all_reduce(x @ w * k, "sum", group) for k in (2, 3, 4)]

    def order(report):
        calls = [step.op for step in report.plans[0].steps if isinstance(step, plan.Call) and "c10d" in step.op]
        return "".join("w" if "wait" in op else "s" for op in calls)

    assert order(check(function, lambda x, w: [x @ w * k for k in (2, 3, 4)])[2]) == "ssswww"
    monkeypatch.setattr(overlap_collectives, "_BUDGET", 100)
    torch.compiler.reset()
    assert order(check(function, lambda x, w: [x @ w * k for k in (2, 3, 4)])[2]) == "sswsww"


def test_nothing_is_in_flight_where_the_host_takes_a_branch(group):
    def function(x, w):
        early = collectives.all_reduce(x, "sum", group)
        return cond(x.sum() > 0, lambda: collectives.all_reduce(w, "sum", group) * 2, lambda: w + 1), early

    _, _, report = check(function, lambda x, w: (w * 2 if x.sum() > 0 else w + 1, x))
    assert "communicates" in report.branches[0].reason


def test_a_call_that_the_device_refuses_in_flight(group):
    @npu_inductor.mark_capturable
    @torch.library.custom_op("collective_tests::syncs", mutates_args=())
    def syncs(x: torch.Tensor) -> torch.Tensor:
        return x * x.sum().item()

    syncs.register_fake(torch.empty_like)

    def function(x, w):
        return collectives.all_gather_tensor(x.sin(), 0, group) + syncs(w)

    check(function, lambda x, w: x.sin() + w * w.sum())
