"""Defines what a kind of contraction supplies to be generated, and the step that it becomes.

The work around a template's `tl.dot` calls is described by ordinary kernels. They are legalized, narrowed, verified
and printed like any other, and `Fragments` writes them into the template's loops.
"""

import abc
from dataclasses import dataclass
from typing import NamedTuple

import torch

from npu_inductor.codegen.triton.contractions.fragments import Fragments
from npu_inductor.ir import sizes as sz
from npu_inductor.ir.buffers import View
from npu_inductor.ir.contractions import Contraction
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.steps import Resources, Step
from npu_inductor.ir.tools.printer import dtype_name
from npu_inductor.plan.triton_abi import WARPS

Constants = dict[str, int]
Grid = tuple[tuple[int | str, int | str], ...]  # as in `plan.Kernel`


class Tiles(NamedTuple):
    """The constants that a kernel is first built with, and the others that are worth timing."""

    constants: Constants
    candidates: tuple[Constants, ...] = ()
    serves: sz.Scalar = True  # whether they suit the sizes of a call


def neighbours(first: Constants) -> list[Constants]:
    """Lists the constants that have one of these halved or doubled. `tl.dot` takes no side shorter than 16."""
    changed = ((name, value) for name, own in first.items() for value in (own // 2, own * 2))
    return [first | {name: value} for name, value in changed if value >= (2 if name == WARPS else 16)]


class Template(abc.ABC):
    """Generates one contraction."""

    @abc.abstractmethod
    def kernels(self) -> tuple[Kernel, ...]:
        """Describes what it loads, computes and stores."""

    @abc.abstractmethod
    def tiles(self) -> list[Tiles]:
        """Lists tiles, of which a call takes the first that serves. The last always does."""

    @abc.abstractmethod
    def render(self, kernels: tuple[Kernel, ...], fragments: Fragments) -> tuple[str, Grid]:
        """Writes the source, given its kernels as the passes have left them."""


class Variant(NamedTuple):
    kernels: tuple[Kernel, ...]
    index_type: torch.dtype
    tiles: Tiles

    @property
    def caption(self) -> str:
        condition = "" if self.tiles.serves is True else f", if {self.tiles.serves}"
        return f"{dtype_name(self.index_type)} indices, {self.tiles.constants}{condition}"


@dataclass(frozen=True, eq=False, kw_only=True)
class Templated(Contraction):
    """Does the work of `source` in one launch, of the first variant that serves."""

    source: Contraction
    template: Template
    variants: tuple[Variant, ...]

    @property
    def title(self) -> str:
        return self.source.title

    @property
    def operands(self) -> tuple[object, ...]:
        return self.source.operands

    @property
    def results(self) -> tuple[View, ...]:
        return self.source.results

    @property
    def flops(self) -> int:
        return self.source.flops

    @property
    def bytes_moved(self) -> int:
        return self.source.bytes_moved

    @property
    def reads(self) -> Resources:
        return self.source.reads

    @property
    def writes(self) -> Resources:
        return self.source.writes

    @property
    def forms(self) -> tuple[tuple[str, Step], ...]:
        return ("source", self.source), *((one.caption, kernel) for one in self.variants for kernel in one.kernels)
