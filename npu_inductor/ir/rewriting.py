"""Renames buffers, compares steps and makes new buffers, for the passes that move or copy steps."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from npu_inductor.ir import dependence, nodes
from npu_inductor.ir.buffers import Buffer, View
from npu_inductor.ir.contractions import Blocks, KeySpans, Lambda
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.sizes import Size, contiguous_strides
from npu_inductor.ir.steps import Resource, Step, buffers_in
from npu_inductor.ir.values import Access, Load, Value, walk

Tree = TypeVar("Tree")


def rename(tree: Tree, names: Mapping[Buffer, Buffer]) -> Tree:
    """Returns a step, a region or a nest of arguments with other buffers, of the same layout, in place of these."""
    return _rename(tree, names)


def _rename(tree: Any, names: Mapping[Buffer, Buffer]) -> Any:
    match tree:
        case Buffer():
            return names.get(tree, tree)
        case View():
            return replace(tree, buffer=names[tree.buffer]) if tree.buffer in names else tree
        case Step() if names.keys().isdisjoint(tree.reads | tree.writes):
            return tree
        case Kernel():
            return _rename_in_kernel(tree, names)
        case Value():
            new: dict[Value, Value] = {}
            for value in walk([tree]):
                new[value] = _moved_load(value.rebuild([new[arg] for arg in value.args]), names)
            return new[tree]
        case Step() | Lambda() | Blocks() | KeySpans():
            return type(tree)(**_rename(_fields(tree), names))
        case nodes.Binding():
            return tree._replace(tensor=_rename(tree.tensor, names))
        case Mapping():
            return {key: _rename(value, names) for key, value in tree.items()}
    return type(tree)(_rename(part, names) for part in tree) if type(tree) in (tuple, list) else tree


def _moved(access: Access, names: Mapping[Buffer, Buffer]) -> Access:
    return access._replace(buffer=names.get(access.buffer, access.buffer))


def _moved_load(value: Value, names: Mapping[Buffer, Buffer]) -> Value:
    return Load(_moved(value.access, names)) if isinstance(value, Load) else value


def _rename_in_kernel(kernel: Kernel, names: Mapping[Buffer, Buffer]) -> Kernel:
    kernel = kernel.rewrite(lambda value: _moved_load(value, names))
    return replace(kernel, stores=tuple(store._replace(access=_moved(store.access, names)) for store in kernel.stores))


def _fields(record: Any) -> dict[str, object]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _without_origins(step: Step) -> dict[str, object]:
    fields = {name: value for name, value in _fields(step).items() if name not in ("origin", "origins")}
    return {name: _without_origins(value) if isinstance(value, Step) else value for name, value in fields.items()}


def same_work(kept: Step, other: Step) -> dict[Buffer, Buffer] | None:
    """Maps each result of the second step to the buffer of the first that holds it, if they compute the same."""
    if type(kept) is not type(other) or kept.reads != other.reads or kept.regions:
        return None
    ours, theirs = buffers_in(kept.writes), buffers_in(other.writes)
    if list(map(_layout, ours)) != list(map(_layout, theirs)):
        return None
    names = {old: new for old, new in zip(theirs, ours) if old is not new}
    first, second = _without_origins(kept), _without_origins(rename(other, names))
    # The text tells 1 from 1.0, and 0.0 from -0.0.
    return names if first == second and (isinstance(kept, Kernel) or repr(first) == repr(second)) else None


def _layout(buffer: Buffer) -> tuple[object, ...]:
    return buffer.dtype, buffer.shape, buffer.strides, buffer.device


class BufferCloner:
    """Makes new buffers, with names that the program does not have."""

    def __init__(self, program: nodes.Program) -> None:
        taken = {used.name for used in dependence.all_uses(program)}
        self.names = (name for number in itertools.count() if (name := f"tmp{number}") not in taken)

    def dense(
        self, dtype: torch.dtype, shape: tuple[Size, ...], device: torch.device, order: Sequence[int] | None = None
    ) -> View:
        """Returns the whole of a new dense buffer, with the dims of `order` running from outermost to innermost."""
        return Buffer(next(self.names), dtype, shape, contiguous_strides(shape, order), device).whole

    def of(self, resources: Iterable[Resource]) -> dict[Buffer, Buffer]:
        """Maps each buffer among the resources to a new one of the same layout."""
        buffers = (resource for resource in resources if isinstance(resource, Buffer))
        return {old: replace(old, name=next(self.names)) for old in sorted(buffers, key=lambda old: old.name)}
