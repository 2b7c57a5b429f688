"""The `npu-inductor` command: what it prints, and its exit codes."""

import dataclasses
import json
import subprocess
import sys
import zipfile

import pytest
import torch
from support.triton_checks import needs_vendor

import npu_inductor
from npu_inductor import cli, driver


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(5, 4)

    def forward(self, ids, extra, *, scale):
        return (self.table(ids) * scale + extra["bias"]).softmax(-1)


ARGS = torch.tensor([1, 2, 3]), {"bias": torch.ones(4)}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("command")
    torch.manual_seed(0)
    shapes = {"ids": {0: torch.export.Dim("count", min=2, max=64)}, "extra": {"bias": None}, "scale": None}
    torch.export.save(torch.export.export(Model(), ARGS, {"scale": 2.0}, dynamic_shapes=shapes), folder / "model.pt2")
    assert cli.main(["export", str(folder / "model.pt2")]) == 0
    ascend = ["-o", str(folder / "ascend.npuz"), "--target", "ascend", "--soc", "Ascend910B1", "--cann", "9.1.0"]
    assert cli.main(["export", str(folder / "model.pt2"), *ascend]) == 0
    (folder / "text").write_text("no model")
    (folder / "cut.npuz").write_bytes((folder / "model.npuz").read_bytes()[:-100])
    zipfile.ZipFile(folder / "empty.zip", "w").close()
    return folder


@pytest.fixture
def run(files, capsys, monkeypatch):
    """Gives the exit code, stdout (as data, under --json) and stderr."""
    monkeypatch.chdir(files)

    def run(line):
        capsys.readouterr()
        try:
            code = cli.main(line.split())
        except SystemExit as leaving:
            code = leaving.code
        out, err = capsys.readouterr()
        return code, json.loads(out) if "--json" in line else out, err

    return run


def test_an_exported_program_gives_the_models_results(files):
    loaded = npu_inductor.load(files / "model.npuz")
    torch.testing.assert_close(loaded(*ARGS, scale=2.0), Model()(*ARGS, scale=2.0))


def test_explain(run, files):
    code, out, err = run("explain model.pt2 --html page.html --option fallback=error --option freezing=true")
    assert (code, "launches: 4 before" in out, "Compiling" in err) == (0, True, True)
    assert "self.table(ids)" in (files / "page.html").read_text()


def test_inspect_and_bench(run):
    _, facts, _ = run("inspect model.npuz --json")
    (size,) = facts["sizes"]
    assert (size["lower"], size["upper"], facts["target"]) == (2, 64, "host")
    assert facts["inputs"][0] == {"name": "ids", "dtype": "int64", "shape": [size["name"]]}
    assert "extra['bias']: float32[4]" in run("inspect model.npuz")[1]

    code, times, _ = run(f"bench model.npuz --seconds 0.01 --size {size['name']}=40 --json")
    assert (code, times["ran_on"], times["sizes"]) == (0, "cpu", {size["name"]: 40})
    assert 0 < times["fastest_ms"] <= times["median_ms"] <= times["p90_ms"]
    code, _, err = run(f"bench model.npuz --size {size['name']}=65")
    assert (code, "from 2 to 64" in err) == (1, True)
    assert "say nothing of a device" in run("bench ascend.npuz --seconds 0.01")[1]


@needs_vendor
def test_check(run, monkeypatch):
    code, verdicts, _ = run("check ascend.npuz --json")
    assert (code, verdicts["soc"], verdicts["refused"]) == (0, "Ascend910B1", 0) and verdicts["kernels"]

    def with_fp64(*args, compile_graph=driver.compile_graph):
        plan, constants = compile_graph(*args)
        kernels = [
            dataclasses.replace(k, signature={name: kind.replace("fp32", "fp64") for name, kind in k.signature.items()})
            for k in plan.kernels
        ]
        return dataclasses.replace(plan, kernels=tuple(kernels)), constants

    monkeypatch.setattr(driver, "compile_graph", with_fp64)
    assert run("export model.pt2 refused.npuz --target ascend")[0] == 0
    code, out, _ = run("check refused.npuz")
    assert (code, "REFUSED" in out) == (1, True)


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("", 2, "required: COMMAND"),
        ("cache", 2, "required: ACTION"),
        ("explain missing.pt2", 1, "No such file"),
        ("explain text", 1, "not a .pt2 file"),
        ("explain empty.zip", 1, "holds no exported program"),
        ("explain model.npuz --json", 1, "holds no exported program"),
        ("explain model.pt2 --target acsend", 2, "Did you mean 'ascend'"),
        ("explain model.pt2 --option freezing", 2, "has no '='"),
        ("export model.pt2 -o model.pt2", 2, "would overwrite"),
        ("export model.pt2 -o no/folder.npuz", 1, "cannot write"),
        ("inspect cut.npuz", 1, "truncated"),
        ("inspect model.pt2", 1, "not an npu_inductor artifact"),
        ("inspect model.npuz --html no/page.html", 1, "No such file"),
        ("bench model.npuz --seconds nan", 2, "not a positive number"),
        ("bench model.npuz --size batch=3", 2, "there is no size 'batch'"),
        ("check model.npuz", 1, "--target ascend"),
    ],
)
def test_bad_input(run, line, code, message):
    found, out, err = run(line)
    assert (found, message in err, "Traceback" in err) == (code, True, False), err
    assert message in out["error"] if "--json" in line else not out


def test_cache(run, monkeypatch, tmp_path):
    monkeypatch.setenv("NPU_INDUCTOR_CACHE_DIR", str(tmp_path))
    (tmp_path / "notes.txt").write_text("the user's own")
    run("explain model.pt2")
    assert (before := run("cache info --json")[1]["files"]) > 0
    assert run("cache clear --json")[1]["files"] == before
    assert f"{tmp_path}: 0 files" in run("cache info")[1] and (tmp_path / "notes.txt").exists()


def command(line, folder):
    run = [sys.executable, "-m", "npu_inductor", *line.split()]
    done = subprocess.run(run, cwd=folder, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


@pytest.mark.slow
def test_on_the_emulator(files):
    code, data = command("doctor --emulate --json", files)
    found = {finding["subject"]: finding["detail"] for finding in data["findings"]}
    assert (code, found["CANN"], found["conditional nodes"]) == (0, "9.1.0", "a trial capture works")
    assert found["kernel"] == "built, and launched on the emulated NPU"
    assert "emulated" in found["NPU"] and "emulator" in found['the name "npu"']
    code, data = command("bench ascend.npuz --emulate --seconds 0.01 --json", files)
    assert (code, data["ran_on"]) == (0, "the emulator") and data["per_call"]["kernel_launches"] > 0


def test_a_dim_is_known_by_its_name(run, files):
    shapes = {"ids": {0: 2 * torch.export.Dim("pairs", min=2, max=9) - 1}, "extra": {"bias": None}, "scale": None}
    npu_inductor.export(Model(), ARGS, files / "named.npuz", shapes, kwargs={"scale": 2.0})
    _, facts, _ = run("inspect named.npuz --json")
    assert facts["sizes"] == [{"name": "pairs", "lower": 2, "upper": 9}] and "pairs" in facts["inputs"][0]["shape"][0]
    assert run("bench named.npuz --seconds 0.01 --size pairs=3 --json")[1]["sizes"] == {"pairs": 3}
    assert "'pairs'" in run("bench named.npuz --size pairs=10")[2]
