"""The estimate counts what the device sees, and `graphs="auto"` goes by it."""

import pytest
import torch
from support.device_checks import same, spent

import npu_inductor


def layers(count, width=8):
    pairs = [(torch.nn.Linear(width, width), torch.nn.GELU()) for _ in range(count)]
    return torch.nn.Sequential(*(layer for pair in pairs for layer in pair))


@torch.no_grad()
@pytest.mark.parametrize(
    ("count", "settings", "replays"),
    [(6, {}, 1), (1, {}, 0), (6, {"options": {"graphs": False}}, 0), (6, {"dynamic": True}, 0)],
)
def test_a_launch_bound_program_is_captured(count, settings, replays):
    model, x = layers(count).npu(), torch.randn(3, 8).npu()
    compiled = torch.compile(model, backend="npu_inductor", **settings)
    with npu_inductor.record() as report:
        compiled(x), compiled(x)
    result, cost = spent(compiled, x)
    same(result, model(x).cpu())
    ours = report.estimate.compiled
    assert (cost.graph_replays, cost.host_syncs) == (ours.replays, ours.syncs) == (replays, 0)
    assert ours.launches == 2 * count
    assert report.estimate.eager.launches == spent(model, x)[1].kernel_launches


@torch.no_grad()
def test_a_program_that_keeps_the_device_busy_is_not():
    with torch.device("meta"):
        model = layers(6, 4096)
    report = npu_inductor.explain(model, torch.empty(512, 4096).npu(), options={"dry_run": True})
    assert (report.plans[0].device, report.fallbacks, report.estimate.compiled.replays) == ("npu:0", [], 0)


@torch.no_grad()
def test_one_graph_serves_every_value_of_a_float():
    model, x = layers(6).npu(), torch.randn(3, 8).npu()
    compiled = torch.compile(lambda x, scale: model(x) * scale, backend="npu_inductor")
    for scale in (0.1, 0.2, 0.3, 0.4):
        result, cost = spent(compiled, x, scale)
        same(result, (model(x) * scale).cpu())
    assert cost.graph_replays == 1


@pytest.mark.parametrize(("mask", "dropout"), [(torch.bool, 0.0), (torch.float16, 0.0), (torch.bool, 0.1)])
def test_a_dry_run_plans_the_devices_attention(mask, dropout):
    def attend(q, mask):
        return torch.nn.functional.scaled_dot_product_attention(q, q, q, mask, dropout)

    def plan(device):
        q, hidden = torch.ones(1, 2, 8, 16, dtype=torch.float16), torch.ones(8, 8, dtype=mask)
        report = npu_inductor.explain(
            attend, q.to(device), hidden.to(device), options={"target": "ascend", "dry_run": True}
        )
        return report.launches_after, [call.op for call in report.library_calls if "attention" in call.op]

    assert plan("meta") == plan("npu")


def test_every_spelling_of_a_cast_to_fp64_gives_eagers_type():
    def casts(x):
        return x.double(), x.to(torch.float64), x.type(torch.float64)

    x = torch.ones(3).npu()
    assert [y.dtype for y in torch.compile(casts, backend="npu_inductor")(x)] == [y.dtype for y in casts(x)]
