"""Loads host libraries, and gives them the services that `runtime.h` describes."""

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
import weakref
from pathlib import Path

from npu_inductor import plan as plans
from npu_inductor.cache.paths import scratch_folders
from npu_inductor.errors import AllocationError, KernelError, KernelIndexError, ToolchainError
from npu_inductor.runtime import profiling, torch_internals

_SPARE_BLOCKS, _WORKER_BLOCKS = 64, 255 * 8
_NO_MEMORY, _INTERRUPTED = -1, -2
_OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
_REGION = ("GOMP_parallel_start", "GOMP_parallel_end")
_PYTHON = ("PyGILState_Ensure", "PyGILState_Release", "PyErr_CheckSignals", "PyErr_Fetch")


class _Services(ctypes.Structure):
    _fields_ = (
        ("openmp", ctypes.c_void_p * len(_OPENMP)),
        ("spare", ctypes.c_void_p * _SPARE_BLOCKS),
        ("python", ctypes.c_void_p * len(_PYTHON)),
        ("exception", ctypes.c_void_p * 3),
        ("mark", ctypes.c_void_p),
        ("cache_bytes", ctypes.c_int64),
        ("region", ctypes.c_void_p * len(_REGION)),
        ("spinning_threads", ctypes.c_int64),
        ("worker_spare", ctypes.c_void_p * _WORKER_BLOCKS),
    )


def _last_cache_bytes() -> int:
    try:
        return int(Path("/sys/devices/system/cpu/cpu0/cache/index3/size").read_text().strip().removesuffix("K")) << 10
    except (OSError, ValueError):
        return 0


def _addresses(library: ctypes.CDLL, names: tuple[str, ...]) -> list[int | None]:
    return [ctypes.cast(getattr(library, name), ctypes.c_void_p).value for name in names]


@functools.cache
def _services() -> _Services:
    services = _Services()
    linked = ctypes.CDLL(torch_internals.EXTENSION_PATH)
    if all(hasattr(linked, name) for name in (*_OPENMP, *_REGION)):
        services.openmp[:], services.region[:] = _addresses(linked, _OPENMP), _addresses(linked, _REGION)
    services.python[:] = _addresses(ctypes.pythonapi, _PYTHON)
    services.mark = ctypes.cast(profiling.mark, ctypes.c_void_p).value
    services.cache_bytes = _last_cache_bytes()
    if os.environ.get("OMP_WAIT_POLICY", "").lower() != "passive":
        services.spinning_threads = os.cpu_count() or 1
    _kept.append(services)  # two threads may get here at once, and the loser's address is in use too
    return services


_kept: list[_Services] = []


def services_address() -> int:
    return ctypes.addressof(_services())


def scratch_bytes() -> int:
    """Counts the bytes kept between calls for the intermediates of all regions. No call may be running."""
    blocks = (*_services().spare, *_services().worker_spare)
    return sum(ctypes.c_int64.from_address(block).value for block in blocks if block)


def load(image: bytes) -> ctypes.CDLL:
    """Loads a private copy, so that nothing done to a cached file or an artifact can reach running code.

    It is unloaded with the last reference to it. Each of its functions holds one, and so does a call that is running.
    """
    digest = hashlib.sha256(image).hexdigest()[:32]
    library = _libraries.get(digest)
    if library is None:
        library, descriptor = _open(image, digest)
        # At exit a daemon thread may still be in a call.
        weakref.finalize(library, _unload, library._handle, descriptor).atexit = False
        _libraries[digest] = library
    return library


def _open(image: bytes, digest: str) -> tuple[ctypes.CDLL, int | None]:
    """Gives the library, and the descriptor that must stay open while it is loaded, if there is one."""
    failure = None
    for folder in scratch_folders():
        try:
            with tempfile.NamedTemporaryFile(prefix=f"npu_inductor_{digest}_", suffix=".so", dir=folder) as file:
                file.write(image)
                file.flush()
                return ctypes.CDLL(file.name), None
        except OSError as error:
            failure = failure or error
    if hasattr(os, "memfd_create"):  # for a machine with no folder that allows both writing and executing
        # It stays open, or the next library would get the same path and be taken for this one.
        descriptor = os.memfd_create("npu_inductor")
        with contextlib.suppress(OSError), open(descriptor, "wb", closefd=False) as memory:
            memory.write(image)
            memory.flush()
            return ctypes.CDLL(_path_of(descriptor)), descriptor
        os.close(descriptor)
    raise ToolchainError(f"cannot load a library of kernels: {failure}")


def _path_of(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"


def _unload(handle: int, descriptor: int | None) -> None:
    """Unloads a library. OpenMP workers have left its code before the call that woke them returns."""
    _dlclose(handle)
    if descriptor is not None:
        try:  # if the loader has kept it after all, it has kept the path too
            _dlclose(ctypes.CDLL(_path_of(descriptor), os.RTLD_NOLOAD)._handle)
        except OSError:
            os.close(descriptor)


# This releases the GIL, which a thread that holds the loader's lock may be waiting for.
_dlclose = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(("dlclose", ctypes.CDLL(None)))
_libraries: "weakref.WeakValueDictionary[str, ctypes.CDLL]" = weakref.WeakValueDictionary()


def raise_fault(code: int, checks: tuple[plans.Check, ...]) -> None:
    if code == _NO_MEMORY:
        raise AllocationError("out of memory for the intermediates of a compiled region")
    if code == _INTERRUPTED:  # this raises what the signal handler raised
        ctypes.pythonapi.PyErr_Restore(*map(ctypes.c_void_p, _services().exception))
    check = checks[code - 1]
    raise (KernelIndexError if check.is_index else KernelError)(check.message)
