"""`export`: compiles a model ahead of time into one file."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from npu_inductor import __version__, pipeline, recording
from npu_inductor.debug import stages
from npu_inductor.debug.repro import Repro
from npu_inductor.errors import ExportError, OptionError
from npu_inductor.frontend import exported, signature
from npu_inductor.options import Options
from npu_inductor.runtime import artifact, loading, records, toolchain, weights
from npu_inductor.runtime import plan as plans
from npu_inductor.runtime.interface import Manifest

_CPU_ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu.default"


def export(
    model: Any,
    args: Any,
    path: str | os.PathLike[str],
    dynamic_shapes: Any = None,
    options: Mapping[str, Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Path:
    """`model` is a Module, a function or an ExportedProgram, which needs no example arguments.

    `args`, `kwargs` and `dynamic_shapes` are as in `torch.export.export`. Weights are frozen, unless calls update them.
    """
    parsed = Options.parse(options)
    if parsed.check_numerics:
        raise OptionError("check_numerics needs the model's graph at run time, so it cannot be exported")
    # oneDNN's fused ops exist on no accelerator.
    portable = parsed.target in ("ascend", "cuda")
    with torch.backends.mkldnn.flags(False, None, None, None) if portable else contextlib.nullcontext():
        module, program = _capture(model, args, kwargs or {}, dynamic_shapes)
        with exported.tracing_again(program) as traced:
            dynamic = signature.dynamic_sizes(program, traced, dynamic_shapes)
            traced.graph.meta["may_be_empty"] = {symbol for symbol, size in dynamic.items() if size.lower < 1}
            plan, constants = pipeline.compile_graph(traced.graph, parsed, traced.frozen)
            interface = signature.describe(program, module, traced, dynamic)
    plan = dataclasses.replace(plan, inputs=tuple(plan.inputs[position] for position in signature.kept_inputs(traced)))
    plan = records.rewrite(plan, _for_any_device) if portable else plan
    plan = records.rewrite(plan, _any_workspace)
    _refuse_objects(plan, constants)
    state = dict(traced.state.values())
    if clashes := state.keys() & constants.keys():  # a buffer may have any name
        renamed = {name: f"{name} (state)" for name in clashes}
        state = {renamed.get(name, name): value for name, value in state.items()}
        inputs = (
            dataclasses.replace(given, weight=renamed.get(given.weight or "", given.weight))
            for given in interface.inputs
        )
        interface = dataclasses.replace(interface, inputs=tuple(inputs))
    layouts, packed = weights.pack({**state, **constants})
    manifest = Manifest(
        format=artifact.FORMAT,
        version=plans.FORMAT_VERSION,
        producer=f"npu-inductor {__version__}",
        torch=str(torch.__version__),
        target=plan.target,
        device=plan.device,
        interface=interface,
        weights=layouts,
        system=loading.system() if plan.units else "",
        isa=plan.isa,
        soc=plan.soc,
        cann=plan.cann,
    )
    with stages.blaming("build", plan), Repro(traced.graph, parsed, traced.frozen).attached():
        library = toolchain.build([plan.header + unit for unit in plan.units], plan.isa) if plan.units else None
    artifact.write(path, manifest, plan, packed, library)
    for report in recording.active():
        report.add(plan)
    return Path(path)


def _capture(
    model: Any, args: Any, kwargs: Mapping[str, Any], shapes: Any
) -> tuple[torch.nn.Module | None, torch.export.ExportedProgram]:
    if isinstance(model, torch.export.ExportedProgram):
        if shapes is not None:
            raise ExportError("an ExportedProgram's sizes are settled: give dynamic_shapes to torch.export.export")
        return None, model
    if isinstance(args, torch.Tensor):
        args = (args,)
    if not isinstance(args, tuple | list):
        raise ExportError(f"args must be a tuple of example arguments, not a {type(args).__name__}")
    module = exported.as_module(model)
    return module, exported.capture(module, tuple(args), kwargs, shapes)


def _for_any_device(record: Any) -> Any:
    """Tracing on the CPU picks the CPU's attention. Leave the choice to the device that runs it."""
    if not (isinstance(record, plans.Call) and record.op == _CPU_ATTENTION):
        return record
    kwargs = {**dict(zip(("dropout_p", "is_causal"), record.args[3:])), **record.kwargs, "enable_gqa": True}
    op = "aten.scaled_dot_product_attention.default"
    # The second result is for the backward alone.
    return dataclasses.replace(record, op=op, args=record.args[:3], kwargs=kwargs, results=record.results[0])


def _any_workspace(record: Any) -> Any:
    """Tracing mispredicts the size of a recurrent layer's last result, which only a backward reads."""
    if not (isinstance(record, plans.Call) and record.op == "aten.mkldnn_rnn_layer.default" and record.results[-1]):
        return record
    return dataclasses.replace(record, results=(*record.results[:-1], plans.Variable(record.results[-1].name)))


def _refuse_objects(plan: plans.Plan, constants: Mapping[str, Any]) -> None:
    for name, value in constants.items():
        if not weights.is_storable(value):
            calls = (step for step in plans.all_steps(plan.steps) if isinstance(step, plans.Call))
            user = next((call for call in calls if repr(plans.Variable(name)) in repr(call)), None)
            where = f"{user.op} at {user.location}" if user else "the program"
            raise ExportError(f"{where} needs a {type(value).__name__}, and an artifact can hold only plain tensors")
