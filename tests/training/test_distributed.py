"""Two gloo processes on loopback. Each is this file, run as a script."""

import copy
import datetime
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import npu_inductor
from npu_inductor import emulator

PATIENCE = datetime.timedelta(minutes=5)  # for a rank whose partner has failed


def curve(model, run, seed):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05, foreach=False), []
    x, y = torch.randn(2, 6, 600, generator=torch.Generator().manual_seed(seed))
    for _ in range(5):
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


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(512, 512)

    def forward(self, x):
        return x + self.linear(x).tanh()


class Net(nn.Module):
    """Inside DDP, Dynamo starts compiling only at a forward that is not torch's own."""

    def __init__(self, middle):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(600, 512), nn.GELU(), middle, nn.Linear(512, 600))

    def forward(self, x):
        return self.layers(x)


def training(rank):
    mesh = init_device_mesh("cpu", (2,))

    def data_parallel(model):  # the weights fill more than one bucket, so Dynamo cuts the graph
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)

    def tensor_parallel(model):
        return parallelize_module(model, mesh, {"layers.0": ColwiseParallel(), "layers.3": RowwiseParallel()})

    def sharded(model):
        fully_shard(model.layers[2], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    for middle, wrap, seed, communicates in (
        (nn.LayerNorm(512), data_parallel, rank, False),
        (Scaled(), lambda model: model, rank, True),
        (nn.Tanh(), tensor_parallel, 0, True),
        (Block(), sharded, rank, False),  # its collectives are in hooks, between the graphs
    ):
        torch.compiler.reset()
        model = Net(middle)
        twin = copy.deepcopy(model)
        with npu_inductor.record() as report:
            got = curve(model, torch.compile(wrap(model), backend="npu_inductor"), seed)
        torch.testing.assert_close(got, curve(twin, wrap(twin), seed), rtol=1e-4, atol=1e-5)
        assert got[-1] < got[0]
        assert report.kernels and not report.fallbacks, str(report)
        assert any("c10d" in call.op for call in report.library_calls) == communicates, str(report)


def every_collective(x, group):
    """No rank needs the unused one, and only rank 0 the broadcast, but both must take part in each."""
    collectives.all_reduce(x + 1, "max", group)
    summed = collectives.all_reduce_coalesced([x.t() * 2, x.sin()], "sum", group)
    scattered = collectives.reduce_scatter_tensor(summed[1].cos(), "sum", 0, group)
    swapped = collectives.all_to_all_single(x * 3, None, None, group)
    gathered, first = collectives.all_gather_tensor(scattered, 1, group), collectives.broadcast(swapped, 1, group)
    return (
        summed[0] + 1,
        gathered * 2,
        collectives.all_reduce(x @ x.t(), "sum", group) + 1,
        (swapped if group.rank() else first) + 1,
    )


def inference(rank):
    inputs = torch.randn(5, 4, 6, generator=torch.Generator().manual_seed(rank))
    wanted = [every_collective(x, dist.group.WORLD) for x in inputs]
    for options in ({}, {"check_numerics": True}):
        compiled = torch.compile(every_collective, backend="npu_inductor", options={"fallback": "error", **options})
        torch.testing.assert_close(compiled(inputs[0], dist.group.WORLD), wanted[0])

    emulator.install()
    group = dist.new_group(backend="hccl", timeout=PATIENCE)
    compiled = torch.compile(every_collective, backend="npu_inductor", options={"graphs": True}, fullgraph=True)
    for x, results in zip(inputs, wanted):
        given, before = x.npu(), emulator.counters()
        got, cost = compiled(given, group), emulator.counters() - before
        torch.testing.assert_close(got, results, check_device=False)
    assert (cost.graph_replays, cost.host_syncs) == (1, 0)


def worker(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2, timeout=PATIENCE)
    torch.manual_seed(0)
    training(rank)
    inference(rank)
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_follow_eager(tmp_path):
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
