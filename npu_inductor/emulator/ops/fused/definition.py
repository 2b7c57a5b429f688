"""Defines a fused operator from a CPU function and a meta, which both get all its arguments as attributes."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_map_only

from npu_inductor.emulator.device.kernels import launch
from npu_inductor.emulator.ops.vendor_library import VendorLibrary
from npu_inductor.errors import DeviceError

Given = SimpleNamespace
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


class _Refused(Exception):
    """Raised by a kernel, which does not know the name that it runs under."""


def require(holds: object, limit: str) -> None:
    if not holds:
        raise _Refused(limit)


def not_emulated(given: Given, names: str) -> None:
    for name in names.split():
        value = getattr(given, name, None)
        require(
            value is None or (isinstance(value, list) and not value), f"takes {name} on a card, but not on the emulator"
        )


def define(
    library: VendorLibrary, schema: str, kernel: Callable[[Given], object], meta: Callable[[Given], object]
) -> None:
    parsed = torch._C.parse_schema(f"npu::{schema}")
    defaults = {argument.name: argument.default_value for argument in parsed.arguments}

    def named(args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, object]:
        return defaults | dict(zip(defaults, args)) | kwargs

    def on_the_cpu(**arguments: object) -> object:
        try:
            return tree_map_only(torch.Tensor, torch.Tensor.contiguous, kernel(Given(**arguments)))
        except _Refused as refused:
            raise DeviceError(f"{parsed.name} {refused}.") from None

    library.define(
        schema,
        lambda *args, **kwargs: launch(parsed.name, on_the_cpu, named(args, kwargs)),
        lambda *args, **kwargs: meta(Given(**named(args, kwargs))),
    )
