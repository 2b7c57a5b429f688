"""Lowers the ops that PyTorch runs for us: library calls, collectives, and eager ops with their reason."""

import warnings
from dataclasses import replace

import torch

from npu_inductor.errors import FallbackError
from npu_inductor.frontend.decompositions import rng_ops
from npu_inductor.frontend.dynamo import torch_api
from npu_inductor.frontend.lower import tensors
from npu_inductor.frontend.lower.builder import Builder, Layout
from npu_inductor.frontend.lower.symbols import SymbolScope
from npu_inductor.frontend.lower.tensors import Application
from npu_inductor.ir import nodes, sizes
from npu_inductor.ir.buffers import Opaque, View
from npu_inductor.ir.steps import Effect, Origin
from npu_inductor.options import Options
from npu_inductor.plan import Plan
from npu_inductor.plan.reasons import Reason, Unsupported
from npu_inductor.plan.steps import WAIT
from npu_inductor.runtime import seeded_calls

_PLAIN_DATA = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
# In bf16, tracing is wrong about the sizes of what these leave for their backward, so only eager ops may use that.
_MISPREDICTED = ("aten._embedding_bag.", "aten._embedding_bag_forward_only.")
COLLECTIVES = frozenset(
    f"_c10d_functional.{name}.default"
    for kind in ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor")
    for name in (kind, f"{kind}_coalesced", "all_to_all_single", "broadcast")
)
_warned: set[str] = set()


def name_of(op: object) -> str:
    return f"higher_order.{op.name()}" if isinstance(op, torch_api.HigherOrderOperator) else str(op)


def has_effect(op: object) -> bool:
    """Tells whether an op does more than return its results. One that we do not know may."""
    if not isinstance(op, torch_api.OpOverload):
        return True
    schema = torch_api.schema(op)
    known = op.namespace in ("aten", "prims")
    return not known or schema.is_mutable or not schema.returns or torch.Tag.nondeterministic_seeded in op.tags


def emit(
    b: Builder,
    scope: SymbolScope,
    call: Application,
    why: Unsupported | None,
    kind: nodes.CallKind = nodes.CallKind.LIBRARY,
    any_strides: bool = False,
) -> object:
    """Adds a call of the op as eager would make it: with eager's strides, unless the op takes any."""
    op, traced, written = call.op, call.traced, _written(call)

    def prepare(value: object, traced_value: torch.Tensor) -> object:
        if isinstance(value, View):
            return value if any_strides or value in written else tensors.restride(b, scope, value, traced_value)
        is_data = isinstance(value, (*_PLAIN_DATA, Opaque, torch_api.OpOverload)) or not sizes.is_static(value)
        return value if is_data else tensors.constant(b, value)

    args, kwargs = tensors.map_nest(prepare, (call.args, call.kwargs), (call.traced_args, call.traced_kwargs))
    if op is torch.ops.aten.as_strided_scatter.default and isinstance(base := args[0], View) and base.rank == 1:
        if base.buffer in b.inputs and base == base.buffer.whole:
            # AOTAutograd merges inputs that overlap into all of their storage, of which tracing knew only a part.
            head, bounds = b.like(base), (base, 0, 0, base.shape[0])
            b.steps.append(nodes.Call("aten.slice.Tensor", bounds, {}, head.buffer, b.origin, effects=Effect.ALIASES))
            args = (head, *args[1:])
    name = name_of(op)
    draws = rng_ops.draws(op, args, kwargs)
    if b.seeds.is_given and draws:
        name, args = nodes.PYTHON_CALL, (tensors.constant(b, seeded_calls.replayable(op)), b.seed(), *args)
    elif not isinstance(op, torch_api.OpOverload | torch_api.HigherOrderOperator):
        name, args = nodes.PYTHON_CALL, (tensors.constant(b, op), *args)

    returns = torch_api.schema(op).returns if isinstance(op, torch_api.OpOverload) and written else ()
    in_place = any(result.alias_info for result in returns)
    results, bindings = (None, []) if in_place else tensors.receive(b, scope, traced)
    if results and name.startswith(_MISPREDICTED) and call.traced_results[0].dtype == torch.bfloat16:
        results = (results[0], *(b.opaque() for _ in results[1:]))
    effects = Effect.DRAWS if draws else Effect.NONE
    if kind is nodes.CallKind.CUSTOM:  # a check of numerics must not run it a second time, nor in float64
        effects |= Effect.ORDERED if b.options.check_numerics or not (written or results) else Effect.NONE
    effects |= Effect.ORDERED if why and has_effect(op) else Effect.NONE
    effects |= Effect.ALIASES if getattr(op, "is_view", False) else Effect.NONE
    step = nodes.Call(
        name,
        args,
        kwargs,
        results,
        b.origin,
        nodes.CallKind.EAGER if why else kind,
        why.reason if why else None,
        why.detail if why else "",
        tuple(bindings),
        tuple(value.buffer if isinstance(value, View) else value for value in written),
        effects,
    )
    b.steps.append(step)
    for holder, value in zip(tensors.leaves(results), tensors.leaves(traced)):
        if isinstance(holder, sizes.Symbol):
            expect(b, scope, holder, value)
    if in_place:
        return tuple(written) if isinstance(traced, tuple | list) else written[0]
    return tensors.map_nest(tensors.as_value, results)


