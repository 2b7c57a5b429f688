"""Text generation as one graph: the prompt, then a loop with a static cache, sampling and a stop token.

The model is a tiny Llama with random weights, so nothing is downloaded. It needs `pip install transformers`.
"""

import tempfile

import torch
import transformers
from torch import nn

import npu_inductor


class Generator(nn.Module):
    def __init__(self, model: transformers.LlamaForCausalLM, stop: int, temperature: float = 0.8) -> None:
        super().__init__()
        self.model, self.stop, self.temperature = model, stop, temperature

    def sample(self, ids: torch.Tensor, cache: transformers.StaticCache, draw: torch.Tensor) -> torch.Tensor:
        """Picks the next token by a uniform draw. With the draws as an input, every backend samples the same text."""
        logits = self.model(ids, cache=cache, logits_to_keep=1).logits[:, -1]
        below = (logits / self.temperature).softmax(-1).cumsum(-1)[:, :-1] < draw
        return below.sum(-1, keepdim=True)

    def forward(self, prompt: torch.Tensor, draws: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns a token for each draw, padded with the stop token, and how many were sampled."""
        cache = transformers.StaticCache(self.model.config, max_cache_len=prompt.shape[1] + len(draws))
        token = self.sample(prompt, cache, draws[0])
        text, length = prompt.new_full((1, len(draws)), self.stop), prompt.new_ones(1)
        text[:, :1] = token
        while length < len(draws) and token != self.stop:
            token = self.sample(token, cache, draws[length])
            text[:, length] = token
            length = length + 1
        return text, length


def tiny_llama(layers: int = 1) -> transformers.LlamaForCausalLM:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=layers, initializer_range=0.2, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


@torch.no_grad()
def main() -> None:
    npu_inductor.register()
    torch.manual_seed(0)
    device = "npu" if hasattr(torch, "npu") and torch.npu.is_available() else "cpu"
    generator = Generator(tiny_llama(), stop=7).to(device)
    calls = [(torch.randint(3, 32, (1, 4)).to(device), torch.rand(24).to(device)) for _ in range(3)]
    converted = npu_inductor.autograph(generator)
    fast = torch.compile(converted, backend="npu", fullgraph=True)
    with npu_inductor.record() as report:
        for call in calls:
            text, length = fast(*call)
            torch.testing.assert_close((text, length), generator(*call))
            print(f"as in eager, on {device}:", *text[0, : int(length)].tolist())
    print(report)

    with tempfile.TemporaryDirectory() as folder:
        served = npu_inductor.load(npu_inductor.export(converted, calls[0], f"{folder}/generator.npuz"))
        for call in calls:
            torch.testing.assert_close(served(*call), generator(*call))
    print("The artifact gives eager's results too.")


if __name__ == "__main__":
    main()
