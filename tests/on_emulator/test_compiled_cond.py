"""Compiled `torch.cond` on the device: in the backend's own graphs, and inside the user's capture."""

import copy
import importlib
import warnings
from pathlib import Path

import pytest
import torch
from support import branch_programs
from support.device_checks import capture, compile_it, cond, run, same, spent, to_npu

import npu_inductor
from npu_inductor import driver, emulator
from npu_inductor.errors import CaptureError, KernelIndexError, OptionError
from npu_inductor.options import Options

YES, NO = torch.tensor(True), torch.tensor(False)
ROWS = ([[1.0, 2, 3]], [[-1.0, 2, 3]], [[1.0, -2, -3]])
CALLS = [(torch.tensor(row).repeat(3, 1), taken) for taken in (YES, NO) for row in ROWS]


def one_output(x, p):
    return cond(p, lambda x: x.sin(), lambda x: x.cos(), (x,))


def outputs_consumers_and_neighbours(x, p):
    a, b = cond(p, lambda x: (x + 1, x.softmax(1)), lambda x: (x - 1, x / 2), (x,))
    return a, a @ b.t(), cond(~p, lambda x: x * 3, lambda x: x * 4, (x,))


def three_levels(x, p):
    def middle(x):
        return cond(x.sum() > 0, lambda x: one_output(x, x[0, 0] > 0), lambda x: x.softmax(1), (x,))

    return cond(p, middle, lambda x: x + 7, (x,))


def no_operands(x, p):
    device = x.device
    one = cond(p, lambda: torch.ones(3, device=device), lambda: torch.zeros(3, device=device))
    several = cond(
        x.sum() > 0,
        lambda: (torch.ones(2, device=device), torch.full((3,), 2.0, device=device)),
        lambda: (torch.zeros(2, device=device), torch.full((3,), 5.0, device=device)),
    )
    return one, several


def own_temporaries(x, p):
    def inner(x):
        return cond(x.sum() > 0, lambda x: x.clone().add_(4), lambda x: torch.empty_like(x).copy_(x), (x,))

    return cond(p, inner, lambda x: (x * 2).add_(4), (x,))


def containers_and_closures(x, p):
    y = x.exp()
    return cond(
        p.int() * 5,
        lambda tree: {"a": tree["t"][0] + y, "b": [tree["t"][1][0] * 2]},
        lambda tree: {"a": tree["t"][0] - 1, "b": [tree["t"][1][0] * y]},
        ({"t": [x, (x.sin(),)]},),
    )


def nested_matmuls(x, p):
    def inner(x):
        return cond(x.sum() > 0, lambda x: (x @ x).relu() @ x, lambda x: x.t() @ x, (x,))

    return cond(p, inner, lambda x: x + 7, (x,)) * 2


KERNELS_ONLY = [
    one_output,
    outputs_consumers_and_neighbours,
    three_levels,
    no_operands,
    own_temporaries,
    containers_and_closures,
]


def replay_in_own_capture(compiled, function):
    x, p = to_npu(CALLS[0])
    graph, result = capture(compiled, x, p)
    for args in reversed(CALLS):
        x.copy_(args[0])
        p.fill_(bool(args[1]))
        assert spent(graph.replay)[1].host_syncs == 0
        torch.npu.synchronize()
        same(result, function(*args))


@pytest.mark.parametrize("case", KERNELS_ONLY)
def test_generated_branches_are_one_replay_and_no_sync_on_any_stack(case, stack):
    compiled, report, costs = run(case, CALLS, rounds=2)
    assert len(report.plans) == 1 and not report.fallbacks
    assert {branch.strategy for branch in report.branches} == {"kernel"}
    assert {(cost.graph_replays, cost.host_syncs) for cost in costs} == {(1, 0)}
    replay_in_own_capture(compiled, case)


