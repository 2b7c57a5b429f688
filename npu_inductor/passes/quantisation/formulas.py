"""Reads a weight's expression as `(code + bias - zero) * scale + offset`, with the roundings between those steps.

How the code comes out of its word is not matched against spellings: that part is run on every word that can matter.
"""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from npu_inductor.ir import sizes
from npu_inductor.ir.buffers import Buffer, Opaque
from npu_inductor.ir.contractions import Codes
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.scalar_ops import F32, F64, INTS, STORAGE
from npu_inductor.ir.tools.interpreter import Interpreter
from npu_inductor.ir.values import Access, Const, Load, Op, Position, Value, cast, convert, walk
from npu_inductor.passes.quantisation.weights import BATCH, Weight

Constants = Mapping[Buffer | Opaque, torch.Tensor]
Interval = tuple[float, float]

_NARROWINGS = {name: dtype for dtype, (_, name) in STORAGE.items() if name}
_MOST_CODES = 8  # in a word
_CPU = torch.device("cpu")


class Formula(NamedTuple):
    """Holds the factors as fp32 values over the weight's axes. `QuantisedMatmul` says what the fields mean."""

    codes: Codes
    zero: Value | None = None
    scale: Value | None = None
    offset: Value | None = None
    rounding: tuple[torch.dtype, ...] = (F32, F32, F32)


def formula_of(weight: Weight, words: Load, constants: Constants) -> Formula | None:
    """Returns the formula of a weight, or None if it has none. `constants` are those that never change."""
    kernel = weight.kernel
    places = [axis for axis, dim in enumerate(weight.dims) if dim != BATCH and axis not in words.access.index.axes]
    counts = [kernel.sizes[axis] for axis in places]
    if sizes.symbols(counts) or math.prod(counts) > _MOST_CODES:
        return None
    from_words: set[Value] = {words}
    known: set[Value] = {words}  # from the word and the place in it
    for value in kernel.values:
        if not from_words.isdisjoint(value.args):
            from_words.add(value)
        if known.issuperset(value.args) if value.args else _is_known(value, places, constants):
            known.add(value)

    value, steps = weight.value, list[Op]()
    while not (value in known and (codes := _codes(weight, value, words, places, constants))):
        inner = [arg for arg in value.args if arg in from_words]
        if not isinstance(value, Op) or len(inner) != 1:
            return None
        steps.append(value)
        value = inner[0]
    formula: Formula | None = Formula(codes)
    for step in reversed(steps):
        formula = formula and _followed_by(formula, step, from_words)
    return formula


def _is_known(leaf: Value, places: list[int], constants: Constants) -> bool:
    if isinstance(leaf, Const):
        return sizes.is_static(leaf.value)
    if isinstance(leaf, Load) and not (leaf.access.buffer in constants and leaf.access.buffer.device == _CPU):
        return False
    assert isinstance(leaf, Load | Position)
    address = leaf.index if isinstance(leaf, Position) else leaf.access.index
    return address.axes <= set(places) and not sizes.symbols((*address.strides, address.offset))


def _codes(weight: Weight, value: Value, words: Load, places: list[int], constants: Constants) -> Codes | None:
    """Finds the bit field that a value is, plus a constant, at each place in the word."""
    dtype, counts = words.access.dtype, [weight.kernel.sizes[axis] for axis in places]
    width, rank = 8 * dtype.itemsize, len(places) + 1
    if value.dtype not in (F32, *INTS) or (width > 8 and not _sees_one_byte(value, words)):
        return None
    probes = (torch.arange(256) << torch.arange(width - 7)[:, None]).flatten()
    shape = (*counts, len(probes))
    given = Buffer("words", dtype, shape[-1:], (1,), _CPU)
    found = Buffer("codes", F64, shape, sizes.contiguous_strides(shape), _CPU)
    mapping = [Index.axis(places.index(axis) if axis in places else -1, rank) for axis in range(weight.kernel.rank)]
    probe = Load(Access(given, dtype, Index.axis(rank - 1, rank)))
    moved = (
        weight.holding(value)
        .over(shape, rank, mapping)
        .substitute({words.rebuild((), lambda i: i.substitute(mapping, rank)): probe})
    )
    store = Store(Access(found, F64, found.whole.index), cast(moved.stores[0].value, F64))
    state = {load.access.buffer: constants.get(load.access.buffer) for load in moved.loads} | {given: probes.to(dtype)}
    Interpreter(state).run((Kernel(shape, rank, (store,)),))
    results = state[found]
    assert results is not None
    results = results.view(-1, 1, len(probes))
    bias = float(results[0, 0, 0])  # the first probe is 0
    if not (bias.is_integer() and abs(bias) <= 256):
        return None

    for bits, signed in itertools.product((4, 8), (False, True)):
        fields, sign = probes >> torch.arange(0, width, bits)[:, None] & (1 << bits) - 1, signed << bits - 1
        matches = (results == (fields ^ sign) - sign + bias).all(-1)
        if matches.any(1).all():
            shifts = (matches.int().argmax(1) * bits).tolist()
            steps = [shifts[unit % len(shifts)] - shifts[0] for unit in sizes.contiguous_strides(counts)]
            points = itertools.product(*map(range, counts))
            if shifts != [shifts[0] + sum(k * step for k, step in zip(point, steps)) for point in points]:
                return None
            strides = tuple(dict(zip(places, steps)).get(axis, 0) for axis in range(weight.kernel.rank))
            return Codes(bits, signed, Index(strides, shifts[0]), int(bias))
    return None


