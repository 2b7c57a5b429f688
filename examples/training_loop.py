"""Trains a classifier with its forward and backward compiled, beside an eager twin that must learn the same.

It uses an Ascend device if there is one, and otherwise the CPU.
"""

import copy
from collections.abc import Callable

import torch
from torch import nn

import npu_inductor

STEPS = 60


def loss_of(model: nn.Module, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(x), labels)


def train(loss_function: Callable[..., torch.Tensor], model: nn.Module, *batch: torch.Tensor) -> torch.Tensor:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = loss_function(model, *batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def main() -> None:
    npu_inductor.register()
    torch.manual_seed(0)
    device = "npu" if hasattr(torch, "npu") and torch.npu.is_available() else "cpu"
    x = torch.randn(256, 16)
    batch = x.to(device), (x @ torch.randn(16, 4)).argmax(1).to(device)
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 4)).to(device)

    eager = train(loss_of, copy.deepcopy(model), *batch)
    with npu_inductor.record() as report:  # it holds the backward too
        compiled = train(torch.compile(loss_of, backend="npu", fullgraph=True), model, *batch)

    for step in range(0, STEPS, 10):
        print(f"step {step:2}: loss {compiled[step]:.5f} compiled, {eager[step]:.5f} eager")
    torch.testing.assert_close(compiled, eager, rtol=1e-4, atol=1e-5)
    print(report)


if __name__ == "__main__":
    main()
