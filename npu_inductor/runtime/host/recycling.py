"""Gives a large result the memory of an earlier one that nobody holds any more.

glibc unmaps a freed block of 32 MiB or more, and trims smaller ones from its heap. Each call then faults its results'
pages in anew, and takes 1.4 to 2.2 times as long even with huge pages. The pool counts a storage's holders because a
storage with a deleter of ours, as `torch.frombuffer` makes, could not be resized.
"""

import os
import sys
import threading
from collections.abc import Sequence

import torch

from npu_inductor.runtime import torch_internals
from npu_inductor.runtime.host import huge_pages
from npu_inductor.runtime.strides import span

LEAST_BYTES = 2 << 20  # finding a block takes several microseconds
MOST_RESULTS = 4  # a plan with more, such as a model's forward in training, would only churn what is kept
_MOST_BYTES, _MOST_BLOCKS = 256 << 20, 8

# Each storage with the address that it had when it was made. The last was used last.
_kept: list[tuple[torch.UntypedStorage, int]] = []
_lock = threading.Lock()


def result(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, nbytes: int) -> torch.Tensor:
    """Allocates an uninitialised CPU tensor, whose elements take `nbytes` bytes."""
    if not LEAST_BYTES <= nbytes <= _MOST_BYTES // 2 or not _lock.acquire(blocking=False):
        return huge_pages.advise(torch_internals.empty_on_cpu(shape, strides, dtype))
    try:
        nbytes = dtype.itemsize * span(shape, strides)
        for position in reversed(range(len(_kept))):
            if _kept[position][0].nbytes() == nbytes and _is_unused(_kept[position]):
                _kept.append(_kept.pop(position))
                return torch_internals.empty_on_cpu((0,), (1,), dtype).set_(_kept[-1][0], 0, shape, strides)
        while _kept and (len(_kept) >= _MOST_BLOCKS or kept_bytes() + nbytes > _MOST_BYTES):
            del _kept[0]
        made = huge_pages.advise(torch_internals.empty_on_cpu(shape, strides, dtype))
        _kept.append((made.untyped_storage(), made.data_ptr()))
        return made
    finally:
        _lock.release()


def _holders(entry: tuple[torch.UntypedStorage, int]) -> tuple[int, int]:
    """Counts the references to an entry's storage from Python, and from C++."""
    return sys.getrefcount(entry[0]), torch_internals.storage_users(entry[0])


# What the counts include differs between releases of CPython and of torch, so they are measured and not assumed.
_UNHELD = _holders((torch.UntypedStorage(1, device="cpu"), 0))


def _is_unused(entry: tuple[torch.UntypedStorage, int]) -> bool:
    """Tells whether only the pool refers to a storage, and it was never shared, moved or lent to NumPy."""
    if _holders(entry) != _UNHELD:
        return False
    storage, address = entry
    return storage.data_ptr() == address and is_private(storage)


def is_private(storage: torch.UntypedStorage) -> bool:
    """Tells whether a storage's memory is torch's own, and was never shared or lent to NumPy."""
    return storage.resizable() and not storage.is_shared()


def kept_bytes() -> int:
    return sum(storage.nbytes() for storage, _ in _kept)


def release() -> None:
    """Empties the pool. Results that are in use are not affected."""
    with _lock:
        _kept.clear()


os.register_at_fork(after_in_child=_kept.clear)
