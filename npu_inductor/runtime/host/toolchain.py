"""Builds C++ into a shared library with the system's compiler. Objects and libraries are cached by their content."""

import concurrent.futures
import contextlib
import errno
import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from npu_inductor.cache import store
from npu_inductor.cache.paths import cache_dir, scratch_folders
from npu_inductor.errors import BuildError, Error, ToolchainError


class Isa(NamedTuple):
    machine: str
    lanes: int
    features: tuple[str, ...]  # as Linux names them


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512dq", "avx512bw", "avx512vl")
# Best first.
ISAS = {
    "avx512_bf16": Isa("x86_64", 16, (*_AVX512, "avx512_bf16")),
    "avx512": Isa("x86_64", 16, _AVX512),
    "avx2": Isa("x86_64", 8, _AVX2),
    "sse2": Isa("x86_64", 4, ()),
    "neon": Isa("aarch64", 4, ()),
    "generic": Isa("", 4, ()),
}
_LINUX_NAMES = {"fma3": "fma", **{f"avx512_{part}": f"avx512{part}" for part in ("f", "dq", "bw", "vl")}}
# What each query of a torch without `get_capabilities` vouches for.
_OLDER_QUERIES = {
    "avx2": _AVX2,
    "avx512": _AVX512,
    "avx512_bf16": ("avx512_bf16",),
    "amx_tile": ("amx_bf16",),
}
# No fast-math and no contraction: each operation rounds as it does in eager. Integers wrap.
FLAGS = (
    *("-std=c++17", "-O2", "-fPIC", "-pipe", "-w", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti"),
    *("-ffp-contract=off", "-fno-math-errno", "-fwrapv", "-fno-strict-aliasing", "-fno-threadsafe-statics"),
)


@functools.cache
def cpu_features() -> frozenset[str]:
    """Lists the x86 features that the CPU offers this process, as Linux names them.

    torch asks the CPU itself. /proc/cpuinfo and child processes see the real one, where valgrind plays a lesser one.
    """
    import torch  # not at the top, since `doctor` must work where this fails

    from npu_inductor.runtime import torch_internals

    if not hasattr(torch.cpu, "get_capabilities"):
        return frozenset(
            name for query, names in _OLDER_QUERIES.items() if torch_internals.cpu_has(query) for name in names
        )
    offered = torch.cpu.get_capabilities()
    return frozenset(_LINUX_NAMES.get(name, name) for name, present in offered.items() if present is True)


def can_run(isa: str) -> bool:
    machine = {"arm64": "aarch64", "AMD64": "x86_64"}.get(platform.machine(), platform.machine())
    return ISAS[isa].machine in ("", machine) and cpu_features().issuperset(ISAS[isa].features)


def best_isa() -> str:
    """Picks the best instruction set that this CPU runs, or the one in `NPU_INDUCTOR_ISA`."""
    runnable = [name for name in ISAS if can_run(name)]
    chosen = os.environ.get("NPU_INDUCTOR_ISA") or runnable[0]
    if chosen not in runnable:
        raise ToolchainError(f"NPU_INDUCTOR_ISA is {chosen!r}, but this CPU runs only {', '.join(runnable)}")
    return chosen


def find_compiler() -> list[str]:
    """Finds the command in `CXX`, or else g++ or clang++."""
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["g++"], ["clang++"], ["c++"]]:
        if path := shutil.which(command[0]):
            return [path, *command[1:]]
    missing = f"CXX names {named[0]!r}, which was not found" if named else "none was found"
    raise ToolchainError(
        f"the host target needs a C++ compiler, and {missing}. Install g++ or clang++ (`apt install g++`, "
        "`dnf install gcc-c++` or `xcode-select --install`), or set CXX to one."
    )


def compiler_identity() -> str:
    """Identifies the compiler without running it, by a text that changes whenever it does."""
    command = find_compiler()
    status = os.stat(command[0])
    return f"{command} {os.path.realpath(command[0])} {status.st_size} {status.st_mtime_ns}"


def _units(sources: Sequence[str], isa: str) -> tuple[list[str], dict[str, str]]:
    """Returns the compiler's command, and each source by the name of its object."""
    command = [*find_compiler(), *FLAGS, *(f"-m{feature.replace('_', '')}" for feature in ISAS[isa].features)]
    identity = compiler_identity()
    return command, {f"{_digest(identity, *command, source)}.o": source for source in sources}


def build_ahead(sources: Sequence[str], isa: str) -> None:
    """Precompiles units that a later `build` will likely want. If one fails, that `build` retries and reports it."""
    command, units = _units(sources, isa)

    def compile_unit(name: str) -> None:
        with contextlib.suppress(OSError, Error), tempfile.TemporaryDirectory(prefix="npu_inductor_") as scratch:
            if not store.read("host", name):
                _run([*command, "-c", "-xc++", "-"], Path(scratch) / name, units[name])

    for name in units.keys() - _ahead.keys():
        thread = threading.Thread(target=compile_unit, args=(name,))
        thread.start()
        _ahead[name] = thread


_ahead: dict[str, threading.Thread] = {}


def build(sources: Sequence[str], isa: str) -> bytes:
    """Builds a library from these translation units, in parallel."""
    command, units = _units(sources, isa)
    name = f"{_digest(*units)}.so"
    if library := store.read("host", name):
        return library
    failure = None
    for folder in scratch_folders():
        try:
            with tempfile.TemporaryDirectory(prefix="npu_inductor_", dir=folder) as scratch:
                return _link(command, units, Path(scratch) / name)
        except OSError as error:
            failure = error
    raise ToolchainError(f"the compiler has no folder to work in ({failure}). Set TMPDIR to one with room.")


def _link(command: list[str], units: dict[str, str], library: Path) -> bytes:
    def compile_unit(name: str) -> None:
        if started := _ahead.get(name):
            started.join()
        if cached := store.read("host", name):
            library.with_name(name).write_bytes(cached)
        else:
            _run([*command, "-c", "-xc++", "-"], library.with_name(name), units[name])

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_unit, sorted(units, key=lambda name: -len(units[name]))))
    return _run([*command, "-shared", *(str(library.with_name(name)) for name in units)], library)


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def _run(command: list[str], output: Path, source: str = "") -> bytes:
    """Runs the compiler and caches its output. Raises `OSError` if it is the disk that failed."""
    environment = {**os.environ, "TMPDIR": str(output.parent), "LC_ALL": "C"}
    try:
        result = subprocess.run(
            [*command, "-o", str(output)], input=source.encode(), capture_output=True, env=environment
        )
    except OSError as error:
        raise ToolchainError(f"cannot run the C++ compiler {command[0]}: {error.strerror}") from error
    complaint = result.stderr.decode(errors="replace")[:3000]
    if result.returncode:
        for code in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            if os.strerror(code) in complaint:
                raise OSError(code, os.strerror(code))
        kept = cache_dir() / "host" / f"{output.stem}.cpp"
        with contextlib.suppress(OSError):
            kept.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            kept.write_text(source)
        failure = BuildError(f"{command[0]} failed on {kept}:\n{complaint}")
        # An error inside a header's template comes with the kernel's line that used it, which is further down.
        first_error = "".join(complaint.split("error:")[:2]).rpartition("\n")[0]
        line = max(map(int, re.findall(r"<stdin>:(\d+)", first_error)), default=0)
        failure.source_so_far = "\n".join(source.splitlines()[:line])
        raise failure
    store.write("host", output.name, built := output.read_bytes())
    return built
