"""A GPU's library gets its convolutions channels last, and the kernels between them keep to that."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import npu_inductor


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
        self.depthwise, self.last = nn.Conv2d(4, 4, 3, padding=1, groups=4, bias=False), nn.Conv2d(4, 6, 1)
        self.stem[1].running_mean.normal_()

    def forward(self, x):
        x = self.stem(x)
        return self.last((self.depthwise(x) + x).relu())


class Convolutions(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operands = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.convolution.default:
            self.operands.append(args[:3])
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(("freezing", "dynamic"), [(False, True), (True, False)])
@torch.no_grad()
def test_no_layout_changes_between_convolutions(freezing, dynamic):
    torch.compiler.reset()
    model, x = Block().eval(), torch.randn(2, 3, 6, 8)
    compiled = torch.compile(model, backend="npu", dynamic=dynamic, options={"target": "cuda", "freezing": freezing})
    with npu_inductor.record() as report, Convolutions() as seen:
        result = compiled(x)
    torch.testing.assert_close(result, model(x), check_stride=True)
    assert len(seen.operands) == 3
    for image, weight, bias in seen.operands:
        assert bias is None and all(t.is_contiguous(memory_format=torch.channels_last) for t in (image, weight))
    if freezing:
        assert len(report.kernels) <= 5 and not any("sqrt" in kernel.source for kernel in report.kernels)
