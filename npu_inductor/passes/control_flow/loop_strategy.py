"""Decides how each loop runs. The branches inside it have been decided."""

from dataclasses import replace

from npu_inductor.ir import nodes
from npu_inductor.ir.buffers import View
from npu_inductor.ir.nodes import Call, For, If, Program, While
from npu_inductor.ir.steps import Region, Step, all_steps
from npu_inductor.ir.strategies import Decision, Strategy, Why
from npu_inductor.passes import Context
from npu_inductor.passes.control_flow.capturability import why_not_capturable
from npu_inductor.targets.base import Nodes


def choose_loop_strategies(program: Program, context: Context) -> Program:
    def choose(step: Step) -> Region:
        if not isinstance(step, While | For):
            return (step,)
        return (replace(step, decision=_decide(step, program, context)),)

    return program.map_regions(lambda region: tuple(new for old in region for new in choose(old)))


def _decide(loop: While | For, program: Program, context: Context) -> Decision:
    target = context.target
    if not target.has_device_graphs:
        if call := next((step for step in all_steps((loop,)) if isinstance(step, Call)), None):
            return Decision(Why.PYTHON_LOOP, f"{call.origin.text} is not a generated kernel")
        if not nodes.is_native(loop):
            return Decision(Why.PYTHON_LOOP, "it needs Python, for a number or for its gradient")
        return Decision(Why.NATIVE_LOOP)
    cause = _why_cut(loop, context)
    if target.nodes is Nodes.CAPTURE_REFUSED:
        cause = "the device refuses to capture graphs"
    if isinstance(loop, For):
        cause = cause if program.graphs else "graphs is off"
        return Decision(Why.COUNTED_BY_HOST, cause) if cause else Decision(Why.UNROLLED)
    return Decision(Why.SYNC_A_TRIP, cause or "there is no loop node")


def _why_cut(loop: While | For, context: Context) -> str:
    """Says what keeps a trip from being one device graph, if anything does."""
    for step in all_steps(step for region in loop.regions for step in region):
        match step:
            case Call() if why := why_not_capturable(step, context.target):
                return f"{step.origin.text} {why}"
            case nodes.Assign(value=View()):
                return f"{step.origin.text} needs a value on the host"
            case If(selector=View()) | While() if not (step.decision and step.decision.strategy is Strategy.NODE):
                return f"the {'cond' if isinstance(step, If) else 'loop'} at {step.origin.location} needs the host"
    return ""
