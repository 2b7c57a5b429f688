"""Exports a model with a branch, then serves it from another process that has neither its code nor a compiler.

python examples/export_and_serve.py
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import npu_inductor


def build(folder: Path) -> None:
    class Classifier(torch.nn.Module):
        """It runs its second stage only when the first is unsure."""

        def __init__(self) -> None:
            super().__init__()
            self.quick = torch.nn.Linear(16, 4)
            self.careful = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Linear(64, 4))

        def forward(self, features: torch.Tensor) -> dict[str, torch.Tensor]:
            guess = self.quick(features).softmax(-1)
            sure = guess.amax(-1).min() > 0.5
            scores = torch.cond(sure, lambda: guess.clone(), lambda: self.careful(features).softmax(-1))
            return {"scores": scores, "early": sure}

    torch.manual_seed(0)
    model = Classifier().eval()
    batch = torch.export.Dim("batch", min=1, max=256)
    npu_inductor.export(model, (torch.randn(8, 16),), folder / "classifier.npuz", {"features": {0: batch}})
    requests = [torch.randn(1, 16) * 50, torch.randn(100, 16)]
    with torch.no_grad():
        torch.save([(features, model(features)) for features in requests], folder / "requests.pt")


def serve(folder: Path) -> None:
    run = npu_inductor.load(folder / "classifier.npuz")
    for features, eager in torch.load(folder / "requests.pt"):
        answer = run(features)
        torch.testing.assert_close(answer, eager)
        print(f"a batch of {len(features)} matches eager, with early exit {bool(answer['early'])}")
    try:
        run(torch.randn(300, 16))
    except npu_inductor.Error as error:
        print("refused:", error)


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve(Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as name:
            build(Path(name))
            subprocess.run([sys.executable, __file__, "serve", name], env=os.environ | {"PATH": ""}, check=True)
