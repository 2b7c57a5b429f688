"""The CPU as a target."""

from dataclasses import dataclass

import torch

from npu_inductor.runtime.host import toolchain
from npu_inductor.targets import costs
from npu_inductor.targets.base import Target


@dataclass(frozen=True)
class HostTarget(Target):
    isa: str = "generic"

    @property
    def lanes(self) -> int:
        return toolchain.ISAS[self.isa].lanes


def describe() -> HostTarget:
    isa = toolchain.best_isa()
    tiles = isa == "avx512_bf16" and "amx_bf16" in toolchain.cpu_features()
    return HostTarget(
        "host",
        torch.device("cpu"),
        "cpp",
        costs=costs.measured(costs.CPU, "cpu"),
        launch_bound=False,
        has_device_graphs=False,
        has_routines=True,
        shuffles_lanes=True,
        has_bf16_tiles=tiles,
        isa=isa,
    )
