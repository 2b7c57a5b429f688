"""Captures device graphs and conditional nodes, by the calls that `torch.npu` and `torch.cuda` share."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, Protocol

import torch

from npu_inductor.errors import DeviceError

log = logging.getLogger("npu_inductor")

_NODE_CALLS = ("get_currently_capturing_graph", "begin_capture_to_if_node", "end_capture_to_conditional_node")
_WHILE_CALLS = ("begin_capture_to_while_node", "set_conditional_handle_for_current_node")
_LARGEST_STREAM_POOL = 256

_refusing: set[str] = set()  # the types of device that refused the last capture
_warned: set[str] = set()


class Graph(Protocol):
    """Declares the calls that `NPUGraph` and `CUDAGraph` both have."""

    def capture_begin(self, pool: object, capture_error_mode: str) -> None: ...
    def capture_end(self) -> None: ...
    def replay(self) -> None: ...


class Refused(DeviceError):
    """Says that the device would not begin a capture, whatever was to go into it."""


def was_refused(device: torch.device) -> bool:
    return device.type in _refusing


def _begin(graph: Graph, device: torch.device, pool: object) -> None:
    try:
        # Other threads go on with their work, and a library may set itself up for a side that has never run.
        graph.capture_begin(pool=pool, capture_error_mode="relaxed")
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        _refusing.add(device.type)
        why = str(error).partition("\n")[0]  # the vendor's next line has the time
        if why not in _warned:
            _warned.add(why)
            message = f"The {device.type} refuses to capture device graphs, so compiled code runs directly: {why}"
            warnings.warn(message, stacklevel=1)
        raise Refused(why) from error
    _refusing.discard(device.type)


def _graph_type(module: ModuleType) -> Any:
    return getattr(module, "NPUGraph", None) or module.CUDAGraph


@contextlib.contextmanager
def capturing(device: torch.device, pool: object = None, stream: torch.Stream | None = None) -> Iterator[Graph]:
    """Gives the graph that the block's work goes into. Unlike `torch.npu.graph`, it does not wait for the device."""
    module = torch.get_device_module(device)
    with module.device(device):
        graph, outer, side = _graph_type(module)(), module.current_stream(), stream or module.Stream()
        side = module.Stream() if side == outer else side
        side.wait_stream(outer)
        with module.stream(side):
            _begin(graph, device, pool)
            try:
                yield graph
            except BaseException:
                with contextlib.suppress(RuntimeError):  # the capture is lost, but the stream must leave it
                    graph.capture_end()
                raise
            graph.capture_end()
        outer.wait_stream(side)


@contextlib.contextmanager
def node(predicate: torch.Tensor, busy: list[torch.Stream], loops: bool = False) -> Iterator[None]:
    """Captures the block's work into a conditional node. `busy` has the streams of the nodes around it.

    The block of a node that `loops` ends with `repeat_if`.
    """
    module = torch.get_device_module(predicate.device)
    with module.device(predicate.device):
        graph = _graph_type(module).get_currently_capturing_graph()
        busy.append(module.current_stream())
        _skip_busy_streams(module, busy)
        (graph.begin_capture_to_while_node if loops else graph.begin_capture_to_if_node)(predicate)
        try:
            yield
        except BaseException:
            with contextlib.suppress(RuntimeError):
                graph.end_capture_to_conditional_node()
            raise
        graph.end_capture_to_conditional_node()
        busy.pop()


def repeat_if(predicate: torch.Tensor) -> None:
    graph = _graph_type(torch.get_device_module(predicate.device)).get_currently_capturing_graph()
    graph.set_conditional_handle_for_current_node(predicate)


def _skip_busy_streams(module: ModuleType, busy: Sequence[torch.Stream]) -> None:
    """Advances the round-robin pool of streams, so that the one that the node takes is not capturing."""
    turns = [module.Stream()]
    while len(turns) < _LARGEST_STREAM_POOL and (stream := module.Stream()) != turns[0]:
        turns.append(stream)
    for upcoming in turns[1:]:
        if upcoming not in busy:
            return
        module.Stream()


def has_node_calls(device: torch.device) -> bool:
    return all(hasattr(_graph_type(torch.get_device_module(device)), name) for name in _NODE_CALLS)


def has_while_calls(device: torch.device) -> bool:
    return all(hasattr(_graph_type(torch.get_device_module(device)), name) for name in _WHILE_CALLS)


def probe_nodes(device: torch.device) -> bool | None:
    """Tries whether a conditional node can be captured here, and works. Gives None if that cannot be tried now."""
    return None if device.type == "cpu" else has_node_calls(device) and _probe(device, loops=False)


def probe_while_nodes(device: torch.device) -> bool | None:
    """Tries the same of a while node."""
    return None if device.type == "cpu" else has_while_calls(device) and _probe(device, loops=True)


def _probe(device: torch.device, loops: bool) -> bool | None:
    module = torch.get_device_module(device)
    with module.device(device):
        if module.is_current_stream_capturing():
            return None
    yes, no = (torch.full((), value, device=device) for value in (True, False))
    total = torch.zeros((), device=device)
    try:
        with capturing(device) as graph:
            total.add_(1)
            for predicate, amount in ((yes, 2), (no, 4)):
                with node(predicate, [], loops):
                    total.add_(amount)
                    if loops:
                        repeat_if(total < 6)
        graph.replay()
        return total.item() == (7 if loops else 3)
    except RuntimeError as error:
        log.info("%s nodes do not work on %s: %s", "while" if loops else "conditional", device, error)
        return False
