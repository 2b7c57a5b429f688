"""The instruction set is the one that the CPU offers this process, whatever /proc/cpuinfo says."""

import pytest
import torch

from npu_inductor.runtime import torch_internals
from npu_inductor.runtime.host import toolchain

HASWELL = {"avx2": True, "fma3": True, "f16c": True, "bmi2": True, "avx512_f": False, "num_sockets": 1}
SKYLAKE = HASWELL | dict.fromkeys(("avx512_f", "avx512_dq", "avx512_bw", "avx512_vl"), True)


@pytest.fixture(autouse=True)
def uncached(monkeypatch):
    monkeypatch.setattr(toolchain, "cpu_features", toolchain.cpu_features.__wrapped__)
    monkeypatch.delenv("NPU_INDUCTOR_ISA", raising=False)


@pytest.mark.parametrize(
    "offered, isa",
    [({}, "sse2"), (HASWELL, "avx2"), (SKYLAKE, "avx512"), (SKYLAKE | {"avx512_bf16": True}, "avx512_bf16")],
)
def test_the_cpu_decides(offered, isa, monkeypatch):
    monkeypatch.setattr(toolchain.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: offered, raising=False)
    assert toolchain.best_isa() == isa


def test_an_older_torch_finds_the_same(monkeypatch):
    isa, features = toolchain.best_isa(), toolchain.cpu_features()
    answers = {query: torch_internals.cpu_has(query) for query in toolchain._OLDER_QUERIES}
    monkeypatch.setattr(torch_internals, "cpu_has", answers.get)
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    assert toolchain.best_isa() == isa
    assert toolchain.cpu_features() <= features
