"""Python's numbers in converted control flow stay on the device: as tests, as indices, and as state."""

import pytest
import torch
from support.device_checks import compile_it, same, spent

from npu_inductor import autograph, emulator


def counter_as_index(x):
    weights, rows = torch.linspace(0.5, 1, 120, device=x.device).view(3, 40), x.new_zeros(40, 3)
    for i in range(40):
        x = x * weights[:, i]
        rows[i // 2 - 1] += x
        if i % 4 == 3 and x.norm() < 1e-3:
            break
    return rows


def tensor_as_index(x):
    count, columns = x.new_zeros((), dtype=torch.int64), x.new_zeros(3, 40)
    while x.norm().item() > 1e-3:
        x = x * 0.6 + columns[0, count - 1] * 0.1
        columns[:, count] = x
        count += 1
    return columns


def bools_from_tensors(x):
    while True:
        previous, x = x, x * 0.5
        if torch.allclose(x, previous, atol=1e-4) or (x > 1e3).any().item() == 1:
            return x


def float_as_state(x):
    error = float("inf")
    while error > 1e-4:
        error = (x * 0.5).norm().item()
        x = x * 0.5 if x.sum() > 0 else x / error
        x = x.abs()
    return x * error


@pytest.mark.parametrize("function", [counter_as_index, tensor_as_index, bools_from_tensors, float_as_state])
@pytest.mark.parametrize(
    "release", ["2.10.0.post4", *(pytest.param(release, marks=pytest.mark.slow) for release in ("2.9.0", "2.14.0"))]
)
def test_a_loop_takes_at_most_one_sync_in_eight_trips(function, release):
    emulator.install(torch_npu=release)
    compiled, x = compile_it(autograph(function)), torch.tensor([1.0, -2.0, 30.0])
    for scale in (1, 1, 1, 0.01, 9):
        got, cost = spent(compiled, (x * scale).npu())
        same(got, function(x * scale))
    assert cost.host_syncs <= 3  # of more than 16 trips


def test_a_bad_counter_raises():
    def overruns(x):
        for i in range((x > 0).sum() + 1):
            x = x + x[i]
        return x

    compiled = compile_it(autograph(overruns))
    same(compiled(torch.tensor([1.0, -2.0]).npu()), overruns(torch.tensor([1.0, -2.0])))
    with pytest.raises((IndexError, RuntimeError), match="out of range"):
        for _ in range(2):  # a device reports it late
            compiled(torch.ones(2).npu()).cpu()


def test_a_float_is_compared_as_python_would():
    def compares(x):
        value = x.sum().item()
        tests = [value < 0.1, value <= 0.1, 0.7 < value, 0.7 >= value, value == 0.1, abs(value) != 0.5, value < 1e300]  # noqa: SIM300
        return torch.stack([x + 1 if test else x for test in tests])

    compiled = compile_it(autograph(compares))
    near = torch.tensor([0.1, 0.7])
    for x in (*near, *near.nextafter(near * 0), *near.nextafter(near * 2), *torch.tensor([-0.5, torch.nan, torch.inf])):
        got, cost = spent(compiled, x[None].npu())
        same(got, compares(x[None]))
    assert cost.host_syncs == 0
