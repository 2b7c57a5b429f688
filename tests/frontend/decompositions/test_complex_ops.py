"""Complex arithmetic, as pairs of reals."""

import itertools
import math

import pytest
import torch
from support.harness import TARGETS, check
from torch import randn


def numbers(*shape, dtype=torch.complex64):
    return randn(shape, dtype=dtype)


def on_pairs(function):
    """The harness takes gradients of real tensors, so complex ones are made of those."""

    def wrapped(*pairs):
        return function(*map(torch.view_as_complex, pairs))

    return wrapped


CASES = {
    "arithmetic": lambda x, y: (x + y, x - y[0], x * y, x / y, -x, 1 / x, torch.add(x, y, alpha=2j)),
    "with reals": lambda x, y: (x * 2 + 1j, x * y.real, y.imag / x, 3 - x, x.real * 1j, x * torch.tensor(2 - 1j)),
    "to reals": lambda x, y: (x.abs(), x.angle(), x.real + y.imag, x == y, x != x),
    "from reals": lambda x, y: (torch.polar(x.real.abs(), y.imag), torch.complex(x.imag, y.real[0]), x.exp(), x.sgn()),
    "conjugates": lambda x, y: (x.conj() * y, x.conj_physical(), x.conj().conj() + 1, x.conj().real * 2),
    "moves": lambda x, y: (x.t() * 2, x[1:, ::2] + 1, x[torch.tensor([2, 0, 2])], torch.cat([x, y], 1), x.flip(0)),
    "stacks": lambda x, y: (torch.stack([x, y**2], -1), torch.cat([x, y]).zero_()),
    "sums": lambda x, y: ((x * y).sum(1), x.mean(), torch.where(x.real > 0, x, y), x.t().contiguous()),
}


@pytest.mark.parametrize(
    "target", ["interpreter", *(pytest.param(target, marks=pytest.mark.slow) for target in TARGETS)]
)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "conjugates")) for name in CASES]
)
def test_values_and_gradients(name, target):
    check(on_pairs(CASES[name]), randn(3, 4, 2), randn(3, 4, 2), target=target, backward=True, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_complex_inputs_and_results(target):
    def function(x, y):
        x.mul_(y)
        return (x.conj() / y).t(), x.abs(), (x + y).conj(), y.to(torch.complex64).imag

    check(function, numbers(3, 4), numbers(4, 3).t(), target=target, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_doubles_and_dynamic_sizes():
    calls = [(numbers(n, 5, dtype=torch.complex128), numbers(5)) for n in (3, 8)]
    check(lambda x, y: (x * y).sum(0) + y, *calls[0], more=calls[1:], dynamic=True, graphs=1, rtol=1e-9, atol=1e-9)


def test_edge_values():
    edges = [0.0, 1.0, -3e30, 1e-30, math.inf, math.nan]
    x = torch.tensor([complex(*pair) for pair in itertools.product(edges, edges)])
    divisors = torch.tensor([0, 2j, 1e30 + 2e30j, 1e-30 - 1e-30j])[:, None]
    check(lambda x, y: (x.abs(), torch.view_as_real(x / y)), x, divisors, target="interpreter")


def rotary(x, turns):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns[None, :, None]).flatten(3).type_as(x)


@pytest.mark.parametrize("target", TARGETS)
def test_rotary_is_one_kernel(target):
    x, angles = randn(2, 5, 3, 16).bfloat16(), randn(5, 8)
    check(rotary, x, torch.polar(torch.ones(5, 8), angles), target=target, launches=1)
    check(rotary, x, torch.polar(torch.ones(5, 8), angles), target=target, launches=2, backward=True)


@pytest.mark.slow
def test_parts_of_different_types_are_refused():
    torch._dynamo.reset()
    with pytest.raises(RuntimeError, match="xpected"):
        torch.compile(torch.complex, backend="npu_inductor")(randn(3), randn(3).double())


@pytest.mark.slow
def test_other_ops_run_eagerly_between_kernels():
    def function(x):
        return torch.fft.irfft(torch.fft.rfft(x) * 1j), (x * 1j).conj() @ (x.t() + 1j)

    check(function, randn(3, 8), backward=True, fallbacks=None)


@pytest.mark.slow
def test_a_conjugated_gradient_and_a_conjugated_input():
    x, y = numbers(6).requires_grad_(), numbers(6)
    torch._dynamo.reset()
    compiled = torch.compile(lambda x, y: x * y, backend="npu_inductor", options={"check_numerics": True})
    for other in (y, y.conj()):
        got, wanted = (torch.autograd.grad(f(x, other), x, y.conj()) for f in (compiled, torch.mul))
        torch.testing.assert_close(got, wanted)
