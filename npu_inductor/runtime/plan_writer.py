"""Writes a plan's steps out as one Python function."""

import contextlib
import ctypes
import functools
import math
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from npu_inductor import plan as plans
from npu_inductor.errors import KernelError
from npu_inductor.plan import copies, def_use
from npu_inductor.plan.expressions import identifier, to_python, to_python_tuple
from npu_inductor.runtime import arena, torch_internals
from npu_inductor.runtime.artifact.weights import is_storable
from npu_inductor.runtime.function_writer import Function, FunctionWriter
from npu_inductor.runtime.host import huge_pages, native, recycling, toolchain


class LoadedPlan:
    """Holds a plan with its constants, and its library or its launcher."""

    def __init__(
        self, plan: plans.Plan, constants: Mapping[str, torch.Tensor], library: ctypes.CDLL | None = None
    ) -> None:
        self.plan, self.constants = plan, dict(constants)
        self.library = library
        if plan.units and library is None:
            self.library = native.load(toolchain.build(plan.sources, plan.isa))
        self.launcher = None
        if plan.is_native:
            huge_pages.collapse(value for value in self.constants.values() if is_storable(value))
        else:
            from npu_inductor.runtime.triton.launcher import Launcher  # it imports triton, which is optional

            self.launcher = Launcher(plan)

    @property
    def on_device(self) -> bool:
        return self.launcher is not None and self.plan.device != "cpu"


def _may_reach(tensor: plans.Tensor, nbytes: int) -> bool:
    elements = math.prod(size if isinstance(size, int) else math.inf for size in tensor.shape)
    return elements * getattr(torch, tensor.dtype).itemsize >= nbytes


def _targets(results: plans.Tensor | plans.Variable | tuple[Any, ...] | None) -> str:
    if isinstance(results, tuple):
        return f"[{', '.join(map(_targets, results))}]"
    return identifier(results.name) if results else "_"


