"""Tells which calls a device graph can hold."""

from npu_inductor.ir import sizes
from npu_inductor.ir.buffers import Buffer, Opaque
from npu_inductor.ir.nodes import Call, CallKind
from npu_inductor.ir.steps import Effect
from npu_inductor.plan.reasons import Reason
from npu_inductor.targets.base import Target

_NOT_CAPTURABLE = ("aten.bernoulli", "aten.randperm", "aten.multinomial", "aten.scatter_reduce")


def why_not_capturable(call: Call, target: Target) -> str:
    """Says why a device graph cannot hold this call, or gives "" if it can."""
    used = (call.reads | call.writes) - ({call.args[0]} if call.kind is CallKind.USER_KERNEL else set())
    if call.by_cpu or any(isinstance(buffer, Buffer) and buffer.device != target.device for buffer in used):
        return "needs the CPU or another device"
    if call.bindings or any(isinstance(made, sizes.Symbol) for made in call.writes):
        return "has a result or a size that the host must wait for"
    if call.op.startswith(_NOT_CAPTURABLE):
        return "cannot be captured"
    is_vendors = call.op.startswith("npu.") and call.reason is Reason.CUSTOM_OP
    only_launches = Effect.DRAWS in call.effects or is_vendors or call.kind is CallKind.CUSTOM
    has_host_effect = Effect.ORDERED in call.effects and not only_launches
    return "may do work on the host" if has_host_effect or any(isinstance(held, Opaque) for held in used) else ""
