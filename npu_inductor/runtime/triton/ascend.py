"""Makes every call into torch_npu and triton-ascend, written against torch_npu 2.13 and triton-ascend 3.2.

The emulator stands in for both packages, so these calls run there too.
"""

import contextlib
import importlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from npu_inductor.errors import BufferOverflow, DeviceError, ToolchainError
from npu_inductor.runtime.strides import copy_into
from npu_inductor.runtime.triton import compiler, install_hints

ND = 2
PLAIN_FORMATS = frozenset([0, 1, ND, 30])
# triton-ascend 3.2.0 crashes at random on some long loops: about one run in ten on a one-pass variance.
CRASH, CRASH_RETRIES = "PLEASE submit a bug report", 4
_CXX20 = str(Path(__file__).with_name("cxx20.sh"))


def _torch_npu() -> ModuleType:
    """Gives the module that the program has loaded. We never import it: without CANN that raises."""
    return sys.modules["torch_npu"]


def _npu() -> Any:
    return getattr(torch, "npu", None)


def is_available() -> bool:
    return _npu() is not None and _npu().is_available()


def is_emulated() -> bool:
    """Tells whether the device is the emulator, for labels. Nothing that compiles or runs may depend on it."""
    return getattr(sys.modules.get("torch_npu"), "__version__", "").endswith("+emulator")


def _index(device: torch.device) -> int:
    return device.index if device.type == "npu" and device.index is not None else _npu().current_device()


def soc_name(device: torch.device) -> str | None:
    return _npu().get_device_name(_index(device)) if is_available() else None


def vector_cores(device: torch.device) -> int | None:
    return getattr(_npu().get_device_properties(_index(device)), "vector_core_num", None) if is_available() else None


def cann_version() -> str | None:
    """Reads the installed CANN's version as it spells it, from torch_npu or else from the toolkit's own files."""
    ask = getattr(getattr(_npu(), "utils", None), "get_cann_version", None)
    if ask and (version := ask()):
        return version
    if not (home := os.environ.get("ASCEND_HOME_PATH")):
        return None
    places = [
        ("ascend_*_install.info", r"^version\s*=\s*(\S+)"),
        ("*/ascend_*_install.info", r"^version\s*=\s*(\S+)"),
        ("version.cfg", r"\[[^:\]]*:([^\]]+)\]"),
    ]
    for pattern, line in places:
        for path in sorted(Path(home).glob(pattern)):
            with contextlib.suppress(OSError):
                if found := re.search(line, path.read_text(errors="replace"), re.MULTILINE | re.IGNORECASE):
                    return found[1]
    return None


def claim_backend(backend: Callable[..., object]) -> None:
    """Enters the backend in torch_npu's own table, without which the mere name "npu" starts torchair."""
    if sys.modules.get("torch_npu") is not None:
        importlib.import_module("torch_npu.dynamo")._global_npu_backend["npu"] = backend


def is_capturing() -> bool:
    return _npu().is_current_stream_capturing()


def storage_format(tensor: torch.Tensor) -> int:
    return int(_torch_npu().get_npu_format(tensor))


def to_plain(tensor: torch.Tensor) -> torch.Tensor:
    """Gives the tensor itself if its strides tell the truth about its memory, and otherwise a copy whose strides do."""
    if (found := storage_format(tensor)) in PLAIN_FORMATS:
        return tensor
    if is_capturing():
        raise DeviceError(
            f"A tensor of shape {list(tensor.shape)} has the blocked storage format {found}, and converting it cannot "
            "be captured. Call torch_npu.npu_format_cast(tensor, 2) before the capture."
        )
    plain = _torch_npu().npu_format_cast(tensor.detach(), ND)
    if plain.stride() == tensor.stride():
        return plain
    # Kernels were compiled for the strides that the tensor reports.
    strided = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    return copy_into(strided, plain)


def _needs_cxx20() -> bool:
    return tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 14)


@contextlib.contextmanager
def launcher_compiler() -> Iterator[None]:
    """Has triton-ascend build its launchers as C++20, where torch's headers demand that.

    It always passes -std=c++17, after any flag that we could add, but it takes its compiler from $CC.
    """
    with compiler.LOCK:
        before = {name: os.environ.get(name) for name in ("CC", "NPU_INDUCTOR_LAUNCHER_CXX")}
        if not _needs_cxx20() or (before["CC"] or "").endswith("cxx20.sh"):
            yield
            return
        # g++ comes first, since only it finds the precompiled header without being told.
        cxx = before["CC"] or shutil.which("g++") or "clang++"
        os.environ.update(CC=_CXX20, NPU_INDUCTOR_LAUNCHER_CXX=cxx)
        try:
            yield
        finally:
            for name, value in before.items():
                del os.environ[name]
                if value is not None:
                    os.environ[name] = value


def _compile(
    source: str, name: str, signature: Mapping[str, str], constants: Mapping[str, int], retries: int = CRASH_RETRIES
) -> tuple[Any, tuple[object, ...]]:
    try:
        return compiler.build(source, name, signature, constants, {"enable_fp_fusion": False})
    except Exception as error:
        if not (retries and CRASH in str(error)):
            kind = BufferOverflow if "ub overflow" in str(error).lower() else ToolchainError
            raise kind(f"triton-ascend did not compile {name}: {error}") from error
    return _compile(source, name, signature, constants, retries - 1)


def build(
    source: str, name: str, signature: Mapping[str, str], constants: Mapping[str, int], device: torch.device
) -> compiler.Runner:
    """Compiles a kernel, and gives a function that launches it on the current stream. May raise `BufferOverflow`."""
    npu, index = _npu(), _index(device)
    if not {"ascend", "npu"} & set(compiler.import_triton().backends.backends):
        raise ToolchainError(
            "The installed triton has no Ascend backend. triton and triton-ascend overwrite each other: "
            f"{install_hints.restore_triton_ascend(cann_version())}"
        )
    with npu.device(index):
        compiled, tail = _compile(source, name, signature, constants)
    try:
        with npu.device(index), launcher_compiler():
            compiled[1, 1, 1]  # Choosing a grid builds the launcher and loads the kernel.
    except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
        clash = (
            f"\nThe headers of torch {torch.__version__} need C++20, and triton-ascend asks for C++17, so {_CXX20} "
            "changes that flag. Set CC to a C++ compiler that has C++20, or use torch 2.13."
        )
        raise ToolchainError(
            f"triton-ascend did not build the launcher of {name}: {error}{clash if _needs_cxx20() else ''}"
        ) from error
    # The plain call drains the task queue. That is needed only where launches go around the queue.
    queued = os.environ.get("TRITON_ENABLE_TASKQUEUE", "true").lower() in ("true", "1")
    bindings = _torch_npu()._C
    stream = getattr(bindings, "_npu_getCurrentRawStreamNoWait", None) if queued else None
    stream = stream or bindings._npu_getCurrentRawStream

    # This is what `compiled[grid](...)` does, less a closure and the hooks of Triton's profiler.
    run, head, current_device = (
        compiled.run,
        (compiled.function, compiled.packed_metadata, None, None, None),
        npu.current_device,
    )

    def launch(programs: int, args: Sequence[object]) -> None:
        if current_device() != index:
            with npu.device(index):
                return launch(programs, args)
        run(programs, 1, 1, stream(index), *head, *args, *tail)

    return launch
