"""What every Triton kernel that a test generates must pass: the vendor's compiler for Ascend, sm_90 for CUDA."""

import contextlib
import warnings

import pytest
import torch
from support import harness
from triton.backends.compiler import GPUTarget

from npu_inductor.codegen.triton.ascend import vendor_check
from npu_inductor.runtime.triton import compiler, cuda, launcher

needs_vendor = pytest.mark.skipif(vendor_check.find_python() is None, reason=vendor_check.HOW_TO_INSTALL)


@contextlib.contextmanager
def plans():
    """Collects each plan that is readied for launching, compiled just now or read from a cache."""
    found, original = [], launcher.Launcher.__init__

    def recording(self, plan):
        found.append(plan)
        original(self, plan)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launcher.Launcher, "__init__", recording)
        yield found


def verdicts(plan):
    # Kept with the vendor's environment, since tests move the user's cache and its verdicts depend on nothing else.
    cache = vendor_check.find_python().parents[1] / "verdicts"
    return vendor_check.check(plan.kernels + plan.alternatives, plan.soc, cache)


def may_be_single_buffered(kernel):
    """Tells whether a tile is one whole row of a reduction, which gives up double buffering rather than read twice."""
    is_one_row = not kernel.constants and all(step == 1 for _, step in kernel.grid)
    return is_one_row and any(call in kernel.source for call in ("tl.sum(", "tl.reduce("))


def assert_vendor_accepts(found):
    """Accepted, and with double buffering, which only a whole row may give up in order to be read once."""
    by_soc = {}
    for plan in found:
        if plan.target == "ascend":
            by_soc.setdefault(plan.soc, []).extend(plan.kernels + plan.alternatives)
    if by_soc and (python := vendor_check.find_python()) is None:
        warnings.warn(f"ASCEND KERNELS WERE NOT CHECKED. {vendor_check.HOW_TO_INSTALL}", stacklevel=1)
        return
    for soc, kernels in by_soc.items():
        for kernel, verdict in zip(kernels, vendor_check.check(kernels, soc, python.parents[1] / "verdicts")):
            assert verdict.error is None, f"{verdict.error}\n{kernel.source}"
            problem = f"no room for double buffering with {kernel.constants}\n{kernel.source}"
            assert verdict.double_buffered or may_be_single_buffered(kernel), problem


def assert_compiles_for_sm90(plan):
    for kernel in plan.kernels + plan.alternatives:
        specification = (kernel.source, kernel.name, kernel.signature, kernel.constants)
        options = {**cuda.OPTIONS, "num_warps": kernel.constants.get(cuda.WARPS, 4)}
        compiled, _ = compiler.build(*specification, options, target=GPUTarget("cuda", 90, 32))
        assert compiled.asm["cubin"]


def device_for(target):
    """Real hardware where there is some, and otherwise the CPU, where the interpreter runs the kernels."""
    name = {"ascend": "npu", "cuda": "cuda"}[target]
    return name if hasattr(torch, name) and getattr(torch, name).is_available() else "cpu"


def run(function, *calls, target="ascend", dynamic=False, options=None, **tolerances):
    """Compiles once, holds each call against eager on the CPU, and gives the one plan and the report."""
    torch._dynamo.reset()
    compiled = harness.compile_for(function, target, {"fallback": "error", **(options or {})}, dynamic)
    report = harness.compare(compiled, function, calls, sent_to=device_for(target), **tolerances)
    (plan,) = report.plans
    return plan, report
