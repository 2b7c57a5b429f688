"""Runs each workload in a process of its own, so that none inherits another's heap or graphs."""

import multiprocessing
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess

from benchmarks.decoding import DECODE_WORKLOADS
from benchmarks.device_workloads import DEVICE_WORKLOADS
from benchmarks.measure import Result, measure
from benchmarks.workloads import WORKLOADS

SUITES = {"host": WORKLOADS + DECODE_WORKLOADS, "accelerator": DEVICE_WORKLOADS}
Position = tuple[str, int]  # a suite, and a place in it


def context_for(device: str) -> BaseContext:
    return multiprocessing.get_context("fork" if device == "cpu" else "spawn")  # a device's runtime cannot be forked


def measure_together(positions: Sequence[Position], device: str, *args: object) -> Iterator[Result | str]:
    """Yields each result, or what went wrong. The workloads compile at once, and are then timed one at a time."""
    context = context_for(device)
    links = [context.Pipe() for _ in positions]
    children = [context.Process(target=_child, args=(link[1], k, device, *args)) for link, k in zip(links, positions)]
    for child in children:
        child.start()

    def receive(link: Connection, child: BaseProcess) -> Result | str | None:
        wait([link, child.sentinel])
        return link.recv() if link.poll() else f"its process died with status {child.join() or child.exitcode}"

    problems = [receive(link, child) for (link, _), child in zip(links, children)]
    for problem, (link, _), child in zip(problems, links, children):
        if not problem:
            link.send("go")
        yield problem or receive(link, child)
    for (link, _), child in zip(links, children):
        link.send("end")
        child.join()


def _child(link: Connection, position: Position, *args: object) -> None:
    def take_turn() -> None:
        link.send(None)
        link.recv()

    try:
        link.send(measure(SUITES[position[0]][position[1]], *args, take_turn))
    except Exception:
        link.send(traceback.format_exc())
    link.recv()  # tearing a process down would disturb the next one's timing
