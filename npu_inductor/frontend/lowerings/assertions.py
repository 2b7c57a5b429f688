"""Lowers an assertion on a tensor to a check in a kernel, so that the host does not wait for it."""

import torch

from npu_inductor.frontend.lower.builder import Builder
from npu_inductor.frontend.lowerings.registry import lowering
from npu_inductor.ir.buffers import View
from npu_inductor.ir.values import Assertion, Checked, Const


@lowering("_assert_async")
def assert_async(b: Builder, passed: View, message: str = "") -> None:
    fault = Assertion(message or f"an assertion failed in {b.origin.text}", False)
    with b.loop(passed.shape) as at:
        holds = at.read(passed, torch.bool)
        at.store(b.new(torch.bool, passed.shape), Checked(holds, holds, Const(False, torch.bool), fault))
