"""Generated kernels on the emulated device: faults without host syncs, storage formats, and a second device."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch_npu

import npu_inductor
from npu_inductor.emulator import counters
from npu_inductor.errors import KernelIndexError
from npu_inductor.runtime.triton import launcher


def lookup(table, rows):
    return table[rows] * 2


def compiled(function):
    return torch.compile(function, backend="npu_inductor", fullgraph=True)


def test_checking_indices_costs_no_host_sync():
    fast, table, rows = compiled(lookup), torch.randn(5, 40).npu(), torch.tensor([4, 0]).npu()
    fast(table, rows)
    before = counters()
    fast(table, rows)
    assert ((counters() - before).host_syncs, (counters() - before).kernel_launches) == (0, 1)


def test_a_bad_index_raises_by_the_next_call_and_only_once():
    fast, table = compiled(lookup), torch.randn(5, 40).npu()
    good, bad = torch.tensor([4, 0]).npu(), torch.tensor([4, 5]).npu()
    with pytest.raises(KernelIndexError, match="out of range"):
        fast(table, bad)
        torch.npu.synchronize()
        fast(table, good)
    torch.testing.assert_close(fast(table, good), lookup(table, good))


def replay_with_a_bad_index():
    """Gives a good call of the function whose fault is now waiting to be raised."""
    fast, table, rows = compiled(lookup), torch.randn(5, 40).npu(), torch.tensor([4, 0]).npu()
    fast(table, rows)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, stream=torch.npu.Stream()):
        fast(table, rows)
    rows.fill_(9)
    graph.replay()
    torch.npu.synchronize()
    return lambda: fast(table, rows.zero_())


@pytest.mark.parametrize("next_call", ["the same function", "another function", "check_faults"])
def test_a_bad_index_in_a_replay_raises_at_the_next_call_and_only_once(next_call):
    other, x = compiled(lambda t: t + 1), torch.ones(3).npu()
    other(x)
    calls = {
        "the same function": replay_with_a_bad_index(),
        "another function": lambda: other(x),
        "check_faults": npu_inductor.check_faults,
    }
    with pytest.raises(KernelIndexError, match="out of range"):
        calls[next_call]()
    for call in calls.values():
        call()


def test_a_fault_is_not_raised_by_another_threads_function():
    other, x = compiled(lambda t: t + 1), torch.ones(3).npu()
    other(x)
    same_function = replay_with_a_bad_index()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(other, x).result().tolist() == [2, 2, 2]
    with pytest.raises(KernelIndexError):
        same_function()


@pytest.mark.parametrize("storage", [0, 3, 4, 29])
def test_a_mutated_input_keeps_its_format(storage):
    x = torch.randn(2, 20, 5, 7)
    blocked = torch_npu.npu_format_cast(x.npu(), storage)
    result = compiled(lambda t: t.add_(1).sum(1))(blocked)
    assert torch_npu.get_npu_format(blocked) == storage
    torch.testing.assert_close((blocked.cpu(), result.cpu()), (x + 1, (x + 1).sum(1)))


def test_a_device_that_is_not_the_current_one():
    table, rows = torch.randn(5, 40), torch.tensor([4, 0])
    result = compiled(lookup)(table.to("npu:1"), rows.to("npu:1"))
    assert (result.device, torch.npu.current_device()) == (torch.device("npu:1"), 0)
    torch.testing.assert_close(result.cpu(), lookup(table, rows))


def test_each_timed_launch_is_queued_behind_a_large_write(monkeypatch, tmp_path):
    monkeypatch.delenv("NPU_INDUCTOR_AUTOTUNE")
    monkeypatch.setenv("NPU_INDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(launcher, "_FILLER_BYTES", 64)
    monkeypatch.setattr(launcher, "_TIMED_LAUNCHES", 2)
    x = torch.randn(5000)
    with npu_inductor.record() as report, npu_inductor.emulator.launch_log() as names:
        doubled = torch.compile(lambda x: x * 2, backend="npu_inductor")(x.npu())
    torch.testing.assert_close(doubled.cpu(), x * 2)
    (kernel,) = report.plans[0].kernels
    order = "".join("k" if name == kernel.name else "w" if "zero" in name or "fill" in name else "" for name in names)
    assert kernel.candidates and order == "kwkwk" * (1 + len(kernel.candidates)) + "k"
