"""Describes how an exported program is called, so that it can be called without the model's code or torch.export."""

import dataclasses
import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from npu_inductor.errors import ExportError
from npu_inductor.frontend import torch_api
from npu_inductor.frontend.exported import At, Traced
from npu_inductor.frontend.scalars import Scope
from npu_inductor.ir import sizes
from npu_inductor.ir.printer import dtype_name
from npu_inductor.runtime.expressions import Expr
from npu_inductor.runtime.interface import Fixed, Input, Interface, Leaf, Nest, Parameter, Size, Tree
from npu_inductor.runtime.plan import Literal
from npu_inductor.runtime.reasons import Unsupported

_PLAIN = (type(None), bool, int, float, str)
_LITERALS = {torch.dtype: "dtype", torch.device: "device", torch.layout: "layout", torch.memory_format: "memory_format"}
_KINDS: dict[Any, str] = {
    inspect.Parameter.POSITIONAL_ONLY: "positional",
    inspect.Parameter.POSITIONAL_OR_KEYWORD: "either",
    inspect.Parameter.KEYWORD_ONLY: "keyword",
}


def kept_inputs(traced: Traced) -> dict[int, Any]:
    """The traced values of the inputs that are not frozen, by their position in the graph."""
    placeholders = enumerate(traced.graph.graph.find_nodes(op="placeholder"))
    return {position: node.meta["val"] for position, node in placeholders if position not in traced.frozen}


def _dims(value: Any) -> Sequence[Any]:
    return value.shape if isinstance(value, torch.Tensor) else (value,)


