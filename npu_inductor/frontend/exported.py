"""From a model to the kind of ATen graph that `torch.compile` gives us, by way of `torch.export` and AOTAutograd."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch._dynamo  # AOTAutograd's modules import in a circle unless this comes first
from torch import fx
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols
from torch.utils import _pytree as pytree

from npu_inductor.errors import ExportError
from npu_inductor.frontend import decompositions, torch_api
from npu_inductor.runtime import weights

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_SIZE_OPS = (torch.ops.aten.sym_size.int, operator.add, operator.sub, operator.mul, operator.floordiv)


@dataclasses.dataclass
class Traced:
    """Positions count the inputs and outputs of `graph`. A leaf of `arguments` or `results` is one, or a constant."""

    graph: fx.GraphModule
    arguments: list[Any]
    results: list[Any]
    frozen: dict[int, torch.Tensor]
    state: dict[int, tuple[str, torch.Tensor]]  # what calls update, with its name
    shape_env: ShapeEnv


@dataclasses.dataclass(frozen=True)
class At:
    position: int


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        # Tracing stands in for the tensors of submodules. It would update any other for real, so we keep copies.
        reached = _reached(function)
        self.reached = torch.nn.ModuleList(value for value in reached if isinstance(value, torch.nn.Module))
        copies = [(value, value._version, value.clone()) for value in reached if _can_change(value)]
        self.restore = lambda: [value.copy_(before) for value, version, before in copies if value._version != version]

        traced = _named_forward(function)

        def call(*args: Any, **kwargs: Any) -> Any:
            return traced(*args, **kwargs)

        with contextlib.suppress(ValueError):  # builtins have none
            call.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
        self.forward = call


def _named_forward(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy under another name, since torch.export keeps the lines of no frames but those named "forward"."""
    if inspect.ismethod(function):
        return types.MethodType(_named_forward(function.__func__), function.__self__)
    if not inspect.isfunction(function):
        return function
    code = function.__code__.replace(co_name="forward")
    renamed = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    renamed.__kwdefaults__ = function.__kwdefaults__
    return renamed


def _reached(function: Any, depth: int = 3) -> list[Any]:
    """The values that a function names, and those that the functions among them name."""
    found = []
    if isinstance(function, functools.partial):
        found = [function.func, *function.args, *function.keywords.values()]
    elif inspect.ismethod(function):
        found = [function.__self__]
    elif inspect.isfunction(function) and not (function.__module__ or "").startswith("torch."):
        with contextlib.suppress(ValueError):  # a cell that is still empty
            names = inspect.getclosurevars(function)
            found = pytree.tree_leaves([*names.nonlocals.values(), *names.globals.values()])
    inner = [value for outer in found for value in _reached(outer, depth - 1)] if depth else []
    return list({id(value): value for value in found + inner}.values())


def _can_change(value: Any) -> bool:
    return weights.is_storable(value) and not (value.requires_grad or value.is_inference())


def as_module(model: Any) -> torch.nn.Module:
    model = getattr(model, "_orig_mod", model)
    if not callable(model):
        raise ExportError(f"export takes a Module, a function or an ExportedProgram, not a {type(model).__name__}")
    return (
        model if isinstance(model, torch.nn.Module) else _Function(getattr(model, "_torchdynamo_orig_callable", model))
    )


def capture(module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], shapes: Any) -> ExportedProgram:
    seen = set()

    def distinct(tensor: torch.Tensor) -> torch.Tensor:
        """Two arguments that are one tensor in the example need not be so later."""
        place = tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)
        tensor = tensor.clone() if place in seen else tensor
        seen.add(place)
        return tensor

    try:
        with torch.no_grad():
            args, kwargs = pytree.tree_map_only(torch.Tensor, distinct, (args, dict(kwargs)))
            return torch.export.export(module, args, dict(kwargs), dynamic_shapes=shapes, strict=False)
    except Exception as error:  # the model's own code runs here, and may raise anything
        raise ExportError(f"torch.export could not trace the model. {type(error).__name__}: {error}") from error
    finally:
        if isinstance(module, _Function):
            module.restore()


@contextlib.contextmanager
def tracing_again(program: ExportedProgram) -> Iterator[Traced]:
    """Until the block ends, what is assumed of the sizes is added to `shape_env`'s guards."""
    values = [node.meta.get("val") for node in program.graph.nodes]
    mode: Any = detect_fake_mode(values) or FakeTensorMode(shape_env=ShapeEnv())
    was_frozen, mode.shape_env.frozen = mode.shape_env.frozen, False
    try:
        with torch.no_grad(), tracing(TracingContext(mode)):
            yield _retrace(program, mode)
    finally:
        mode.shape_env.frozen = was_frozen


