"""Lowers torch's control flow, in all the forms in which it arrives, to `Switch`, `If`, `While` and `For`."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch.fx import GraphModule, Node

from npu_inductor.frontend.dynamo import torch_api
from npu_inductor.frontend.higher_order_ops import COUNTED_LOOPS, HigherOrderOp, find
from npu_inductor.frontend.lower import tensors, views
from npu_inductor.frontend.lower.builder import Builder, Layout
from npu_inductor.frontend.lower.dispatch import Dispatcher
from npu_inductor.frontend.lower.symbols import SymbolScope
from npu_inductor.frontend.lowerings.contractions import DESCRIPTIONS
from npu_inductor.ir import nodes, sizes
from npu_inductor.ir.buffers import Opaque, View
from npu_inductor.ir.values import where
from npu_inductor.plan.reasons import Reason

_LONG_SCAN = 256  # trips, which take longer than the launches that chunks add
_LANES_PER_CORE = 64


class Subgraphs(Protocol):
    """Declares what a handler asks of the lowering of the graph that it stands in."""

    b: Builder
    scope: SymbolScope
    dispatcher: Dispatcher

    def inline(self, module: GraphModule, operands: Sequence[object], rebound: int = 0) -> tuple[Any, ...]: ...

    def read_scalar(self, view: View | Opaque, symbol: sizes.Symbol) -> sizes.Symbol: ...


def cond(
    g: Subgraphs,
    traced: object,
    predicate: View | sizes.Scalar,
    then: GraphModule,
    otherwise: GraphModule,
    operands: Sequence[object],
) -> object:
    predicate = _predicate(g.b, predicate)
    results, regions = _sides(g, traced, (then, otherwise), operands)
    g.b.steps.append(nodes.If(predicate, regions, g.b.origin))
    return results


def switch(
    g: Subgraphs, traced: object, index: View | sizes.Scalar, sides: Sequence[GraphModule], operands: Sequence[object]
) -> object:
    b = g.b
    if isinstance(index, View):
        index = View(index.buffer, index.dtype, (), (), index.offset)
        if not b.is_usable(index):
            index = g.read_scalar(index, b.symbol())
    if isinstance(index, View) or sizes.symbols([index]) & b.sources.keys():
        index = b.copy(b.new(torch.int64, ()), index)
    results, regions = _sides(g, traced, sides, operands)
    b.steps.append(nodes.Switch(index, regions, b.origin))
    return results


def _sides(
    g: Subgraphs, traced: object, modules: Sequence[GraphModule], operands: Sequence[object]
) -> tuple[object, tuple[nodes.Region, ...]]:
    """Returns the results of a branch, and its sides, each of which writes them all."""
    b, origin = g.b, g.b.origin
    branches = []
    for module in modules:
        with b.region() as steps:
            branches.append((steps, g.inline(module, operands)))
    b.origin = origin

    results = []
    for position, wanted in enumerate(tensors.leaves(traced)):
        values = [values[position] for _, values in branches]
        result, assigned = _merged(g, wanted, values)
        for (steps, _), value in zip(branches, values):
            with b.region() as tail:
                for symbol, dim in assigned:
                    b.steps.append(nodes.Assign(symbol, value if dim is None else value.shape[dim], origin))
                if isinstance(result, View | Opaque):
                    _assign(b, result, value)
            steps += tail
        results.append(result)
    return tuple(results), tuple(tuple(steps) for steps, _ in branches)


def _merged(g: Subgraphs, wanted: object, values: list[object]) -> tuple[object, list[tuple[sizes.Symbol, int | None]]]:
    """Makes a holder for one result of a cond, and lists the symbols that each side must set to a size or value."""
    scope = g.scope
    if wanted is None:
        return None, []
    if not isinstance(wanted, torch.Tensor):
        scope.bind(wanted, symbol := scope.fresh(wanted))
        return symbol, [(symbol, None)]
    if not all(isinstance(value, View) for value in values):
        return g.b.opaque(), []
    assigned: list[tuple[sizes.Symbol, int | None]] = []
    for dim, size in enumerate(wanted.shape):
        if scope.unbound(size):
            scope.bind(size, symbol := scope.fresh(size, is_size=True))
            assigned.append((symbol, dim))
    shape = tuple(map(scope.convert, wanted.shape))
    for stride, dense in zip(wanted.stride(), sizes.contiguous_strides(shape)):
        scope.bind(stride, dense)
    return _storage(g.b, tensors.layout(scope, wanted)), assigned


def while_loop(
    g: Subgraphs,
    traced: Any,
    test: GraphModule,
    body: GraphModule,
    carried: Sequence[object],
    extra: Sequence[object],
    stack: bool = False,
) -> object:
    """Lowers a loop whose state is updated in place. Integers are carried as 0-d tensors, which spares a sync."""
    b, origin = g.b, g.b.origin
    state: list[Any] = []
    for value in carried:
        if isinstance(value, View):
            state.append(_storage(b, _layout(value)))
        else:
            state.append(b.opaque() if isinstance(value, Opaque) else b.new(torch.int64, ()))
        _assign(b, state[-1], value)

    def current() -> list[View | Opaque | sizes.Symbol]:
        is_tensor = [isinstance(value, View | Opaque) for value in carried]
        return [held if tensor else g.read_scalar(held, b.symbol()) for held, tensor in zip(state, is_tensor)]

    with b.trip() as test_steps:
        (outcome,) = g.inline(test, [*current(), *extra], rebound=len(carried))
        b.origin = origin
        predicate = _predicate(b, outcome)
    with b.trip() as body_steps:
        updates = g.inline(body, [*current(), *extra], rebound=len(carried))
        b.origin = origin
        _update(b, state, updates)

    if not stack:
        b.steps.append(nodes.While(tuple(test_steps), predicate, tuple(body_steps), origin))
        results = current()
        for wanted, result in zip(traced, results):
            if isinstance(wanted, torch.SymInt):
                g.scope.bind(wanted, result, again=True)
        return tuple(results)
    g.scope.bind(traced[0].shape[0], trips := b.symbol(int, 1), again=True)
    if b.options.check_numerics:  # the node's own value is the history, so nothing else gives the state a meaning
        b.reference_values.update(
            (held.buffer, nodes.ReferenceValue(held, tuple(b.path), part)) for part, held in enumerate(state)
        )
    history = tuple((held, b.new(held.dtype, (trips, *held.shape)).buffer) for held in state)
    b.steps.append(nodes.While(tuple(test_steps), predicate, tuple(body_steps), origin, history, trips))
    return tuple(buffer.whole for _, buffer in history)


def _update(b: Builder, state: Sequence[View | Opaque], updates: Sequence[object]) -> None:
    # A new value may be a view of the old state, so read all before any is overwritten. Fusion drops the copies.
    staged = [b.opaque() if isinstance(held, Opaque) else _storage(b, _layout(held)) for held in state]
    for destination, source in [*zip(staged, updates), *zip(state, staged)]:
        _assign(b, destination, source)


def scan(
    g: Subgraphs, traced: Any, body: GraphModule, start: Sequence[View], xs: Sequence[View], extra: Sequence[object]
) -> object:
    """Lowers a counted loop over rows. It reads them in place, and writes each trip's results into their stacks."""
    b, origin, count = g.b, g.b.origin, xs[0].shape[0]
    index = b.symbol(int, 0, sizes.bounds(count)[1] - 1, hint=0)
    state = [_storage(b, _layout(value)) for value in start]
    stacks = [None if part is None else _storage(b, tensors.layout(g.scope, part)) for part in traced[len(state) :]]
    # Where only kernels read the state, the first trip takes it from where it is, which spares a launch.
    feeds_call = any(map(_feeds_call, body.graph.find_nodes(op="placeholder")[: len(state)]))
    selects = sizes.known_le(1, count) and all(map(b.is_usable, start)) and not feeds_call
    for held, value in zip(state, start if not selects else ()):
        _assign(b, held, value)

    def current(held: View, first: View) -> View:
        with b.loop(held.shape) as at:
            at.store(now := b.like(held), where(at.position(offset=index) < 1, at.load(first), at.load(held)))
        return now

    with b.trip() as steps:
        carried = [*map(current, state, start)] if selects else state
        updates = g.inline(body, [*carried, *(x.select(0, index) for x in xs), *extra])
        b.origin = origin
        for stack, row in zip(stacks, updates[len(state) :]):
            if stack:
                _assign(b, stack.select(0, index), row)
        _update(b, state, updates)
    filled = tuple(view.buffer for view in (*(state if selects else ()), *stacks) if view)
    b.steps.append(nodes.For(index, count, tuple(steps), origin, filled))
    return (*state, *stacks)


