"""Traces a block into a graph, and builds from such graphs the pure ones that `cond` and `while_loop` accept."""

import contextlib
import copy
import dataclasses
import linecache
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TupleVariable, VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.higher_order_ops import make_attr, speculate_subgraph
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from npu_inductor.autograph.conventions import NotConvertible
from npu_inductor.autograph.dynamo import gradients, values
from npu_inductor.autograph.dynamo.aliasing import DATA, storage
from npu_inductor.autograph.dynamo.tracing import Translator, Variable, current, frames, main_device, realized
from npu_inductor.autograph.dynamo.values import Carrier, Leaf, Value

_RESHAPING = {"as_strided_", "detach_", "requires_grad_", "resize_", "resize_as_", "set_", "squeeze_", "t_"}
_RESHAPING |= {"swapaxes_", "swapdims_", "transpose_", "unsqueeze_"}
_BOXED = {torch.SymFloat: torch.float64, torch.SymBool: torch.bool}  # an operand must be a tensor or an integer


def example(held: fx.Node | fx.Proxy) -> Any:
    return (held.node if isinstance(held, fx.Proxy) else held).meta["example_value"]


def needs_gradient(held: fx.Node | fx.Proxy) -> bool:
    return torch.is_grad_enabled() and getattr(example(held), "requires_grad", False)


def emit(tx: Translator, target: Callable[..., object] | str, *args: object, **kwargs: object) -> Variable:
    """Adds a call to the graph that Dynamo is tracing. A string names a method."""
    kind = "call_method" if isinstance(target, str) else "call_function"
    return wrap_fx_proxy(tx, tx.output.create_proxy(kind, target, args, kwargs))


def item(tx: Translator, tensor: fx.Proxy) -> Variable:
    allow_items(tx)
    known, read = getattr(example(tensor), "item_memo", None), current(tx).read
    # Torch remembers a tensor's item. Dynamo would compile again for each value of a scalar argument, and a later trace
    # would find one number where a block has made this one forget.
    if id(example(tensor)) in read if known is None else not free_unbacked_symbols(known):
        tensor = emit(tx, "clone", tensor).as_proxy()
    read[id(example(tensor))] = example(tensor)
    number = emit(tx, "item", tensor)
    if isinstance(number, SymNodeVariable) and example(tensor).dtype in (torch.float32, torch.float16, torch.bfloat16):
        current(tx).narrow.add(number.sym_num.node.expr)
    return number


def allow_items(tx: Translator) -> None:
    env = tx.output.shape_env
    env.settings = dataclasses.replace(env.settings, allow_scalar_outputs=True)


@dataclasses.dataclass
class Block:
    """Holds the trace of a side or a trip."""

    graph: fx.Graph
    inputs: dict[fx.Node, fx.Proxy]  # each placeholder, and what it is outside
    results: list[Value]
    updated: dict[int, int]  # the storages of the inputs that it writes to, and their versions before it

    @property
    def checks(self) -> list[fx.Node]:
        return list(self.graph.find_nodes(op="call_function", target=torch._assert_async))


class _Callback(VariableTracker):
    def __init__(self, run: Callable[[], Variable]) -> None:
        super().__init__()
        self.run = run

    def call_function(self, tx: Translator, args: object, kwargs: object) -> Variable:
        return self.run()


def trace(tx: Translator, function: Variable, arguments: Callable[[], Variable]) -> Block:
    """Traces a call that returns a tuple. Dynamo refuses its side effects, and lifts the tensors that it uses."""
    results: list[Value] = []
    traced: list[Leaf] = []
    updated: dict[int, int] = {}

    def run() -> Variable:
        current(tx).loans.append({})
        before = len(tx.output.random_calls), torch.is_grad_enabled()
        returned = function.call_function(tx, list(arguments().items), {})
        if before != (len(tx.output.random_calls), torch.is_grad_enabled()):  # Dynamo would do these just once
            raise NotConvertible("it has a Python side effect: it draws from `random`, or switches gradients")
        for (owner, name), (old, where) in current(tx).loans.pop().items():
            new = realized(owner.var_getattr(tx, name))
            if not (new is old or (type(new) is type(old) is ConstantVariable and repr(new.value) == repr(old.value))):
                raise NotConvertible(f"it has a Python side effect at {where}")
        results.extend(values.describe(tx, result, in_block=True) for result in returned.items)
        leaves = (leaf for result in results for leaf in values.leaves(result))
        traced.extend(leaf for leaf in leaves if isinstance(leaf.example, (torch.Tensor, torch.SymInt, *_BOXED)))
        tracer = tx.output.current_tracer
        for leaf in traced:
            leaf.node = tracer.maybe_lift_tracked_freevar_to_input(leaf.variable.as_proxy()).node
        updated.update(_updates(tracer))
        return TupleVariable([])

    _forget_values(tx)
    settings: dict[str, Any] = {"source_target": torch.ops.higher_order.cond}
    _, graph, lifted = speculate_subgraph(tx, _Callback(run), [], {}, "autograph", **settings)
    _forget_values(tx)
    inputs = {inner.node: outer for outer, inner in lifted.items()}
    outside = {id(example(outer)): outer for outer in inputs.values()}
    for leaf in traced:
        if not leaf.is_outer and isinstance(leaf.example, torch.Tensor) and id(leaf.example) in outside:
            leaf.variable, leaf.is_outer = copy.copy(leaf.variable), True  # as after `+=`
            leaf.variable.proxy = outside[id(leaf.example)]
    return Block(graph, inputs, results, updated)


