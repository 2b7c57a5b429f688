"""The check by the vendor's compiler can fail, in each of the ways that other tests rely on."""

import contextlib
import json

import pytest
from support.triton_checks import needs_vendor

from npu_inductor.codegen.triton.ascend import vendor_check
from npu_inductor.errors import ToolchainError
from npu_inductor.plan import Kernel
from npu_inductor.runtime.triton import ascend

SOURCE = """
import triton
import triton.language as tl

@triton.jit
def add(a, b, out, n, TILE: tl.constexpr):
    for tile in range(tl.program_id(0), n, tl.num_programs(0)):
        i = tile * TILE + tl.arange(0, TILE)
        tl.store(out + i, tl.load(a + ({index})) + tl.load(b + i))
"""


def add(tile, index="i", dtype="*fp32"):
    signature = {"a": dtype, "b": dtype, "out": dtype, "n": "i32"}
    return Kernel("add", SOURCE.format(index=index), (), signature=signature, constants={"TILE": tile})


@needs_vendor
def test_verdicts(tmp_path):
    kernels = [add(4096), add(16384), add(65536), add(64, "i * i"), add(64, dtype="*fp64"), add(64, "undefined")]
    good, single, huge, scattered, double, broken = vendor_check.check(kernels, cache=tmp_path)
    assert good == vendor_check.Verdict("add", None, 0, True, 4096 * 4 * 3 * 2)
    assert (single.error, single.double_buffered) == (None, False)
    assert "ub overflow" in huge.error
    assert scattered.scalar_accesses == 1
    assert double.error and "undefined" in broken.error


@needs_vendor
def test_acceptances_are_cached_by_the_code(tmp_path, monkeypatch):
    first = vendor_check.check([add(64)], cache=tmp_path)
    monkeypatch.setattr(vendor_check.subprocess, "run", None)
    assert vendor_check.check([add(64)], cache=tmp_path) == first
    with pytest.raises(TypeError):
        vendor_check.check([add(64)], "Ascend910B4", cache=tmp_path)


def test_a_missing_environment_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv(vendor_check.VARIABLE, str(tmp_path / "python"))
    with pytest.raises(ToolchainError, match=vendor_check.VARIABLE):
        vendor_check.check([add(64)])


@needs_vendor
def test_a_crash_costs_only_its_own_verdict(tmp_path):
    crashing = Kernel("add", "import os; os._exit(3)", ())
    before, crashed, after = vendor_check.check([add(64), crashing, add(128)], cache=tmp_path)
    assert before.error is None and "crashed with status 3" in crashed.error and after.error is None
    assert len(list(tmp_path.iterdir())) == 2


@needs_vendor
@pytest.mark.parametrize(("crashes", "passes"), [(2, True), (9, False)])
def test_a_compiler_that_crashes_at_random_is_run_again(crashes, passes, tmp_path, monkeypatch):
    dump = "PLEASE submit a bug report to https://github.com/llvm/llvm-project/issues/ and include the crash backtrace."
    answers, builds = (iter([dump] * crashes + [None]) for _ in range(2))
    monkeypatch.setattr(vendor_check, "_ask", lambda *args: [json.dumps({"error": next(answers)})])
    assert (vendor_check.check([add(64)], cache=tmp_path)[0].error is None) == passes

    def build(*args):
        if error := next(builds):
            raise RuntimeError(error)

    monkeypatch.setattr(ascend.compiler, "build", build)
    with contextlib.nullcontext() if passes else pytest.raises(ToolchainError, match="did not compile add"):
        ascend._compile("", "add", {}, {})
