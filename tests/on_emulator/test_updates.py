"""Updates in place under device graphs, where an input that is only partly written must keep the rest."""

import pytest
import torch
from support.harness import assert_same

from npu_inductor import emulator


def writes_a_slice(x, v):
    x[2:4] = v


def writes_on_one_side(x, v):
    sides = (lambda x: x.slice_scatter(v @ x[:4].clone(), 0, 2, 4), lambda x: x.clone())
    x.copy_(torch.cond(v.sum() > 0, *sides, (x,)))


@pytest.mark.parametrize("function", [writes_a_slice, pytest.param(writes_on_one_side, marks=pytest.mark.slow)])
def test_what_is_not_written_stays(function, stack):
    compiled = torch.compile(function, backend="npu_inductor", options={"graphs": True}, fullgraph=True)
    for sign in (1, -1, 1, -1):
        x, v = torch.randn(8, 4), sign * torch.rand(2, 4)
        there = x.to("npu")
        compiled(there, v.to("npu"))
        function(x, v)
        assert_same(there.cpu(), x)


OPTIMIZERS = {
    "AdamW": lambda p: torch.optim.AdamW(p, lr=0.1, foreach=False),
    "AdamW, foreach": lambda p: torch.optim.AdamW(p, lr=0.1, foreach=True),
    "AdamW, counting on the device": lambda p: torch.optim.AdamW(p, lr=0.1, capturable=p[0].is_npu),
    "SGD": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, foreach=False),
    "SGD, foreach": lambda p: torch.optim.SGD(p, lr=0.1, weight_decay=0.1, foreach=True),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "AdamW, foreach")) for name in OPTIMIZERS]
)
def test_an_optimizer_step_is_a_few_launches(name):
    values = [torch.randn(shape) for shape in [(70, 90), (70,), (1,), *((3 + k, 5) for k in range(7))]]
    ours, theirs = ([value.to(device, copy=True).requires_grad_() for value in values] for device in ("npu", "cpu"))
    step = torch.compile(OPTIMIZERS[name](ours).step, backend="npu_inductor")
    eager = OPTIMIZERS[name](theirs)
    for _ in range(4):
        for mine, other in zip(ours, theirs):
            other.grad = torch.randn_like(other)
            mine.grad = other.grad.to("npu")
        before = emulator.counters()
        step()
        counts = emulator.counters() - before
        eager.step()
    assert_same([value.detach().cpu() for value in ours], [value.detach() for value in theirs], rtol=1e-4, atol=1e-5)
    assert 0 < counts.kernel_launches + counts.uploads <= 3 and not counts.host_syncs, counts


def test_a_state_of_dynamic_size_is_replayed_at_every_position():
    def step(state, x, position):
        for _ in range(4):
            x = (x @ state.T).softmax(1) @ state + position
        state[0] += x[0] / position
        return x

    compiled = torch.compile(step, backend="npu_inductor", dynamic=True, fullgraph=True)
    state, x = torch.randn(7, 5) / 9, torch.randn(7, 5)
    there, sent = state.to("npu"), x.to("npu")
    for position in range(2, 7):
        before = emulator.counters()
        got = compiled(there, sent, position)
        counts = emulator.counters() - before
        assert_same(got.cpu(), step(state, x, position), rtol=1e-4, atol=1e-4)
    assert (counts.graph_replays, counts.host_syncs) == (1, 0)
