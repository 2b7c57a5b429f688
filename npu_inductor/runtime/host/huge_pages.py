"""Asks Linux for huge pages. Faults on fresh memory, and TLB misses on weights, often cost more than the arithmetic."""

import ctypes
import mmap
from collections import Counter
from collections.abc import Iterable

import torch

_SIZE = 2 << 20
# Smaller tensors hold too few whole huge pages to repay the system call.
LEAST_BYTES = 2 * _SIZE
_COLLAPSE = 25  # MADV_COLLAPSE, from Linux 6.1 on


def advise(tensor: torch.Tensor) -> torch.Tensor:
    """Asks for huge pages under a dense CPU tensor that has not been written yet. It changes no value."""
    if _madvise and tensor.nbytes >= LEAST_BYTES:
        start = -(-tensor.data_ptr() // _SIZE) * _SIZE
        _madvise(start, (tensor.data_ptr() + tensor.nbytes - start) // _SIZE * _SIZE, mmap.MADV_HUGEPAGE)
    return tensor


def collapse(weights: Iterable[torch.Tensor]) -> None:
    """Moves weights onto huge pages, wherever they fill most of one between them. It changes no address or value."""
    filled = Counter[int]()
    for start, size in {(weight.data_ptr(), weight.nbytes) for weight in weights if weight.is_cpu}:
        for page in range(start // _SIZE, -(-(start + size) // _SIZE)):
            filled[page] += min(start + size, (page + 1) * _SIZE) - max(start, page * _SIZE)
    for page, size in filled.items():
        if _madvise and size >= _SIZE * 3 // 4:
            _madvise(page * _SIZE, _SIZE, _COLLAPSE)


_madvise = ctypes.PyDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None
if _madvise:
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
