"""The steps of the operators that need to see Dynamo's graph. Each is called by traced code, and runs while tracing."""

import collections.abc
import operator

import torch
from torch import fx
from torch._dynamo import exc
from torch._dynamo.variables import (
    ConstantVariable,
    ConstDictVariable,
    ListVariable,
    SliceVariable,
    SymNodeVariable,
    TensorVariable,
    TupleVariable,
    UserDefinedObjectVariable,
)
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from npu_inductor.autograph import source
from npu_inductor.autograph.dynamo import control_flow, subgraphs, tracing
from npu_inductor.autograph.dynamo.subgraphs import emit, example
from npu_inductor.autograph.dynamo.tracing import Translator, Variable, intrinsic

_MOST_UNROLLED = 256  # trips


@intrinsic
def is_traced(tx: Translator, value: Variable) -> bool:
    if isinstance(value, TensorVariable):
        if not statically_known_true(example(value.as_proxy()).numel() == 1):
            return False  # Python's own error is the right one
    elif not (isinstance(value, SymNodeVariable) and free_unbacked_symbols(value.sym_num)):
        return False
    trace, here = tracing.current(tx), tracing.location(tx)
    if (why := trace.decisions.refused.get(here)) and trace.entered:
        tracing.refuse(tx, here, why)
    return not why


def _has_traced_number(tx: Translator, value: Variable) -> bool:
    if not value.is_realized():  # an input, which a look would only add guards to
        return False
    if isinstance(value, TupleVariable | ListVariable | SliceVariable | ConstDictVariable):
        parts = value.items.values() if isinstance(value, ConstDictVariable) else value.items
        return any(_has_traced_number(tx, part) for part in parts)
    return isinstance(value, SymNodeVariable) and bool(free_unbacked_symbols(value.sym_num))


@intrinsic
def traced_indices(tx: Translator, parts: Variable) -> tuple[int, ...]:
    """Lists the places in a subscript that hold a traced integer, or a tensor that torch reads as one."""

    def is_integer(part: Variable) -> bool:
        if isinstance(part, SliceVariable):
            return any(is_integer(tracing.realized(bound)) for bound in part.items[:2])
        if isinstance(part, TensorVariable):
            return part.ndim == 0 and part.dtype in (torch.int64, torch.int32)
        return isinstance(part, SymNodeVariable) and part.python_type() is int and _has_traced_number(tx, part)

    return tuple(k for k, part in enumerate(parts.items) if is_integer(tracing.realized(part)))


@intrinsic
def require_value(tx: Translator, value: Variable, use: Variable) -> None:
    if _has_traced_number(tx, value):
        raise exc.Unsupported(f"A number that depends on a tensor {use.as_python_constant()}, so Python must read it.")


@intrinsic
def refuse(tx: Translator, why: Variable) -> None:
    tracing.refuse(tx, tracing.location(tx), why.as_python_constant())


def _predicate(tx: Translator, value: Variable) -> Variable:
    """Returns the truth of a value as a bool tensor with no dimensions."""
    if not isinstance(value, TensorVariable):
        if value.python_type() is not bool:
            value = emit(tx, operator.ne, value.as_proxy(), 0)
        return emit(tx, torch.scalar_tensor, value.as_proxy(), dtype=torch.bool, device=tracing.main_device(tx))
    if value.dtype != torch.bool:
        value = emit(tx, operator.ne, value.as_proxy(), 0)
    return emit(tx, "reshape", value.as_proxy(), ()) if value.ndim else value


predicate = intrinsic(_predicate)


@intrinsic
def item(tx: Translator, tensor: Variable) -> Variable:
    return subgraphs.item(tx, tensor.as_proxy())


@intrinsic
def index(tx: Translator, bound: Variable) -> Variable:
    """Returns a bound of a range as an int64 tensor with no dimensions."""
    is_tensor = isinstance(bound, TensorVariable)
    if bound.dtype.is_floating_point if is_tensor else bound.python_type() is not int:
        tracing.refuse(tx, tracing.location(tx), "a bound of its range is no integer")
    if is_tensor:
        return emit(tx, "to", emit(tx, "reshape", bound.as_proxy(), ()).as_proxy(), torch.int64, copy=True)
    return emit(tx, torch.scalar_tensor, bound.as_proxy(), dtype=torch.int64, device=tracing.main_device(tx))


