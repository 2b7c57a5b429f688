"""Sends numbers from the CPU to a device, such as the 0-d tensors in which Dynamo passes floats that may change.

What follows from the inputs alone is computed and sent ahead of all other steps, where it cuts no device graph. The
inputs still have their first values there, as everywhere in a functional graph before its last writes.
"""

from collections.abc import Iterable

import torch

from npu_inductor.frontend.dynamo import torch_api
from npu_inductor.frontend.lower import extern_calls
from npu_inductor.frontend.lower.builder import Builder, Layout
from npu_inductor.frontend.lower.tensors import Application
from npu_inductor.ir import nodes, sizes
from npu_inductor.ir.buffers import Buffer, View

_CONVERT = torch.ops.prims.convert_element_type.default
_MAKERS = (_CONVERT, torch.ops.aten.scalar_tensor.default, torch.ops.aten._to_copy.default)


class Prologue:
    def __init__(self, b: Builder, inputs: Iterable[nodes.Resource], may_replay: bool) -> None:
        self.b, self.may_replay = b, may_replay
        self.steps: list[nodes.Step] = []
        self.updates: list[nodes.Step] = []  # of such inputs, which come after all other steps
        numbers = (given for given in inputs if isinstance(given, sizes.Symbol) or _is_number(given))
        self._known = set(nodes.resources((*numbers, *(binding.symbol for binding in b.bindings))))
        self._unrounded: dict[View, View] = {}
        self._moved: dict[tuple[View, torch.dtype], View] = {}

    def place(self, step: nodes.Step) -> None:
        """Adds a step that cannot raise: here if it reads only what is known here, and otherwise in its turn."""
        if self._knows(step.reads):
            self.steps.append(step)
            self._known |= step.writes
        else:
            self.b.steps.append(step)

    def compute(self, op: torch_api.OpOverload, call: Application) -> View | tuple[View, ...] | None:
        """Returns the op's result, if it is arithmetic on such numbers. The host does it, exactly as eager would."""
        b, args, operands, traced = self.b, call.args, call.operands, call.traced
        if b.target.device.type != "cpu" and (counted := self._count_steps(op, call)):
            return counted
        if not isinstance(traced, torch.Tensor) or traced.ndim or not traced.is_cpu or extern_calls.has_effect(op):
            return None
        is_total = op in _MAKERS or (torch.Tag.pointwise in op.tags and traced.dtype.is_floating_point)
        scalars_may_raise = any(sizes.may_raise(operand) for operand in operands if not sizes.is_static(operand))
        if not is_total or scalars_may_raise or not self._knows(nodes.resources(operands)):
            return None
        dtypes = {traced.dtype, *(operand.dtype for operand in operands if isinstance(operand, View))}
        if b.target.device.type == "cpu" and (b.target.has_fp64 or torch.float64 not in dtypes):
            return None  # kernels can do it
        if op is _CONVERT and len(dtypes) == 1:
            return args[0]
        result = b.buffer(Layout(traced.dtype, (), (), traced.device))
        self.place(nodes.Call(str(op), args, call.kwargs, result, b.origin))
        if op is _CONVERT:
            self._unrounded[result.whole] = args[0]
        return result.whole

    def _count_steps(self, op: torch_api.OpOverload, call: Application) -> View | tuple[View, ...] | None:
        """Does the list ops and the updates of an optimizer that keeps its step counts on the CPU."""
        b, results, views = self.b, call.traced_results, call.views
        if not all(part.is_cpu and part.is_floating_point() and not part.ndim for part in results):
            return None
        if not (views and all(map(sizes.is_static, call.operands)) and self._knows(nodes.resources(call.operands))):
            return None
        if op is torch.ops.aten.copy_.default and len(b.path) == 1:
            if (updated := views[0].buffer) in b.inputs and views[1].buffer not in b.inputs:
                self.updates.append(nodes.Call(str(op), call.args, {}, None, b.origin, mutates=(updated,)))
                return views[0]
        elif op.name().startswith("aten::_foreach_") and not extern_calls.has_effect(op):
            made = tuple(b.buffer(Layout(part.dtype, (), (), part.device)) for part in results)
            self.place(nodes.Call(str(op), call.args, call.kwargs, made, b.origin))
            return tuple(buffer.whole for buffer in made)
        return None

    def move(self, view: View, dtype: torch.dtype) -> View:
        """Returns a 0-d tensor as the kernels can use it: on their device, and in a type that they have."""
        b = self.b
        view = self._unrounded.get(view, view) if view.dtype == dtype else view
        is_known = self._knows(nodes.resources(view))
        if is_known and not self.may_replay and dtype == torch.float32 and view.dtype.is_floating_point:
            if view.buffer.device != b.target.device:
                # A kernel's argument costs no launch, but a graph would keep its value.
                self.place(nodes.Assign(symbol := b.symbol(float), view, b.origin))
                return b.copy(b.new(dtype, ()), symbol)
        if not (is_known and (view, dtype) in self._moved):
            moved = self._moved[view, dtype] = b.new(dtype, ())
            options = {"dtype": dtype, "device": b.target.device}
            self.place(nodes.Call("aten._to_copy.default", (view,), options, moved.buffer, b.origin))
        return self._moved[view, dtype]

    def _knows(self, read: frozenset[nodes.Resource]) -> bool:
        on_cpu = all(used.device.type == "cpu" for used in read if isinstance(used, Buffer))
        return self.b.target.launch_bound and on_cpu and read <= self._known


def _is_number(given: nodes.Resource) -> bool:
    return isinstance(given, Buffer) and not given.shape and given.device.type == "cpu"