def _forget_values(tx: Translator) -> None:
    """Drops what fake tensors know of their values, which a block may change or see changed."""
    mode = tx.output.fake_mode
    mode.epoch += 1
    for references in mode.fake_tensor_converter.constant_storage_mapping.values():
        for tensor in (reference() for reference in references):
            if tensor is not None:
                tensor.constant = None


def _updates(tracer: Any) -> dict[int, int]:
    inputs = [value for value in map(example, tracer.graph.find_nodes(op="placeholder")) if torch.is_tensor(value)]
    before = list(zip(inputs, tracer._input_versions_at_beginning, strict=True))
    written = {storage(tensor) for tensor, version in before if tensor._version != version}
    for node in tracer.graph.nodes:
        name = getattr(node.target, "__name__", node.target)
        if name in _RESHAPING and any(example(node.args[0]) is tensor for tensor in inputs):
            raise NotConvertible(f"it calls {name} on a tensor from outside")
        written |= {storage(example(tensor)) for tensor in _unversioned_writes(node) if tensor}
        if node.target is DATA and example(node)._version:  # `.data` counts for itself
            written.add(storage(example(node)))
    for node in tracer.graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket) and not node.users:
            if node.meta.get("example_value") is None and not _writes(node.target):
                raise NotConvertible(f"it calls {node.target} for a side effect")
    return {storage(tensor): version for tensor, version in reversed(before) if storage(tensor) in written}


def _writes(op: Any) -> bool:
    overloads = [op] if isinstance(op, torch._ops.OpOverload) else [getattr(op, name) for name in op.overloads()]
    return any(overload._schema.is_mutable for overload in overloads)


def _unversioned_writes(node: fx.Node) -> Sequence[Any]:
    """Lists the operands that a node writes to, though their versions may not show it."""
    if node.target is operator.setitem:
        return node.args[:1]
    if node.target in (torch.nn.functional.batch_norm, torch.nn.functional.instance_norm):
        named = (
            dict(zip(("input", "running_mean", "running_var", "weight", "bias", "training"), node.args)) | node.kwargs
        )
        if named.get("training", named.get("use_input_stats", node.target is torch.nn.functional.instance_norm)):
            return named.get("running_mean"), named.get("running_var")
    return ()


class Operands:
    """Lists what some blocks take from outside, once each, in a form that shares no memory."""

    def __init__(self, tx: Translator, blocks: Sequence[Block], results: Sequence[Leaf | None]) -> None:
        wanted = {leaf.node for leaf in results if leaf}
        self.outer: dict[int, fx.Proxy] = {}  # by the identity of the example
        for node, outer in (pair for block in blocks for pair in block.inputs.items()):
            is_used = node in wanted or node.users
            if is_used or isinstance(example(node), torch.SymInt):
                self.outer.setdefault(id(example(node)), outer)
        self.tx, self.versions = tx, {place: old for block in blocks[::-1] for place, old in block.updated.items()}
        tensors = {key: example(outer) for key, outer in self.outer.items() if torch.is_tensor(example(outer))}
        self.updated = [key for key, tensor in tensors.items() if storage(tensor) in self.versions]
        if len(self.updated) > len({storage(tensors[key]) for key in self.updated}):
            raise NotConvertible("it updates a tensor in place, and also uses another view of it")

    def passed(self, keys: Sequence[int]) -> list[fx.Proxy]:
        """Returns the operands to pass for these."""
        seen: set[int] = set()
        result = []
        for key in keys:
            value = example(outer := self.outer[key])
            if dtype := _BOXED.get(type(value)):
                device = main_device(self.tx)
                if dtype == torch.float64:
                    dtype, device = values.float_holder([value], device, current(self.tx).narrow)
                outer = emit(self.tx, torch.scalar_tensor, outer, dtype=dtype, device=device).as_proxy()
            elif isinstance(value, torch.Tensor):
                # A backward needs the operand as it was before the update.
                if storage(value) in seen or (key in self.updated and torch.is_grad_enabled()):
                    outer = emit(self.tx, "clone", outer).as_proxy()
                seen.add(storage(value))
            result.append(outer)
        return result

    def carrier(self, key: int) -> Carrier:
        """Returns the type that takes an updated tensor out."""
        value = example(self.outer[key])
        return Carrier("", value.dtype, value.device, value.shape, requires_grad=value.requires_grad)


