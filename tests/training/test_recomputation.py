"""What a backward computes again must be what the forward computed."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from support.harness import TARGETS, check, compile_for
from torch.utils.checkpoint import checkpoint

import npu_inductor


def attend(x):
    return F.scaled_dot_product_attention(x.sin(), x, x, is_causal=True).cos()


@pytest.mark.parametrize("target", TARGETS)
def test_checkpointed_attention_is_computed_again(target):
    def function(x):
        return checkpoint(attend, x, use_reentrant=False)

    forward, _ = check(function, torch.randn(1, 2, 8, 16), target=target, backward=True, rtol=1e-4, atol=1e-4).plans
    assert len(forward.outputs) == 2  # the result, and the input


@pytest.mark.parametrize("random", ["fused", "eager"])
@pytest.mark.parametrize("budget", [0.0, 0.3, 0.7])
def test_masks_are_the_forwards_under_a_memory_budget(budget, random):
    def layers(x, w):
        for _ in range(3):
            x = F.dropout(x @ w, 0.2) * torch.poisson(torch.full_like(x, 3))
        return x

    torch._dynamo.reset()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        x = torch.ones(64, 16, requires_grad=True)
        y = compile_for(layers, options={"random": random})(x, torch.eye(16, requires_grad=True))
        y.sum().backward()
    torch.testing.assert_close(x.grad, y)  # with ones and an identity, the gradient equals the result


SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, num_key_value_heads=1)),
    "bert, with dropout": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)),
}


def check_checkpointed_model(name, device):
    model = MODELS[name]().to(device).train()
    model.gradient_checkpointing_enable()
    for module in model.modules():  # The package kernels sets a context variable, which breaks a checkpoint's graph.
        if hasattr(module, "_kernel_funcs"):
            module.forward = type(module).forward.__wrapped__.__get__(module)
    tokens, outcomes = torch.randint(64, (2, 9)).to(device), []
    torch._dynamo.reset()
    with npu_inductor.record() as report:
        for function in (torch.compile(model, backend="npu_inductor", options={"random": "eager"}), model):
            torch.manual_seed(1)
            loss = function(input_ids=tokens, labels=tokens, use_cache=False).loss
            outcomes.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
    torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-4)
    assert len(report.plans) == 2, "a graph break would hide the checkpoints from the compiler"


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_checkpointed_transformer_has_eagers_gradients(name):
    check_checkpointed_model(name, "cpu")
