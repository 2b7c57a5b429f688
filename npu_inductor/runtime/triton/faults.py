"""Brings what kernels report on a device, such as a bad index, to the host without making it wait."""

import ctypes
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch

from npu_inductor.errors import KernelError, KernelIndexError
from npu_inductor.plan import Check

# The pinned word of each live program on a device. Every call tests them all, which `any` does at C speed.
_words: dict["weakref.ref[Faults]", ctypes.c_int32] = {}


class Faults:
    """The word that a program's kernels report to, and a pinned copy that the host can read at any time."""

    def __init__(self, checks: Sequence[Check], device: torch.device, is_capturing: Callable[[], bool]) -> None:
        self.checks, self.device, self.is_capturing = checks, device, is_capturing
        self.unread = False  # kernels have been launched since the last copy
        self.captured = False  # a replay may launch them without our knowing
        self.thread = 0  # of the last call
        with torch.inference_mode(False):
            self.on_device = self.on_host = torch.zeros(1, dtype=torch.int32, device=device)
            if device.type != "cpu":
                self.on_host = torch.zeros(1, dtype=torch.int32, device="cpu").pin_memory()
        self.code = ctypes.c_int32.from_buffer(self.on_host.numpy().data)
        if device.type != "cpu":
            _words[weakref.ref(self, _words.pop)] = self.code

    def word(self) -> torch.Tensor:
        self.unread = True
        return self.on_device

    def check(self, wait: bool) -> None:
        self.fetch(wait)
        self.report(wait)

    def fetch(self, wait: bool) -> None:
        self.thread = threading.get_ident()
        if self.on_device is not self.on_host and (self.unread or self.captured or wait):
            self.on_host.copy_(self.on_device, non_blocking=not wait or self.is_capturing())
        self.unread = False

    def report(self, waited: bool) -> None:
        if not (code := self.code.value) or self.is_capturing():
            return
        self.on_device.zero_()
        # A blocking copy, because copies that are still on their way would bring the code back.
        self.on_host.copy_(self.on_device)
        fault = self.checks[code - 1]
        prompt = waited or self.on_device is self.on_host
        late = "" if prompt else " (The device reports this late: it may come from an earlier call.)"
        raise (KernelIndexError if fault.is_index else KernelError)(fault.message + late)


def _live() -> Iterator[Faults]:
    return filter(None, (reference() for reference in _words.copy()))


def raise_arrived() -> None:
    """Raises a fault that has reached the host, from any program that this thread was the last to call.

    Another thread's is left to it, or its call could return a result that is wrong and raise nothing.
    """
    if any(_words.values()):
        for faults in _live():
            if faults.thread == threading.get_ident():
                faults.report(waited=False)


def check_faults() -> None:
    """Waits for the devices on which compiled kernels check their data, and raises what one of them has met."""
    programs = list(_live())
    for device in {faults.device for faults in programs}:
        torch.get_device_module(device).synchronize(device)
    for faults in programs:
        faults.report(waited=False)