def collective(b: Builder, scope: SymbolScope, call: Application) -> object:
    """Lowers a functional collective to one step that includes its wait, or that wait to nothing."""
    name, operands = name_of(call.op), call.operands
    if name == WAIT and isinstance(waited := call.args[0], View):
        if any(Effect.COMMUNICATES in step.effects and waited.buffer in step.writes for step in reversed(b.steps)):
            return waited
    is_local = all(map(b.is_usable, call.views)) and not any(isinstance(operand, Opaque) for operand in operands)
    if name not in COLLECTIVES or not is_local:
        raise Unsupported(Reason.EFFECT)

    def contiguous(value: object) -> object:
        if not isinstance(value, View):
            return value
        layout = Layout(value.dtype, value.shape, sizes.contiguous_strides(value.shape), value.buffer.device)
        if layout.describes(value):
            return replace(value, strides=layout.strides)
        return b.copy(b.new(value.dtype, value.shape), value)

    # Then the results are contiguous too, whatever tracing says, and none is restrided while it is in flight.
    args = tensors.map_nest(contiguous, call.args)
    results = tensors.map_nest(lambda made: b.new(*tensors.layout(scope, made)[:2]).buffer, call.traced)
    effects = Effect.COMMUNICATES | (Effect.ORDERED if b.options.check_numerics else Effect.NONE)
    b.steps.append(nodes.Call(name, args, call.kwargs, results, b.origin, nodes.CallKind.COLLECTIVE, effects=effects))
    return tensors.map_nest(tensors.as_value, results)


def expect(b: Builder, scope: SymbolScope, symbol: sizes.Symbol, traced: object) -> None:
    """Asserts what the user promised of a scalar that depends on data, where tracing has put that in its place."""
    if symbol.kind_of is int and not scope.unbound(traced) and (promised := scope.convert(traced)) != symbol:
        message = f"a value read from a tensor is not {torch_api.expression(traced)}, as the graph assumes"
        b.steps.append(nodes.Assert(sizes.apply("eq", symbol, promised), message, b.origin))


def _written(call: Application) -> list[View | Opaque]:
    op, args, kwargs = call.op, call.args, call.kwargs
    if not isinstance(op, torch_api.OpOverload):
        return []
    written = []
    for position, argument in enumerate(torch_api.schema(op).arguments):
        if argument.alias_info and argument.alias_info.is_write:
            written += tensors.leaves(args[position] if position < len(args) else kwargs.get(argument.name))
    return [value for value in written if value is not None]


def check_fallbacks(plan: Plan, options: Options) -> None:
    """Refuses a plan's eager ops unless the options allow them, and warns once of each that costs a trip to the CPU."""
    for fallback in plan.fallbacks:
        what = Origin(fallback.op, fallback.location).text
        if options.fallback == "error":
            raise FallbackError(f'{what} would run eagerly, as {fallback.reason}; the option fallback is "error"')
        if Reason[fallback.kind] is Reason.OLD_CANN and fallback.reason not in _warned:
            _warned.add(fallback.reason)
            warnings.warn(f"{what} runs on the CPU, as {fallback.reason}. {Reason.OLD_CANN.advice}", stacklevel=1)
