"""Describes the values of variables on several paths, and finds one type for each that a graph can carry."""

import ctypes
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TensorVariable, TupleVariable
from torch._dynamo.variables.base import current_scope_id
from torch._dynamo.variables.builder import SourcelessBuilder
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from npu_inductor.autograph.conventions import DEAD, FLAG, RESULT, MaybeSet, NotConvertible
from npu_inductor.autograph.dynamo.tracing import Translator, Variable, current, realized

_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}  # each can hold those before it
_SYMBOLIC = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}


@dataclasses.dataclass(eq=False)
class Leaf:
    """Describes a tensor, a number, or an object that is passed on as a whole."""

    variable: Variable
    example: Any  # a fake tensor, a symbolic number or a constant, or else the variable
    is_outer: bool  # it exists outside the block that gave it
    node: fx.Node | None = None  # in that block's graph

    @property
    def number(self) -> type | None:
        kind = type(self.example)
        return kind if kind in _NUMBERS else _SYMBOLIC.get(kind)


@dataclasses.dataclass(eq=False)
class Nest:
    """Describes a tuple, a list, a dict or a dataclass."""

    variable: Variable
    kind: type
    maker: Variable  # its class, for Dynamo
    keys: tuple[object, ...] | None
    parts: list["Value"]
    is_outer: bool


Value = Leaf | Nest | None  # None is dead


@dataclasses.dataclass
class Carrier:
    """Is the type of a tensor that takes a value out of a block."""

    name: str
    dtype: torch.dtype
    device: torch.device
    shape: Sequence[int | torch.SymInt] = ()
    layout: torch.memory_format = torch.contiguous_format
    requires_grad: bool = False
    is_number: bool = False  # Python's code is handed its `item()`


@dataclasses.dataclass
class Fixed:
    """Is the type of a value that is the same on every path."""

    variable: Variable = dataclasses.field(compare=False)


@dataclasses.dataclass
class Group:
    """Is the type of a nest."""

    like: Nest
    parts: list["Type"]


Type = Carrier | Fixed | Group | None


def _split(value: Any, fields: Any) -> tuple[type, tuple[object, ...] | None, tuple[object, ...]]:
    if isinstance(value, (tuple, list)):  # Dynamo traces this, and on torch 2.9 knows no `|` of types
        return type(value), None, tuple(value)
    keys = tuple(value.keys()) if isinstance(value, dict) else fields
    return type(value), keys, tuple([value[key] if isinstance(value, dict) else getattr(value, key) for key in keys])


def _join(kind: Any, keys: Any, parts: tuple[object, ...]) -> object:
    if keys is None:
        return kind(parts) if kind is tuple or kind is list else kind(*parts)
    return dict(zip(keys, parts)) if kind is dict else kind(**dict(zip(keys, parts)))


def _is_nest(kind: type) -> bool:
    """Tells whether an instance can be made again from its parts. transformers' outputs are dataclasses and dicts."""
    if dataclasses.is_dataclass(kind):
        is_plain = not hasattr(kind, "__post_init__") and all(field.init for field in dataclasses.fields(kind))
        return is_plain or issubclass(kind, dict)
    return kind in (tuple, list, dict) or (issubclass(kind, tuple) and hasattr(kind, "_make"))


def _inline(tx: Translator, function: object, *args: Variable) -> Variable:
    return SourcelessBuilder.create(tx, function).call_function(tx, list(args), {})


