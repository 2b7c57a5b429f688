"""Moves a buffer into a view of another, which may have other strides, by readdressing the steps that use it."""

import dataclasses
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from npu_inductor.ir import index, rewriting, sizes
from npu_inductor.ir.buffers import Buffer, View
from npu_inductor.ir.contractions import Contraction, Lambda
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.steps import Step
from npu_inductor.ir.values import Access, Checked, Const, Load, Value
from npu_inductor.passes.fusion.merge import has_race


class Immovable(Exception):
    """Raised where a buffer cannot lie in the place that is tried."""


def relocated(step: Step, buffer: Buffer, place: View) -> Step:
    """Returns the step with each element of a buffer at its new place, or raises `Immovable`."""
    if step.regions:
        raise Immovable
    if replace(buffer.whole, buffer=place.buffer) == place:
        moved = rewriting.rename(step, {buffer: place.buffer})
    elif isinstance(step, Kernel):
        moved = _relocated_kernel(step, buffer, place)
    elif isinstance(step, Contraction) or place.index.strides == buffer.whole.index.strides:
        moved = _relocated_views(step, buffer, place)
    else:  # any other call is owed eager's strides
        raise Immovable
    if buffer in moved.reads or (isinstance(moved, Kernel) and has_race(moved)):
        raise Immovable
    return moved


def _relocated_views(tree: Any, buffer: Buffer, place: View) -> Any:
    if isinstance(tree, View) and tree.buffer is buffer:
        domain, moved = _readdressed(Access(buffer, tree.dtype, tree.index), tree.shape, place)
        strides = tuple(new if size != 1 else old for size, old, new in zip(tree.shape, tree.strides, moved.index[0]))
        if domain.sizes != tree.shape or [s == 1 for s in strides] != [s == 1 for s in tree.strides]:
            raise Immovable
        return View(place.buffer, tree.dtype, tree.shape, strides, moved.index.offset)
    if isinstance(tree, Step | Lambda) and dataclasses.is_dataclass(tree):
        fields = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
        return type(tree)(**_relocated_views(fields, buffer, place))
    if isinstance(tree, dict):
        return {key: _relocated_views(value, buffer, place) for key, value in tree.items()}
    return type(tree)(_relocated_views(part, buffer, place) for part in tree) if type(tree) in (tuple, list) else tree


def _relocated_kernel(kernel: Kernel, buffer: Buffer, place: View) -> Kernel:
    def own(kernel: Kernel) -> Iterator[Access]:
        return (access for access in kernel.accesses if access.buffer is buffer)

    # An axis that runs across the rows of the buffer is split where they no longer follow one another.
    while domain := next(
        (found for a in own(kernel) if (found := _readdressed(a, kernel.sizes, place)[0]).sizes != kernel.sizes), None
    ):
        if kernel.scans:
            raise Immovable
        outer = sum(len(image.axes) for image in domain.mapping[: kernel.outer])
        kernel = kernel.over(domain.sizes, outer, domain.mapping)

    def moved(access: Access) -> Access:
        return _readdressed(access, kernel.sizes, place)[1] if access.buffer is buffer else access

    loading = kernel.rewrite(lambda value: Load(moved(value.access)) if isinstance(value, Load) else value)
    stores = tuple(store._replace(access=moved(store.access)) for store in loading.stores)
    return replace(loading, stores=stores).simplified()


def _readdressed(access: Access, extents: tuple[sizes.Size, ...], place: View) -> tuple[index.Domain, Access]:
    """Returns an access at its new place, and the split of the axes on which it is affine there."""
    whole = access.buffer.whole
    if access.dtype != whole.dtype:
        raise Immovable
    if place.index.strides == whole.index.strides:
        shifted = access.index._replace(offset=sizes.normal(access.index.offset + place.offset))
        return index.split([[size] for size in extents]), access._replace(buffer=place.buffer, index=shifted)
    if (solution := index.solve(whole.index, whole.shape, access.index, extents)) is None:
        raise Immovable
    domain, coordinates = solution
    free = [dim for dim, at in enumerate(coordinates) if not at.axes and at.offset == 0]
    gathers = []
    for value, stride in access.gathers:
        dims = [dim for dim in free if whole.strides[dim] == stride and _is_below(value, whole.shape[dim])]
        if not dims:
            raise Immovable
        free.remove(dims[0])
        gathers.append((value, place.strides[dims[0]]))
    moved = place.index.substitute(coordinates, len(domain.sizes))
    return domain, Access(place.buffer, access.dtype, moved, tuple(gathers), access.mask)


def _is_below(value: Value, size: sizes.Size) -> bool:
    """Tells whether a value is an index that has been checked against this size."""
    if not isinstance(value, Checked):
        return False
    raw = value.args[0]
    return value.args[1] is (raw >= 0) & (raw < Const(size, raw.dtype))
