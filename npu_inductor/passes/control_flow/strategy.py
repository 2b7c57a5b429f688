"""Decides how each branch runs: in predicated kernels, in conditional nodes of a device graph, or on the host."""

from collections.abc import Mapping
from dataclasses import replace

from npu_inductor.errors import OptionError
from npu_inductor.ir import nodes
from npu_inductor.ir.buffers import View
from npu_inductor.ir.contractions import Contraction
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.nodes import Call, CallKind, If, Program
from npu_inductor.ir.rewriting import BufferCloner
from npu_inductor.ir.scalar_ops import BOOL
from npu_inductor.ir.steps import Effect, Region, Step, all_steps
from npu_inductor.ir.strategies import Decision, InCapture, Strategy, Why
from npu_inductor.ir.values import Access, Load
from npu_inductor.passes import Context
from npu_inductor.passes.control_flow.capturability import why_not_capturable
from npu_inductor.passes.select_implementation import becomes_call
from npu_inductor.targets.base import Nodes


def record_decisions(program: Program, decisions: Mapping[tuple[int, ...], Decision]) -> Program:
    """Enters a decision for the conds of these numbers."""
    entries = list(program.branches)
    for conds, decision in decisions.items():
        for number in conds:
            entries[number] = entries[number]._replace(decision=decision, merged=len(conds))
    return replace(program, branches=tuple(entries))


def choose_graphs(program: Program, context: Context) -> Program:
    """Decides whether the program is captured, before any branch is dissolved."""
    target, options = context
    has_flow = any(
        isinstance(step, nodes.For) or (isinstance(step, If | nodes.While) and isinstance(step.predicate, View))
        for step in all_steps(program.steps)
    )
    wanted = has_flow if options.graphs == "auto" else options.graphs
    # A check of numerics stops after each kernel, which no graph can.
    return replace(program, graphs=bool(wanted) and target.has_device_graphs and not options.check_numerics)


def may_gain_calls(branch: If, context: Context) -> bool:
    """Tells whether a library call can move into a branch without costing it a sync or its forced strategy."""
    target, options = context
    if options.branches != "auto" or not target.has_device_graphs or not isinstance(branch.predicate, View):
        return options.branches != "kernel"
    has_calls = any(becomes_call(step, target) for step in all_steps((branch,)))
    return has_calls or (options.graphs is not False and target.nodes is Nodes.WORK)


def choose_strategies(program: Program, context: Context) -> Program:
    """Gives each branch its decision. One that runs in predicated kernels becomes just those."""
    target, forced = context.target, context.options.branches
    decisions: dict[tuple[int, ...], Decision] = {}

    def choose(step: Step) -> Region:
        """Goes from the outside in, since a branch is judged by the calls and loops in it."""
        decided = step.with_regions(*(tuple(new for old in inner for new in choose(old)) for inner in step.regions))
        if not (isinstance(step, If) and isinstance(decided, If)):
            return (decided,)
        decisions[step.conds] = decision = _decide(step, context)
        if not isinstance(predicate := step.predicate, View):
            return (replace(decided, decision=decision),)
        if forced not in ("auto", decision.strategy.value) and (decision.why, forced) != (Why.CAPTURE_REFUSED, "node"):
            raise OptionError(
                f'branches="{forced}" cannot serve the cond at {step.origin.location}: {decision.reason}.'
            )
        dissolves = target.has_device_graphs and decision.strategy is Strategy.KERNEL
        if dissolves or decision.in_capture is InCapture.BOTH:
            then, otherwise = decided.regions
            decided = decided.with_regions(predicated(then, predicate, True), predicated(otherwise, predicate, False))
        return decided.both_sides if dissolves else (replace(decided, decision=decision),)

    steps = tuple(new for old in program.steps for new in choose(old))
    return record_decisions(replace(program, steps=steps), decisions)


def _decide(branch: If, context: Context) -> Decision:
    if not isinstance(branch.predicate, View):
        return Decision(Why.HOST_VALUE)
    calls = [step for step in all_steps((branch,)) if isinstance(step, Call)]
    if context.target.has_device_graphs:
        return _decide_on_device(branch, calls, branch.predicate.buffer in branch.writes, context)
    if context.options.branches == "node":
        return Decision(Why.NO_GRAPHS)
    if calls:
        return Decision(Why.PYTHON_CALL, calls[0].origin.text)
    if not nodes.is_native(branch):
        return Decision(Why.PYTHON_NUMBER)
    return Decision(Why.NATIVE_KERNEL if context.options.branches == "kernel" else Why.NATIVE)


