"""Decides how each loop runs: in a while node, as several predicated trips to a replay, unrolled, or by the host.

The branches inside it have been decided.
"""

from collections import Counter
from dataclasses import replace

from npu_inductor.ir import dependence, nodes
from npu_inductor.ir.buffers import View
from npu_inductor.ir.contractions import IDENTITY
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.nodes import Call, For, If, Program, While
from npu_inductor.ir.rewriting import BufferCloner
from npu_inductor.ir.scalar_ops import BOOL
from npu_inductor.ir.steps import Region, Resource, Step, all_steps
from npu_inductor.ir.strategies import Decision, InCapture, Strategy, Why
from npu_inductor.ir.values import Access, Const
from npu_inductor.passes import Context
from npu_inductor.passes.control_flow.capturability import why_not_capturable
from npu_inductor.passes.control_flow.strategy import is_harmless, predicated, record_decisions, why_it_needs_the_host
from npu_inductor.passes.cost_model import work_of
from npu_inductor.plan.steps import TRIPS_PER_REPLAY
from npu_inductor.targets.base import Nodes, Target
from npu_inductor.targets.costs import Kind


def choose_loop_strategies(program: Program, context: Context) -> Program:
    """Goes from the inside out, since a loop is judged by the loops in it."""
    cloner, uses = BufferCloner(program), dependence.all_uses(program)

    dissolved: dict[tuple[int, ...], Decision] = {}

    def new_flag() -> View:
        return cloner.dense(BOOL, (), context.target.device)

    def choose(loop: Step) -> Region:
        if not isinstance(loop, While | For):
            return (loop,)
        decision = _decide(loop, program.graphs, context)
        if decision.why is Why.SYNC_A_TRIP:
            both = loop.with_regions(*(nodes.map_regions(region, _with_both_sides) for region in loop.regions))
            if (better := _decide(both, program.graphs, context)).why is Why.PREDICATED_TRIPS:
                dissolved.update(
                    (s.conds, Decision(Why.BOTH_SIDES))
                    for s in all_steps((loop,))
                    if isinstance(s, If) and _may_run_both(s)
                )
                loop, decision = both, better
        loop = replace(loop, decision=decision)
        if isinstance(loop, For) or decision.strategy is Strategy.HOST:
            return (loop,)
        predicate = loop.predicate
        assert isinstance(predicate, View)
        # A call's result is at a new address on each trip, and a trip that is skipped leaves it undefined.
        if any(isinstance(step, Call) and predicate.buffer in step.writes for step in all_steps(loop.test)):
            result, predicate = predicate, new_flag()
            loop = replace(loop, test=(*loop.test, IDENTITY.over(result, predicate, loop.origins)), predicate=predicate)
        if decision.why is not Why.PREDICATED_TRIPS:
            return (loop,)
        if _test_may_repeat(loop, predicate, uses):
            return (replace(loop, body=predicated(loop.body, predicate, True)),)
        # No kernel can run under a predicate that it writes, so each trip runs under a copy that it makes first.
        active = new_flag()
        start = Store(Access(active.buffer, BOOL, Index.constant(0, 0)), Const(True, BOOL))
        test, body = (predicated(region, active, True) for region in loop.regions)
        latch = IDENTITY.over(predicate, active, loop.origins)
        return Kernel((), 0, (start,), loop.origins), replace(loop, test=test, body=(latch, *body))

    if not any(isinstance(step, nodes.LoopStep) for step in all_steps(program.steps)):
        return program
    program = program.map_regions(lambda region: tuple(new for old in region for new in choose(old)))
    return record_decisions(program, dissolved)


def _may_run_both(branch: If) -> bool:
    return branch.decision is not None and branch.decision.in_capture is InCapture.BOTH


def _with_both_sides(region: Region) -> Region:
    """Dissolves the conds whose kernels are predicated, and whose calls are harmless."""
    parts = (step.both_sides if isinstance(step, If) and _may_run_both(step) else (step,) for step in region)
    return tuple(step for part in parts for step in part)


def _test_may_repeat(loop: While, predicate: View, uses: Counter[Resource]) -> bool:
    """Tells whether the test alone writes the predicate, and writes nothing else that lasts."""
    own = dependence.uses(loop.test)
    own[predicate.buffer] += 1
    is_pure = all(own[made] >= uses[made] for made in dependence.written(loop.test))
    return is_pure and predicate.buffer not in dependence.written(loop.body)


def _decide(loop: While | For, graphs: bool, context: Context) -> Decision:
    target, calls = context.target, [step for step in all_steps((loop,)) if isinstance(step, Call)]
    if not target.has_device_graphs:
        if calls:
            return Decision(Why.PYTHON_LOOP, f"{calls[0].origin.text} is not a generated kernel")
        if not nodes.is_native(loop):
            return Decision(Why.PYTHON_LOOP, "it needs Python, for a number or for its gradient")
        return Decision(Why.NATIVE_LOOP)
    refusal = "the device refuses to capture graphs" if target.nodes is Nodes.CAPTURE_REFUSED else ""
    cut, off = refusal or _why_cut(loop, target), "" if graphs else "graphs is off"
    if isinstance(loop, For):
        return Decision(Why.COUNTED_BY_HOST, cut or off) if cut or off else Decision(Why.UNROLLED)
    if context.options.branches == "host":
        return Decision(Why.SYNC_A_TRIP, "the option branches asks for it")
    if cause := cut or why_it_needs_the_host(loop, context):
        return Decision(Why.SYNC_A_TRIP, cause)
    if target.has_while_nodes:
        return Decision(Why.SYNC_A_TRIP if off else Why.WHILE_NODE, off, InCapture.NODE)
    if off:
        return Decision(Why.SYNC_A_TRIP, off)
    if calls and target.nodes is Nodes.WORK:
        return Decision(Why.TRIPS_IN_NODES)
    if harmful := next((call for call in calls if not is_harmless(call)), None):
        return Decision(Why.SYNC_A_TRIP, f"only a conditional node could skip {harmful.origin.text}, and there is none")
    # Trips past the end run their library calls. Where that is dear, a sync adds little to a trip.
    if _streaming_us(tuple(calls), target) > TRIPS_PER_REPLAY * (target.costs.sync_us + target.costs.replay_us):
        return Decision(Why.SYNC_A_TRIP, "its library calls take too long to be run on trips past the end")
    return Decision(Why.PREDICATED_TRIPS)


def _streaming_us(calls: Region, target: Target) -> float:
    """Estimates the time of calls, less what the smallest of each kind would take."""
    costs, work = target.costs, work_of(Program((), (), calls, ()), target)
    ops = (op for op in work if op.kind is Kind.OP)
    return sum(costs.device_us(op) - (costs.matmul_us if op.flops else costs.kernel_us) for op in ops)


def _why_cut(loop: While | For, target: Target) -> str:
    """Says what keeps a trip from being one device graph, if anything does."""
    for step in all_steps(step for region in loop.regions for step in region):
        match step:
            case Call() if why := why_not_capturable(step, target):
                return f"{step.origin.text} {why}"
            case nodes.Assign(value=View()):
                return f"{step.origin.text} needs a value on the host"
            case If(selector=View()) | While() if not (step.decision and step.decision.in_capture is InCapture.NODE):
                return f"the {'cond' if isinstance(step, If) else 'loop'} at {step.origin.location} needs the host"
    return ""
