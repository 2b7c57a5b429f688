"""`doctor`, the pairings of versions, and the commands that install triton."""

import base64
import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support.triton_checks import needs_vendor

from npu_inductor import cli
from npu_inductor.cli import doctor
from npu_inductor.codegen.triton.ascend import vendor_check
from npu_inductor.runtime.triton import install_hints, pairings

ASCEND, UPSTREAM = ("triton-ascend", "3.2.0", b"ascend = 1"), ("triton", "3.7.1", b"upstream = 1")
TORCH_29 = ("torch", "2.9.0+cpu")


def pretend_installed(folder, name, version, init=None):
    (info := folder / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    if init:
        (folder / "triton").mkdir(exist_ok=True)
        (folder / "triton" / "__init__.py").write_bytes(init)
        digest = base64.urlsafe_b64encode(hashlib.sha256(init).digest()).decode().rstrip("=")
        (info / "RECORD").write_text(f"triton/__init__.py,sha256={digest},{len(init)}\n")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Puts packages ahead of the installed ones, for this process and for the doctor's child."""

    def install(*packages):
        for package in packages:
            pretend_installed(tmp_path, *package)
        monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])

    return install


@pytest.fixture
def examine(capsys):
    def examine():
        code = cli.main(["doctor", "--json"])
        return code, {found["subject"]: found for found in json.loads(capsys.readouterr().out)["findings"]}

    return examine


def test_this_machine(examine, monkeypatch):
    code, found = examine()
    assert (code, *(found[subject]["status"] for subject in ('the name "npu"', "compiler", "kernel"))) == (
        0,
        "ok",
        "ok",
        "ok",
    )
    assert {"torch", "CPU", "triton", "torch_npu", "CANN", "conditional nodes", "scatter_reduce"} <= found.keys()
    monkeypatch.setenv("CXX", "false")
    assert "cannot build" in doctor.compiler().detail


@pytest.mark.parametrize(
    ("installs", "check", "status", "text"),
    [
        ([ASCEND, UPSTREAM], doctor.triton, "problem", "triton 3.7.1 has overwritten triton-ascend 3.2.0"),
        ([("triton-ascend", "3.2.2", b"ours"), UPSTREAM], doctor.triton, "problem", "--no-deps 'triton-ascend==3.2.2'"),
        ([UPSTREAM, ASCEND], doctor.triton, "ok", "triton-ascend 3.2.0"),
        (
            [("torch", "2.10.0"), ("torch-npu", "2.10.0.post4")],
            doctor.triton,
            "problem",
            "==3.2.2' pybind11 setuptools",
        ),
        ([("torch", "2.13.0"), ("triton", "3.5.0")], doctor.triton, "warning", "triton==3.7.*"),
        ([TORCH_29, ("triton", "3.5.0")], doctor.triton, "warning", "triton>=3.6"),
        ([("torch", "2.13.0+cpu"), ("torch-npu", "2.9.0")], doctor.torch_npu, "problem", "torch-npu==2.13.0.*"),
        ([("torch", "2.13.0+cpu"), ("torch-npu", "2.13.0.post1")], doctor.torch_npu, "ok", "post1"),
        ([("torch-npu", "2.12.0")], doctor.cann, "problem", "Install CANN 9.1.0"),
        ([("torch-npu", "2.9.0.post6")], doctor.cann, "warning", "Install CANN 9.1.0"),
        ([("torch-npu", "2.9.0")], doctor.cann, "ok", "8.5.0"),
        ([TORCH_29, ("triton-ascend", "3.2.2")], lambda: doctor.triton_ascend("9.1.0", False), "ok", "CANN 9.1.0"),
        ([TORCH_29, ASCEND], lambda: doctor.triton_ascend("9.1.0", False), "problem", "'triton-ascend==3.2.2'"),
        ([TORCH_29, ASCEND], lambda: doctor.triton_ascend("9.1.0", True), "note", "keep it"),
        ([("torch", "2.14.0"), ASCEND], lambda: doctor.triton_ascend("8.5.0", False), "warning", "needs C++20"),
    ],
)
def test_other_machines(installs, check, status, text, machine, monkeypatch, tmp_path):
    machine(*installs)
    (tmp_path / "version.cfg").write_text("toolkit=[7.6.0.1.220:8.5.0]")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    finding = check()
    assert finding.status == status and text in " ".join(finding), finding
    assert "triton-ascend" not in finding.remedy.partition("uninstall")[2].partition("&&")[0]


