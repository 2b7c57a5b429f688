"""Lowers a user's own Triton kernels to calls that write in place.

Tracing makes a launch functional: the kernel gets a copy of each tensor that it writes, a view's copy is scattered into
its base, and an input's is copied back. Here the kernel works on a copy of the whole buffer, which leaves nothing to
scatter. Once the program is complete, that copy is dropped wherever nothing needs the old values.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from npu_inductor.frontend.dynamo.torch_api import clone_preserve_strides, kernel_side_table
from npu_inductor.frontend.lower import extern_calls, tensors
from npu_inductor.frontend.lower.builder import Builder
from npu_inductor.frontend.lower.symbols import SymbolScope
from npu_inductor.ir import dependence, nodes, rewriting
from npu_inductor.ir.buffers import Buffer, Opaque, View
from npu_inductor.ir.steps import Effect
from npu_inductor.plan import USER_KERNEL
from npu_inductor.plan.reasons import Unsupported
from npu_inductor.runtime.triton.user_kernel import TritonKernel

aten = torch.ops.aten
LAUNCH = "higher_order.triton_kernel_wrapper_functional"
_EMPTY = (aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty, aten.new_empty_strided)
_SCATTERS = (aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter, aten.as_strided_scatter)


class UserKernels:
    def __init__(self, b: Builder) -> None:
        self.b = b
        self._undefined: set[Buffer] = set()
        self._originals: dict[Buffer, Buffer] = {}  # of the copies that kernels work on
        self._parts: set[fx.Node] = set()  # written views on their way into their base, which only tracing sees
        # The steps that make such a copy, and those that write one to an input: each with its source and destination.
        self._copies: dict[nodes.Step, tuple[Buffer, Buffer]] = {}
        self._returns: dict[nodes.Step, tuple[Buffer, Buffer]] = {}

    def launch(self, scope: SymbolScope, node: fx.Node, call: dict[str, Any], traced: dict[str, Any]) -> dict[str, Any]:
        """Gives the tensors that the kernel has written, by name. `traced` has its traced arguments."""
        b = self.b
        kernel: Any = kernel_side_table.get_kernel(call["kernel_idx"])
        fixed = kernel_side_table.get_constant_args(call["constant_args_idx"])
        b.origin = b.origin._replace(op=USER_KERNEL + getattr(kernel, "base_fn", kernel.fn).__name__)
        values = tensors.map_nest(lambda *pair: tensors.restride(b, scope, *pair), call["kwargs"], traced)
        written = [name for name in node.meta["val"] if name in values]
        copies: dict[Buffer, Buffer] = {}
        for name in written:
            value = values[name]
            if not (isinstance(value, View) and (value.buffer in copies or self._copy_buffer(value.buffer, copies))):
                values[name] = self._copy_tensor(scope, value, traced[name])
        values = rewriting.rename(values, copies)  # as in eager, arguments that share memory see each other's updates

        varying = {name: value for name, value in values.items() if nodes.resources(value)}
        fixed = {**fixed, **{name: value for name, value in values.items() if name not in varying}}
        devices = (value.device for value in tensors.leaves(traced) if isinstance(value, torch.Tensor))
        launcher = TritonKernel(kernel, next(devices, b.target.device), tuple(varying), fixed, written)
        blocks = {name: shapes[0] for name, (_, shapes) in call["tma_descriptor_metadata"].items()}
        args = (tensors.constant(b, launcher), call["grid"], tuple(varying.values()), tuple(map(blocks.get, varying)))
        results = {name: values[name] for name in written}
        mutated = tuple(value.buffer if isinstance(value, View) else value for value in results.values())
        kind, effects = nodes.CallKind.USER_KERNEL, Effect.NONE if mutated else Effect.ORDERED
        b.steps.append(nodes.Call(nodes.PYTHON_CALL, args, {}, None, b.origin, kind, mutates=mutated, effects=effects))
        return results

    def writable(self, views: Any) -> Any:
        """Returns a nest of views in copies of their buffers, for a call to write to, or None if one has no copy."""
        copies: dict[Buffer, Buffer] = {}
        buffers = dict.fromkeys(view.buffer for view in tensors.leaves(views) if view)
        return rewriting.rename(views, copies) if all(self._copy_buffer(held, copies) for held in buffers) else None

    def _copy_buffer(self, buffer: Buffer, copies: dict[Buffer, Buffer]) -> bool:
        """Enters its copy, unless no kernel can make one that holds all its views."""
        b = self.b
        if buffer.device != b.target.device or 0 in buffer.strides or (b.reads_storage and buffer in b.inputs):
            return False
        copy = b.new(buffer.dtype, buffer.shape, buffer.strides).buffer
        if buffer not in self._undefined:
            try:
                with b.region() as steps:
                    b.copy(copy.whole, buffer.whole)
            except Unsupported:
                return False
            b.steps += steps
            self._copies.update(dict.fromkeys(steps, (buffer, copy)))
        copies[buffer], self._originals[copy] = copy, buffer
        return True

    def _copy_tensor(self, scope: SymbolScope, value: View | Opaque, traced: torch.Tensor) -> Any:
        b = self.b
        copy, _ = tensors.receive(b, scope, traced)
        clone = tensors.constant(b, clone_preserve_strides)
        b.steps.append(nodes.Call(nodes.PYTHON_CALL, (clone, value), {}, copy, b.origin))
        return tensors.as_value(copy)

    def scattered(self, node: fx.Node, args: Any) -> View | None:
        """Returns the node's value, if it only puts a view that a kernel has written where that already is."""
        is_scatter = getattr(node.target, "overloadpacket", None) in _SCATTERS
        if not (is_scatter and all(isinstance(arg, View) for arg in args[:2])):
            return None
        base, part = args[:2]
        is_old = self._originals.get(part.buffer) is base.buffer  # only tracing can still reach the old values
        is_shared = base.buffer is part.buffer and node.args[1] in self._parts  # several views of one base were written
        return replace(base, buffer=part.buffer) if is_old or is_shared else None

    def note(self, node: fx.Node, args: Any, result: Any, steps: list[nodes.Step]) -> None:
        """Learns from a node that has been lowered to these steps."""
        op = node.target
        if isinstance(result, View) and result.buffer in self._originals and result.numel != result.buffer.whole.numel:
            sources = node.all_input_nodes
            if any(source in self._parts or extern_calls.name_of(source.target) == LAUNCH for source in sources):
                self._parts.add(node)
        if getattr(op, "overloadpacket", None) in _EMPTY and isinstance(result, View):
            self._undefined.add(result.buffer)
        elif op is aten.copy_.default and len(steps) == 1 and all(isinstance(arg, View) for arg in args[:2]):
            destination, source = args[:2]
            self._undefined.discard(destination.buffer)
            if destination == destination.buffer.whole == replace(source, buffer=destination.buffer):
                self._returns[steps[0]] = source.buffer, destination.buffer

    def without_copies(self, program: nodes.Program) -> nodes.Program:
        if not self._copies or dependence.has_aliases(program) or self.b.options.check_numerics:
            return program
        uses, results = dependence.uses(program.steps), nodes.resources(program.outputs)
        names: dict[Buffer, Buffer] = {}
        dropped: set[nodes.Step] = set()

        def merge(copy: Buffer, original: Buffer) -> None:
            root = names.get(original, original)
            names.update({old: root for old, new in names.items() if new is copy} | {copy: root})

        def copies_in(region: nodes.Region) -> list[tuple[nodes.Step, Buffer, Buffer, int]]:
            """Lists the copies, each with how many uses of its original do not come before it in this region."""
            seen: Counter[nodes.Resource] = Counter()
            found = []
            for step in region:
                seen.update(dependence.uses((step,)))
                if step in self._copies:
                    original, copy = self._copies[step]
                    found.append((step, original, copy, uses[original] - seen[original] + (original in results)))
            return found

        def reuse_intermediates(region: nodes.Region) -> nodes.Region:
            for step, original, copy, later in copies_in(region):
                if not later and original not in program.given:
                    merge(copy, original)
                    dropped.add(step)
            return region

        nodes.map_regions(program.steps, reuse_intermediates)
        returns = {(names.get(source, source), given): step for step, (source, given) in self._returns.items()}
        for step, original, copy, later in copies_in(program.steps):
            is_result = any(names.get(result, result) is copy for result in results if isinstance(result, Buffer))
            if later == 1 and not is_result and (back := returns.get((copy, original))) in program.steps:
                merge(copy, original)
                dropped.update((step, back))
        steps = nodes.map_regions(program.steps, lambda region: tuple(step for step in region if step not in dropped))
        return replace(program, steps=rewriting.rename(steps, names), outputs=rewriting.rename(program.outputs, names))