def describe(tx: Translator, variable: Variable, in_block: bool) -> Value:
    variable = realized(variable)
    if isinstance(variable, TensorVariable | SymNodeVariable):
        proxy = variable.as_proxy()
        is_outer = not in_block or proxy.tracer is not tx.output.current_tracer
        return Leaf(variable, proxy.node.meta["example_value"], is_outer)
    if isinstance(variable, ConstantVariable):
        return (
            None if isinstance(variable.value, str) and variable.value == DEAD else Leaf(variable, variable.value, True)
        )
    born = getattr(variable.mutation_type, "scope", 0)
    is_outer = not in_block or variable.source is not None or (variable.mutation_type and born < current_scope_id())
    try:
        kind = variable.python_type()
    except NotImplementedError:
        kind = object
    if not _is_nest(kind):
        is_constant = variable.mutation_type is None and variable.is_python_constant()
        return Leaf(variable, variable.as_python_constant() if is_constant else variable, is_outer or is_constant)
    fields = tuple(field.name for field in dataclasses.fields(kind)) if dataclasses.is_dataclass(kind) else ()
    maker, keys, parts = _inline(tx, _split, variable, ConstantVariable.create(fields)).items
    described = [describe(tx, part, in_block) for part in parts.items]
    return Nest(variable, kind, maker, keys.as_python_constant(), described, bool(is_outer))


def leaves(value: Value) -> Iterator[Leaf]:
    if isinstance(value, Nest):
        yield from (leaf for part in value.parts for leaf in leaves(part))
    elif value:
        yield value


def title(name: str) -> str:
    return "the result" if name in (RESULT, "") else f"`{name}`"


def _spelled(value: Leaf | Nest) -> str:
    if isinstance(value, Nest):
        return f"a {value.kind.__name__} of {len(value.parts)}"
    if isinstance(value.example, torch.Tensor):
        return f"a {str(value.example.dtype).removeprefix('torch.')} tensor of shape {[*value.example.shape]}"
    if isinstance(value.variable, ConstantVariable):
        return repr(value.example)
    return f"a {(value.number or value.variable.python_type()).__name__}"


def _is_same(a: Leaf | Nest, b: Leaf | Nest) -> bool:
    if a.variable is b.variable or (a.variable.source is not None and a.variable.source == b.variable.source):
        return True
    if isinstance(a, Nest) or isinstance(b, Nest):
        return False
    return a.example is b.example or (isinstance(a.variable, ConstantVariable) and repr(a.example) == repr(b.example))


def _maybe_set(value: Value) -> list[Value]:
    if isinstance(value, Nest) and value.kind is MaybeSet:
        return value.parts
    return [value, value and Leaf(ConstantVariable.create(True), True, True)]


def same_shape(a: Sequence[int | torch.SymInt], b: Sequence[int | torch.SymInt]) -> bool:
    return len(a) == len(b) and statically_known_true(sym_eq(tuple(a), tuple(b)))


def float_holder(
    numbers: Sequence[Any], device: torch.device, narrow: Collection[object]
) -> tuple[torch.dtype, torch.device]:
    """Chooses where a Python float goes. An npu has no float64, and the float must not lose its digits."""

    def fits(number: Any) -> bool:
        return number.node.expr in narrow if type(number) in _SYMBOLIC else ctypes.c_float(number).value == number

    if device.type != "npu":
        return torch.float64, device
    return (torch.float32, device) if all(map(fits, numbers)) else (torch.float64, torch.device("cpu"))


