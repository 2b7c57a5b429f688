"""Chooses the inputs that `freezing` takes for constants, and guards that none of them changes.

Version counters miss fused optimizers, running statistics and writes through `.data`. But nothing in torch writes to a
storage without first asking for a mutable pointer, and that clears the storage's copy-on-write flag. So the flag serves
as a dirty bit: a call reads the flags, and hashes only the weights whose flag has been cleared. On a device that
has no such flag, as an npu has none, nothing is frozen.
"""

import functools
import logging
import weakref
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from torch._dynamo.source import is_from_unspecialized_param_buffer_source

from npu_inductor.frontend.dynamo import guards
from npu_inductor.frontend.dynamo.torch_api import address, storage_start
from npu_inductor.frontend.lower import tensors
from npu_inductor.runtime.artifact.weights import digest

log = logging.getLogger("npu_inductor")

_is_clean = torch._C._is_cow_tensor  # type: ignore[attr-defined]
# Compiled functions share a storage's one flag, so they also share its hash from when the flag was last set.
_hashes: "weakref.WeakKeyDictionary[torch.UntypedStorage, list[str]]" = weakref.WeakKeyDictionary()


def freeze(arguments: Sequence[guards.Argument], updated: Collection[int]) -> dict[int, torch.Tensor]:
    """Returns the parameters and buffers that the graph may take for constants, by position, and guards them."""
    weights = [given for given in arguments if given.position not in updated and _is_weight(given)]
    if any(given.value.is_cpu and not given.value.untyped_storage().resizable() for given in weights):
        _read_in_mapped_files([given.value for given in weights if given.value.is_cpu])
    weights = [given for given in weights if _can_freeze(given)]
    # A plan's own pointers must not clear the flags, so it gets the same memory as another storage.
    frozen = {given.position: _second_storage(given.value) for given in weights}
    for given in weights:
        guards.require_same_object(given)  # Dynamo shares code between the instances of a class
    if weights:
        guards.require(_WeightGuard([given.value for given in weights]).frozen_weights_unchanged)
    return frozen


def _is_weight(given: guards.Argument) -> bool:
    is_buffer = type(given.value) is torch.Tensor and is_from_unspecialized_param_buffer_source(given.source)
    return (is_buffer or type(given.value) is torch.nn.Parameter) and tensors.is_plain(given.value)


def _can_freeze(given: guards.Argument) -> bool:
    weight = given.value
    if not _has_dirty_bit(weight.device):
        log.info("%s is not frozen, as an update on its device could go unseen", given.source)
        return False
    if not (owned := _is_private(weight.untyped_storage())):
        log.info("%s is not frozen, as its memory can be written from outside PyTorch", given.source)
    return owned and weight.numel() > 0


@functools.cache
def _has_dirty_bit(device: torch.device) -> bool:
    """Tries on a small tensor whether the device's ops clear the flag, and whether a second storage shows the write."""
    probe = torch.zeros(2, device=device)
    try:
        second = _second_storage(probe)
        torch._lazy_clone(probe)
    except RuntimeError:  # its allocator has no copy-on-write
        return False
    return not _is_clean(probe.add_(1)) and second.tolist() == [1, 1]


def _is_private(storage: torch.UntypedStorage) -> bool:
    """Tells whether torch alone can reach this memory. What it has borrowed, or lent to NumPy, is not resizable."""
    return storage.resizable() and not (storage.device.type == "cpu" and storage.is_shared())  # a GPU's always says so


def _read_in_mapped_files(weights: Sequence[torch.Tensor]) -> None:
    """Gives memory of their own to the weights that lie in a private mapping of a file, as safetensors leaves them."""
    maps = Path("/proc/self/maps")
    if not (maps.exists() and hasattr(torch.UntypedStorage, "_swap_data_ptr_")):
        return
    rows = (line.split() for line in maps.read_bytes().splitlines())
    files = [[int(end, 16) for end in row[0].split(b"-")] for row in rows if row[1].endswith(b"p") and int(row[4])]
    for weight in weights:
        if any(start <= storage_start(weight) < stop for start, stop in files):
            storage = weight.untyped_storage()
            storage._swap_data_ptr_(storage.clone())  # type: ignore[attr-defined]


def _second_storage(weight: torch.Tensor) -> torch.Tensor:
    empty = torch.empty(0, dtype=weight.dtype, device=weight.device)
    return empty.set_(weight.untyped_storage()[:], weight.storage_offset(), weight.shape, weight.stride())


def _hash_and_flag(weight: torch.Tensor) -> list[str]:
    """Returns the storage's shared hash, brought up to date."""
    storage = weight.untyped_storage()
    shared = _hashes.setdefault(storage, [""])
    if not (shared[0] and _is_clean(weight)):
        shared[0] = ""
        if _is_private(storage):
            shared[0] = digest(torch.empty(0, dtype=torch.uint8, device=weight.device).set_(storage[:]))
            torch._lazy_clone(weight.detach())  # the clone dies at once, so a write will copy nothing
    return shared


class _WeightGuard:
    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._references = [weakref.ref(weight) for weight in weights]
        self._shared = [_hash_and_flag(weight) for weight in weights]
        self._frozen = [list(shared) for shared in self._shared]
        self._addresses = list(map(address, weights))

    def frozen_weights_unchanged(self) -> bool:
        weights = [weight for reference in self._references if (weight := reference()) is not None]
        if list(map(address, weights)) != self._addresses:
            return False
        if not all(map(_is_clean, weights)):
            self._shared = list(map(_hash_and_flag, weights))
        return self._shared == self._frozen
