"""Removes the steps and stores whose results nothing uses."""

from dataclasses import replace

from npu_inductor.ir import nodes
from npu_inductor.ir.buffers import Buffer
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.steps import Effect, Region, Resource, all_steps
from npu_inductor.ir.values import Assertion, Checked, walk
from npu_inductor.passes import Context

_KEPT = Effect.ORDERED | Effect.COMMUNICATES


def eliminate_dead_code(program: Program, context: Context) -> Program:
    live = set(nodes.resources(program.outputs) | program.given | _asserted(program))
    return replace(program, steps=_sweep(program.steps, live))


def _asserted(program: Program) -> set[Buffer]:
    """Finds what the user's assertions store, which is all that keeps them."""
    kernels = (step for step in all_steps(program.steps) if isinstance(step, Kernel) and step.checks)
    return {
        store.access.buffer
        for kernel in kernels
        for store in kernel.stores
        if any(isinstance(value, Checked) and isinstance(value.fault, Assertion) for value in walk([store.value]))
    }


def _sweep(region: Region, live: set[Resource]) -> Region:
    """Walks backwards, adding to `live` what each kept step reads."""
    kept = []
    for step in reversed(region):
        if not (step.effects & _KEPT or step.writes & live):
            continue
        if isinstance(step, Kernel):
            stores = tuple(store for store in step.stores if store.access.buffer in live)
            step = step if len(stores) == len(step.stores) else replace(step, stores=stores).simplified()
        elif (
            isinstance(step, nodes.Call) and isinstance(step.results, tuple) and Effect.COMMUNICATES not in step.effects
        ):
            step = _without_unused_results(step, live)
        elif isinstance(step, nodes.Switch):
            step = step.with_regions(*(_sweep(inner, live) for inner in step.regions))
        elif isinstance(step, nodes.LoopStep):
            step = _sweep_loop(step, live)
        live |= step.own_reads
        kept.append(step)
    return tuple(reversed(kept))


def _without_unused_results(call: nodes.Call, live: set[Resource]) -> nodes.Call:
    """Drops unused results, since tracing may be wrong about one that was not asked for."""
    assert isinstance(call.results, tuple)
    needed = live | {binding.tensor for binding in call.bindings} if call.bindings else live
    results = tuple(None if isinstance(made, Buffer) and made not in needed else made for made in call.results)
    return call if results == call.results else replace(call, results=results)


def _sweep_loop(loop: nodes.LoopStep, live: set[Resource]) -> nodes.LoopStep:
    if isinstance(loop, nodes.While):
        loop = replace(loop, history=tuple(entry for entry in loop.history if entry[1] in live))
    live |= loop.own_reads
    while True:  # what one trip reads, the trip before must write
        known = len(live)
        regions = [_sweep(inner, live) for inner in reversed(loop.regions)]
        if len(live) == known:
            break
    if isinstance(loop, nodes.For):
        loop = replace(loop, results=tuple(buffer for buffer in loop.results if buffer in live))
    return loop.with_regions(*reversed(regions))