def _retrace(program: ExportedProgram, mode: Any) -> Traced:
    graph = copy.deepcopy(program.graph)
    results = _restore_mutations(program, graph)
    held = {**program.state_dict, **program.constants}
    inputs: list[Any] = []
    arguments: list[Any] = []
    named: dict[int, tuple[str, torch.Tensor]] = {}
    tied: dict[Any, fx.Node] = {}
    for node, spec in zip(graph.find_nodes(op="placeholder"), program.graph_signature.input_specs):
        traced = node.meta.get("val")
        if spec.kind is InputKind.USER_INPUT and not isinstance(traced, torch.Tensor | torch.SymInt):
            arguments.append(value := getattr(spec.arg, "value", traced))
            _substitute(node, value)
        elif spec.kind is InputKind.USER_INPUT:
            arguments.append(At(len(inputs)))
            with mode:  # dense, in the example's order of dims
                inputs.append(torch.empty_like(traced) if isinstance(traced, torch.Tensor) else traced)
        elif spec.kind not in _WEIGHTS or not weights.is_storable(value := held.get(spec.target or "")):
            raise ExportError(f"{spec.target or node.name} is no plain tensor with data, so it cannot be stored")
        elif (first := tied.setdefault(_place(value), node)) is not node:
            _substitute(node, first)
        else:
            named[len(inputs)] = (spec.target or node.name, value.detach())
            with mode:
                inputs.append(torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device))

    functional, facts = _functionalize(fx.GraphModule(program.graph_module, graph), inputs)
    if any(given.mutates_metadata or given.mutates_storage_metadata for given in facts.input_info):
        raise ExportError("the model changes the shape or strides of an argument or buffer in place")
    if facts.num_mutated_inp_runtime_indices:
        raise ExportError("the model updates an argument or buffer in a way that only autograd can replay")
    _drop_assumed_floors(functional, mode.shape_env)
    written = {position for position, given in enumerate(facts.input_info) if given.mutates_data}
    _refuse_overlaps(named, written)
    tokens = len(facts.tokens)  # they order effects, and come before all other inputs and outputs

    def shifted(leaves: list[Any]) -> list[Any]:
        return [At(leaf.position + tokens) if isinstance(leaf, At) else leaf for leaf in leaves]

    frozen = {position + tokens: value for position, (_, value) in named.items() if position not in written}
    frozen |= {position: torch.empty(0, device="cpu") for position in range(tokens)}
    state = {position + tokens: pair for position, pair in named.items() if position in written}
    return Traced(functional, shifted(arguments), shifted(results), frozen, state, mode.shape_env)


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride()


def _substitute(node: fx.Node, value: Any) -> None:
    for user in list(node.users):
        user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda arg: value if arg is node else arg)
    node.graph.erase_node(node)


def _restore_mutations(program: ExportedProgram, graph: fx.Graph) -> list[Any]:
    """A decomposed program returns the new values of what it updates. Leaves the graph with the model's own outputs."""
    signature, output = program.graph_signature, graph.output_node()
    placeholders = zip(graph.find_nodes(op="placeholder"), signature.input_specs)
    by_name = {(spec.kind is InputKind.USER_INPUT, spec.target or spec.arg.name): node for node, spec in placeholders}
    kept: list[fx.Node] = []
    results: list[Any] = []
    returned: Any = output.args[0]
    for value, spec in zip(returned, signature.output_specs):
        if spec.kind.name.endswith("_MUTATION"):
            with graph.inserting_before(output):
                target = by_name[spec.kind is OutputKind.USER_INPUT_MUTATION, spec.target or ""]
                graph.call_function(torch.ops.aten.copy_.default, (target, value))
        elif spec.kind is not OutputKind.USER_OUTPUT:
            raise ExportError(f"an output of kind {spec.kind.name} cannot be exported: artifacts are for inference")
        elif isinstance(value, fx.Node):
            results.append(At(len(kept)))
            kept.append(value)
        else:
            results.append(value)
    output.args = (tuple(kept),)
    return results


def _functionalize(module: fx.GraphModule, inputs: list[Any]) -> tuple[fx.GraphModule, Any]:
    found = []

    def keep(graph: fx.GraphModule, _: Any) -> Callable[..., Any]:
        found.append((graph, TracingContext.get().fw_metadata))

        def never_run(args: Any) -> None:
            raise AssertionError

        never_run._boxed_call = True  # type: ignore[attr-defined]
        return never_run

    compiler: Any = keep
    aot_module_simplified(
        module,
        inputs,
        compiler,
        inference_compiler=compiler,
        decompositions=decompositions.WHILE_TRACING,
        keep_inference_input_mutations=True,
    )
    return found[0]


def _drop_assumed_floors(module: fx.GraphModule, env: ShapeEnv) -> None:
    """Tracing takes a size to be at least 2, and asserts that of a cond's results. The declared range may be wider."""

    def is_given(node: fx.Node) -> bool:
        """Whether it is computed from the arguments' sizes alone."""
        if node.op == "placeholder":
            return not free_unbacked_symbols(node.meta.get("val"))
        return (
            isinstance(node.meta.get("val"), torch.SymInt)
            and node.target in _SIZE_OPS
            and all(map(is_given, node.all_input_nodes))
        )

    def is_merged(node: Any) -> bool:
        result = node.args[0] if node.target is torch.ops.aten.sym_size.int else None
        return result is not None and any(made.target is torch.ops.higher_order.cond for made in result.all_input_nodes)

    for graph in (inner.graph for inner in module.modules() if isinstance(inner, fx.GraphModule)):
        for check in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
            condition = check.args[0]
            if getattr(condition, "target", None) is not operator.ge:
                continue
            size, floor = condition.args
            if isinstance(size, fx.Node) and isinstance(floor, int):
                follows = is_given(size) and env.bound_sympy(torch_api.expression(size.meta["val"])).lower >= floor
                if follows or (floor == 2 and is_merged(size)):
                    graph.erase_node(check)


def _refuse_overlaps(named: dict[int, tuple[str, torch.Tensor]], written: set[int]) -> None:
    for position in written & named.keys():
        name, tensor = named[position]
        for other, value in named.values():
            if other != name and tensor.numel() and _place(value)[0] == _place(tensor)[0]:
                raise ExportError(f"{name} is updated in place, and shares its memory with {other} in another layout")