@dataclasses.dataclass
class Unifier:
    """Finds the type of one variable."""

    name: str
    device: torch.device  # for numbers
    merged: Sequence[Variable]  # the containers that `rebuild` has made
    narrow: Collection[object]  # the symbols of floats that a float32 holds
    in_loop: bool = False  # then every tensor and number is carried, since the next trip may change it
    seen: set[int] = dataclasses.field(default_factory=set)

    def unify(self, values: Sequence[Value]) -> Type:
        alive = [value for value in values if value]
        if not alive:
            return None
        first = alive[0]
        is_data = all(isinstance(value, Leaf) and (value.number or _is_tensor(value)) for value in alive)
        may_stay = not (self.in_loop and (is_data or (isinstance(first, Nest) and issubclass(first.kind, tuple))))
        if may_stay and all(value.is_outer and _is_same(first, value) for value in alive):
            return Fixed(first.variable)
        if partial := next((value for value in alive if isinstance(value, Nest) and value.kind is MaybeSet), None):
            held, flags = zip(*map(_maybe_set, alive))
            return Group(partial, [self.unify(held), dataclasses.replace(self, name=FLAG).unify(flags)])
        if is_data:
            return self._carrier([value for value in alive if isinstance(value, Leaf)])
        nests = [value for value in alive if isinstance(value, Nest)]
        if len(nests) < len(alive) or len({(nest.kind, nest.keys, len(nest.parts)) for nest in nests}) > 1:
            raise self._mismatch(alive)
        for nest in nests:
            is_ours = self.name == RESULT and any(nest.variable is made for made in self.merged)
            if not (issubclass(nest.kind, tuple) or is_ours) and (nest.is_outer or id(nest.variable) in self.seen):
                raise NotConvertible(f"{title(self.name)} is a {nest.kind.__name__} that others may hold and change")
        self.seen.update(id(nest.variable) for nest in nests)
        return Group(nests[0], [self.unify(parts) for parts in zip(*(n.parts for n in nests))])

    def _mismatch(self, values: Sequence[Leaf | Nest]) -> NotConvertible:
        first, *others = dict.fromkeys(map(_spelled, values))
        other = others[0] if others else "another one"
        return NotConvertible(f"{title(self.name)} is {first} on one path, and {other} on another")

    def _carrier(self, values: Sequence[Leaf]) -> Carrier:
        tensors = [value.example for value in values if _is_tensor(value)]
        widest = max((value.number for value in values if value.number), key=[*_NUMBERS].index, default=None)
        if widest and not tensors:
            dtype, device = _NUMBERS[widest], self.device
            if widest is float:
                dtype, device = float_holder([value.example for value in values], device, self.narrow)
            return Carrier(self.name, dtype, device, is_number=not self.name.startswith(FLAG))
        first, needs_grad = tensors[0], any(tensor.requires_grad for tensor in tensors)
        may_resize = not (self.in_loop or torch.is_grad_enabled())
        for tensor in tensors:
            fits = same_shape(tensor.shape, first.shape) or (may_resize and tensor.dim() == first.dim())
            if not fits or (tensor.dtype, tensor.device, tensor.layout) != (first.dtype, first.device, torch.strided):
                raise self._mismatch(values)
        if widest and (first.dim() or not torch.can_cast(_NUMBERS[widest], first.dtype)):
            raise self._mismatch(values)
        layouts = set(map(suggest_memory_format, tensors))
        # The backward of a loop starts from contiguous gradients.
        layout = layouts.pop() if len(layouts) == 1 and not (self.in_loop and needs_grad) else torch.contiguous_format
        return Carrier(self.name, first.dtype, first.device, first.shape, layout, needs_grad)


def _is_tensor(value: Leaf) -> bool:
    return isinstance(value.example, torch.Tensor)


def carried(kind: Type, value: Value) -> Iterator[tuple[Carrier, Leaf | None]]:
    """Pairs each carrier of a type with its part of a value."""
    if isinstance(kind, Carrier):
        assert not isinstance(value, Nest)
        yield kind, value
    elif isinstance(kind, Group):
        parts = _maybe_set(value) if kind.like.kind is MaybeSet else getattr(value, "parts", [None] * len(kind.parts))
        for inner, part in zip(kind.parts, parts):
            yield from carried(inner, part)


def rebuild(tx: Translator, kind: Type, results: Iterator[Variable]) -> Variable:
    """Makes a value of this type, taking one of `results` for each carrier."""
    if isinstance(kind, Group):
        parts = TupleVariable([rebuild(tx, part, results) for part in kind.parts])
        made = _inline(tx, _join, kind.like.maker, ConstantVariable.create(kind.like.keys), parts)
        current(tx).merged.append(made)
        return made
    if isinstance(kind, Fixed):
        return kind.variable
    return next(results) if kind else ConstantVariable.create(DEAD)
