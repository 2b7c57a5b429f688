"""The cost model: what a launch, a sync and a byte take on a device, and the time of a list of such work."""

import enum
import json
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import NamedTuple

from npu_inductor.errors import OptionError
from npu_inductor.plan import Tally

SELFTEST_VARIABLE = "NPU_INDUCTOR_SELFTEST"
SELFTEST_FORMAT = "npu-inductor selftest"


class Kind(enum.Enum):
    KERNEL = enum.auto()  # a generated one
    OP = enum.auto()  # one of PyTorch's
    NODE = enum.auto()  # a conditional node
    REPLAY = enum.auto()
    SYNC = enum.auto()


class Work(NamedTuple):
    kind: Kind
    bytes: int = 0
    flops: int = 0  # of a matmul, a convolution or attention; other arithmetic hides behind its memory traffic
    replayed: bool = False  # it is in a device graph, and costs the host nothing
    least_us: float = 0.0  # what it takes however fast memory is, as where one core does it all


@dataclass(frozen=True)
class Costs:
    """The model's figures. A self-test measures each number under the same name."""

    eager_launch_us: float  # the host's time for one of PyTorch's ops
    kernel_launch_us: float
    replay_us: float
    sync_us: float
    node_us: float
    kernel_us: float  # the device's time for the smallest kernel
    matmul_us: float
    bytes_per_s: float
    flops_per_s: float
    source: str  # where the figures come from, and the model's error with them
    asynchronous: bool = True  # the host goes on launching while the device works

    def device_us(self, work: Work) -> float:
        if work.kind in (Kind.KERNEL, Kind.OP):
            streaming = max(work.bytes / self.bytes_per_s, work.flops / self.flops_per_s) * 1e6
            return (self.matmul_us if work.flops else self.kernel_us) + max(streaming, work.least_us)
        return self.node_us if work.kind is Kind.NODE else 0.0

    def time_us(self, program: Iterable[Work]) -> float:
        """Plays the work through: the device starts each piece once the host has launched it and the last is done."""
        launch = {Kind.KERNEL: self.kernel_launch_us, Kind.OP: self.eager_launch_us, Kind.REPLAY: self.replay_us}
        host = device = 0.0
        for work in program:
            host += 0.0 if work.replayed else launch.get(work.kind, 0.0)
            device = max(device, host) + self.device_us(work)
            if work.kind is Kind.SYNC:
                device += self.sync_us
            if work.kind is Kind.SYNC or not self.asynchronous:
                host = device
        return device

    def tally(self, program: Sequence[Work]) -> Tally:
        kinds = [work.kind for work in program]
        return Tally(
            launches=kinds.count(Kind.KERNEL) + kinds.count(Kind.OP),
            replays=kinds.count(Kind.REPLAY),
            syncs=kinds.count(Kind.SYNC) if self.asynchronous else 0,
            bytes=sum(work.bytes for work in program),
            time_us=self.time_us(program),
        )


# The launches are from triton-ascend's pull request 1675, on a 910B2. The device's times are fitted to the profiles of
# a 910B4-1 in msopmodeling 1.0.9.
ASCEND = Costs(
    eager_launch_us=12.1,
    kernel_launch_us=23.7,
    replay_us=24.0,
    sync_us=24.0,
    node_us=4.1,
    kernel_us=4.1,
    matmul_us=7.8,
    bytes_per_s=0.83e12,
    flops_per_s=184e12,
    source="published figures for the Ascend 910B, and guesses for a replay, a sync and a node. "
    "Its median error is 25% for a matmul and 44% for other kernels, so trust a factor of 2 and not 10%",
)
CUDA = Costs(
    eager_launch_us=6.0,
    kernel_launch_us=12.0,
    replay_us=10.0,
    sync_us=10.0,
    node_us=2.0,
    kernel_us=2.0,
    matmul_us=4.0,
    bytes_per_s=3e12,
    flops_per_s=600e12,
    source="rough figures for an NVIDIA H100. Its error with them has not been measured",
)
CPU = Costs(
    eager_launch_us=2.0,
    kernel_launch_us=0.0,
    replay_us=0.0,
    sync_us=0.0,
    node_us=0.0,
    kernel_us=0.5,
    matmul_us=2.0,
    bytes_per_s=20e9,
    flops_per_s=200e9,
    source="rough figures for a few CPU cores. Its error with them has not been measured",
    asynchronous=False,
)


