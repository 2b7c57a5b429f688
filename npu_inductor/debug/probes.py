"""Inserts Python callbacks between a program's steps, so that `check_numerics` can look at each result."""

import itertools
from collections.abc import Callable, Collection, Set
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import torch

from npu_inductor.ir import nodes
from npu_inductor.ir.buffers import Buffer, Opaque
from npu_inductor.ir.contractions import Contraction
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel, Origin, Store
from npu_inductor.ir.steps import Effect, buffers_in
from npu_inductor.ir.values import Access


class Probe(NamedTuple):
    step: nodes.Step
    buffers: tuple[Buffer, ...]  # those that it wrote, and that stand for a value of the graph
    unfinished: Set[nodes.Resource]  # later steps write to these too


class Listener(Protocol):
    """Follows one call. `on_trip` comes first in each trip of a loop, and `on_effect` stands in for an op."""

    def on_loop(self) -> None: ...
    def on_trip(self) -> None: ...
    def on_leave(self) -> None: ...
    def on_effect(self, key: tuple[str, str]) -> object: ...
    def on_step(self, probe: Probe, ran: object, *results: torch.Tensor | None) -> None: ...


def instrument(
    program: nodes.Program, effects: Collection[tuple[str, str]], listener: Callable[[], Listener]
) -> nodes.Program:
    """Returns a program that reports to the `listener` of the running call, and asks it for the `effects`' results."""
    constants: dict[Any, Any] = dict(program.constants)
    numbers = itertools.count()

    def hold(function: Callable[..., object]) -> Opaque:
        holder = Opaque(f"probe{next(numbers)}")
        constants[holder] = function
        return holder

    def call(function: Callable[..., object], *args: object) -> nodes.Call:
        return nodes.Call(nodes.PYTHON_CALL, (hold(function), *args), {}, None, Origin("probe"), effects=Effect.ORDERED)

    def region(steps: nodes.Region, later: frozenset[nodes.Resource]) -> nodes.Region:
        backwards: list[nodes.Step] = []
        for step in reversed(steps):
            backwards += reversed(around(step, later))
            later |= step.writes
        return tuple(reversed(backwards))

    def around(step: nodes.Step, later: frozenset[nodes.Resource]) -> list[nodes.Step]:
        if isinstance(step, nodes.If):
            return [replace(step.with_regions(*(region(inner, later) for inner in step.regions)), decision=None)]
        buffers = tuple(buffer for buffer in step.own_writes if buffer in program.reference_values)
        views = tuple(program.reference_values[buffer].view for buffer in buffers)  # type: ignore[index]
        probe = Probe(step, buffers, later)  # type: ignore[arg-type]
        before: list[nodes.Step] = []
        ran: object = True
        if isinstance(step, Kernel | Contraction) and step.when is not None:
            rank = step.rank if isinstance(step, Kernel) else 0
            flag = Buffer(f"ran{next(numbers)}", torch.bool, (), (), buffers_in(step.writes)[0].device)
            store = Store(Access(flag, torch.bool, Index.constant(0, rank)), step.when)
            before, ran = [Kernel((1,) * rank, rank, (store,)).simplified()], flag.whole
        after = call(lambda *values: listener().on_step(probe, *values), ran, *views)
        if isinstance(step, nodes.LoopStep):
            first, *rest = (region(inner, frozenset()) for inner in step.regions)
            loop = step.with_regions((call(lambda: listener().on_trip()), *first), *rest)
            return [call(lambda: listener().on_loop()), loop, call(lambda: listener().on_leave()), after]
        if isinstance(step, nodes.Call) and (key := (step.op, step.origin.node)) in effects:
            stand_in = hold(lambda: listener().on_effect(key))
            return [replace(step, op=nodes.PYTHON_CALL, args=(stand_in,), kwargs={}, reason=None), after]
        return [*before, step, after]

    return replace(program, steps=region(program.steps, frozenset()), constants=constants)
