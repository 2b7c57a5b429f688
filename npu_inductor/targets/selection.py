"""Which target a graph is compiled for."""

from collections.abc import Iterable

import torch

from npu_inductor.errors import OptionError
from npu_inductor.targets import ascend, cuda, host
from npu_inductor.targets.base import Target

_BY_DEVICE = {"cpu": "host", "npu": "ascend", "cuda": "cuda"}


def choose(name: str, devices: Iterable[torch.device], soc: str | None, cann_version: str | None) -> Target:
    """Kernels run on the graph's first accelerator. Ops on any other device run eagerly."""
    device = next((device for device in devices if device.type in ("npu", "cuda")), torch.device("cpu"))
    native = _BY_DEVICE[device.type]
    if name not in ("auto", native) and device.type != "cpu":
        raise OptionError(f'target "{name}" cannot run on {device.type} tensors. Use "{native}", or "auto".')
    name = native if name == "auto" else name
    if name == "ascend":
        return ascend.describe(device, soc, cann_version)
    if soc or cann_version:  # they have no effect here, but a misspelling is still an error
        ascend.describe(torch.device("cpu"), soc, cann_version)
    return host.describe() if name == "host" else cuda.describe(device)