def _sees_one_byte(value: Value, words: Load) -> bool:
    """Tells whether a value depends on at most eight neighbouring bits of a word: it is shifted, and then cut once."""
    wide, cuts = set[Value]([words]), 0
    for each in walk([value]):
        if isinstance(each, Op) and any(arg in wide for arg in each.args):
            last = each.args[-1]
            number = last.value if isinstance(last, Const) and isinstance(last.value, int) else -1
            is_shift = each.name in ("shr", "shl") and last not in wide
            leaves_a_byte = each.name == "shr" and each.dtype == torch.int32 and number >= 24
            if each.name in ("wrap_i8", "wrap_u8") or (each.name == "and" and 0 <= number < 256) or leaves_a_byte:
                cuts += 1
            elif each.name in ("where", "wrap_i16") or is_shift or (each.name == "cast" and each.dtype in INTS):
                wide.add(each)
            else:
                return False
    return cuts == 1 and value not in wide


def _followed_by(formula: Formula, step: Op, from_words: set[Value]) -> Formula | None:
    """Adds one op to a formula, if the formula has room for it after all that it does already."""
    zero, scale, offset, rounding = formula[1:]
    slots = (zero, rounding[0], scale, rounding[1], offset, rounding[2])
    used = max((position + 1 for position, slot in enumerate(slots) if slot not in (None, F32)), default=0)
    if step.name == "cast":
        return formula if step.args[0].dtype in INTS and step.dtype in (F32, *INTS) else None
    if dtype := _NARROWINGS.get(step.name):
        if used <= 2 and _holds(dtype, _difference(formula)):
            return formula
        if used > 5 or dtype == torch.int16 or (used > 1 and not dtype.is_floating_point):
            return None
        return formula._replace(rounding=tuple(dtype if k == used // 2 else own for k, own in enumerate(rounding)))
    if len(step.args) != 2 or (step.name in ("sub", "div") and step.args[0] not in from_words):
        return None
    other = cast(step.args[step.args[0] in from_words], F32)
    if step.name in ("add", "sub") and used == 0:
        return formula._replace(zero=other if step.name == "sub" else -other)
    if step.name in ("add", "sub") and used <= 4 and step.dtype == F32:
        return formula._replace(offset=other if step.name == "add" else -other)
    if step.name in ("mul", "div") and used <= 3 and step.dtype == F32:
        factor = other if step.name == "mul" else 1 / other
        return formula._replace(scale=factor if scale is None else scale * factor)
    return None


def _difference(formula: Formula) -> Interval | None:
    """Bounds a code less its zero point, if that is an integer."""
    bits, signed, _, bias = formula.codes
    low = bias - (signed << bits - 1)
    if formula.rounding[0] != F32:
        return None if formula.rounding[0].is_floating_point else _range(formula.rounding[0])
    zero = _interval(formula.zero) if formula.zero else (0, 0)
    return zero and (low - zero[1], low + (1 << bits) - 1 - zero[0])


def _holds(dtype: torch.dtype, integers: Interval | None) -> bool:
    if dtype.is_floating_point:
        return integers is not None and max(map(abs, integers)) <= 2 / torch.finfo(dtype).eps
    return integers is not None and torch.iinfo(dtype).min <= integers[0] and integers[1] <= torch.iinfo(dtype).max


def _interval(value: Value) -> Interval | None:
    """Bounds a value, if it is known to be an integer."""
    if isinstance(value, Const):
        return (value.value, value.value) if sizes.is_static(value.value) and value.value % 1 == 0 else None
    if isinstance(value, Load) and value.dtype in INTS:
        return _range(value.access.dtype)
    if not isinstance(value, Op):
        return None
    first, last = _interval(value.args[0]), _interval(value.args[-1]) if value.args[1:] else None
    if value.name == "and" and last and last[0] >= 0:
        return 0, last[1]
    if value.name == "add" and first and last:
        return first[0] + last[0], first[1] + last[1]
    if value.name == "neg" and first:
        return -first[1], -first[0]
    if dtype := _NARROWINGS.get(value.name):
        return first if _holds(dtype, first) else None if dtype.is_floating_point else _range(dtype)
    return first if value.name == "cast" and value.dtype != torch.bool and _holds(F32, first) else None


def _range(dtype: torch.dtype) -> Interval:
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def stored(value: Value) -> Load | None:
    """Returns the load that a factor is, if only exact conversions follow it."""
    if isinstance(value, Op) and value.name in ("cast", *_NARROWINGS) and (load := stored(value.args[0])):
        dtype = _NARROWINGS.get(value.name, value.dtype)
        is_exact = dtype in (F32, load.access.dtype) or (dtype != torch.bool and _holds(dtype, _interval(load)))
        return load if is_exact else None
    return value if isinstance(value, Load) else None


def is_in(value: Value, dtype: torch.dtype) -> bool:
    """Tells whether a 16-bit float holds a factor exactly."""
    if isinstance(value, Op) and value.name == "neg":
        return is_in(value.args[0], dtype)
    if isinstance(value, Const) and sizes.is_static(value.value):
        return convert(value.value, dtype) == value.value
    return cast(value, dtype) is value or _holds(dtype, _interval(value))
