"""Brings a loop's condition to the host, while the device goes on with the next replay."""

import torch

from npu_inductor.runtime.triton.faults import Faults


class LoopFlag:
    """Tells the host, after each replay of several trips, whether to start another.

    It waits for the flag of the replay before, so the device always has work. That costs one replay past the end,
    which it spares a loop that ends where it did in the last call.
    """

    def __init__(self, device: torch.device, faults: Faults | None) -> None:
        self._device, self._module, self._faults = device, torch.get_device_module(device), faults
        with torch.inference_mode(False):
            self._flags = torch.zeros(2, dtype=torch.bool, device="cpu").pin_memory().unbind()
        self._events = self._module.Event(), self._module.Event()
        self._sent = self._read = self._expected = 0

    def begin(self) -> None:
        self._expected, self._sent, self._read = self._read, 0, 0

    def goes_on(self, predicate: torch.Tensor) -> bool:
        if self._faults:  # a fault may be why the loop does not end
            self._faults.fetch(wait=False)
        self._flags[self._sent % 2].copy_(predicate.view(()), non_blocking=True)
        self._events[self._sent % 2].record(self._module.current_stream(self._device))
        self._sent += 1
        while self._read < self._sent - (self._sent != self._expected):
            slot = self._read % 2
            self._events[slot].synchronize()
            self._read += 1
            if self._faults:
                self._faults.report(waited=True)
            if not self._flags[slot]:
                return False
        return True
