"""The estimate: its counts, its arithmetic, and where its figures come from."""

import json

import pytest
import torch
import torch.nn.functional as F

import npu_inductor
from npu_inductor.errors import OptionError
from npu_inductor.targets import costs
from npu_inductor.targets.costs import Kind, Work

MIB = 1 << 20


def estimate(function, *args, **options):
    return npu_inductor.explain(function, *args, options={"target": "ascend", "dry_run": True, **options}).estimate


def chain(x):
    return (x.sin() + 1).relu()


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_a_fused_chain_moves_its_tensor_once_each_way():
    found = estimate(chain, meta(64 * MIB))
    assert (found.eager.launches, found.eager.bytes) == (3, 6 * 256 * MIB)
    assert (found.compiled.launches, found.compiled.bytes) == (1, 2 * 256 * MIB)
    one_pass = 4.1 + 2 * 256 * MIB / 0.83e6
    assert found.eager.time_us == pytest.approx(12.1 + 3 * one_pass)
    assert found.compiled.time_us == pytest.approx(23.7 + one_pass)
    assert "a model, not a measurement" in str(found) and "44%" in str(found)


def test_one_small_kernel_is_modelled_slower_than_one_eager_op():
    assert estimate(torch.sin, meta(8)).speedup == pytest.approx((12.1 + 4.1) / (23.7 + 4.1), rel=1e-3)


@pytest.mark.parametrize(
    ("function", "shapes", "flops"),
    [
        (torch.mm, [(4096, 2048), (2048, 1024)], 2 * 4096 * 2048 * 1024),
        (lambda x, w: F.conv2d(x, w, padding=1), [(8, 256, 32, 32), (512, 256, 3, 3)], 2 * 8 * 512 * 1024 * 256 * 9),
        (F.scaled_dot_product_attention, [(2, 8, 4096, 64)] * 3, 4 * 16 * 4096 * 4096 * 64),
    ],
)
def test_a_large_product_is_bound_by_arithmetic(function, shapes, flops):
    found = estimate(function, *(meta(*shape, dtype=torch.float16) for shape in shapes))
    assert found.eager.time_us == found.compiled.time_us == pytest.approx(12.1 + 7.8 + flops / 184e6)


def test_a_lookup_reads_its_rows_and_an_update_in_place_writes_its_own():
    def step(table, cache, rows):
        return cache.index_copy_(0, rows, table[rows])

    found = estimate(step, meta(50_000, 256), meta(50_000, 256), meta(4, dtype=torch.int64))
    assert found.eager.bytes == 2 * (2 * 4 * 256 * 4 + 4 * 8)


def test_a_long_row_counts_for_each_sweep_that_reads_it():
    found = estimate(lambda x: x - x.amax(1, keepdim=True), meta(4096, 200_000))
    assert found.compiled.bytes == 3 * 4096 * 200_000 * 4


def test_eager_does_not_pay_for_what_our_backward_computes_again():
    def step(logits, labels):
        F.cross_entropy(logits, labels).backward()

    found = estimate(step, meta(64, 1000).requires_grad_(), meta(64, dtype=torch.int64))
    assert found.eager.launches == 4


@pytest.mark.parametrize(("rows", "replays"), [(1, 1), (4096, 0)])
def test_a_long_chain_that_keeps_the_device_busy_is_captured_if_that_holds_little_memory(rows, replays):
    def layers(x, weight):
        for _ in range(100):
            x = x @ weight
        return x

    with torch.device("meta"):
        x, weight = torch.empty(rows, 4096), torch.nn.Parameter(torch.empty(4096, 4096), requires_grad=False)
    assert estimate(layers, x, weight).compiled.replays == replays


def test_a_branch_costs_eager_a_sync():
    def branching(x):
        return torch.cond(x.sum() > 0, lambda x: x @ x, lambda x: x.sin(), (x,))

    assert estimate(branching, meta(8, 8)).eager.syncs == 1
    large = meta(4096, 4096)
    assert [estimate(branching, large, cann_version=v).compiled.syncs for v in ("8.5.0", "9.1.0")] == [1, 0]
    assert estimate(branching, meta(8, 8), cann_version="8.5.0").compiled.syncs == 0  # by a generated matmul


def test_each_report_is_of_its_own_sizes():
    def function(x):
        return x + 1

    inputs = [torch.ones(size) for size in (10, 100, 1000)]
    found = [npu_inductor.explain(function, x, options={"target": "cuda"}).estimate.compiled.bytes for x in inputs]
    assert found == [80, 800, 8000]
    assert not any(vars(x) for x in inputs)


def test_the_host_launches_while_the_device_works():
    small, large, sync = Work(Kind.OP), Work(Kind.OP, bytes=830_000_000), Work(Kind.SYNC)
    assert costs.ASCEND.time_us([small] * 10) == pytest.approx(10 * 12.1 + 4.1)
    assert costs.ASCEND.time_us([large, *[small] * 10]) == pytest.approx(12.1 + 1000 + 11 * 4.1)
    assert costs.ASCEND.time_us([large, sync, small]) == pytest.approx(2 * (12.1 + 4.1) + 1000 + 24)


def selftest(tmp_path, monkeypatch, encoding="utf-8", figures=None, **device):
    content = {
        "format": "npu-inductor selftest",
        "device": {"type": "npu", "name": "Ascend910B4", "emulated": False, **device},
        "costs": figures or {"kernel_launch_us": 1000.0, "sync_us": None},
    }
    (tmp_path / "selftest.json").write_text(json.dumps(content), encoding=encoding)
    monkeypatch.setenv("NPU_INDUCTOR_SELFTEST", str(tmp_path / "selftest.json"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_selftest_replaces_the_figures_that_it_has(tmp_path, monkeypatch, encoding):
    assert estimate(chain, meta(8)).compiled.time_us == pytest.approx(23.7 + 4.1, rel=1e-3)
    selftest(tmp_path, monkeypatch, encoding)
    found = estimate(chain, meta(8), graphs=False)
    assert found.compiled.time_us == pytest.approx(1000 + 4.1, rel=1e-3)
    assert estimate(chain, meta(8)).compiled.replays == 1  # with so dear a launch, the compiler captures even one
    assert "self-test on Ascend910B4" in found.source


@pytest.mark.parametrize("device", [{"emulated": True}, {"type": "cuda"}])
def test_no_other_devices_times_pass_for_an_npus(tmp_path, monkeypatch, device):
    selftest(tmp_path, monkeypatch, **device)
    found = estimate(chain, meta(8))
    assert found.compiled.time_us == pytest.approx(23.7 + 4.1, rel=1e-3)
    assert "no times of a real npu" in found.source


@pytest.mark.parametrize("text", [None, "", "[]", '{"format": "other"}', "zero"])
def test_a_file_that_is_no_selftest_is_refused(tmp_path, monkeypatch, text):
    selftest(tmp_path, monkeypatch, figures={"bytes_per_s": 0})
    if text is None:
        (tmp_path / "selftest.json").unlink()
    elif text != "zero":
        (tmp_path / "selftest.json").write_text(text)
    with pytest.raises(OptionError, match=r"NPU_INDUCTOR_SELFTEST must name a file.*selftest\.json"):
        estimate(chain, meta(8))
