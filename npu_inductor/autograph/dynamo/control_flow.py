"""Builds a `cond` from two sides, and a `while_loop` from a trip.

Both ops take pure graphs that return new tensors. So a Python number travels in a tensor, a tensor that a block
updates is returned and then copied back, and a check returns its outcome and is made after the op.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence

import torch
from torch import fx
from torch._dynamo.variables import TupleVariable

from npu_inductor.autograph.conventions import FLAG, NotConvertible
from npu_inductor.autograph.dynamo import gradients, subgraphs, tracing, values
from npu_inductor.autograph.dynamo.aliasing import DATA, Copy, storage
from npu_inductor.autograph.dynamo.subgraphs import Block, Builder, Operands, emit, example
from npu_inductor.autograph.dynamo.tracing import Translator, Variable
from npu_inductor.autograph.dynamo.values import Carrier, Fixed, Leaf, Type, Unifier, Value

_MOST_TRACES = 8  # of one trip, until the types of its variables have settled


def cond(tx: Translator, test: fx.Proxy, sides: Sequence[Variable], names: Sequence[str], state: Variable) -> Variable:
    blocks = [subgraphs.trace(tx, side, lambda: state) for side in sides]
    types = _types(tx, names, [block.results for block in blocks], in_loop=False)
    pairs = [_carried(types, block.results) for block in blocks]
    operands = Operands(tx, blocks, [leaf for side in pairs for _, leaf in side])
    checks = [check for block in blocks for check in block.checks]
    if not (pairs[0] or operands.updated or checks):
        return _rebuilt(tx, types, [])

    passed, built = operands.passed([*operands.outer]), []
    for block, side in zip(blocks, pairs):
        b = Builder(tx, passed)
        given = dict(zip(operands.outer, b.inputs))
        copies = b.inline(block, given)
        results = [b.result(carrier, _held(leaf, copies)) for carrier, leaf in side]
        results += [b.result(operands.carrier(key), given[key]) for key in operands.updated]
        results += [_outcome(b, copies.get(check.args[0]), example(test).device) for check in checks]  # type: ignore[arg-type]
        built.append((b, results))
    outputs = _call_cond(tx, test, built, passed)

    results = _finish(tx, [carrier for carrier, _ in pairs[0]], outputs, operands, checks)
    paths = [[leaf for _, leaf in side] for side in pairs]
    _note_copies(tx, [carrier for carrier, _ in pairs[0]], results, paths, _last_node(tx), {})
    for (carrier, _), result, *leaves in zip(pairs[0], results, *paths):
        if not (carrier.is_number or carrier.name.startswith(FLAG)) and any(leaf and leaf.number for leaf in leaves):
            where, name = tracing.location(tx), values.title(carrier.name)
            tracing.current(tx).aliases.add_number(where, name, example(result.as_proxy()))
    return _rebuilt(tx, types, results)


def _call_cond(
    tx: Translator, test: fx.Proxy, sides: Sequence[tuple[Builder, list[fx.Node]]], operands: Sequence[fx.Proxy]
) -> list[Variable]:
    dtypes = [example(result).dtype for result in sides[0][1]]
    trains = any(map(subgraphs.needs_gradient, operands))
    coded = [trains and not (dtype.is_floating_point or dtype.is_complex) for dtype in dtypes]
    graphs = [
        b.install(
            "cond_side", tuple(b.call(gradients.encoded, node) if code else node for node, code in zip(own, coded))
        )
        for b, own in sides
    ]
    outputs = subgraphs.call_op(tx, torch.ops.higher_order.cond, test, *graphs, tuple(operands))
    if trains and coded.count(False) > 1:  # the backward refuses gradients that share memory, as those of `a + b` do
        outputs = [output if code else emit(tx, "mul", output.as_proxy(), 1) for output, code in zip(outputs, coded)]
    return [
        emit(tx, gradients.decoded, output.as_proxy(), dtype) if code else output
        for output, dtype, code in zip(outputs, dtypes, coded)
    ]


@dataclasses.dataclass
class _Trip:
    """Holds a trace of a trip whose results have the types of its arguments."""

    block: Block
    types: list[Type]
    starts: list[Variable | None]  # what it was traced with for each carrier; None if that is dead before the loop


def while_loop(tx: Translator, function: Variable, names: Sequence[str], state: Variable) -> Variable:
    """Repeats a trip while the first variable is true."""
    initial = [values.describe(tx, variable, in_block=False) for variable in state.items]
    trip = _settled(tx, function, names, initial)
    block, before, after = trip.block, _carried(trip.types, initial), _carried(trip.types, trip.block.results)
    carriers = [carrier for carrier, _ in after]
    operands = Operands(tx, [block], [leaf for _, leaf in after])
    integers = [*operands.outer.values()]
    starts = [(s or _start(tx, c, None, integers)).as_proxy() for c, s in zip(carriers, trip.starts)]
    keys, since = [id(example(start)) for start in starts], _last_node(tx)
    operands.updated = [key for key in operands.updated if key not in keys]
    constant = [key for key in operands.outer if key not in (*keys, *operands.updated)]
    device = example(starts[0]).device
    flag = Carrier(FLAG, torch.bool, device)
    carried = [*starts, *(_copy(tx, operands.carrier(key), operands.outer[key]).as_proxy() for key in operands.updated)]
    carried += [emit(tx, torch.scalar_tensor, True, dtype=torch.bool, device=device).as_proxy() for _ in block.checks]
    others = operands.passed(constant)

    b = Builder(tx, [*carried, *others])
    given = dict(zip([*keys, *operands.updated], b.inputs)) | dict(zip(constant, b.inputs[len(carried) :]))
    copies = b.inline(block, given)
    results = [b.result(carrier, _held(leaf, copies)) for carrier, leaf in after]
    results += [b.result(operands.carrier(key), given[key]) for key in operands.updated]
    for check in block.checks:  # a failure ends the loop
        results.append(_outcome(b, copies[check.args[0]], device))  # type: ignore[index]
        results[0] = b.call(operator.and_, results[0], results[-1])
    body = b.install("loop_body", tuple(results))
    b = Builder(tx, [*carried, *others], has_backward=False)
    test = b.install("loop_test", b.result(flag, b.inputs[0]))

    if any(map(subgraphs.needs_gradient, (*carried, *others))):
        every = [*carriers, *map(operands.carrier, operands.updated), *[flag] * len(block.checks)]
        outputs = _differentiable_loop(tx, test, body, every, carried, others)
    else:
        outputs = subgraphs.call_op(tx, torch.ops.higher_order.while_loop, test, body, tuple(carried), tuple(others))
    finals = _finish(tx, carriers, outputs, operands, block.checks)
    paths = [[leaf for _, leaf in pairs] for pairs in (before, after)]
    _note_copies(tx, carriers, starts, paths, since, operands.versions)
    _note_copies(tx, carriers, finals, paths, _last_node(tx), {})
    return _rebuilt(tx, trip.types, finals)


def _settled(tx: Translator, function: Variable, names: Sequence[str], initial: Sequence[Value]) -> _Trip:
    """Traces a trip until it returns the types that it is given, as when `0` has become a tensor."""
    history, in_place = [initial], set[int]()

    def current_types() -> list[Type]:
        types = _types(tx, names, history, in_loop=True)
        return [Fixed(initial[k].variable) if k in in_place else kind for k, kind in enumerate(types)]  # type: ignore[union-attr]

    for _ in range(_MOST_TRACES):
        # A variable that is dead at first is assigned in each trip before it is read.
        types = [kind if value else None for kind, value in zip(current_types(), initial)]
        starts = [[_start(tx, *pair, _sizes(tx)) for pair in values.carried(*both)] for both in zip(types, initial)]
        needy = _with_gradients(tx)

        block = subgraphs.trace(tx, function, functools.partial(_rebuilt, tx, types, [*itertools.chain(*starts)]))
        history.append(block.results)
        for k, (first, result) in enumerate(zip(initial, block.results)):
            if not (isinstance(first, Leaf) and torch.is_tensor(first.example) and isinstance(result, Leaf)):
                continue
            if k in in_place and result.example is not first.example:
                raise NotConvertible(
                    f"{values.title(names[k])} is updated in place in some trips, and replaced in others"
                )
            if (
                k not in in_place
                and result.example is example(starts[k][0].as_proxy())
                and storage(result.example) in block.updated
            ):
                in_place.add(k)  # as by `x += 1`, which other names for the tensor must see
        found = current_types()
        gained = (_with_gradients(tx) - needy) & block.updated.keys()
        if not gained and all(not value or _is_same(old, new) for value, old, new in zip(initial, types, found)):
            dead = [[None for _ in values.carried(kind, None)] for kind in found]
            return _Trip(block, found, [s for own, none in zip(starts, dead) for s in own or none])
    raise NotConvertible("the types of its variables change from trip to trip")


def _with_gradients(tx: Translator) -> set[int]:
    graphs = {tx.output.current_tracer.graph, tx.output.root_tracer.graph}
    found = (node.meta.get("example_value") for graph in graphs for node in graph.nodes)
    return {storage(value) for value in found if isinstance(value, torch.Tensor) and value.requires_grad}


def _sizes(tx: Translator) -> list[fx.Proxy]:
    tracer = tx.output.root_tracer
    return [fx.Proxy(node, tracer) for node in tracer.graph.find_nodes(op="placeholder")]


def _is_same(a: Type, b: Type) -> bool:
    if isinstance(a, Carrier) and isinstance(b, Carrier):
        return values.same_shape(a.shape, b.shape) and dataclasses.replace(a, shape=()) == dataclasses.replace(
            b, shape=()
        )
    if isinstance(a, values.Group) and isinstance(b, values.Group):
        return all(map(_is_same, a.parts, b.parts))
    return type(a) is type(b)


def _copy(tx: Translator, carrier: Carrier, tensor: fx.Proxy) -> Variable:
    return emit(tx, "clone", tensor, memory_format=carrier.layout)


def _start(tx: Translator, carrier: Carrier, leaf: Leaf | None, integers: Sequence[fx.Proxy]) -> Variable:
    """Makes the tensor that a loop starts with."""
    placed = {"dtype": carrier.dtype, "device": carrier.device}
    if leaf is None:
        shape = [subgraphs.symbolic_size(size, integers) for size in carrier.shape]
        value = emit(tx, torch.zeros, shape, **placed).as_proxy()
    else:
        value = leaf.variable.as_proxy()
        value = emit(tx, torch.scalar_tensor, value, **placed).as_proxy() if leaf.number else value
    start = _copy(tx, carrier, value)
    if carrier.requires_grad and not start.requires_grad:  # as it will from the second trip on
        node, start.requires_grad = start.as_proxy().node, True
        with tx.output.fake_mode:
            node.meta["example_value"] = example(node).requires_grad_().clone()
    return start


def _differentiable_loop(
    tx: Translator, test: str, body: str, carriers: Sequence[Carrier], carried: list[fx.Proxy], others: list[fx.Proxy]
) -> list[Variable]:
    """Puts the loop into a cond, since torch's backward makes a trip even if the forward made none."""
    operands, count = [*carried, *others], len(carried)
    b = Builder(tx, operands)
    needy = [node for node in b.inputs if subgraphs.needs_gradient(node)]
    starts = [
        b.call(gradients.tied, node, *needy) if carrier.requires_grad else node
        for carrier, node in zip(carriers, b.inputs)
    ]
    graphs = b.attribute(test), b.attribute(body)
    examples = tuple(map(example, carried))
    loop = b.call(torch.ops.higher_order.while_loop, *graphs, tuple(starts), tuple(b.inputs[count:]), known=examples)
    finals = [b.result(carrier, b.call(operator.getitem, loop, k)) for k, carrier in enumerate(carriers)]
    no_trip = Builder(tx, operands)
    unchanged = [no_trip.result(carrier, node) for carrier, node in zip(carriers, no_trip.inputs)]
    return _call_cond(tx, carried[0], [(b, finals), (no_trip, unchanged)], operands)


