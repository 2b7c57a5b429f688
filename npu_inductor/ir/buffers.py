"""Describes memory: a buffer is one allocation, and every tensor is a strided view of one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from npu_inductor.ir.index import Index
from npu_inductor.ir.sizes import Size, contiguous_strides, hint, normal, product


@dataclass(frozen=True, eq=False)
class Buffer:
    """Stands for one allocation, and is equal only to itself. Element 0 is at its tensor's data pointer."""

    name: str
    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    device: torch.device

    @cached_property
    def whole(self) -> "View":
        return View(self, self.dtype, self.shape, self.strides)

    @cached_property
    def span(self) -> Size:
        """Counts the elements from the first to the last. It means nothing if a symbolic size turns out 0."""
        if 0 in self.shape:
            return 0
        return normal(1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides)))

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Opaque:
    """Stands for a value that only eager calls can use: a sparse or conjugated tensor, a generator, or any object."""

    name: str


@dataclass(frozen=True)
class View:
    """Places a tensor in a buffer, counting in elements of `dtype`, which differs from the buffer's in a bit cast."""

    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def index(self) -> Index:
        """Returns its address in a kernel that has an axis for each dim."""
        return Index(tuple(0 if size == 1 else s for size, s in zip(self.shape, self.strides)), self.offset)

    @property
    def is_contiguous(self) -> bool:
        """Tells whether it is dense and row-major. The stride of a dim of size 1 does not count."""
        return self.index == replace(self, strides=contiguous_strides(self.shape)).index

    def expand(self, shape: tuple[Size, ...]) -> "View":
        # A symbolic size that was 1 when it met another size is guarded to stay 1, whatever its expression.
        pairs = zip(self.shape[::-1], self.index.strides[::-1], shape[::-1])
        strides = [0 if own != size and hint(own) == 1 != hint(size) else stride for own, stride, size in pairs]
        return replace(self, shape=shape, strides=(0,) * (len(shape) - self.rank) + tuple(strides[::-1]))

    def permute(self, dims: Sequence[int]) -> "View":
        return replace(self, shape=tuple(self.shape[d] for d in dims), strides=tuple(self.strides[d] for d in dims))

    def narrow(self, dim: int, start: Size, length: Size, step: Size = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        offset = normal(self.offset + start * strides[dim])
        shape[dim], strides[dim] = normal(length), normal(strides[dim] * step)
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), offset)

    def select(self, dim: int, position: Size) -> "View":
        return self.narrow(dim, position, 1).permute([d for d in range(self.rank) if d != dim])

    def unsqueeze(self, dim: int) -> "View":
        shape, strides = self.shape, self.strides
        return replace(self, shape=(*shape[:dim], 1, *shape[dim:]), strides=(*strides[:dim], 0, *strides[dim:]))

    def unflatten(self, dim: int, outer: Size, inner: Size) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[dim : dim + 1] = outer, inner
        strides[dim : dim + 1] = normal(strides[dim] * inner), strides[dim]
        return replace(self, shape=tuple(shape), strides=tuple(strides))
