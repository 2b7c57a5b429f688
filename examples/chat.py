"""Chats with a small pretrained model, whose decode step is compiled.

python examples/chat.py "Why is the sky blue?"    # with no question it asks for them, until an empty line
python examples/chat.py --int8 "And the sea?"     # half the memory, and faster
python examples/chat.py --emulator                # a tiny twin with random weights, on the emulated npu
"""

import argparse
import sys
import time
from collections.abc import Iterator

import torch
import transformers
from torch import nn

import npu_inductor
from npu_inductor import emulator

ROOM = 2048  # positions in the cache. A token costs only those that are filled.


class Int8Linear(nn.Module):
    """Keeps a weight as int8, with a scale for each output. Compiled, it is never dequantised to memory."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach()
        scale = (weight.abs().amax(1) / 127).clamp_min(torch.finfo(weight.dtype).tiny)
        self.weight = nn.Buffer((weight.float() / scale[:, None]).round().clamp(-127, 127).to(torch.int8))
        self.scale, self.bias = nn.Buffer(scale), linear.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = nn.functional.linear(x, self.weight.to(x.dtype)) * self.scale
        return y if self.bias is None else y + self.bias


def quantise(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear):
            model.set_submodule(name, Int8Linear(module))


def compile_decoding(model: transformers.PreTrainedModel) -> None:
    """Has `generate` compile each step after the prompt. Unless told, transformers skips that on an npu or a CPU."""
    model.generation_config.compile_config = transformers.CompileConfig(backend="npu_inductor", fullgraph=True)
    model.generation_config.compile_config._compile_all_devices = True


def asked() -> Iterator[str]:
    while print("> ", end="", flush=True) or (line := sys.stdin.readline().strip()):
        yield line


def chat(name: str, int8: bool, questions: Iterator[str], limit: int) -> None:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    except OSError as error:
        sys.exit(f"{name} could not be loaded: {error}")
    if int8:
        quantise(model)
    compile_decoding(model)
    cache, messages = transformers.StaticCache(model.config, max_cache_len=ROOM), []
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    for question in questions:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        if (length := prompt["input_ids"].shape[1]) + limit > ROOM:
            sys.exit(f"The cache has room for {ROOM} tokens, but the chat has {length} and may get {limit} more.")
        cache.reset()
        start = time.perf_counter()
        answer = model.generate(**prompt, cache=cache, max_new_tokens=limit, streamer=streamer)[0, length:]
        note = ", with compiling" if len(messages) == 1 else ""
        print(f"({len(answer)} tokens in {time.perf_counter() - start:.1f} s{note})")
        messages.append({"role": "assistant", "content": tokenizer.decode(answer, skip_special_tokens=True)})


def count_on_the_emulator(int8: bool) -> None:
    emulator.install()
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().npu()
    if int8:
        quantise(model)
    tokens = torch.randint(64, (5, 1, 1)).npu()
    print(f"A token on the emulated npu (counts, not a card's times):\n{'':<10}launches  replays  host syncs")
    logits = []
    for name, step in (("eager", model), ("compiled", torch.compile(model, backend="npu_inductor", fullgraph=True))):
        cache = transformers.StaticCache(config, max_cache_len=16)
        model(tokens[0], cache=cache)
        for token in tokens[1:]:  # the first compiles, and the second captures
            before = emulator.counters()
            result = step(token, cache=cache).logits
            spent = emulator.counters() - before
        logits.append(result.cpu())
        print(f"{name:<10}{spent.kernel_launches:>8}{spent.graph_replays:>9}{spent.host_syncs:>12}")
    torch.testing.assert_close(*logits, rtol=0.02, atol=0.01)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", nargs="*")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub's name, or a folder")
    parser.add_argument("--int8", action="store_true", help="quantise the weights of the linear layers")
    parser.add_argument("--emulator", action="store_true")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    args = parser.parse_args()
    with npu_inductor.record() as report:
        if args.emulator:
            count_on_the_emulator(args.int8)
        else:
            chat(args.model, args.int8, iter(args.questions) if args.questions else asked(), args.max_new_tokens)
    print(f"Compiled graphs: {len(report.plans)}. Eager ops in them: {len(report.fallbacks)}.")


if __name__ == "__main__":
    main()
