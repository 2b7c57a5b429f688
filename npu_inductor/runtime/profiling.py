"""Shows kernels by name in `torch.profiler`. While it is off, all that a call does is to read its flag."""

import ctypes
import threading

import torch

# Its `_is_profiler_enabled` is true while a profile is being taken.
state = torch.autograd.profiler
span = torch._C._profiler._RecordFunctionFast

_open = threading.local()


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def mark(name: bytes | None) -> None:
    """A host region calls this with a kernel's name before the kernel, and with none after it."""
    if name is None:
        _open.span.__exit__(None, None, None)
    else:
        _open.span = span(name.decode())
        _open.span.__enter__()
