"""Runs the early-exit classifier on the emulated npu, and counts what a call costs there, compiled and eager."""

from collections.abc import Callable

import torch
from early_exit import EarlyExit, example_inputs

import npu_inductor
from npu_inductor import emulator


def measure(function: Callable[..., torch.Tensor], x: torch.Tensor) -> tuple[torch.Tensor, str]:
    for _ in range(2):  # the first call compiles, and the second captures
        function(x)
    before = emulator.counters()
    result = function(x)
    spent = emulator.counters() - before
    return result, f"{spent.kernel_launches:>10}{spent.graph_replays:>9}{spent.host_syncs:>12}"


@torch.no_grad()
def main() -> None:
    emulator.install(cann_version="9.1.0")
    npu_inductor.register()
    torch.manual_seed(0)
    model = EarlyExit().eval().npu()
    fast = torch.compile(npu_inductor.autograph(model), backend="npu", fullgraph=True)

    rows = []
    with npu_inductor.record() as report:
        for name, x in example_inputs(model).items():
            (got, compiled), (wanted, eager) = measure(fast, x), measure(model, x)
            torch.testing.assert_close(got.cpu(), wanted.cpu())
            rows += [f"{name:<7}{'eager':<10}{eager}", f"{name:<7}{'compiled':<10}{compiled}"]

    print("An early-exit classifier in plain Python, on the emulated npu, per call (counts, not a card's times):\n")
    print(f"{'batch':<17}{'launches':>10}{'replays':>9}{'host syncs':>12}", *rows, "", sep="\n")
    print("A compiled call's launches are those inside its one replay, and a copy of the input and of the result.")
    for branch in report.branches:
        print(f"branch at {branch.location}: {branch.strategy}, as {branch.reason}")


if __name__ == "__main__":
    main()
