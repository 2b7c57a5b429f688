"""Builds one decode step of a language model of transformers, with random weights and a static cache."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from benchmarks import workloads
from benchmarks.workloads import Case, Workload

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

TOLERANCE = 1e-1  # of logits in bf16, after several layers
DECODE_WORKLOADS: list[Workload] = []
workload = functools.partial(workloads.workload, into=DECODE_WORKLOADS)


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


class Int8Linear(nn.Module):
    """Has a scale for each output, which follows the product, as in torchao."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.scale = nn.Buffer(weight.abs().amax(1) / 127)
        self.codes = nn.Buffer((weight.float() / self.scale[:, None]).round().clamp(-127, 127).to(torch.int8))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.codes.to(x.dtype)) * self.scale


class Int4Linear(nn.Module):
    """Has a scale and an offset for each group of inputs, and calls torch's int4 matmul."""

    GROUP = 64

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        groups = weight.float().unflatten(1, (-1, self.GROUP))
        low, high = groups.aminmax(dim=2, keepdim=True)
        scale = (high - low) / 15
        codes = ((groups - low) / scale).round().int().flatten(1)
        self.codes = nn.Buffer(torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1))
        self.factors = nn.Buffer(torch.cat([scale, low + 8 * scale], 2).transpose(0, 1).contiguous().to(weight.dtype))

    def forward(self, x: Tensor) -> Tensor:
        rows = torch.ops.aten._weight_int4pack_mm_for_cpu(x.flatten(0, -2), self.codes, self.GROUP, self.factors)
        return rows.unflatten(0, x.shape[:-1])


def case(
    config: "PreTrainedConfig", room: int, filled: int, quantised: Callable[[Tensor], nn.Module] | None = None
) -> Case:
    model = build(config)
    for name, module in list(model.named_modules()):
        if quantised and isinstance(module, nn.Linear):
            model.set_submodule(name, quantised(module.weight.detach()))
    step = Step(model, room, filled)
    # Of the table of embeddings a token reads one row, unless it is also the last layer's weight.
    read = [tensor for name, tensor in model.state_dict().items() if "embed_tokens" not in name]
    least = sum(tensor.nbytes for tensor in read) + sum(tensor.nbytes for tensor in step.cached()) * filled // room
    token = torch.randint(config.vocab_size, (1, 1))
    return Case(step, (token,), tolerance=TOLERANCE, rewind=step.rewind, weight_bytes=least)


def smollm2() -> "PreTrainedConfig":
    """Returns a Llama of the shape of SmolLM2-135M."""
    import transformers

    sizes = {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
    return transformers.LlamaConfig(**sizes, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)


@workload("decode", (64,))
def smollm2_bf16(filled: int) -> Case:
    return case(smollm2(), 4 * filled, filled)


@workload("decode", (64,))
def smollm2_int8(filled: int) -> Case:
    return case(smollm2(), 4 * filled, filled, Int8Linear)


@workload("decode", (64,))
def smollm2_int4(filled: int) -> Case:
    return case(smollm2(), 4 * filled, filled, Int4Linear)


@workload("decode", (4, 2048, 256))
def llama_bf16(layers: int, width: int, filled: int) -> Case:
    return case(llama(layers, width), 4 * filled, filled)