def _feeds_call(node: Node) -> bool:
    """Tells whether a contraction or control flow reads a value, or a view of it."""
    for user in node.users:
        is_view = views.may_be_view(user.target) or "_copy." in str(user.target)
        if find(user.target) or str(user.target) in DESCRIPTIONS or (is_view and _feeds_call(user)):
            return True
    return False


def associative_scan(
    g: Subgraphs, traced: Any, combiner: GraphModule, xs: Sequence[View], extra: Sequence[object]
) -> object:
    """Lowers a scan whose trips may be regrouped.

    Rows too small to fill the cores go in chunks, side by side: each chunk is reduced, their totals are scanned, and
    each is then scanned from the total of those before it. The first row, and what is left over, are in no chunk.
    """
    b, origin, count = g.b, g.b.origin, xs[0].shape[0]
    stacks = [_storage(b, tensors.layout(g.scope, part)) for part in traced]
    state = [b.like(stack.select(0, 0)) for stack in stacks]

    @contextlib.contextmanager
    def trips(count: sizes.Size, results: Sequence[View] = ()) -> Iterator[sizes.Symbol]:
        index = b.symbol(int, 0, max(sizes.bounds(count)[1] - 1, 0), hint=0)
        with b.region() as steps:
            yield index
        if (count := sizes.normal(count)) != 0:
            b.steps.append(nodes.For(index, count, tuple(steps), origin, tuple(view.buffer for view in results)))

    def rows(whole: Sequence[View], position: sizes.Size) -> list[View]:
        return [view.select(0, position) for view in whole]

    def combine(held: Sequence[View], others: Sequence[View], copies: Sequence[View] = ()) -> None:
        updates = g.inline(combiner, [*held, *others, *extra])
        b.origin = origin
        assign(copies, updates)
        _update(b, held, updates)

    def assign(destinations: Sequence[View], values: Sequence[object]) -> None:
        for destination, value in zip(destinations, values):
            _assign(b, destination, value)

    assign([*rows(stacks, 0), *state], rows(xs, 0) * 2)
    done: sizes.Size = 1
    if length := _chunk_length(b, xs):
        chunks = sizes.apply("floordiv", count - 1, length)
        totals, starts = ([b.new(held.dtype, (chunks, *held.shape)) for held in state] for _ in range(2))
        with trips(chunks, totals) as chunk:
            assign(rows(totals, chunk), rows(xs, 1 + chunk * length))
        with trips(length - 1) as step, trips(chunks) as chunk:
            combine(rows(totals, chunk), rows(xs, 2 + chunk * length + step))
        with trips(chunks, starts) as chunk:
            assign(rows(starts, chunk), state)
            combine(state, rows(totals, chunk))
        with trips(length) as step, trips(chunks) as chunk:
            position = 1 + chunk * length + step
            combine(rows(starts, chunk), rows(xs, position), rows(stacks, position))
        done = sizes.normal(1 + chunks * length)
    with trips(count - done) as step:
        combine(state, rows(xs, done + step), rows(stacks, done + step))
    return tuple(stacks)


