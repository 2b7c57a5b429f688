"""Implements `check_numerics`: each call runs the graph in eager, and compares every kernel's results with that run.

A result that passes is replaced by eager's. So each kernel starts from eager's inputs, and rounding does not add up.
"""

import functools
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from npu_inductor import plan as plans
from npu_inductor.codegen import outline
from npu_inductor.debug import eager, probes
from npu_inductor.debug.repro import Repro
from npu_inductor.errors import NumericsError
from npu_inductor.frontend.decompositions import rng_ops
from npu_inductor.frontend.higher_order_ops import all_nodes
from npu_inductor.ir import nodes
from npu_inductor.ir.buffers import Buffer
from npu_inductor.ir.steps import Effect
from npu_inductor.runtime import strides, torch_internals
from npu_inductor.runtime.executor import Executable

# An element may differ by this much of its own size plus its tensor's mean size.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# Where sums cancel that is too strict, so it may also differ by this many times eager's own rounding error.
_ROUNDING_FACTOR = 4
_MASK_SIZE = 1e4

log = logging.getLogger("npu_inductor")


class CheckedExecutable(Executable):
    """Shows `plan` to the report, and runs the same kernels one at a time. `build` makes a program runnable."""

    def __init__(
        self, repro: Repro, program: nodes.Program, plan: plans.Plan, build: Callable[[nodes.Program], Executable]
    ) -> None:
        self.plan, self.repro, self.program = plan, repro, program
        self.constants, self.library, self.launcher = {}, None, None  # the plan itself never runs
        steps = list(nodes.all_steps(program.steps))
        self.entries = dict(zip(filter(outline.is_shown, steps), plans.all_entries(plan.outline), strict=True))
        # The graph that was lowered, which a stage may have made from the one that was given.
        self.graph = next((value.path[0].graph for value in program.reference_values.values()), repro.module.graph)
        assert self.graph.owning_module is not None
        traced = {eager.identify(n): n for n in all_nodes(self.graph.owning_module) if n.op == "call_function"}
        called = {
            (step.op, step.origin.node)
            for step in steps
            if isinstance(step, nodes.Call) and Effect.ORDERED in step.effects
        }
        self.effects = called & traced.keys()
        # These draw numbers of their own, which cannot be eager's.
        self.random = {key for key, node in traced.items() if rng_ops.draws(node.target, node.args, dict(node.kwargs))}
        self.random -= self.effects
        self._running = threading.local()
        self._stepwise = build(probes.instrument(program, self.effects, lambda: self._running.check)).function()

    def function(self, boxed: bool = False) -> Callable[..., tuple[Any, ...]]:
        def run(*inputs: Any) -> tuple[Any, ...]:
            check = self._running.check = _Comparison(self, inputs)
            try:
                results = self._stepwise(*inputs)
            except NumericsError as error:
                self.repro.attach(error, check.inputs, run=True)
                raise
            finally:
                self._running.check = None
            log.info("check_numerics: %d results agree with eager", check.agreed)
            return results

        return (lambda inputs: run(*inputs)) if boxed else run


class _Snapshot(NamedTuple):
    """Holds a tensor as one of its writers left it."""

    step: nodes.Step
    value: torch.Tensor
    sources: list[str]  # the unchecked kernels behind that step


