"""An NVIDIA GPU, as the Triton emitter sees it. With CPU tensors its kernels run in Triton's interpreter."""

import torch

from npu_inductor.targets.triton import TritonTarget

_H100_MULTIPROCESSORS = 132
_PROGRAMS_PER_MULTIPROCESSOR = 16


def describe(device: torch.device) -> TritonTarget:
    cores = _H100_MULTIPROCESSORS
    if device.type == "cuda":
        cores = torch.cuda.get_device_properties(device).multi_processor_count
    return TritonTarget(
        "cuda",
        device,
        cores=cores,
        max_programs=cores * _PROGRAMS_PER_MULTIPROCESSOR,
        buffer_bytes=64 * 1024,  # a quarter of a multiprocessor's registers
        max_tile=4096,
    )