def _types(tx: Translator, names: Sequence[str], paths: Sequence[Sequence[Value]], in_loop: bool) -> list[Type]:
    device, trace, seen = tracing.main_device(tx), tracing.current(tx), set[int]()
    unifiers = (Unifier(name, device, trace.merged, trace.narrow, in_loop, seen) for name in names)
    return [unifier.unify(each) for unifier, *each in zip(unifiers, *paths)]


def _carried(types: Sequence[Type], path: Sequence[Value]) -> list[tuple[Carrier, Leaf | None]]:
    return [pair for kind, value in zip(types, path) for pair in values.carried(kind, value)]


def _held(leaf: Leaf | None, copies: dict[fx.Node, fx.Node]) -> object:
    return leaf and (copies[leaf.node] if leaf.node else leaf.example)


def _outcome(b: Builder, passed: fx.Node | None, device: torch.device) -> fx.Node:
    """Returns whether a check has passed, which one on the other side has."""
    moved = passed and b.call("to", b.call("reshape", passed, ()), device, torch.bool)
    return b.result(Carrier(FLAG, torch.bool, device), moved or True)


def _finish(
    tx: Translator, carriers: Sequence[Carrier], outputs: list[Variable], operands: Operands, checks: Sequence[fx.Node]
) -> list[Variable]:
    """Makes the checks and the updates that follow the op, and returns the results for the carriers."""
    every = [*carriers, *map(operands.carrier, operands.updated)]
    for check, outcome in zip(checks, outputs[len(every) :]):
        made = tx.output.create_proxy("call_function", torch._assert_async, (outcome.as_proxy(), *check.args[1:]), {})
        made.node.meta["stack_trace"] = check.meta.get("stack_trace")
    # All that the op returns needs a gradient if any operand does.
    results = [
        emit(tx, "detach", output.as_proxy()) if output.requires_grad and not carrier.requires_grad else output
        for carrier, output in zip(every, outputs)
    ]
    for key, result in zip(operands.updated, results[len(carriers) :]):
        target, value = operands.outer[key], result.as_proxy()
        if example(target).is_leaf and subgraphs.needs_gradient(target):  # a parameter, set without gradients
            target = emit(tx, DATA, target).as_proxy()
            value = emit(tx, "detach", value).as_proxy()
        emit(tx, "copy_", target, value)
    return results[: len(carriers)]


