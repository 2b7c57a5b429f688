"""An artifact of a mixture of experts needs nothing of the library that the model was written with."""

import subprocess
import sys

import pytest
import torch

import npu_inductor

transformers = pytest.importorskip("transformers")

RUN = """
import sys, torch, npu_inductor
sys.modules["transformers"] = None
run = npu_inductor.load(sys.argv[1])
for tokens, logits in torch.load(sys.argv[2]):
    torch.testing.assert_close(run(tokens), logits)
"""


class Logits(torch.nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.MixtralConfig(vocab_size=64, num_hidden_layers=1, **sizes)
        self.model = transformers.MixtralForCausalLM(config).eval()

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


@pytest.mark.slow
@pytest.mark.parametrize("target", ["host", "ascend"])
@torch.no_grad()
def test_it_runs_without_transformers(target, tmp_path):
    model, calls = Logits(), [torch.randint(64, (1, length)) for length in (5, 40)]
    shapes, options = ({1: torch.export.Dim("length", min=2, max=512)},), {"target": target, "fallback": "error"}
    npu_inductor.export(model, (calls[0],), tmp_path / "experts.npuz", shapes, options)
    torch.save([(tokens, model(tokens)) for tokens in calls], tmp_path / "calls.pt")
    subprocess.run([sys.executable, "-c", RUN, tmp_path / "experts.npuz", tmp_path / "calls.pt"], check=True)
