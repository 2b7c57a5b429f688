"""What the rest of the compiler may ask of any target."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Target:
    name: str  # "host", "ascend" or "cuda"
    device: torch.device  # where the kernels' tensors live; the CPU when Triton's interpreter runs them
    has_fp64: bool = True
    # Fusion stops here, so that a kernel's live values fit the registers or the on-chip buffer.
    max_values: int = 400
    max_buffers: int = 48
    # Each further reduction in a chain is one more sweep over the row, which may compute all before it again.
    max_depth: int = 8
    # Whether an index may be computed from floats in the kernel that uses it.
    float_indices: bool = True

    def scatter_reduce_refusal(self) -> str | None:
        """Why `scatter_reduce` runs eagerly here by default, if it does."""
        return None
