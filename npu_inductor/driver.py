"""Takes one ATen graph through lowering, the passes, the cache and an emitter, and loads the plan."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import fx

from npu_inductor import pipeline
from npu_inductor.cache import plans
from npu_inductor.codegen.cpp.emitter import CppEmitter, build_ahead
from npu_inductor.codegen.plan_builder import make_plan
from npu_inductor.codegen.triton.emitter import TritonEmitter
from npu_inductor.debug import stages
from npu_inductor.debug.numerics import CheckedExecutable
from npu_inductor.debug.repro import Repro
from npu_inductor.errors import OptionError, ToolchainError
from npu_inductor.frontend.dynamo.torch_api import DONATED, STATIC_ADDRESS
from npu_inductor.frontend.eager_work import eager_work
from npu_inductor.frontend.higher_order_ops import all_nodes
from npu_inductor.frontend.lower import extern_calls, graph
from npu_inductor.ir.buffers import Buffer, View
from npu_inductor.ir.nodes import Call, CallKind, Program, Switch, While
from npu_inductor.ir.steps import Origin, all_steps
from npu_inductor.options import Options, suggest
from npu_inductor.passes import Context, Pass
from npu_inductor.passes.cost_model import work_of
from npu_inductor.passes.select_implementation import becomes_call
from npu_inductor.plan import Comparison, Plan
from npu_inductor.plan.reasons import Unsupported
from npu_inductor.runtime.executor import Executable
from npu_inductor.targets import selection
from npu_inductor.targets.base import Target

Frozen = Mapping[int, torch.Tensor]  # the inputs that are constants, by position
_Cache = Callable[[Program, Context, Callable[[], plans.Compiled]], plans.Compiled]


def build(module: fx.GraphModule, options: Options, frozen: Frozen) -> Executable:
    """Compiles a graph and makes it ready to run."""
    repro = Repro(module, options, frozen)
    with stages.compiling(repro):
        if not options.check_numerics:
            return _load(*_lower_and_compile(module, options, frozen, plans.cached), repro)
        lowered, context = _lower(module, _target(_traced_values(module), options), options, frozen)
        program = run_passes(lowered, pipeline.PORTABLE + pipeline.LAYOUT, context)
        extern_calls.check_fallbacks(plan := _emit(program, context, module)[0], options)
        return CheckedExecutable(repro, program, plan, lambda probed: _load(*_emit(probed, context), repro))


def compile_graph(module: fx.GraphModule, options: Options, frozen: Frozen | None = None) -> plans.Compiled:
    """Compiles a graph to a plan and its constants, with no cache, and loads nothing."""
    with stages.compiling(Repro(module, options, frozen or {})):
        return _lower_and_compile(module, options, frozen or {}, lambda lowered, context, compile_rest: compile_rest())


def optimise(module: fx.GraphModule, target: Target, options: Options) -> Program:
    """Lowers a graph and runs the portable passes, for the IR interpreter."""
    lowered, context = _lower(module, target, options, {})
    return run_passes(lowered, pipeline.PORTABLE, context)


def eager_plan(module: fx.GraphModule, example_inputs: Sequence[object], options: Options, why: Unsupported) -> Plan:
    """Returns what the report shows for a graph of Dynamo's that runs eagerly as a whole."""
    origins = (graph.origin_of(node, Origin("")) for node in module.graph.nodes if node.op.startswith("call"))
    origin = next(origins, Origin(""))._replace(op="the whole graph")
    call = Call(origin.op, (), {}, None, origin, CallKind.EAGER, why.reason, why.detail)
    plan, _ = _emit(Program((), (), (call,), ()), Context(_target(example_inputs, options), options))
    extern_calls.check_fallbacks(plan, options)
    return plan


def precompile(module: fx.GraphModule, example_inputs: Sequence[object], options: Options) -> None:
    """Starts building the routines that Dynamo's graph will need, on the cores that tracing leaves idle."""
    with contextlib.suppress(ToolchainError):  # it is raised again if a kernel turns out to need the compiler
        if _target(example_inputs, options).has_routines:
            build_ahead({getattr(node.target, "__name__", "") for node in all_nodes(module)})


