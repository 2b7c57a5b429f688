"""Compiles and launches a Triton kernel on an NVIDIA GPU."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from npu_inductor.runtime import triton_module

# Contracting a product and a sum, or flushing subnormals, would give other results than eager's.
OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}


def build(
    source: str, name: str, signature: Mapping[str, str], constants: Mapping[str, Any], device: torch.device
) -> triton_module.Runner:
    """A function that launches the kernel on the device's current stream."""

    @functools.cache
    def compiled(aligned: tuple[int, ...]) -> tuple[Any, tuple[Any, ...]]:
        return triton_module.build(source, name, signature, constants, OPTIONS, aligned)

    pointers = [position for position, kind in enumerate(signature.values()) if kind.startswith("*")]

    def launch(programs: int, args: Sequence[Any]) -> None:
        # Triton makes vector loads only from pointers that it knows to be aligned.
        aligned = tuple(position for position in pointers if args[position].data_ptr() % 16 == 0)
        with torch.cuda.device(device):
            kernel, tail = compiled(aligned)
            kernel[programs, 1, 1](*args, *tail)

    return launch
