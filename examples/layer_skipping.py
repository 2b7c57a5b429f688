"""A transformer that skips layers: before each one, a small router decides whether the batch needs it."""

import tempfile

import torch
from torch import nn

import npu_inductor


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.router = heads, nn.Linear(width, 1, bias=False)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.router(x.mean(dim=1)).mean() < 0:
            return x
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


def transformer(width: int = 64, heads: int = 4, layers: int = 3) -> nn.Sequential:
    return nn.Sequential(*(Layer(width, heads) for _ in range(layers))).eval()


@torch.no_grad()
def main() -> None:
    npu_inductor.register()
    torch.manual_seed(0)
    device = "npu" if hasattr(torch, "npu") and torch.npu.is_available() else "cpu"
    model, x = transformer().to(device), torch.randn(2, 16, 64).to(device)
    converted = npu_inductor.autograph(model)
    fast = torch.compile(converted, backend="npu", fullgraph=True)
    with npu_inductor.record() as report:
        for batch in (x, -x):  # the first router sends them different ways
            torch.testing.assert_close(fast(batch), model(batch), rtol=1e-4, atol=1e-4)
    print(f"Two batches on {device}: as in eager\n{report}")

    with tempfile.TemporaryDirectory() as folder:
        served = npu_inductor.load(npu_inductor.export(converted, (x,), f"{folder}/model.npuz"))
        for batch in (x, -x):
            torch.testing.assert_close(served(batch), model(batch), rtol=1e-4, atol=1e-4)
    print("The artifact gives eager's results too.")


if __name__ == "__main__":
    main()
