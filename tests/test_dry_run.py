"""`explain` with `dry_run` reports what a real run does, and computes and changes nothing."""

import copy
import threading

import pytest
import torch
import transformers

import npu_inductor
from npu_inductor.errors import FallbackError, OptionError

DRY = {"target": "ascend", "dry_run": True}


def summary(report):
    return [kernel.source for kernel in report.kernels], report.library_calls, report.fallbacks, report.estimate


def llama(**sizes):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes)).eval()


@torch.no_grad()
def test_a_meta_model_gets_the_real_ones_report():
    model = llama(hidden_size=16, intermediate_size=24, num_attention_heads=2, vocab_size=32)
    model.set_attn_implementation("eager")  # a real run on the CPU has the CPU's fused attention
    ids = torch.zeros(1, 4, dtype=torch.int64)
    real = npu_inductor.explain(model, ids, options={"target": "ascend"})
    assert summary(npu_inductor.explain(model.to("meta"), ids, options=DRY)) == summary(real)


@torch.no_grad()
def test_weights_that_no_memory_could_hold():
    with torch.device("meta"):
        layer, x = torch.nn.Linear(1 << 20, 1 << 20, bias=False), torch.empty(2, 1 << 20)
    for function in (layer, layer.forward, lambda x: layer(x), torch.compile(layer)):
        report = npu_inductor.explain(function, x, options=DRY)
        assert (len(report.library_calls), report.fallbacks) == (1, [])
        assert report.estimate.compiled.bytes == 4 * (1 << 40) + 4 * (4 << 20)


@pytest.mark.parametrize("target", ["ascend", "cuda", "host"])
def test_nothing_of_the_users_changes(target):
    class Stateful(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.last = torch.nn.BatchNorm1d(4), None

        def forward(self, x, seen):
            self.last = self.norm(x.add_(1)) + torch.rand(4)
            torch._dynamo.graph_break()
            seen.append(self.last)
            self.last.sin().sum().backward()

    model, x, seen = Stateful(), torch.ones(3, 4), []
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = npu_inductor.explain(model, x, seen, options={"target": target, "dry_run": True})
    assert len(report.plans) == 4  # two forwards and their backwards
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), (state, torch.ones(3, 4), generator))
    assert (model.last, seen, model.norm.weight.grad) == (None, [], None)


def test_a_python_branch_on_data_is_named():
    def branching(x):
        return x.sin() if x.sum() > 0 else x.cos()

    with pytest.raises(OptionError, match=r"dry_run has no values.*test_dry_run\.py"):
        npu_inductor.explain(branching, torch.ones(3), options=DRY)


def test_other_options_hold():
    with pytest.raises(FallbackError, match="linalg_qr"):
        npu_inductor.explain(lambda x: torch.linalg.qr(x), torch.ones(3, 3), options={**DRY, "fallback": "error"})


def test_it_is_for_explain_only(tmp_path):
    with pytest.raises(OptionError, match="explain only"):
        torch.compile(lambda x: x + 1, backend="npu_inductor", options=DRY)(torch.ones(3))
    with pytest.raises(OptionError, match="explain only"):
        npu_inductor.export(lambda x: x + 1, (torch.ones(3),), tmp_path / "model.npuz", options=DRY)


def test_a_closure_is_copied_and_what_cannot_be_is_shared():
    model, x, seen = torch.nn.Linear(4, 4), torch.ones(2, 4), []
    model.lock, model.functional = threading.Lock(), torch.nn.functional
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(x).sum().backward()
    before = copy.deepcopy((model.state_dict(), model.weight.grad))

    def step():
        optimizer.zero_grad()
        seen.append(model.functional.gelu(model(x)).sum())
        seen[-1].backward()
        optimizer.step()

    report = npu_inductor.explain(step, options=DRY)
    assert any(plan.mutated for plan in report.plans)  # the optimizer's
    assert seen == []
    torch.testing.assert_close((model.state_dict(), model.weight.grad), before)


@pytest.mark.parametrize("dry", [False, True])
def test_a_graph_counts_as_often_as_it_runs(dry):
    def layer(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    def model(x):
        for _ in range(5):
            x = layer(x)
        return x

    report = npu_inductor.explain(model, torch.ones(3), options={"target": "cuda", "dry_run": dry})
    assert (len(report.plans), report.estimate.eager.launches, report.estimate.compiled.launches) == (2, 10, 10)


def test_a_device_that_an_object_remembers_follows_its_tensors():
    class Cache:
        def __init__(self):
            self.rows, self.length = torch.empty(8, 4, device="meta"), torch.empty((), dtype=torch.int64, device="meta")
            self.device = self.rows.device

    def append(cache, row):
        return cache.rows.index_copy_(0, torch.arange(1, device=cache.device) + cache.length, row).sum()

    row = torch.empty(1, 4, device="meta")
    report = npu_inductor.explain(append, Cache(), row, options={"target": "ascend", "dry_run": True})
    assert report.kernels and not report.fallbacks


@pytest.mark.parametrize(
    ("function", "passes"),
    [
        (lambda x, y: x + y.t(), 5),
        (lambda x, y: x.t() + y.t(), 3),
        (lambda x, y: x.t().contiguous(), 2),
        (lambda x, y: x + y[0, :, None], 2 + 1 / 64),
    ],
)
def test_eager_on_a_device_pays_for_an_operand_that_lies_across_the_result(function, passes):
    x, y = torch.empty(64, 64, device="meta"), torch.empty(64, 64, device="meta")
    report = npu_inductor.explain(function, x, y, options={"target": "ascend", "dry_run": True})
    assert report.estimate.eager.bytes == passes * x.nbytes