def symbolic_size(size: Any, at_hand: Sequence[fx.Proxy]) -> Any:
    """Computes a size from the integers, and the sizes of the tensors, that are at hand."""
    if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
        return int(size)
    wanted: sympy.Expr = size.node.expr
    known: dict[sympy.Expr, fx.Proxy] = {}
    for held in at_hand:
        value = example(held)
        for dim, part in enumerate(value.shape) if torch.is_tensor(value) else [(None, value)]:
            if isinstance(part, torch.SymInt) and part.node.expr in {wanted, *wanted.free_symbols} - known.keys():
                known[part.node.expr] = found = held if dim is None else held.size(dim)
                found.node.meta["example_value"] = part
    if wanted in known:
        return known[wanted]
    if wanted.free_symbols != known.keys():
        raise NotConvertible("a tensor that only some paths make has a size that depends on the data")
    result = sympy_interp(PythonReferenceAnalysis, known, wanted)
    result.node.meta["example_value"] = size
    return result


class Builder:
    """Builds a subgraph. Each node gets an example, as in Dynamo's own graphs."""

    def __init__(self, tx: Translator, operands: Sequence[fx.Proxy], has_backward: bool = True) -> None:
        self.tx, self.graph, place = tx, fx.Graph(), next(frames(tx), ("", 0))
        self.inputs = [self.graph.placeholder(f"operand{position}") for position in range(len(operands))]
        for node, operand in zip(self.inputs, operands):
            node.meta["example_value"] = example(operand)
        self.stack = '  File "{}", line {}, in forward\n    {}\n'.format(*place, linecache.getline(*place).strip())
        self.inputs = [
            self.call(gradients.with_own_layout, node, known=example(node))
            if has_backward and needs_gradient(node)
            else node
            for node in self.inputs
        ]

    def call(self, target: Any, *args: Any, known: object = None, **kwargs: Any) -> fx.Node:
        node = self.graph.create_node(
            "call_method" if isinstance(target, str) else "call_function", target, args, kwargs
        )
        if known is None:
            given, named = fx.map_arg((args, kwargs), example)
            with self._faking():
                known = (
                    getattr(given[0], target)(*given[1:], **named)
                    if isinstance(target, str)
                    else target(*given, **named)
                )
        node.meta.update(example_value=known, stack_trace=self.stack)
        return node

    @contextlib.contextmanager
    def _faking(self) -> Iterator[None]:
        with self.tx.output.fake_mode, enable_python_dispatcher():
            yield

    def inline(self, block: Block, given: dict[int, fx.Node]) -> dict[fx.Node, fx.Node]:
        """Copies a block in, but for its checks, and makes its updates on copies. `given` gains those."""
        for key, node in given.items():
            if torch.is_tensor(example(node)) and any(
                id(value := example(held)) == key and torch.is_tensor(value) and storage(value) in block.updated
                for held in block.inputs
            ):
                given[key] = self.call("clone", node)
        copies: dict[fx.Node, fx.Node] = {}
        for node in block.graph.nodes:
            if node.op == "placeholder" and (held := given.get(id(example(node)))):
                is_boxed = type(example(node)) in _BOXED
                copies[node] = self.call("item", held, known=example(node)) if is_boxed else held
            elif node.op not in ("placeholder", "output") and node.target is not torch._assert_async:
                copies[node] = self.graph.node_copy(node, copies.__getitem__)
        return copies

    def result(self, carrier: Carrier, value: object) -> fx.Node:
        """Makes a new tensor of the carrier's type from a tensor or a number, or from None for a dead value."""
        if isinstance(value, fx.Node) and torch.is_tensor(example(value)):
            return self.call("clone", value, memory_format=carrier.layout)
        if value is not None:
            return self.call(torch.scalar_tensor, value, dtype=carrier.dtype, device=carrier.device)
        tracer = fx.proxy.GraphAppendingTracer(self.graph)
        sizes = [symbolic_size(size, [fx.Proxy(node, tracer) for node in self.inputs]) for size in carrier.shape]
        shape = [size.node if isinstance(size, fx.Proxy) else size for size in sizes]
        return self.result(carrier, self.call(torch.zeros, shape, dtype=carrier.dtype, device=carrier.device))

    def attribute(self, name: str) -> fx.Node:
        return self.graph.get_attr(name)

    def install(self, name: str, results: fx.Node | tuple[fx.Node, ...]) -> str:
        """Ends the graph, and returns the name that it has among Dynamo's subgraphs."""
        self.graph.output(results)
        module = fx.GraphModule(dict(self.tx.output.nn_modules), self.graph)
        installed: str = self.tx.output.install_subgraph(name, module)
        return installed


def call_op(tx: Translator, op: Any, *args: object) -> list[Variable]:
    """Adds a higher-order op to Dynamo's graph. A string among the arguments names a subgraph."""
    allow_items(tx)
    return list(emit(tx, op, *(make_attr(tx, given) if isinstance(given, str) else given for given in args)).items)
