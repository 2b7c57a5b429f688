"""A graph network: messages are gathered along edges, scaled, and reduced at their nodes, in one kernel.

Graphs of any size share one compiled program. It uses an Ascend device if there is one, and otherwise the CPU.
"""

import torch
from torch import nn

import npu_inductor


class MessagePassing(nn.Module):
    def __init__(self, width: int, reduce: str) -> None:
        super().__init__()
        self.reduce = reduce
        self.update, self.norm = nn.Linear(width, width), nn.LayerNorm(width)

    def forward(self, x: torch.Tensor, edges: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        messages = x[edges[0]] * weights[:, None]
        receivers = edges[1, :, None].expand_as(messages)
        received = torch.zeros_like(x).scatter_reduce(0, receivers, messages, self.reduce, include_self=False)
        return self.norm(x + self.update(received).relu())


class GraphNetwork(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.layers = nn.ModuleList(MessagePassing(width, reduce) for reduce in ("mean", "amax"))

    def forward(self, x: torch.Tensor, edges: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x, edges, weights)
        return x


@torch.no_grad()
def main() -> None:
    npu_inductor.register()
    torch.manual_seed(0)
    device = "npu" if hasattr(torch, "npu") and torch.npu.is_available() else "cpu"
    model = GraphNetwork().to(device)
    # Before CANN 9.2.0, scatter_reduce is left to eager unless this option asks for a kernel.
    fast = torch.compile(model, backend="npu", fullgraph=True, dynamic=True, options={"scatter": "kernel"})
    with npu_inductor.record() as report:
        for nodes, edges in ((100, 700), (345, 2001)):
            graph = torch.randn(nodes, 32), torch.randint(nodes, (2, edges)), torch.rand(edges)
            graph = tuple(part.to(device) for part in graph)
            torch.testing.assert_close(fast(*graph), model(*graph))
            print(f"{nodes} nodes and {edges} edges on {device}: as in eager")
    print(report)


if __name__ == "__main__":
    main()
