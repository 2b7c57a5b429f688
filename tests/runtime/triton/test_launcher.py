"""What the launcher does about a device's compiler, and kernels that no small program can reach."""

import dataclasses
import json
import mmap

import pytest
import torch
from support.kernel_cases import randn
from support.triton_checks import assert_compiles_for_sm90, assert_vendor_accepts, run

from npu_inductor import plan as plans
from npu_inductor.cache import store
from npu_inductor.codegen.triton.emitter import TritonEmitter
from npu_inductor.codegen.triton.passes import PASSES
from npu_inductor.errors import BufferOverflow, DeviceError
from npu_inductor.ir import sizes
from npu_inductor.ir.buffers import Buffer
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.values import Access, Load, Position, Reduce, cast
from npu_inductor.options import Options
from npu_inductor.passes import Context
from npu_inductor.runtime.executor import Executable
from npu_inductor.runtime.triton.launcher import Launcher
from npu_inductor.targets import ascend, cuda

CPU = torch.device("cpu")


@pytest.fixture
def builds(monkeypatch):
    """The kernels that are built. A test's `fits` plays the device's compiler."""

    class Builds(list):
        fits = staticmethod(lambda spec, constants: True)

    def build(self, spec, constants):
        if not seen.fits(spec, constants):
            raise BufferOverflow("ub overflow")
        seen.append((spec, constants))
        return original(self, spec, constants)

    seen, original = Builds(), Launcher.build
    monkeypatch.setattr(Launcher, "build", build)
    return seen


def test_an_overflow_is_retried_with_smaller_tiles(builds):
    builds.fits = lambda spec, constants: constants["TILE0"] <= 1000
    plan, _ = run(lambda x: x + 1, (randn(100_001),))
    assert plan.kernels[0].constants["TILE0"] > 1000 >= builds[0][1]["TILE0"] > 400


def test_a_whole_row_that_overflows_is_looped_over(builds):
    builds.fits = lambda spec, constants: bool(constants) and "for start" in spec.source
    plan, _ = run(lambda x: x.softmax(-1), (randn(3, 4800),))
    assert [spec for spec, _ in builds] == list(plan.alternatives)


def test_an_overflow_at_every_size_is_raised(builds):
    builds.fits = lambda spec, constants: False
    with pytest.raises(BufferOverflow):
        run(lambda x: x + 1, (randn(100_001),))


def test_tiles_are_timed_once_outside_a_capture_and_never_in_place(builds, monkeypatch, tmp_path):
    pure, _ = run(lambda x: x * 2, (randn(100_001),))
    in_place, _ = run(lambda x: x.mul_(2).sum(), (randn(100, 1000).round(),))
    monkeypatch.setenv("NPU_INDUCTOR_CACHE_DIR", str(tmp_path))
    times, capturing = [3.0, 1.0, 2.0], True
    monkeypatch.setattr(Launcher, "time", lambda self, launch: launch() or times.pop(0))
    monkeypatch.setattr(Launcher, "is_capturing", lambda self: capturing)
    monkeypatch.setattr(Launcher, "device_name", lambda self: "a device")

    def on_hardware():
        launcher = Launcher(pure)
        launcher.tunes = True
        return launcher.bind(next(step for step in pure.steps if isinstance(step, plans.Launch)))

    x, out, launch = randn(100_001), torch.empty(100_001), on_hardware()
    launch(x, out)
    assert len(times) == 3
    capturing = False
    for again in (launch, launch, on_hardware()):
        again(x, out.zero_())
        assert not times and torch.equal(out, x * 2)
    assert builds[-1][1] == pure.kernels[0].candidates[0]
    assert not in_place.kernels[0].candidates

    (choice,) = (tmp_path / "tiles").iterdir()
    choice.write_bytes(choice.read_bytes()[:-1])
    times += [1.0, 2.0, 3.0]
    on_hardware()(x, out)
    assert not times, "a damaged choice is made again"

    choice.unlink()
    times += [1.0, 0.99, 0.995]
    on_hardware()(x, out)
    assert json.loads(store.read("tiles", choice.name)) == pure.kernels[0].constants, (
        "noise does not unseat the first tile"
    )


def test_a_device_with_no_driver_is_an_error():
    plan, _ = run(lambda x: x + 1, (randn(9),))
    with pytest.raises(DeviceError, match="cannot run on xpu tensors"):
        Launcher(dataclasses.replace(plan, device="xpu:0"))


def function_of(kernel, inputs, target):
    program, emitter = Program((), (), (kernel,), ()), TritonEmitter(target)
    for each in PASSES:
        program = each.run(program, Context(target, Options()))
    steps = tuple(emitter.emit(program.steps, frozenset()))
    variables = tuple(plans.Variable(name) for name in inputs)
    plan = plans.Plan(target.name, "cpu", variables, (), (), steps, (), **emitter.finish())
    (assert_compiles_for_sm90 if target.name == "cuda" else lambda plan: assert_vendor_accepts([plan]))(plan)
    return Executable(plan, {}).function()


@pytest.mark.parametrize("describe", [ascend.describe, cuda.describe])
@pytest.mark.parametrize("dynamic", [False, True])
def test_addresses_and_positions_past_32_bits(describe, dynamic):
    far = 2**31 + 7
    stride = sizes.Symbol("stride", lower=1, hint=64) if dynamic else far
    source, out = Buffer("x", torch.int8, (3, 40), (stride, 1), CPU), Buffer("out", torch.int64, (3, 40), (40, 1), CPU)
    index = Index(source.strides)
    loaded = Load(Access(source, source.dtype, index))
    value = Position(index) + cast(loaded, torch.int64)
    kernel = Kernel((3, 40), 2, (Store(Access(out, out.dtype, Index(out.strides)), value),))
    function = function_of(kernel, ["x", "out", "stride"], describe(CPU))
    # Pages that are never touched take no memory.
    memory = torch.frombuffer(mmap.mmap(-1, 2 * far + 40), dtype=torch.int8)
    for step in (64, far) if dynamic else (far,):
        x, result = memory.as_strided((3, 40), (step, 1)).random_(), torch.empty(3, 40, dtype=torch.int64)
        function(x, result, step)
        assert torch.equal(result, torch.arange(3)[:, None] * step + torch.arange(40) + x)


@pytest.mark.parametrize("describe", [ascend.describe, cuda.describe])
@pytest.mark.parametrize("length", [50, 100_003])
def test_a_predicated_kernel_writes_nothing_when_it_is_skipped(describe, length):
    layouts = {"flag": (torch.bool, 1), "x": (torch.float32, length), "out": (torch.float32, 1)}
    flag, x, out = (Buffer(name, dtype, (size,), (1,), CPU) for name, (dtype, size) in layouts.items())
    total = Reduce("add", Load(Access(x, x.dtype, Index((1,)))))
    when = Load(Access(flag, flag.dtype, Index((0,))))
    kernel = Kernel((length,), 0, (Store(Access(out, out.dtype, Index((0,))), total),), when=when)
    function = function_of(kernel, layouts, describe(CPU))
    for taken, expected in ((False, -1), (True, length)):
        result = torch.full((1,), -1.0)
        function(torch.tensor([taken]), torch.ones(length), result)
        assert result.item() == expected