def _rebuilt(tx: Translator, types: Sequence[Type], tensors: Sequence[Variable]) -> Variable:
    carriers = (carrier for carrier, _ in _carried(types, [None] * len(types)))
    pairs = zip(carriers, tensors)
    results: Iterator[Variable] = (subgraphs.item(tx, t.as_proxy()) if c.is_number else t for c, t in pairs)
    return TupleVariable([values.rebuild(tx, kind, results) for kind in types])


def _last_node(tx: Translator) -> fx.Node:
    node: fx.Node = next(iter(reversed(tx.output.current_tracer.graph.nodes)))
    return node


def _note_copies(
    tx: Translator,
    carriers: Sequence[Carrier],
    results: Sequence[Variable | fx.Proxy],
    paths: Sequence[Sequence[Leaf | None]],
    since: fx.Node,
    versions: dict[int, int],
) -> None:
    copies = [
        Copy(
            values.title(carrier.name),
            example(result if isinstance(result, fx.Proxy) else result.as_proxy()),
            [leaf.example for leaf in leaves if leaf and torch.is_tensor(leaf.example)],
        )
        for carrier, result, *leaves in zip(carriers, results, *paths)
        if not (carrier.is_number or carrier.name.startswith(FLAG))
    ]
    tracing.current(tx).aliases.add(tracing.location(tx), since, copies, versions)