def _chunk_length(b: Builder, xs: Sequence[View]) -> int | None:
    """Gives the rows in a chunk, which is about the root of their count, or None if the scan is best left whole."""
    count, width = sizes.hint(xs[0].shape[0]), max(sizes.hint(sizes.product(x.shape[1:])) for x in xs)
    is_serial = b.target.launch_bound and count >= _LONG_SCAN and width < b.target.cores * _LANES_PER_CORE
    return math.isqrt(count) if is_serial and all(map(b.is_usable, xs)) and not b.options.check_numerics else None


def takes(op: HigherOrderOp, args: Sequence[Any], traced: object) -> bool:
    """Tells whether the op has a lowering for these arguments. A counted loop needs rows that kernels can address."""
    if op not in COUNTED_LOOPS:
        return True
    results = [part for part in tensors.leaves(traced) if part is not None]
    walked = tensors.leaves(args[1:-1])
    return bool(args[-2]) and all(isinstance(x, View) for x in walked) and all(map(tensors.is_plain, results))


def invoke_subgraph(g: Subgraphs, traced: object, module: GraphModule, identifier: object, *operands: object) -> object:
    return g.inline(module, operands)


HANDLERS: dict[HigherOrderOp, Callable[..., Any]] = {
    HigherOrderOp.COND: cond,
    HigherOrderOp.SWITCH: switch,
    HigherOrderOp.SCAN: scan,
    HigherOrderOp.MAP: lambda g, traced, body, xs, extra: scan(g, traced, body, (), xs, extra),
    HigherOrderOp.ASSOCIATIVE_SCAN: associative_scan,
    HigherOrderOp.WHILE_LOOP: while_loop,
    HigherOrderOp.WHILE_LOOP_STACK_OUTPUT: functools.partial(while_loop, stack=True),
    HigherOrderOp.INVOKE_SUBGRAPH: invoke_subgraph,
}


