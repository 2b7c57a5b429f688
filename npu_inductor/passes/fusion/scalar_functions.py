"""Turns the pointwise kernels between two tensors into one scalar function."""

import functools
from collections import Counter
from collections.abc import Sequence

from npu_inductor.ir import index, sizes
from npu_inductor.ir.buffers import View
from npu_inductor.ir.contractions import Lambda
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.scalar_ops import BOOL, I64, STORAGE
from npu_inductor.ir.steps import Resource, Step
from npu_inductor.ir.values import Access, Checked, Const, Load, Op, Parameter, Position, Value, cast


def as_function(steps: Sequence[Step], source: View, result: View) -> tuple[Lambda, list[Step]] | None:
    """Gives each element of `result` as a function of that of `source`, and the steps that it may load from.

    The function has an axis for each dim. There is none if the steps mix elements of `source`.
    """
    argument = Parameter(0, STORAGE[source.dtype][0])
    kernel = Lambda(argument).along_dims(result, source, ())
    writers = Counter(made for step in steps for made in step.writes)
    for step in reversed(steps):
        if isinstance(step, Kernel) and len(step.stores) == 1 and not (step.inner_axes or step.scatters):
            if (buffer := step.stores[0].access.buffer) is not source.buffer and writers[buffer] == 1:
                if all(writers[read] <= 1 for read in step.reads):
                    kernel = kernel.rewrite(functools.partial(_inlined, step, kernel.sizes))
    kernel = kernel.substitute({Load(Access(source.buffer, source.dtype, source.index)): argument})
    kernel = kernel.rewrite(functools.partial(_folded, kernel.sizes))

    follows: set[Resource] = {source.buffer}
    for step in steps:
        follows |= set() if follows.isdisjoint(step.reads) else step.writes
    if not follows.isdisjoint(kernel.reads):
        return None
    return Lambda(kernel.stores[0].value), [step for step in steps if follows.isdisjoint(step.writes)]


def _inlined(producer: Kernel, shape: tuple[sizes.Size, ...], value: Value) -> Value:
    written = producer.stores[0].access
    if not (isinstance(value, Load) and value.access == written._replace(index=value.access.index)):
        return value
    solution = index.solve(written.index, producer.sizes, value.access.index, shape)
    if solution is None or solution[0].sizes != shape:
        return value
    return cast(producer.over(shape, len(shape), solution[1]).stores[0].value, written.dtype)


def _folded(shape: tuple[sizes.Size, ...], value: Value) -> Value:
    """Does the arithmetic on positions that is known while compiling, so that a gather by one is a plain load."""
    rank, args = len(shape), value.args
    if isinstance(value, Load):
        known = [(found, stride) for by, stride in value.access.gathers if (found := _affine(by, rank))]
        gathers = tuple(gather for gather in value.access.gathers if not _affine(gather[0], rank))
        return Load(value.access._replace(index=_sum((value.access.index, 1), *known), gathers=gathers))
    if isinstance(value, Checked):
        return args[0] if args[1] is Const(True, BOOL) else value
    if not isinstance(value, Op):
        return value
    if value.name == "where" and isinstance(args[0], Const) and sizes.is_static(args[0].value):
        return args[1 if args[0].value else 2]
    if value.name == "and" and Const(True, BOOL) in args:
        return args[args[0] is Const(True, BOOL)]
    if len(args) != 2 or not (a := _affine(args[0], rank)) or not (b := _affine(args[1], rank)):
        return value
    if value.name in ("add", "sub"):
        return Position(_sum((a, 1), (b, 1 if value.name == "add" else -1)))
    if value.name == "mul" and not (a.axes and b.axes):
        return Position(_sum((a, b.offset) if a.axes else (b, a.offset)))
    if value.name in ("lt", "ge") and (extent := _sum((a, 1), (b, -1)).extent(shape)):
        if (is_less := sizes.known_le(extent[1], -1)) or sizes.known_le(0, extent[0]):
            return Const(is_less == (value.name == "lt"), BOOL)
    return value


def _affine(value: Value, rank: int) -> Index | None:
    """Reads a position or an integer that is too small for arithmetic on it to wrap."""
    if not (isinstance(value, Position | Const) and value.dtype == I64):
        return None
    found = value.index if isinstance(value, Position) else Index.constant(value.value, rank)
    return None if any(sizes.is_static(n) and abs(n) >= 1 << 20 for n in (*found.strides, found.offset)) else found


def _sum(*terms: tuple[Index, sizes.Size]) -> Index:
    """Adds indices, each times its factor."""
    indices, factors = zip(*terms)
    return Index(factors).substitute(indices, len(indices[0].strides))
