"""Implements `torch.npu.NPUGraph`: capture, replay and conditional nodes."""

import functools
import itertools
import os
import weakref
from contextlib import ExitStack
from dataclasses import dataclass
from typing import ClassVar

import torch

from npu_inductor.emulator.device import machine, shim, streams, work
from npu_inductor.emulator.device.kernels import as_kernel, is_npu
from npu_inductor.emulator.device.memory import HostViews, Region
from npu_inductor.errors import DeviceError

PoolHandle = tuple[int, int]

_ERROR_MODES = ("global", "thread_local", "relaxed")
_pool_numbers = itertools.count(1)


def graph_pool_handle() -> PoolHandle:
    """Returns a token for a memory pool that graphs can share."""
    return (0, next(_pool_numbers))


@torch.compiler.disable
def is_current_stream_capturing() -> bool:
    return work.recording_on(streams.current_device()) is not None


class _Handle:
    """Holds what a conditional node tests. As on a device, that is a value which was set from a tensor."""

    value = False

    def set(self, predicate: Region) -> None:
        self.value = bool(HostViews().view(predicate).item())


@dataclass
class _Node:
    predicate: Region
    parent: work.Recording
    body: work.Recording
    outer_stream: streams.Stream
    loops: bool
    handle: _Handle


def _run_node(handle: _Handle, predicate: Region, steps: list[work.Step], loops: bool) -> None:
    handle.set(predicate)
    while handle.value:
        for step in steps:
            step()
        handle.value &= loops


class NPUGraph:
    """Records device work once, and replays it on the same addresses."""

    def __init__(self) -> None:
        self._recording: work.Recording | None = None
        self._open_nodes: list[_Node] = []
        self._steps: list[work.Step] | None = None
        self._device = 0
        self._pool: PoolHandle | None = None
        self._release_pool: weakref.finalize | None = None

    def capture_begin(self, pool: PoolHandle | None = None, capture_error_mode: str = "global") -> None:
        stream = streams.current_stream()
        if capture_error_mode not in _ERROR_MODES:
            raise DeviceError(f"Unknown capture error mode {capture_error_mode!r}. Expected one of {_ERROR_MODES}.")
        if os.environ.get("TASK_QUEUE_ENABLE") == "2":
            raise DeviceError("An NPU graph cannot be captured with TASK_QUEUE_ENABLE=2. Set it to 1 or 0.")
        allocator = os.environ.get("PYTORCH_NPU_ALLOC_CONF", "").replace(" ", "")
        if (
            "pin_memory_expandable_segments:True" in allocator
            and machine.current().stack.refuses_expandable_pinned_memory
        ):
            raise DeviceError("An NPU graph cannot be captured with pin_memory_expandable_segments:True.")
        if self._pool is not None:
            raise DeviceError("This NPUGraph already holds a capture. Call reset(), or make a new one.")
        if stream.stream_id == 0:
            raise DeviceError("NPU graphs must be captured on a non-default stream.")
        work.refuse_capture(stream.device_index, "a capture cannot begin inside another")

        self._device, self._pool = stream.device_index, pool or graph_pool_handle()
        number = self._pool[1]
        shim.library().npu_retain_pool(number)
        self._release_pool = weakref.finalize(self, shim.library().npu_release_pool, number)
        self._recording = work.begin_recording(work.Capture(self, self._device, number), stream.stream_id)

    def capture_end(self) -> None:
        recording = self._recording
        if recording is None:
            raise DeviceError("capture_end() was called on an NPUGraph that is not capturing.")
        failure = recording.capture.failure
        if self._open_nodes:
            failure = failure or "A conditional node was still open at capture_end()."
        elif streams.current_stream(self._device).stream_id != recording.stream:
            failure = failure or "Capture must end on the same stream it began on."
        if failure:
            self.reset()
            raise DeviceError(f"The capture failed earlier and cannot be used. {failure}")
        work.end_recording(recording)
        self._recording, self._steps = None, recording.steps

    @as_kernel
    def replay(self) -> None:
        if self._steps is None:
            raise DeviceError("Called NPUGraph.replay() without a preceding successful capture.")
        work.refuse_capture(self._device, "a graph cannot be replayed inside a capture")
        work.count("graph_replays")
        for step in self._steps:
            step()

    def reset(self) -> None:
        """Drops the graph, or the capture under way, and its hold on the memory pool."""
        while self._open_nodes:
            self._close_node()
        if self._recording:
            work.end_recording(self._recording)
        if self._release_pool:
            self._release_pool()
        self._recording = self._steps = self._pool = self._release_pool = None

    def pool(self) -> PoolHandle:
        if self._steps is None or self._pool is None:
            raise DeviceError("Called NPUGraph.pool() without a preceding successful capture.")
        return self._pool

    @staticmethod
    def get_currently_capturing_graph() -> "NPUGraph":
        recording = work.recording_on(streams.current_device())
        if recording and isinstance(recording.capture.graph, NPUGraph):
            return recording.capture.graph
        raise DeviceError("The current stream is not capturing a graph.")

    def begin_capture_to_if_node(self, predicate: torch.Tensor) -> None:
        """Switches to a stream from the pool. Its work will run only if `predicate` is true when replay gets here."""
        self._begin_node(predicate, loops=False)

    def begin_capture_to_while_node(self, predicate: torch.Tensor) -> None:
        """Begins a node whose work runs again and again, until it sets the node's handle to false."""
        self._begin_node(predicate, loops=True)

    def set_conditional_handle_for_current_node(self, predicate: torch.Tensor) -> None:
        if not self._open_nodes:
            raise DeviceError("No active NPU graph conditional node.")
        _check_predicate(predicate, self._device)
        work.submit(self._device, functools.partial(self._open_nodes[-1].handle.set, Region(predicate)))

    def _begin_node(self, predicate: torch.Tensor, loops: bool) -> None:
        if not machine.current().conditional_nodes:
            raise DeviceError(
                f"This runtime (emulated CANN {machine.current().cann_version}) has no conditional nodes."
            )
        parent = work.recording_on(self._device)
        if parent is None or parent.capture.graph is not self:
            raise DeviceError("A conditional node can begin only on a stream that is capturing this graph.")
        _check_predicate(predicate, self._device)
        stream = streams.Stream(self._device)
        if work.recording_on(self._device, stream.stream_id):
            raise DeviceError(
                f"The stream for a conditional node's body is already capturing: "
                f"the pool of {shim.POOLED_STREAMS} streams has come round to one that is in use."
            )
        body = work.begin_recording(parent.capture, stream.stream_id)
        outer = streams.current_stream(self._device)
        self._open_nodes.append(_Node(Region(predicate), parent, body, outer, loops, _Handle()))
        streams.set_stream(stream)

    def end_capture_to_conditional_node(self) -> None:
        if not self._open_nodes:
            raise DeviceError("end_capture_to_conditional_node() was called with no conditional node open.")
        node = self._close_node()
        if node.body.random_op:
            # Scripts match one or the other of these two sentences.
            message = (
                f"RNG within data-dependent conditional nodes is not supported yet ({node.body.random_op}): "
                "RNG op during graph capture but generator is not registered with the node."
            )
            node.body.capture.failure = node.body.capture.failure or message
            raise DeviceError(message)
        node.parent.steps.append(functools.partial(_run_node, node.handle, node.predicate, node.body.steps, node.loops))
        work.count("conditional_nodes")

    def _close_node(self) -> _Node:
        node = self._open_nodes.pop()
        work.end_recording(node.body)
        streams.set_stream(node.outer_stream)
        return node


