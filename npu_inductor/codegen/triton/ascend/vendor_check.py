"""Asks Huawei's compiler whether it accepts our Ascend kernels. It needs no device and no CANN.

The compiler lives in an environment of its own, because triton-ascend and triton own the same package name.
"""

import contextlib
import hashlib
import json
import os
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from npu_inductor.cache.paths import cache_dir
from npu_inductor.errors import ToolchainError
from npu_inductor.plan import Kernel
from npu_inductor.runtime.triton.ascend import CRASH, CRASH_RETRIES

VARIABLE = "NPU_INDUCTOR_ASCEND_PYTHON"
HOW_TO_INSTALL = (
    "The vendor's compiler was not found. On Linux, with Python 3.9 to 3.11, run `python -m venv .venv-ascend && "
    ".venv-ascend/bin/pip install triton-ascend==3.2.0 ascendnpu-ir==1.2.0 pybind11 setuptools`, "
    f"or set {VARIABLE} to the Python of such an environment."
)
_SCRIPT = Path(__file__).with_name("vendor_script.py")
# The compiler knows the 950 only by its models.
_MODELS = {"Ascend950": "Ascend910_9589"}


class Verdict(NamedTuple):
    name: str
    error: str | None  # None if the kernel was accepted
    scalar_accesses: int = 0  # loads and stores that became a loop over elements
    double_buffered: bool = False
    buffer_bytes: int = 0  # of the unified buffer, as the compiler laid it out


def find_python() -> Path | None:
    """Finds the Python of the vendor's environment: the one that `VARIABLE` names, or a `.venv-ascend` nearby."""
    if chosen := os.environ.get(VARIABLE):
        if not Path(chosen).is_file():
            raise ToolchainError(f"{VARIABLE} is {chosen!r}, which is not a file.")
        return Path(chosen).absolute()
    places = (base / ".venv-ascend" / "bin" / "python" for base in (Path(__file__).resolve().parents[4], Path.cwd()))
    return next((python for python in places if _packages(python)), None)


def _packages(python: Path) -> list[str]:
    return sorted(path.name for path in python.parents[1].glob("lib/*/site-packages/*ascend*.dist-info"))


def check(kernels: Iterable[Kernel], soc: str = "Ascend910B3", cache: Path | None = None) -> list[Verdict]:
    """Gives a verdict for each kernel. Acceptances are cached, in the folder `cache` if one is named."""
    if (python := find_python()) is None:
        raise ToolchainError(HOW_TO_INSTALL)
    folder, soc = cache or cache_dir() / "vendor", _MODELS.get(soc, soc)
    compiler = repr((_packages(python), _SCRIPT.read_text(), soc))
    keyed = [(_key(kernel, compiler), kernel) for kernel in kernels]
    known = {}
    for key, _ in keyed:
        with contextlib.suppress(OSError, ValueError):
            known[key] = json.loads((folder / key).read_text())
    pending = {key: kernel for key, kernel in keyed if key not in known}
    for key, answer in zip(pending, _ask(python, list(pending.values()), soc)):
        for _ in range(CRASH_RETRIES):  # as a build on a device does
            answer = _ask(python, [pending[key]], soc)[0] if CRASH in answer else answer
        known[key] = json.loads(answer)
        if known[key]["error"] is None:
            with contextlib.suppress(OSError):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as partial:
                    partial.write(answer)
                os.replace(partial.name, folder / key)
    return [Verdict(kernel.name, **known[key]) for key, kernel in keyed]


def _key(kernel: Kernel, compiler: str) -> str:
    # Neither its name nor its comments change the verdict.
    code = [line for line in kernel.source.replace(kernel.name, "").splitlines() if not line.startswith("#")]
    return hashlib.sha256(repr((compiler, code, kernel.signature, kernel.constants)).encode()).hexdigest()[:32]


def _ask(python: Path, kernels: list[Kernel], soc: str) -> list[str]:
    """Runs the script, again after each kernel that crashes it, and gives a line of JSON for each kernel."""
    requests = [json.dumps([k.source, k.name, k.signature, k.constants, soc]) + "\n" for k in kernels]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    answers: list[str] = []
    while lines := "".join(requests[len(answers) :]):
        try:
            run = subprocess.run([python, "-I", _SCRIPT], input=lines, env=environment, capture_output=True, text=True)
        except OSError as error:
            raise ToolchainError(f"{python} does not run: {error}") from error
        answers += run.stdout.splitlines()
        if len(answers) < len(requests):
            crash = f"The compiler crashed with status {run.returncode}: {run.stderr[-2000:]}"
            answers.append(json.dumps({"error": crash}))
    return answers
