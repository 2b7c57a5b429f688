"""Builds one decode step of a language model of transformers, with random weights and a static cache."""

from typing import TYPE_CHECKING

import torch

from benchmarks.workloads import Case

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

TOLERANCE = 1e-1  # of logits in bf16, after several layers


def llama(layers: int, width: int, **settings: object) -> "PreTrainedConfig":
    """Returns a Llama with heads of 128 features, of which four share their keys and values."""
    import transformers

    heads = {"num_attention_heads": width // 128, "num_key_value_heads": width // 512}
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": width * 11 // 4}
    return transformers.LlamaConfig(**sizes, **heads, **settings)


def build(config: "PreTrainedConfig") -> "PreTrainedModel":
    import transformers

    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


class Step(torch.nn.Module):
    """Decodes the next token, with a cache that starts with `filled` random positions."""

    def __init__(self, model: "PreTrainedModel", room: int, filled: int) -> None:
        super().__init__()
        import transformers

        config = model.config
        self.model, self.filled, self.cache = model, filled, transformers.StaticCache(config, max_cache_len=room)
        features = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.cache.early_initialization(1, config.num_key_value_heads, features, model.dtype, model.device)
        for tensor in self.cached():
            tensor[:, :, :filled].normal_()
        self.rewind()

    def cached(self) -> list[torch.Tensor]:
        return [tensor for layer in self.cache.layers for tensor in (layer.keys, layer.values)]

    def rewind(self) -> None:
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(self.filled)

    def forward(self, token: torch.Tensor) -> torch.Tensor:
        return self.model(token, cache=self.cache).logits


def case(config: "PreTrainedConfig", room: int, filled: int) -> Case:
    step = Step(build(config), room, filled)
    return Case(step, (torch.randint(config.vocab_size, (1, 1)),), tolerance=TOLERANCE, rewind=step.rewind)
