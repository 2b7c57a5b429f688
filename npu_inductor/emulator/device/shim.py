"""Builds `shim.cpp` against the installed torch, once, and loads it."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from npu_inductor.cache.paths import cache_dir
from npu_inductor.errors import ToolchainError

POOLED_STREAMS = 32
ALL_STREAMS = -1

HostWaitCallback = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_int)

_SOURCE = Path(__file__).with_name("shim.cpp")
# By number of arguments. Each takes 64-bit integers, and returns one or nothing.
_FUNCTIONS = {
    0: "device",
    1: "set_device stream allocated pooled peak reset_peak end_recording retain_pool release_pool "
    "make_resizable mark_as_number",
    2: "set_stream recording",
    4: "begin_recording",
}


@functools.cache
def library() -> ctypes.CDLL:
    """Returns the loaded shim. It changes nothing in torch until `npu_start` is called."""
    path = build()
    try:
        shim = ctypes.PyDLL(str(path))
    except OSError as error:
        raise ToolchainError(f"The emulator's shim does not load: {error}. Delete {path} to rebuild it.") from error
    for count, names in _FUNCTIONS.items():
        for name in names.split():
            function = getattr(shim, f"npu_{name}")
            function.argtypes, function.restype = [ctypes.c_int64] * count, ctypes.c_int64
    return shim


def build() -> Path:
    """Returns the path of the shim for this torch and compiler, compiled now if the cache lacks it."""
    root = Path(torch.__file__).parent
    if not (root / "include" / "ATen").is_dir():
        root = Path(sys.prefix)  # conda keeps torch's headers and libraries there.
    command = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *("-std=c++20", "-O0", "-shared", "-fPIC", "-w"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-I{root / 'include'}",
    ]
    libraries = [f"-L{root / 'lib'}", f"-Wl,-rpath,{root / 'lib'}", "-lc10", "-ltorch_cpu"]
    identity = repr((command, torch.__version__, torch.version.git_version, _SOURCE.read_text()))
    path = cache_dir() / "emulator" / f"shim-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.so"
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            built = Path(folder) / path.name
            command += [str(_SOURCE), "-o", str(built), *libraries]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                raise ToolchainError(f"The emulator's shim did not build:\n{shlex.join(command)}\n{result.stderr}")
            built.replace(path)
    except OSError as error:
        raise ToolchainError(
            f"The emulator needs a C++20 compiler (set CXX) and a writable cache (set NPU_INDUCTOR_CACHE_DIR): {error}"
        ) from error
    return path
