"""Lowers each op to a view, kernels, a decomposition, a library call, or an eager call with a reason.

The choice is made op by op, so one that runs eagerly leaves its neighbours compiled.
"""

from collections.abc import Callable
from typing import Any

import torch

from npu_inductor.frontend import decompositions
from npu_inductor.frontend.decompositions import complex_ops, rng_ops, vendor
from npu_inductor.frontend.dynamo import torch_api
from npu_inductor.frontend.lower import custom_ops, extern_calls, flex_attention, tensors, views
from npu_inductor.frontend.lower.builder import Builder
from npu_inductor.frontend.lower.host_inputs import Prologue
from npu_inductor.frontend.lower.symbols import SymbolScope
from npu_inductor.frontend.lower.tensors import Application
from npu_inductor.frontend.lowerings import LIBRARY, counting, find_lowering
from npu_inductor.frontend.lowerings.contractions import DESCRIPTIONS
from npu_inductor.ir.buffers import Opaque, View
from npu_inductor.ir.nodes import Call, CallKind
from npu_inductor.ir.steps import Effect
from npu_inductor.plan.reasons import Reason, Unsupported

aten = torch.ops.aten
_NARROW_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Dispatcher:
    """Lowers ops into one builder, in one scope."""

    def __init__(self, builder: Builder, scope: SymbolScope, prologue: Prologue) -> None:
        self.b, self.scope, self.prologue = builder, scope, prologue
        self._decomposing: list[object] = []
        self._conjugations: dict[Opaque, Application] = {}  # the call that made each lazily conjugated view

    def lower(self, call: Application) -> object:
        mark = len(self.b.steps)
        try:
            return self.compile(call)
        except Unsupported as why:
            del self.b.steps[mark:]
            return extern_calls.emit(self.b, self.scope, call, why)

    def compile(self, call: Application) -> Any:
        """Lowers an op to anything but an eager call, or raises `Unsupported`."""
        op, results = call.op, call.traced_results
        if not isinstance(op, torch_api.OpOverload):
            if lower_flex := flex_attention.LOWERINGS.get(extern_calls.name_of(op)):
                return lower_flex(self, call)
            wraps_op = bool(call.args) and isinstance(call.args[0], torch_api.OpOverload)
            effect = extern_calls.name_of(op) == "higher_order.with_effects"
            raise Unsupported(Reason.EFFECT if effect else Reason.CUSTOM_OP if wraps_op else Reason.NO_LOWERING)
        if op is aten._conj.default and (conjugate := self._conjugate(call)):
            return conjugate
        plain = all(map(tensors.is_plain, results)) and not any(isinstance(x, Opaque) for x in call.operands)
        if plain and views.is_view(call):
            return views.lower(self.b, self.scope, call)
        if any(map(_is_complex, (*tensors.leaves((call.traced_args, call.traced_kwargs)), *results))):
            if decomposition := complex_ops.find(op):
                return self._complex(op, decomposition, call)
            plain = False
        if str(op.overloadpacket) in LIBRARY:
            return self._library(op, call, plain)
        if op.namespace == "npu" and (cast := vendor.CASTS.get(op.overloadpacket.__name__)):  # from a decomposition
            return self._decompose(op, cast, call)
        if custom_ops.is_capturable(op):
            return extern_calls.emit(self.b, self.scope, call, None, CallKind.CUSTOM)
        if "c10d" in op.namespace:
            return extern_calls.collective(self.b, self.scope, call)
        if op.namespace not in ("aten", "prims", "npu_inductor") and not find_lowering(op):
            raise Unsupported(Reason.CUSTOM_OP)
        if self.b.options.random == "eager" and op.namespace == "aten" and rng_ops.draws(op, call.args, call.kwargs):
            raise Unsupported(Reason.OPTION, 'random is "eager"')
        if not plain:
            raise Unsupported(Reason.DTYPE)
        if (number := self.prologue.compute(op, call)) is not None:
            return number
        if any(part.device != self.b.target.device for part in results):
            raise Unsupported(Reason.DEVICE)
        if op is aten.bincount.default:  # it decides its result's size
            return counting.bincount(self.b, self.scope, call.traced, *call.args, **call.kwargs)
        if lowering := find_lowering(op):
            return self._apply(lowering, call)
        if functional := _functional_form(op):
            with torch_api.faking(tensors.leaves((call.traced_args, call.traced_kwargs))):
                value = functional(*call.traced_args, **call.traced_kwargs)
            return self.b.copy(call.args[0], self.compile(call._replace(op=functional, traced=value)))
        if any(self.scope.unbound(size) for part in results for size in part.shape):
            raise Unsupported(Reason.DATA_DEPENDENT)
        if op not in self._decomposing and (decomposition := decompositions.find(op)):
            return self._decompose(op, decomposition, call)
        if extern_calls.has_effect(op):
            raise Unsupported(Reason.EFFECT)
        raise Unsupported(Reason.NO_LOWERING, f"its decomposition needs {op}" if self._decomposing else "")

    def _conjugate(self, call: Application) -> object:
        """Makes torch's lazily conjugated view. That call is dead code unless something other than a kernel uses it."""
        (base,) = call.args
        if base in self._conjugations:
            return self._conjugations[base].args[0]
        if isinstance(base, Opaque):
            return None
        made, b = self.b.opaque(), self.b
        base = tensors.restride(b, self.scope, base, call.traced)
        b.steps.append(Call(str(call.op), (base,), {}, made, b.origin, effects=Effect.ALIASES))
        self._conjugations[made] = call
        return made

    def _complex(self, op: torch_api.OpOverload, function: Callable[..., object], call: Application) -> object:
        """Decomposes an op on complex tensors, having first computed those that are conjugated only lazily."""
        traced_for: dict[int, object] = {}

        def resolved(value: object, traced: object) -> object:
            if not (isinstance(value, Opaque) and (made := self._conjugations.get(value))):
                return value
            if isinstance(number := made.args[0], complex):  # autograd conjugates a constant factor so
                traced_for[id(traced)] = number.conjugate()
                return number.conjugate()
            with torch_api.faking(made.traced_args):
                traced_for[id(traced)] = aten.conj_physical.default(*made.traced_args)
            return self.compile(made._replace(op=aten.conj_physical.default, traced=traced_for[id(traced)]))

        if op is not aten.copy_.default:
            args = tensors.map_nest(resolved, call.args, call.traced_args)
            traced_args = tensors.map_nest(lambda traced: traced_for.get(id(traced), traced), call.traced_args)
            call = call._replace(args=args, traced_args=tuple(list(x) if type(x) is tuple else x for x in traced_args))
        if not all(map(tensors.is_plain, call.traced_results)) or any(isinstance(x, Opaque) for x in call.operands):
            raise Unsupported(Reason.DTYPE)
        return self._decompose(op, function, call)

    def _library(self, op: torch_api.OpOverload, call: Application, plain: bool) -> object:
        """Lowers a library call, as a typed contraction where one describes it."""
        b = self.b
        is_local = plain and all(view.buffer.device == b.target.device for view in call.views)
        describe = DESCRIPTIONS.get(str(op)) if is_local else None
        with b.region() as steps:
            value = extern_calls.emit(b, self.scope, call, None, any_strides=describe is not None)
        if describe and isinstance(step := steps[0], Call) and step.op == str(op):
            declared = torch_api.schema(op).arguments
            named = {a.name: a.default_value for a in declared} | {a.name: x for a, x in zip(declared, call.args)}
            if (described := describe(b, step, named | call.kwargs)) is not None:
                value, steps = described, steps[1:]
        b.steps += steps
        return value

    def _apply(self, lowering: Callable[..., object], call: Application) -> object:
        b, operands = self.b, call.views
        outranked = any(view.rank and view.dtype.is_floating_point for view in operands)
        # A 0-d double that is only converted is outranked too. That is how a Python float arrives under dynamic shapes.
        outranked |= len(operands) == 1 and getattr(call.traced, "dtype", None) in _NARROW_FLOATS

        def fetch(value: object) -> object:
            if not isinstance(value, View):
                return value
            # Beside a float tensor with dims, a 0-d double only ever counts as a float.
            narrow = value.dtype == torch.float64 and not value.rank and outranked and not b.target.has_fp64
            if value.buffer.device != b.target.device and value.rank:
                raise Unsupported(Reason.DEVICE)
            if narrow or value.buffer.device != b.target.device:
                return self.prologue.move(value, torch.float32 if narrow else value.dtype)
            return value

        args, kwargs = tensors.map_nest(fetch, (call.args, call.kwargs))
        out = tensors.map_nest(lambda x: tensors.layout(self.scope, x) if torch.is_tensor(x) else x, call.traced)
        b.expect(out, operands)
        given = zip(args, call.traced_args)
        b.host_scalars = {view for view, x in given if isinstance(x, torch.Tensor) and x.device != b.target.device}
        return lowering(b, *args, **kwargs)

    def follow(self, call: Application) -> Any:
        """Runs a Python function on traced values, lowers each op that it calls, and returns its lowered result."""
        mode, given = _Lowering(self), (call.traced_args, call.traced_kwargs)
        tensors.map_nest(mode.remember, given, (call.args, call.kwargs))
        # A graph's lists are immutable, and some decompositions change theirs.
        args = [list(arg) if isinstance(arg, list) else arg for arg in call.traced_args]
        try:
            with torch_api.faking(tensors.leaves(given)), mode:
                traced = call.op(*args, **call.traced_kwargs)
        except torch_api.NEEDS_DATA as error:
            raise Unsupported(Reason.DATA_DEPENDENT) from error
        except torch_api.NEEDS_GUARD as error:
            raise Unsupported(Reason.ARGUMENTS, "its decomposition holds only for some sizes") from error
        if traced is NotImplemented:
            raise Unsupported(Reason.ARGUMENTS)
        return tensors.map_nest(mode.recall, traced)

    def _decompose(self, op: torch_api.OpOverload, function: Callable[..., object], call: Application) -> object:
        self._decomposing.append(op)
        try:
            parts = self.follow(call._replace(op=function))
        finally:
            self._decomposing.pop()
        return parts if torch_api.schema(op).is_mutable else self.as_new_tensors(call, parts)

    def as_new_tensors(self, call: Application, parts: object) -> Any:
        """Gives the results of a decomposition the layouts that the op's own have."""
        taken = {view.buffer for view in call.views}

        def as_new_tensor(wanted: object, part: object) -> object:
            """Makes a result a tensor of its own, as eager's is, whatever the decomposition gave."""
            if not isinstance(wanted, torch.Tensor):
                return part if wanted is not None else None
            layout = tensors.layout(self.scope, wanted)
            if 0 in layout.shape:
                return self.b.like(layout)
            if not isinstance(part, View) or part.shape != layout.shape:
                raise Unsupported(Reason.ARGUMENTS, "its decomposition gives another shape")
            own = part.buffer not in taken and part.buffer not in self.b.constants and part.offset == 0
            taken.add(part.buffer)
            if own and part.dtype == layout.dtype and layout.describes(part) and part.numel == part.buffer.span:
                return part
            return self.b.copy(self.b.like(layout), part)

        return tensors.map_nest(as_new_tensor, call.traced, parts)


