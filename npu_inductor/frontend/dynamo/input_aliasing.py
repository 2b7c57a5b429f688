"""Guards how updated inputs overlap the others. Tracing settles that, and torch never checks it again."""

import itertools
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from npu_inductor.frontend.dynamo import guards
from npu_inductor.frontend.dynamo.torch_api import address, storage_start
from npu_inductor.runtime.strides import span


class _Overlap(NamedTuple):
    first: int
    second: int
    same_storage: bool
    placement: tuple[object, ...]


def guard(arguments: Sequence[guards.Argument], updated: Collection[int], merged: bool, is_static: bool) -> bool:
    """Guards that later calls overlap as this one does, and returns whether tracing has seen all that overlaps now.

    `updated` has positions among the graph's inputs. With `merged`, AOTAutograd may have replaced arguments that share
    a storage by views of their base, at the example's offsets. Otherwise it took them not to overlap.
    """
    parts = [(given.position, part) for given in arguments for part in _dense_parts([given.value])]
    written = {k for k, (position, _) in enumerate(parts) if position in updated}
    if not written or len(parts) < 2:
        return True
    is_flat = len(parts) == len(arguments) and all(part is given.value for (_, part), given in zip(parts, arguments))
    traced = _overlaps([part for _, part in parts], written, merged)

    # Dynamo's own guards fix static lengths, so the usual call reads only the addresses.
    lengths = [_length(part) for _, part in parts] if is_static and is_flat and not (merged or traced) else None

    def arguments_overlap_as_traced(*tensors: torch.Tensor) -> bool:
        if lengths and _are_apart(starts := list(map(address, tensors)), map(operator.add, starts, lengths)):
            return True
        return _overlaps(tensors if is_flat else _dense_parts(tensors), written, merged) == traced

    guards.require(arguments_overlap_as_traced, arguments)
    return all(overlap.same_storage for overlap in traced)


def _dense_parts(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    parts = []
    for tensor in tensors:
        if is_traceable_wrapper_subclass(tensor):
            inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            parts += _dense_parts(part for part in inner if isinstance(part, torch.Tensor))
        elif torch._C._has_storage(tensor) and not (tensor.is_meta or tensor._is_zerotensor()):
            parts.append(tensor)
    return parts


def _overlaps(tensors: Sequence[torch.Tensor], written: set[int], merged: bool) -> list[_Overlap]:
    starts = list(map(storage_start, tensors))
    lengths = map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, tensors))
    stops = list(map(operator.add, starts, lengths))
    if _are_apart(starts, stops):
        return []
    found = []
    for first, second in _meeting_pairs(starts, stops):
        a, b = tensors[first], tensors[second]
        same_storage = a.untyped_storage() is b.untyped_storage()
        if (first in written or second in written) and ((merged and same_storage) or _extents_meet(a, b)):
            found.append(_Overlap(first, second, same_storage, (_placement(a), _placement(b), a._base is b._base)))
    return sorted(found, key=lambda overlap: overlap[:2])


def _are_apart(starts: Iterable[int], stops: Iterable[int]) -> bool:
    return all(map(operator.le, sorted(stops), sorted(starts)[1:]))


def _meeting_pairs(starts: Sequence[int], stops: Sequence[int]) -> Iterable[list[int]]:
    order = sorted((k for k, start in enumerate(starts) if start < stops[k]), key=starts.__getitem__)
    for place, first in enumerate(order):
        for second in itertools.islice(order, place + 1, None):
            if starts[second] >= stops[first]:
                break
            yield sorted((first, second))


def _extents_meet(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.device == b.device and max(address(a), address(b)) < min(address(a) + _length(a), address(b) + _length(b))


def _length(tensor: torch.Tensor) -> int:
    return span(tensor.shape, tensor.stride()) * tensor.itemsize


def _placement(tensor: torch.Tensor) -> tuple[object, ...]:
    base = None if tensor._base is None else _placement(tensor._base)
    return tensor.untyped_storage().nbytes(), tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride(), base
