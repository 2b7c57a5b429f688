"""Gives each variant its tile, and adds variants with other tiles for the calls that this one cannot serve well."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from npu_inductor.codegen.triton.passes import tiling
from npu_inductor.codegen.triton.passes.summaries import summarise
from npu_inductor.codegen.triton.passes.variants import KernelVariant, map_variants
from npu_inductor.errors import LimitError
from npu_inductor.ir import sizes as sz
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.values import Const, Op, Reduce, Scan
from npu_inductor.passes.extents import all_of, at_most
from npu_inductor.plan.expressions import Expr
from npu_inductor.targets.triton import TritonTarget

# Elements. The estimate of on-chip memory leaves out the lanes of 64-bit addresses.
_FALLBACK_TILE = 4096


class _Form(NamedTuple):
    tile: tiling.Tiling
    is_summarised: bool = False
    time: Expr | None = None


def select_tiles(program: Program, target: TritonTarget) -> Program:
    found: dict[object, list[_Form]] = {}  # the layers of a model repeat their kernels

    def variants(variant: KernelVariant) -> Iterator[KernelVariant]:
        plain = variant.kernel
        summarised = summarise(plain, target) if variant.may_summarise else plain
        if (key := (_structure(plain), variant.is_fallback, summarised is plain)) not in found:
            is_fallback = variant.is_fallback
            found[key] = [_Form(_fallback_tile(plain, target))] if is_fallback else _forms(plain, summarised, target)
        for tile, is_summarised, time in found[key]:
            kernel = summarised if is_summarised else plain
            spans = (at_most(kernel.sizes[axis], tile.extents[axis]) for axis in sorted(tile.whole))
            yield variant._replace(kernel=kernel, serves=all_of([variant.serves, *spans]), tiling=tile, time=time)

    return map_variants(program, variants)


def _forms(plain: Kernel, summarised: Kernel, target: TritonTarget) -> list[_Form]:
    """Lists the forms worth building, the fastest at the example's sizes first. For any sizes, one of them serves."""
    tiles, others = _tiles(plain, target), []
    if summarised is not plain and not (plain.inner_axes <= tiles[0].whole and _always_spans(plain, tiles[0])):
        tiles = [tile for tile in tiles if plain.inner_axes <= tile.whole]
        others = [tile for tile in _tiles(summarised, target) if _always_spans(summarised, tile)]
    forms = [*map(_Form, tiles), *(_Form(tile, is_summarised=True) for tile in others)]
    if len(forms) == 1 or not sz.symbols(plain.sizes):
        return forms
    times = tiling.times(plain, target, tiles) + (tiling.times(summarised, target, others) if others else [])
    timed = sorted(zip(forms, times), key=lambda pair: pair[1].at_example)
    return [form._replace(time=time.at_call) for form, time in timed]


def _always_spans(kernel: Kernel, tile: tiling.Tiling) -> bool:
    return all(sz.known_le(kernel.sizes[axis], tile.extents[axis]) for axis in tile.whole)


def _tiles(kernel: Kernel, target: TritonTarget) -> list[tiling.Tiling]:
    first = _fitting(kernel, target)
    tiles = [first]
    # A dim that spans its axis cannot shrink if the device's compiler finds the tile too large.
    adjustable = math.prod(extent for axis, extent in first.extents.items() if axis not in first.whole)
    tight = bool(first.whole) and target.has_dma and first.buffer_bytes * 2 > target.buffer_bytes * adjustable
    if tight or not _always_spans(kernel, first):
        tiles.append(_fitting(kernel, target, any_size=True, adjustable=tight))
    return tiles + tiling.alternatives(kernel, target, tiles) if sz.symbols(kernel.sizes) else tiles


def _fallback_tile(kernel: Kernel, target: TritonTarget) -> tiling.Tiling:
    return _fitting(kernel, replace(target, max_tile=min(_FALLBACK_TILE, target.max_tile)), any_size=True)


def _fitting(kernel: Kernel, target: TritonTarget, any_size: bool = False, adjustable: bool = False) -> tiling.Tiling:
    chosen = tiling.choose(kernel, target, any_size, adjustable)
    if chosen.buffer_bytes > target.most_bytes:
        raise LimitError(f"A kernel of {len(kernel.values)} values does not fit the device's on-chip memory.")
    return chosen


def _structure(kernel: Kernel) -> object:
    """Returns all of a kernel that tiling depends on, which leaves out the identities of its buffers."""
    number = {value: position for position, value in enumerate(kernel.values)}
    buffers = list(dict.fromkeys(access.buffer for access in kernel.accesses))
    values = tuple(
        (
            type(value),
            value.dtype,
            tuple(number[arg] for arg in value.args),
            value.name if isinstance(value, Op) else value.combiner if isinstance(value, Reduce | Scan) else None,
            value.value if isinstance(value, Const) else None,
        )
        for value in kernel.values
    )
    accesses = tuple(
        (buffers.index(access.buffer), access.dtype, len(access.gathers), *(number[arg] for arg in access.args))
        for access in kernel.accesses
    )
    stores = tuple((number[store.value], store.combiner) for store in kernel.stores)
    return type(kernel), kernel.sizes, kernel.outer, tuple(kernel.indices), values, accesses, stores
