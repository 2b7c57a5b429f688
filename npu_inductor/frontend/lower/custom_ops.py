"""Knows which ops outside ATen a device graph may hold, and lowers custom ops that write to their arguments."""

from typing import Any, TypeVar

import torch

from npu_inductor.errors import OptionError
from npu_inductor.frontend.dynamo import torch_api
from npu_inductor.frontend.lower import extern_calls, tensors
from npu_inductor.frontend.lower.flex_attention import Follower
from npu_inductor.frontend.lower.tensors import Application
from npu_inductor.frontend.lower.user_kernels import UserKernels
from npu_inductor.ir.buffers import View
from npu_inductor.ir.nodes import CallKind
from npu_inductor.plan.reasons import Reason, Unsupported

_Op = TypeVar("_Op")
_WRAPPERS = ("higher_order.auto_functionalized", "higher_order.auto_functionalized_v2")
# Others of the vendor's communicate, or write to arguments that their schemas call read-only.
_VENDORS = frozenset(
    [f"npu.npu_{name}{suffix}" for name in ("rms_norm", "swiglu", "rotary_mul") for suffix in ("", "_backward")]
    + [f"npu.npu_{name}" for name in ("add_rms_norm", "dynamic_quant", "fused_infer_attention_score", "grouped_matmul")]
    + [f"npu.npu_moe_{name}" for name in ("gating_top_k_softmax", "init_routing_v2", "token_unpermute")]
)
_declared: set[torch_api.OpOverload] = set()


def mark_capturable(op: _Op) -> _Op:
    """Declares that a custom op only launches work on the current stream, and so may be captured in a device graph.

    The op must not wait for the device, keep its arguments, or write to anything that its schema does not name. Its
    Python code does not run at a replay. `op` is what `torch.library.custom_op` returns, or is from `torch.ops`.
    Declare it before the first call of a compiled function that uses it. Returns `op`, so it serves as a decorator.
    """
    if not (overloads := torch_api.overloads(op)):
        raise OptionError(f"mark_capturable takes a custom op, or an op from torch.ops, and not {op!r}")
    for overload in overloads:
        if overload.namespace in ("aten", "prims") or "c10d" in overload.namespace:
            raise OptionError(f"{overload} is PyTorch's own op, which needs no declaration")
        if torch.Tag.cudagraph_unsafe in overload.tags:
            raise OptionError(f"{overload} cannot be captured, by its tag cudagraph_unsafe")
        if overload.is_view:
            raise OptionError(f"{overload} returns a view of an argument, which a device graph cannot")
    _declared.update(overloads)
    return op


def is_capturable(op: torch_api.OpOverload) -> bool:
    return op in _declared or str(op.overloadpacket) in _VENDORS


def is_mutating(call: Application) -> bool:
    """Tells whether this is the functional form of a custom op that writes to its arguments."""
    return extern_calls.name_of(call.op) in _WRAPPERS and isinstance(call.args[0], torch_api.OpOverload)


def mutating(dispatcher: Follower, copies: UserKernels, call: Application) -> object:
    """Calls the op on copies of what it writes, which go again wherever nothing needs the old values."""
    b, scope, (op,) = dispatcher.b, dispatcher.scope, call.args
    names = torch_api.mutated_keywords(op, call.kwargs)
    written = tensors.leaves([call.kwargs.get(name) for name in names])
    # An out variant makes its own results. A check of numerics replays the results of the functional form.
    if not any(written) or b.options.check_numerics:
        return extern_calls.emit(b, scope, call, *_treatment(op))
    kwargs = dict(call.kwargs)
    given = tuple(tuple(map(named.get, names)) for named in (call.kwargs, call.traced_kwargs))
    bases = tensors.map_nest(lambda value, traced: tensors.restride(b, scope, value, traced), *given)
    if not all(isinstance(base, View | None) for base in written) or not (bases := copies.writable(bases)):
        return extern_calls.emit(b, scope, call, *_treatment(op))
    kwargs.update(zip(names, bases))

    def unwrap(**named: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return torch_api.unwrap_custom_op(op, named)

    updated = bases[0] if "_all_bases" in kwargs else bases
    own = call.traced[: len(call.traced) - len(updated)]
    args, keywords = dispatcher.follow(Application(unwrap, (), kwargs, (), call.traced_kwargs, None))
    with torch_api.faking(tensors.leaves(call.traced_kwargs)):
        direct = Application(op, args, keywords, *unwrap(**call.traced_kwargs), own[0] if len(own) == 1 else own)
    result: Any = extern_calls.emit(b, scope, direct, *_treatment(op))
    return (*((result,) if len(own) == 1 else result), *updated)


def _treatment(op: torch_api.OpOverload) -> tuple[Unsupported | None, CallKind]:
    return (None, CallKind.CUSTOM) if is_capturable(op) else (Unsupported(Reason.CUSTOM_OP), CallKind.EAGER)
