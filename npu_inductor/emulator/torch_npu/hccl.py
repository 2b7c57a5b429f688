"""Stands in for the process group "hccl", by gloo on the host's view of device memory.

A collective touches its tensors only when it is waited for. So a missing wait shows, and so does an operand that is
overwritten in flight.
"""

import collections
import datetime
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from npu_inductor.emulator.device import work
from npu_inductor.emulator.device.memory import Region, below_torch
from npu_inductor.errors import DeviceError

_ProcessGroup: Any = dist.ProcessGroup  # its methods' names and signatures differ between releases


class _Work(dist.Work):
    def __init__(self, group: "_Group", tensors: Sequence[Tensor], step: work.Step) -> None:
        super().__init__()
        self.group, self.step, self.device = group, step, tensors[0].device.index
        self.recording = work.recording_on(self.device)
        self.tensors = tensors  # torch's process groups keep them from the allocator

    def wait(self, timeout: object = None) -> bool:
        """Finishes the earlier collectives too, since all ranks must take them in one order."""
        while self in self.group.in_flight:
            oldest = self.group.in_flight.popleft()
            if oldest.recording is work.recording_on(oldest.device):
                work.submit(oldest.device, oldest.step)
            elif oldest.recording and oldest.recording.capture.failure:
                continue
            elif oldest is self:
                raise DeviceError("A collective and its wait must both be in one capture, or both outside any.")
            elif oldest.recording is None:
                oldest.step()
        return True


class _Group(_ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> None:
        super().__init__(rank, size)
        self._gloo: Any = dist.ProcessGroupGloo(store, rank, size, timeout)
        self.in_flight: collections.deque[_Work] = collections.deque()

    def getBackendName(self) -> str:
        return "hccl"

    @property
    def group_name(self) -> Any:
        return dist.distributed_c10d._world.pg_names[self]

    def _start(self, name: str, run: Callable[..., Any], options: Any, *lists: Sequence[Tensor]) -> dist.Work:
        """Has `run` called on one tensor from each list, in turn."""
        tensors = [tensor for listed in lists for tensor in listed]
        if not all(tensor.device.type == "npu" and tensor.is_contiguous() for tensor in tensors):
            raise DeviceError(f"hccl's {name} takes contiguous tensors on an npu.")
        operands = [[Region(tensor) for tensor in together] for together in zip(*lists)]

        def step() -> None:
            with below_torch():
                for regions in operands:
                    run(*(region.raw() for region in regions)).wait()
            work.count_launch(f"hccl::{name}")

        started = _Work(self, tensors, step)
        self.in_flight.append(started)
        if not getattr(options, "asyncOp", True):  # torch does not wait for it then
            started.wait()
        return started

    def allreduce(self, tensors: Sequence[Tensor], options: Any = None) -> dist.Work:
        how = (options or dist.AllreduceOptions()).reduceOp
        return self._start("all_reduce", lambda x: self._gloo.allreduce([x], how), options, tensors)

    def broadcast(self, tensors: Sequence[Tensor], options: Any) -> dist.Work:
        root = options.rootRank
        return self._start("broadcast", lambda x: self._gloo.broadcast(x, root), options, tensors)

    def allgather_into_tensor_coalesced(self, outputs: Any, inputs: Any, options: Any = None) -> dist.Work:
        def run(output: Tensor, given: Tensor) -> Any:
            return self._gloo._allgather_base(output.view(-1), given.view(-1))

        return self._start("all_gather", run, options, outputs, inputs)

    def reduce_scatter_tensor_coalesced(self, outputs: Any, inputs: Any, options: Any = None) -> dist.Work:
        own = dist.ReduceScatterOptions()
        own.reduceOp = (options or own).reduceOp

        def run(output: Tensor, given: Tensor) -> Any:
            return self._gloo._reduce_scatter_base(output.view(-1), given.view(-1), own)

        return self._start("reduce_scatter", run, options, outputs, inputs)

    def _allgather_base(self, output: Tensor, given: Tensor, options: Any = None) -> dist.Work:
        return self.allgather_into_tensor_coalesced([output], [given], options)

    def _reduce_scatter_base(self, output: Tensor, given: Tensor, options: Any = None) -> dist.Work:
        return self.reduce_scatter_tensor_coalesced([output], [given], options)

    def alltoall_base(self, output: Tensor, given: Tensor, *splits_and_options: Any) -> dist.Work:
        splits, options = splits_and_options[:2], splits_and_options[2]
        return self._start(
            "all_to_all", lambda *pair: self._gloo.alltoall_base(*pair, *splits), options, [output], [given]
        )

    def barrier(self, options: Any = None) -> dist.Work:
        return self._gloo.barrier()

    # Their names from torch 2.13 on.
    all_gather_single, all_gather_single_coalesced = _allgather_base, allgather_into_tensor_coalesced
    reduce_scatter_single, reduce_scatter_single_coalesced = _reduce_scatter_base, reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base
    allreduce_coalesced = allreduce


def register() -> None:
    dist.Backend.register_backend("hccl", _Group, devices=["npu"])
