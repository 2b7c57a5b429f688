"""Two gloo processes on loopback. Each is this file, run as a script."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import npu_inductor


def curve(model, run, rank):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []
    x, y = torch.randn(2, 6, 600, generator=torch.Generator().manual_seed(rank))
    for _ in range(20):
        optimizer.zero_grad()
        losses.append((run(x) - y).square().mean())
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


class Scaled(nn.Module):
    """Divides by the root mean square over all ranks."""

    def forward(self, x):
        total = x.detach().square().mean()
        dist.all_reduce(total)
        return x / (total / 2).sqrt()


class Net(nn.Module):
    """Inside DDP, Dynamo starts compiling only at a forward that is not torch's own."""

    def __init__(self, middle):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(600, 512), nn.GELU(), middle, nn.Linear(512, 600))

    def forward(self, x):
        return self.layers(x)


def worker(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)

    def parallel(model):  # the weights fill more than one bucket, so Dynamo cuts the graph
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)

    for middle, wrap, communicates in ((nn.LayerNorm(512), parallel, False), (Scaled(), lambda model: model, True)):
        model = Net(middle)
        twin = copy.deepcopy(model)
        with npu_inductor.record() as report:
            got = curve(model, torch.compile(wrap(model), backend="npu_inductor"), rank)
        torch.testing.assert_close(got, curve(twin, wrap(twin), rank), rtol=1e-4, atol=1e-5)
        assert got[-1] < got[0]
        assert report.kernels
        assert bool(report.fallbacks) == communicates and all("c10d" in op.op for op in report.fallbacks), str(report)
    dist.destroy_process_group()


@pytest.mark.slow
def test_ddp_and_all_reduce_follow_eager(tmp_path):
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    commands = [[sys.executable, __file__, str(rank), str(tmp_path / "store")] for rank in range(2)]
    workers = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(timeout=600) for process in workers] == [0, 0]
    finally:
        for process in workers:
            process.kill()


if __name__ == "__main__":
    worker(int(sys.argv[1]), sys.argv[2])
