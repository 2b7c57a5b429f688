"""The CPU as a target."""

from dataclasses import dataclass

import torch

from npu_inductor.runtime import toolchain
from npu_inductor.targets.base import Target


@dataclass(frozen=True)
class HostTarget(Target):
    isa: str = "generic"

    @property
    def lanes(self) -> int:
        return toolchain.ISAS[self.isa].lanes


def describe() -> HostTarget:
    return HostTarget("host", torch.device("cpu"), isa=toolchain.best_isa())
