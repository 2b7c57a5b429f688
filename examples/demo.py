"""Compiles a pretrained model and a branching model, and holds each against eager, in results and in time."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from early_exit import EarlyExit, example_inputs

import npu_inductor
from npu_inductor.errors import ToolchainError

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The compiler fuses small operations into one kernel.",
    "Merging tiny ops into a single loop makes the program faster.",
    "We had soup and fresh bread for lunch.",
    "A branch on the data needs no trip to the host.",
]


class Embedder(torch.nn.Module):
    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        tokens = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def median_times(functions: list[Callable[..., Any]], args: tuple[Any, ...], seconds: float = 1.5) -> list[float]:
    """The functions take turns, so that a busy machine slows them alike."""
    samples: list[list[float]] = [[] for _ in functions]
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(samples[0]) < 5:
        for function, times in zip(functions, samples):
            start = time.perf_counter()
            function(*args)
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in samples]


def compare(model: torch.nn.Module, cases: dict[str, tuple[Any, ...]]) -> Callable[..., Any]:
    fast = torch.compile(npu_inductor.autograph(model), backend="npu", fullgraph=True, options={"freezing": True})
    print("compiling...", end=" ", flush=True)
    start = time.perf_counter()
    with npu_inductor.record() as report:
        fast(*next(iter(cases.values())))
    print(f"{time.perf_counter() - start:.1f} s\n{report}\n")
    for name, args in cases.items():
        got, wanted = fast(*args), model(*args)
        torch.testing.assert_close(got, wanted)
        eager, ours = median_times([model, fast], args)
        print(
            f"{name}: largest error {(got - wanted).abs().max():.1e}, eager {eager * 1e3:.3f} ms, "
            f"compiled {ours * 1e3:.3f} ms ({eager / ours:.2f}x)"
        )
    return fast


def pretrained() -> None:
    print(f"== {MODEL} ==")
    try:
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = Embedder(transformers.AutoModel.from_pretrained(MODEL)).eval()
    except ImportError:
        print("Skipped: it needs `pip install transformers`.")
        return
    except OSError as error:
        print(f"Skipped: it could not be downloaded. Is there no network?\n({str(error).splitlines()[0]})")
        return
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    args = batch["input_ids"], batch["attention_mask"]
    embeddings = compare(model, {f"{len(SENTENCES)} sentences": args})(*args)
    print(f"\nsimilarity to {SENTENCES[0]!r}:")
    for sentence, similarity in zip(SENTENCES[1:], embeddings[1:] @ embeddings[0]):
        print(f"  {similarity:5.2f}  {sentence}")


def branching() -> None:
    print("\n== An early-exit classifier, in plain Python ==")
    model = EarlyExit().eval()
    inputs = example_inputs(model)
    compare(model, {f"{name} batch": (x,) for name, x in inputs.items()})

    print("\n== One of its kernels for Ascend (run here in Triton's interpreter) ==")
    try:
        report = npu_inductor.explain(npu_inductor.autograph(model), inputs["easy"], options={"target": "ascend"})
    except ToolchainError as error:
        print(error)
        return
    print(next(kernel.source for kernel in report.kernels if any("softmax" in op for op in kernel.ops)))


if __name__ == "__main__":
    npu_inductor.register()
    torch.manual_seed(0)
    with torch.no_grad():
        pretrained()
        branching()