def _is_complex(value: object) -> bool:
    return value.is_complex() if isinstance(value, torch.Tensor) else isinstance(value, complex)


def _functional_form(op: torch_api.OpOverload) -> torch_api.OpOverload | None:
    """Finds `add` for `add_`, since decompositions update their temporaries in place."""
    schema = torch_api.schema(op)
    name = schema.name.split("::")[1]
    is_update = name.endswith("_") and torch.Tag.inplace_view not in op.tags and len(schema.returns) == 1
    if op.namespace != "aten" or not is_update:
        return None
    other = getattr(getattr(aten, name[:-1], None), schema.overload_name or "default", None)
    names = [argument.name for argument in schema.arguments]
    return other if other and [argument.name for argument in torch_api.schema(other).arguments] == names else None


class _Lowering(torch_api.TorchDispatchMode):
    """Lowers the ops that run under it. If one of them cannot be compiled, `Unsupported` comes out."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self.dispatcher = dispatcher
        self.values: dict[int, tuple[torch.Tensor, object]] = {}

    def remember(self, traced: object, value: object) -> None:
        if isinstance(traced, torch.Tensor):
            self.values[id(traced)] = (traced, value)

    def recall(self, traced: object) -> object:
        if not isinstance(traced, torch.Tensor):
            return self.dispatcher.scope.convert(traced)
        if id(traced) not in self.values:
            real = traced.constant if isinstance(traced, torch_api.FakeTensor) else traced
            if real is None:
                raise Unsupported(Reason.ARGUMENTS, "its decomposition makes a tensor that we cannot follow")
            self.remember(traced, tensors.constant(self.dispatcher.b, real))
        return self.values[id(traced)][1]

    def __torch_dispatch__(
        self, func: torch_api.OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        traced = func(*args, **kwargs)
        if func is aten._local_scalar_dense.default or torch.Tag.inplace_view in func.tags:
            raise Unsupported(Reason.NO_LOWERING, f"its decomposition needs {func}")
        if func is aten.lift_fresh.default:
            func = aten.lift_fresh_copy.default
        gives_tensor = any(isinstance(part, torch.Tensor) for part in tensors.leaves(traced))
        if func.namespace != "prim" and (gives_tensor or func is aten._assert_async.msg):
            if views.may_be_view(func):  # a view needs eager's strides, and a write through it must reach its base
                b, scope = self.dispatcher.b, self.dispatcher.scope
                self.remember(args[0], tensors.restride(b, scope, self.recall(args[0]), args[0]))
            ir_args, ir_kwargs = tensors.map_nest(self.recall, (args, kwargs))
            value = self.dispatcher.compile(Application(func, ir_args, ir_kwargs, args, kwargs, traced))
            tensors.map_nest(self.remember, traced, value)
        return traced