class _Comparison:
    """Compares the results of one call with eager's, as the listener of its probes."""

    def __init__(self, checked: CheckedExecutable, inputs: Sequence[Any]) -> None:
        self.checked, self.references = checked, checked.program.reference_values
        self.inputs = self._copied(inputs)
        self.eager = eager.EagerRun({reference.path for reference in self.references.values()}, checked.effects)
        self._run(self.eager)
        self.replays = {key: iter(results) for key, results in self.eager.results.items()}
        self.trips: list[int] = []
        self.agreed = 0
        self.drawn: set[nodes.Resource] = set()
        # For a tensor that eager has no value for: the kernels that it comes from, back to checked ones.
        self.unchecked: dict[nodes.Resource, list[str]] = {}
        self.snapshots: dict[Buffer, list[_Snapshot]] = {}

    def _copied(self, inputs: Sequence[Any]) -> list[Any]:
        plan = self.checked.plan
        return [
            strides.empty_like(value).copy_(value.detach()) if given and given.name in plan.mutated else value
            for given, value in zip(plan.inputs, inputs)
        ]

    def _run(self, run: eager.EagerRun) -> None:
        with torch.no_grad(), torch_internals.without_autocast():
            run.run(self.checked.graph, [*map(run.convert, self._copied(self.inputs))])

    @functools.cached_property
    def wide(self) -> eager.EagerRun:
        run = eager.WideRun(self.eager)
        try:
            self._run(run)
        except (RuntimeError, TypeError, KeyError, StopIteration) as error:
            log.debug("check_numerics: the float64 run stopped at %r, and later results get no allowance", error)
        return run

    def on_loop(self) -> None:
        self.trips.append(-1)

    def on_trip(self) -> None:
        self.trips[-1] += 1

    def on_leave(self) -> None:
        self.trips.pop()

    def on_effect(self, key: tuple[str, str]) -> object:
        for result in self.replays.get(key, ()):
            return result
        raise NumericsError(f"{key[0]} is reached more often than in eager, so a predicate before it is wrong.")

    def on_step(self, probe: probes.Probe, ran: object, *results: torch.Tensor | None) -> None:
        step, ran = probe.step, bool(ran)
        reads, writes = step.own_reads, step.own_writes
        drawn = not self.drawn.isdisjoint(reads) or any(
            (origin.op, origin.node) in self.checked.random for origin in step.origins
        )
        sources = list(dict.fromkeys(name for read in reads for name in self.unchecked.get(read, ())))
        names = self.checked.entries[step].kernels if step in self.checked.entries else ()
        for written in writes if ran else ():
            self.unchecked[written] = [*sources, *names]
        self.drawn |= writes if drawn and ran else set()
        for buffer, ours in zip(probe.buffers, results):
            if ours is None:
                continue
            if ran:
                self.snapshots.setdefault(buffer, []).append(_Snapshot(step, ours.clone(), sources))
            if buffer in probe.unfinished or not (snapshots := self.snapshots.pop(buffer, None)):
                continue
            theirs = self._value(self.eager, buffer)
            if theirs is None or (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
                continue
            is_our_work = any(taken.sources or not isinstance(taken.step, nodes.Call) for taken in snapshots)
            if is_our_work and buffer not in self.drawn:
                self._compare(buffer, ours, theirs, snapshots)
            if all(stride or size == 1 for size, stride in zip(ours.shape, ours.stride())):
                ours.detach().copy_(theirs)
                self.drawn.discard(buffer)
                self.unchecked.pop(buffer, None)

    def _value(self, run: eager.EagerRun, buffer: Buffer) -> torch.Tensor | None:
        reference = self.references[buffer]
        parts = run.values.get((reference.path, tuple(self.trips)), ())
        return parts[reference.part] if reference.part < len(parts) else None

    def _compare(self, buffer: Buffer, ours: torch.Tensor, theirs: torch.Tensor, snapshots: list[_Snapshot]) -> None:
        ours, theirs = _as_reals(ours.detach().cpu()), _as_reals(theirs.cpu())
        excess = _excess(ours, theirs, 0.0, self.eager.has_undefined)
        if excess.any() and theirs.is_floating_point():
            if (exact := self._value(self.wide, buffer)) is not None and _as_reals(exact).shape == theirs.shape:
                rounding = float((theirs.double() - _as_reals(exact)).abs().nan_to_num(0, 0, 0).max())
                excess = _excess(ours, theirs, _ROUNDING_FACTOR * rounding, self.eager.has_undefined)
        if not excess.any():
            self.agreed += 1
            return
        index = tuple(int(k) for k in torch.unravel_index(excess.argmax(), excess.shape)) if excess.dim() else ()
        # Of several writers, the one that left the element as it is now.
        step, _, sources = next(
            taken for taken in snapshots if repr(taken.value[index].item()) == repr(ours[index].item())
        )
        entry = self.checked.entries[step]
        kernel = " then ".join(entry.kernels) or entry.ops[0]
        lines = [
            f"{kernel} differs from eager in {int(excess.count_nonzero())} of {excess.numel()} elements"
            + (f", on trip {self.trips[-1] + 1} of its loop." if self.trips else "."),
            f"  worst: {list(index)} is {ours[index].item()!r}, and eager has {theirs[index].item()!r}",
            f"  result: {ours.dtype}{list(ours.shape)}, of {self.references[buffer].path[-1].target}",
            f"  ops: {', '.join(dict.fromkeys(entry.ops))}",
            *(f"  at {location}: {self.checked.plan.lines[location]}" for location in entry.locations),
        ]
        if sources:
            lines.append(
                f"  It reads results that eager has no value for, from {', '.join(sources)}: suspect those too."
            )
        error = NumericsError("\n".join(lines))
        error.kernel, error.location, error.index = kernel, next(iter(entry.locations), ""), index
        raise error


def _as_reals(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _excess(ours: torch.Tensor, theirs: torch.Tensor, allowance: float, has_undefined: bool) -> torch.Tensor:
    """Says by how much each element is wrong, and 0 where it passes."""
    same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    if has_undefined:
        same |= theirs.isnan() | (theirs == eager.undefined(theirs.dtype))
    difference = (ours.double() - theirs.double()).abs().nan_to_num(nan=torch.inf, posinf=torch.inf)
    if not theirs.is_floating_point():
        return difference.clamp(min=1).masked_fill(same, 0)
    size = theirs.double().abs().nan_to_num(0, 0, 0)
    # Masks hold huge numbers, which would drown the rest in a mean.
    ordinary = size[size < _MASK_SIZE]
    limit = TOLERANCES[theirs.dtype] * (size + (ordinary.mean() if ordinary.numel() else 0))
    spacing = torch.finfo(theirs.dtype).tiny * torch.finfo(theirs.dtype).eps
    return difference.masked_fill(same | (difference <= limit + allowance + spacing), 0)
