"""Python floats that Dynamo lets vary, which reach a graph as 0-d fp64 tensors on the CPU."""

import copy

import pytest
import torch
from support.device_checks import compile_it, cond, same, spent

import npu_inductor


def norm(x, eps, rate):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * (1 - 0.3 * rate) / rate


@pytest.mark.parametrize("graphs", [False, True])
def test_a_changed_float_needs_no_new_graph(graphs):
    compiled = compile_it(norm, True, graphs=graphs, fallback="error")
    floats = [(1e-5, 0.1), (1e-5, 0.1), (0.5, 0.2), (0.5, -0.7), (float("inf"), 1e-3), (1e300, 0.25), (0.1, 0.3)]
    with npu_inductor.record() as report:
        for call, numbers in enumerate(floats):
            x = torch.randn(4, 8).npu().requires_grad_()
            result, cost = spent(compiled, x, *numbers)
            wanted = norm(x, *numbers)
            same((result, torch.autograd.grad(result.sum(), x)), (wanted, torch.autograd.grad(wanted.sum(), x)))
            assert (cost.graph_replays, cost.host_syncs) == (graphs and call > 0, 0)
            assert graphs or cost.kernel_launches == 1
    assert len(report.plans) == 2


def test_around_a_branch():
    def function(x, rate):
        y = x.sin() * rate
        return cond(y.sum() > 0, lambda: y @ y, lambda: y + 1) / rate

    compiled = compile_it(function, True, fallback="error")
    for rate in (0.5, 0.5, -0.25):
        x = torch.rand(4, 4)
        result, cost = spent(compiled, x.npu(), rate)
        same(result, function(x, rate))
    assert (cost.graph_replays, cost.host_syncs) == (1, 0)


@torch.no_grad()
def test_a_llama_with_a_static_cache_is_one_replay():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    eager = transformers.LlamaForCausalLM(config).eval()
    model = copy.deepcopy(eager).npu()
    compiled = compile_it(model, True, graphs=True, fallback="error")
    caches = [transformers.StaticCache(config, max_cache_len=8) for _ in range(2)]
    prompt = torch.randint(32, (2, 2))
    eager(prompt, cache=caches[0])
    model(prompt.npu(), cache=caches[1])
    for step in range(4):
        if step == 3:
            eager.model.norm.variance_epsilon = model.model.norm.variance_epsilon = 0.5
        token = torch.randint(32, (2, 1))
        result, cost = spent(lambda ids: compiled(ids, cache=caches[1]).logits, token.npu())
        same(result, eager(token, cache=caches[0]).logits)
        assert (cost.graph_replays, cost.host_syncs) == (step > 0, 0)
