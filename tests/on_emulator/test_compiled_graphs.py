"""The backend's own device graphs: when they are captured, what they copy, and where they are cut."""

import copy

import pytest
import torch
import torch_npu
from support.device_checks import (
    agreements_on_own_streams,
    capture,
    compile_it,
    cond,
    run,
    same,
    spent,
    to_npu,
    while_loop,
)

import npu_inductor
from npu_inductor import emulator
from npu_inductor.errors import CaptureError
from npu_inductor.runtime.device_graphs import cutting, replay
from npu_inductor.runtime.triton.launcher import Launcher


def plain(x):
    return (x.softmax(1) @ x.t()).relu()


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 2))


def test_the_second_call_captures_and_results_stay_valid():
    compiled = torch.compile(plain, backend="npu_inductor", mode="reduce-overhead")
    inputs = [torch.randn(3, 4) for _ in range(4)]
    made = [spent(compiled, x.npu()) for x in inputs]
    assert [(cost.graph_replays, cost.host_syncs) for _, cost in made] == [(0, 0), (1, 0), (1, 0), (1, 0)]
    same([result for result, _ in made], [plain(x) for x in inputs])


def test_without_a_branch_there_is_no_graph_unless_asked():
    assert run(plain, [(torch.randn(3, 4),)])[2][0].graph_replays == 0


@torch.no_grad()
def test_parameters_are_not_copied_and_every_change_is_seen():
    model, x = mlp().npu(), torch.randn(3, 4).npu()
    compiled = compile_it(model, graphs=True)
    for _ in range(2):
        compiled(x)
    with emulator.launch_log() as names:
        compiled(x)
    assert not any("copy" in name for name in names)
    changes = [
        lambda: model[0].weight.mul_(2),
        lambda: setattr(model[0].weight, "data", torch.randn(8, 4).npu()),
        lambda: setattr(model[2], "bias", torch.nn.Parameter(torch.randn(2).npu())),
        lambda: x.add_(1),
    ]
    for change in changes:
        change()
        for _ in range(2):
            result, cost = spent(compiled, x)
            same(result, model(x))
        assert cost.graph_replays == 1


def test_updates_come_back_on_a_device_without_storage_formats(monkeypatch):
    monkeypatch.setattr(Launcher, "has_formats", lambda self, device: False)
    compiled, state = compile_it(lambda x: x.add_(1).sum(), graphs=True), torch.zeros(4).npu()
    for _ in range(4):
        compiled(state)
    same(state, torch.full((4,), 4.0))


def test_mutation_views_and_odd_strides():
    def function(state, x, broadcast):
        state.mul_(0.5).add_(x)
        y = state * broadcast
        return x[1:], y, y.t(), x.as_strided((2,), (1,), 0) + 1

    compiled, state, mirror = compile_it(function, graphs=True), torch.ones(3, 4).npu(), torch.ones(3, 4)
    for _ in range(4):
        base, row = torch.randn(5, 4), torch.randn(4)
        x = base.npu()[2:]
        got = compiled(state, x, row.npu().expand(3, 4))
        same((got, state), (function(mirror, base[2:], row.expand(3, 4)), mirror))
        assert got[0].data_ptr() == x[1:].data_ptr() and got[1].data_ptr() == got[2].data_ptr()


def test_a_mutated_input_gets_its_result_from_a_replay():
    def function(state, x):
        return state.add_(x).sum()

    compiled = compile_it(function, graphs=True)
    for _ in range(3):
        state, x = torch.randn(4, 3).t(), torch.randn(4).expand(3, 4)
        on_device = state.npu()
        result, cost = spent(compiled, on_device, x[0].npu().expand(3, 4))
        same((result, on_device), (function(state, x), state))
    assert cost.graph_replays == 1


def test_the_cache_of_graphs_is_bounded(monkeypatch):
    monkeypatch.setattr(replay, "MAX_GRAPHS", 3)
    compiled, held = compile_it(lambda x: x.sin() + 1, dynamic=True, graphs=True), []
    for length in range(200, 212):
        x = torch.randn(length)
        for _ in range(6):
            result, cost = spent(compiled, x.npu())
            same(result, x.sin() + 1)
        assert cost.graph_replays == 1
        held.append(torch.npu.memory_allocated())
    assert held[-1] < 1.25 * held[2]


def test_training_with_two_forwards_before_their_backwards():
    reference = torch.nn.Sequential(
        torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Tanh(), torch.nn.Linear(8, 2)
    )
    model = copy.deepcopy(reference).npu()

    def step(module, function, first, second):
        (function(first).square().sum() + function(second).sin().sum()).backward()
        with torch.no_grad():
            for parameter in module.parameters():
                parameter -= 0.05 * parameter.grad
        module.zero_grad()

    compiled = compile_it(model, graphs=True)
    for _ in range(3):
        batches = torch.randn(5, 4), torch.randn(5, 4)
        _, cost = spent(step, model, compiled, *to_npu(batches))
        step(reference, reference, *batches)
    assert (cost.graph_replays, cost.host_syncs) == (4, 0)
    same(dict(model.state_dict()), dict(reference.state_dict()), rtol=1e-4, atol=1e-4)


