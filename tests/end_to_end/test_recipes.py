"""transformers' `generate` and `Trainer` use this backend on the CPU."""

import torch
from support import recipes


def test_generate():
    torch.compiler.reset()
    recipes.check_generate("cpu")


@torch.enable_grad()
def test_trainer(tmp_path):
    torch.compiler.reset()
    recipes.check_trainer("cpu", tmp_path)
