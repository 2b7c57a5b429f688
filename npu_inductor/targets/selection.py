"""Which target a graph is compiled for."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from npu_inductor.errors import OptionError
from npu_inductor.runtime.device_graphs import capture
from npu_inductor.targets import ascend, cuda, host
from npu_inductor.targets.base import Nodes, Target

_BY_DEVICE = {"cpu": "host", "npu": "ascend", "cuda": "cuda"}


def main_device(devices: Iterable[torch.device]) -> torch.device:
    """Returns the first accelerator, or the CPU."""
    return next((device for device in devices if device.type in ("npu", "cuda")), torch.device("cpu"))


def choose(name: str, devices: Iterable[torch.device], soc: str | None, cann_version: str | None) -> Target:
    """Describes the main one of a graph's devices. Ops on any other device run eagerly."""
    device = main_device(devices)
    native = _BY_DEVICE[device.type]
    if name not in ("auto", native) and device.type != "cpu":
        raise OptionError(f'target "{name}" cannot run on {device.type} tensors. Use "{native}", or "auto".')
    name = native if name == "auto" else name
    if name == "ascend":
        return ascend.describe(device, soc, cann_version)
    if soc or cann_version:  # they have no effect here, but a misspelling is still an error
        ascend.describe(torch.device("cpu"), soc, cann_version)
    return host.describe() if name == "host" else cuda.describe(device)


def with_nodes_tried(target: Target, loops: bool = False) -> Target:
    """Completes a description by trying conditional nodes on the device, and with `loops` a while node."""
    if not target.has_device_graphs:
        return target
    work = capture.probe_nodes(target.device)
    if work is None:  # there is no device to ask, or it is capturing already
        work = not isinstance(target, ascend.AscendTarget) or target.cann_at_least(ascend.NODES_CANN)
    failure = Nodes.CAPTURE_REFUSED if capture.was_refused(target.device) else Nodes.ABSENT
    loops_work = work and loops and capture.probe_while_nodes(target.device)
    if loops_work is None:  # with no device to ask, a GPU has them if this torch does; torch_npu binds none
        is_gpu = not isinstance(target, ascend.AscendTarget)
        loops_work = target.device.type != "cpu" or (is_gpu and capture.has_while_calls(torch.device("cuda")))
    return replace(target, nodes=Nodes.WORK if work else failure, has_while_nodes=loops_work)
