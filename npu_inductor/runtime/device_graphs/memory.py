"""Holds the memory that a program's device graphs share."""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence

import torch

from npu_inductor.runtime import torch_internals
from npu_inductor.runtime.device_graphs import capture
from npu_inductor.runtime.strides import copy_into, empty_like, without_repeats

# By storage, so that views of a parameter count too: those are what a backward is given.
_static: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()


def mark_static(tensor: torch.Tensor) -> None:
    """Says that a tensor will be passed again and again, so that graphs never copy it."""
    _static.add(tensor.untyped_storage())


def is_static(tensor: torch.Tensor) -> bool:
    if isinstance(tensor, torch.nn.Parameter) or torch_internals.has_static_address(tensor):
        mark_static(tensor)
    return tensor.untyped_storage() in _static


def copy_all(destinations: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    if not sources:
        return
    with torch_internals.below_autograd():
        if len(sources) == 1:
            copy_into(destinations[0], sources[0])
        else:
            targets, values = ([without_repeats(t, t.stride()) for t in side] for side in (destinations, sources))
            torch_internals.copy_all(targets, values)


class GraphMemory:
    """Serves all graphs of a program, forward and backward. Their calls take turns, on the host and on the device.

    The pool holds only what dies within one replay, so the graphs may replay in any order.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lock = threading.RLock()
        self.is_running = False
        self.call = 0  # the number of the call under way
        self.has_one_stream = True  # so far; what is freed on it can then be reused at once
        self._owned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._graphs: weakref.WeakSet[capture.Graph] = weakref.WeakSet()
        self._pool: object = None
        self._capture_stream: torch.Stream | None = None  # a pool gives a block only to the stream that freed it
        self._last_stream: torch.Stream | None = None

    def begin_call(self) -> None:
        stream = torch.accelerator.current_stream(self.device.index)
        if self._last_stream is not None and stream != self._last_stream:
            stream.wait_stream(self._last_stream)
            self.has_one_stream = False
        self._last_stream, self.is_running = stream, True
        self.call += 1

    @contextlib.contextmanager
    def capturing(self) -> Iterator[capture.Graph]:
        module = torch.get_device_module(self.device)
        holder = next(iter(self._graphs), None)  # a pool dies with its last graph
        if holder is None:
            self._pool, self._capture_stream = module.graph_pool_handle(), module.Stream(self.device)
        with capture.capturing(self.device, self._pool, self._capture_stream) as graph:
            yield graph
        self._graphs.add(graph)

    def own(self, tensors: Sequence[torch.Tensor]) -> None:
        """Notes tensors that later calls overwrite."""
        self._owned.update(tensor.untyped_storage() for tensor in tensors)

    def release(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        """Gives the same values in memory that no later call overwrites. A result that was left unset stays None."""
        if not self._owned:
            return tensors
        free = list(tensors)
        positions = [k for k, t in enumerate(tensors) if t is not None and t.untyped_storage() in self._owned]
        for k in positions:
            free[k] = empty_like(tensors[k])
        copy_all([free[k] for k in positions], [tensors[k] for k in positions])
        return free


class StaticScalar:
    """Keeps a number from the CPU at an address where graphs read it. It is written only when it has changed."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._tensor = torch.empty((), dtype=dtype, device=device)
        self._text = ""  # unlike the value, it tells 0.0 from -0.0, and NaN equals itself

    def __call__(self, source: torch.Tensor) -> torch.Tensor:
        if (text := repr(source.item())) != self._text:
            self._tensor.fill_(source.to(self._tensor.dtype).item())
            self._text = text
        return self._tensor
