"""Traces an exported program with AOTAutograd, into the kind of ATen graph that `torch.compile` gives us."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import sympy
import torch
import torch._dynamo  # AOTAutograd's modules import in a circle unless this comes first
from torch import fx
from torch._dynamo.source import ConstantSource
from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta
from torch._functorch.aot_autograd import aot_module_simplified, make_boxed_func
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, free_unbacked_symbols
from torch.utils import _pytree as pytree
from torch.utils._sympy.numbers import int_oo

from npu_inductor.errors import ExportError
from npu_inductor.exporter import attention, graph_edits, subclasses
from npu_inductor.exporter.domain import Conditions, Point, SizeDomain, dims
from npu_inductor.frontend import decompositions, whole_attention
from npu_inductor.frontend.dynamo import torch_api, vendor_edits
from npu_inductor.options import Options
from npu_inductor.plan.interface import Leaf
from npu_inductor.runtime.artifact import weights
from npu_inductor.runtime.strides import empty_like
from npu_inductor.targets import selection

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


@dataclasses.dataclass
class Traced:
    """Holds one trace. A leaf of `arguments` or `results` is a constant, or a position among those of `graph`."""

    graph: fx.GraphModule
    arguments: list[object]
    results: list[object]
    frozen: dict[int, torch.Tensor]
    state: dict[int, tuple[str, torch.Tensor]]  # what calls update, with its name
    has_empty: bool  # some value has no elements


class Tracer:
    """Traces for the sizes around a point. What it assumes of them, and lowering after it, narrows `region`."""

    def __init__(self, domain: SizeDomain, point: Point) -> None:
        self.domain, self.point = domain, point
        self.env = env = ShapeEnv()
        self.mode = FakeTensorMode(shape_env=env, allow_non_fake_inputs=True)
        self._symbols: dict[sympy.Symbol, sympy.Expr] = {}
        for symbol, value in point.items():
            low, high = domain.interval_at(symbol, point)
            self._symbols[symbol] = sympy.Integer(value)
            if low < high:
                source = ConstantSource(symbol.name)
                create = env.create_symbol if low >= 2 else env.create_unspecified_symbol
                self._symbols[symbol] = ours = create(value, source, DimDynamic.DYNAMIC)
                env.constrain_symbol_range(ours, low, int(high) if math.isfinite(high) else int_oo)

    def varies(self, size: sympy.Expr) -> bool:
        return bool(size.xreplace(self._symbols).free_symbols)

    def assume(self, conditions: Iterable[sympy.Basic]) -> bool:
        """Guards on each condition, up to the first that fails at the point."""
        for condition in conditions:
            try:
                ours = condition.xreplace(self._symbols)
            except ZeroDivisionError:
                return False
            if not (self.env.evaluate_expr(ours) if ours.free_symbols else ours):
                return False
        return True

    def declared(self, value: object) -> sympy.Basic:
        """Rewrites a traced size or guard over the domain's symbols."""
        theirs = {ours: symbol for symbol, ours in self._symbols.items() if ours.is_Symbol}
        return sympy.sympify(torch_api.expression(value)).xreplace(theirs)

    def region(self) -> Conditions:
        known = set(self._symbols.values())
        guards = [guard.expr for guard in self.env.guards if guard.expr.free_symbols <= known]
        conditions = [self.domain.plain(self.declared(guard)) for guard in guards if guard.free_symbols]
        return tuple(dict.fromkeys((*self.domain.cell(self.point), *conditions)))

    def trace(self, program: ExportedProgram, state: Collection[str], options: Options) -> Traced:
        """Traces a program. The weights named in `state` stay inputs, as do those that it updates."""
        with torch.no_grad(), tracing(TracingContext(self.mode)):
            return self._retrace(program, state, options)

    def _fake_input(self, leaf: object) -> torch.Tensor | torch.SymInt | int | None:
        if not isinstance(leaf, torch.Tensor | torch.SymInt):
            return None
        pairs = zip((size.xreplace(self._symbols) for size in dims(leaf)), self.domain.shape(leaf, self.point))
        shape = [self.env.create_symintnode(size, hint=hint) if size.free_symbols else hint for size, hint in pairs]
        if isinstance(leaf, torch.SymInt):
            return shape[0]
        strides = self.domain.strides(leaf, shape)
        with self.mode:
            return torch.empty_strided(shape, strides, dtype=leaf.dtype, device=leaf.device)

    def _retrace(self, program: ExportedProgram, kept: Collection[str], options: Options) -> Traced:
        fake_inputs = iter([self._fake_input(leaf) for leaf in self.domain.leaves])
        module = graph_edits.copy_without_sizes(program.graph_module)
        vendor_edits.narrow_casts(module)
        whole_attention.keep_whole(module, options)
        if fused := selection.choose(options.target, (), options.soc, options.cann_version).fused_attention():
            attention.as_on_device(module, fused)
        graph = module.graph
        results = graph_edits.restore_mutations(program, graph)
        held = {**program.state_dict, **program.constants}
        inputs: list[object] = []
        arguments: list[object] = []
        named: dict[int, tuple[str, torch.Tensor]] = {}
        tied: dict[object, fx.Node] = {}
        for node, spec in zip(graph.find_nodes(op="placeholder"), program.graph_signature.input_specs):
            if spec.kind is InputKind.USER_INPUT and isinstance(leaf := next(fake_inputs), torch.Tensor | torch.SymInt):
                arguments.append(Leaf(len(inputs)))
                inputs.append(leaf)
            elif spec.kind is InputKind.USER_INPUT:
                arguments.append(value := getattr(spec.arg, "value", node.meta.get("val")) if leaf is None else leaf)
                graph_edits.substitute(node, value)
            else:
                whole = held.get(spec.target or "") if spec.kind in _WEIGHTS else None
                for part, name, value in subclasses.plain_parts(node, spec.target or node.name, whole):
                    if not weights.is_storable(value):
                        raise ExportError(f"{name} is no plain tensor with data, so it cannot be stored")
                    if (first := tied.setdefault(_identity(value), part)) is not part:
                        graph_edits.substitute(part, first)
                        continue
                    named[len(inputs)] = (name, value.detach())
                    with self.mode:
                        inputs.append(empty_like(value))

        module.recompile()
        functional, metadata = _functionalize(module, inputs, options)
        vendor_edits.pass_dropout_state(functional)
        if any(given.mutates_metadata or given.mutates_storage_metadata for given in metadata.input_info):
            raise ExportError("the model changes the shape or strides of an argument or buffer in place")
        if metadata.num_mutated_inp_runtime_indices:
            raise ExportError("the model updates an argument or buffer in a way that only autograd can replay")
        graph_edits.return_views_of_inputs(functional.graph, metadata)
        has_empty = _has_empty(functional)
        graph_edits.drop_empty_work(functional)
        written = {position for position, given in enumerate(metadata.input_info) if given.mutates_data}
        written |= {position for position, (name, _) in named.items() if name in kept}
        _refuse_overlaps(named, written)
        tokens = len(metadata.tokens)  # they order effects, and come before all other inputs and outputs

        def shifted(leaves: list[object]) -> list[object]:
            return [Leaf(leaf.position + tokens) if isinstance(leaf, Leaf) else leaf for leaf in leaves]

        frozen = {position + tokens: value for position, (_, value) in named.items() if position not in written}
        frozen |= {position: torch.empty(0, device="cpu") for position in range(tokens)}
        state = {position + tokens: pair for position, pair in named.items() if position in written}
        return Traced(functional, shifted(arguments), shifted(results), frozen, state, has_empty)


