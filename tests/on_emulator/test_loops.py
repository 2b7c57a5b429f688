"""Loops stay on the device: unrolled, in a while node, or several predicated trips to a replay."""

import pytest
import torch
from support.device_checks import capture, compile_it, cond, run, same, spent, to_npu, while_loop
from torch._higher_order_ops.scan import scan as torch_scan

import npu_inductor
from npu_inductor import emulator
from npu_inductor.errors import CaptureError, OptionError


def scan(body, state, xs):
    if torch.compiler.is_compiling():
        return torch_scan(body, state, xs)
    rows = []
    for x in xs:
        state, row = body(state, x)
        rows.append(row)
    return state, torch.stack(rows)


def recurrent(h, xs, w, flag):
    def trip(h, x):
        h = cond(x.sum() > 0, lambda: (h @ w + x).tanh(), lambda: h.softmax(-1))
        return h, h.sum(-1)

    return cond(flag, lambda: scan(trip, h, xs)[1], lambda: xs.sum(-1))


def recurrent_call(length=3, flag=True):
    return torch.randn(2, 4), torch.randn(length, 2, 4), torch.randn(4, 4), torch.tensor(flag)


def test_a_scan_in_a_branch_and_around_one_is_one_replay(stack):
    compiled, _, costs = run(recurrent, [recurrent_call(flag=flag) for flag in (True, False, True)])
    assert {(cost.graph_replays, cost.host_syncs) for cost in costs} == {(1, 0)}
    args, later = to_npu(recurrent_call(flag=False)), recurrent_call()
    graph, out = capture(compiled, *args)
    for held, value in zip(args, later):
        held.copy_(value)
    graph.replay()
    same(out, recurrent(*later))


def test_a_scan_of_dynamic_length_is_one_replay():
    def function(h, xs, w):
        return scan(lambda h, x: ((h @ w + x).tanh(), h * 2), h, xs)

    compiled = compile_it(function, dynamic=True)
    for length in (3, 5):
        for _ in range(3):
            args = recurrent_call(length)[:3]
            got, cost = spent(compiled, *to_npu(args))
            same(got, function(*args))
        assert (cost.graph_replays, cost.host_syncs) == (1, 0)


MACHINES = {
    "kernels": {"torch_npu": "2.10.0.post4"},
    "if nodes": {"torch_npu": "2.14.0"},
    "while nodes": {"torch_npu": "2.14.0", "while_nodes": True},
}
# A library call keeps a loop from becoming one kernel.
LIBRARY = {"matmul": "library"}


@pytest.fixture(params=MACHINES)
def guard(request):
    """Runs the test with each means of skipping a trip, which it is given."""
    emulator.install(**MACHINES[request.param])
    return request.param


