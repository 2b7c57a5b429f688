"""Runs plain Python control flow on the emulated npu, and counts what a call costs there, compiled and eager."""

from collections.abc import Callable, Iterator
from typing import Any

import conjugate_gradient
import torch
from early_exit import EarlyExit, example_inputs

import npu_inductor
from npu_inductor import emulator


def layer(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The README's example."""
    for _ in range(8):
        x = torch.nn.functional.gelu(x @ weight) / 4
        if x.softmax(-1).max() > 0.5:
            break
    return x


def measure(function: Callable[..., Any], args: tuple[torch.Tensor, ...]) -> tuple[Any, str]:
    for _ in range(2):  # the first call compiles, and the second captures
        function(*args)
    before = emulator.counters()
    result = function(*args)
    spent = emulator.counters() - before
    return result, f"{spent.kernel_launches:>10}{spent.graph_replays:>9}{spent.host_syncs:>12}"


def rows(title: str, function: Callable[..., Any], calls: dict[str, tuple[torch.Tensor, ...]]) -> Iterator[str]:
    fast = torch.compile(npu_inductor.autograph(function), backend="npu", fullgraph=True)
    yield f"\n{title:<32}{'launches':>10}{'replays':>9}{'host syncs':>12}"
    with npu_inductor.record() as report:
        for name, args in calls.items():
            (got, compiled), (wanted, eager) = measure(fast, args), measure(function, args)
            torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
            yield from (f"{name:<22}{'eager':<10}{eager}", f"{name:<22}{'compiled':<10}{compiled}")
    for kind, decided in (("branches", report.branches), ("loops", report.loops)):
        for strategy, reason in dict.fromkeys((each.strategy, each.reason) for each in decided):
            yield f"  {kind}: {strategy}, as {reason}"


@torch.no_grad()
def main() -> None:
    emulator.install(cann_version="9.1.0")
    npu_inductor.register()
    torch.manual_seed(0)
    print("Plain Python on the emulated npu, per call (counts, not a card's times).")
    print("A compiled call's launches are those inside its replays, and any copy of an input or a result.")

    model = EarlyExit().eval().npu()
    x, weight = torch.randn(32, 64).npu(), torch.randn(64, 64).npu()
    programs: list[tuple[str, Callable[..., Any], dict[str, tuple[torch.Tensor, ...]]]] = [
        ("The README's example", layer, {"faint": (x / 100, weight / 4)}),
        ("An early-exit classifier", model, {name: (batch,) for name, batch in example_inputs(model).items()}),
        ("A conjugate-gradient solver", conjugate_gradient.solve, {"64x64": conjugate_gradient.problem(device="npu")}),
    ]
    for program in programs:
        print(*rows(*program), sep="\n")


if __name__ == "__main__":
    main()
