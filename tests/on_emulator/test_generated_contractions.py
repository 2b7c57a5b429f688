"""Generated matmul and attention on npu tensors, whose graphs hold other ops than the CPU's."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import harness
from support.device_checks import compile_it, run, same, to_npu

import npu_inductor
from npu_inductor.runtime.triton.launcher import Launcher


def test_matmul_of_any_rank_and_its_gradients():
    def function(x, y, weight):
        return (x.transpose(1, 2) @ y) @ weight

    args = torch.randn(2, 3, 2, 4), torch.randn(2, 1, 4, 5), torch.randn(5, 6)
    report = harness.check(
        function, *args, device="npu", backward=True, options={"matmul": "kernel"}, atol=1e-4, rtol=1e-4
    )
    assert not report.library_calls


@pytest.mark.parametrize("additive", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_one_graph_decodes_at_every_position(additive):
    def step(q, k, v, position):
        mask = torch.arange(48, device=q.device)[None] <= position
        mask = torch.where(mask, 0.0, -math.inf) if additive else mask
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    heads = torch.randn(1, 4, 1, 8), torch.randn(1, 2, 48, 8), torch.randn(1, 2, 48, 8)
    _, report, costs = run(step, [(*heads, torch.tensor(at)) for at in (0, 20, 47)], rounds=2, graphs=True)
    assert not report.library_calls and report.launches_after == 2, str(report)
    assert {(cost.graph_replays, cost.host_syncs) for cost in costs} == {(1, 0)}


@pytest.mark.parametrize("release", ["2.9.0", pytest.param("2.10.0.post4", marks=pytest.mark.slow)])
def test_attention_in_a_side_needs_no_nodes(release):
    def layer(x, weight):
        q = F.linear(x, weight).view(1, 5, 2, 4).transpose(1, 2)
        return x + F.scaled_dot_product_attention(q, q, q, is_causal=True).transpose(1, 2).reshape(1, 5, 8)

    def function(x, weight):
        return torch.cond(x.sum() > 0, layer, lambda x, weight: x.cos(), (x, weight))

    npu_inductor.emulator.install(torch_npu=release)
    x, weight = torch.rand(1, 5, 8), torch.randn(8, 8) / 3
    _, report, costs = run(function, [(x, weight), (-x, weight)], rounds=2)
    assert [branch.strategy for branch in report.branches] == ["kernel"] and not report.library_calls
    assert {(cost.graph_replays, cost.host_syncs) for cost in costs} == {(1, 0)}


def test_a_decode_step_with_frozen_weights_exports(tmp_path):
    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up = torch.nn.Linear(8, 16), torch.nn.Linear(8, 16)

        def forward(self, x, cache, mask):
            q = (F.silu(self.gate(x)) * self.up(x)).view(1, 2, 1, 8)
            return F.scaled_dot_product_attention(q, cache, cache, mask)

    model, args = Step(), (torch.randn(1, 8), torch.randn(1, 2, 40, 8), torch.arange(40)[None] < 9)
    with npu_inductor.record() as report:
        npu_inductor.export(model, args, tmp_path / "step.npuz", options={"target": "ascend"})
    assert report.kernels and not report.library_calls
    same(npu_inductor.load(tmp_path / "step.npuz")(*to_npu(args)), model(*args).detach())


@pytest.mark.parametrize("winner", ["kernel", pytest.param("library", marks=pytest.mark.slow)])
def test_max_autotune_keeps_the_faster_and_remembers_it(winner, monkeypatch, tmp_path):
    monkeypatch.delenv("NPU_INDUCTOR_AUTOTUNE")
    monkeypatch.setenv("NPU_INDUCTOR_CACHE_DIR", str(tmp_path))
    timed = []

    def time(self, launch):
        with npu_inductor.emulator.launch_log() as names:
            launch()
        timed.append("library" if any(name.startswith("aten::") for name in names) else "kernel")
        return 1.0 if timed[-1] == winner else 2.0

    monkeypatch.setattr(Launcher, "time", time)
    args = torch.randn(20, 8), torch.randn(8, 8)
    for is_first in (True, False):
        timed.clear()
        torch.compiler.reset()
        with npu_inductor.record() as report:
            same(compile_it(lambda x, y: (x @ y).relu(), autotune=True)(*to_npu(args)), (args[0] @ args[1]).relu())
        assert len(report.library_calls) == (winner == "library")
        assert ("library" in timed) == is_first
