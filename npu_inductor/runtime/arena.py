"""Places the intermediates of a run of steps in one allocation on the device.

An arena lies idle while other tensors come and go, as in a backward, which frees activations and makes gradients. So
it takes only the tensors with which the peak of memory stays as it was, or outside training nearly so, and leaves
larger ones to the allocator.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

import torch

from npu_inductor import plan as plans
from npu_inductor.plan import copies, def_use
from npu_inductor.runtime.strides import span

_ALIGNMENT = 512  # bytes, as the devices' allocators give
_LEAST_TENSORS = 3  # fewer are as cheap to allocate one by one
_SLACK = 2 << 20  # bytes by which it may raise the peak outside training; an allocator takes that much at a time


class Place(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # in elements


class Arena(NamedTuple):
    nbytes: int
    places: dict[str, Place]
    first: int  # the steps between which it exists
    last: int


class _Life(NamedTuple):
    tensor: plans.Tensor
    nbytes: int
    first: int  # by position among all steps, nested ones too
    last: int


def plan_arena(steps: plans.Region, plan: plans.Plan) -> Arena | None:
    """Plans an arena for steps whose tensors have static sizes, if one is worth having."""
    flat, made = list(plans.all_steps(steps)), def_use.layouts(steps)
    if def_use.symbols(made.values()):
        return None
    freed = {name: k for k, step in enumerate(flat) if isinstance(step, plans.Free) for name in step.names}
    makers = [(k, tensor) for k, step in enumerate(flat) if not _has_regions(step) for tensor in _made(step)]
    lives = _lives(makers, freed, len(flat), plan.device)
    given = [
        (0, tensor) for tensor in plan.inputs if isinstance(tensor, plans.Tensor) and not def_use.symbols([tensor])
    ]
    inputs = _lives(given, freed, len(flat), plan.device)

    slack = 0 if plan.trains else max(_SLACK, _peak(lives) // 8)
    counts = Counter(tensor.name for _, tensor in makers)
    barred = {name for step in flat if isinstance(step, plans.Call) for name in _barred_by(step)}
    chosen = [life for life in lives if counts[name := life.tensor.name] == 1 and name in freed and name not in barred]
    starts = list(itertools.accumulate((len(list(plans.all_steps([step]))) for step in steps), initial=0))
    while len(chosen) >= _LEAST_TENSORS:
        offsets = _pack(chosen, len(flat))
        nbytes = max(offsets[life] + life.nbytes for life in chosen)
        first = max(k for k, start in enumerate(starts) if start <= min(life.first for life in chosen))
        last = max(k for k, start in enumerate(starts) if start <= max(life.last for life in chosen))
        whole = _Life(chosen[0].tensor, nbytes, starts[first], starts[last + 1] - 1)
        after = [whole, *(life for life in lives if life not in offsets)]
        # Whether an input's memory is freed with it is up to the caller.
        if all(_peak([*after, *held]) <= _peak([*lives, *held]) + slack for held in ([], inputs)):
            return Arena(nbytes, {life.tensor.name: _place(life.tensor, offsets[life]) for life in chosen}, first, last)
        largest = max(life.nbytes for life in chosen)
        chosen = [life for life in chosen if life.nbytes * 2 <= largest]
    return None


def _has_regions(step: plans.Step) -> bool:
    return isinstance(step, plans.ControlFlow)


def _made(step: plans.Step) -> Iterable[plans.Tensor]:
    return def_use.layouts([step]).values()


def _barred_by(call: plans.Call) -> Iterable[str]:
    """Lists a call's tensors that need memory of their own: any but a library's may keep or return its arguments."""
    if call.cause or call.obstacle or not call.op.startswith("aten."):
        return def_use.variables([call])
    return () if copies.has_out_variant(call.op, call.results) else def_use.layouts([call])


def _place(tensor: plans.Tensor, offset: int) -> Place:
    shape, strides = cast(tuple[tuple[int, ...], tuple[int, ...]], (tensor.shape, tensor.strides))
    return Place(tensor.dtype, shape, strides, offset // getattr(torch, tensor.dtype).itemsize)


def _lives(makers: Iterable[tuple[int, plans.Tensor]], freed: dict[str, int], end: int, device: str) -> list[_Life]:
    lives = []
    for first, tensor in makers:
        _, shape, strides, _ = _place(tensor, 0)
        blocks = -(-span(shape, strides) * getattr(torch, tensor.dtype).itemsize // _ALIGNMENT)
        if blocks and tensor.device == device:
            lives.append(_Life(tensor, blocks * _ALIGNMENT, first, freed.get(tensor.name, end)))
    return lives


def _pack(lives: Sequence[_Life], end: int) -> dict[_Life, int]:
    """Gives each tensor, the largest first, the lowest offset that is free for all its life."""
    taken: list[list[tuple[int, int]]] = [[] for _ in range(end)]
    offsets = {}
    for life in sorted(lives, key=lambda life: -life.nbytes):
        during, offset = taken[life.first : life.last + 1], 0
        for start, stop in sorted(set().union(*during)):
            if start >= offset + life.nbytes:
                break
            offset = max(offset, stop)
        for ranges in during:
            ranges.append((offset, offset + life.nbytes))
        offsets[life] = offset
    return offsets


def _peak(lives: Sequence[_Life]) -> int:
    changes = sorted(change for life in lives for change in ((life.first, life.nbytes), (life.last + 1, -life.nbytes)))
    return max(itertools.accumulate(nbytes for _, nbytes in changes), default=0)