def mutating(g: Subgraphs, op: HigherOrderOp, call: tensors.Application) -> object:
    """Lowers control flow that writes to its operands. It works on copies, which follow its own results."""
    unwrapping = call._replace(op=lambda **named: torch_api.unwrap_mutating_call(named), args=(), traced_args=())
    args, copies = g.dispatcher.follow(unwrapping)
    traced = call.traced[: len(call.traced) - len(copies)]
    return (*HANDLERS[op](g, traced, *args), *copies)


def _predicate(b: Builder, value: View | sizes.Scalar) -> View | sizes.Scalar:
    """Returns one bool element if the predicate depends on tensors that kernels can use, and else a host scalar."""
    if isinstance(value, View):
        value = View(value.buffer, value.dtype, (), (), value.offset)
        if not b.is_usable(value):
            b.steps.append(nodes.Assign(symbol := b.symbol(float), value, b.origin))
            return sizes.apply("ne", symbol, 0)
        return value if value.dtype == torch.bool else b.copy(b.new(torch.bool, ()), value)
    if sizes.symbols([value]) & b.sources.keys():
        return b.copy(b.new(torch.bool, ()), value)
    return value


def _layout(view: View) -> Layout:
    return Layout(view.dtype, view.shape, view.strides, view.buffer.device)


def _storage(b: Builder, layout: Layout) -> View:
    return b.buffer(layout._replace(strides=b.like(layout).strides)).whole


def _assign(b: Builder, destination: View | Opaque, value: Any) -> None:
    """Copies a value into place, by PyTorch if kernels cannot."""
    eager = functools.partial(nodes.Call, kwargs={}, origin=b.origin, kind=nodes.CallKind.EAGER)
    if isinstance(destination, Opaque):
        b.steps.append(eager("aten.clone.default", (value,), results=destination, reason=Reason.DTYPE))
    elif not b.is_usable(destination):
        reason = Reason.HARDWARE if destination.buffer.device == b.target.device else Reason.DEVICE
        mutated = (destination.buffer,)
        b.steps.append(eager("aten.copy_.default", (destination, value), results=None, reason=reason, mutates=mutated))
    else:
        b.copy(destination, value)
