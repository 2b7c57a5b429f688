"""Mixtures of experts and sampling, as transformers writes them: a token is one replay."""

import pytest
import torch
from support.device_checks import compile_it, run, same, spent

import npu_inductor
from npu_inductor.errors import KernelError

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
GROUPED = {**SIZES, "num_key_value_heads": 2, "num_experts_per_tok": 2}
LATENT = {
    **{**GROUPED, "num_key_value_heads": 4, "n_routed_experts": 8, "first_k_dense_replace": 0, "kv_lora_rank": 16},
    **{"q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16, "moe_intermediate_size": 16},
}
CONFIGS = {
    "mixtral": {**GROUPED, "num_local_experts": 8},
    "qwen3_moe": {**GROUPED, "head_dim": 8, "num_experts": 16, "moe_intermediate_size": 16, "norm_topk_prob": True},
    "qwen2_moe": {**GROUPED, "num_experts": 12, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 32},
    "deepseek_v2": LATENT,
    "deepseek_v3": {**LATENT, "n_group": 4, "topk_group": 2},
}


@torch.no_grad()
def decode(name, dtype=torch.float32, dynamic=None, **settings):
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name])
    model = transformers.AutoModelForCausalLM.from_config(config, **settings).eval().to("npu", dtype)
    ours, theirs = (transformers.StaticCache(config=config, max_cache_len=16) for _ in range(2))
    prompt, *tokens = torch.randint(64, (1, 7)).npu().split([3, 1, 1, 1, 1], 1)
    for cache in (ours, theirs):
        model(prompt, cache=cache)
    compiled = compile_it(model, dynamic, fallback="error")
    with npu_inductor.record() as report:
        for token in tokens:
            got, cost = spent(lambda token: compiled(token, cache=ours).logits, token)
            same(got, model(token, cache=theirs).logits, **{} if dtype == torch.float32 else {"rtol": 0, "atol": 4e-3})
    assert (cost.graph_replays, cost.host_syncs, cost.cpu_round_trips) == (1, 0, 0)
    assert any("GroupedMatmul" in kernel.ir for kernel in report.kernels)


def test_a_token_is_one_replay():
    decode("mixtral")


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("name, dtype", [("mixtral", torch.float32), ("qwen3_moe", torch.bfloat16)])
def test_on_every_stack(name, dtype, dynamic, stack):
    decode(name, dtype, dynamic)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_moe", "deepseek_v2", "deepseek_v3"])
def test_other_models(name):
    decode(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
@torch.no_grad()
def test_a_token_moves_only_the_chosen_experts(name):
    sizes = {"hidden_size": 512, "head_dim": 128, "intermediate_size": 1024, "moe_intermediate_size": 512}
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name] | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().npu()
    cache, token = transformers.StaticCache(config, max_cache_len=512), torch.zeros(1, 1, dtype=torch.long).npu()
    cache.early_initialization(1, 2, 128, model.dtype, model.device)
    report = npu_inductor.explain(model, token, cache=cache, options={"dry_run": True})
    weights = (each[: config.num_experts_per_tok] if each.ndim == 3 else each for each in model.parameters())
    needed = sum(tensor.nbytes for tensor in (*weights, cache.layers[0].keys, cache.layers[0].values))
    assert report.estimate.compiled.bytes <= 1.1 * needed
    assert needed <= report.estimate.eager.bytes <= 2 * needed


@pytest.mark.slow
def test_experts_that_are_gathered():
    decode("qwen3_moe", experts_implementation="batched_mm")


@pytest.mark.slow
def test_sampling_is_one_replay():
    warpers = (
        transformers.TemperatureLogitsWarper(0.7),
        transformers.TopKLogitsWarper(9),
        transformers.TopPLogitsWarper(0.8),
    )

    def sample(scores):
        for warper in warpers:
            scores = warper(None, scores)
        return scores.softmax(-1).multinomial(1), scores

    compiled, logits = compile_it(sample, fallback="error"), torch.randn(1, 9000).npu()
    results, costs = zip(*(spent(compiled, logits) for _ in range(6)))
    _, wanted = sample(logits)
    assert (costs[-1].graph_replays, costs[-1].host_syncs) == (1, 0)
    same(results[-1][1], wanted)
    tokens = [token.item() for token, _ in results]
    assert len(set(tokens[2:])) > 1 and wanted[0, tokens].isfinite().all()
    with pytest.raises(KernelError, match="probabilities hold"):
        for _ in range(2):  # a device reports a fault at the next call at the latest
            compiled(logits * torch.nan)[0].cpu()


def test_integers_are_counted_as_in_eager():
    def histograms(x):
        return x.histc(8, 0, 7), x.histc(3, -2, 8), x.histc(5)

    x = torch.randint(-3, 11, (60,), dtype=torch.int32).npu()
    same(compile_it(histograms, fallback="error")(x), histograms(x))


@pytest.mark.slow
def test_gradients_of_experts():
    config = transformers.AutoConfig.for_model("mixtral", **CONFIGS["mixtral"])
    block = transformers.AutoModelForCausalLM.from_config(config).model.layers[0].mlp.npu()
    x = torch.randn(2, 9, 32).npu().requires_grad_()
    leaves, seed = (x, *block.parameters()), torch.randn(2, 9, 32).npu() * 100
    same(*(torch.autograd.grad(f(x), leaves, seed) for f in (compile_it(block, fallback="error"), block)))


@pytest.mark.slow
def test_complex_inputs_and_results_are_replayed():
    def turned(x, y):
        return torch.view_as_complex(x) * y.conj(), torch.complex(y.imag, y.real).t(), torch.view_as_complex(x + 1)

    calls = [(torch.randn(3, 4, 2), torch.randn(3, 4, dtype=torch.complex64)) for _ in range(2)]
    _, report, costs = run(turned, calls, graphs=True)
    assert not report.fallbacks and all((cost.graph_replays, cost.host_syncs) == (1, 0) for cost in costs)