def run_passes(program: Program, passes: Iterable[Pass], context: Context) -> Program:
    disabled = _disabled_passes(context.options)
    for each in passes:
        if each.name not in disabled and (each.applies is None or each.applies(program)):
            program = stages.stage(each.name, functools.partial(each.run, program, context), program)
    return program


def _disabled_passes(options: Options) -> set[str]:
    scheduling = (each for passes in pipeline.SCHEDULING.values() for each in passes)
    optional = dict.fromkeys(each.name for each in (*pipeline.PORTABLE, *scheduling) if each.optional)
    names = set(options.disable_passes.replace(",", " ").split())
    for name in names - {*optional, "all"}:
        raise OptionError(f"disable_passes names {name!r}, which is no optional pass. {suggest(name, optional)}")
    return set(optional) if "all" in names else names


def _traced_values(module: fx.GraphModule) -> list[object]:
    return [node.meta.get("val") for node in module.graph.nodes]


def _target(values: Iterable[object], options: Options) -> Target:
    devices = (value.device for value in values if isinstance(value, torch.Tensor))
    return selection.choose(options.target, devices, options.soc, options.cann_version)


def _lower(module: fx.GraphModule, target: Target, options: Options, frozen: Frozen) -> tuple[Program, Context]:
    program = stages.stage("lowering", lambda: graph.lower(module, target, options, frozen))
    given = list(zip(program.inputs, module.graph.find_nodes(op="placeholder")))

    def marked(key: str) -> tuple[Buffer, ...]:
        return tuple(holder for holder, node in given if isinstance(holder, Buffer) and node.meta.get(key))

    program = replace(program, static_inputs=marked(STATIC_ADDRESS), donated_inputs=marked(DONATED))
    steps = list(all_steps(program.steps))
    # Trying conditional nodes captures a graph, so it is done only where a choice can depend on them.
    if any(isinstance(step, While) and isinstance(step.predicate, View) for step in steps):
        target = selection.with_nodes_tried(target, loops=True)
    elif any(isinstance(step, Switch) and isinstance(step.selector, View) for step in steps):
        if options.branches == "node" or any(becomes_call(step, target) for step in steps):
            target = selection.with_nodes_tried(target)
    return program, Context(target, options)


def _lower_and_compile(module: fx.GraphModule, options: Options, frozen: Frozen, cached: _Cache) -> plans.Compiled:
    lowered, context = _lower(module, _target(_traced_values(module), options), options, frozen)
    plan, constants = cached(lowered, context, lambda: _compile(lowered, context, module))
    extern_calls.check_fallbacks(plan, options)
    return plan, constants


def _compile(lowered: Program, context: Context, traced: fx.GraphModule | None = None) -> plans.Compiled:
    return _emit(run_passes(lowered, pipeline.PORTABLE + pipeline.LAYOUT, context), context, traced)


def _emit(program: Program, context: Context, traced: fx.GraphModule | None = None) -> plans.Compiled:
    """Schedules a program and makes its plan. Given the traced graph, it compares the plan's costs with eager's."""
    target, costs = context.target, context.target.costs
    program = run_passes(program, pipeline.SCHEDULING[target.language], context)

    def emit() -> Plan:
        emitter = CppEmitter(target) if target.language == "cpp" else TritonEmitter(target, context.options.autotune)
        plan = make_plan(program, target, emitter)
        if traced is None:
            return plan
        moved = {kernel.name: kernel.bytes_moved for kernel in plan.kernels}
        ours = work_of(program, target, lambda step: [moved[name] for name in emitter.names.get(step, ())])
        return replace(plan, costs=Comparison(costs.tally(eager_work(traced, costs)), costs.tally(ours), costs.source))

    return stages.stage("emission", emit), {holder.name: value for holder, value in program.constants.items()}


def _load(plan: Plan, constants: Mapping[str, torch.Tensor], repro: Repro) -> Executable:
    with stages.blaming("build", plan):
        executable = Executable(plan, constants)
    if executable.launcher:  # Triton builds a kernel at its first launch
        executable.launcher.on_failure = functools.partial(repro.attach, run=True)
    return executable
