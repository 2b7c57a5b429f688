"""A seeded slice of PyTorch's operator database. `python -m tests.operators.sweep` runs all of it."""

import json
import os
import random

import pytest
import torch

from npu_inductor.frontend import decompositions

from . import judge, samples, sweep, table


def _slice(count, target, seed):
    pairs = [
        (name, dtype, target)
        for name, op in sorted(samples.OPS.items())
        for dtype in samples.DTYPES
        if getattr(torch, dtype) in op.supported_dtypes("cpu")
    ]
    return random.Random(seed).sample(pairs, count)


@pytest.mark.parametrize("name, dtype, target", _slice(40, "host", 0) + _slice(12, "ascend", 1))
def test_matches_eager(name, dtype, target):
    row = judge.judge(name, dtype, target, count=2)
    if row["verdict"] in ("excluded", "absent"):
        pytest.skip(f"eager is no oracle: {row['details']}")
    assert row["verdict"] == "right", row["details"]


@pytest.mark.parametrize(
    "name", ["roll", "floor_divide", "logical_xor", "heaviside", "isin", "normal", "nn.functional.nll_loss", "cat"]
)
def test_tracing_gives_eagers_strides(name):
    row = judge.judge(name, "strides", "host", count=8, seed=1)
    assert row["verdict"] == "right", row["details"]


def test_the_sweep_sees_strides_that_tracing_gets_wrong(monkeypatch):
    monkeypatch.setattr(decompositions, "WHILE_TRACING", {torch.ops.aten.neg.default: lambda x: (x * -1).contiguous()})
    assert judge.judge("neg", "strides", "host", count=2)["verdict"] == "wrong"


@pytest.mark.parametrize("name", ["index_add", "bucketize", "gather"])
def test_refuses_what_eager_refuses(name):
    row = judge.judge(name, "errors", "interpreter", count=0)
    assert row["verdict"] == "right", row["details"]


@pytest.mark.parametrize(
    "spoil, complaint",
    [
        (lambda x: x * 1.001, "result 0 at"),
        (lambda x: x.abs(), "[0.0], not [-0.0]"),
        (lambda x: x.double(), "float64"),
        (lambda x: x.t().contiguous().t(), "strides"),
        (lambda x: x, "sharing"),
    ],
)
def test_the_judge_sees_differences(spoil, complaint):
    call = samples.Call("clone", torch.clone, [torch.tensor([[-0.0, 1.0], [2.0, 3.0]])], backward=False)
    assert complaint in judge.difference("clone", call, judge.observe(call, spoil), judge.observe(call, call.function))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_sweep_survives_a_dead_worker_and_resumes(tmp_path, monkeypatch):
    def fragile(name, *job):
        if name == "add":
            os._exit(3)
        return {"verdict": "right", "samples": 1, "fallbacks": [], "details": []}

    monkeypatch.setattr(judge, "judge", fragile)
    monkeypatch.setattr(samples, "OPS", dict.fromkeys(["abs", "add", "mul"]))
    log, page = tmp_path / "log", tmp_path / "page"
    for _ in range(2):
        assert sweep.main(["--targets", "host", "--dtypes", "float32", "--log", str(log), "--table", str(page)]) == 1
    verdicts = sorted((row["op"], row["verdict"]) for row in map(json.loads, log.read_text().splitlines()))
    assert verdicts == [("abs", "right"), ("add", "crash"), ("mul", "right")]
    assert "| `add` | **crash** |" in page.read_text()
    assert "| 2 (67%) |" in table.summary(sweep.read(log))
