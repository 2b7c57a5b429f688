"""Fits an artifact to this machine, and makes it callable."""

import ctypes
import dataclasses
import os
import platform
from typing import Any

import torch

from npu_inductor import plan as plans
from npu_inductor.errors import ArtifactError, Error, ToolchainError
from npu_inductor.plan import codec
from npu_inductor.runtime import torch_internals
from npu_inductor.runtime.artifact import archive, arguments, weights
from npu_inductor.runtime.device_graphs.memory import mark_static
from npu_inductor.runtime.executor import Executable
from npu_inductor.runtime.host import native, toolchain

_DEVICE_TYPES = {"host": "cpu", "ascend": "npu", "cuda": "cuda"}


class LoadedProgram:
    """Runs an exported model, called as the model was. `state` has the buffers that calls update, by name."""

    def __init__(self, found: archive.Artifact, device: str | torch.device | None) -> None:
        self.manifest = manifest = found.manifest
        self.device = _choose_device(found.plan, device)
        moved = [relocate(compiled.plan, str(self.device)) for compiled in found.every_variant]
        self.plan = moved[0]
        places = {found.plan.device: self.plan.device}
        tensors = weights.place(manifest.weights, found.weights, places)
        inputs = [given for variant in manifest.interface.every_variant for given in variant.inputs]
        self.state = {given.weight: tensors[given.weight] for given in inputs if given.weight}
        for tensor in self.state.values():
            if any(plan.graphs for plan in moved) and tensor.layout == torch.strided:
                mark_static(tensor)
        runs = []
        for number, (plan, compiled) in enumerate(zip(moved, found.every_variant)):
            _check_ops(plan, manifest.torch)
            constants = {name: tensors[archive.weight_name(number, name)] for name in plan.constants}
            runs.append(Executable(plan, constants, _library(compiled, manifest.system)).function())
        self._call = arguments.entry_point(manifest.interface, moved, runs, self.state)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self._call(*args, **kwargs)

    def __repr__(self) -> str:
        names = ", ".join(parameter.name for parameter in self.manifest.interface.parameters if parameter.tree)
        return f"<npu_inductor program ({names}) for {self.plan.target} on {self.device}>"


def load(path: str | os.PathLike[str], device: str | torch.device | None = None) -> LoadedProgram:
    """Loads an artifact. It holds native code, so load only what you would run as a program.

    By default it runs on the current device of its target. One that was exported from CPU tensors for an accelerator
    runs in Triton's interpreter where there is no such device.
    """
    found = archive.read(path)
    try:
        return LoadedProgram(found, device)
    except ArtifactError as error:
        raise ArtifactError(f"cannot load {path}: {error}") from error.__cause__
    except Error:
        raise
    except (LookupError, ValueError, TypeError, AttributeError, SyntaxError, AssertionError) as error:
        raise ArtifactError(f"cannot load {path}: its plan is not valid ({error!r})") from error


def system() -> str:
    return f"{platform.system()} {platform.machine()}"


def _choose_device(plan: plans.Plan, asked: str | torch.device | None) -> torch.device:
    kind = _DEVICE_TYPES[plan.target]
    module = getattr(torch, kind, None)
    present = kind != "cpu" and module is not None and module.is_available()
    name, _, index = str(asked or (kind if present or plan.device != "cpu" else "cpu")).partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if name != kind:
        raise ArtifactError(f"it was exported for the {plan.target} target, which cannot run on {str(asked)!r}")
    if not (present and module):
        how = "Import torch_npu, or call npu_inductor.emulator.install(), first. " if kind == "npu" else ""
        raise ArtifactError(f"it needs a device of type {kind}. {how}With device='cpu' its kernels are interpreted.")
    if index and not (index.isdigit() and int(index) < module.device_count()):
        raise ArtifactError(f"this machine has no device {str(asked)!r}")
    return torch.device(kind, int(index) if index else module.current_device())


def relocate(plan: plans.Plan, device: str) -> plans.Plan:
    """Copies a plan, moving all that was on its own device to another."""

    def change(record: object) -> object:
        if isinstance(record, plans.Literal) and record.kind == "device":
            names_it = record.text in (plan.device, plan.device.partition(":")[0])
            return plans.Literal("device", device) if names_it else record
        if isinstance(record, plans.Tensor | plans.Plan) and record.device == plan.device:
            return dataclasses.replace(record, device=device)
        return record

    return plan if device == plan.device else codec.rewrite(plan, change)


def _check_ops(plan: plans.Plan, exporting_torch: str) -> None:
    for name in {step.op for step in plans.all_steps(plan.steps) if isinstance(step, plans.Call)}:
        try:
            torch_internals.find_op(name)
        except (AttributeError, RuntimeError):
            raise ArtifactError(
                f"it calls the operator {name}, which is not registered. Import the package that defines it first. "
                f"(It was exported with torch {exporting_torch}, and this is {torch.__version__}.)"
            ) from None


def _library(found: archive.LinkedPlan, built_on: str) -> ctypes.CDLL | None:
    plan = found.plan
    if not plan.units:
        return None
    names = list(toolchain.ISAS)
    usable = [name for name in names[names.index(toolchain.best_isa()) :] if toolchain.can_run(name)]
    if built_on != system():
        reason = f"it was built for {built_on}, and this is {system()}"
    elif plan.isa not in usable:
        reason = f"it was built for the instruction set {plan.isa}, and this CPU has only {usable[0]}"
    else:
        try:
            return native.load(found.library or b"")
        except ToolchainError as error:  # such as an older C library
            reason = f"its library does not load here ({error})"
    # The sources hold for any narrower vector, but skip the tails that a wider one would have.
    isa = next(name for name in usable if toolchain.ISAS[name].lanes <= toolchain.ISAS[plan.isa].lanes)
    try:
        return native.load(toolchain.build(plan.sources, isa))
    except ToolchainError as error:
        raise ArtifactError(
            f"{reason}. It can be rebuilt from its sources, but {error} Or export it with NPU_INDUCTOR_ISA={isa}."
        ) from error