def dynamic_sizes(program: ExportedProgram, traced: Traced, shapes: Any) -> dict[sympy.Symbol, Size]:
    """Where each symbol is read from, and its declared range. `shapes` is what the user declared, if we know."""
    declared = [leaf for leaf in pytree.tree_leaves(shapes) if hasattr(leaf, "min")]
    # Tracing gives 2 as the least of a size that has no declared range. That is no promise of the user's.
    two_is_meant = not declared or any(getattr(leaf, "root", leaf).min == 2 for leaf in declared)
    undeclared = int(any(leaf.min == 1 for leaf in declared if not isinstance(leaf, torch.export.Dim)))
    dims = [
        (torch_api.expression(size), position, dim)
        for position, value in enumerate(kept_inputs(traced).values())
        for dim, size in enumerate(_dims(value))
        if isinstance(size, torch.SymInt)
    ]
    found: dict[sympy.Symbol, Size] = {}
    for expr, position, dim in sorted(dims, key=lambda entry: not entry[0].is_Symbol):
        if len(expr.free_symbols) != 1 or (symbol := next(iter(expr.free_symbols))) in found:
            continue
        offset, factor = expr.subs(symbol, 0), sympy.expand((expr - expr.subs(symbol, 0)) / symbol)
        if not (offset.is_Integer and factor.is_Integer and factor > 0):
            continue
        stated = program.range_constraints.get(expr) or traced.shape_env.bound_sympy(expr)
        least, most = (float(bound) for bound in (stated.lower, stated.upper))
        lower = -((int(offset) - int(max(least, -(2**63)))) // int(factor))
        upper = (int(most) - int(offset)) // int(factor) if math.isfinite(most) else None
        lower = undeclared if lower == 2 and not two_is_meant else lower
        found[symbol] = Size(symbol.name, position, dim, lower, upper, int(factor), int(offset))
    return found


def describe(
    program: ExportedProgram, module: torch.nn.Module | None, traced: Traced, dynamic: dict[sympy.Symbol, Size]
) -> Interface:
    """Call it after lowering, which may assume more about the sizes."""
    scope = Scope(sizes.Symbol, {symbol: sizes.Symbol(size.symbol) for symbol, size in dynamic.items()})

    def plain(value: Any) -> Expr:
        try:
            return sizes.to_plain(scope.convert(value))
        except Unsupported as error:
            raise ExportError(f"{value} cannot be worked out from the sizes of the arguments") from error

    values = kept_inputs(traced)
    inputs = tuple(
        Input(
            dtype_name(value.dtype),
            tuple(map(plain, value.shape)),
            tuple(map(plain, value.stride())),
            traced.state[position][0] if position in traced.state else None,
        )
        if isinstance(value, torch.Tensor)
        else Input(None, (plain(value),))
        for position, value in values.items()
    )
    env = traced.shape_env
    assumed = dict.fromkeys(env.replace(guard.expr) for guard in env.guards)
    # A guard on any other symbol concerns the example's strides, and arguments are given the traced ones.
    conditions = [plain(expr) for expr in assumed if expr.free_symbols and expr.free_symbols <= dynamic.keys()]
    places = list(values)
    arguments = [At(places.index(leaf.position)) if isinstance(leaf, At) else leaf for leaf in traced.arguments]
    given = _tree(program.call_spec.in_spec, iter(arguments))
    assert isinstance(given, Nest)
    outputs = _tree(program.call_spec.out_spec, iter(traced.results))
    parameters = _parameters(program, module, *given.children)
    return Interface(parameters, inputs, outputs, tuple(dynamic.values()), tuple(conditions))


def _parameters(program: ExportedProgram, module: torch.nn.Module | None, args: Any, kwargs: Any) -> Any:
    if module is not None:
        declared = list(inspect.signature(module.forward).parameters.values())
    else:
        call = program.module_call_graph[0].signature
        names = (call and call.forward_arg_names) or [f"arg{number}" for number in range(len(args.children))]
        declared = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    positional, keywords = list(args.children), dict(zip(kwargs.keys, kwargs.children))
    found = []
    for parameter in declared:
        if parameter.kind is parameter.VAR_POSITIONAL:
            found += [Parameter(f"{parameter.name}[{k}]", "positional", tree) for k, tree in enumerate(positional)]
            positional = []
        elif kind := _KINDS.get(parameter.kind):
            tree = positional.pop(0) if positional else keywords.pop(parameter.name, None)
            default = Fixed(parameter.default) if type(parameter.default) in _PLAIN else None
            tree = tree or default
            found.append(Parameter(parameter.name, kind, tree, optional=bool(tree) and repr(tree) == repr(default)))
    return (*found, *(Parameter(name, "keyword", tree) for name, tree in keywords.items()))


def _tree(spec: Any, leaves: Iterator[Any]) -> Tree:
    if spec.is_leaf():
        return _leaf(next(leaves))
    kind, context = spec.type, spec.context
    inner = spec.children() if hasattr(spec, "children") else spec.children_specs
    children = tuple(_tree(child, leaves) for child in inner)
    if isinstance(context, type) and issubclass(context, tuple):
        kind = context
    origin = f"{kind.__module__}:{kind.__qualname__}"
    if isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "__match_args__"):
        return Nest("namedtuple", children, kind.__match_args__, origin)
    if issubclass(kind, Sequence):
        return Nest("tuple" if issubclass(kind, tuple) else "list", children)
    # A dataclass lists the fields that it has and those that are None; a defaultdict has its factory first.
    lists = [context, *context] if isinstance(context, list) else []
    for keys in lists:
        if isinstance(keys, list) and len(keys) == len(children) and all(type(key) in _PLAIN for key in keys):
            if issubclass(kind, dict) and kind.__module__.startswith(("builtins", "collections", "torch.fx")):
                return Nest("dict", children, tuple(keys))
            if issubclass(kind, dict) or dataclasses.is_dataclass(kind):
                return Nest("object", children, tuple(keys), origin)
    raise ExportError(
        f"a {kind.__name__} among the arguments or results cannot be described. "
        "Use tuples, lists, dataclasses, or dicts with plain keys."
    )


def _leaf(value: Any) -> Tree:
    if isinstance(value, At):
        return Leaf(value.position)
    if type(value) in _LITERALS:
        return Fixed(Literal(_LITERALS[type(value)], str(value).removeprefix("torch.")))
    if type(value) not in _PLAIN:
        raise ExportError(f"a {type(value).__name__} cannot be an argument or result of an exported program")
    return Fixed(value)
