"""The examples in plain Python take no sync for a branch, and one in eight trips of a loop, on every stack."""

import pytest
import torch
from support import plain_examples
from support.device_checks import compile_it, same, spent

import npu_inductor
from npu_inductor import emulator


def check(name, wrap):
    example = plain_examples.MAKERS[name]("npu")
    function = wrap(npu_inductor.autograph(example.function), example.calls[0])
    for _ in range(2):  # one runs directly, and one captures
        function(*example.calls[0])
    for call in example.calls:
        got, cost = spent(function, *call)
        same(got, example.function(*call), rtol=1e-4, atol=1e-4)
        if example.loops:
            assert cost.host_syncs <= max(1, -(-int(got[1]) // 8))
        else:
            assert (cost.graph_replays, cost.host_syncs) == (1, 0)


@pytest.mark.parametrize("name", plain_examples.NAMES)
@pytest.mark.parametrize(
    "release", ["2.10.0.post4", *(pytest.param(release, marks=pytest.mark.slow) for release in ("2.9.0", "2.14.0"))]
)
@torch.no_grad()
def test_an_example_stays_on_the_device(name, release):
    emulator.install(torch_npu=release)
    check(name, lambda function, call: compile_it(function))


@pytest.mark.slow
@pytest.mark.parametrize("name", plain_examples.MAKERS)
@torch.no_grad()
def test_so_does_its_artifact(name, stack, tmp_path):
    check(name, lambda function, call: npu_inductor.load(npu_inductor.export(function, call, tmp_path / "a.npuz")))