def _has_empty(module: fx.GraphModule) -> bool:
    """Says whether a traced value has no elements. It guards on the answer, which so holds for the whole region."""
    values = pytree.tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    shapes = (value.shape for value in values if isinstance(value, torch.Tensor))
    sizes = {torch_api.expression(size): size for shape in shapes for size in shape}
    return any(size == 0 for size in sizes.values() if not free_unbacked_symbols(size))


def _identity(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride()


def _functionalize(
    module: fx.GraphModule, inputs: list[object], options: Options
) -> tuple[fx.GraphModule, ViewAndMutationMeta]:
    found = []

    def keep(graph: fx.GraphModule, _: object) -> Callable[..., object]:
        metadata = TracingContext.get().fw_metadata
        assert metadata is not None
        found.append((graph, metadata))
        return make_boxed_func(graph)  # it is never called

    compiler: Any = keep
    aot_module_simplified(
        module,
        inputs,
        compiler,
        inference_compiler=compiler,
        decompositions=decompositions.while_tracing(options),
        keep_inference_input_mutations=True,
    )
    return found[0]


def _refuse_overlaps(named: dict[int, tuple[str, torch.Tensor]], written: set[int]) -> None:
    for position in written & named.keys():
        name, tensor = named[position]
        for other, value in named.values():
            if other != name and tensor.numel() and _identity(value)[0] == _identity(tensor)[0]:
                raise ExportError(f"{name} is updated in place, and shares its memory with {other} in another layout")