class PlanWriter(FunctionWriter):
    """Writes one function, in which variables keep the plan's names."""

    def __init__(self, loaded: LoadedPlan) -> None:
        super().__init__("<npu_inductor plan>", loaded.constants)
        self.loaded, self.plan, self.launcher, self.on_device = loaded, loaded.plan, loaded.launcher, loaded.on_device
        self._views: dict[str, str] = {}  # the variable that holds the place in the arena of each tensor that has one

    def program(self, boxed: bool) -> Function:
        names = [identifier(given.name) if given else f"_{k}" for k, given in enumerate(self.plan.inputs)]
        if boxed:
            self.line(f"[{', '.join(names)}] = args")
            self.line("args.clear()")
        with self.entered():
            self.body()
            self.line(f"results = {self.outputs()}")
        self.line("return results")
        return self.finish(["args"] if boxed else names)

    def outputs(self) -> str:
        """Spells the results. A view of what the caller can reach in another way is an alias of that."""
        named = (*self.plan.inputs, *self.plan.outputs)
        reachable = Counter(
            value.name for value in named if isinstance(value, plans.Tensor | plans.Variable | plans.Strided)
        )

        def output(value: object) -> str:
            if isinstance(value, plans.Strided) and reachable[value.name] > 1:
                return self._view(value, torch_internals.alias)
            return self.argument(value)

        return f"({''.join(f'{output(value)}, ' for value in self.plan.outputs)})"

    def body(self) -> None:
        self.with_arena(self.plan.steps)

    def with_arena(self, steps: plans.Region) -> None:
        """Writes steps whose intermediates share one allocation on the device."""
        planned = arena.plan_arena(steps, self.plan) if self.on_device else None
        if planned is None:
            return self.steps(steps)
        self.steps(steps[: planned.first])
        self._tensor(plans.Tensor("arena", "uint8", (planned.nbytes,), (1,), self.plan.device))
        bases = {place.dtype: identifier(f"arena_{place.dtype}") for place in planned.places.values()}
        for dtype, base in bases.items():
            self.line(f"{base} = arena.view({self.dtype(dtype)})")
        views = {place: f"arena{k}" for k, place in enumerate(dict.fromkeys(planned.places.values()))}
        carve = self.hold(torch_internals.fastest_view(torch.device(self.plan.device)))
        for (dtype, shape, strides, offset), view in views.items():
            self.line(
                f"{view} = {carve}({bases[dtype]}, {to_python_tuple(shape)}, {to_python_tuple(strides)}, {offset})"
            )
        self._views = {name: views[place] for name, place in planned.places.items()}
        self.steps(steps[planned.first : planned.last + 1])
        self.step(plans.Free(("arena", *bases.values(), *views.values())))
        self._views = {}
        self.steps(steps[planned.last + 1 :])

    def guarded(self) -> contextlib.AbstractContextManager[None]:
        """Opens the block in which torch's ops are called."""
        guards = map(self.hold, (torch_internals.below_autograd, torch_internals.without_autocast))
        return self.block(f"with {', '.join(f'{guard}()' for guard in guards)}:")

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Writes what stands around a call: it reads sizes, converts storage formats, and raises faults."""
        plan = self.plan
        self.bind(plan.bindings)
        prepared = [given.name for given in plan.inputs if isinstance(given, plans.Tensor) and self._has_formats(given)]
        restored = [identifier(name) for name in plan.mutated if name in prepared]
        with contextlib.ExitStack() as stack:
            if self.calls_torch():
                stack.enter_context(self.guarded())
            if self.on_device:
                if plan.checks:
                    self.line(f"{self.hold(self.launcher)}.faults.report(False)")
                for name in restored:
                    self.line(f"{name}_given = {name}")
                if listed := "".join(f"{identifier(name)}, " for name in prepared):
                    self.line(f"[{listed}] = {self.hold(self.launcher)}.prepare_all({listed})")
            yield
            for name in restored if self.on_device else ():
                self.line(f"if {name} is not {name}_given: {self.hold(self.launcher)}.restore({name}_given, {name})")
            self.check(wait=False)

    def calls_torch(self) -> bool:
        if self.launcher and (not self.on_device or self.launcher.has_formats(self.plan.device)):
            return True
        return any(isinstance(step, plans.Call | plans.While) for step in plans.all_steps(self.plan.steps))

    def _has_formats(self, tensor: plans.Tensor) -> bool:
        return self.launcher is not None and self.launcher.has_formats(tensor.device)

    def check(self, wait: bool) -> None:
        if self.launcher and self.plan.checks:
            self.line(f"{self.hold(self.launcher)}.check({wait})")

    def bind(self, bindings: Iterable[plans.Binding]) -> None:
        for binding in bindings:
            dim = "" if binding.source == "storage_offset" else int(binding.dim)
            self.line(
                f"{identifier(binding.symbol)} = {identifier(binding.tensor)}.{identifier(binding.source)}({dim})"
            )

    def dtype(self, name: str) -> str:
        return self.hold(torch_internals.literal("dtype", name))

    def layout(self, tensor: plans.Tensor) -> str:
        return f"{to_python_tuple(tensor.shape)}, {to_python_tuple(tensor.strides)}, {self.dtype(tensor.dtype)}"

    def argument(self, value: object) -> str:
        if isinstance(value, plans.Variable):
            return identifier(value.name)
        if isinstance(value, plans.Strided):
            return self._view(value, torch_internals.strided)
        if isinstance(value, plans.Computed):
            return to_python(value.expr)
        if isinstance(value, plans.Literal):
            return self.hold(torch_internals.literal(value.kind, value.text))
        if isinstance(value, tuple):
            return f"[{', '.join(map(self.argument, value))}]"
        return to_python(value) if isinstance(value, int | float) else repr(value)

    def _view(self, value: plans.Strided, maker: Callable[..., torch.Tensor]) -> str:
        layout = f"{to_python_tuple(value.shape)}, {to_python_tuple(value.strides)}, {to_python(value.offset)}"
        view = f"{identifier(value.name)}, {layout}"
        if value.dtype:
            return f"{self.hold(torch_internals.bit_cast)}({view}, {self.dtype(value.dtype)})"
        return f"{self.hold(maker)}({view})"

    def scalar(self, value: plans.Operand, into: str) -> None:
        """Evaluates a host scalar, or waits for a tensor's one element."""
        if isinstance(value, plans.Computed):
            self.line(f"{into} = {self.argument(value)}")
        elif self.launcher and self.plan.checks:
            self.line(f"{into} = {self.hold(self.launcher)}.read({self.argument(value)})")
        else:
            self.line(f"{into} = {self.argument(value)}.item()")

    def is_on_device(self, value: object) -> bool:
        return isinstance(value, plans.Variable | plans.Strided) and value.name not in self._on_cpu

    @functools.cached_property
    def _on_cpu(self) -> set[str]:
        tensors = [*self.plan.inputs, *def_use.layouts(self.plan.steps).values()]
        names = {tensor.name for tensor in tensors if isinstance(tensor, plans.Tensor) and tensor.device == "cpu"}
        return names | {name for name, value in self.loaded.constants.items() if getattr(value, "is_cpu", False)}

    def steps(self, steps: Iterable[plans.Step]) -> None:
        for step in steps:
            self.step(step)

    def step(self, step: plans.Step) -> None:
        match step:
            case plans.Tensor():
                self._tensor(step)
            case plans.Free():
                self.line(f"{' = '.join(map(identifier, step.names))} = None")
            case plans.Native():
                self._native(step)
            case plans.Launch():
                assert self.launcher
                self.line(f"{self.hold(self.launcher.bind(step))}.launch({', '.join(map(self.argument, step.args))})")
            case plans.Call():
                self._call(step)
            case plans.Assign():
                self.scalar(step.value, identifier(step.symbol))
            case plans.Assert():
                self.line(f"if not {to_python(step.condition)}: raise {self.hold(KernelError)}({step.message!r})")
            case plans.If():
                self._if(step)
            case plans.While():
                self._while(step)
            case plans.For():
                with self.counting(step):
                    self.steps(step.body)
            case _:
                raise TypeError(f"{step!r} is not a step")

    def _tensor(self, step: plans.Tensor) -> None:
        if step.name in self._views:
            made = self._views[step.name]
        elif self.launcher and self.on_device and step.device == self.plan.device:
            made = f"{self.hold(self.launcher.allocate)}({self.layout(step)})"
        elif step.device != "cpu":
            sizes = f"{to_python_tuple(step.shape)}, {to_python_tuple(step.strides)}"
            device = self.hold(torch.device(step.device))
            made = f"{self.hold(torch.empty_strided)}({sizes}, dtype={self.dtype(step.dtype)}, device={device})"
        elif step.name in self._recycled:
            nbytes = " * ".join(map(to_python, (getattr(torch, step.dtype).itemsize, *step.shape)))
            made = f"{self.hold(recycling.result)}({self.layout(step)}, {nbytes})"
        else:
            made = f"{self.hold(torch_internals.empty_on_cpu)}({self.layout(step)})"
            if _may_reach(step, huge_pages.LEAST_BYTES):
                made = f"{self.hold(huge_pages.advise)}({made})"
        self.line(f"{identifier(step.name)} = {made}")

    @functools.cached_property
    def _recycled(self) -> set[str]:
        """Finds the large results, if they are few."""
        made = [step for step in plans.all_steps(self.plan.steps) if isinstance(step, plans.Tensor)]
        returned = set(def_use.variables_in(self.plan.outputs))
        large = [step for step in made if step.name in returned and _may_reach(step, recycling.LEAST_BYTES)]
        return {step.name for step in large} if len(large) <= recycling.MOST_RESULTS else set()

    def _native(self, step: plans.Native) -> None:
        assert self.loaded.library
        constants = self.loaded.constants
        pointers = [
            str(constants[name].data_ptr()) if name in constants else f"{identifier(name)}.data_ptr()"
            for name in step.tensors
        ]
        profiled = f"({1 << 32} if {self.hold(torch_internals.is_profiling)}() else 0)"
        args = [str(native.services_address()), f"{self.hold(torch.get_num_threads)}() + {profiled}", *pointers]
        args += map(to_python, step.integers)
        pack = struct.Struct(f"{len(args)}q{len(step.floats)}d").pack
        region = self.hold(self.loaded.library[step.function])  # it releases the GIL, and returns a fault code
        call = f"{region}({self.hold(pack)}({', '.join([*args, *map(to_python, step.floats)])}))"
        self.line(f"if fault := {call}: {self.hold(native.raise_fault)}(fault, {self.hold(self.plan.checks)})")

    def uploads(self, step: plans.Call) -> bool:
        return self.on_device and step.op == "aten._to_copy.default" and not self.is_on_device(step.args[0])

    def _call(self, step: plans.Call) -> None:
        if isinstance(step.results, plans.Tensor) and step.results.name in self._views:
            self._tensor(step.results)
            step = copies.with_out(step)
        op = self.hold(torch_internals.upload if self.uploads(step) else torch_internals.find_op(step.op))
        args = [*map(self.argument, step.args)]
        if step.kwargs:
            args.append(f"**{{{', '.join(f'{key!r}: {self.argument(value)}' for key, value in step.kwargs.items())}}}")
        call = f"{op}({', '.join(args)})"
        self.line(f"{_targets(step.results)} = {call}" if step.results else call)
        self.bind(step.bindings)
        for tensor in def_use.layouts([step]).values():
            name, layout = tensor.name, self.layout(tensor)
            if self._has_formats(tensor):
                self.line(f"if {name} is not None: {name} = {self.hold(self.launcher)}.prepare({name})")
            if "complex" in tensor.dtype:  # tracing does not always know which results are conjugated lazily
                self.line(f"if {name} is not None: {name} = {name}.resolve_conj()")
            # A gradient that was not asked for is None.
            differs = f"{name} is not None and ({name}.shape, {name}.stride(), {name}.dtype) != ({layout})"
            self.line(f"if {differs}: {name} = {self.hold(torch_internals.restride)}({name}, {layout}, {step.op!r})")
        if step.bindings or step.by_cpu:
            self.check(wait=True)

    def _if(self, step: plans.If) -> None:
        self.scalar(step.predicate, "taken")
        with self.block("if taken:"):
            self.steps(step.then)
        with self.block("else:"):
            self.steps(step.otherwise)

    def counting(self, step: plans.For) -> contextlib.AbstractContextManager[None]:
        return self.block(f"for {identifier(step.index)} in {self.hold(range)}({to_python(step.count)}):")

    def _while(self, step: plans.While) -> None:
        self.steps(step.test)
        self._trips(step)

    def _trips(self, step: plans.While) -> None:
        history = identifier(f"{step.trips}_history")
        snapshot = f"[{', '.join(f'{self.argument(view)}.clone()' for view, _ in step.history)}]"
        if step.trips:
            self.line(f"{history} = []")
        with self.block("while True:"):
            self.scalar(step.predicate, "taken")
            self.line("if not taken: break")
            self.steps(step.body + step.test)  # together, so that they can be one device graph
            if step.trips:
                self.line(f"{history}.append({snapshot})")
        if step.trips:
            self.line(f"{history} = {history} or [{snapshot}]")
            self.line(f"{identifier(step.trips)} = len({history})")
            for k, (_, stacked) in enumerate(step.history):
                trips = f"[trip[{k}] for trip in {history}]"
                self.line(f"{identifier(stacked.name)} = {self.hold(torch.stack)}({trips}).contiguous()")
            self.line(f"{history} = None")
