"""Installing the emulator, and its command. What installs it for good runs in a child process."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from npu_inductor import emulator
from npu_inductor.emulator.device import shim
from npu_inductor.errors import DeviceError, ToolchainError

ROOT = Path(__file__).resolve().parents[2]

ASCEND_TEST_FILE = """
import sys
import numpy as np
import torch
import torch_npu
from torch_npu.testing.common_utils import SupportedDevices, create_common_tensor
from torch_npu.testing.testcase import TestCase, run_tests

class TestAdd(TestCase):
    @SupportedDevices(["Ascend910_93"])
    def test_add(self):
        cpu, npu = create_common_tensor([np.float32, 29, [5, 3]], 0, 9)
        self.assertRtolEqual((cpu + cpu).numpy(), (npu + npu).cpu().numpy())
        print(torch.npu.get_device_name(), torch_npu.npu.utils.get_cann_version(), sys.argv[1:])

if __name__ == "__main__":
    run_tests()
"""

LATE_INSTALL = """
import torch
from npu_inductor import emulator

torch.ones(2, requires_grad=True).sum().backward()
assert not hasattr(torch, "npu")
emulator.install()
assert emulator.counters() == emulator.Counters()
x = torch.ones(2, device="npu", requires_grad=True)
(x * 3).sum().backward()
print(x.grad.tolist())
"""


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)


def test_the_command_runs_an_ascend_test_file_unchanged(tmp_path):
    script = tmp_path / "test add.py"
    script.write_text(ASCEND_TEST_FILE)
    child = python(
        "-m",
        "npu_inductor.emulator",
        "--torch-npu",
        "2.9",
        "--cann",
        "8.3.RC1",
        "--soc",
        "Ascend910_9391",
        script,
        "-v",
    )
    assert child.returncode == 0, child.stderr
    assert child.stdout == "Ascend910_9391 8.3.RC1 ['-v']\n"
    assert "is an emulator" in child.stderr and "torch_npu 2.9.0" in child.stderr


def test_the_command_names_a_missing_script():
    child = python("-m", "npu_inductor.emulator", "absent.py")
    assert child.returncode == 2
    assert "there is no file absent.py" in child.stderr


@pytest.mark.slow
def test_it_installs_after_a_backward_has_run():
    child = python("-c", LATE_INSTALL)
    assert (child.returncode, child.stdout) == (0, "[3.0, 3.0]\n"), child.stderr


def test_it_refuses_to_stand_over_a_real_torch_npu(tmp_path, monkeypatch):
    (tmp_path / "torch_npu.py").write_text("raise AssertionError('it must not even be imported')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(DeviceError, match="real torch_npu"):
        emulator.install()
    assert not hasattr(torch, "npu")


@pytest.mark.parametrize(
    ("compiler", "message"), [("no-such-compiler", r"needs a C\+\+20 compiler"), ("false", "did not build")]
)
def test_a_failed_build_says_why_and_leaves_nothing(tmp_path, monkeypatch, compiler, message):
    monkeypatch.setenv("NPU_INDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(ToolchainError, match=message):
        shim.build()
    assert not list((tmp_path / "emulator").iterdir())