def syncs_for(guard, trips):
    return 0 if guard == "while nodes" else max(1, -(-trips // 8))


def walk(x, w, rows, cache, limit):
    """A trip past the end would read beyond `rows`, and write beyond `cache`."""

    def body(k, y, cache):
        y = cond(y.sum() > 0, lambda: (y @ w).tanh() - 1, lambda: y + 1)
        y = y + rows.index_select(0, k[None])
        return k + 1, y, cache.index_copy(0, k[None], y)

    _, y, filled = while_loop(lambda k, y, cache: k < limit, body, (limit * 0, x, cache))
    cache.copy_(filled)
    return y


def walk_call(trips):
    return torch.randn(1, 4), torch.randn(4, 4) / 2, torch.randn(9, 4), torch.randn(9, 4), torch.tensor(trips)


def test_a_loop_takes_one_sync_in_eight_trips_and_none_in_a_while_node(guard):
    counts = (9, 0, 8)
    _, report, costs = run(walk, [walk_call(trips) for trips in counts], rounds=2, **LIBRARY)
    npu_inductor.check_faults()
    assert [loop.strategy for loop in report.loops] == ["node" if guard == "while nodes" else "predicated"]
    assert [cost.host_syncs for cost in costs] == [syncs_for(guard, trips) for trips in counts]
    assert (report.estimate.eager.syncs, report.estimate.compiled.syncs) == (17, syncs_for(guard, 8))
    # A replay is under way while the host waits, but for a loop that ends where it last did.
    assert [cost.graph_replays for cost in costs] == ([1, 1, 1] if guard == "while nodes" else [4, 3, 2])


def test_a_bad_index_ends_a_loop_that_would_not_end(guard):
    def search(x, w, rows):
        def body(k, y):
            return k + 1, (y @ w).tanh() * rows.index_select(0, k[None])

        return while_loop(lambda k, y: y.abs().sum() > 0, body, (torch.zeros((), dtype=int, device=x.device), x))

    x, w, rows = torch.ones(1, 4), torch.eye(4), torch.ones(2, 4)
    compiled, _, _ = run(search, [(x, w, rows * torch.tensor([[1], [0]]))], rounds=2, **LIBRARY)
    with pytest.raises(IndexError):
        compiled(*to_npu((x, w, rows)))
        npu_inductor.check_faults()


def nest(x, w, outer, flag):
    def inner(k, y):
        return k + 1, while_loop(lambda j, z: j < k, lambda j, z: (j + 1, (z @ w).tanh()), (k * 0, y))[1] + 1

    return cond(flag, lambda: while_loop(lambda k, y: k < outer, inner, (outer * 0, x))[1], lambda: x - 1)


@pytest.mark.slow
def test_loops_in_a_loop_in_a_branch(guard):
    x, w = torch.randn(2, 4), torch.randn(4, 4) / 2
    calls = [(x, w, torch.tensor(outer), torch.tensor(flag)) for outer, flag in ((3, True), (3, False), (0, True))]
    _, report, costs = run(nest, calls, rounds=2, **LIBRARY)
    strategies = [each.strategy for each in report.branches + report.loops]
    if guard == "while nodes":
        assert strategies == ["node"] * 3 and {(cost.graph_replays, cost.host_syncs) for cost in costs} == {(1, 0)}
    else:
        assert strategies == ["host", "host", "predicated"] and "the loop at" in report.loops[0].reason


def draw_until(x, w, chance):
    def body(k, rows):
        return k + 1, torch.cat([rows[1:], torch.rand_like(rows[:1]) @ w])

    def test(k, rows):
        return (k < 3) | (torch.rand_like(chance) < chance)

    return *torch.while_loop(test, body, (torch.zeros((), dtype=int, device=x.device), x)), torch.rand_like(x)


def test_a_loop_that_draws_gives_the_same_numbers_however_it_runs(guard):
    args, results = to_npu((torch.zeros(3, 4), torch.eye(4), torch.tensor(0.5))), []
    compiled = compile_it(draw_until, **LIBRARY)
    for graphs in (True, False):
        torch.manual_seed(1)
        results.append([spent(compiled, *args) for _ in range(3)])
        compiled = compile_it(draw_until, graphs=False, **LIBRARY) if graphs else None
    for (got, _), (wanted, _) in zip(*results):
        same(got, wanted)
    (trips, rows, _), cost = results[0][-1]
    assert cost.host_syncs == syncs_for(guard, int(trips))
    assert torch.cat([rows.cpu() for (_, rows, _), _ in results[0]]).unique().numel() == 3 * rows.numel()


def power(x, w, limit):
    return while_loop(lambda k, y: k < limit, lambda k, y: (k + 1, (y @ w).tanh()), (limit * 0, x))[1]


def power_call(trips, width=4):
    return torch.randn(2, width), torch.randn(width, width) / 2, torch.tensor(trips)


def test_only_a_while_node_goes_into_the_users_capture(guard):
    compiled, args = run(power, [power_call(2)], rounds=1, **LIBRARY)[0], to_npu(power_call(0))
    if guard != "while nodes":
        with pytest.raises(CaptureError, match=r"the while_loop at .*\.py:\d+ cannot be captured"):
            capture(compiled, *args)
        return
    graph, out = capture(compiled, *args)
    args[2].fill_(3)
    graph.replay()
    same(out, power(*(arg.cpu() for arg in args)))


def test_an_artifact_for_while_nodes_runs_with_what_there_is(tmp_path):
    emulator.install(**MACHINES["while nodes"])
    path = npu_inductor.export(power, to_npu(power_call(2)), tmp_path / "power.npuz", options=LIBRARY)
    for guard, syncs in (("while nodes", 0), ("if nodes", 1), ("kernels", 4)):
        emulator.install(**MACHINES[guard])
        served, args = npu_inductor.load(path), power_call(3)
        for _ in range(2):
            got, cost = spent(served, *to_npu(args))
            same(got, power(*args))
        assert cost.host_syncs == syncs


@pytest.mark.parametrize(
    ("width", "options", "reason"),
    [(16384, {}, "take too long"), (4, {"graphs": False}, "graphs is off"), (4, {"branches": "host"}, "option")],
)
def test_a_loop_that_takes_a_sync_a_trip_says_why(width, options, reason):
    with torch.device("meta"):
        args = power_call(2, width)
    options = {"target": "ascend", "cann_version": "8.5.0", "dry_run": True, **LIBRARY, **options}
    report = npu_inductor.explain(power, *args, options=options)
    assert report.loops[0].strategy == "host" and reason in report.loops[0].reason
    assert report.estimate.compiled.syncs == report.estimate.eager.syncs == 9


def test_the_emulator_has_while_nodes_only_when_asked():
    assert not hasattr(torch.npu.NPUGraph, "begin_capture_to_while_node")
    with pytest.raises(OptionError, match="needs conditional nodes"):
        emulator.install(torch_npu="2.9.0", while_nodes=True)
