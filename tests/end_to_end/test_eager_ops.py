"""Custom ops and other higher-order ops run eagerly, in order, between compiled neighbours."""

import pytest
import torch
from support.harness import check

import npu_inductor

SEEN = []


@torch.library.custom_op("eager_ops::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return (x**3).t().contiguous().t()  # not the strides that its fake promises


@torch.library.custom_op("eager_ops::bump", mutates_args=("x",))
def bump(x: torch.Tensor, by: torch.Tensor) -> None:
    x.add_(by)


@torch.library.custom_op("eager_ops::note", mutates_args=())
def note(x: torch.Tensor) -> None:
    SEEN.append(x.sum().item())


cube.register_fake(lambda x: x.new_empty(x.shape))
cube.register_autograd(
    lambda ctx, grad: grad * 3 * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
note.register_fake(lambda x: None)
torch.fx.node.has_side_effect(torch.ops.eager_ops.note.default)


def test_a_pure_op_and_its_gradient():
    report = check(
        lambda x: cube(x + 1).flatten().sin(), torch.randn(3, 4), backward=True, fallbacks=["eager_ops.cube.default"]
    )
    assert report.kernels and "test_eager_ops.py" in report.fallbacks[0].location


def bumped(x, y):
    before, own = x * 2, y + 1
    bump(x[1:], y[:-1])
    bump(own.t(), x.t())
    return before, x + own


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_mutating_op(dynamic):
    check(bumped, torch.randn(3, 4), torch.randn(3, 4), dynamic=dynamic, fallbacks=["eager_ops.bump.default"] * 2)


@pytest.mark.parametrize("exported", [False, True])
def test_a_mutating_op_works_on_its_argument_and_on_no_copy(exported, tmp_path):
    def function(x, y):
        bump(x[1], y)
        return x * 2

    x, y = torch.ones(3, 4), torch.ones(4)
    with npu_inductor.record() as report:
        if exported:
            npu_inductor.export(function, (x.clone(), y), tmp_path / "bump.npuz")
        run = npu_inductor.load(tmp_path / "bump.npuz") if exported else torch.compile(function, backend="npu_inductor")
        result = run(x, y)
    assert (result[:, 0].tolist(), x[:, 0].tolist()) == ([2, 4, 2], [1, 2, 1])
    assert report.launches_after == 2, str(report)


def test_a_mutating_op_in_a_branch():
    def function(p, x):
        return torch.cond(p, lambda t: bumped(t + 1, t)[1], cube, (x,))

    x = torch.randn(3, 4)
    check(
        lambda p, x: function(p, x).flatten() + 1,
        torch.tensor(True),
        x,
        more=[(torch.tensor(False), x)],
        fallbacks=None,
    )


def test_effects_happen_once_and_in_order():
    def function(p, x):
        note(x)
        note(x)
        y = torch.cond(p, lambda t: (note(t * 3), t + 1)[1], lambda t: t - 1, (x,))
        (trips,) = torch.while_loop(lambda k: k < 2, lambda k: (note(k), k + 1)[1:], (torch.tensor(0),))
        note(y)
        return x + trips

    fast = torch.compile(function, backend="npu_inductor", fullgraph=True)
    fast(torch.tensor(True), torch.ones(2))  # tracing itself runs ops on constants
    for flag, wanted in ((True, [2, 2, 6, 0, 1, 4]), (False, [2, 2, 0, 1, 0])):
        SEEN.clear()
        fast(torch.tensor(flag), torch.ones(2))
        assert wanted == SEEN


def test_printing(capfd):
    def function(x):
        torch.ops.aten._print("first")
        y = x + 1
        torch.ops.aten._print("second")
        return y * 2

    assert torch.compile(function, backend="npu_inductor", fullgraph=True)(torch.ones(1)) == 4
    assert capfd.readouterr().out.split() == ["first", "second"]


def test_vmap_of_a_gradient():
    assert check(lambda x: torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(x), torch.randn(4, 5)).kernels
