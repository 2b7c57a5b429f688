"""What a device graph costs: copies, captures, memory and the host's work."""

import copy
import gc
import sys
import weakref

import pytest
import torch
import torch_npu
from support.device_checks import compile_it, cond, same, spent

import npu_inductor
from npu_inductor import driver, emulator
from npu_inductor.runtime import arena
from npu_inductor.runtime.device_graphs import replay


@pytest.fixture
def captures(monkeypatch):
    """The pool and the stream of each capture that was begun."""
    begun, begin = [], torch.npu.NPUGraph.capture_begin

    def counted(graph, pool=None, **options):
        begun.append((pool, torch.npu.current_stream().stream_id))
        begin(graph, pool, **options)

    monkeypatch.setattr(torch.npu.NPUGraph, "capture_begin", counted)
    return begun


@pytest.fixture
def no_garbage(default_machine):
    """Frees earlier tests' tensors, which would otherwise go in the middle of a count of memory."""
    gc.collect()


def counted(function, *args):
    """The result, and the numbers of replays and of copies."""
    with emulator.launch_log() as names:
        result, cost = spent(function, *args)
    return result, (cost.graph_replays, sum(name.startswith("aten") and "copy" in name for name in names))


def plain(x):
    return (x.softmax(1) @ x.t()).relu() @ x


def mlp(depth, width):
    return torch.nn.Sequential(*(m for _ in range(depth) for m in (torch.nn.Linear(width, width), torch.nn.Tanh())))


def test_a_steady_loop_copies_nothing(captures):
    compiled, x, costs = compile_it(plain, graphs=True), torch.randn(3, 4).npu(), []
    for _ in range(12):
        result, cost = counted(compiled, x.normal_())
        same(result, plain(x.cpu()))
        costs.append(cost)
    assert costs[:3] == [(0, 0), (1, 0), (1, 0)] and set(costs[-4:]) == {(1, 0)} and len(captures) <= 6


def test_addresses_that_never_repeat_are_staged_and_nothing_is_kept_alive(captures):
    compiled, inputs = compile_it(plain, graphs=True), [torch.randn(3, 4).npu() for _ in range(10)]
    results, costs = zip(*(counted(compiled, x) for x in inputs))
    same(results, [plain(x.cpu()) for x in inputs])
    assert set(costs[3:]) == {(1, 2)} and len(captures) == 3
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (*inputs[1:], *results)]
    del inputs, results
    assert not any(storage() for storage in storages)


def test_slots_are_freed_once_addresses_settle(no_garbage):
    compiled, x = compile_it(plain, graphs=True), torch.randn(3, 4).npu()
    held = [compiled(x) for _ in range(5)]
    del held
    before = torch.npu.memory_allocated()
    costs = [counted(compiled, x)[1] for _ in range(12)]
    assert costs[-1] == (1, 0) and torch.npu.memory_allocated() < before


def test_a_result_lives_on_in_a_view_or_a_storage():
    compiled, x, held, wanted = compile_it(plain, graphs=True), torch.zeros(3, 4).npu(), [], []
    for call in range(9):
        result = compiled(x.normal_())
        if call % 3:
            held.append(result.detach()[1:] if call % 2 else result.untyped_storage())
            wanted.append(plain(x.cpu())[1:])
        del result
    same([t if torch.is_tensor(t) else x.new_empty(0).set_(t, 4, (2, 4)) for t in held], wanted)


def test_a_cache_is_never_copied(no_garbage):
    def step(cache, position, x):
        cache.index_copy_(0, position, x.sin())
        return (cache @ x.t()).softmax(0)

    compiled, caches, results = compile_it(step, graphs=True), [], []
    before = torch.npu.memory_allocated()
    for _ in range(8):
        caches.append(cache := torch.zeros(300, 16).npu())
        mirror = torch.zeros(300, 16)
        for k in range(3):
            position, x = torch.tensor([k]), torch.randn(1, 16) / 4
            torch.npu.reset_peak_memory_stats()
            result, (replays, _) = counted(compiled, cache, position.npu(), x.npu())
            assert torch.npu.max_memory_allocated() - torch.npu.memory_allocated() < cache.nbytes // 2
            results.append(result)
            same((result, cache), (step(mirror, position, x), mirror))
        assert replays == 1
    held = sum(tensor.nbytes for tensor in caches + results)
    assert torch.npu.memory_allocated() - before - held < 2 * cache.nbytes


@pytest.mark.parametrize("cycle", [False, True])
def test_updated_inputs_that_keep_moving_end_the_captures(cycle, captures, monkeypatch):
    monkeypatch.setattr(replay, "MAX_GRAPHS", 8)
    compiled, rounds = compile_it(lambda x: x.add_(1), graphs=True), 8 if cycle else 1
    states = [torch.zeros(4).npu() for _ in range(11 if cycle else 30)]
    assert {counted(compiled, state)[1][1] for state in states * rounds} == {0}
    same(states, [torch.full((4,), float(rounds))] * len(states))
    assert len(captures) <= 8


@pytest.mark.parametrize("dynamic", [False, True])
def test_large_tensors_that_move_are_not_copied_but_launched_on(dynamic):
    compiled, held = compile_it(lambda x: x * 2 + 1, dynamic, graphs=True), []
    for rows, wanted in [(5, (1, 2))] * dynamic + [(100, (0, 0))]:
        for _ in range(5):
            x = torch.randn(rows, 600).npu()
            result, cost = counted(compiled, x)
            held += [x, result]
        same(result, x.cpu() * 2 + 1)
        assert cost == wanted
    del result
    assert [counted(compiled, x)[1] for _ in range(3)][-1] == (1, 0)