@pytest.mark.parametrize(
    ("cann", "torch", "python", "version"),
    [
        ("8.5.0", "2.9.0", (3, 11), "3.2.0"),
        ("8.5.0", "2.9.0", (3, 12), "3.2.1"),
        ("9.0.0-beta.2", "2.9.0", (3, 11), "3.2.1"),
        ("9.1.0", "2.10.0+cpu", (3, 11), "3.2.2"),
        ("9.2.0", "2.13.0", (3, 13), "3.6.0"),
        ("9.3.0", "2.14.0", (3, 11), "3.6.0"),
        ("9.2.0", "2.14.0", (3, 14), None),
    ],
)
def test_the_triton_ascend_for_a_stack(cann, torch, python, version):
    chosen = pairings.choose_triton_ascend(cann, torch, python)
    assert (chosen and chosen.version) == version


@pytest.mark.parametrize(
    ("source", "detail", "remedy"),
    [
        (b"raise ModuleNotFoundError('pybind11', name='pybind11')", "does not import", "install pybind11 setuptools"),
        (b"import ctypes; ctypes.string_at(0)", "Segmentation fault", ""),
    ],
)
def test_where_neither_torch_nor_triton_imports(source, detail, remedy, machine, examine, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise RuntimeError('libhccl.so is missing')")
    machine(("torch-npu", "2.13.0"), ("triton-ascend", "3.2.0", source))
    monkeypatch.setenv("CXX", "no-such-compiler")
    code, found = examine()
    assert (code, "libhccl.so" in found["torch"]["detail"], "set_env.sh" in found["torch"]["mend"]) == (1, True, True)
    assert detail in found["triton"]["detail"] and remedy in found["triton"]["mend"]
    assert found["triton"]["status"] == "problem" and "apt install g++" in found["compiler"]["detail"]


@pytest.mark.slow
def test_a_launch_that_crashes_is_a_finding(examine, monkeypatch, tmp_path):
    crash = "import ctypes\nfrom npu_inductor.runtime.triton import launcher\n"
    crash += "launcher.Launcher.build = lambda *args: ctypes.string_at(0)\n"
    (tmp_path / "crashing_launch.py").write_text(f"{crash}def install(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    call = doctor.Worker.call

    def crashing(worker, function, *args, seconds):
        if function.endswith(":_kernel"):
            call(worker, "crashing_launch:install", seconds=seconds)
        return call(worker, function, *args, seconds=seconds)

    monkeypatch.setattr(doctor.Worker, "call", crashing)
    code, found = examine()
    assert (code, "Segmentation fault" in found["kernel"]["detail"], found['the name "npu"']["status"]) == (
        1,
        True,
        "ok",
    )


@needs_vendor
def test_the_extra_names_all_that_triton_ascend_imports():
    project = pytest.importorskip("tomllib").loads((Path(__file__).parents[2] / "pyproject.toml").read_text())[
        "project"
    ]
    extra = [Requirement(line) for line in project["optional-dependencies"]["ascend"]]
    assert not extra[0].specifier, "a bound would have pip replace a triton-ascend that works"
    listing = "import sys; known = set(sys.modules); import triton; print(*set(sys.modules) - known)"
    modules = subprocess.check_output([vendor_check.find_python(), "-I", "-c", listing], text=True).split()
    packages = {name.partition(".")[0] for name in modules if not name.startswith("_")} - sys.stdlib_module_names
    packages -= {"triton", "distutils", "pkg_resources"}  # the last two come with setuptools
    assert "pybind11" in packages
    assert packages <= {needed.name for needed in extra[1:]} == set(install_hints.UNDECLARED)
