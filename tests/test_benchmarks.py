"""The accelerator's benchmark, which no machine of CI's can run: its workloads in small, and its counts."""

import pytest
import torch

from benchmarks import ascend_counts, measure, summary
from benchmarks.device_workloads import DEVICE_WORKLOADS
from npu_inductor.plan import Kernel
from npu_inductor.targets import selection

BY_NAME = {workload.name: workload for workload in DEVICE_WORKLOADS}
SMALL = {
    "index_put": (50, 20),
    "llama_decode_bf16": (1, 512, 256),
    "llama_prefill_bf16": (1, 512, 5),
    "plain_generation": (1, 4),
    "resnet_bf16": (2, 32),
    **dict.fromkeys(["bert", "bert_bf16", "gpt2_training_autocast"], (1, 2, 5)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BY_NAME)
def test_a_workload_is_measured(name):
    small = BY_NAME[name]._replace(size=SMALL.get(name) or (6,) * len(BY_NAME[name].size))
    with torch.enable_grad():
        result = measure.measure(small, "cpu", seconds=0, peers=False, take_turn=lambda: None)
    assert result["kernels"] and not result["fallbacks"]


def test_a_devices_row_compares_the_fastest_of_each_side():
    seconds = {"eager": 9e-5, "inductor": 6e-5, "inductor tuned": 7e-5, "ours": 5e-5, "ours tuned": 4e-5}
    kernel_seconds = {name: time / 2 for name, time in seconds.items()}
    result = {"workload": "w", "seconds": seconds, "kernel_seconds": kernel_seconds, "failures": {}}
    work = {"family": "fusion", "flops": 0, "bytes": 2000}
    row = summary.row(result | work, {"device": "a GPU", "bandwidth": 1e8})
    assert row.endswith("| 50 µs | 40 µs | 1.50× | 50% bandwidth | 20 µs / 30 µs |")


@pytest.mark.parametrize(
    ("tiles", "programs", "share"), [(80, 40, 1), (41, 40, 41 / 80), (10, 40, 0.25), (80, 1, 0.025)]
)
def test_the_share_of_cores_counts_idle_ones_and_a_ragged_last_round(tiles, programs, share):
    grid = {"grid": ((8 * tiles, "TILE0"),), "constants": {"TILE0": 8}, "max_programs": programs}
    kernel, target = Kernel("k", "", (), bytes_moved=1, **grid), selection.choose("ascend", (), "Ascend910B3", None)
    assert ascend_counts.share_of_cores([kernel], target) == pytest.approx(share)
