"""transformers' `generate` and `Trainer` use this backend on an npu."""

from support import recipes


def test_generate():
    recipes.check_generate("npu")


def test_trainer(tmp_path):
    recipes.check_trainer("npu", tmp_path)
