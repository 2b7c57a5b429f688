"""Turns PyTorch's PrivateUse1 backend into the device "npu". That lasts as long as the process."""

import importlib.util
import logging
import os
import sys
import threading

import torch
from torch._dynamo.device_interface import DeviceInterface, register_interface_for_device

from npu_inductor.emulator.device import machine, shim, stacks, streams
from npu_inductor.emulator.ops import (
    attention,
    autocast,
    casts,
    dropout,
    eager,
    fused,
    matmul,
    norms,
    quantised,
    recurrent,
    vendor_ops,
)
from npu_inductor.emulator.ops.vendor_library import VendorLibrary
from npu_inductor.emulator.torch_npu import modules, npu
from npu_inductor.errors import DeviceError

_log = logging.getLogger("npu_inductor.emulator")
_lock = threading.Lock()
_libraries: list[torch.library.Library] = []  # A registration lasts as long as its library object.
_vendor_libraries: dict[stacks.Stack, VendorLibrary] = {}  # That of the stack being played.


def install(
    soc: str, cann_version: str | None, conditional_nodes: bool | None, torch_npu: str, while_nodes: bool
) -> None:
    wanted = machine.describe(soc, cann_version, conditional_nodes, torch_npu, while_nodes)
    with _lock:
        if _libraries:
            if wanted != machine.current():
                torch.compiler.reset()  # What was compiled for one machine may not run on another.
                machine.set_current(wanted)
                _play(wanted)
            return
        _check_device_is_free()
        shim.library()  # A failed build leaves torch as it was.
        machine.set_current(wanted)
        _create_device()
        os.environ.setdefault("NPU_INDUCTOR_AUTOTUNE", "0")  # Tiles timed here would be cached for a real card.
    _log.warning(
        'npu_inductor: the device "npu" is an emulator on the CPU (%s, torch_npu %s, CANN %s). '
        "Its timings say nothing of a card.",
        wanted.soc,
        wanted.stack.torch_npu,
        wanted.cann_version,
    )


def _play(wanted: machine.Machine) -> None:
    """Replaces the operators and the bindings that differ between releases of torch_npu."""
    if wanted.stack not in _vendor_libraries:
        if _vendor_libraries:
            _vendor_libraries.popitem()[1].withdraw()
        library = _vendor_libraries[wanted.stack] = VendorLibrary()
        for operators in (attention, casts, dropout, fused, matmul, quantised):
            operators.register(library, wanted.stack)
    modules.bind(wanted)


def _check_device_is_free() -> None:
    if sys.modules.get("torch_npu") is not None or importlib.util.find_spec("torch_npu") is not None:
        raise DeviceError(
            "The emulator will not stand over a real torch_npu, and one is installed here. "
            "Use the card, or an environment without torch_npu."
        )
    if (name := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise DeviceError(f"The emulator needs PyTorch's one custom device, which is already taken by {name!r}.")


def _create_device() -> None:
    torch.utils.rename_privateuse1_backend("npu")
    shim.library().npu_start(machine.DEVICE_COUNT, streams.on_host_wait)
    torch._register_device_module("npu", npu)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)

    aten, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend((aten, fallbacks))
    eager.register(aten, fallbacks)
    vendor_ops.register(aten)
    norms.register(aten)
    recurrent.register(aten)
    autocast.register(aten, fallbacks)

    interface = _dynamo_interface()
    for name in ("npu", *(f"npu:{index}" for index in range(machine.DEVICE_COUNT))):
        register_interface_for_device(name, interface)
    modules.install()
    _play(machine.current())
    _start_autograd()
    if torch.distributed.is_available():
        importlib.import_module("npu_inductor.emulator.torch_npu.hccl").register()
    if importlib.util.find_spec("triton") is not None:  # Eager code needs none.
        importlib.import_module("npu_inductor.emulator.triton.backend").install()


def _start_autograd() -> None:
    """Starts autograd's thread for the device, or turns its threading off if an earlier backward made that too late."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            nothing = torch.empty(0, device="npu", requires_grad=True)
            torch.autograd.grad(nothing.view(0), nothing, nothing.detach())
    except RuntimeError as error:
        if "device_ready_queues_" not in str(error):
            raise
        torch.autograd.set_multithreading_enabled(False)


def _dynamo_interface() -> type[DeviceInterface]:
    """Returns the class through which Dynamo reaches `torch.npu`."""
    names = """current_device set_device device_count is_available get_device_properties stream current_stream
        set_stream synchronize memory_allocated is_bf16_supported"""
    calls = {name: staticmethod(getattr(npu, name)) for name in names.split()}
    classes = {"device": npu.device, "Event": npu.Event, "Stream": npu.Stream, "Worker": type("Worker", (), calls)}
    return type(
        "Interface", (DeviceInterface,), {**calls, **classes, "get_raw_stream": staticmethod(streams.raw_stream)}
    )
