"""Builds C++ into a shared library with the system's compiler. Objects and libraries are cached by their content."""

import concurrent.futures
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from npu_inductor.errors import InternalError, ToolchainError
from npu_inductor.runtime.paths import cache_dir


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
# No fast-math and no contraction: each operation rounds as it does in eager. Integers wrap.
_FLAGS = (
    *("-std=c++17", "-O2", "-fPIC", "-pipe", "-w", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti"),
    *("-ffp-contract=off", "-fno-math-errno", "-fwrapv", "-fno-strict-aliasing", "-fno-threadsafe-statics"),
)


@functools.cache
def cpu_features() -> frozenset[str]:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return frozenset()
    return frozenset(next((line.partition(":")[2].split() for line in lines if line.startswith("flags")), ()))


def can_run(isa: str) -> bool:
    machine = {"arm64": "aarch64", "AMD64": "x86_64"}.get(platform.machine(), platform.machine())
    return ISAS[isa].machine in ("", machine) and cpu_features().issuperset(ISAS[isa].features)


def best_isa() -> str:
    """`NPU_INDUCTOR_ISA` picks another."""
    runnable = [name for name in ISAS if can_run(name)]
    chosen = os.environ.get("NPU_INDUCTOR_ISA") or runnable[0]
    if chosen not in runnable:
        raise ToolchainError(f"NPU_INDUCTOR_ISA is {chosen!r}, but this CPU runs only {', '.join(runnable)}")
    return chosen


def find_compiler() -> list[str]:
    """The command in `CXX`, or else g++ or clang++."""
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
    """Changes whenever the compiler does, without running it."""
    command = find_compiler()
    status = os.stat(command[0])
    return f"{command} {os.path.realpath(command[0])} {status.st_size} {status.st_mtime_ns}"


def build(sources: Sequence[str], isa: str) -> Path:
    """The library of these translation units, which build in parallel."""
    command = [*find_compiler(), *_FLAGS, *(f"-m{feature.replace('_', '')}" for feature in ISAS[isa].features)]
    keys = [_digest(compiler_identity(), *command, source) for source in sources]
    folder = cache_dir() / "host"
    library = folder / f"{_digest(*keys)}.so"
    if library.exists():
        return library
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def compile_unit(source: str, key: str) -> str:
        if not (path := folder / f"{key}.o").exists():
            _run([*command, "-c", "-xc++", "-"], path, source)
        return str(path)

    longest_first = sorted(zip(sources, keys), key=lambda unit: -len(unit[0]))
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(lambda unit: compile_unit(*unit), longest_first))
    _run([*command, "-shared", *objects], library)
    return library


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def _run(command: list[str], output: Path, source: str = "") -> None:
    """The output appears whole or not at all, so other processes may race for it."""
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        partial = Path(scratch) / output.name
        result = subprocess.run([*command, "-o", str(partial)], input=source, capture_output=True, text=True)
        if result.returncode:
            kept = output.with_suffix(".cpp")
            kept.write_text(source)
            raise InternalError(f"{command[0]} failed on {kept}:\n{result.stderr[:3000]}")
        partial.replace(output)
