"""Writes the functions of a segment: those that allocate its results, and the one that is captured."""

import math
from collections.abc import Callable, Iterable, Set
from typing import NamedTuple

import torch

from npu_inductor import plan as plans
from npu_inductor.plan import copies, def_use
from npu_inductor.plan.expressions import identifier, to_python
from npu_inductor.runtime.device_graphs.capturing_writer import CapturingWriter
from npu_inductor.runtime.device_graphs.replay import Code
from npu_inductor.runtime.function_writer import Function
from npu_inductor.runtime.plan_writer import LoadedPlan, PlanWriter
from npu_inductor.runtime.strides import copy_into


class Signature(NamedTuple):
    scalars: list[str]
    tensors: list[str]
    leaving: list[str]  # the results that the user's code gets
    kept: list[str]  # the other results
    numbers: list[str]  # the symbols that it assigns

    @property
    def returned(self) -> list[str]:
        return self.tensors + self.leaving + self.kept + self.numbers


def names(listed: Iterable[str]) -> str:
    return "".join(f"{identifier(name)}, " for name in listed)


def write(loaded: LoadedPlan, steps: plans.Region, signature: Signature, may_run_directly: bool) -> Code:
    works = any(isinstance(step, plans.Launch | plans.Call) for step in plans.all_steps(steps))
    return Code(
        _ResultWriter(loaded, signature).setup(steps, may_run_directly),
        _ResultWriter(loaded, signature).allocate(steps),
        _FillingWriter(loaded, {*signature.leaving, *signature.kept}).function(steps, signature) if works else None,
        any(
            isinstance(step, plans.Call) and step.op.startswith("_c10d_functional.") for step in plans.all_steps(steps)
        ),
    )


def _launches(steps: plans.Region) -> int:
    return sum(isinstance(step, plans.Launch | plans.Call) for step in plans.all_steps(steps))


def _nbytes(tensor: plans.Tensor) -> str:
    return " * ".join(map(to_python, (getattr(torch, tensor.dtype).itemsize, *tensor.shape)))


class _ResultWriter(PlanWriter):
    """Writes only what the host does in a segment, which is enough to know the layouts of its results."""

    def __init__(self, loaded: LoadedPlan, signature: Signature) -> None:
        super().__init__(loaded)
        self._signature = signature

    def allocate(self, steps: plans.Region) -> Function:
        self._allocate(steps, self._signature.leaving)
        self.line(f"return ({names(self._signature.leaving)})")
        return self.finish(list(map(identifier, self._signature.scalars)))

    def setup(self, steps: plans.Region, may_run_directly: bool) -> Function:
        scalars, _, leaving, kept, numbers = self._signature
        budget, results = self.plan.copy_budget, {*leaving, *kept}
        share = budget * _launches(steps) // max(_launches(self.plan.steps), 1) if budget else 0

        def count(step: plans.Step, tensor: plans.Tensor) -> None:
            if def_use.symbols([tensor]):  # the budget leaves out the traffic that depends on the sizes
                self.line(f"spare -= {_nbytes(tensor)}")
            if isinstance(step, plans.Call) and tensor.name in results and not copies.has_out_variant(step.op, tensor):
                self.line(f"copied += {_nbytes(tensor)}")

        self.line(f"spare, copied = {to_python(share if may_run_directly and budget is not None else math.inf)}, 0")
        for symbol in numbers:  # a branch may leave one unset
            self.line(f"{identifier(symbol)} = None")
        self._allocate(steps, kept)
        self._outline(steps, count)
        self.line(f"return [{names(kept)}], [{names(numbers)}], max(spare, {copies.NEGLIGIBLE_BYTES}) - copied")
        return self.finish(list(map(identifier, scalars)))

    def _allocate(self, steps: plans.Region, wanted: list[str]) -> None:
        certain = def_use.layouts(step for step in steps if not isinstance(step, plans.If))
        for name in wanted:
            if name not in certain:
                self._tensor(plans.Tensor(name, "uint8", (0,), (1,), self.plan.device))
        made = set(wanted)
        self._outline(steps, lambda _, tensor: self._tensor(tensor) if tensor.name in made else None)

    def _outline(self, steps: plans.Region, visit: Callable[[plans.Step, plans.Tensor], None]) -> None:
        """Writes the scalar steps and the host's branches, and visits each tensor that is made."""
        for step in steps:
            if isinstance(step, plans.Assign | plans.Assert):
                self.step(step)
            elif isinstance(step, plans.For):  # what a trip makes dies with it
                if any(isinstance(inner, plans.Assign | plans.Assert) for inner in plans.all_steps(step.body)):
                    with self.counting(step):
                        self._outline(step.body, visit)
            elif not isinstance(step, plans.If):
                for tensor in def_use.layouts([step]).values():
                    visit(step, tensor)
            elif isinstance(step.predicate, plans.Computed):
                for header, side in zip((f"if {self.argument(step.predicate)}:", "else:"), step.regions):
                    with self.block(header):
                        self._outline(side, visit)
            else:
                self._outline(step.then + step.otherwise, visit)


class _FillingWriter(CapturingWriter):
    """Writes steps whose results are allocated ahead of the capture."""

    def __init__(self, loaded: LoadedPlan, results: Set[str]) -> None:
        super().__init__(loaded)
        self._results = results

    def function(self, steps: plans.Region, signature: Signature) -> Function:
        with self.guarded():
            self.with_arena(steps)
        given = signature.scalars + signature.tensors + signature.leaving + signature.kept
        return self.finish(list(map(identifier, given)))

    def _tensor(self, step: plans.Tensor) -> None:
        if step.name not in self._results:
            super()._tensor(step)

    def steps(self, steps: Iterable[plans.Step]) -> None:
        """Copies a call's result to its place after its last use here, since a collective's is whole only then."""
        steps, pending = list(steps), list[str]()
        last_use = {name: k for k, step in enumerate(steps) for name in def_use.variables([step])}
        for k, step in enumerate(steps):
            if isinstance(step, plans.Call) and (made := sorted(self._results & def_use.layouts([step]).keys())):
                if copies.has_out_variant(step.op, step.results):
                    step = copies.with_out(step)
                else:
                    pending += map(identifier, made)
                    self.line(f"[{names(f'{name}_out' for name in made)}] = {names(made)}")
            self.step(step)
            for name in (name for name in pending if last_use[name] == k):
                self.line(f"{name} = {name}_out if {name} is None else {self.hold(copy_into)}({name}_out, {name})")
            pending = [name for name in pending if last_use[name] > k]
