"""Weights that are tensor subclasses compile, and export as their plain tensors."""

import subprocess
import sys

import pytest
import torch
from support import harness
from torch.testing._internal.two_tensor import TwoTensor

import npu_inductor


def quantised(name):
    ao = pytest.importorskip("torchao.quantization", exc_type=ImportError)
    configs = {
        "int8": lambda: ao.Int8WeightOnlyConfig(),
        "int8 groups": lambda: ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)),
        "int8 by int8": lambda: ao.Int8DynamicActivationInt8WeightConfig(),
        "intx": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        "int4": lambda: pytest.importorskip("torchao.prototype.quantization.int4").PrototypeInt4WeightOnlyConfig(128),
    }
    model = torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.ReLU()).bfloat16()
    ao.quantize_(model, configs[name]())
    return model


@pytest.mark.parametrize(
    "name",
    ["int8", *(pytest.param(name, marks=pytest.mark.slow) for name in ("int8 groups", "int8 by int8", "intx", "int4"))],
)
@torch.no_grad()
def test_torchao(name, tmp_path):
    model, x = quantised(name), torch.randn(3, 512).bfloat16()
    harness.check(model, x, atol=1e-5, rtol=2**-6)
    path = npu_inductor.export(
        model, x, tmp_path / "model.npuz", dynamic_shapes=[{0: torch.export.Dim("rows", max=64)}]
    )
    assert path.stat().st_size < 512 * 1024 * (0.5 if name == "int4" else 1) + 300_000
    for rows in (x, x[:1]):
        torch.testing.assert_close(npu_inductor.load(path)(rows), model(rows))


@pytest.mark.slow
def test_the_artifact_needs_no_torchao(tmp_path):
    path = npu_inductor.export(quantised("intx"), torch.ones(1, 512).bfloat16(), tmp_path / "model.npuz")
    code = f"import sys; sys.modules['torchao'] = None; import npu_inductor, torch; npu_inductor.load({str(path)!r})"
    subprocess.run([sys.executable, "-c", f"{code}(torch.ones(1, 512).bfloat16())"], check=True)


def test_a_subclass_that_only_dispatches(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("pair", TwoTensor(torch.randn(4), torch.randn(4)))

        def forward(self, x):
            both = self.pair * x
            return both.a - both.b

    model, x = Model(), torch.randn(4)
    path = npu_inductor.export(model, x, tmp_path / "model.npuz", options={"target": "cuda"})
    torch.testing.assert_close(npu_inductor.load(path)(x), model(x))
