"""Wraps the parts of torch's private API that the compiler uses outside this folder."""
# ruff: noqa: F401

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.auto_functionalize import (
    _generate_new_op_kwargs_from_bases,
    get_mutable_args,
    read_view_information_from_args,
)
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import clone_preserve_strides, suggest_memory_format
from torch._subclasses import fake_tensor
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, is_nested_int
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_unflatten

Compiled = Callable[..., Sequence[object]]  # a graph, as Dynamo or AOTAutograd calls it
Decomposition = Callable[..., object]  # it may return NotImplemented
STATIC_ADDRESS = "static_address"  # the key in a placeholder's `meta`
DONATED = "donated"  # likewise, for a saved tensor that only the backward can reach
NOT_IN_EAGER = "not_in_eager"  # the key in the `meta` of a node that the partition has added or repeated
FakeTensor = fake_tensor.FakeTensor
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# What a decomposition raises when it would have to look at data.
NEEDS_DATA = (
    GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
# What it raises when it would assume something of sizes after the graph's guards were made. Older torch only logs that.
NEEDS_GUARD = (symbolic_shapes._ShapeEnvGuardError,) if hasattr(symbolic_shapes, "_ShapeEnvGuardError") else ()
is_known = symbolic_shapes.statically_known_true
outside_tracing = _disable_current_modes


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def expression(value: Any) -> Any:
    """Returns the sympy expression of a symbolic scalar, and any other value as it is."""
    return value.node.expr if isinstance(value, SYMBOLIC) else value


def example_value(value: Any) -> Any:
    """Returns a symbolic scalar's value in the example, and any other value as it is. What depends on data is 1."""
    if not isinstance(value, SYMBOLIC):
        return value
    return 1 if value.node.hint is None or is_nested_int(value) else value.node.hint  # type: ignore[arg-type]


@contextlib.contextmanager
def static_sizes(nest: object) -> Iterator[None]:
    """Has Dynamo specialise on the sizes of these tensors, unless the user has marked them."""
    tensors = {id(leaf): leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor) and not leaf.is_nested}
    unmarked = [(t, set(vars(t))) for t in tensors.values() if not any("_dynamo" in name for name in vars(t))]
    for tensor, _ in unmarked:
        torch._dynamo.mark_static(tensor)
    try:
        yield
    finally:
        for tensor, before in unmarked:
            for name in [name for name in vars(tensor).keys() - before if "_dynamo" in name]:
                delattr(tensor, name)


storage_start = torch._C._data_address  # type: ignore[attr-defined]
# The address of a tensor's first element. `data_ptr` would count as a write. Older torch lacks the faster method.
address: Callable[[torch.Tensor], int] = getattr(
    torch.Tensor, "const_data_ptr", lambda tensor: storage_start(tensor) + tensor.storage_offset() * tensor.itemsize
)


def has_static_shape(traced: torch.Tensor) -> bool:
    return not symbolic_shapes.has_free_symbols(traced)


def symbol_facts(value: Any, symbol: sympy.Symbol) -> tuple[float, float, float | None]:
    """Returns the bounds of a symbol in `value`, and its value in the example, if it does not depend on data."""
    env = value.node.shape_env
    examples = env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val
    known = env.var_to_range.get(symbol)
    lower, upper = (float(known.lower), float(known.upper)) if known and known.is_int else (-float("inf"), float("inf"))
    example = examples.get(symbol)  # the ragged size of a jagged tensor has one that is no number
    return lower, upper, float(example) if isinstance(example, sympy.Number) else None


def decomposition(op: OpOverload) -> Decomposition | None:
    if op in decomposition_table:
        return decomposition_table[op]
    composite = DispatchKey.CompositeImplicitAutograd
    if composite in op.py_kernels or torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), composite):
        return op.decompose
    return None


@contextlib.contextmanager
def faking(values: Sequence[object]) -> Iterator[None]:
    """Runs ops on the fake tensors among `values` as tracing did."""
    mode = next((value.fake_mode for value in values if isinstance(value, FakeTensor)), None)
    mode = mode or fake_tensor.FakeTensorMode()
    env = mode.shape_env
    fresh = env.ignore_fresh_unbacked_symbols() if env else contextlib.nullcontext()
    strict = env.error_on_new_guards() if env and env.frozen and NEEDS_GUARD else contextlib.nullcontext()
    # The graph already holds what autocast and autograd had to add.
    with (
        _disable_current_modes(),
        mode,
        fresh,
        strict,
        enable_python_dispatcher(),
        torch.no_grad(),
        torch._C._DisableAutocast(),
    ):
        yield


def unwrap_mutating_call(kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], list[Any]]:
    """Returns the arguments of the op in an `auto_functionalized_v2`, with copies for what it mutates, and those."""
    kwargs = dict(kwargs)
    bases = kwargs.pop("_all_bases")
    hop_schema = tree_unflatten([], kwargs.pop("_op_schema")).schema
    named, copies = _generate_new_op_kwargs_from_bases(hop_schema, kwargs, bases, tuple(range(len(bases))), False)
    args, _ = tree_unflatten([named[argument.name] for argument in hop_schema.arguments], hop_schema.tree_spec)
    return args, copies


def mutated_keywords(op: OpOverload, kwargs: dict[str, Any]) -> list[str]:
    """Names the arguments of an op's `auto_functionalized` or `auto_functionalized_v2` that it copies and returns."""
    return ["_all_bases"] if "_all_bases" in kwargs else get_mutable_args(op)[0]


def unwrap_custom_op(op: OpOverload, kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the op's own arguments in either of those, with no copies."""
    named = dict(kwargs)
    if bases := named.pop("_all_bases", None):

        def view(info: Any) -> object:
            return list(map(view, info)) if isinstance(info, list) else info and info.regenerate_view(bases)

        infos = read_view_information_from_args(*get_mutable_args(op), named, bases)
        named.update((name, view(info)) for name, info in infos.items())
    return tuple(named.pop(a.name, a.default_value) for a in op._schema.arguments if not a.kwarg_only), named


def overloads(op: object) -> list[OpOverload]:
    """Lists the overloads that an object stands for, if it is an op of any kind."""
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    if isinstance(op, torch.library.CustomOpDef):
        return [op._opoverload]
    return [op] if isinstance(op, OpOverload) else []


def unlimited_recompiles() -> contextlib.AbstractContextManager[None]:
    return torch._dynamo.config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20)


def caches_are_disabled() -> bool:
    return bool(torch.compiler.config.force_disable_caches)


def let_npu_autocast_into_control_flow() -> None:
    """Lets autocast pass through the higher-order ops on an npu. torch does so only on its own devices."""
    cuda, npu = (getattr(DispatchKey, f"Autocast{device}") for device in ("CUDA", "PrivateUse1"))
    for op in torch._ops._higher_order_ops.values():
        if not op.non_fallthrough_keys.has(cuda) and npu not in op.py_kernels:
            op.fallthrough(npu)
