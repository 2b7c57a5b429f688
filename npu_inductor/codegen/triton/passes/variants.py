"""The step that a kernel becomes on a Triton target: the ways to run it, among which each call chooses.

What only a call knows decides: sizes that another split or tile suits better, addresses past 32 bits, a demand for
deterministic algorithms, or a device compiler that finds a tile too large.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from npu_inductor.codegen.triton.passes.tiling import Tiling
from npu_inductor.ir import sizes as sz
from npu_inductor.ir.buffers import Buffer
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.scalar_ops import I64
from npu_inductor.ir.steps import Origin, Resources, Step
from npu_inductor.ir.tools.printer import dtype_name
from npu_inductor.plan.expressions import Expr


class KernelVariant(NamedTuple):
    """One of the kernels that a launch may run. All of a launch's variants store the same values."""

    kernel: Kernel
    serves: sz.Scalar = True  # whether it is right at the sizes of a call
    index_type: torch.dtype = I64
    atomic: bool = False  # its stores combine by atomics, so that its outer axes may collide
    is_fallback: bool = False  # it runs only at sizes that no other variant serves
    may_summarise: bool = False  # a row that does not stay on chip may take fewer sweeps
    tiling: Tiling | None = None
    time: Expr | None = None  # as estimated at the sizes of a call; None if the variants' order decides

    @property
    def is_repeatable(self) -> bool:
        """Tells whether its results repeat bit for bit."""
        return not (self.atomic and any(store.access.dtype.is_floating_point for store in self.kernel.stores))

    @property
    def caption(self) -> str:
        parts = [f"{dtype_name(self.index_type)} indices", *["atomic"] * self.atomic]
        if self.tiling:
            parts.append(f"tile {self.tiling.extents}")
        return ", ".join(parts if self.serves is True else [*parts, f"if {self.serves}"])


class Split(NamedTuple):
    """Launches that together do the work of one kernel, and the scratch buffers between them."""

    wanted: sz.Scalar  # whether it is for the sizes of a call
    launches: tuple[tuple[KernelVariant, ...], ...]
    scratch: tuple[Buffer, ...] = ()

    @staticmethod
    def of(kernels: Iterable[Kernel], wanted: sz.Scalar = True, scratch: Iterable[Buffer] = ()) -> "Split":
        return Split(wanted, tuple((KernelVariant(kernel),) for kernel in kernels), tuple(scratch))


@dataclass(frozen=True, eq=False)
class Dispatch(Step):
    """Does the work of `source` by the first split that is wanted. The last always is."""

    source: Kernel
    splits: tuple[Split, ...]

    @property
    def reads(self) -> Resources:
        return self.source.reads

    @property
    def writes(self) -> Resources:
        return self.source.writes

    @property
    def origins(self) -> tuple[Origin, ...]:
        return self.source.origins

    @property
    def forms(self) -> tuple[tuple[str, Kernel], ...]:
        variants = (
            (f"launch {number}{'' if split.wanted is True else f' when {split.wanted}'}: {one.caption}", one.kernel)
            for split in self.splits
            for number, launch in enumerate(split.launches, start=1)
            for one in launch
        )
        return ("source", self.source), *variants  # the report describes a step by its first form


def map_splits(program: Program, change: Callable[[Split], Iterable[Split]]) -> Program:
    """Replaces each split by those that `change` gives for it."""

    def changed(step: Step) -> Step:
        if not isinstance(step, Dispatch):
            return step
        return replace(step, splits=tuple(new for split in step.splits for new in change(split)))

    return program.map_regions(lambda region: tuple(map(changed, region)))


def map_variants(program: Program, change: Callable[[KernelVariant], Iterable[KernelVariant]]) -> Program:
    """Replaces each variant by those that `change` gives for it, the preferred one first."""

    def changed(split: Split) -> list[Split]:
        launches = (tuple(new for variant in launch for new in change(variant)) for launch in split.launches)
        return [split._replace(launches=tuple(launches))]

    return map_splits(program, changed)
