"""Collects the plans that are compiled, and Dynamo's graph breaks, into reports."""

import contextlib
import contextvars
from collections.abc import Iterator

from npu_inductor.autograph.dynamo import break_log
from npu_inductor.autograph.graph_breaks import GraphBreak
from npu_inductor.report import Report

_active: contextvars.ContextVar[tuple[Report, ...]] = contextvars.ContextVar("npu_inductor_reports", default=())


def active() -> tuple[Report, ...]:
    return _active.get()


def _add_graph_break(found: GraphBreak) -> None:
    for report in active():
        report.add_graph_break(found)


@contextlib.contextmanager
def record() -> Iterator[Report]:
    """Gives a report of all that this thread compiles inside the block, and of the backwards of those graphs."""
    report = Report()
    token = _active.set((*active(), report))
    try:
        with break_log.listening(_add_graph_break):
            yield report
    finally:
        _active.reset(token)
