"""Holds the table of lowerings. A lowering takes the builder and the op's own arguments, and returns its result."""

from collections.abc import Callable
from typing import TypeVar

from npu_inductor.frontend.dynamo import torch_api

F = TypeVar("F", bound=Callable[..., object])

_LOWERINGS: dict[str, Callable[..., object]] = {}

# These are library calls on purpose. One that `contractions.py` describes may get a routine of the target's instead.
LIBRARY = frozenset(
    [f"aten.{name}" for name in ("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "_int_mm")]
    + [f"aten.{name}{suffix}" for name in ("matmul", "linear", "convolution") for suffix in ("", "_backward")]
    + ["aten.scaled_dot_product_attention"]  # inside control flow, tracing leaves it whole on an npu
    + ["aten._convolution", "aten.convolution_overrideable", "aten.convolution_backward_overrideable"]
    + [f"aten._scaled_dot_product_flash_attention_for_cpu{suffix}" for suffix in ("", "_backward")]
    + [
        f"aten._scaled_dot_product_{kind}_attention{suffix}"
        for kind in ("flash", "efficient", "cudnn")
        for suffix in ("", "_backward")
    ]
    + [f"npu.npu_fusion_attention{suffix}" for suffix in ("", "_grad", "_v3", "_grad_v3")]
    + ["aten._weight_int4pack_mm", "npu.npu_weight_quant_batchmatmul", "npu.npu_quant_matmul"]
    + ["npu_inductor.fusion_attention"]
)


def lowering(*names: str) -> Callable[[F], F]:
    """Registers a lowering for ops, "add", or single overloads, "max.dim". The default namespace is ATen."""

    def register(function: F) -> F:
        for name in names:
            _LOWERINGS[name if name.startswith(("prims.", "npu_inductor.", "transformers.")) else f"aten.{name}"] = (
                function
            )
        return function

    return register


def find_lowering(op: torch_api.OpOverload) -> Callable[..., object] | None:
    if exact := _LOWERINGS.get(str(op)):
        return exact
    return None if torch_api.schema(op).is_mutable else _LOWERINGS.get(str(op.overloadpacket))
