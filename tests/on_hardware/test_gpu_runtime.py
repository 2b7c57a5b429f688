"""Launches, device graphs, faults and artifacts on a real GPU. The emulator's tests hold the same code for Ascend."""

import copy

import pytest
import torch
from support import branch_programs
from support.device_checks import agreements_on_own_streams, compile_it, cond, while_loop
from torch.testing import assert_close

import npu_inductor
from npu_inductor import driver
from npu_inductor.errors import CaptureError
from npu_inductor.options import Options

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def randn(*shape):
    return torch.randn(*shape, device="cuda")


def flag(value):
    return torch.tensor(value, device="cuda")


def plain(x):
    return (x.softmax(1) @ x.t()).relu()


def pointwise_sides(p, x):
    return cond(p, lambda t: t.sin().sum(0), lambda t: t.amax(0) * 2, (x,))


def matmul_side(p, x):
    return cond(p, lambda t: (t @ t).tanh(), lambda t: t.softmax(0), (x,)) + 1


@pytest.mark.parametrize("graphs", [False, True])
def test_results_outlive_later_calls(graphs):
    compiled, inputs = compile_it(plain, graphs=graphs), [randn(30, 40) for _ in range(5)]
    assert_close([compiled(x) for x in inputs], [plain(x) for x in inputs])


