"""Ops that only move elements about: joining, padding, flipping and writing into a part."""

from collections.abc import Sequence

from npu_inductor.frontend.lower import views
from npu_inductor.frontend.lower.builder import Builder, Loop
from npu_inductor.frontend.lowerings.registry import lowering
from npu_inductor.frontend.lowerings.toolkit import all_of, coordinate, decline_if, each, require_fit
from npu_inductor.ir import sizes
from npu_inductor.ir.buffers import View
from npu_inductor.ir.sizes import Scalar, Size
from npu_inductor.ir.values import Value, where


@lowering("cat", "prims.cat")
def cat(b: Builder, parts: Sequence[View], dim: int = 0) -> View:
    """Copies each part in its own kernel, so that its producer writes straight into the result."""
    out, start = b.result(), 0
    dim %= out.rank
    for part in parts:
        if 0 not in part.shape:
            b.copy(out.narrow(dim, start, part.shape[dim]), part)
            start += part.shape[dim]
    return out


@lowering("constant_pad_nd")
def constant_pad(b: Builder, x: View, pad: Sequence[Size], value: Scalar = 0) -> View:
    require_fit(value, x.dtype)

    def compute(at: Loop) -> Value:
        source, inside = x, []
        for pair in range(len(pad) // 2):
            dim, before, after = x.rank - 1 - pair, pad[2 * pair], pad[2 * pair + 1]
            place = coordinate(at, (dim, 1), offset=-before)
            if not sizes.known_le(before, 0):
                inside.append(place >= 0)
            if not sizes.known_le(after, 0):
                inside.append(place < x.shape[dim])
            source = source.narrow(dim, -before, at.shape[dim])
        mask = all_of(inside)
        return at.load(source) if mask is None else where(mask, at.load(source, mask=mask), at.read(value, x.dtype))

    return each(b, compute)


@lowering("flip", "prims.rev")
def flip(b: Builder, x: View, dims: Sequence[int]) -> View:
    for dim in dims if x.rank else ():
        x = x.narrow(dim, x.shape[dim] - 1, x.shape[dim], -1)
    return b.copy(b.result(), x)


@lowering("repeat")
def repeat(b: Builder, x: View, repeats: Sequence[Size]) -> View:
    out = tiles = b.result()
    x = x.expand((1,) * (len(repeats) - x.rank) + x.shape)
    for dim in reversed(range(x.rank)):
        tiles = tiles.unflatten(dim, repeats[dim], x.shape[dim])
        x = x.unsqueeze(dim)
    b.copy(tiles, x)
    return out


def _as_blocks(planes: View, image: View, factor: Size) -> tuple[View, View]:
    """Returns both sides of a pixel shuffle as [..., channel, row, row in the block, column, column in the block]."""
    dim = image.rank - 3
    channels, (height, width) = image.shape[dim], planes.shape[-2:]
    planes = planes.unflatten(dim, channels, factor * factor).unflatten(dim + 1, factor, factor)
    image = image.unflatten(dim + 2, width, factor).unflatten(dim + 1, height, factor)
    return planes.permute([*range(dim + 1), dim + 3, dim + 1, dim + 4, dim + 2]), image


@lowering("pixel_shuffle")
def pixel_shuffle(b: Builder, x: View, factor: Size) -> View:
    out = b.result()
    planes, image = _as_blocks(x, out, factor)
    b.copy(image, planes)
    return out


@lowering("pixel_unshuffle")
def pixel_unshuffle(b: Builder, x: View, factor: Size) -> View:
    out = b.result()
    b.copy(*_as_blocks(out, x, factor))
    return out


@lowering("channel_shuffle")
def channel_shuffle(b: Builder, x: View, groups: Size) -> View:
    out, each_group = b.result(), sizes.apply("floordiv", x.shape[1], groups)
    grouped = x.unflatten(1, groups, each_group)
    b.copy(out.unflatten(1, each_group, groups), grouped.permute([0, 2, 1, *range(3, grouped.rank)]))
    return out


def _require_fill(part: View, source: View) -> None:
    """Compares the static sizes, which tracing does not. An assertion on symbolic ones would keep kernels apart."""
    unequal = (a != c and sizes.is_static(a) and sizes.is_static(c) for a, c in zip(part.shape, source.shape))
    decline_if(part.rank != source.rank or any(unequal), "shapes that eager refuses")


@lowering("slice_scatter")
def slice_scatter(
    b: Builder, x: View | Scalar, source: View, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1
) -> View:
    out = b.copy(b.result(), x)
    if isinstance(x, View):
        _require_fill(views.sliced(out, dim, start, end, step), source)
    b.copy(views.sliced(out, dim, start, end, step, length=source.shape[dim]), source)
    return out


@lowering("select_scatter")
def select_scatter(b: Builder, x: View | Scalar, source: View, dim: int, index: Size) -> View:
    out = b.copy(b.result(), x)
    is_gathered = views.is_gathered(b, out, dim, index)
    part = views.selected(b, out, dim, 0 if is_gathered else index)
    if isinstance(x, View):
        _require_fill(part, source)
    if is_gathered:
        with b.loop(part.shape) as at:
            view, gathers, valid = views.located(at, out, dim, index)
            at.store(view, at.read(source, out.dtype), gathers, valid)
    else:
        b.copy(part, source)
    return out


@lowering("slice_backward")
def slice_backward(b: Builder, grad: View, shape: Sequence[Size], dim: int, start: Size, end: Size, step: Size) -> View:
    return slice_scatter(b, 0, grad, dim, start, end, step)


@lowering("select_backward")
def select_backward(b: Builder, grad: View, shape: Sequence[Size], dim: int, index: Size) -> View:
    return select_scatter(b, 0, grad, dim, index)
