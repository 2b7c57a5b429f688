"""Walks a functional ATen graph and lowers it, node by node, into a program."""

import contextlib
import operator
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from npu_inductor.errors import LimitError
from npu_inductor.frontend import higher_order_ops
from npu_inductor.frontend.dynamo import torch_api
from npu_inductor.frontend.limits import MAX_NESTING
from npu_inductor.frontend.lower import custom_ops, extern_calls, higher_order, tensors, views
from npu_inductor.frontend.lower.builder import Builder
from npu_inductor.frontend.lower.dispatch import Dispatcher
from npu_inductor.frontend.lower.host_floats import Numbers
from npu_inductor.frontend.lower.host_inputs import Prologue
from npu_inductor.frontend.lower.symbols import CONDITIONS, SymbolScope
from npu_inductor.frontend.lower.user_kernels import LAUNCH, UserKernels
from npu_inductor.ir import dependence, nodes, sizes
from npu_inductor.ir.buffers import Buffer, Opaque, View
from npu_inductor.ir.steps import Origin
from npu_inductor.options import Options
from npu_inductor.plan.reasons import Unsupported
from npu_inductor.targets.base import Target

aten = torch.ops.aten

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n(?!\s*File ")(.*)|File "(.*)", line (\d+)')
_TORCH = os.path.dirname(torch.__file__) + os.sep
# Facts that tracing has already checked, or that come again as `_assert_scalar`.
_IGNORED = (
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)


def lower(
    module: fx.GraphModule, target: Target, options: Options, frozen: Mapping[int, torch.Tensor]
) -> nodes.Program:
    """Lowers a graph whose nodes carry their traced values. The inputs at the `frozen` positions become constants."""
    b = Builder(target, options, module.meta.get("trains", False))
    scope = SymbolScope(b.symbol)
    traced = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    inputs, b.bindings = tensors.receive(b, scope, traced)
    inputs = tuple(b.opaque() if holder is None else holder for holder in inputs)
    b.inputs = {holder for holder in inputs if isinstance(holder, Buffer)}
    has_subgraphs = any(isinstance(child, fx.GraphModule) for child in module.children())
    prologue = Prologue(b, inputs, has_subgraphs if options.graphs == "auto" else bool(options.graphs))
    user_kernels = UserKernels(b)
    lowering = GraphLowering(b, scope, prologue, user_kernels, Origin(""), 0)
    given = [tensors.as_value(holder) for holder in inputs]
    for position, value in frozen.items():
        given[position] = tensors.constant(b, value.detach())
    with b.drawing():
        values = lowering.run(module, given)
    b.origin = Origin("output")
    returned = tensors.leaves(_traced(module.graph.output_node().args[0]))
    outputs = tuple(tensors.restride(b, scope, value, wanted) for value, wanted in zip(values, returned))
    program = nodes.Program(
        inputs,
        tuple(b.bindings),
        (*prologue.steps, *b.steps, *prologue.updates),
        outputs,
        b.constants,
        b.reference_values,
        b.eager_launches,
        reads_storage=b.reads_storage,
        trains=b.trains,
    )
    return user_kernels.without_copies(program)


class GraphLowering:
    """Lowers one graph or subgraph into the builder's current region."""

    def __init__(
        self,
        builder: Builder,
        scope: SymbolScope,
        prologue: Prologue,
        user_kernels: UserKernels,
        caller: Origin,
        depth: int,
    ) -> None:
        self.b, self.scope, self.caller, self.depth = builder, scope, caller, depth
        self.prologue, self.user_kernels = prologue, user_kernels
        self.dispatcher, self.numbers = Dispatcher(builder, scope, prologue), Numbers(builder)
        # A value with other strides than eager's is copied once for all its views, so that they share memory.
        self.viewed: dict[fx.Node, object] = {}

    def run(self, module: fx.GraphModule, arguments: Sequence[object]) -> tuple[object, ...]:
        env: dict[fx.Node, object] = dict(zip(module.graph.find_nodes(op="placeholder"), arguments))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                value = operator.attrgetter(node.target)(module)
                if isinstance(value, torch.Tensor):
                    env[node] = tensors.constant(self.b, value)
                    node.meta.setdefault("val", value)
                else:
                    env[node] = node.meta["val"] = value
            elif node.op == "call_function":
                env[node] = self._lower(node, origin_of(node, self.caller), env)
        env.update(self.viewed)
        return tuple(tensors.leaves(_resolve(module.graph.output_node().args[0], env.__getitem__)))

    def _lower(self, node: fx.Node, origin: Origin, env: Mapping[fx.Node, object]) -> object:
        b, mark = self.b, len(self.b.steps)
        b.origin = origin
        b.path.append(node)
        args, kwargs = _resolve((node.args, node.kwargs), env.__getitem__)
        if views.may_be_view(node.target) and isinstance(base := node.args[0], fx.Node):
            self.viewed[base] = tensors.restride(b, self.scope, self.viewed.get(base, args[0]), base.meta["val"])
            args = (self.viewed[base], *args[1:])
        value = self._call(node, args, kwargs)
        self.user_kernels.note(node, args, value, b.steps[mark:])
        b.eager_launches += _launches(node.target, node.meta.get("val"), b.steps[mark:])
        if b.options.check_numerics:
            written = dependence.written(b.steps[mark:])
            for part, view in enumerate(tensors.leaves(value)):
                if isinstance(view, View):
                    b.named[view] = nodes.ReferenceValue(view, tuple(b.path), part)
                    if view.buffer in written:
                        b.reference_values[view.buffer] = b.named[view]
        b.path.pop()
        return value

    def inline(self, module: fx.GraphModule, operands: Sequence[object], rebound: int = 0) -> tuple[object, ...]:
        """Lowers a subgraph in a scope of its own. Scalars among its first `rebound` operands change between runs."""
        if self.depth >= MAX_NESTING:
            raise LimitError(f"control flow at {self.b.origin.location} is nested more than {MAX_NESTING} deep")
        scope = self.scope.copy()
        for position, (node, operand) in enumerate(zip(module.graph.find_nodes(op="placeholder"), operands)):
            traced = node.meta.get("val")
            if isinstance(operand, View):
                for wanted, actual in zip((*traced.shape, *traced.stride()), (*operand.shape, *operand.strides)):
                    scope.bind(wanted, actual)
            elif isinstance(traced, torch_api.SYMBOLIC):
                scope.bind(traced, operand, again=position < rebound)
        seeds = self.b.seeds
        lowering = GraphLowering(self.b, scope, self.prologue, self.user_kernels, self.b.origin, self.depth + 1)
        results = lowering.run(module, operands)
        self.b.seeds = seeds  # the subgraph may have taken a root of its own
        return results

    def read_scalar(self, view: View | Opaque, symbol: sizes.Symbol) -> sizes.Symbol:
        self.prologue.place(nodes.Assign(symbol, view, self.b.origin))
        if isinstance(view, View) and self.b.is_usable(view):
            self.b.sources[symbol] = View(view.buffer, view.dtype, (), (), view.offset)
        return symbol

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> object:
        op: Any = node.target
        traced = node.meta.get("val")
        if op is operator.getitem:
            return args[0][args[1]]
        if op in _IGNORED:
            return None
        if op is aten._assert_scalar.default:
            if not _always_holds(args[0]):
                self.b.steps.append(nodes.Assert(args[0], args[1], self.b.origin))
            return None
        if op is aten._local_scalar_dense.default and not isinstance(traced, complex):
            self.scope.bind(traced, symbol := self.read_scalar(args[0], self.scope.fresh(traced)))
            extern_calls.expect(self.b, self.scope, symbol, traced)
            return symbol
        if (number := self.numbers.follow(node, args)) is not None:
            return number
        if op in CONDITIONS:
            return CONDITIONS[op](*args)
        if isinstance(traced, torch_api.SYMBOLIC) or (isinstance(traced, int | float) and _only_describes(op)):
            with contextlib.suppress(Unsupported):  # it depends on data, so the op must run
                return self.scope.convert(traced)
        if (control_flow := higher_order_ops.find(op)) and higher_order.takes(control_flow, args, traced):
            return higher_order.HANDLERS[control_flow](self, traced, *args, **kwargs)
        traced_args, traced_kwargs = _traced((node.args, node.kwargs))
        call = tensors.Application(op, args, kwargs, traced_args, traced_kwargs, traced)
        if extern_calls.name_of(op) == LAUNCH:
            return self.user_kernels.launch(self.scope, node, kwargs, traced_kwargs["kwargs"])
        if base := self.user_kernels.scattered(node, args):
            return base
        if extern_calls.name_of(op) == "higher_order.auto_functionalized_v2":
            if control_flow := higher_order_ops.find(args[0]):
                return higher_order.mutating(self, control_flow, call)
        if custom_ops.is_mutating(call):
            return custom_ops.mutating(self.dispatcher, self.user_kernels, call)
        return self.dispatcher.lower(call)


def _launches(op: object, traced: object, steps: Sequence[nodes.Step]) -> bool:
    """Tells whether eager launches something for an op that became these steps. A view or a size costs nothing."""
    if isinstance(op, torch_api.OpOverload):
        return bool(steps) and not op.is_view and any(isinstance(part, torch.Tensor) for part in tensors.leaves(traced))
    return not higher_order_ops.find(op) and any(isinstance(step, nodes.Call) for step in steps)


def _always_holds(condition: sizes.Scalar) -> bool:
    """Tells an assertion that is not worth a sync, such as torch's that a bool lies between 0 and 1."""
    name = type(condition).__name__
    if sizes.is_static(condition) or name not in ("le", "ge") or float in map(sizes.kind, condition.args):
        return condition is True
    return sizes.known_le(*(condition.args if name == "le" else condition.args[::-1]))


def _only_describes(op: object) -> bool:
    return not isinstance(op, torch_api.OpOverload) or op.name().startswith("aten::sym_")


def _resolve(nest: object, lookup: Callable[[fx.Node], object]) -> Any:
    return tensors.map_nest(lambda leaf: lookup(leaf) if isinstance(leaf, fx.Node) else leaf, nest)


def _traced(nest: Any) -> Any:
    """Replaces nodes by their traced values. Lists stay lists, which decompositions expect."""
    return fx.map_arg(nest, lambda node: node.meta.get("val"))


def origin_of(node: fx.Node, caller: Origin) -> Origin:
    """Returns the op, and the innermost frame outside torch that led to it."""
    wrapped = (arg for arg in node.args[:2] if isinstance(arg, torch_api.OpOverload | torch_api.HigherOrderOperator))
    op = extern_calls.name_of(next(wrapped, node.target))
    for file, line, code, bare_file, bare_line in reversed(_FRAME.findall(node.meta.get("stack_trace") or "")):
        if not (file or bare_file).startswith((_TORCH, "<eval_with_key>")):
            return Origin(op, f"{file or bare_file}:{line or bare_line}", code.strip(), node.name)
    return Origin(op, caller.location, caller.code, node.name)
