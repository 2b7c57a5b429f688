"""Capture and replay, and conditional nodes by their own calls."""

import gc

import pytest
import torch
from torch.testing import assert_close

from npu_inductor import emulator
from npu_inductor.emulator import Counters, counters


def captured(function, pool=None, stream=None):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, pool=pool, stream=stream):
        result = function()
    return graph, result


def if_node(predicate, body):
    graph = torch.npu.NPUGraph.get_currently_capturing_graph()
    graph.begin_capture_to_if_node(predicate)
    body()
    graph.end_capture_to_conditional_node()


def test_capture_records_and_does_not_execute():
    x, before = torch.ones(4).npu(), counters()
    graph, doubled = captured(lambda: x.add_(1) * 2)
    assert (counters() - before).kernel_launches == 0
    assert x.tolist() == [1] * 4
    assert doubled.isnan().all()

    before = counters()
    with emulator.launch_log() as log:
        graph.replay()
        graph.replay()
    assert counters() - before == Counters(kernel_launches=4, graph_replays=2)
    assert log == ["aten::add", "aten::mul"] * 2
    assert doubled.tolist() == [6] * 4


def test_replay_follows_addresses_and_not_tensors():
    x = torch.ones(4, device="npu")
    at_the_address = x.view(-1).data
    scale = torch.tensor(2.0)
    graph, result = captured(lambda: x * scale)
    x.data = torch.full((4,), 7.0, device="npu")
    at_the_address.fill_(3)
    scale.fill_(100)
    graph.replay()
    assert result.tolist() == [6] * 4

    del at_the_address
    graph.replay()
    assert result.isnan().all()


def test_the_pool_reuses_its_memory_and_lends_none_outside():
    x, addresses = torch.ones(256, device="npu"), []

    def chain():
        y = x
        for _ in range(6):
            y = y + 1
            addresses.append(y.data_ptr())
        return y

    graph, result = captured(chain)
    assert len(set(addresses)) == 2
    outside = [torch.zeros(256, device="npu") for _ in range(8)]
    graph.replay()
    assert result.tolist() == [7] * 256
    assert not torch.stack(outside).any()


@pytest.mark.parametrize("is_shared", [True, False])
def test_graphs_overwrite_each_other_only_in_a_shared_pool(is_shared):
    x = torch.ones(256, device="npu")
    first, _ = captured(lambda: (x + 1).sum())
    second, result = captured(lambda: x + 5, pool=first.pool() if is_shared else None)
    second.replay()
    first.replay()
    assert result[0].item() == (2 if is_shared else 6)


def test_a_result_outlives_its_graph():
    x = torch.ones(4, device="npu")
    graph, result = captured(lambda: x + 1)
    graph.replay()
    del graph
    gc.collect()
    assert result.tolist() == [2] * 4


@pytest.mark.parametrize(
    "operation",
    [
        lambda x, index: x[index] // index.add(1)[:, None],
        lambda x, index: index // index.add(1),
        lambda x, index: torch.index_select(x, 0, index, out=x.new_empty(0)),
        lambda x, index: x.clone().index_put_((x > 0,), x.new_zeros(())),
        lambda x, index: x.repeat_interleave(index, 0, output_size=3),
        lambda x, index: torch.nn.functional.embedding(index, x).max(1),
        lambda x, index: torch.scatter_add(x[0], 0, index, x[1]),
    ],
)
def test_operators_replay_on_the_values_of_the_moment(operation):
    x, index = torch.randn(3, 3), torch.tensor([2, 0, 1])
    static_x, static_index = (torch.empty_like(tensor, device="npu") for tensor in (x, index))
    graph, result = captured(lambda: operation(static_x, static_index))
    static_x.copy_(x)
    static_index.copy_(index)
    graph.replay()
    assert_close(result, operation(x, index), check_device=False)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: torch.equal(x, x),
        lambda x: torch.ones(2).npu(),
        lambda x: torch.npu.synchronize(),
        lambda x: torch.npu.current_stream().synchronize(),
        lambda x: torch.bernoulli(x),
        lambda x: torch.randperm(4, device="npu"),
        lambda x: captured(lambda: x + 1),
    ],
)
def test_what_a_capture_refuses(operation):
    x = torch.ones(2, device="npu")
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        captured(lambda: operation(x))
    assert torch.npu.current_stream() == torch.npu.default_stream()


def test_a_refusal_loses_the_capture_even_when_caught():
    x, graph = torch.ones((), device="npu"), torch.npu.NPUGraph()
    with pytest.raises(RuntimeError, match="failed earlier"), torch.npu.graph(graph), pytest.raises(RuntimeError):
        x.item()
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()