@pytest.mark.parametrize("strategy", ["node", "host"])
@pytest.mark.parametrize("case", [three_levels, no_operands, own_temporaries])
def test_a_forced_strategy(case, strategy):
    compiled, report, costs = run(case, CALLS, branches=strategy)
    assert {branch.strategy for branch in report.branches} == {strategy}
    if strategy == "node":
        assert {(cost.graph_replays, cost.host_syncs) for cost in costs} == {(1, 0)}
        replay_in_own_capture(compiled, case)
    else:
        assert all(cost.graph_replays >= 1 and 1 <= cost.host_syncs <= len(report.branches) for cost in costs)
        with pytest.raises(CaptureError, match=r"the cond at .*\.py:\d+ cannot be captured"):
            capture(compiled, *to_npu(CALLS[0]))


def test_small_matmuls_need_no_nodes():
    emulator.install(torch_npu="2.10.0.post4")
    _, report, costs = run(nested_matmuls, CALLS[1:4], rounds=2)
    assert [branch.strategy for branch in report.branches] == ["kernel", "kernel"]
    assert {(cost.graph_replays, cost.host_syncs) for cost in costs} == {(1, 0)}


def test_the_librarys_matmuls_in_branches(stack):
    compiled, report, costs = run(nested_matmuls, CALLS, matmul="library")
    if not stack.has_nodes:
        assert [branch.strategy for branch in report.branches] == ["host", "host"]
        assert "no conditional nodes" in report.branches[0].reason
        assert [cost.host_syncs for cost in costs] == [2, 2, 2, 1, 1, 1]
    else:
        assert [branch.strategy for branch in report.branches] == ["node", "node"]
        assert {(cost.graph_replays, cost.host_syncs, cost.conditional_nodes) for cost in costs} == {(1, 0, 0)}
    for args, matmuls in zip(CALLS, [2, 2, 1, 0, 0, 0]):
        with emulator.launch_log() as names:
            compiled(*to_npu(args))
        assert sum("mm" in name or "matmul" in name for name in names if name.startswith("aten::")) == matmuls
        assert names.count("aten::logical_not") <= 1  # for the given predicate; a kernel negates the computed one
    replay_in_own_capture(compiled, nested_matmuls)


@pytest.mark.parametrize(("version", "nodes", "strategy"), [("9.2.0", False, "kernel"), ("8.5.0", True, "node")])
def test_the_runtime_is_probed_whatever_its_version(version, nodes, strategy):
    emulator.install(cann_version=version, conditional_nodes=nodes)
    assert run(nested_matmuls, CALLS[2:4])[1].branches[0].strategy == strategy
    if not nodes:
        with pytest.raises(OptionError, match="no conditional nodes"):
            compile_it(one_output, branches="node")(*to_npu(CALLS[0]))


def test_a_plan_for_nodes_runs_where_there_are_none(tmp_path):
    npu_inductor.export(nested_matmuls, to_npu(CALLS[0]), tmp_path / "model.npuz")
    for version, syncs in (("9.1.0", 0), ("8.5.0", 1)):
        emulator.install(cann_version=version)
        loaded = npu_inductor.load(tmp_path / "model.npuz")
        for args in CALLS * 3:
            result, cost = spent(loaded, *to_npu(args))
            same(result, nested_matmuls(*args))
        assert cost.host_syncs == syncs and cost.graph_replays >= 1
    with pytest.raises(CaptureError, match=r"the cond at .*no conditional nodes"):
        capture(loaded, *to_npu(CALLS[0]))


def test_more_nodes_than_the_stream_pool_holds():
    def chain(x):
        for _ in range(17):
            x = cond(x[0, 0] > 1, lambda x: x - 1, lambda x: x + 0.75, (x,))
        return x

    def function(x, p):
        return cond(p, chain, lambda x: -x, (x,))

    before = emulator.counters()
    compiled, _, costs = run(function, CALLS[1:4], rounds=2, branches="node")
    assert (emulator.counters() - before).conditional_nodes >= 36
    assert {(cost.graph_replays, cost.host_syncs) for cost in costs} == {(1, 0)}
    replay_in_own_capture(compiled, function)


