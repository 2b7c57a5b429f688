"""A backward writes over the saved tensors that nobody else can see, and over no others."""

import pytest
import torch
import torch.nn.functional as F
from support.harness import check

from npu_inductor import plan
from npu_inductor.runtime import executor


def loss(x, weight, bias, labels):
    return F.cross_entropy(F.linear(x, weight, bias), labels)


def arguments():
    return *(torch.randn(shape, requires_grad=True) for shape in ((300, 8), (500, 8), (500,))), torch.randint(
        500, (300,)
    )


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_logits_and_their_gradient_share_one_tensor(dynamic):
    plans = check(loss, *arguments(), backward=True, dynamic=dynamic, rtol=1e-4, atol=1e-5).plans
    logits = next(given for given in plans[1].inputs if given and given.name in plans[1].mutated)
    made = [[step for step in each.steps if isinstance(step, plan.Tensor)] for each in plans]
    assert sum(step.shape == logits.shape for step in made[1]) == 0
    assert any(logits.name in step.names for step in plans[1].steps if isinstance(step, plan.Free))
    assert dynamic or sum(step.shape == logits.shape for step in made[0]) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_only_a_tensor_that_may_be_seen_again_is_copied(dynamic, monkeypatch):
    copied, take_over = [], executor._take_over

    def noting(args, positions):
        before = [args[k].data_ptr() for k in positions]
        take_over(args, positions)
        copied.append(before != [args[k].data_ptr() for k in positions])

    monkeypatch.setattr(executor, "_take_over", noting)
    torch._dynamo.reset()
    fast, args = torch.compile(loss, backend="npu_inductor", dynamic=dynamic), arguments()
    wanted = torch.autograd.grad(loss(*args), args[:3])

    def copies(result, **options):
        torch.testing.assert_close(torch.autograd.grad(result, args[:3], **options), wanted)
        return copied[-1]

    assert [copies(fast(*args)) for _ in range(3)] == [False] * 3
    result = fast(*args)
    assert [copies(result, retain_graph=True), copies(result, retain_graph=True), copies(result)] == [True, True, False]

    def leaves_intact(hold):
        held = []

        def pack(tensor):
            held.append((hold(tensor), tensor.detach().clone()))
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            result = fast(*args)
        return copies(result) and all(torch.equal(torch.as_tensor(seen), value) for seen, value in held)

    assert all(map(leaves_intact, (lambda t: t, torch.Tensor.detach, lambda t: t.detach().numpy())))


def test_an_activation_is_freed_before_its_gradient_is_made():
    args = torch.randn(600, 8), torch.randn(512, 8), torch.randn(8, 512)
    _, backward = check(
        lambda x, v, w: F.linear(F.gelu(F.linear(x, v)), w), *args, backward=True, atol=1e-2, rtol=1e-3
    ).plans
    held = {given.name for given in backward.inputs if given and given.shape == (600, 512)}
    counts = [len(held)]
    for step in backward.steps:
        if isinstance(step, plan.Tensor) and step.shape == (600, 512):
            held.add(step.name)
        held.difference_update(step.names if isinstance(step, plan.Free) else ())
        counts.append(len(held))
    assert max(counts) == counts[0] == 2
