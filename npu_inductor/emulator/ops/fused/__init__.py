"""Implements the vendor's fused operators for language models."""

from npu_inductor.emulator.device.stacks import Stack
from npu_inductor.emulator.ops.fused import experts, inference_attention, vector
from npu_inductor.emulator.ops.vendor_library import VendorLibrary


def register(library: VendorLibrary, stack: Stack) -> None:
    for operators in (vector, experts, inference_attention):
        operators.register(library, stack)
