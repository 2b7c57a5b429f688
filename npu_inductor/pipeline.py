"""The whole compiler, a line for each stage: from a functional ATen graph to a plan."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import fx

from npu_inductor.codegen.cpp.emitter import CppEmitter
from npu_inductor.codegen.emitter import Emitter
from npu_inductor.codegen.planner import make_plan
from npu_inductor.frontend import calls, graph
from npu_inductor.ir import printer, verifier
from npu_inductor.ir.nodes import Program
from npu_inductor.options import Options
from npu_inductor.passes.constants import fold_constants, pack_weights
from npu_inductor.passes.dead_code import remove_dead_code
from npu_inductor.passes.epilogues import splice_epilogues
from npu_inductor.passes.fusion import fuse
from npu_inductor.runtime.plan import Plan
from npu_inductor.targets import selection
from npu_inductor.targets.base import Target
from npu_inductor.targets.host import HostTarget

log = logging.getLogger(__name__)


def compile_graph(module: fx.GraphModule, options: Options, frozen: Mapping[int, torch.Tensor] | None = None) -> tuple[Plan, dict[str, Any]]:
    """The plan, and the values of its constants. `frozen` has the inputs that are constants, by position."""
    target = selection.choose(options.target, _devices(module), options.soc, options.cann_version)
    program = optimise(module, target, options, frozen)
    calls.review(program, allowed=options.fallback == "allow")
    plan = make_plan(program, target, _emitter(target))
    return plan, {holder.name: value for holder, value in program.constants.items()}


def optimise(module: fx.GraphModule, target: Target, options: Options, frozen: Mapping[int, torch.Tensor] | None = None) -> Program:
    program = _stage("lowering", lambda: graph.lower(module, target, options, frozen or {}))
    program = _stage("dead code", lambda: remove_dead_code(program))
    program = _stage("constants", lambda: pack_weights(fold_constants(program)))
    program = _stage("fusion", lambda: fuse(program, target))
    program = _stage("epilogues", lambda: splice_epilogues(program))
    return program


def _stage(name: str, run: Callable[[], Program]) -> Program:
    program = run()
    if log.isEnabledFor(logging.DEBUG):
        log.debug("after %s:\n%s", name, printer.show(program))
    if os.environ.get("NPU_INDUCTOR_VERIFY"):
        verifier.verify(program, name)
    return program


def _emitter(target: Target) -> Emitter:
    if isinstance(target, HostTarget):
        return CppEmitter(target)
    from npu_inductor.codegen.triton.emitter import TritonEmitter

    return TritonEmitter(target)


def _devices(module: fx.GraphModule) -> Iterator[torch.device]:
    for node in module.graph.nodes:
        if isinstance(value := node.meta.get("val"), torch.Tensor):
            yield value.device
