"""A GPU's tiles and warps: where they start, and how the launcher chooses among a few."""

import pytest
import torch
from support.kernel_cases import randn
from support.triton_checks import run
from triton.backends.compiler import GPUTarget

import npu_inductor
from npu_inductor import plan as plans
from npu_inductor.codegen.triton import tuning
from npu_inductor.runtime.triton import compiler, cuda
from npu_inductor.runtime.triton.launcher import Launcher


def add_norm(x, y, weight):
    return torch.rms_norm(x + y, weight.shape, weight)


def test_a_row_that_fits_the_registers_is_read_once_in_wide_loads():
    (kernel,) = run(add_norm, (randn(70, 5120), randn(70, 5120), randn(5120)), target="cuda")[0].kernels
    assert kernel.source.count("tl.load") == 3
    options = {**cuda.OPTIONS, "num_warps": kernel.constants[cuda.WARPS]}
    specification = kernel.source, kernel.name, kernel.signature, kernel.constants
    compiled, _ = compiler.build(*specification, options, range(4), GPUTarget("cuda", 90, 32))
    assert "ld.global.v4" in compiled.asm["ptx"] and "ld.global.b32" not in compiled.asm["ptx"]


def test_a_dynamic_row_is_looped_only_where_it_is_too_long():
    calls = [(randn(rows, length),) for rows, length in [(70, 5000), (3, 9000), (5, 30)]]
    plan, _ = run(lambda x: x.softmax(1), *calls, target="cuda", dynamic=True)
    assert [kernel.source.count("tl.load") for kernel in plan.kernels] == [1]


def test_a_kernel_that_takes_less_than_its_launch_is_not_timed():
    (kernel,) = run(lambda x: x * 2, (randn(9000),), target="cuda")[0].kernels
    assert kernel.constants == {"TILE0": 1024, cuda.WARPS: 4} and not kernel.candidates


@pytest.mark.parametrize(("length", "tile"), [(140 * 1024, 256), (290 * 1024, 256), (310 * 1024, 512), (1 << 22, 1024)])
def test_a_tile_is_halved_where_the_last_round_would_leave_cores_idle(length, tile):
    options = {"target": "cuda", "dry_run": True}
    (plan,) = npu_inductor.explain(lambda x: x * 2, torch.empty(length, device="meta"), options=options).plans
    assert plan.kernels[0].constants["TILE0"] == tile


@pytest.mark.skipif(torch.cuda.is_available(), reason="it stands in for a GPU's timer, on CPU tensors")
@pytest.mark.parametrize("function", [lambda x: x * 2, lambda x: x.softmax(1), lambda x: x.t().contiguous()])
def test_each_candidate_is_right_and_the_fastest_is_cached(function, monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "_WORTH_TIMING", 0)
    x = randn(20, 330)
    plan, _ = run(function, (x,), target="cuda")
    (spec,), out, built, build = plan.kernels, function(x), [], Launcher.build
    times = list(range(1 + len(spec.candidates), 0, -1))

    def timed(self, launch):
        out.zero_()
        launch()
        torch.testing.assert_close(out, function(x))
        return times.pop(0)

    monkeypatch.setenv("NPU_INDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Launcher, "time", timed)
    monkeypatch.setattr(Launcher, "device_name", lambda self: "a GPU")
    monkeypatch.setattr(Launcher, "build", lambda *args: built.append(args[2]) or build(*args))
    for _ in range(2):
        launcher = Launcher(plan)
        launcher.tunes = True
        launcher.bind(next(step for step in plan.steps if isinstance(step, plans.Launch)))(x, out)
    assert not times and built == [spec.constants, *spec.candidates, spec.constants, spec.candidates[-1]]
    assert len({constants[cuda.WARPS] for constants in built}) > 1
