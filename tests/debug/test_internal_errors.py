"""A planted fault in each stage gives an error with the stage, the op, the user's line and a script that repeats it."""

import linecache
import logging
import runpy
import subprocess
import sys

import pytest
import torch

import npu_inductor
from npu_inductor.codegen.cpp import schedules
from npu_inductor.errors import InternalError
from npu_inductor.frontend.lower import builder
from npu_inductor.ir.kernel import Kernel
from npu_inductor.passes.fusion import inline


def function(x):
    y = torch.cond(x.sum() > 0, lambda x: x @ x, lambda x: x.softmax(0), (x,)).softmax(1) @ x
    y = y.softmax(0) @ torch.tensor([[1.0], [2], [3], [4]])
    return torch.linalg.qr(y).Q.sin()


def break_on(patch, owner, name, op="aten.sin.default"):
    original = getattr(owner, name)

    def faulty(*args, **kwargs):
        origins = [origin for arg in args if isinstance(arg, Kernel) for origin in arg.origins]
        origins += [arg.builder.origin for arg in args if isinstance(arg, builder.Loop)]
        if op in [origin.op for origin in origins]:
            raise ZeroDivisionError("planted")
        return original(*args, **kwargs)

    patch.setattr(owner, name, faulty)


FAULTS = {
    "lowering": lambda patch, plant: break_on(patch, builder.Loop, "store"),
    "inline": lambda patch, plant: break_on(patch, inline, "_pull"),
    "emission": lambda patch, plant: break_on(patch, schedules.Scheme, "__init__"),
    "build": lambda patch, plant: plant("op_sin(", "planted("),
    "triton": lambda patch, plant: plant("libdevice.sin(", "planted("),
}


def line_of(error):
    file, line = error.location.rsplit(":", 1)
    return linecache.getline(file, int(line)).strip()


@pytest.mark.parametrize("stage", FAULTS)
def test_each_stage(stage, monkeypatch, plant):
    FAULTS[stage](monkeypatch, plant)
    options = {"target": "cuda" if stage == "triton" else "host"}
    with pytest.raises(InternalError, match="planted") as caught:
        torch.compile(function, backend="npu_inductor", options=options, dynamic=stage == "inline")(torch.ones(4, 4))
    error = caught.value
    assert (error.stage, error.op, line_of(error)) == (stage, "aten.sin.default", "return torch.linalg.qr(y).Q.sin()")
    for text in (stage, error.op, error.location, str(error.repro)):
        assert text in str(error)

    with pytest.raises(InternalError, match="planted") as again:
        runpy.run_path(str(error.repro))
    assert (again.value.stage, again.value.op) == (stage, error.op)


@pytest.mark.slow
def test_a_backward_that_compiles_late_and_its_script_in_another_process(monkeypatch, tmp_path):
    def forward(x):
        return x.sin()

    y = torch.compile(forward, backend="npu_inductor")(torch.ones(4, requires_grad=True))
    break_on(monkeypatch, builder.Loop, "store", "aten.cos.default")
    with pytest.raises(InternalError) as caught:
        y.sum().backward()
    assert (caught.value.stage, caught.value.op, line_of(caught.value)) == (
        "lowering",
        "aten.cos.default",
        "return x.sin()",
    )
    run = subprocess.run([sys.executable, caught.value.repro], cwd=tmp_path, capture_output=True, text=True)
    assert "did not happen again" in run.stdout, run.stderr


def test_a_build_that_fails_in_an_export(plant, tmp_path):
    plant("op_sin(", "op_sin(1, 2, ")
    with pytest.raises(InternalError) as caught:
        npu_inductor.export(lambda x: x.sin(), (torch.ones(3),), tmp_path / "model.npuz")
    assert (caught.value.stage, caught.value.op, caught.value.repro.is_file()) == ("build", "aten.sin.default", True)


def test_a_cache_that_cannot_be_written_still_gives_a_script(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NPU_INDUCTOR_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    break_on(monkeypatch, builder.Loop, "store")
    with pytest.raises(InternalError) as caught:
        npu_inductor.explain(lambda x: x.sin(), torch.ones(3))
    assert caught.value.repro.is_relative_to(tmp_path)


def test_each_stage_is_dumped_and_logged(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("NPU_INDUCTOR_DUMP", str(tmp_path / "dump"))
    logger = logging.getLogger("npu_inductor")
    monkeypatch.setattr(logger, "handlers", [logging.StreamHandler(sys.stderr)])
    logger.setLevel(logging.DEBUG)
    try:
        npu_inductor.explain(lambda x: x.sin() + 1, torch.ones(3))
    finally:
        logger.setLevel(logging.NOTSET)
    (folder,) = (tmp_path / "dump").iterdir()
    files = {path.name[3:]: path.read_text() for path in sorted(folder.iterdir())}
    assert [files[f"{stage}.ir"].count("kernel (") for stage in ("lowering", "dce")] == [2, 1]
    assert "aten.sin" in files["graph.py"] and "fused_sin_add_0" in files["kernels.cpp"]
    logged = capsys.readouterr().err
    assert "fusion took" in logged and files["report.txt"] in logged
