"""Artifacts and cached plans on the emulated device."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import npu_inductor
from npu_inductor import driver, emulator
from npu_inductor.errors import ArgumentError, ArtifactError


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        heads = (x + torch.arange(8) / 8)[None, None]
        x = functional.scaled_dot_product_attention(heads, heads, heads)[0, 0]
        return torch.cond(x.sum() > 0, lambda x: self.left(x).relu(), lambda x: self.right(x).tanh(), (x,)) * self.calls


def cross_compile(path, cann):
    torch.manual_seed(0)
    options = {"target": "ascend", "soc": "Ascend910B3", "cann_version": cann}
    return npu_inductor.export(Gate(), (torch.ones(4, 8),), path, ({0: torch.export.Dim("rows", min=1)},), options)


def exercise(run, device="npu"):
    """What the last of several calls spent."""
    torch.manual_seed(0)
    model = Gate()
    for rows, sign in [(1, 1), (5, 1), (5, -1), (5, 1), (5, -1)]:
        x = sign * (torch.rand(rows, 8) + 1)
        on_device, before = x.to(device), emulator.counters()
        got = run(on_device)
        spent = emulator.counters() - before
        torch.testing.assert_close(got.cpu(), model(x).detach())
    return spent


@pytest.fixture(scope="module")
def with_nodes(tmp_path_factory):
    return cross_compile(tmp_path_factory.mktemp("artifacts") / "gate.npuz", "9.1.0")


def test_it_is_one_graph_with_conditional_nodes(with_nodes):
    before = emulator.counters()
    spent = exercise(npu_inductor.load(with_nodes))
    assert (spent.graph_replays, spent.host_syncs) == (1, 0)
    assert (emulator.counters() - before).conditional_nodes >= 2


def test_on_an_older_cann_the_host_reads_the_predicate(with_nodes):
    emulator.install(cann_version="8.5.0")
    assert exercise(npu_inductor.load(with_nodes)).host_syncs == 1


def test_on_a_newer_cann(tmp_path):
    emulator.install(cann_version="9.2.0")
    assert exercise(npu_inductor.load(cross_compile(tmp_path / "gate.npuz", "8.5.0"))).host_syncs == 0


def test_the_device_can_be_chosen(with_nodes):
    exercise(second := npu_inductor.load(with_nodes, "npu:1"), "npu:1")
    with pytest.raises(ArgumentError, match="x has device npu:0, but must have device npu:1"):
        second(torch.ones(4, 8, device="npu:0"))
    assert exercise(npu_inductor.load(with_nodes, "cpu"), "cpu").kernel_launches == 0
    for device, message in [("npu:7", "no device"), ("cuda", "cannot run on")]:
        with pytest.raises(ArtifactError, match=message):
            npu_inductor.load(with_nodes, device)


def test_exporting_from_the_device(tmp_path):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Softmax(-1)).npu(), torch.randn(8, 4).npu().t()
    run = npu_inductor.load(npu_inductor.export(model, (x,), tmp_path / "model.npuz"))
    for given in (x, x.contiguous()):
        torch.testing.assert_close(run(given).cpu(), model(given).detach().cpu())


def test_a_cached_plan_follows_the_devices_nodes(monkeypatch, tmp_path):
    monkeypatch.setenv("NPU_INDUCTOR_PLAN_CACHE", "1")
    monkeypatch.setenv("NPU_INDUCTOR_CACHE_DIR", str(tmp_path))
    lowered, build = [], driver._compile
    monkeypatch.setattr(driver, "_compile", lambda *args: lowered.append(args) or build(*args))

    def gate(x, weight):
        return torch.cond(x.sum() > 0, lambda x: x @ weight, lambda x: x.cos(), (x,))

    for nodes, strategy, lowerings in [(True, "node", 1), (True, "node", 1), (False, "kernel", 2)]:
        emulator.install(conditional_nodes=nodes)
        torch.compiler.reset()
        x, weight = torch.rand(4, 8), torch.randn(8, 8)
        with npu_inductor.record() as report:
            got = torch.compile(gate, backend="npu_inductor")(x.npu(), weight.npu())
        torch.testing.assert_close(got.cpu(), x @ weight)
        assert (report.branches[0].strategy, len(lowered)) == (strategy, lowerings)
