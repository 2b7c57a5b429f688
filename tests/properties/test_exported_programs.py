"""A seeded slice of the exported random programs. `exported.py` runs more."""

import os
import subprocess
import sys

import pytest
from properties import exported

from npu_inductor.runtime.host import toolchain


@pytest.mark.parametrize("seed", [8, 20])
def test_on_ascend(seed):
    assert exported.check(seed, "ascend") == 4


@pytest.mark.slow
def test_on_the_host_under_address_sanitizer():
    library = subprocess.check_output([*toolchain.find_compiler(), "-print-file-name=libasan.so"], text=True)
    if not os.path.isabs(library):
        pytest.skip("the compiler has no libasan")
    command = [sys.executable, exported.__file__, "--asan", "--seeds", "8"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "agrees at 4 sizes" in result.stdout, result.stdout + result.stderr
