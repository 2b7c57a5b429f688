"""Runs the IR directly on CPU tensors: the second oracle, which tells a wrong lowering or pass from a wrong emitter."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from npu_inductor.errors import KernelError, KernelIndexError
from npu_inductor.ir import nodes, sizes
from npu_inductor.ir.buffers import Buffer, Opaque, View
from npu_inductor.ir.contractions import (
    Attention,
    AttentionBackward,
    Contraction,
    Convolution,
    GroupedMatmul,
    Grouping,
    Lambda,
    Matmuls,
    Product,
    QuantisedMatmul,
)
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.scalar_ops import OPS, STORAGE, identity
from npu_inductor.ir.values import Access, Checked, Const, Load, Op, Position, Reduce, Scan, Value, convert
from npu_inductor.plan import expressions
from npu_inductor.plan.steps import WAIT

_REDUCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "add": torch.sum,
    "mul": torch.prod,
    "minimum": torch.amin,
    "maximum": torch.amax,
    "and": torch.all,
    "or": torch.any,
}


def interpret(program: nodes.Program, inputs: Sequence[object]) -> tuple[object, ...]:
    interpreter = Interpreter({**dict(zip(program.inputs, inputs)), **program.constants})
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        interpreter.bind(program.bindings)
        interpreter.run(program.steps)
        return tuple(interpreter.value(program.outputs))


class Interpreter:
    """Runs steps on `state`, which maps each resource to its value."""

    def __init__(self, state: dict[Any, Any]) -> None:
        self.state, self.given = state, frozenset(state)

    def scalar(self, value: sizes.Scalar) -> Any:
        if sizes.is_static(value):
            return value
        scope = {symbol.name: self.state[symbol] for symbol in value.free_symbols}
        return expressions.evaluate(sizes.to_plain(value), scope)

    def layout(self, view: View | Buffer) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return tuple(map(self.scalar, view.shape)), tuple(map(self.scalar, view.strides))

    def tensor(self, buffer: Buffer) -> torch.Tensor:
        """Returns a buffer's tensor, which is allocated on first use, and anew when its size has changed."""
        shape, strides = self.layout(buffer)
        held = self.state.get(buffer)
        if buffer not in self.state or (held is not None and held.shape != shape and buffer not in self.given):
            self.state[buffer] = torch.empty_strided(shape, strides, dtype=buffer.dtype)
        return self.state[buffer]

    def view(self, view: View) -> torch.Tensor:
        base = self.tensor(view.buffer)
        if view == view.buffer.whole:
            return base
        start = base.storage_offset() * base.itemsize // view.dtype.itemsize + self.scalar(view.offset)
        return base.new_empty(0, dtype=view.dtype).set_(base.untyped_storage(), start, *self.layout(view))

    def value(self, argument: object) -> Any:
        if isinstance(argument, View):
            return self.view(argument)
        if isinstance(argument, Opaque):
            return self.state[argument]
        return [self.value(part) for part in argument] if isinstance(argument, tuple | list) else self.scalar(argument)

    def bind(self, bindings: Sequence[nodes.Binding]) -> None:
        for symbol, tensor, source, dim in bindings:
            self.state[symbol] = getattr(self.state[tensor], source)(*(() if source == "storage_offset" else (dim,)))

    def run(self, region: nodes.Region) -> None:
        for step in region:
            match step:
                case Kernel():
                    _Points(self, step).run()
                case nodes.Call():
                    self._call(step)
                case Contraction(library=nodes.Call() as call):
                    self._call(call)
                case Contraction(when=Value() as when) if not _Points(self, Kernel((), 0, (), when=when)).run():
                    pass
                case Matmuls():
                    self.run((*step.parts, step.consumer) if step.consumer else step.parts)
                case QuantisedMatmul():
                    self._quantised(step)
                case GroupedMatmul():
                    self._grouped(step)
                case Product():
                    self._product(step)
                case Attention():
                    self._attention(step)
                case nodes.Assign():
                    value = self.value(step.value)
                    self.state[step.symbol] = value.item() if isinstance(value, torch.Tensor) else value
                case nodes.Assert() if not self.scalar(step.condition):
                    raise KernelError(step.message)
                case nodes.If():
                    self.run(step.regions[not self.value(step.predicate)])
                case nodes.Switch():
                    self.run(step.regions[min(max(int(self.value(step.selector)), 0), len(step.regions) - 1)])
                case nodes.For():
                    for trip in range(self.scalar(step.count)):
                        self.state[step.index] = trip
                        self.run(step.body)
                case nodes.While():
                    self._loop(step)
                case nodes.LoopKernel() if _Points(self, Kernel((), 0, (), when=step.when)).run():
                    self.run((step.loop,))

    def _product(self, step: Product) -> None:
        assert not step.packed
        wide = STORAGE[step.a.dtype][0]
        a, b = self.view(step.a).to(wide), self._applied(step.prologue, self.view(step.b), step.b).to(step.a.dtype)
        if isinstance(step, Convolution):
            result = torch.conv2d(
                a, b.to(wide), None, *self.value((step.stride, step.padding, step.dilation, step.groups))
            )
        else:
            result = a @ b.to(wide).flatten(1, -2)
        self.view(step.out).copy_(self._applied(step.epilogue, result, step.out))
        self.run((step.consumer,) if step.consumer else ())

    def _quantised(self, step: QuantisedMatmul) -> None:
        (bits, signed, shift, bias), words = step.codes, self.view(step.b)
        shifts = _Points(self, Kernel(step.b.shape, step.b.rank, ()))._index(shift)
        sign = signed << bits - 1
        weight = ((words.long() >> shifts & (1 << bits) - 1 ^ sign) - sign + bias).float()
        factors = zip(("sub", "mul", "add"), (step.zero, step.scale, step.offset), step.rounding)
        for name, factor, dtype in factors:
            weight = OPS[name].reference(weight, self.view(factor).float()) if factor else weight
            weight = (weight if dtype.is_floating_point else weight.long()).to(dtype).float()
        matrix = weight.flatten(1 + step.depth_dims).flatten(1, -2)
        self.view(step.out).copy_(self._applied(step.epilogue, self.view(step.a).float() @ matrix, step.out))
        self.run((step.consumer,) if step.consumer else ())

    def _applied(self, function: Lambda | None, argument: torch.Tensor, like: View) -> torch.Tensor:
        if function is None:
            return argument
        layout = (like.shape, sizes.contiguous_strides(like.shape), argument.device)
        source, result = (Buffer("temporary", dtype, *layout) for dtype in (argument.dtype, function.result.dtype))
        self.state[source] = argument.contiguous()
        self.run((function.over(source.whole, result.whole, ()),))
        del self.state[source]
        return self.state.pop(result)

    def _grouped(self, step: GroupedMatmul) -> None:
        a, groups = self.view(step.a).float(), self.view(step.groups).tolist()
        b = self._applied(step.prologue, self.view(step.b), step.b).to(step.a.dtype).float().flatten(1, -2)
        out = self.view(step.out).zero_()
        for group, (begin, end) in enumerate(zip([0, *groups], groups)):
            if step.grouping is Grouping.CHOICES:
                out[group] = a[group] @ b[end]
            elif not begin <= end <= a.shape[1 if step.grouping is Grouping.ROWS else 2]:
                raise KernelError(step.fault.message)
            elif step.grouping is Grouping.ROWS:
                out[0, begin:end] = a[0, begin:end] @ b[group]
            else:
                out[group] = a[0, :, begin:end] @ b[0, begin:end]

    def _attention(self, step: Attention) -> None:
        if isinstance(step, AttentionBackward):
            backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
            given = self.value((step.grad, step.q, step.k, step.v, step.out, step.logsumexp))
            mask = step.mask and self.view(step.mask)
            values = backward(*given, 0.0, step.causal, attn_mask=mask, scale=self.scalar(step.scale))
        else:
            values = self._attend(step)
        for result, value in zip(step.results, values):
            self.view(result).copy_(value)

    def _attend(self, step: Attention) -> tuple[torch.Tensor, torch.Tensor]:
        q, k, v = (self.view(view).float() for view in (step.q, step.k, step.v))
        k, v = (heads.repeat_interleave(q.shape[1] // heads.shape[1], 1) for heads in (k, v))
        self.state[step.scores.buffer] = scores = (q @ k.mT * self.scalar(step.scale)).contiguous()
        self.run((step.score_kernel,) if step.score_kernel else ())
        query, key = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
        if step.causal:
            scores.masked_fill_(key > query, -math.inf)
        if blocks := step.blocks:
            scores.masked_fill_(
                ~self.view(blocks.visible)[:, :, query // blocks.queries, key // blocks.keys], -math.inf
            )
        empty = (scores == -math.inf).all(-1)
        out = scores.softmax(-1).masked_fill(empty[..., None], 0) @ v
        return out, scores.logsumexp(-1).masked_fill(empty, step.empty_logsumexp)

    def _call(self, call: nodes.Call) -> None:
        args, kwargs = self.value(call.args), {name: self.value(value) for name, value in call.kwargs.items()}
        op = args.pop(0) if call.op == nodes.PYTHON_CALL else operator.attrgetter(call.op)(torch.ops)
        returned = op(*args, **kwargs)
        if call.kind is nodes.CallKind.COLLECTIVE:
            for result in returned if isinstance(returned, list) else [returned]:
                operator.attrgetter(WAIT)(torch.ops)(result)
        made: list[Buffer] = []

        def keep(holder: object, result: Any) -> None:
            if isinstance(holder, tuple):
                for pair in zip(holder, result):
                    keep(*pair)
            elif holder is not None:
                self.state[holder] = result
                made.extend([holder] if isinstance(holder, Buffer) else [])

        keep(call.results, returned)
        self.bind(call.bindings)
        for buffer in made:
            result, (shape, strides) = self.state[buffer], self.layout(buffer)
            if result is not None and any(n > 1 and a != b for n, a, b in zip(shape, strides, result.stride())):
                once = tuple(slice(None if stride else 1) for stride in strides)  # a broadcast dim is written once
                self.state[buffer] = result.new_empty_strided(shape, strides)
                self.state[buffer][once].copy_(result[once])

    def _loop(self, loop: nodes.While) -> None:
        def snapshot() -> list[torch.Tensor]:
            return [self.value(view).clone() for view, _ in loop.history]

        trips = []
        self.run(loop.test)
        while self.value(loop.predicate):
            self.run(loop.body)
            trips.append(snapshot())
            self.run(loop.test)
        trips = trips or [snapshot()]
        self.state[loop.trips] = len(trips)
        for position, (_, buffer) in enumerate(loop.history):
            self.state[buffer] = torch.stack([trip[position] for trip in trips]).contiguous()


class _Points:
    """Runs a kernel at all its points at once: each value is a tensor that broadcasts against the domain."""

    def __init__(self, interpreter: Interpreter, kernel: Kernel) -> None:
        self.interpreter, self.kernel = interpreter, kernel
        self.shape = [interpreter.scalar(size) for size in kernel.sizes]
        self.values: dict[Value, torch.Tensor] = {}

    def run(self) -> bool:
        """Returns whether it ran."""
        for buffer in self.kernel.writes:
            self.interpreter.tensor(buffer)
        if 0 in self.shape[: self.kernel.outer]:
            return False
        for value in self.kernel.values:
            self.values[value] = self._evaluate(value)
            if value is self.kernel.when and not self.values[value]:
                return False
        for store in self.kernel.stores:
            self._store(store)
        return True

    def _index(self, index: Index) -> torch.Tensor:
        total = torch.full([1] * len(self.shape), self.interpreter.scalar(index.offset))
        for axis in index.axes:
            steps = torch.arange(self.shape[axis]) * self.interpreter.scalar(index.strides[axis])
            total = total + steps.view([-1 if k == axis else 1 for k in range(len(self.shape))])
        return total

    def _locate(self, access: Access) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Returns the whole storage, the place in it of each point, and where the mask holds."""
        base = self.interpreter.tensor(access.buffer)
        memory = torch.empty(0, dtype=torch.uint8).set_(base.untyped_storage())
        memory = memory[: len(memory) // access.dtype.itemsize * access.dtype.itemsize].view(access.dtype)
        places = self._index(access.index) + base.storage_offset() * base.dtype.itemsize // access.dtype.itemsize
        for value, stride in access.gathers:
            places = places + self.values[value].long() * self.interpreter.scalar(stride)
        places, mask = torch.broadcast_tensors(
            places, torch.tensor(True) if access.mask is None else self.values[access.mask]
        )
        if 0 not in self.shape and (places[mask] < 0).any():
            raise IndexError(f"a negative address in {access.buffer.name}")
        return memory, places, mask

    def _evaluate(self, value: Value) -> torch.Tensor:
        args = [self.values[arg] for arg in value.args]
        if isinstance(value, Const):
            return torch.full(
                [1] * len(self.shape), convert(self.interpreter.scalar(value.value), value.dtype), dtype=value.dtype
            )
        if isinstance(value, Position):
            return self._index(value.index).to(value.dtype)
        if isinstance(value, Load):
            memory, places, mask = self._locate(value.access)
            loaded = torch.zeros(places.shape, dtype=value.dtype)
            loaded[mask] = memory[places[mask]].to(value.dtype)
            return loaded
        if isinstance(value, Checked):
            if not args[1].all():
                raise (KernelIndexError if value.fault.is_index else KernelError)(value.fault.message)
            return args[0]
        if isinstance(value, Reduce | Scan):
            return self._combine(value, args[0].expand(self.shape).flatten(self.kernel.outer))
        assert isinstance(value, Op)
        return OPS[value.name].reference(*args, *([value.dtype] if value.name in ("cast", "bitcast") else []))

    def _combine(self, value: Reduce | Scan, rows: torch.Tensor) -> torch.Tensor:
        start = rows.new_full((*rows.shape[:-1], 1), identity(value.combiner, value.dtype))
        if isinstance(value, Reduce):
            total = _REDUCTIONS[value.combiner](torch.cat([start, rows], -1), -1).to(value.dtype)
            return total.view([*total.shape, *[1] * len(self.kernel.inner_axes)])
        totals = [start]
        for column in rows.split(1, -1):
            totals.append(OPS[value.combiner].reference(totals[-1], column))
        return torch.cat(totals, -1)[..., 1:]

    def _store(self, store: Store) -> None:
        memory, places, mask = self._locate(store.access)
        parts = [places, mask, self.values[store.value]]
        places, mask, values = (
            [part.expand(self.shape) for part in parts] if store.scatters else torch.broadcast_tensors(*parts)
        )
        places, values = places[mask], values[mask]
        if not store.scatters:
            memory[places] = values.to(memory.dtype)
            return
        # In rounds, each of which takes the next of the stores to every place.
        order = places.argsort(stable=True)
        turn = torch.arange(len(order)) - torch.searchsorted(places[order], places[order])
        combine = OPS[store.combiner].reference if store.combiner else lambda old, new: new
        for chosen in (order[turn == number] for number in turn.unique()):
            memory[places[chosen]] = combine(memory[places[chosen]].to(values.dtype), values[chosen]).to(memory.dtype)