@intrinsic
def check(tx: Translator, test: Variable, failure: Variable) -> bool:
    here = tracing.location(tx)
    if any(source.is_in_try(*frame) for frame in tracing.frames(tx)):
        tracing.refuse(tx, here, "a try statement may catch its error")
    passed: fx.Proxy = _predicate(tx, test).as_proxy()
    tx.output.create_proxy(
        "call_function", torch._assert_async, (passed, f"{failure.as_python_constant()} ({here})"), {}
    )
    return True


@intrinsic
def cond(
    tx: Translator, test: Variable, then: Variable, otherwise: Variable, names: Variable, state: Variable
) -> Variable:
    with tracing.attempt(tx):
        return control_flow.cond(
            tx, _predicate(tx, test).as_proxy(), (then, otherwise), names.as_python_constant(), state
        )


@intrinsic
def while_loop(
    tx: Translator, trip: Variable, names: Variable, state: Variable, optional: ConstantVariable
) -> Variable:
    with tracing.attempt(tx, optional.as_python_constant()):
        return control_flow.while_loop(tx, trip, names.as_python_constant(), state)


@intrinsic
def lend(tx: Translator, owner: Variable, name: Variable, value: Variable) -> bool:
    """Lets a block set a plain attribute, as a context manager does. It must have put the old value back by its end."""
    loans, attribute = tracing.current(tx).loans, name.as_python_constant()
    if not loans or type(owner) is not UserDefinedObjectVariable or owner.source is None:
        return False
    kind = owner.python_type()
    if kind.__setattr__ is not object.__setattr__ or hasattr(kind, attribute) or attribute not in vars(owner.value):
        return False
    loans[-1].setdefault((owner, attribute), (tracing.realized(owner.var_getattr(tx, attribute)), tracing.location(tx)))
    tracer = tx.output.current_tracer
    before, tracer.unsafe_allow_externally_visible_side_effects = (
        tracer.unsafe_allow_externally_visible_side_effects,
        True,
    )
    tx.output.side_effects.store_attr(owner, attribute, value)
    tracer.unsafe_allow_externally_visible_side_effects = before
    return True


@intrinsic
def is_stored(tx: Translator, owner: Variable, key: Variable, old: Variable, new: Variable) -> bool:
    if not (tracing.current(tx).entered and isinstance(old, TensorVariable) and isinstance(new, TensorVariable)):
        return False
    kind, name = owner.python_type(), key.value if isinstance(key, ConstantVariable) else None
    has_plain_attributes = kind.__setattr__ in (object.__setattr__, torch.nn.Module.__setattr__)
    is_attribute = isinstance(name, str) and not (hasattr(kind, name) or hasattr(kind, "__setitem__"))
    is_plain = kind in (list, dict) or (has_plain_attributes and is_attribute)
    return is_plain and example(old.as_proxy()) is example(new.as_proxy())


@intrinsic
def may_roll(tx: Translator, trips: Variable) -> bool:
    """Tells whether a `for` over a range is still to be tried as a loop."""
    here = tracing.location(tx)
    if (why := tracing.current(tx).decisions.unrolled.get(here)) and trips.as_python_constant() > _MOST_UNROLLED:
        tracing.refuse(tx, here, why)
    return not why


@intrinsic
def may_switch(tx: Translator) -> bool:
    """Unrolls a `for` around a traced choice of what to call, since its counter then makes the choice in Python."""
    if any(optional for _, optional in tracing.current(tx).entered):
        tracing.refuse(tx, tracing.location(tx), "it chooses what to call")
    return True


@intrinsic
def require_collections(tx: Translator, sources: Variable) -> None:
    """Refuses to take the items after a `break` from an iterator, which may be endless, or be used again."""
    if any(issubclass(given.python_type(), collections.abc.Iterator) for given in sources.items):
        tracing.refuse(tx, tracing.location(tx), "it may leave an iterator before its end")
