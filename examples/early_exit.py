"""An early-exit classifier: it skips its deeper stages when an earlier head is already sure.

Run it with `python examples/early_exit.py`. It uses an Ascend device if there is one, and otherwise the CPU.
"""

import tempfile

import torch
from torch import nn

import npu_inductor


class GatedBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, value = self.up(self.norm(x)).chunk(2, dim=-1)
        return x + self.down(nn.functional.silu(gate) * value)


class EarlyExit(nn.Module):
    """Each stage has a head. The batch leaves at the first head that is sure of all its rows."""

    def __init__(self, width: int = 64, classes: int = 10, stages: int = 3, threshold: float = 0.6) -> None:
        super().__init__()
        self.threshold = threshold
        self.stages = nn.ModuleList(GatedBlock(width) for _ in range(stages))
        self.heads = nn.ModuleList(nn.Linear(width, classes) for _ in range(stages))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for stage, head in zip(self.stages, self.heads):
            x = stage(x)
            probabilities: torch.Tensor = head(x).softmax(dim=-1)
            if probabilities.amax(dim=-1).min() > self.threshold:
                break
        return probabilities


def example_inputs(model: EarlyExit, batch: int = 4) -> dict[str, torch.Tensor]:
    """One batch that points straight at a class of the first head, and one of faint noise."""
    direction = model.heads[0].weight.detach()[:1]
    return {"easy": (40 * direction).repeat(batch, 1), "hard": 0.1 * torch.randn_like(direction.repeat(batch, 1))}


@torch.no_grad()
def main() -> None:
    npu_inductor.register()
    torch.manual_seed(0)
    device = "npu" if hasattr(torch, "npu") and torch.npu.is_available() else "cpu"
    model = EarlyExit().eval().to(device)
    fast = torch.compile(npu_inductor.autograph(model), backend="npu", fullgraph=True)
    with npu_inductor.record() as report:
        for name, x in example_inputs(model).items():
            probabilities = fast(x)
            torch.testing.assert_close(probabilities, model(x))
            print(f"{name} batch on {device}: confidence {probabilities.amax(dim=-1).min():.2f}, as in eager")
    print(report)

    with tempfile.TemporaryDirectory() as folder:
        served = npu_inductor.load(npu_inductor.export(npu_inductor.autograph(model), (x,), f"{folder}/model.npuz"))
        for x in example_inputs(model).values():
            torch.testing.assert_close(served(x), model(x))
    print("The artifact gives eager's results too.")


if __name__ == "__main__":
    main()