@pytest.mark.parametrize(("length", "wanted"), [(64, (1, 1)), (70_000, (0, 0))])
def test_a_library_result_is_copied_only_where_that_pays(length, wanted):
    convolve = torch.nn.functional.conv1d
    compiled, x, w = compile_it(convolve, graphs=True), torch.randn(1, 8, length), torch.randn(8, 8, 9)
    with npu_inductor.record() as report:
        for _ in range(3):
            result, cost = counted(compiled, x.npu(), w.npu())
    same(result, convolve(x, w), rtol=1e-4, atol=1e-4)
    assert cost == wanted and (report.estimate.compiled.replays, report.estimate.compiled.launches - 1) == wanted


def training_step(model, function, x):
    model.zero_grad()
    function(x).sum().backward()


def test_training_holds_activations_once_and_in_one_pool(captures):
    reference, x, peaks = mlp(8, 32), torch.randn(128, 32), {}
    training_step(reference, reference, x)
    for graphs in (False, True):
        torch.compiler.reset()
        model, given = copy.deepcopy(reference).npu(), x.npu()
        compiled = compile_it(model, graphs=graphs)
        model.zero_grad()
        gc.collect()
        before = torch.npu.memory_reserved()
        torch.npu.reset_peak_memory_stats()
        costs = [counted(training_step, model, compiled, given)[1] for _ in range(4 if graphs else 1)]
        peaks[graphs] = torch.npu.max_memory_allocated() - before
        same([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()], rtol=1e-4, atol=1e-4)
    pool = torch.npu.memory_reserved() - torch.npu.memory_allocated()
    assert pool <= 3 * x.nbytes and costs[-1] == (2, costs[0][1]) and len(set(captures)) == 1
    assert 7 * x.nbytes < peaks[False] and peaks[True] < 1.5 * peaks[False]


@pytest.mark.parametrize("trains", [False, True])
def test_intermediates_share_an_arena_that_raises_no_peak_in_training(trains, monkeypatch, no_garbage):
    reference, x = mlp(6, 16), torch.randn(33, 16)
    model, given, costs = copy.deepcopy(reference).npu(), x.npu(), []
    allocations, allocate = [], torch.empty_strided
    monkeypatch.setattr(torch, "empty_strided", lambda *a, **k: allocations.append(1) or allocate(*a, **k))
    for _ in ("with an arena", "without"):
        torch.compiler.reset()
        compiled = compile_it(model, graphs=False)
        with torch.set_grad_enabled(trains):
            same(compiled(given), reference(x))
            model.zero_grad(), allocations.clear(), torch.npu.reset_peak_memory_stats()
            before = torch.npu.memory_allocated()
            training_step(model, compiled, given) if trains else compiled(given)
        costs.append((len(allocations), torch.npu.max_memory_allocated() - before))
        monkeypatch.setattr(arena, "plan_arena", lambda *_: None)
    assert costs[0][1] <= costs[1][1] if trains else (costs[0][0], costs[1][0]) == (2, 6)


def python_calls(function, *args):
    """Counts the calls that the package makes or takes, without the emulator's own."""
    calls = []

    def note(frame, event, _):
        name = frame.f_code.co_filename
        is_ours = "npu_inductor/runtime" in name or name.startswith(("<npu_inductor plan", "<launch"))
        if event in ("call", "c_call") and is_ours and "interpreter" not in name:
            calls.append(name)

    sys.setprofile(note)
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return len(calls)


@torch.no_grad()
def test_a_replay_does_no_python_for_each_parameter():
    counts, x = [], torch.randn(2, 4).npu()
    for depth in (1, 8):
        torch.compiler.reset()
        compiled = compile_it(model := mlp(depth, 4).npu(), graphs=True)
        for _ in range(4):
            compiled(x)
        counts.append(python_calls(compiled, x))
    assert counts[0] == counts[1]
    model[2].weight.data = torch_npu.npu_format_cast(torch.randn(4, 4).npu(), 29)
    same([compiled(x) for _ in range(3)], [model(x).cpu()] * 3)


def test_a_link_in_a_chain_of_conds_is_two_launches():
    def chain(x):
        for _ in range(4):
            x = cond(x.mean() > 0, lambda t: t * 0.9 - 0.3, lambda t: t.tanh() + 0.2, (x,))
        return x

    compiled = compile_it(chain)
    for shift in (0.5, -2.0):
        x = torch.randn(64, 1024) + shift
        result, cost = spent(compiled, x.npu())
        same(result, chain(x))
    assert (cost.kernel_launches, cost.graph_replays, cost.host_syncs) == (2 * 4 + 1, 1, 0)


@torch.no_grad()
def test_a_float_needs_no_second_compile(monkeypatch):
    model, x, lowered, lower = mlp(6, 8).npu(), torch.randn(3, 8).npu(), [], driver._lower
    monkeypatch.setattr(driver, "_lower", lambda *args: lowered.append(1) or lower(*args))
    compiled = compile_it(lambda x, scale: model(x) * scale)
    with npu_inductor.record() as report:
        for scale in (0.1, 0.2, 0.3, 0.4, 0.5):
            result, cost = spent(compiled, x, scale)
            same(result, (model(x) * scale).cpu())
    assert cost.graph_replays == 1 and len(lowered) == len(report.plans) == 2


def test_a_backwards_parameters_count_as_static(monkeypatch):
    programs, lower = [], driver._lower
    monkeypatch.setattr(driver, "_lower", lambda *args: programs.append(lower(*args)) or programs[-1])
    compile_it(mlp(2, 8).npu())(torch.randn(3, 8).npu().requires_grad_()).sum().backward()
    assert [buffer.shape for buffer in programs[1][0].static_inputs] == [(8, 8)] * 2
