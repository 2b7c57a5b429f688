"""Launches a plan's Triton kernels: on an Ascend device, on a GPU, or in the interpreter for CPU tensors."""

import contextlib
import functools
import hashlib
import itertools
import json
import math
import operator
import os
import statistics
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from npu_inductor import plan as plans
from npu_inductor.cache import store
from npu_inductor.errors import BufferOverflow, InternalError, ToolchainError
from npu_inductor.plan.triton_abi import FAULT, smaller_tiles
from npu_inductor.runtime import profiling, torch_internals
from npu_inductor.runtime.function_writer import Function, FunctionWriter
from npu_inductor.runtime.triton.compiler import Runner
from npu_inductor.runtime.triton.drivers import driver_for
from npu_inductor.runtime.triton.faults import Faults

_TIMED_LAUNCHES = 10
_FILLER_BYTES = 128 << 20  # a device takes longer to write these than the host does to launch a kernel
_LEAST_GAIN = 1.02  # over the first tile; less may be noise, and the choice is kept for good
_PROGRAMS_WORTH_TIMING = 4096  # these fill any device
_RANKINGS = 64  # that a launch remembers, each for one set of sizes

# The storages that are known to have a plain format, by identity. A cast to a blocked format makes a new storage.
_plain: dict[int, "weakref.ref[torch.UntypedStorage]"] = {}


class _Built(NamedTuple):
    run: Runner
    constants: Mapping[str, int]


def _converted(kind: str, name: str) -> str:
    """Spells an argument as a parameter of this type takes it."""
    if kind in ("i32", "i64"):
        half = 1 << (int(kind[1:]) - 1)
        return f"(int({name}) + {half}) % {2 * half} - {half}"
    return name if kind.startswith("*") else f"float({name})"


def _is_the_kernels_fault(error: BaseException | None) -> bool:
    """Returns whether Triton, or Python on its behalf, refused the generated code."""
    if isinstance(error, ToolchainError):
        return _is_the_kernels_fault(error.__cause__)
    kind = type(error)
    return issubclass(kind, InternalError | SyntaxError | NameError) or kind.__module__.startswith("triton.")


def _without_repro(error: InternalError) -> None:
    error.no_repro = "the plan came from an artifact or the cache. NPU_INDUCTOR_PLAN_CACHE=0 compiles it anew."