def _check_predicate(predicate: torch.Tensor, device: int) -> None:
    if not isinstance(predicate, torch.Tensor):
        raise DeviceError(f"Conditions must be bool tensors, but got {type(predicate).__name__}.")
    if not is_npu(predicate) or predicate.device.index != device:
        raise DeviceError(f"Conditions must be on an npu device, the graph's npu:{device}, but got {predicate.device}.")
    if predicate.dtype != torch.bool:
        raise DeviceError(f"Conditions must be bool tensors, but got {predicate.dtype}.")
    if predicate.numel() != 1:
        raise DeviceError(f"Conditions must have one element, but got the shape {list(predicate.shape)}.")


@dataclass
class graph:
    """Captures the work inside a `with` block into `npu_graph`, on a side stream."""

    npu_graph: NPUGraph
    pool: PoolHandle | None = None
    stream: streams.Stream | None = None
    auto_dispatch_capture: bool = False
    capture_error_mode: str = "global"
    default_capture_stream: ClassVar[streams.Stream | None] = None

    def __post_init__(self) -> None:
        graph.default_capture_stream = graph.default_capture_stream or streams.Stream()
        self.capture_stream = self.stream or graph.default_capture_stream

    def __enter__(self) -> None:
        streams.synchronize()
        with ExitStack() as on_stream:
            on_stream.enter_context(streams.stream(self.capture_stream))
            self.npu_graph.capture_begin(self.pool, self.capture_error_mode)
            self._on_stream = on_stream.pop_all()

    def __exit__(self, exception_type: type[BaseException] | None, *exception: object) -> None:
        with self._on_stream:
            if exception_type is None:
                self.npu_graph.capture_end()
            else:
                self.npu_graph.reset()