def test_a_steady_loop_replays_with_no_copy_and_updates_a_cache_where_it_is():
    def step(cache, position, x):
        return cache.index_copy_(0, position, x.sin()).sum(0) + plain(x).sum()

    compiled, cache, position, x = compile_it(step, graphs=True), randn(4096, 64), flag([0]), randn(1, 64)
    mirror, steps = cache.clone(), 24
    for _ in range(steps):
        result = compiled(cache, position.add_(1), x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(4):
            result = compiled(cache, position, x)
    names = {event.name for event in profile.events()}
    assert "aten::_foreach_copy_" not in names and not any(name.startswith("fused") for name in names)
    assert sum(event.name == "aten::copy_" for event in profile.events()) <= 4  # the word for bad indices
    mirror[1 : steps + 1] = x.sin()
    assert_close((result, cache), (step(mirror, position, x), mirror), rtol=1e-4, atol=1e-3)


def test_training_under_replay_holds_activations_once():
    layers = (layer for _ in range(8) for layer in (torch.nn.Linear(256, 256), torch.nn.Tanh()))
    model, x, peaks = torch.nn.Sequential(*layers).cuda(), randn(16384, 256), []
    for graphs in (False, True):
        compiled = compile_it(model, graphs=graphs)
        for step in range(8):
            if step == 6:
                torch.cuda.reset_peak_memory_stats()
                before = torch.cuda.memory_allocated()
            compiled(x).sum().backward()
            model.zero_grad()
        peaks.append(torch.cuda.max_memory_allocated() - before)
        assert torch.cuda.memory_allocated() <= before
    assert 7 * x.nbytes < peaks[1] < 1.25 * peaks[0]


def test_every_alignment_of_pointers_and_sizes():
    compiled, memory = compile_it(lambda x: (x * 2, x.sum(1)), dynamic=True), randn(9000)
    for start, columns in [(4, 64), (5, 64), (4, 67), (7, 33), (8, 160), (4, 64)]:
        x = memory[start : start + 50 * columns].view(50, columns)
        assert_close(compiled(x), (x * 2, x.sum(1)), rtol=1e-5, atol=1e-5)


def test_a_branch_of_kernels_never_waits_for_the_device():
    compiled, calls = compile_it(pointwise_sides), [(flag(k % 3 == 0), randn(300, 70)) for k in range(6)]
    got = [compiled(*args) for args in calls[:3]]
    torch.cuda.set_sync_debug_mode("error")
    try:
        got += [compiled(*args) for args in calls[3:]]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(got, [pointwise_sides(*args) for args in calls], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("function", [pointwise_sides, matmul_side])
def test_the_users_own_capture_follows_the_predicate(function):
    compiled, p, x, graph = compile_it(function), flag(True), randn(40, 40), torch.cuda.CUDAGraph()
    compiled(p, x)
    with torch.cuda.graph(graph):
        result = compiled(p, x)
    for taken in (False, True, False):
        p.fill_(taken), x.normal_()
        graph.replay()
        assert_close(result, function(p, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_of_conds(seed):
    graph, calls, wanted = branch_programs.generate(seed, "cuda")
    function = driver.build(graph, Options(), {}).function()
    got = [function(*(arg.cuda() for arg in args)) for args in calls * 3]
    assert_close(got, wanted * 3, rtol=1e-4, atol=1e-4, check_device=False)


def test_a_loop_is_replayed_and_only_a_while_node_captures_it_whole():
    def loop(x, w, limit):
        def body(count, y):
            return count + 1, cond(y.sum() > 0, lambda: (y @ w).tanh(), lambda: y + 1)

        return while_loop(lambda count, y: count < limit, body, (limit * 0, x))

    compiled = compile_it(loop, matmul="library")
    for trips in (5, 0, 19, 5):
        args = randn(3, 3), randn(3, 3), flag(trips)
        assert_close(compiled(*args), loop(*args), rtol=1e-4, atol=1e-4)
    graph = torch.cuda.CUDAGraph()
    if not hasattr(graph, "begin_capture_to_while_node"):
        with pytest.raises(CaptureError, match="the while_loop at"), torch.cuda.graph(graph):
            compiled(*args)
        return
    with torch.cuda.graph(graph):
        got = compiled(*args)
    args[2].fill_(3)
    graph.replay()
    assert_close(got, loop(*args), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("graphs", [False, True])
def test_a_bad_index_raises_and_the_device_stays_usable(graphs):
    compiled, x = compile_it(lambda x, i: x[i] + 1, graphs=graphs), randn(9, 5)
    for _ in range(3):
        assert_close(compiled(x, flag([8, -9])), x[[8, 0]] + 1)
        with pytest.raises(IndexError):
            compiled(x, flag([3, 9]))
            npu_inductor.check_faults()


def test_random_numbers_under_replay_follow_the_seed():
    compiled, x = compile_it(lambda x: torch.nn.functional.dropout(x, 0.5), graphs=True), randn(1000)
    runs = []
    for _ in range(3):
        torch.manual_seed(3)
        runs.append([compiled(x) for _ in range(2)])
    assert_close(runs[2], runs[1], rtol=0, atol=0)
    assert not torch.equal(*runs[2]) and 400 < runs[2][0].count_nonzero() < 600


def test_training_under_replay_with_two_forwards_before_their_backwards():
    layers = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Tanh(), torch.nn.Linear(8, 2)
    reference = torch.nn.Sequential(*layers).cuda()
    model = copy.deepcopy(reference)
    compiled = compile_it(model, graphs=True)
    for _ in range(4):
        first, second = randn(5, 4), randn(5, 4)
        for module, function in ((model, compiled), (reference, reference)):
            (function(first).square().sum() + function(second).sin().sum()).backward()
            torch.optim.SGD(module.parameters(), lr=0.05).step()
            module.zero_grad()
    assert_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("graphs", [False, True])
def test_threads_on_streams_of_their_own(graphs):
    agreed = agreements_on_own_streams(compile_it(plain, graphs=graphs), plain, "cuda", (30, 40), calls=20, threads=4)
    assert agreed == [True] * 100


def test_a_tensor_past_32_bits():
    x = torch.zeros(2**31 + 77, dtype=torch.int8, device="cuda")
    x[-3] = 5
    shifted, total, place = compile_it(lambda x: (x + 1, x.sum(), x.argmax()))(x)
    assert (shifted[-4:].tolist(), total.item(), place.item()) == ([1, 6, 1, 1], 5, 2**31 + 74)


@pytest.mark.parametrize("traced_on", ["cpu", "cuda"])
def test_an_artifact_runs_on_the_gpu(traced_on, tmp_path):
    args = torch.tensor(True, device=traced_on), torch.randn(8, 8, device=traced_on)
    npu_inductor.export(matmul_side, args, tmp_path / "model.npuz", options={"target": "cuda"})
    loaded = npu_inductor.load(tmp_path / "model.npuz")
    for taken in (True, False, True, False):
        args = flag(taken), randn(8, 8)
        assert_close(loaded(*args), matmul_side(*args), rtol=1e-4, atol=1e-4)
