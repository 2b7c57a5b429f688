"""Kernels appear by name in torch.profiler, and nothing is called for that while it is off."""

import pytest
import torch
from torch._higher_order_ops.while_loop import while_loop

import npu_inductor
from npu_inductor.runtime import profiling


def function(x, index):
    _, y = while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y.softmax(0)), (torch.tensor(0), x))
    return torch.cond(y.sum() > 0, lambda: y.cumsum(0)[index], lambda: y.cumprod(0)[index], ())


@pytest.mark.parametrize("target", ["host", "ascend"])
def test_kernels_are_named(target, monkeypatch):
    spans, span = [], profiling.span
    monkeypatch.setattr(profiling, "span", lambda name: spans.append(name) or span(name))
    compiled = torch.compile(function, backend="npu_inductor", options={"target": target, "branches": "host"})
    x, index = torch.randn(64), torch.tensor([1, 2])
    with npu_inductor.record() as report:
        compiled(x, index)
    assert not spans

    with torch.profiler.profile() as profile:
        with pytest.raises(IndexError):
            compiled(x, index + 64)
        result = compiled(x, index)
    torch.testing.assert_close(result, function(x, index))
    names = {kernel.name for kernel in report.kernels}
    events = [event for event in profile.events() if event.name in names]
    assert [sum(word in event.name for event in events) for word in ("softmax", "cumsum", "cumprod")] == [6, 2, 0]
    assert all(event.cpu_time_total > 0 and getattr(event.cpu_parent, "name", "") not in names for event in events)

    spans.clear()
    compiled(x, index)
    assert not spans
