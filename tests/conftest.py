import contextlib
import gc
import os
import tempfile

import pytest
import torch
from support import triton_checks

os.environ["NPU_INDUCTOR_VERIFY"] = "1"
# A cached plan would hide what a test does to the compiler. The tests of the cache turn it on.
os.environ.setdefault("NPU_INDUCTOR_PLAN_CACHE", "0")


def pytest_configure(config):
    """Each run starts with an empty cache, unless one is named. Workers and child processes share it."""
    if not os.environ.get("NPU_INDUCTOR_CACHE_DIR"):
        folder = tempfile.TemporaryDirectory(prefix="npu_inductor_tests_")
        os.environ["NPU_INDUCTOR_CACHE_DIR"] = folder.name
        config.add_cleanup(folder.cleanup)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch and transformers


def pytest_terminal_summary(terminalreporter, config):
    if config.args_source is config.ArgsSource.TESTPATHS:
        terminalreporter.write_line("The tests on the emulated device are a run of their own: pytest tests/on_emulator")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def on_the_gpu(request):
    """A test whose `target` is "cuda" makes its tensors on the GPU, if there is one."""
    target = getattr(request.node, "callspec", None) and request.node.callspec.params.get("target")
    with torch.device("cuda") if target == "cuda" and torch.cuda.is_available() else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True, scope="module")
def vendor_accepts_every_ascend_kernel():
    """One run of the vendor's compiler for each file of tests, since starting it costs more than a kernel does."""
    with triton_checks.plans() as plans:
        yield
    triton_checks.assert_vendor_accepts(plans)
