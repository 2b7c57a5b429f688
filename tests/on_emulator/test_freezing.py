"""Freezing on a device: an artifact folds its weights, and a compiled function sees every update."""

import copy

import torch
from torch import nn

import npu_inductor


def normed():
    model = nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.ReLU()).eval()
    model[1].running_var.uniform_(1, 2)
    return model, copy.deepcopy(model).npu(), torch.randn(1, 2, 3, 3)


@torch.no_grad()
def test_a_write_through_data_is_seen():
    eager, model, x = normed()
    compiled = torch.compile(model, backend="npu_inductor", options={"freezing": True})
    for _ in range(3):
        torch.testing.assert_close(compiled(x.npu()).cpu(), eager(x))
        for each in (eager, model):
            each[1].running_var.data.mul_(2)


@torch.no_grad()
def test_an_artifact_folds_batch_norm(tmp_path):
    eager, model, x = normed()
    npu_inductor.export(model, (x.npu(),), tmp_path / "model.npuz")
    loaded = npu_inductor.load(tmp_path / "model.npuz")
    torch.testing.assert_close(loaded(x.npu()).cpu(), eager(x))
    assert ["sqrt" in kernel.source for kernel in loaded.plan.kernels] == [False]
