"""Hears of graph breaks through Dynamo's log, the one place that tells of all, even where nothing is compiled."""

import contextlib
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator

from torch._dynamo import convert_frame, eval_frame, symbolic_convert
from torch._dynamo.utils import graph_break_dup_warning_checker

from npu_inductor.autograph import source
from npu_inductor.autograph.dynamo import tracing
from npu_inductor.autograph.graph_breaks import GraphBreak

_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (?:torch_dynamo_resume_in_)?(.*?)(?:_at_\d+)?$', re.MULTILINE)
_ON_DATA = re.compile(r"data.dependent (branching|jump|expression)|Tensor\.item\(\)|range\(\)|local_scalar_dense", re.I)
_ADVICE = "npu_inductor.autograph(model) keeps branches and loops on tensors in the graph."


class _Listener(logging.Filter):
    """Reads the log while anyone listens, and lets through only what the user had turned on."""

    def __init__(self, log: logging.Logger) -> None:
        super().__init__()
        self.log, self.lock, self.level, self.is_shown = log, threading.Lock(), logging.NOTSET, False
        self.callbacks: list[Callable[[GraphBreak], None]] = []

    def add(self, callback: Callable[[GraphBreak], None]) -> None:
        with self.lock:
            if not self.callbacks:
                self.level, self.is_shown = self.log.level, self.log.isEnabledFor(logging.DEBUG)
                self.log.addFilter(self)
                self.log.setLevel(logging.DEBUG)
            self.callbacks.append(callback)
            graph_break_dup_warning_checker.reset()  # or a break that was logged before comes without its stack

    def remove(self, callback: Callable[[GraphBreak], None]) -> None:
        with self.lock:
            self.callbacks.remove(callback)
            if not self.callbacks:
                self.log.setLevel(self.level)
                self.log.removeFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        if found := _parsed(record.getMessage()):
            for callback in set(self.callbacks):
                callback(found)
        return self.is_shown


_listener = _Listener(symbolic_convert.graph_break_log)


@contextlib.contextmanager
def listening(callback: Callable[[GraphBreak], None]) -> Iterator[None]:
    """Calls back at each graph break, on the thread that is compiling."""
    _listener.add(callback)
    try:
        yield
    finally:
        _listener.remove(callback)


def _parsed(message: str) -> GraphBreak | None:
    reason, _, stack = message.partition("User code traceback:")
    frames = [frame for frame in _FRAME.findall(stack) if not source.is_library(frame[0])]
    if not frames:
        return None
    filename, line, function = frames[-1]
    location, reason = f"{filename}:{line}", tracing.summary(reason.partition("Graph Break Reason: ")[2])
    if why := tracing.refusals.get(location):
        return GraphBreak(f"{reason} autograph left it to Python, since {why.rstrip('.')}.", location)
    if not _ON_DATA.search(reason):
        return GraphBreak(reason, location)
    if why := source.failures.get((filename, function)):
        return GraphBreak(f"{reason} autograph left it to Python, since {why}.", location)
    return GraphBreak(reason, location, "" if os.path.dirname(source.__file__) in stack else _ADVICE)


def retry_skipped_frames() -> None:
    """Has Dynamo look again at the functions that it gave up, and so tell why. They have no graphs to lose."""
    for code in (reference() for reference in convert_frame.input_codes.seen):
        if code and not eval_frame._debug_get_cache_entry_list(code):
            eval_frame.reset_code(code)
