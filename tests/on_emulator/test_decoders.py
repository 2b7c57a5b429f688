"""A warm decode step of transformers' own models with a static cache: one replay, and nine launches a layer."""

import pytest
import torch

import npu_inductor
from npu_inductor import emulator

transformers = pytest.importorskip("transformers")
slow = pytest.mark.slow

VOCABULARY, ROOM, PROMPT = 64, 512, 5
# What each model needs beside the sizes that all have.
MODELS = {
    "Llama": {},
    "Qwen2": {},
    "Qwen3": {},
    "Mistral": {"sliding_window": 16},
    "Gemma": {},
    "Phi3": {"partial_rotary_factor": 0.5},
    "GPT2": {"bos_token_id": 0},
}


def build(name, layers, width=64, heads=4, kv_heads=2, dtype=torch.float32, **settings):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    if name != "GPT2":
        sizes |= {"num_key_value_heads": kv_heads, "head_dim": width // heads, "intermediate_size": 2 * width}
    config = getattr(transformers, f"{name}Config")(**sizes, **MODELS[name], pad_token_id=0, eos_token_id=0, **settings)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def filled_cache(model, prompt):
    cache = transformers.StaticCache(model.config, max_cache_len=ROOM)
    model(prompt.to(model.device), cache=cache)
    return cache


@torch.no_grad()
def assert_a_token_is_one_replay(model, dynamic, batch=1):
    prompt, *tokens = torch.randint(VOCABULARY, (batch, PROMPT + 5)).split([PROMPT, *[1] * 5], 1)
    cache = filled_cache(model, prompt)
    wanted = [model(token, cache=cache).logits for token in tokens]

    cache = filled_cache(model.to("npu"), prompt)
    # Fused attention reads only the positions that are filled, so what lies behind them cannot reach the logits.
    for layer in cache.layers if model.config._attn_implementation == "sdpa" else ():
        layer.keys[:, :, PROMPT:] = layer.values[:, :, PROMPT:] = torch.nan
    compiled = torch.compile(model, backend="npu_inductor", fullgraph=True, dynamic=dynamic)
    with npu_inductor.record() as report:
        for token, logits in zip(tokens, wanted):
            token, before = token.contiguous().to("npu"), emulator.counters()
            got = compiled(token, cache=cache).logits
            counts = emulator.counters() - before
            torch.testing.assert_close(got.cpu(), logits, rtol=1e-4, atol=1e-5)
    assert (counts.graph_replays, counts.host_syncs, counts.cpu_round_trips) == (1, 0, 0), counts
    assert not report.fallbacks, str(report)


@pytest.mark.parametrize("dynamic", [None, pytest.param(True, marks=slow)])
def test_a_token_is_one_replay_on_every_stack(stack, dynamic):
    assert_a_token_is_one_replay(build("Qwen3", 1), dynamic)


@slow
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("name", ["Llama", "Qwen2"])
def test_other_dense_models_on_every_stack(name, stack, dynamic):
    assert_a_token_is_one_replay(build(name, 2), dynamic)


@slow
@pytest.mark.parametrize("name", ["Mistral", "Gemma", "Phi3", "GPT2"])
def test_other_decoders(name):
    assert_a_token_is_one_replay(build(name, 2), None)


@slow
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_batch_under_dynamic_shapes(attention):
    assert_a_token_is_one_replay(build("Qwen3", 2, attn_implementation=attention), True, batch=3)


@torch.no_grad()
def dry_run(name, layers, target, room):
    """Reports a token of a model with a real one's heads, whose cache is on the device or stays on the CPU."""
    model = build(name, layers, width=1024, heads=8, dtype=torch.bfloat16).to("npu" if target == "ascend" else "cpu")
    cache = transformers.StaticCache(model.config, max_cache_len=room)
    cache.early_initialization(1, 8 if name == "GPT2" else 2, 128, model.dtype, model.device)
    token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    report = npu_inductor.explain(model, token, cache=cache, options={"dry_run": True, "target": target})
    held = [*model.parameters(), *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))]
    return report, sum(tensor.nbytes for tensor in held)


LAYERS = [(name, target) for name in MODELS for target in ("ascend", "cuda")]


@pytest.mark.parametrize(
    ("name", "target"), [pytest.param(*case, marks=[slow] * (case != ("Qwen3", "ascend"))) for case in LAYERS]
)
def test_a_layer_is_nine_launches_that_move_little_but_weights_and_cache(name, target):
    (one, _), (two, held) = (dry_run(name, layers, target, room=4096) for layers in (1, 2))
    assert two.launches_after - one.launches_after <= 9, str(two)
    assert two.estimate.compiled.bytes <= 1.1 * held