def test_inference_mode_streams_and_threads():
    agreed = agreements_on_own_streams(compile_it(plain, graphs=True), plain, "npu", (3, 4), calls=4, threads=2)
    assert agreed == [True] * 12


def with_nonzero(x, index):
    return (x.sin() > 0).nonzero().float().softmax(0)


def with_scatter(x, index):
    return x.sin().scatter_reduce(0, index, x, "amax").softmax(0)


def with_item(x, index):
    return x.sin().new_ones(index.max().item()).sum() + x


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
@pytest.mark.parametrize(
    ("function", "op"), [(with_nonzero, "aten.nonzero"), (with_scatter, "aten.scatter_reduce"), (with_item, "item")]
)
def test_what_cannot_be_captured_splits_the_graph_only_there(function, op):
    args = (torch.randn(6), torch.tensor([0, 1, 1, 2, 4, 4]))
    compiled, _, (cost,) = run(function, [args], graphs=True)
    assert cost.graph_replays == 2
    with pytest.raises(CaptureError, match=rf"{op}.* at .*test_compiled_graphs.py:\d+ cannot be captured"):
        capture(compiled, *to_npu(args))


def test_an_op_that_the_device_refuses_to_capture_is_cut_out(monkeypatch):
    warned = []
    monkeypatch.setattr(cutting.log, "warning", lambda text, *args: warned.append(text % args))

    def function(x):
        return torch.kthvalue(x.sin(), 4).values.exp()

    def kthvalue(x, *args, **kwargs):
        return tuple(result.npu() for result in torch.kthvalue(x.cpu(), *args, **kwargs))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("kthvalue", kthvalue, "PrivateUse1")
        _, _, (cost,) = run(function, [(torch.randn(9),)], rounds=4, graphs=True)
    assert cost.graph_replays == 2
    assert len(warned) == 1 and "aten.kthvalue.default at" in warned[0] and "split there" in warned[0]


def test_a_custom_op_runs_at_every_call_and_may_keep_its_argument():
    kept = []

    @torch.library.custom_op("graph_tests::keep", mutates_args=())
    def keep(x: torch.Tensor) -> torch.Tensor:
        kept.append(x)
        return x + 1

    keep.register_fake(torch.empty_like)
    compiled, inputs = compile_it(lambda x: keep(x.sin()).cos(), graphs=True), [torch.randn(5) for _ in range(4)]
    same([compiled(x.npu()) for x in inputs], [(x.sin() + 1).cos() for x in inputs])
    same(kept, [x.sin() for x in inputs])


def test_a_vector_by_a_matrix_is_not_resized_into_place(capfd, recwarn):
    def chain(x, w):
        return ((((x @ w).sin() @ w).sin() @ w).sin() @ w).sin()

    run(chain, [(torch.randn(4), torch.randn(4, 4))], graphs=True, matmul="library")
    assert "resized" not in capfd.readouterr().err + "".join(str(found.message) for found in recwarn)


def test_gradients_of_a_loop():
    def function(x, w, limit):
        return while_loop(lambda n, y: n < limit, lambda n, y: (n + 1, (y @ w).tanh()), (limit * 0, x))[1]

    compiled = compile_it(function)
    for trips in (3, 3, 2, 3):
        args = (torch.randn(2, 3, requires_grad=True), torch.randn(3, 3, requires_grad=True), torch.tensor(trips))
        on_device = to_npu(args)
        got = torch.autograd.grad(compiled(*on_device).sum(), on_device[:2])
        same(got, torch.autograd.grad(function(*args).sum(), args[:2]))


def test_blocked_inputs_and_cpu_numbers_under_replay():
    def function(x, scale):
        return x.mul_(scale) + 1

    compiled = compile_it(function, graphs=True)
    for number in (2.0, 3.0, 4.0):
        x, scale = torch.randn(5, 7), torch.tensor(number)
        blocked = torch_npu.npu_format_cast(x.npu(), 29)
        result, cost = spent(compiled, blocked, scale)
        same((result, blocked), (function(x, scale), x))
        assert torch_npu.get_npu_format(blocked) == 29
    assert (cost.graph_replays, cost.host_syncs) == (1, 0)
    on_device = x.npu()
    graph, result = capture(compiled, on_device, scale)
    graph.replay()
    same(result, function(x, scale))


def test_a_second_device():
    def function(x, p):
        return cond(p, lambda x: x @ x, lambda x: x.softmax(0), (x,))

    compiled = compile_it(function)
    with npu_inductor.record() as report:
        for device in ("npu:1", "npu:0"):
            for taken in (True, False, True):
                args = torch.randn(3, 3), torch.tensor(taken)
                result, cost = spent(compiled, *to_npu(args, device))
                same(result, function(*args))
                assert result.device == torch.device(device) and torch.npu.current_device() == 0
            assert (cost.graph_replays, cost.host_syncs) == (1, 0)
    assert [branch.strategy for branch in report.branches] == ["node", "node"]
