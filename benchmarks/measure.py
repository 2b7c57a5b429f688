"""Measures one workload: every contender is checked against eager, and then all are timed in turns."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, TypedDict

import torch
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

import npu_inductor
from benchmarks import runtimes
from benchmarks.runtimes import RUNTIMES, Step
from benchmarks.workloads import Case, Workload
from npu_inductor.runtime.host import huge_pages, native, recycling

OURS, OURS_TUNED, READING = "ours", "ours tuned", "reading the bytes"


class Result(TypedDict, total=False):
    family: str
    workload: str
    seconds: dict[str, float]  # this and the next three go by contender
    kernel_seconds: dict[str, float]
    failures: dict[str, str]
    peak_bytes: dict[str, int]
    bytes: int
    flops: int
    kernels: int
    fallbacks: int


def settings(device: str, frozen: bool) -> dict[str, dict[str, object]]:
    """Gives the arguments of `torch.compile` for each contender. Inductor has no backend for an npu."""

    def ours(**options: object) -> dict[str, object]:
        return {"backend": "npu_inductor", "options": options}

    if device == "cpu":
        tuned = {"options": {"freezing": frozen, "cpp_wrapper": True}}
        return {OURS: ours(freezing=frozen), "inductor": {}, "inductor tuned": tuned}
    peers = {} if device == "npu" else {"inductor": {}, "inductor tuned": {"mode": "reduce-overhead"}}
    return {OURS: ours(), OURS_TUNED: ours(freezing=frozen, graphs=True), **peers}


def step_of(function: Callable[..., Any], case: Case) -> Step:
    if not case.backward:
        return lambda: function(*case.args)
    is_module = isinstance(case.function, torch.nn.Module)
    leaves = list(case.function.parameters()) if is_module else [arg for arg in case.args if arg.requires_grad]

    def step() -> object:
        loss = function(*case.args)
        return loss.detach(), torch.autograd.grad(loss, leaves)

    return step


def own_entry(function: Callable[..., object]) -> Callable[..., object]:
    """Wraps a function in code of its own. Dynamo keeps graphs by code, and each would try its rivals' guards first."""
    scope = {"function": function, "__name__": __name__}
    exec("def entry(*args): return function(*args)", scope)
    return scope["entry"]


def interleaved(steps: dict[str, Step], wait: Step, seconds: float, rewind: Step = lambda: None) -> dict[str, float]:
    """Times a call as the median over rounds, in each of which every contender runs a batch of calls."""

    def batch(step: Step, calls: int) -> float:
        rewind()
        step()  # its code and data return to the caches
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        wait()
        return (time.perf_counter() - start) / calls

    calls = {name: max(1, int(0.005 / batch(step, 2))) for name, step in steps.items()}
    times: dict[str, list[float]] = {name: [] for name in steps}
    order, end = list(steps), time.perf_counter() + seconds
    while time.perf_counter() < end or len(times[order[0]]) < 7:
        order = order[1:] + order[:1]
        for name in order:
            times[name].append(batch(steps[name], calls[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def kernel_seconds(step: Step, wait: Callable[[], None], calls: int = 5) -> float:
    """Measures how long a GPU's kernels and copies run in one call."""
    wait()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            step()
        wait()
    on_device = (event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    return sum(event.device_time_total for event in on_device if not event.is_user_annotation) / 1e6 / calls


def peak_bytes(step: Step) -> int:
    """Measures the most that torch's CPU allocator holds for one call."""
    recycling.release()  # or a result would be made with no allocation, and go uncounted
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def measure(workload: Workload, device: str, seconds: float, peers: bool, take_turn: Step) -> Result:
    """Checks and times every contender. `take_turn` returns when nothing else runs on the machine."""
    module = torch.get_device_module(device)
    case, wait = workload.case(device), module.synchronize
    # The workloads that compile at once share the device's memory.
    release = (lambda: None) if device == "cpu" else module.empty_cache
    torch.set_grad_enabled(case.backward)
    steps = {"eager": step_of(case.function, case)}
    with FlopCounterMode(display=False) if workload.family == "models" else contextlib.nullcontext() as counter:
        wanted = steps["eager"]()

    def compiled(is_ours: bool, arguments: dict[str, Any]) -> Step:
        function, whole = (case.converted, True) if is_ours else (case.function, not case.is_plain)
        return step_of(torch.compile(own_entry(function), fullgraph=whole, dynamic=workload.dynamic, **arguments), case)

    makers: dict[str, Callable[[], Step]] = {
        name: functools.partial(compiled, name in (OURS, OURS_TUNED), arguments)
        for name, arguments in settings(device, not case.backward).items()
        if peers or name in (OURS, OURS_TUNED)
    }
    if peers and (device, workload.family, case.backward) == ("cpu", "models", False):
        makers |= runtimes.makers(case)

    failures = {}
    with npu_inductor.record() as report:
        for name, make in makers.items():
            release()
            try:
                # Inductor decides on freezing while Dynamo traces, before it sees its options.
                with torch._inductor.config.patch(
                    freezing=(name, device, case.backward) == ("inductor tuned", "cpu", False)
                ):
                    step = make()
                    for _ in range(1 if device == "cpu" else 4):  # the result to check is that of a replay
                        case.rewind()
                        got = step()
                torch.testing.assert_close(got, wanted, rtol=case.tolerance, atol=case.tolerance)
                steps[name] = step
            except Exception as error:
                if name in (OURS, OURS_TUNED):
                    raise
                failures[name] = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    if workload.family == "decode":
        # On a shared machine the bandwidth changes by the minute, so it is measured in the same rounds.
        steps[READING] = huge_pages.advise(torch.empty(case.weight_bytes // 4)).fill_(1).sum
    wait()
    release()
    take_turn()
    result = Result(
        family=workload.family, workload=workload.label, seconds=interleaved(steps, wait, seconds, case.rewind)
    )
    moved = case.weight_bytes + sum(t.nbytes for t in pytree.tree_leaves((case.args, wanted)))
    result |= {"failures": failures, "bytes": moved, "flops": counter.get_total_flops() if counter else 0}
    result |= {"kernels": len(report.kernels), "fallbacks": len(report.fallbacks)}
    if device == "cuda":
        result["kernel_seconds"] = {name: kernel_seconds(step, wait) for name, step in steps.items()}
    if device == "cpu":
        result["peak_bytes"] = {name: peak_bytes(step) for name, step in steps.items() if name not in RUNTIMES}
        result["peak_bytes"][OURS] += native.scratch_bytes()
    return result
