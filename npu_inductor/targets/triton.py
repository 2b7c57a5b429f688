"""What the Triton passes and emitter ask of a device.

The defaults promise only what Triton's language does. Each device states where it differs, with the source of that.
"""

from dataclasses import dataclass

import torch

from npu_inductor.targets.base import Target


@dataclass(frozen=True)
class Libdevice:
    """The package that `libdevice` is imported from, and the one that an older release of the compiler has it in."""

    package: str = "triton.language.extra"
    old_package: str = ""
    old_release: str = ""


@dataclass(frozen=True)
class MatrixUnit:
    """The part of a device that runs `tl.dot`: Ascend's cube cores, or a GPU's tensor cores."""

    cores: int = 1
    max_programs: int = 1
    # The largest tile of a product.
    rows: int = 128
    columns: int = 128
    depth: int = 256
    operand_bytes: int = 32 << 10  # for one trip's tiles of both operands
    result_bytes: int = 128 << 10  # for the fp32 tiles that vector work holds at once
    fp32_precision: str = "ieee"  # the `input_precision` that eager's own settings allow


@dataclass(frozen=True)
class TritonTarget(Target):
    title: str = "This device"  # as messages name it
    # The chip and the toolkit's version that a plan records, where kernels depend on them.
    soc: str | None = None
    cann: str | None = None  # as it was spelled

    programs_per_core: int = 1  # that it needs at once, to hide the latency of memory
    max_programs: int = 1  # a launch has no more; each loops over its share of the tiles
    buffer_bytes: int = 0  # on-chip room for one program's live tiles
    copies: int = 1  # of each tile that is loaded or stored, so that transfers overlap arithmetic
    align_bytes: int = 1  # of a tile's last axis
    max_tile: int = 1 << 20  # elements
    max_streaming_tile: int = 1 << 20  # elements, where nothing is reduced or transposed
    trips: int = 1  # that a tile makes in a launch. In a recurrence a smaller tile is worth a core
    max_warps: int = 0  # of one program; 0 if the device has none
    # A tile that is one whole row may be larger than others, since the row is then read only once.
    max_row: int = 0  # elements
    row_bytes: int = 0
    powers_of_two: bool = True
    # Several threads may hold one lane, so a barrier must stand between a load and a store to the same buffer.
    threads_share_lanes: bool = True

    matrix_unit: MatrixUnit = MatrixUnit()
    libdevice: Libdevice = Libdevice()
    approximate_math: tuple[str, ...] = ()  # ops whose `tl` function is an approximation, so that libdevice's is used
    approximate_division: bool = False  # in fp32, `/` and `tl.sqrt` are not correctly rounded
    expanded_math: tuple[str, ...] = ()  # fp32 ops that are computed by the formulas of `accurate_math`
    missing_math: tuple[str, ...] = ()  # fp32 ops that run eagerly
    selects_int64: bool = True  # `tl.where` takes int64 tiles
    exact_int32_division: bool = True

    atomic_add_types: tuple[torch.dtype, ...] = ()
    atomic_min_max_types: tuple[torch.dtype, ...] = ()
    atomic_ordering: str | None = None  # the `sem` of an atomic; None leaves the compiler's default

    @property
    def most_bytes(self) -> int:
        """Gives the on-chip room that no tile may exceed."""
        return max(self.buffer_bytes, self.row_bytes)