class _Kernel:
    """One kernel, compiled at its first launch. Then `launch` is a function that was written for its tile."""

    def __init__(self, spec: plans.Kernel, launcher: "Launcher") -> None:
        self.spec, self.launcher = spec, launcher
        self.checks = FAULT in spec.signature
        self.positions = {name: position for position, name in enumerate(spec.signature)}
        self.built: _Built | None = None
        self.replaced: object = None  # by tuning; a device graph may still launch it
        self.overflow: BufferOverflow | None = None
        self.untuned = bool(spec.candidates)
        self.has_fixed_grid = not any(isinstance(size, str) for size, _ in spec.grid)
        self.launch: Function = self._write_and_launch

    def __call__(self, *args: object) -> None:
        self.launch(*args)

    def _write_and_launch(self, *args: object) -> None:
        self.launch = self._write()
        self.launch(*args)

    def _write(self) -> Function:
        """Writes the launch, which leaves to `_launch` the calls that must build, tune or be profiled."""
        spec, writer = self.spec, FunctionWriter(f"<launch of {self.spec.name}>", {})
        names = [f"a{position}" for position in range(len(spec.signature) - self.checks)]
        args = [_converted(kind, name) for kind, name in zip(spec.signature.values(), names)]
        constants = self.built.constants if self.built else spec.constants
        fixed, factors = 1, []
        for size, tile in spec.grid:
            step = int(constants[tile] if isinstance(tile, str) else tile)
            if isinstance(size, str):
                factors.append(f"-(-max({names[self.positions[size]]}, 0) // {step})")
            else:
                fixed *= -(-size // step)
        most = int(spec.max_programs)
        writer.line(
            f"programs = {f'min({fixed} * ' + ' * '.join(factors) + f', {most})' if factors else min(fixed, most)}"
        )
        writer.line("if not programs: return")
        args += [f"{writer.hold(self.launcher.faults.word)}()"] if self.checks else []
        writer.line(f"args = ({''.join(f'{argument}, ' for argument in args)})")
        with writer.block("try:"):
            if self.built:
                usual = f"not {writer.hold(torch_internals.is_profiling)}()"
                if self.untuned and self.launcher.tunes:
                    usual += f" and programs < {self._programs_worth_timing}"
                writer.line(f"if {usual}: return {writer.hold(self.built.run)}(programs, args)")
            writer.line(f"{writer.hold(self._launch)}(args)")
        with writer.block("except Exception as error:"):
            writer.line(f"{writer.hold(self._fail)}(error)")
        return writer.finish(names)

    def _fail(self, error: Exception) -> NoReturn:
        if isinstance(error, BufferOverflow) or not _is_the_kernels_fault(error):  # another form may not overflow
            raise error
        ops, location = ", ".join(dict.fromkeys(self.spec.ops)), next(iter(self.spec.locations), "")
        what = error.args[0] if isinstance(error, InternalError) else error
        failure = InternalError(f"{self.spec.name} failed: {what}", "triton", ops, location)
        self.launcher.on_failure(failure)
        raise failure from error

    def _launch(self, args: Sequence[object]) -> None:
        with profiling.span(self.spec.name) if torch_internals.is_profiling() else contextlib.nullcontext():
            if self.built is None:
                self.built, self.launch = self._build(), self._write_and_launch
            is_worth_timing = self._programs(self.built.constants, args) >= self._programs_worth_timing
            if self.untuned and self.launcher.tunes and is_worth_timing and not self.launcher.is_capturing():
                self.replaced = self.built
                self.untuned, self.built, self.launch = False, self._tune(self.built, args), self._write_and_launch
            self.built.run(self._programs(self.built.constants, args), args)

    @property
    def _programs_worth_timing(self) -> int:
        """Leaves out small calls, which would favour a small tile that all later calls must then use."""
        return 0 if self.has_fixed_grid else min(self.spec.max_programs, _PROGRAMS_WORTH_TIMING)

    def _programs(self, constants: Mapping[str, int], args: Sequence[Any]) -> int:
        tiles = 1
        for size, tile in self.spec.grid:
            length = args[self.positions[size]] if isinstance(size, str) else size
            tiles *= -(-max(length, 0) // (constants[tile] if isinstance(tile, str) else tile))
        return min(tiles, self.spec.max_programs)

    def _build(self) -> _Built:
        if self.overflow is None:
            for constants in (self.spec.constants, *smaller_tiles(self.spec.constants)):
                try:
                    return _Built(self.launcher.build(self.spec, constants), constants)
                except BufferOverflow as error:
                    overflow = error
            self.overflow = overflow
        raise self.overflow

    def _tune(self, first: _Built, args: Sequence[object]) -> _Built:
        """Returns the fastest of a few tiles on these arguments. The choice is cached for each model of device."""
        spec, launcher = self.spec, self.launcher
        identity = repr((launcher.device_name(), spec.source, spec.signature, spec.constants))
        key = hashlib.sha256(identity.encode()).hexdigest()[:32]
        # If the first tile had to shrink, then larger ones do not fit either.
        elements = math.inf if first.constants == spec.constants else math.prod(first.constants.values())
        candidates = [first.constants, *(tile for tile in spec.candidates if math.prod(tile.values()) < elements)]
        if (cached := store.read("tiles", key)) and (chosen := json.loads(cached)) in candidates:
            candidates = [chosen]
        built = []
        for constants in candidates:
            with contextlib.suppress(BufferOverflow):
                is_first = constants == first.constants
                built.append(first if is_first else _Built(launcher.build(spec, constants), constants))
        if len(built) < 2:
            return built[0] if built else first

        def time(one: _Built) -> float:
            launch = functools.partial(one.run, self._programs(one.constants, args), args)
            return launcher.time(launch) * (1 if one is first else _LEAST_GAIN)

        best = min(built, key=time)
        store.write("tiles", key, json.dumps(best.constants).encode())
        return best


class _Choice:
    """Launches the best of several kernels that serves. Its arguments are as `Launch.args` describes."""

    def __init__(self, kernels: Sequence[_Kernel]) -> None:
        ends = list(itertools.accumulate(1 + len(kernel.spec.signature) - kernel.checks for kernel in kernels))
        starts = [0, *ends[:-1]]
        self._variants = [(kernel, slice(start + 1, end)) for kernel, start, end in zip(kernels, starts, ends)]
        self._merits = operator.itemgetter(*starts)
        self._ranked = functools.lru_cache(_RANKINGS)(self._rank)

    def __call__(self, *args: object) -> None:
        self.launch(*args)

    def launch(self, *args: object) -> None:
        failure: Exception | None = None
        for kernel, arguments in self._ranked(self._merits(args), torch.are_deterministic_algorithms_enabled()):
            try:
                return kernel.launch(*args[arguments])
            except BufferOverflow as error:
                failure = error
        raise failure or ToolchainError(f"No form of {self._variants[0][0].spec.name} suits these sizes.")

    def _rank(self, merits: Sequence[float], must_repeat: bool) -> list[tuple[_Kernel, slice]]:
        # A variant gives up repeatability only to be faster than all that keep it.
        ranked = sorted(zip(merits, self._variants), key=lambda pair: (pair[1][0].spec.repeatable, -pair[0]))
        return [variant for merit, variant in ranked if merit and (variant[0].spec.repeatable or not must_repeat)]


class Launcher:
    def __init__(self, plan: plans.Plan) -> None:
        self.plan, self.device = plan, torch.device(plan.device)
        self._driver = driver_for(self.device)
        self._module = torch.get_device_module(self.device)
        self.tunes = self._driver.is_timed and os.environ.get("NPU_INDUCTOR_AUTOTUNE") != "0"
        self.on_failure: Callable[[InternalError], None] = _without_repro
        self._kernels = {spec.name: _Kernel(spec, self) for spec in plan.kernels + plan.alternatives}
        self._faults = Faults(plan.checks, self.device, self.is_capturing) if plan.checks else None

    @property
    def faults(self) -> Faults:
        assert self._faults is not None
        return self._faults

    @functools.cached_property
    def allocate(self) -> Callable[..., torch.Tensor]:
        """Returns the function that makes a tensor on the device from a shape, strides and a dtype."""
        return self._driver.allocator(self.device)

    def bind(self, step: plans.Launch) -> _Kernel | _Choice:
        """Returns what does the launch, given the step's evaluated arguments."""
        kernels = [self._kernels[name] for name in (step.kernel, *step.alternatives)]
        return _Choice(kernels) if step.alternatives else kernels[0]

    def has_formats(self, device: str) -> bool:
        """Returns whether a tensor on this device may be stored in blocks, which kernels cannot read."""
        return self._driver.to_plain is not None and device.startswith(self.device.type)

    def prepare(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the tensor in a storage format that kernels can read."""
        to_plain = self._driver.to_plain
        return to_plain(tensor) if to_plain and tensor.device.type == self.device.type else tensor

    def prepare_all(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        """Prepares a call's inputs, with no Python work for those whose storage an earlier call has looked at."""
        keys = list(map(id, map(torch.Tensor.untyped_storage, tensors)))
        if all(map(_plain.__contains__, keys)):
            return tensors
        prepared = list(tensors)
        for k in itertools.compress(range(len(keys)), map(operator.not_, map(_plain.__contains__, keys))):
            prepared[k] = self.prepare(tensors[k])
            if prepared[k] is tensors[k]:
                _plain[keys[k]] = weakref.ref(tensors[k].untyped_storage(), functools.partial(_plain.pop, keys[k]))
        return prepared

    def restore(self, original: torch.Tensor, prepared: torch.Tensor) -> None:
        """Gives a mutated input its result, in its own format."""
        with torch_internals.below_autograd():
            original.detach().copy_(prepared)

    def check(self, wait: bool) -> None:
        """Raises what a kernel has reported. Without `wait` it never waits for a device, so it may be a call late."""
        if self._faults is not None:
            self._faults.check(wait)

    def read(self, tensor: torch.Tensor) -> float:
        """Reads a tensor's one element. The same wait brings what kernels have reported."""
        self.faults.fetch(wait=False)
        value = tensor.item()
        self.faults.report(waited=tensor.device == self.device)
        return value

    def build(self, spec: plans.Kernel, constants: Mapping[str, int]) -> Runner:
        return self._driver.build(self.plan, spec, constants)

    def is_capturing(self) -> bool:
        if (module := self._module) is torch.cpu:
            return False
        if self.device.index in (None, module.current_device()):
            return module.is_current_stream_capturing()
        with module.device(self.device):
            return module.is_current_stream_capturing()

    def device_name(self) -> str:
        return self._module.get_device_name(self.device)

    def time(self, launch: Callable[[], None]) -> float:
        """Returns the median of the milliseconds that a launch takes on the device, after a first.

        Each is queued behind a large write. Without that a short kernel's time would be the host's, and its operands
        would all be in the cache.
        """
        module = self._module
        with module.device(self.device):
            launch()
            try:
                filler = torch.empty(_FILLER_BYTES // 4, dtype=torch.int32, device=self.device)
            except torch.OutOfMemoryError:
                filler = torch.empty(0, device=self.device)
            spans = [[module.Event(enable_timing=True) for _ in range(2)] for _ in range(_TIMED_LAUNCHES)]
            for start, end in spans:
                filler.zero_()
                start.record()
                launch()
                end.record()
            end.synchronize()
            return statistics.median(start.elapsed_time(end) for start, end in spans)
