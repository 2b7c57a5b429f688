"""Traces a function with Dynamo from inside `torch.export`, as `torch.cond` does its sides."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx, overrides
from torch._dynamo import exc
from torch._higher_order_ops import utils as higher_order
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_leaves

from npu_inductor.autograph.dynamo import calls, tracing
from npu_inductor.errors import ExportError


def call(function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Calls the rewritten function. If Dynamo can't trace it whole, export may still manage the original."""

    def whole(*args: object, **kwargs: object) -> object:
        return calls.callee(function)(*args, **kwargs)

    whole.__code__ = whole.__code__.replace()  # Dynamo keeps its graphs with the code
    for tensor in (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)):
        torch._dynamo.maybe_mark_dynamic(
            tensor, [dim for dim, size in enumerate(tensor.shape) if not isinstance(size, int)]
        )
    try:
        with _outside_export() as modes:
            return torch.compile(whole, backend=_replaying(modes), fullgraph=True, dynamic=False)(*args, **kwargs)
    except (exc.Unsupported, exc.UserError) as error:
        why = tracing.summary(str(error))
    try:
        return function(*args, **kwargs)
    except GuardOnDataDependentSymNode as error:
        raise ExportError(
            f"control flow on a tensor can be exported only if Dynamo traces all the code. {why}"
        ) from error


@contextlib.contextmanager
def _outside_export() -> Iterator[list[Any]]:
    """Sets the torch function modes aside, since under one Dynamo can't trace such methods as `Tensor.unflatten`."""
    with contextlib.ExitStack() as stack:
        # A default device is always at the bottom, and must stay.
        active = (mode for mode in overrides._get_current_function_mode_stack() if not isinstance(mode, DeviceContext))
        modes = [stack.enter_context(overrides._pop_mode_temporarily()) for _ in active]
        # The latter is torch 2.9's.
        stack.enter_context(getattr(higher_order, "setup_compilation_env", higher_order._set_compilation_env)())
        yield modes[::-1]


def _replaying(modes: Sequence[Any]) -> Callable[..., Callable[..., object]]:
    """Makes a backend that runs the graph under export's modes again, node by node so that each keeps its line."""

    def backend(module: fx.GraphModule, _: object) -> Callable[..., object]:
        def run(*args: object) -> object:
            with contextlib.ExitStack() as stack:
                for context in (*modes, fx.traceback.preserve_node_meta()):
                    stack.enter_context(context)
                return fx.Interpreter(module).run(*args)

        return run

    return backend