def _decide_on_device(branch: If, calls: list[Call], writes_predicate: bool, context: Context) -> Decision:
    target, forced = context.target, context.options.branches
    if forced == "host":
        return Decision(Why.OPTION)
    if cause := why_it_needs_the_host(branch, context):
        return Decision(Why.NEEDS_HOST, cause)
    has_loop = any(isinstance(step, nodes.While) for step in all_steps((branch,)))  # on stale data it may never end
    if forced != "node" and not (calls or writes_predicate or has_loop):
        return Decision(Why.PREDICATED)
    if forced == "kernel":
        return Decision(Why.NOT_GENERATED, calls[0].origin.text) if calls else Decision(Why.WRITES_PREDICATE)
    if target.nodes is not Nodes.WORK:
        harmless = all(map(is_harmless, calls)) and not writes_predicate
        why = Why.CAPTURE_REFUSED if target.nodes is Nodes.CAPTURE_REFUSED else Why.NO_NODES
        cause = f"{calls[0].origin.text} is not a generated kernel, and " if calls else ""
        return Decision(why, cause, InCapture.BOTH if harmless else InCapture.NOTHING)
    if context.options.graphs is False:
        return Decision(Why.GRAPHS_OFF if forced == "auto" else Why.NODES_IF_CAPTURED, in_capture=InCapture.NODE)
    return Decision(Why.NODES, in_capture=InCapture.NODE)


def is_harmless(call: Call) -> bool:
    """Tells whether a call may run on stale data, if predicated kernels keep its result from being seen.

    A custom op may take that data for indices.
    """
    return call.kind is CallKind.LIBRARY and not call.mutates


def why_it_needs_the_host(flow: If | nodes.While, context: Context) -> str:
    """Says what keeps the device from deciding this branch or loop alone, if anything does."""
    part = "a side" if isinstance(flow, If) else "a trip"
    has_while_nodes = context.target.has_while_nodes and context.options.branches != "kernel"
    for step in all_steps((flow,)):
        match step:
            case Call() if why := why_not_capturable(step, context.target):
                return f"{step.origin.text} {why}"
            case Call() if Effect.DRAWS in step.effects:
                return f"{step.origin.text} draws random numbers, which a conditional node cannot"
            case Call() if Effect.COMMUNICATES in step.effects:
                return f"{step.origin.text} communicates, which a conditional node cannot"
            case nodes.Assign() if isinstance(flow, If) and step.origin == flow.origin:
                return "its sides give different sizes or numbers"
            case nodes.Assign() | nodes.Assert():
                return f"{step.origin.text} needs a value on the host"
            case Kernel() if step.may_fail_to_launch:
                return f"{part} computes a Python number that may be undefined when it is not taken"
            case nodes.While() if step.trips is not None:
                return f"{step.origin.text} keeps each trip's state for its gradient"
            case nodes.While() if not isinstance(step.predicate, View):
                return f"{step.origin.text} has a condition on the host"
            case nodes.While() if step is not flow and not has_while_nodes:
                return f"{step.origin.text} is a loop, which the host drives"
    return ""


def predicated(region: Region, predicate: View, holds: bool) -> Region:
    """Sets every kernel and generated contraction to run only if the predicate has this value."""

    def guard(step: Step) -> Step:
        if not isinstance(step, Kernel | Contraction | nodes.LoopKernel):
            return step
        rank = step.rank if isinstance(step, Kernel) else 0
        value = Load(Access(predicate.buffer, predicate.dtype, Index.constant(predicate.offset, rank)))
        taken = value if holds else ~value
        return replace(step, when=taken if step.when is None else taken & step.when)

    return nodes.map_regions(region, lambda steps: tuple(map(guard, steps)))


def fuse_negations(program: Program, context: Context) -> Program:
    """Has the kernel that makes a node's predicate make its negation too, which saves the second node a launch."""
    cloner = BufferCloner(program)

    def fuse(region: Region) -> Region:
        steps = list(region)
        for position, branch in enumerate(region):
            if not (isinstance(branch, If) and branch.decision and branch.decision.strategy is Strategy.NODE):
                continue
            assert isinstance(branch.predicate, View)
            buffer = branch.predicate.buffer
            maker = next((step for step in reversed(steps[:position]) if buffer in step.writes), None)
            if isinstance(maker, Kernel) and not maker.scatters and (buffer.span, buffer.dtype) == (1, BOOL):
                access, value, _ = next(store for store in maker.stores if store.access.buffer is buffer)
                negation = cloner.of([buffer])[buffer]
                stores = (*maker.stores, Store(access._replace(buffer=negation), ~value))
                steps[steps.index(maker)] = replace(maker, stores=stores)
                steps[position] = replace(branch, negation=replace(branch.predicate, buffer=negation))
        return tuple(steps)

    return program.map_regions(fuse)
