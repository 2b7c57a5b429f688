"""Makes the functions that run a loaded plan."""

import functools
import sys
from collections.abc import Collection

import torch
from torch.autograd import forward_ad

from npu_inductor import plan as plans
from npu_inductor.errors import DifferentiationError
from npu_inductor.plan import def_use
from npu_inductor.plan.expressions import identifier
from npu_inductor.runtime import torch_internals
from npu_inductor.runtime.device_graphs.cutting import device_function
from npu_inductor.runtime.device_graphs.memory import GraphMemory
from npu_inductor.runtime.function_writer import Function
from npu_inductor.runtime.host import recycling
from npu_inductor.runtime.plan_writer import LoadedPlan, PlanWriter


class Executable(LoadedPlan):
    @functools.cached_property
    def graph_memory(self) -> GraphMemory:
        return GraphMemory(torch.device(self.plan.device))

    def share_graph_memory(self, other: "Executable") -> None:
        """Has the functions that are made from now on use the pool of another part of the same program."""
        if self.on_device and other.plan.device == self.plan.device:
            self.graph_memory = other.graph_memory

    def function(self, boxed: bool = False) -> Function:
        """Makes the plan's function. A boxed one takes one list and empties it, so that inputs can be freed early."""
        return device_function(self, boxed, self.graph_memory) if self.on_device else PlanWriter(self).program(boxed)


def with_restrided_inputs(executable: Executable, donated: Collection[int] = ()) -> Function:
    """Wraps the plan's boxed function, so that it takes inputs of any layout, as a backward must.

    No guard checks what hooks make of saved tensors, nor gradients, which a flag may zero, negate or conjugate.
    Of the `donated` positions, one that the plan overwrites gets a copy if its tensor may be seen again.
    """
    writer, inputs = PlanWriter(executable), executable.plan.inputs
    overwritten = {given.name: k for k in donated if (given := inputs[k]) and given.name in executable.plan.mutated}
    addressed = def_use.addressed(executable.plan) - (set(executable.plan.mutated) - overwritten.keys())
    names = "".join(f"{identifier(given.name) if given else '_'}, " for given in inputs)
    writer.line(f"[{names}] = args")
    writer.line(f"if {writer.hold(torch_internals.dual_level)}() >= 0: {writer.hold(_refuse_tangents)}(args)")
    writer.bind(executable.plan.bindings)
    for position, given in enumerate(inputs):
        if isinstance(given, plans.Tensor) and (name := given.name) in addressed:
            layout = writer.layout(given)
            differs = f"({name}.shape, {name}.stride(), {name}.dtype) != ({layout})"
            flagged = f"{name}.is_neg() or {name}.is_conj() or not {name}.data_ptr()"
            writer.line(f"if {differs} or {flagged}: args[{position}] = {writer.hold(_restride)}({name}, {layout})")
    writer.line(f"{names.replace(', ', ' = ')}None")  # the plan frees each input when it is done with it
    if overwritten:
        writer.line(f"{writer.hold(_take_over)}(args, {tuple(overwritten.values())})")
    writer.line(f"return {writer.hold(executable.function(boxed=True))}(args)")
    return writer.finish(["args"])


def _holders(args: list[torch.Tensor], position: int) -> tuple[int, int, int]:
    """Counts the references to a tensor from Python and from C++, and those to its storage."""
    storages = torch_internals.storage_users(args[position].untyped_storage())
    return sys.getrefcount(args[position]), torch_internals.tensor_users(args[position]), storages


def _take_over(args: list[torch.Tensor], positions: tuple[int, ...]) -> None:
    """Replaces each of these arguments by a copy, unless the list is its only holder and the graph is not retained."""
    # What the counts include differs between releases, so they are measured on a tensor that nobody else holds.
    unheld = (
        None if torch_internals.keeps_graph() else _holders([torch_internals.empty_on_cpu((1,), (1,), torch.uint8)], 0)
    )
    for position in positions:
        # NumPy and other processes hold memory in ways of their own.
        if _holders(args, position) != unheld or not recycling.is_private(args[position].untyped_storage()):
            args[position] = args[position].detach().clone()


def _refuse_tangents(values: list[object]) -> None:
    if any(isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None for value in values):
        raise DifferentiationError(
            "a compiled backward was given a dual tensor. Call the forward inside the dual level: it then runs eagerly."
        )


def _restride(
    tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    with torch.no_grad():
        if torch_internals.is_zero_by_flag(tensor):
            tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        return torch_internals.restride(tensor.resolve_neg().resolve_conj(), shape, strides, dtype, "autograd")