def test_predicates_that_the_host_knows_cost_no_sync(stack):
    def function(x, p):
        y = cond(x.shape[0] > 4, lambda x: x[:, :2] @ x[:2], lambda x: x * 3, (x,))
        return cond(p, lambda y: y.sin(), lambda y: y.cos(), (y,))

    compiled = compile_it(function, dynamic=True, graphs=True)
    with npu_inductor.record() as report:
        for rows, p in [(6, YES), (4, NO), (6, NO)] * 3:
            x = torch.randn(rows, 3)
            result, cost = spent(compiled, x.npu(), p)
            same(result, function(x, p))
            assert cost.host_syncs == 0
    assert cost.graph_replays >= 1 and len(report.plans) == 1
    assert [branch.strategy for branch in report.branches] == ["host", "host"]


class TwoLinears(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.taken, self.other = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)

    def forward(self, x, p):
        return cond(p, lambda x: self.taken(x).tanh(), lambda x: self.other(x), (x,))


def gradients(model, result, x):
    return torch.autograd.grad(result.square().sum(), [x, *model.parameters()], materialize_grads=True)


def test_gradients_through_a_linear_in_each_branch(stack):
    reference = TwoLinears()
    model = copy.deepcopy(reference).npu()
    compiled = compile_it(model)
    for p in (YES, NO) * 3:
        x = torch.randn(4, 3, requires_grad=True)
        on_device, predicate = to_npu((x, p))
        before = emulator.counters()
        result = compiled(on_device, predicate)
        got = gradients(model, result, on_device)
        cost = emulator.counters() - before
        same((result, got), (reference(x, p), gradients(reference, reference(x, p), x)))
    assert not stack.has_nodes or (cost.graph_replays, cost.host_syncs) == (2, 0)

    graph, result = capture(compiled, on_device, predicate)
    predicate.data.fill_(True)  # autograd has saved it, and would refuse a change that it can see
    graph.replay()
    same((result, gradients(model, result, on_device)), (reference(x, YES), gradients(reference, reference(x, YES), x)))


def test_a_random_branch_draws_anew_at_each_replay(stack):
    def function(x, p):
        return cond(p, lambda x: x @ x + torch.rand_like(x), lambda x: x + 1, (x,))

    compiled, (x, p) = compile_it(function), to_npu((torch.zeros(4, 4), YES))
    draws = [compiled(x, p).cpu() for _ in range(4)]
    graph, result = capture(compiled, x, p)
    for _ in range(2):
        graph.replay()
        draws.append(result.cpu())
    assert len({tuple(draw.flatten().tolist()) for draw in draws}) == 6
    assert all(((draw >= 0) & (draw < 1)).all() for draw in draws)
    same(compiled(x, ~p), torch.ones(4, 4))


def test_an_eager_random_op_in_a_branch_makes_the_host_decide():
    def function(x, p):
        return cond(p, lambda x: torch.poisson(x + 50), lambda x: x + 1, (x,))

    compiled, (x, p) = compile_it(function), to_npu((torch.zeros(32), YES))
    with npu_inductor.record() as report:
        draws = [compiled(x, p).cpu() for _ in range(4)]
    assert len({tuple(draw.tolist()) for draw in draws}) == 4
    assert report.branches[0].strategy == "host" and "poisson" in report.branches[0].reason


def test_sides_of_different_sizes_split_the_graph_there():
    def function(x, p):
        return cond(p, lambda x: x[:2].sin(), lambda x: x.cos(), (x.softmax(0),)).softmax(1)

    _, report, costs = run(function, CALLS[2:4])
    assert "different sizes" in report.branches[0].reason
    assert all(cost.host_syncs == 1 and cost.graph_replays >= 2 for cost in costs)


