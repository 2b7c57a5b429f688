"""Ascend SoCs and CANN versions, as data. The numbers come from the source and docs of torch_npu and triton-ascend."""

import difflib
import re
from dataclasses import dataclass
from typing import NamedTuple

import torch

from npu_inductor.errors import OptionError
from npu_inductor.runtime.triton import ascend as machine
from npu_inductor.targets import costs
from npu_inductor.targets.base import FusedAttention
from npu_inductor.targets.triton import Libdevice, MatrixUnit, TritonTarget


class Soc(NamedTuple):
    vector_cores: int
    cube_cores: int
    buffer_kib: int  # the unified buffer of one vector core


SOCS = {
    **dict.fromkeys(("Ascend910B1", "Ascend910B2", "Ascend910_9382", "Ascend910_9391"), Soc(48, 24, 192)),
    **dict.fromkeys(("Ascend910B3", "Ascend910B4", "Ascend910_9362", "Ascend910_9372"), Soc(40, 20, 192)),
    # A family whose core counts differ by model. These serve only where there is no device to ask.
    "Ascend950": Soc(48, 24, 248),
}
DEFAULT_SOC = "Ascend910B3"
GRID_LIMIT = 65_535
SCATTER_REDUCE_CANN = "9.2.0"
ATTENTION_V3_CANN = "9.0.0"
NODES_CANN = "9.1.0"  # conditional nodes; this counts only where there is no device to probe

# triton-ascend lacks these, or has a formula that cancels or overflows: its log1p is `log(1 + x)`, its expm1 is
# `exp(x) - 1`, and its hypot squares its arguments.
_EXPANDED_MATH = (
    *("copysign", "trunc", "round", "log10", "log1p", "expm1", "hypot"),
    *("sinh", "cosh", "asinh", "acosh", "atanh", "asin", "acos", "atan2"),
)
_FAMILY_950 = re.compile(r"Ascend(950|910_95)\w*", re.IGNORECASE)
_VERSION = re.compile(
    r"(?P<major>\d+)\.(?P<minor>\d+)(\.(?P<kind>rc|t|)(?P<patch>\d+))?(\.(?P<fix>\d+))*"
    r"([.-]?(?P<stage>alpha|beta|rc|b)\.?(?P<build>\d*))?",
    re.IGNORECASE,
)
_KINDS = ("t", "rc", "")
_STAGES = {"alpha": 0, "b": 1, "beta": 1, "rc": 2, "": 3}


def version_key(text: str) -> tuple[int, ...] | None:
    """Orders CANN versions: 8.0.T63 < 8.0.RC3.alpha005 < 8.0.RC3 < 8.0.0-beta.2 < 8.0.0. None if it is no version."""
    if not (match := _VERSION.fullmatch(text.strip())):
        return None
    part = {name: (found or "").lower() for name, found in match.groupdict().items()}
    major, minor, patch, fix, build = (int(part[name] or 0) for name in ("major", "minor", "patch", "fix", "build"))
    return major, minor, _KINDS.index(part["kind"]), patch, fix, _STAGES[part["stage"]], build


@dataclass(frozen=True)
class AscendTarget(TritonTarget):
    soc: str = DEFAULT_SOC

    def cann_at_least(self, version: str) -> bool:
        """Returns whether CANN is this version or later. An unknown CANN counts as old."""
        found, needed = version_key(self.cann or ""), version_key(version)
        return found is not None and needed is not None and found >= needed

    def fused_attention(self) -> FusedAttention:
        """Gives the op into which the device traces attention.

        It goes by the torch_npu that is paired with this CANN. A plan with either op runs on every release.
        """
        is_revised = self.cann is None or self.cann_at_least(ATTENTION_V3_CANN)
        if is_revised and not _FAMILY_950.fullmatch(self.soc):
            return FusedAttention("npu.npu_fusion_attention_v3.default", 6, is_revised)
        return FusedAttention("npu.npu_fusion_attention.default", 7, is_revised)

    def scatter_reduce_refusal(self) -> str | None:
        """Returns why scatter_reduce cannot be a kernel here, or None if it can."""
        if self.cann_at_least(SCATTER_REDUCE_CANN):
            return None
        if self.cann and version_key(self.cann):
            found = f"found CANN {self.cann}"
        else:
            found = "the CANN version is unknown" + (f" ({self.cann!r})" if self.cann else "")
        return f"{found}, and scatter_reduce needs CANN {SCATTER_REDUCE_CANN} or later"


