"""Holds the registrations of one release of torch_npu, which can be withdrawn to make room for another's."""

from collections.abc import Callable

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from npu_inductor.emulator.device.kernels import as_kernel

# The dispatcher frees an operator with its last registration, and Python may still hold a handle to it.
_anchors: dict[str, torch.library.Library] = {}
# It also keeps the first Python object of an operator for good, and hands that one to tracing.
_packets: dict[str, torch._ops.OpOverloadPacket] = {}


def _keep_identity(full_name: str) -> None:
    """Has an operator that was defined again go by its first Python object, with the new schema and tags."""
    name, _, overload = full_name.partition(".")
    first = _packets.setdefault(name, getattr(torch.ops.npu, name))
    setattr(torch.ops.npu, name, first)
    op = getattr(first, overload or "default")
    op._schema = torch._C._get_schema(f"npu::{name}", overload)
    op._tags = torch._C._get_operation_overload(f"npu::{name}", overload)[2]
    op._dispatch_cache.clear()


class VendorLibrary:
    def __init__(self) -> None:
        self.aten = torch.library.Library("aten", "IMPL")
        self.npu = torch.library.Library("npu", "FRAGMENT")

    def define(
        self, schema: str, kernel: Callable[..., object], meta: Callable[..., object], is_tagged_random: bool = False
    ) -> None:
        """Defines an operator in `torch.ops.npu`."""
        name = schema.partition("(")[0]
        self.npu.define(schema, tags=(torch.Tag.nondeterministic_seeded,) if is_tagged_random else ())
        _keep_identity(name)
        self.npu.impl(name, as_kernel(kernel), "PrivateUse1")
        torch.library.register_fake(f"npu::{name}", meta, lib=self.npu)
        if name not in _anchors:
            _anchors[name] = torch.library.Library("npu", "IMPL")
            _anchors[name].impl(name, torch.library.fallthrough_kernel, "BackendSelect")

    def differentiate(self, name: str, backward: Callable[..., object], save: Callable[..., None]) -> None:
        torch.library.register_autograd(f"npu::{name}", backward, setup_context=save, lib=self.npu)

    def compose(self, name: str, function: Callable[..., object]) -> None:
        """Implements an ATen operator by others above autograd, so that traced graphs hold those instead."""
        for key in ("AutogradPrivateUse1", "PrivateUse1"):
            self.aten.impl(name, torch.compiler.disable(function), key)

    def withdraw(self) -> None:
        for library in (self.aten, self.npu):
            library._destroy()
        FakeTensorMode.cache_clear()
        for packet in list(vars(torch.ops.aten).values()):
            if isinstance(packet, torch._ops.OpOverloadPacket):
                for overload in packet._dir:
                    getattr(packet, overload)._dispatch_cache.clear()
