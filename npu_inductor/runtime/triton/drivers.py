"""The drivers that build and launch Triton kernels, by the type of device that the tensors are on."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from npu_inductor.errors import DeviceError
from npu_inductor.plan import Kernel, Plan
from npu_inductor.runtime.triton import ascend, compiler, cuda


def _allocator(device: torch.device) -> cuda.Allocator:
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


class Driver(NamedTuple):
    build: Callable[[Plan, Kernel, Mapping[str, int]], compiler.Runner]  # may raise `BufferOverflow`
    to_plain: Callable[[torch.Tensor], torch.Tensor] | None = None  # converts a blocked storage format, if it has any
    is_timed: bool = True  # whether a kernel's time there is worth tuning
    allocator: Callable[[torch.device], cuda.Allocator] = _allocator


def _interpret(plan: Plan, kernel: Kernel, constants: Mapping[str, int]) -> compiler.Runner:
    compiler.import_triton()  # explains how to install what the next line needs
    from npu_inductor.runtime.triton import interpreter

    return interpreter.build(kernel.source, kernel.name, kernel.signature, constants, interpreter.DIALECTS[plan.target])


def _build_for_npu(plan: Plan, kernel: Kernel, constants: Mapping[str, int]) -> compiler.Runner:
    return ascend.build(kernel.source, kernel.name, kernel.signature, constants, torch.device(plan.device))


def _build_for_gpu(plan: Plan, kernel: Kernel, constants: Mapping[str, int]) -> compiler.Runner:
    elements = math.prod(kernel.tile) * math.prod(constants.values()) // math.prod(kernel.constants.values())
    return cuda.build(
        kernel.source, kernel.name, kernel.signature, constants, torch.device(plan.device).index, elements
    )


_DRIVERS = {
    "cpu": Driver(_interpret, is_timed=False),
    "npu": Driver(_build_for_npu, ascend.to_plain),
    "cuda": Driver(_build_for_gpu, allocator=cuda.allocator),
}


def driver_for(device: torch.device) -> Driver:
    if device.type not in _DRIVERS:
        raise DeviceError(f"Triton kernels cannot run on {device.type} tensors, only on {', '.join(_DRIVERS)}.")
    return _DRIVERS[device.type]