def find_soc(name: str) -> str | None:
    """Returns the full name of a known SoC, given in any letter case and with or without "Ascend"."""
    full = name if name.lower().startswith("ascend") else f"Ascend{name}"
    known = next((soc for soc in SOCS if soc.lower() == full.lower()), None)
    return known or (full if _FAMILY_950.fullmatch(full) else None)


def describe(device: torch.device, soc: str | None = None, cann_version: str | None = None) -> AscendTarget:
    """Describes the target for tensors on `device`. What is not given is detected."""
    if cann_version not in (None, "") and version_key(str(cann_version)) is None:
        raise OptionError(f"{cann_version!r} is not a CANN version. Write one like '9.2.0' or '8.1.RC1'.")
    present = machine.soc_name(device)
    if soc is None:
        name = present or DEFAULT_SOC
    elif (name := find_soc(soc) or (present if soc == present else None) or "") == "":
        nearest = difflib.get_close_matches(soc, SOCS, n=1, cutoff=0)[0]
        raise OptionError(f"Unknown soc {soc!r}. Did you mean {nearest!r}? Known: {', '.join(sorted(SOCS))}.")
    # A device of a model that is not listed gets the smallest buffer, and is asked for its cores.
    data = SOCS["Ascend950"] if _FAMILY_950.fullmatch(name) else SOCS.get(name, SOCS[DEFAULT_SOC])
    cores = (machine.vector_cores(device) if name == present else None) or data.vector_cores
    cubes = max(1, cores * data.cube_cores // data.vector_cores)
    return AscendTarget(
        "ascend",
        device,
        title="Ascend",
        costs=costs.measured(costs.ASCEND, "npu"),
        has_fp64=False,
        has_vendor_matmuls=True,
        max_values=200,
        max_depth=4,  # the vendor's compiler takes about a minute over a chain of twelve
        float_indices=False,  # its analysis of addresses fails on them
        max_buffers=24,
        cores=cores,
        max_programs=min(cores, GRID_LIMIT),
        buffer_bytes=data.buffer_kib * 1024,
        max_row=1 << 20,
        copies=2,
        align_bytes=32,
        powers_of_two=False,
        has_dma=True,
        sorts_integers=bool(_FAMILY_950.fullmatch(name)),  # op-plugin's argsort warns that they go to the AI CPU
        threads_share_lanes=False,  # a program runs on one vector core
        # The largest tile with which the vendor's compiler keeps double buffering.
        matrix_unit=MatrixUnit(cubes, cubes, columns=256, depth=256, operand_bytes=192 << 10, result_bytes=160 << 10),
        libdevice=Libdevice("triton.language.extra.cann", "triton.language.extra.ascend", "triton-ascend 3.2.0"),
        expanded_math=_EXPANDED_MATH,
        # triton-ascend's fmod is `x - y * trunc(x / y)`, which is far off for a large quotient.
        missing_math=("erfc", "lgamma", "nextafter", "fmod"),
        selects_int64=False,  # triton-ascend's docs rule it out
        exact_int32_division=False,  # it goes by way of fp32, which is wrong past 2^24, and so may any remainder
        # The vendor's int64 atomics take a lock, and its float minimum and maximum lose NaN.
        atomic_add_types=(torch.int32, torch.float32, torch.float16, torch.bfloat16),
        atomic_min_max_types=(torch.int32,),
        soc=name,
        cann=(machine.cann_version() if cann_version is None else cann_version) or None,
    )
