"""Emulates an "npu" device with host memory and CPU kernels, under the hardware's rules.

Nothing changes in the process until `install()` is called.
"""

from npu_inductor.emulator.device.work import Counters, counters, launch_log

__all__ = ["DEFAULT_CANN_VERSION", "DEFAULT_SOC", "DEFAULT_TORCH_NPU", "Counters", "counters", "install", "launch_log"]

DEFAULT_SOC = "Ascend910B3"
DEFAULT_CANN_VERSION = "9.1.0"
DEFAULT_TORCH_NPU = "2.13.0"


def install(
    soc: str = DEFAULT_SOC,
    cann_version: str | None = None,
    conditional_nodes: bool | None = None,
    torch_npu: str | None = None,
    while_nodes: bool = False,
) -> None:
    """Gives this process the device "npu" and a stand-in for `torch_npu`. Call it again to change the machine.

    `torch_npu` is the release to play: "2.9.0", "2.10.0.post4", or "2.12" to "2.14". It sets the default CANN. Graphs
    have conditional nodes from torch_npu 2.12 and CANN 9.1.0, unless `conditional_nodes` says otherwise.
    No release binds CANN's while node yet: `while_nodes` adds it, with the calls that `torch.cuda` has for one.
    """
    from npu_inductor.emulator import installation  # It imports Dynamo, which takes seconds.

    release = DEFAULT_TORCH_NPU if torch_npu is None else torch_npu
    installation.install(soc, cann_version, conditional_nodes, release, while_nodes)