@pytest.mark.parametrize("strategy", ["kernel", "node"])
def test_only_the_side_taken_can_raise(strategy):
    def function(x, index, p):
        return cond(p, lambda: x[index], lambda: x[:2] + 1)

    x, bad = torch.randn(4), torch.tensor([0, 99])
    compiled, _, costs = run(function, [(x, bad, NO), (x, bad % 4, YES)], branches=strategy)
    assert {cost.host_syncs for cost in costs} == {0}
    with pytest.raises(KernelIndexError):
        compiled(*to_npu((x, bad, YES)))
    same(compiled(*to_npu((x, bad, NO))), x[:2] + 1)


def test_without_graphs_a_cond_is_still_a_node_in_the_users_capture():
    compiled, report, costs = run(nested_matmuls, CALLS[2:4], graphs=False)
    assert {cost.graph_replays for cost in costs} == {0} and report.branches[0].strategy == "host"
    replay_in_own_capture(compiled, nested_matmuls)


@pytest.mark.parametrize("seed", range(100, 104))
def test_random_programs_replay_right(seed):
    emulator.install(conditional_nodes=bool(seed % 2))
    graph, calls, wanted = branch_programs.generate(seed, "npu")
    function = driver.build(graph, Options(graphs=True), {}).function()
    same([function(*to_npu(args)) for args in calls * 3], wanted * 3, rtol=1e-4, atol=1e-4)

    held = to_npu(calls[0])
    captured, result = capture(function, *held)
    for args, expected in zip(calls, wanted):
        torch._foreach_copy_(list(held), list(to_npu(args)))
        captured.replay()
        same(result, expected, rtol=1e-4, atol=1e-4)


def test_training_with_dynamic_sizes_stays_on_the_device():
    reference = TwoLinears()
    model = copy.deepcopy(reference).npu()
    compiled = compile_it(model, dynamic=True)
    for rows, p in [(5, YES), (7, NO), (5, NO), (7, YES)] * 2:
        x = torch.randn(rows, 3, requires_grad=True)
        on_device, predicate = to_npu((x, p))
        got, cost = spent(lambda x, p: gradients(model, compiled(x, p), x), on_device, predicate)
        same(got, gradients(reference, reference(x, p), x))
    assert (cost.graph_replays, cost.host_syncs) == (2, 0)


def test_a_cond_that_updates_its_operand():
    def function(x, p):
        return cond(p, lambda x: x.add_(1) * 2, lambda x: x.softmax(1), (x,))

    compiled, state = compile_it(function), torch.randn(3, 3)
    on_device = state.npu()
    with torch.no_grad():
        for p in (YES, NO, YES, YES):
            result, cost = spent(compiled, on_device, p.npu())
            same((result, on_device), (function(state, p), state))
    assert (cost.graph_replays, cost.host_syncs) == (1, 0)


def test_a_side_that_has_never_run_is_captured_too(stack):
    compiled = compile_it(nested_matmuls)
    compiled(*to_npu(CALLS[-1]))
    replay_in_own_capture(compiled, nested_matmuls)


def test_numerics_are_checked_in_every_kind_of_branch(stack):
    def function(x, p):
        y = cond(p, lambda: (x.sin() @ x).softmax(0), lambda: (x.sin() @ x).softmax(1))
        return nested_matmuls(y - 0.4, ~p)

    run(function, CALLS[2:4], rounds=1, check_numerics=True)


@pytest.mark.slow
def test_the_early_exit_example(capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.setattr(npu_inductor, "register", lambda: None, raising=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the name "npu" stays the stand-in's, for the other tests
        importlib.import_module("emulated_early_exit").main()
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[3:] for line in lines if line.startswith("faint")] == [["0", "8"], ["1", "0"]]
    rows = [line.split() for line in lines if line.startswith(("easy", "hard"))]
    assert [row[3:] for row in rows] == [["0", "1"], ["1", "0"], ["0", "3"], ["1", "0"]]
    assert int(rows[1][2]) < int(rows[0][2]) < int(rows[3][2]) < int(rows[2][2])