def test_where_a_capture_cannot_begin(monkeypatch):
    with pytest.raises(RuntimeError, match="non-default stream"):
        torch.npu.NPUGraph().capture_begin()
    graph, _ = captured(lambda: None)
    with pytest.raises(RuntimeError, match="already holds"), torch.npu.graph(graph):
        pass
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    with pytest.raises(RuntimeError, match="TASK_QUEUE_ENABLE"):
        captured(lambda: None)


def test_pinned_copies_are_captured():
    source, target = torch.zeros(2).pin_memory(), torch.zeros(2).pin_memory()
    graph, _ = captured(lambda: target.copy_(source.to("npu", non_blocking=True) + 1, non_blocking=True))
    source.fill_(4)
    graph.replay()
    assert target.tolist() == [5, 5]


@pytest.mark.parametrize("joins", [True, False])
def test_another_stream_is_captured_only_once_it_waits_for_the_capture(joins):
    x = torch.zeros(1, device="npu")

    def on_the_side():
        side = torch.npu.Stream()
        if joins:
            side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            x.add_(1)
        torch.npu.current_stream().wait_stream(side)

    graph, _ = captured(on_the_side)
    assert x.item() == (0 if joins else 1)
    graph.replay()
    assert x.item() == 1


def test_a_whole_training_step_replays():
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU(), torch.nn.LayerNorm(4)), torch.randn(3, 4)
    expected = torch.autograd.grad(model(x).sin().sum(), list(model.parameters()))
    model.npu()
    static = torch.empty(3, 4, device="npu")
    graph, _ = captured(lambda: model(static).sin().sum().backward())
    static.copy_(x)
    graph.replay()
    assert_close([parameter.grad.cpu() for parameter in model.parameters()], list(expected))


@pytest.mark.parametrize("draw", [torch.rand_like, torch.nn.functional.dropout, lambda x: x.long().random_()])
def test_random_operators_draw_at_replay_as_they_would_eagerly(draw):
    x = torch.ones(64, device="npu")
    expected = [draw(x), draw(x)]
    torch.manual_seed(0)
    graph, result = captured(lambda: draw(x))
    for drawn in expected:
        graph.replay()
        assert torch.equal(result, drawn)
    assert not torch.equal(*expected)


@pytest.mark.parametrize(
    ("version", "told", "has_nodes"),
    [
        ("8.5.0", None, False),
        ("9.1.0-beta.1", None, False),
        ("9.1.0", None, True),
        ("10.0.0", None, True),
        ("9.2.0", False, False),
        ("8.5.0", True, True),
    ],
)
def test_which_machines_have_nodes(version, told, has_nodes):
    emulator.install(cann_version=version, conditional_nodes=told)
    predicate, before = torch.ones((), dtype=torch.bool, device="npu"), counters()
    if has_nodes:
        captured(lambda: if_node(predicate, lambda: None))
    else:
        with pytest.raises(RuntimeError, match="no conditional nodes"):
            captured(lambda: if_node(predicate, lambda: None))
    assert (counters() - before).conditional_nodes == has_nodes


def test_a_node_runs_on_its_own_stream_and_only_when_taken():
    predicate, x, streams = torch.zeros(1, dtype=torch.bool, device="npu"), torch.zeros(1, device="npu"), []

    def body():
        streams.append(torch.npu.current_stream())
        x.add_(1)

    graph, outer = captured(lambda: (if_node(predicate, body), torch.npu.current_stream())[1])
    assert streams[0] != outer
    for taken in (False, True):
        predicate.fill_(taken)
        before = counters()
        graph.replay()
        assert counters() - before == Counters(kernel_launches=taken, graph_replays=1)
        assert x.item() == taken


@pytest.mark.parametrize(
    ("shape", "dtype", "device"),
    [((), torch.int32, "npu"), ((2,), torch.bool, "npu"), ((), torch.bool, "cpu"), ((), torch.bool, "npu:1")],
)
def test_a_bad_predicate_is_refused(shape, dtype, device):
    predicate = torch.ones(shape, dtype=dtype, device=device)
    with pytest.raises(RuntimeError, match="Conditions must"):
        captured(lambda: if_node(predicate, lambda: None))


def test_the_32nd_node_collides_with_the_capturing_stream():
    predicate = torch.ones((), dtype=torch.bool, device="npu")
    captured(lambda: [if_node(predicate, lambda: None) for _ in range(31)], stream=torch.npu.Stream())
    with pytest.raises(RuntimeError, match="pool of 32 streams"):
        captured(lambda: [if_node(predicate, lambda: None) for _ in range(32)], stream=torch.npu.Stream())
