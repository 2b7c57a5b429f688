"""A loop that is one kernel needs no sync on any stack, and goes into a branch, a user's capture and an artifact."""

import torch
from support.device_checks import capture, cond, run, same, to_npu, while_loop
from support.loop_programs import conjugate_gradient, system

import npu_inductor


def shrink(x, flag):
    def halve(x):
        return while_loop(lambda y: y.abs().amax() > 1, lambda y: (y / 2,), (x,))[0]

    return cond(flag, halve, lambda x: x + 1, (x,))


def test_a_loop_in_a_branch_is_one_replay(stack):
    calls = [(torch.randn(5) * scale, torch.tensor(flag)) for scale, flag in ((100, True), (0.01, True), (9, False))]
    compiled, report, costs = run(shrink, calls)
    assert {(cost.graph_replays, cost.host_syncs) for cost in costs} == {(1, 0)}
    assert [loop.strategy for loop in report.loops] == ["kernel"]
    graph, out = capture(compiled, *(args := to_npu(calls[2])))
    for held, value in zip(args, calls[0]):
        held.copy_(value)
    graph.replay()
    same(out, shrink(*calls[0]))


def test_a_solver_exports(tmp_path):
    loaded = npu_inductor.load(npu_inductor.export(conjugate_gradient, to_npu(system(1.0)), tmp_path / "solver"))
    for args in (system(0.0), system(1.0), system(10.0)):
        same(loaded(*to_npu(args)), conjugate_gradient(*args), rtol=1e-4, atol=1e-4)
