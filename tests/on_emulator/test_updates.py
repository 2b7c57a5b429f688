"""Updates in place under device graphs, where an input that is only partly written must keep the rest."""

import pytest
import torch
from support.harness import assert_same


def writes_a_slice(x, v):
    x[2:4] = v


def writes_on_one_side(x, v):
    sides = (lambda x: x.slice_scatter(v @ x[:4].clone(), 0, 2, 4), lambda x: x.clone())
    x.copy_(torch.cond(v.sum() > 0, *sides, (x,)))


@pytest.mark.parametrize("function", [writes_a_slice, writes_on_one_side])
def test_what_is_not_written_stays(function, stack):
    compiled = torch.compile(function, backend="npu_inductor", options={"graphs": True}, fullgraph=True)
    for sign in (1, -1, 1, -1):
        x, v = torch.randn(8, 4), sign * torch.rand(2, 4)
        there = x.to("npu")
        compiled(there, v.to("npu"))
        function(x, v)
        assert_same(there.cpu(), x)
