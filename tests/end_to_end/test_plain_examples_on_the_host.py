"""On the host, each example in plain Python is one native call."""

import pytest
import torch
from support import plain_examples
from torch.testing import assert_close

import npu_inductor
from npu_inductor import plan as plans


def work(report):
    """Lists the steps that are no allocations."""
    steps = plans.all_steps(step for plan in report.plans for step in plan.steps)
    return [getattr(step, "op", type(step).__name__) for step in steps if type(step) not in (plans.Tensor, plans.Free)]


@pytest.mark.parametrize("name", plain_examples.NAMES)
@torch.no_grad()
def test_an_example_is_one_native_call(name):
    example = plain_examples.MAKERS[name]("cpu")
    compiled = torch.compile(npu_inductor.autograph(example.function), backend="npu_inductor", fullgraph=True)
    with npu_inductor.record() as report:
        for call in example.calls:
            assert_close(compiled(*call), example.function(*call), rtol=1e-4, atol=1e-4)
    assert work(report) == ["Native", *["Assign"] * (name == "solver")]  # that returns its steps as a Python number


def test_a_loop_that_samples_is_one_native_call_after_one_draw():
    def sample(weights, counts):
        token = counts[:1] * 0
        while counts.sum() < 2000:
            token = torch.multinomial(weights, 1)
            counts = counts.index_add(0, token, torch.ones_like(token))
        return counts

    weights = torch.tensor([0.1, 0.0, 0.6, 0.3])
    compiled = torch.compile(npu_inductor.autograph(sample), backend="npu_inductor", fullgraph=True)
    with npu_inductor.record() as report:
        first, second = (compiled(weights, torch.zeros(4, dtype=int)) for _ in range(2))
    assert work(report) == ["aten.empty.memory_format", "aten.random_.default", "Native"]
    assert_close(first / 2000, weights, rtol=0, atol=0.05)
    assert not torch.equal(first, second)
