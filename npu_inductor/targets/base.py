"""What shared code may ask of any target. The defaults are an accelerator's."""

import enum
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from npu_inductor.targets.costs import ASCEND, Costs
from npu_inductor.targets.eager import EagerRules, rules_on


class Nodes(enum.Enum):
    """What is known of the runtime's conditional nodes."""

    UNTRIED = enum.auto()
    WORK = enum.auto()
    ABSENT = enum.auto()
    CAPTURE_REFUSED = enum.auto()


class FusedAttention(NamedTuple):
    """The op of a vendor's into which its device traces attention."""

    op: str
    results: int
    is_revised: bool  # It takes masks of any rank and rows that are masked whole, but no fp32 heads of odd sizes.


@dataclass(frozen=True)
class Target:
    name: str  # for reports and files only
    device: torch.device  # where the kernels' tensors live; the CPU when Triton's interpreter runs them
    language: Literal["cpp", "triton"] = "triton"
    costs: Costs = ASCEND
    cores: int = 1  # that a kernel is planned for; the host learns its threads only at the call
    has_fp64: bool = True
    # A launch costs more than the arithmetic of a small kernel, so it pays to trade work for fewer launches.
    launch_bound: bool = True
    has_device_graphs: bool = True
    nodes: Nodes = Nodes.UNTRIED
    has_while_nodes: bool = False  # they are tried with the others
    has_routines: bool = False  # of our own, for matmul, convolution and attention
    has_bf16_tiles: bool = False  # a matrix unit, such as AMX, which the library uses and our routines do not
    # The library's convolutions work channels last, and add a bias in a pass of its own.
    convolves_channels_last: bool = False
    has_vendor_matmuls: bool = False  # of quantised operands it has torch_npu's, and none of torch's
    matmul_align_bytes: int = 1  # the library's fast 16-bit matmuls need rows that are a multiple of this long
    # Fusion stops here, so that a kernel's live values fit the registers or the on-chip buffer.
    max_values: int = 400
    max_buffers: int = 48
    # Each further reduction in a chain is one more sweep over the row, which may compute all before it again.
    max_depth: int = 8
    # Whether an index may be computed from floats in the kernel that uses it.
    float_indices: bool = True
    # Tiles move by DMA, which takes a box of memory: a mask must be a range on each axis, and a gather whole rows.
    has_dma: bool = False
    shuffles_lanes: bool = False  # a gather from nearby places, the same in every row, costs little more than a load
    sorts_integers: bool = True  # whether the library sorts them on the same cores as floats

    def fused_attention(self) -> FusedAttention | None:
        """Returns the op that attention is traced into on the device, if it is not one of torch's."""
        return None

    @property
    def eager(self) -> EagerRules:
        return rules_on(self.device)

    def scatter_reduce_refusal(self) -> str | None:
        """Says why `scatter_reduce` runs eagerly here by default, if it does."""
        return None
