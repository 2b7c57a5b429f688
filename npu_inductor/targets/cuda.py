"""An NVIDIA GPU, as the Triton emitter sees it. With CPU tensors its kernels run in Triton's interpreter."""

import torch

from npu_inductor.targets import costs
from npu_inductor.targets.triton import MatrixUnit, TritonTarget

_H100_MULTIPROCESSORS = 132
_PROGRAMS_PER_MULTIPROCESSOR = 128  # many times what it holds at once, so that the last wave is a small part
_WORDS = (torch.int32, torch.int64, torch.float32, torch.float64)


def describe(device: torch.device) -> TritonTarget:
    cores = _H100_MULTIPROCESSORS
    if device.type == "cuda":
        cores = torch.cuda.get_device_properties(device).multi_processor_count
    precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"  # Dynamo guards it
    return TritonTarget(
        "cuda",
        device,
        title="CUDA",
        costs=costs.measured(costs.CUDA, "cuda"),
        cores=cores,
        max_programs=cores * _PROGRAMS_PER_MULTIPROCESSOR,
        buffer_bytes=64 * 1024,  # a quarter of a multiprocessor's registers
        matmul_align_bytes=16,  # cuBLAS feeds its tensor cores by loads of this size
        matrix_unit=MatrixUnit(cores, cores * _PROGRAMS_PER_MULTIPROCESSOR, fp32_precision=precision),
        convolves_channels_last=True,  # cuDNN converts any other layout, there and back, at each call
        max_tile=4096,
        max_streaming_tile=1024,
        max_warps=32,
        programs_per_core=4,
        max_row=16384,
        row_bytes=200 * 1024,  # of 256 KiB of registers
        # Triton's NVIDIA backend lowers these, `/` and `tl.sqrt` to PTX's approximate instructions, or may do so.
        approximate_math=("exp", "exp2", "log", "log2", "sin", "cos", "erf"),
        approximate_division=True,
        # Triton makes a float minimum or maximum from integer atomics, and only for 32 and 64 bits.
        atomic_add_types=(*_WORDS, torch.float16, torch.bfloat16),
        atomic_min_max_types=_WORDS,
        atomic_ordering="relaxed",  # Triton's default is acquire-release, which a commutative update does not need
    )
