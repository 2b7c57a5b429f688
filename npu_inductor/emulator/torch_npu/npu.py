"""Serves as `torch.npu` and `torch_npu.npu`."""

# ruff: noqa: F401, F811 (what is imported is part of the module)

import os
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from npu_inductor.emulator.device import machine, shim
from npu_inductor.emulator.device.generators import default_generator
from npu_inductor.emulator.device.graphs import NPUGraph, graph, graph_pool_handle, is_current_stream_capturing
from npu_inductor.emulator.device.streams import (
    DeviceLike,
    Event,
    Stream,
    current_device,
    current_stream,
    default_stream,
    device,
    device_count,
    device_of,
    index_of,
    set_device,
    set_stream,
    stream,
    synchronize,
)

# Scripts set this before they cast to a blocked format. Here such a cast always blocks, and nothing else does.
config = SimpleNamespace(allow_internal_format=False)


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def init() -> None:
    """Does nothing, since the emulator is ready once it is installed."""


_lazy_init = init


def _is_in_bad_fork() -> bool:
    return False


def set_compile_mode(jit_compile: bool = False) -> None:
    """Does nothing, since the emulator has one operator library where the vendor has two."""


# The card.


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    total_memory: int
    cube_core_num: int
    vector_core_num: int


def get_device_name(device_name: DeviceLike = None) -> str:
    index_of(device_name)
    return machine.current().soc


def get_device_properties(device_name: DeviceLike = None) -> DeviceProperties:
    cores = machine.current().cores
    host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return DeviceProperties(get_device_name(device_name), host_memory, cores.cube_cores, cores.vector_cores)


def get_device_limit(device: DeviceLike = None) -> dict[str, int]:
    properties = get_device_properties(device)
    return {"cube_core_num": properties.cube_core_num, "vector_core_num": properties.vector_core_num}


def get_cann_version(module: str = "CANN") -> str:
    return machine.current().cann_version if module == "CANN" else ""


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    return module == "CANN" and machine.current().has_cann(version)


# Memory.


def memory_allocated(device: DeviceLike = None) -> int:
    return shim.library().npu_allocated(index_of(device))


def memory_reserved(device: DeviceLike = None) -> int:
    """Counts tensors and the pools of graphs, as a card does once its cache has been emptied."""
    return memory_allocated(device) + shim.library().npu_pooled(index_of(device))


def max_memory_allocated(device: DeviceLike = None) -> int:
    return shim.library().npu_peak(index_of(device))


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    shim.library().npu_reset_peak(index_of(device))


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    total = get_device_properties(device).total_memory
    return total - memory_allocated(device), total


def empty_cache() -> None:
    """Does nothing, since freed memory is kept only while a graph might still use its address."""


# Random state.


def manual_seed(seed: int) -> None:
    default_generator(current_device()).manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for index in range(device_count()):
        default_generator(index).manual_seed(int(seed))


def seed() -> None:
    default_generator(current_device()).seed()


def seed_all() -> None:
    manual_seed_all(default_generator(0).seed())


def initial_seed() -> int:
    return default_generator(current_device()).initial_seed()


def get_rng_state(device: DeviceLike = "npu") -> torch.Tensor:
    return default_generator(index_of(device)).get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = "npu") -> None:
    default_generator(index_of(device)).set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: list[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def __getattr__(name: str) -> tuple[torch.Generator, ...]:
    if name == "default_generators":
        return tuple(default_generator(index) for index in range(device_count()))
    raise AttributeError(f"The emulator's torch.npu has no attribute {name!r}")


# Mixed precision.


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def is_bf16_supported(including_emulation: bool = False) -> bool:
    return True
