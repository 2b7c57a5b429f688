"""What rewritten code calls. Dynamo traces these functions, and after a graph break they also run as they are."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from npu_inductor.autograph.conventions import DEAD, FLAG, MaybeSet
from npu_inductor.autograph.dynamo import calls, intrinsics, tracing

State = tuple[Any, ...]
Names = tuple[str, ...]
Block = Callable[..., State]
Lazy = Callable[[], Any]
UNSET = MaybeSet(DEAD, False)
Slice = slice
callee = calls.callee


class Span(NamedTuple):
    """Stands for a range with a traced bound."""

    start: Any
    stop: Any
    step: int


class Steps(NamedTuple):
    """Holds what a `for` runs over."""

    given: Iterable[object]
    rest: Iterator[object]
    done: int  # how many items have been taken
    sources: tuple[object, ...]  # what `given` takes its items from
    may_break: bool


def is_traced(value: object) -> bool:
    """Tells whether a value is unknown until the graph runs, and control flow on it may go into the graph."""
    return is_dynamo_compiling() and intrinsics.is_traced(value)


def stays_python(test: object, why: str) -> object:
    if is_traced(test):
        intrinsics.refuse(why)
    return test


def truth(value: object) -> Any:
    return intrinsics.predicate(value) if is_traced(value) else True if value else False  # noqa: SIM210


def negated(value: object) -> Any:
    return ~intrinsics.predicate(value) if is_traced(value) else not value


def number(value: Any) -> Any:
    """Returns a Python number for a tensor of one element, and a number as it is."""
    if not isinstance(value, torch.Tensor):
        return value
    return intrinsics.item(value) if is_dynamo_compiling() else value.item()


def item(owner: Any) -> Any:
    return intrinsics.item(owner) if isinstance(owner, torch.Tensor) and is_traced(owner) else owner.item()


def cast(kind: Callable[[Any], object], value: Any) -> object:
    if kind is bool and is_traced(value):
        return intrinsics.item(intrinsics.predicate(value))
    if (kind is int or kind is float) and isinstance(value, torch.Tensor) and is_traced(value):
        return kind(intrinsics.item(value if kind is int or value.is_floating_point() else value.long()))
    return kind(operand(value) if kind is int else value)


def concrete(value: object, use: str) -> object:
    """Ends the graph at a traced number, whose value Python needs."""
    if is_dynamo_compiling():
        intrinsics.require_value(value, use)
    return value


def operand(value: Any) -> Any:
    """Makes a traced bool an integer for a comparison, since sympy holds that no bool equals a number."""
    if type(value) in (list, tuple, dict):  # Dynamo would compare its items without their values
        return concrete(value, "is compared inside a Python collection")
    return intrinsics.item(intrinsics.predicate(value).long()) if type(value) is bool and is_traced(value) else value


def is_bool(value: object, wanted: bool) -> object:
    if type(value) is bool and is_dynamo_compiling():
        return value if wanted else number(negated(value))
    return value is wanted


def compared_with_itself(value: Any, equal: bool) -> object:
    """Stands for `x == x` or `x != x`, which sympy decides as if there were no NaN."""
    if type(value) is float and is_traced(value):
        return is_bool(_classify("isnan", value), not equal)
    return value == value if equal else value != value


def at(owner: Any, key: Any) -> Any:
    owner, key = _located(owner, key)
    return owner[key]


class Place:
    """Stands for `owner[key]` as the target of an assignment."""

    def __init__(self, owner: Any, key: Any) -> None:
        self.owner, self.key = _located(owner, key)

    def __getitem__(self, _: int) -> Any:
        return self.owner[self.key]

    def __setitem__(self, _: int, value: object) -> None:
        self.owner[self.key] = value


def _located(owner: Any, key: Any) -> tuple[Any, Any]:
    """Deals with the traced integers in a subscript, at most of which Dynamo fails."""
    if not is_dynamo_compiling():
        return owner, key
    if not isinstance(owner, torch.Tensor):
        return owner, concrete(key, "indexes a Python collection")
    parts = key if type(key) is tuple else (key,)
    traced = intrinsics.traced_indices(parts)
    if not traced:
        return owner, key
    dims = [_width(part) for part in parts]
    dims = [owner.dim() - sum(dims) if type(part) is type(...) else width for part, width in zip(parts, dims)]
    # Torch can't update or return a view whose place has an unknown sign, so each is made plainly nonnegative.
    rest = [*parts]
    for k in reversed(traced):
        part, size = parts[k], owner.size(dim := sum(dims[:k]))
        if type(part) is slice:
            rest[k] = slice(_bound(part.start, size), _bound(part.stop, size), part.step)
        else:
            index = _wrapped(number(rest.pop(k)), size)
            owner = owner.select(dim, torch.sym_max(0, torch.sym_max(index, -index * size)))  # a bad one stays bad
    return owner, tuple(rest) if len(rest) > 0 else ...


def _wrapped(index: Any, size: int) -> Any:
    return index + size * torch.sym_min(1, torch.sym_max(0, -index))


def _bound(bound: Any, size: int) -> Any:
    return torch.sym_max(0, _wrapped(number(bound), size)) if is_traced(bound) else bound


def _width(index: object) -> int:
    """Counts the dimensions that one part of a subscript takes."""
    if type(index) in (type(None), type(...), bool):  # for `is`, Dynamo would want a slice's bounds
        return 0
    return index.dim() if isinstance(index, torch.Tensor) and index.dtype in (torch.bool, torch.uint8) else 1


def contains(member: Any, collection: Any) -> object:
    if is_dynamo_compiling() and isinstance(collection, torch.Tensor):
        return number((collection == member).any())
    if type(collection) in (list, tuple) or isinstance(member, torch.Tensor) or not is_traced(member):
        return member in collection
    if type(collection) in (set, frozenset, dict):
        return quantified(any, collection, lambda key: [member == key])
    if type(collection) is range and type(member) is int and collection.step == 1:
        return and_(member >= collection.start, lambda: member < collection.stop)
    return concrete(member, "is looked up in a Python collection") in collection


def extreme(kind: Callable[..., object], first: Any, second: Any) -> object:
    """Stands for `max` or `min` of two. Dynamo's own treat a traced NaN otherwise than Python's do."""
    are_floats = (type(first), type(second)) in ((float, float), (float, int), (int, float))
    if are_floats and (kind is max or kind is min) and (is_traced(first) or is_traced(second)):
        return select(second > first if kind is max else second < first, lambda: second, lambda: first)
    return callee(kind)(first, second)


def predicate(owner: Any, name: str) -> Any:
    """Returns what to call for `owner.name`, if that reads a tensor into a Python bool, as `torch.allclose` does."""
    if is_dynamo_compiling() and owner is math and name in ("isnan", "isinf", "isfinite"):
        return functools.partial(_classify, name)
    if is_dynamo_compiling() and name in _COMPARISONS and (owner is torch or isinstance(owner, torch.Tensor)):
        return functools.partial(_COMPARISONS[name], *(() if owner is torch else (owner,)))
    return callee(getattr(owner, name))


def _classify(name: str, value: Any) -> object:
    if not is_traced(value):
        return getattr(math, name)(value)
    held = value if isinstance(value, torch.Tensor) else torch.scalar_tensor(value, dtype=torch.float64)
    return number(getattr(torch, name)(held))


def _allclose(*args: Any, **kwargs: Any) -> object:
    return number(torch.isclose(*args, **kwargs).all())


def _equal(input: torch.Tensor, other: torch.Tensor) -> object:
    return input.shape == other.shape and number((input == other).all())


def _is_nonzero(input: torch.Tensor) -> object:
    return cast(bool, input)


_COMPARISONS: dict[str, Callable[..., object]] = {"allclose": _allclose, "equal": _equal, "is_nonzero": _is_nonzero}


def read(value: object, name: str) -> object:
    if not isinstance(value, MaybeSet):
        return value
    message = f"cannot access local variable '{name}' where it is not associated with a value"
    if not check(value.is_set, f"UnboundLocalError: {message}"):
        raise UnboundLocalError(message)
    return value.value


def optional(value: object) -> object:
    return UNSET if value is None else value


def unwrapped(value: Any) -> object:
    """Reads a variable that a test has shown not to be None."""
    if not isinstance(value, MaybeSet):
        return value
    return None if isinstance(value.value, str) and value.value == DEAD else value.value


def is_none(value: Any) -> object:
    return unwrapped(value) is None or (isinstance(value, MaybeSet) and number(negated(value.is_set)))


def or_none(value: object, name: str) -> object:
    why = f"`{name}` is None on some paths, and is read where no test has ruled that out"
    held = unwrapped(value)
    return held if held is None or not isinstance(value, MaybeSet) or stays_python(value.is_set, why) else None


def check(test: object, failure: str) -> object:
    """Returns a Python test as it is. A traced one becomes a check in the graph, and counts as passed."""
    return intrinsics.check(test, failure) if is_traced(test) else test


def fails(failure: str) -> bool:
    """Stands in for a `raise` in a block that is being traced."""
    return intrinsics.check(False, failure)


def lends(owner: object, name: str, value: object) -> bool:
    """Sets an attribute of an object from outside the block that is being traced, if this is such a one."""
    return is_dynamo_compiling() and intrinsics.lend(owner, name, value)


def is_stored(owner: object, key: object, old: object, new: object) -> bool:
    """Tells whether a traced block need not store what it has updated in place."""
    return is_dynamo_compiling() and intrinsics.is_stored(owner, key, old, new)


def branch(test: object, then: Block, otherwise: Block, names: Names, state: State) -> State:
    if is_traced(test):
        return intrinsics.cond(test, then, otherwise, names, state)
    return then(*state) if test else otherwise(*state)


def select(test: object, then: Lazy, otherwise: Lazy, name: str = "") -> Any:
    if is_traced(test):
        return intrinsics.cond(test, lambda _: (then(),), lambda _: (otherwise(),), (name,), (DEAD,))[0]
    return then() if test else otherwise()


def and_(first: object, rest: Lazy) -> object:
    return select(first, rest, lambda: first)


def or_(first: object, rest: Lazy) -> object:
    return select(first, lambda: first, rest)


def both(first: object, rest: Lazy) -> object:
    return select(first, lambda: truth(rest()), lambda: False, FLAG)


def either(first: object, rest: Lazy) -> object:
    return select(first, lambda: True, lambda: truth(rest()), FLAG)


def quantified(kind: Callable[[Any], object], items: Any, tests: Callable[[Any], list[object]] | None) -> object:
    """Stands for `any` or `all`. `tests` lists what a generator expression yields for an item, which is one or none."""
    if not (is_dynamo_compiling() and (kind is any or kind is all)):
        return callee(kind)(items if tests is None else (test for given in items for test in tests(given)))
    if tests is None and isinstance(items, torch.Tensor) and items.dim() == 1:
        return number((items.any() if kind is any else items.all()).bool())
    outcome: object = kind is all
    for given in items:
        outcome = (either if kind is any else both)(outcome, functools.partial(_tested, given, tests, kind is all))
        if is_traced(outcome):
            intrinsics.require_collections((items,))
        elif truth(outcome) == (kind is any):
            break
    return number(outcome)


def _tested(given: object, tests: Callable[[Any], list[object]] | None, default: bool) -> object:
    return given if tests is None else [*tests(given), default][0]


def chosen(options: Any, key: Any) -> Any:
    """Returns what to call for `options[key]`. For a traced key that is a branch for each option, as in a switch."""
    if type(options) in (list, tuple, torch.nn.ModuleList) and is_traced(key) and intrinsics.may_switch():
        return functools.partial(_switch, [*options], intrinsics.index(key))
    return callee(at(options, key))


def _switch(options: list[Any], key: torch.Tensor, /, *args: object, **kwargs: object) -> object:
    check((key >= -len(options)) & (key < len(options)), "IndexError: index out of range")

    def among(start: int, stop: int) -> object:
        if stop - start <= 1:
            return callee(options[start])(*args, **kwargs)
        middle = (start + stop) // 2
        return select(key % len(options) < middle, lambda: among(start, middle), lambda: among(middle, stop))

    return among(0, len(options))


def proceeds(go: object) -> bool:
    """Tells whether Python makes the next trip of a `while`."""
    return not is_traced(go) and truth(go)


def while_loop(trip: Block, names: Names, state: State) -> State:
    """Repeats a trip while the first variable is true."""
    while proceeds(state[0]):
        state = trip(*state)
    return intrinsics.while_loop(trip, names, state, False) if is_traced(state[0]) else state


def span(make: Callable[..., object], bounds: tuple[Any, ...]) -> object:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1, 1, 1)[:3]
    if make is range and (is_traced(start) or is_traced(stop)) and len(bounds) <= 3:
        if is_traced(step) or step == 0:
            intrinsics.refuse("the step of its range is 0 or depends on a tensor")
        return Span(intrinsics.index(start), intrinsics.index(stop), step)
    return make(*bounds)


def iterator(given: Iterable[object]) -> Iterator[object]:
    return iter(() if isinstance(given, Span) else given)


def stops(broke: object) -> bool:
    """Tells whether Python makes no more trips of a `for`."""
    return is_traced(broke) or truth(broke)


def is_unfinished(given: object, broke: object) -> bool:
    return isinstance(given, Span) or is_traced(broke)


def for_loop(steps: Steps, trip: Block, left: Block, names: Names, state: State) -> State:
    """Makes the trips that remain, until the first variable is true.

    A range becomes a loop if it can. Otherwise each trip is a branch, whose other side is `left`.
    """
    given, done = steps.given, steps.done
    if isinstance(given, Span):
        return _counted(given, steps.may_break, trip, names, state, False)
    if not is_traced(state[0]):
        for taken in steps.rest:
            state, done = trip(taken, *state), done + 1
            if stops(state[0]):
                break
        if not is_traced(state[0]):
            return state
    if isinstance(given, range) and len(given) > done + 1 and intrinsics.may_roll(len(given)):
        start, stop = intrinsics.index(given[done]), intrinsics.index(given.stop)
        return _counted(Span(start, stop, given.step), True, trip, names, state, True)
    intrinsics.require_collections(steps.sources)
    for taken in steps.rest:
        state = branch(state[0], left, functools.partial(trip, taken), names, state)
    return state


def _counted(span: Span, may_break: bool, trip: Block, names: Names, state: State, optional: bool) -> State:
    def with_test(index: torch.Tensor, state: State) -> State:
        inside = index < span.stop if span.step > 0 else index > span.stop
        return (inside & negated(state[0]), index, *state) if may_break else (inside, index, DEAD, *state[1:])

    def step(_: object, index: torch.Tensor, *state: object) -> State:
        return with_test(index + span.step, trip(intrinsics.item(index), *state))

    broke, *others = intrinsics.while_loop(step, (FLAG, FLAG, *names), with_test(span.start, state), optional)[2:]
    return (broke if may_break else False, *others)


tracing.inline_only(globals())
tracing.inline_only({**vars(Place), "__name__": __name__})
