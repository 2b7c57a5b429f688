"""Compiles and launches a Triton kernel on an NVIDIA GPU."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import torch

from npu_inductor.errors import BufferOverflow
from npu_inductor.plan.triton_abi import WARPS
from npu_inductor.runtime import torch_internals
from npu_inductor.runtime.function_writer import FunctionWriter
from npu_inductor.runtime.triton import compiler

# Contracting a product and a sum, or flushing subnormals, would give other results than eager's.
OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
_ELEMENTS_PER_WARP, _MOST_WARPS = 256, 16


Allocator = Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]  # takes a shape and strides


def allocator(device: torch.device) -> Allocator:
    current_device, index = torch_internals.cuda_queries()[0], device.index

    def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if current_device() == index:
            return torch_internals.empty_on_current_gpu(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate


def warps(elements: int) -> int:
    """Returns the number of warps for a tile of this many elements, in a kernel that does not state its own."""
    return min(_MOST_WARPS, 1 << max(1, elements // _ELEMENTS_PER_WARP).bit_length() - 1)


def build(
    source: str, name: str, signature: Mapping[str, str], constants: Mapping[str, int], index: int, elements: int
) -> compiler.Runner:
    """Returns a function that launches the kernel on the current stream of the GPU with this index.

    May raise `BufferOverflow`, for a product whose tiles this model of GPU has no room for.
    """
    pointers = [position for position, kind in enumerate(signature.values()) if kind.startswith("*")]
    whole = pointers + [position for position, kind in enumerate(signature.values()) if kind in ("i32", "i64")]
    current_device, current_stream = torch_internals.cuda_queries()

    kernels: list[object] = []  # they own the loaded code
    # Triton's launcher and its arguments before and after the kernel's own, by which arguments are aligned; 0 if all.
    launchers: dict[tuple[bool, ...] | int, tuple[object, ...]] = {}

    def compile_for(are_aligned: tuple[bool, ...] | int) -> tuple[object, ...]:
        aligned = list(itertools.compress(whole, are_aligned)) if isinstance(are_aligned, tuple) else whole
        options = {**OPTIONS, "num_warps": constants.get(WARPS) or warps(elements)}
        kernel, tail = compiler.build(source, name, signature, constants, options, aligned)
        run = kernel.run  # this loads the kernel, and so comes first
        kernels.append(kernel)
        return launchers.setdefault(are_aligned, (run, kernel.function, kernel.packed_metadata, tail))

    # Only products fill the shared memory, and most of all where aligned operands let loads run ahead.
    if "tl.dot" in source:
        try:
            with torch.cuda.device(index):
                compile_for(0)
        except compiler.import_triton().OutOfResources as error:
            raise BufferOverflow(f"{name} does not fit this GPU: {error}") from error

    writer, names = FunctionWriter(f"<launch of {name}>", {}), [f"a{position}" for position in range(len(signature))]
    listed = "".join(f"{argument}, " for argument in names)
    with writer.block(f"if {writer.hold(current_device)}() != {index}:"):
        writer.line(f"with {writer.hold(torch.cuda.device)}({index}): return run(programs, args)")
    writer.line(f"[{listed}] = args")
    for position in pointers:
        writer.line(f"{names[position]} = {names[position]}.data_ptr()")
    # Triton makes vector loads only where it knows that pointers, sizes and strides are multiples of 16.
    each, bits = "".join(f"not {names[k]} & 15, " for k in whole), " | ".join(names[k] for k in whole)
    writer.line(f"key = ({bits or 0}) & 15 and ({each})")
    writer.line(
        f"launch, function, metadata, tail = {writer.hold(launchers.get)}(key) or {writer.hold(compile_for)}(key)"
    )
    head = f"programs, 1, 1, {writer.hold(current_stream)}({index}), function, metadata, None, None, None"
    writer.line(f"launch(*({head}, {listed}) + tail)")
    return writer.finish(["programs", "args"])
