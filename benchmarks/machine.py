"""Measures what this machine can do at best: the yardsticks for each workload's share of peak."""

import ctypes
import platform
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypedDict

import torch

from npu_inductor.codegen import templates
from npu_inductor.runtime.host import huge_pages, native, toolchain

_CHAINS, _TRIPS = 12, 5_000_000
_ARITHMETIC = f"""
using namespace npu;
extern "C" __attribute__((visibility("default"))) float spin(float seed) {{
  Vec<f32> sums[{_CHAINS}];
  NPU_UNROLL for (int k = 0; k < {_CHAINS}; ++k) sums[k] = splat(seed + k);
  for (int trip = 0; trip < {_TRIPS}; ++trip) {{
    NPU_UNROLL for (int k = 0; k < {_CHAINS}; ++k) sums[k] = multiply_add(sums[k], splat(seed), splat(seed));
  }}
  NPU_UNROLL for (int k = 1; k < {_CHAINS}; ++k) sums[0] = op_add(sums[0], sums[k]);
  return lane(sums[0], 0);
}}
"""


class Machine(TypedDict, total=False):
    cpu: str
    isa: str
    threads: int
    device: str
    torch: str
    flops: float
    bandwidth: float


def _best(work: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(once() for _ in range(7))


def describe(device: str = "cpu") -> Machine:
    return _describe_cpu() if device == "cpu" else _describe_card(device)


def _describe_card(device: str) -> Machine:
    module, data = torch.get_device_module(device), torch.randn(1 << 14, 1 << 14, device=device)
    square = data[:4096, :4096].contiguous()

    def seconds(work: Callable[[], object]) -> float:
        return _best(lambda: ([work() for _ in range(10)], module.synchronize())) / 10

    return {
        "device": module.get_device_name(),
        "torch": torch.__version__,
        "flops": 2 * len(square) ** 3 / seconds(lambda: square @ square),
        "bandwidth": 2 * data.nbytes / seconds(data.neg_),
    }


def _describe_cpu() -> Machine:
    isa, threads = toolchain.best_isa(), torch.get_num_threads()
    header = "".join(templates.library_file(name) for name in ("simd.h", "simd_ops.h"))
    spin = native.load(toolchain.build([header + _ARITHMETIC], isa)).spin
    with ThreadPoolExecutor(threads) as pool:
        seconds = _best(lambda: list(pool.map(spin, [ctypes.c_float(0.5)] * threads)))
    data = huge_pages.advise(torch.empty(1 << 27)).fill_(1)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return {
        "cpu": next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine()),
        "isa": isa,
        "threads": threads,
        "torch": torch.__version__,
        "flops": 2 * toolchain.ISAS[isa].lanes * _CHAINS * _TRIPS * threads / seconds,
        "bandwidth": 2 * data.nbytes / _best(data.neg_),
    }
