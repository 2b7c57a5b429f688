"""`flex_attention` on npu tensors. torch refuses those, so it comes by export, or as the op behind the function."""

import pytest
import torch
from support.device_checks import compile_it, same, spent, to_npu
from torch._higher_order_ops.flex_attention import flex_attention as flex_op
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import npu_inductor

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def window(b, h, i, j):
    return (i >= j) & (i - j < 12)


def operands():
    return torch.randn(1, 2, 32, 16), torch.randn(1, 1, 32, 16), torch.randn(1, 1, 32, 16), torch.rand(2)


def dense(q, k, v, slopes):
    i, j = torch.arange(32)[:, None], torch.arange(32)
    scores = q @ k.mT / 4 + slopes[:, None, None] * (j - i)
    return scores.masked_fill(~window(0, 0, i, j), -torch.inf).softmax(-1) @ v


def test_an_artifact_from_cpu_tensors_runs_on_the_device(tmp_path):
    mask = create_block_mask(window, None, None, 32, 32, "cpu", 16)

    def attend(q, k, v, slopes):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + slopes[h] * (j - i), mask, enable_gqa=True)

    args = operands()
    with pytest.raises(ValueError, match="only supported on"):
        attend(*to_npu(args))
    npu_inductor.export(attend, args, tmp_path / "flex.npuz", options={"target": "ascend"})
    same(npu_inductor.load(tmp_path / "flex.npuz", device="npu")(*to_npu(args)), dense(*args), **CLOSE)


@pytest.mark.slow
def test_training_replays_and_never_syncs():
    mask = create_block_mask(window, None, None, 32, 32, "cpu", 16).to("npu")

    def attend(q, k, v, slopes):
        return flex_op(q, k, v, lambda s, b, h, i, j: s + slopes[h] * (j - i), mask.as_tuple(), 0.25, {})[0]

    def step(function, args):
        out = function(*args)
        return out, torch.autograd.grad(out, args, out.detach())

    compiled = compile_it(attend, graphs=True, fallback="error")
    for _ in range(4):
        args = [x.requires_grad_() for x in operands()]
        got, cost = spent(step, compiled, to_npu(args))
        same(got, step(dense, args), rtol=1e-4, atol=1e-4)
    assert (cost.graph_replays, cost.host_syncs) == (2, 0)