def measured(default: Costs, device_type: str) -> Costs:
    """Returns the figures of the self-test that the user has named, if it ran on real hardware of this type."""
    if not (path := os.environ.get(SELFTEST_VARIABLE)):
        return default
    try:
        result = json.loads(Path(path).expanduser().read_bytes())
        if result["format"] != SELFTEST_FORMAT:
            raise ValueError(f"its format is {result['format']!r}")
        device, given = result["device"], result["costs"]
        names = [field.name for field in fields(Costs) if field.type is float]
        figures = {name: float(given[name]) for name in names if given.get(name) is not None}
        if not all(0 < figure < math.inf for figure in figures.values()):
            raise ValueError("a cost in it is not a positive number")
        usable = bool(figures) and device["type"] == device_type and not device["emulated"]
        name = device["name"]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        wanted = f"{SELFTEST_VARIABLE} must name a file that `npu-inductor selftest` wrote"
        raise OptionError(f"{wanted}, but {path!r} gives {error!r}") from error
    if not usable:
        return replace(default, source=f"{default.source}. The self-test has no times of a real {device_type} device")
    source = f"{len(figures)} of {len(names)} figures from the self-test on {name}. Expect an error of 25% to 50%"
    return replace(default, **figures, source=source)  # type: ignore[arg-type]


class Extent(NamedTuple):
    """The size of one of an op's tensors."""

    shape: tuple[int, ...]
    bytes: int  # with each element of a broadcast counted once

    @staticmethod
    def of(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> "Extent":
        return Extent(tuple(shape), itemsize * math.prod(size for size, stride in zip(shape, strides) if stride))


_LOOKUPS = ("embedding", "index", "index_select", "gather", "take")
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "matmul": 0, "linear": 0, "_int_mm": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
_GROUPED = ("_grouped_mm", "grouped_mm_fallback")


def op_work(op: str, reads: Sequence[Extent], writes: Sequence[Extent]) -> Work:
    """Estimates one of PyTorch's ops, named as in "aten.mm.default": it reads and writes each tensor once."""
    name = op.partition(".")[2].partition(".")[0]
    written = sum(extent.bytes for extent in writes)
    read = [extent.bytes for extent in reads]
    if name in _LOOKUPS and read:
        read[0] = min(read[0], written)
    elif name in _GROUPED and [len(extent.shape) for extent in reads[:2]] == [2, 3]:
        rows, matrices = reads[0].shape[0], reads[1].shape[0]
        read[1] = read[1] * min(rows, matrices) // max(matrices, 1)  # a matrix that has no rows is not read
    elif name.endswith("_like") or name.startswith("new_"):
        read = []
    return Work(Kind.OP, written + sum(read), _flops(name, reads, writes) if len(reads) > 1 and writes else 0)


def _flops(name: str, reads: Sequence[Extent], writes: Sequence[Extent]) -> int:
    first, result = math.prod(reads[0].shape), math.prod(writes[0].shape)
    if name in _PRODUCTS:
        return 2 * result * math.prod(reads[_PRODUCTS[name]].shape[-1:])
    if name in _GROUPED:
        return 2 * first * reads[1].shape[-1]
    if name == "convolution":
        return 2 * result * math.prod(reads[1].shape[1:])
    if name == "convolution_backward" and len(reads) > 2:
        return 4 * first * math.prod(reads[2].shape[1:])
    if "attention" in name and len(reads) > 2 and len(reads[2].shape) == 4:
        # Each feature of a query meets each key in two products, and in five in the backward.
        return (10 if name.endswith(("backward", "grad")) else 4) * first * reads[2].shape[2]
    return 0
