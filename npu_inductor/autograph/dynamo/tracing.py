"""Lets traced code call into the compiler, and keeps what one compilation has learnt across Dynamo's restarts.

`torch.cond` is all or nothing: what it can't trace is an error. Here such a statement is noted instead, and tracing
starts again with that statement left to Python.
"""

import contextlib
import dataclasses
import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import fx
from torch._dynamo import exc
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.variables import ConstantVariable, LazyVariableTracker, VariableTracker
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from npu_inductor.autograph import source
from npu_inductor.autograph.conventions import NotConvertible
from npu_inductor.autograph.dynamo.aliasing import Aliases

Translator = Any  # Dynamo's interpreter of one frame
Variable = Any  # its stand-in for a value, whose classes differ from release to release
_OWN_FRAME = re.compile(rf'  File "{re.escape(os.path.dirname(source.__file__))}.*\n(?:    .*\n)*')
_PREAMBLE = r"^Encountered graph break when attempting to trace .*\n|Consider annotating your code .*?\(\)\. "
# Why each statement stayed Python when it was last traced, by its location.
refusals: dict[str, str] = {}


@dataclasses.dataclass
class Decisions:
    """Holds what outlasts a restart. Statements go by their locations."""

    refused: dict[str, str] = dataclasses.field(default_factory=dict)
    unrolled: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Trace:
    """Holds one attempt to trace a frame."""

    decisions: Decisions
    aliases: Aliases = dataclasses.field(default_factory=Aliases)
    merged: list[Variable] = dataclasses.field(default_factory=list)  # containers made from the results of a statement
    read: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)  # tensors whose `item()` has been taken
    narrow: set[object] = dataclasses.field(default_factory=set)  # the symbols of floats that a float32 holds exactly
    # For each block that is being traced, the attributes that it has set: their old values, and where.
    loans: list[dict[tuple[Variable, str], tuple[Variable, str]]] = dataclasses.field(default_factory=list)
    # The statements that are being traced, outermost first, and whether each may be unrolled instead.
    entered: list[tuple[str, bool]] = dataclasses.field(default_factory=list)


def intrinsic(handler: Callable[..., object]) -> Callable[..., Any]:
    """Makes a function whose call, in traced code, runs `handler` on Dynamo's stand-ins for the arguments."""

    def run(context: ComptimeContext) -> None:
        tx: Translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        result = handler(tx, *(given.realize() for given in tx.symbolic_locals["args"].items))
        tx.symbolic_locals["result"] = (
            result if isinstance(result, VariableTracker) else ConstantVariable.create(result)
        )

    def traced(*args: object) -> object:
        result = None
        comptime(run)
        return result

    return traced


def inline_only(namespace: Mapping[str, object]) -> None:
    """Keeps Dynamo from compiling a module's functions as frames of their own, after a graph break."""
    for function in namespace.values():
        if inspect.isfunction(function) and function.__module__ == namespace["__name__"]:
            skip_code(function.__code__)


def realized(variable: Variable) -> Variable:
    return variable.realize() if isinstance(variable, LazyVariableTracker) else variable


def frames(tx: Translator) -> Iterator[tuple[str, int]]:
    """Yields the user's lines that are being traced, innermost first."""
    while tx is not None:
        if not source.is_library(tx.f_code.co_filename):
            yield tx.f_code.co_filename, tx.lineno
        tx = tx.parent


def location(tx: Translator) -> str:
    return ":".join(map(str, next(frames(tx), ())))


def current(tx: Translator) -> Trace:
    output = tx.output
    if "autograph_trace" not in vars(output):
        decisions = vars(output.root_tx.speculation_log).setdefault("autograph_decisions", Decisions())
        output.autograph_trace = Trace(decisions)
        output.add_graph_finalizer(lambda module: _finish(output, module))
    trace: Trace = output.autograph_trace
    return trace


def _finish(output: Any, module: fx.GraphModule) -> None:
    if hazard := output.autograph_trace.aliases.hazard(module.graph, output.compile_subgraph_reason.graph_break):
        refuse(output.root_tx, *hazard)
    for inner in module.modules():
        for node in inner.graph.nodes if isinstance(inner, fx.GraphModule) else ():
            if stack := node.meta.get("stack_trace"):
                node.meta["stack_trace"] = _OWN_FRAME.sub("", stack + "\n")


@contextlib.contextmanager
def attempt(tx: Translator, optional: bool = False) -> Iterator[None]:
    """Traces one statement into the graph, or starts again without it. An `optional` loop is unrolled instead."""
    trace, here = current(tx), location(tx)
    trace.entered.append((here, optional))
    try:
        yield
    except exc.RestartAnalysis:
        raise
    except (NotConvertible, exc.TorchDynamoException, GuardOnDataDependentSymNode) as error:
        if getattr(error, "is_refusal", False):
            raise
        refuse(tx, here, _cause(error))
    except RecursionError:
        refuse(tx, here, "a tensor decides how deep it recurses")
    finally:
        trace.entered.pop()
    refusals.pop(here, None)


def refuse(tx: Translator, where: str, why: str) -> NoReturn:
    """Leaves a statement to Python, and with it those around it, unless one of them can be unrolled."""
    trace = current(tx)
    if loops := [place for place, optional in trace.entered if optional]:
        trace.decisions.unrolled[loops[-1]] = why
    else:
        around = {place: f"{where} is inside it, and there {why}" for place, _ in trace.entered}
        for place, reason in (around | {where: why}).items():
            refusals[place] = trace.decisions.refused[place] = reason
        if tx.output.root_tx.one_graph or getattr(tx.output.root_tx, "error_on_graph_break", False):
            error = exc.UserError(
                exc.UserErrorType.DYNAMIC_CONTROL_FLOW, f"autograph can't convert {where}, since {why}"
            )
            error.is_refusal = True  # type: ignore[attr-defined]
            raise error
    tx.output.root_tx.speculation_log.clear()
    raise exc.RestartAnalysis(restart_reason=f"autograph: {why}")


def _cause(error: Exception) -> str:
    if isinstance(error, NotConvertible):
        return str(error)
    lines = [frame for frame in getattr(error, "real_stack", None) or () if not source.is_library(frame.filename)]
    at = f" at {lines[-1].filename}:{lines[-1].lineno}" if lines else ""
    if isinstance(error, exc.ObservedException):
        return f"it may raise {type(error).__name__.removeprefix('Observed')}{at}"
    if re.search("side effect|Mutating a variable", str(error).partition("Hint:")[0], re.IGNORECASE):
        return f"it has a Python side effect{at}"
    return f"Dynamo can't trace it{at}: {summary(str(error))}"


def summary(message: str) -> str:
    """Shortens one of Dynamo's messages to its title and explanation."""
    message = re.sub(_PREAMBLE, "", message.strip())
    if found := re.search(r"^(.*)\n\s*Explanation: (.*)", message, re.MULTILINE):
        return f"{found[1].strip().rstrip('.')}. {found[2].strip()}"
    return message.strip().partition("\n")[0]


def main_device(tx: Translator) -> torch.device:
    """Returns the device of the graph's tensors so far, which is where Python's numbers go when they join it."""
    graphs = {tx.output.current_tracer.graph, tx.output.root_tracer.graph}
    values = (node.meta.get("example_value") for graph in graphs for node in graph.nodes)
    devices = (value.device for value in values if isinstance(value, torch.Tensor))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
