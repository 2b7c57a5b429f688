"""Turns each `Dispatch` and each `Templated` contraction into Triton source and the plan's steps that launch it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from npu_inductor import plan
from npu_inductor.codegen.emitter import Emitter
from npu_inductor.codegen.plan_builder import layout
from npu_inductor.codegen.triton import tuning
from npu_inductor.codegen.triton.bundles import BundleWriter
from npu_inductor.codegen.triton.contractions.fragments import Fragments, SharedScope
from npu_inductor.codegen.triton.contractions.template import Templated
from npu_inductor.codegen.triton.expressions import ExpressionWriter
from npu_inductor.codegen.triton.loop_kernels.one_program import LoopWriter
from npu_inductor.codegen.triton.loop_kernels.parts import TripScope, writer_in_loop
from npu_inductor.codegen.triton.loop_kernels.recurrence import TRIP, RecurrenceSchedule, as_carried
from npu_inductor.codegen.triton.loop_kernels.selection import tiled
from npu_inductor.codegen.triton.loops import LoopSchedule
from npu_inductor.codegen.triton.passes.bundles import Bundle
from npu_inductor.codegen.triton.passes.variants import Dispatch, KernelVariant
from npu_inductor.codegen.triton.scope import Scope
from npu_inductor.ir import sizes as sz
from npu_inductor.ir.buffers import Buffer
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.nodes import For, LoopKernel
from npu_inductor.ir.steps import Region, Step, buffers_in
from npu_inductor.passes.extents import all_of
from npu_inductor.plan.triton_abi import WARPS
from npu_inductor.targets.base import Target
from npu_inductor.targets.triton import TritonTarget

# Longer than any estimated time, so that a variant with an estimate has more merit than one with plain True.
_NEVER = 1e30


class _Form(NamedTuple):
    """Holds one of the kernels that a launch chooses among."""

    name: str
    merit: plan.Computed
    arguments: list[plan.Variable | plan.Computed]


class TritonEmitter(Emitter):
    def __init__(self, target: Target, autotune: bool = False) -> None:
        super().__init__()
        assert isinstance(target, TritonTarget)
        self.target, self.autotune = target, autotune

    def takes(self, step: Step) -> bool:
        # The passes leave only kernels that store nothing.
        return isinstance(step, Dispatch | Bundle | Templated | LoopKernel | Kernel)

    def emit(self, steps: Region, private: frozenset[Buffer]) -> list[plan.Step]:
        emitted: list[plan.Step] = []
        for step in steps:
            if isinstance(step, Dispatch):
                emitted += self._dispatch(step)
            elif isinstance(step, Bundle):
                emitted.append(self._bundle(step))
            elif isinstance(step, Templated):
                emitted.append(self._contraction(step))
            elif isinstance(step, LoopKernel):
                emitted.append(self._loop(step))
        own = buffers_in(private)  # the state of a loop, and what an assertion stores
        return [*map(layout, own), *emitted, *(plan.Free((buffer.name,)) for buffer in own)]

    def finish(self) -> dict[str, object]:
        usual = {name for names in self.names.values() for name in names}
        return super().finish() | {
            "kernels": tuple(kernel for kernel in self.kernels if kernel.name in usual),
            "alternatives": tuple(kernel for kernel in self.kernels if kernel.name not in usual),
            "soc": self.target.soc,
            "cann": self.target.cann,
        }

    def _dispatch(self, step: Dispatch) -> tuple[plan.Step, ...]:
        """Returns a chain of host branches with one split in each."""
        chain: tuple[plan.Step, ...] = ()
        for split in reversed(step.splits):
            launches = [_launch([*map(self._write, variants)]) for variants in split.launches]
            if sz.hint(split.wanted):  # the first that is wanted at the example's sizes comes last
                self.names[step] = [launch.kernel for launch in launches]
            freed = [plan.Free(tuple(buffer.name for buffer in split.scratch))] if split.scratch else []
            own: tuple[plan.Step, ...] = (*map(layout, split.scratch), *launches, *freed)
            chain = (plan.If(plan.Computed(sz.to_plain(split.wanted)), own, chain),) if chain else own
        return chain

    def _bundle(self, step: Bundle) -> plan.Step:
        writer = BundleWriter(step, self.target, self.fault_code)
        name = self.register(
            step,
            writer.render(),
            "#",
            signature=writer.signature,
            constants=writer.constants,
            grid=((writer.programs, 1),),
            max_programs=writer.programs,
            buffer_bytes=writer.buffer_bytes,
            bytes_moved=writer.bytes_moved,
        )
        self.names[step], launch = [name], plan.Launch(name, tuple(writer.arguments))
        if step.serves is True:
            return launch
        apart = tuple(made for member in step.members for made in self._dispatch(member.dispatch))
        for member in step.members:
            del self.names[member.dispatch]
        return plan.If(plan.Computed(sz.to_plain(step.serves)), (launch,), apart)

    def _loop(self, step: LoopKernel) -> plan.Launch:
        variants = tiled(step, self.target)
        if step.on_one_core:
            # Should the first variants not serve, or not fit, then the last do.
            ends = ({kernel: own[end] for kernel, own in variants.items()} for end in (0, -1))
            forms = [self._on_one_core(step, chosen) for chosen in ends]
        else:
            forms = [self._recurrence(step, variant) for own in variants.values() for variant in own]
        self.names[step] = [forms[0].name]
        return _launch([*{form.name: form for form in forms}.values()])

    def _on_one_core(self, step: LoopKernel, variants: Mapping[Step, KernelVariant]) -> _Form:
        writer = LoopWriter(step, variants, self.target, self.fault_code, follows_checks=bool(self.faults))
        name = self.register(
            step,
            writer.render(),
            "#",
            signature=writer.signature,
            constants=writer.constants,
            grid=((1, 1),),
            max_programs=1,
            buffer_bytes=writer.buffer_bytes,
            bytes_moved=writer.bytes_moved,
        )
        serves = all_of(one.serves for one in variants.values())
        return _Form(name, plan.Computed(sz.to_plain(serves)), writer.arguments)

    def _recurrence(self, step: LoopKernel, variant: KernelVariant) -> _Form:
        assert isinstance(step.loop, For)
        scope = TripScope(as_carried(variant, step.when), self.target, {step.loop.index: TRIP})
        loops = RecurrenceSchedule(writer_in_loop(scope, self.fault_code, step.writes), step.loop)
        grid, text = loops.grid(), loops.render()
        name = self.register(
            step,
            text,
            "#",
            signature=scope.signature,
            constants=scope.constants,
            grid=grid,
            max_programs=tuning.max_programs(scope.kernel, self.target),
            tile=tuple(scope.tiling.extents.values()),
            buffer_bytes=scope.tiling.buffer_bytes,
            bytes_moved=loops.bytes_moved(),
        )
        return _Form(name, _merit(variant), scope.arguments)

    def _contraction(self, step: Templated) -> plan.Launch:
        forms = []
        # Timing runs a kernel many times, which only one that overwrites its results can bear.
        may_be_timed = step.when is None and step.reads.isdisjoint(step.writes)
        for kernels, index_type, (constants, candidates, serves) in step.variants:
            scope = SharedScope(kernels, constants, self.target, index_type)
            text, grid = step.template.render(kernels, Fragments(scope, self.fault_code))
            name = self.register(
                step.source,
                text,
                "#",
                signature=scope.signature,
                constants=constants,
                grid=grid,
                max_programs=self.target.matrix_unit.max_programs,
                tile=tuple(extent for name, extent in constants.items() if name != WARPS),
                candidates=candidates if may_be_timed else (),
                bytes_moved=step.bytes_moved,
            )
            forms.append(_Form(name, plan.Computed(sz.to_plain(serves)), scope.arguments))
        self.names[step] = [forms[0].name]
        return _launch(forms)

    def _write(self, variant: KernelVariant) -> _Form:
        kernel, tile = variant.kernel, variant.tiling
        assert tile is not None
        scope = Scope(kernel, tile, self.target, variant.index_type)
        loops = LoopSchedule(ExpressionWriter(scope, self.fault_code, variant.atomic))
        grid, text, bytes_moved = loops.grid(), loops.render(), loops.bytes_moved()
        name = self.register(
            kernel,
            text,
            "#",
            signature=scope.signature,
            constants=scope.constants,
            grid=grid,
            max_programs=tuning.max_programs(kernel, self.target),
            tile=tuple(tile.extents.values()),
            buffer_bytes=tile.buffer_bytes,
            candidates=tuning.candidates(kernel, scope.constants, bytes_moved, self.target, self.autotune),
            repeatable=variant.is_repeatable,
            bytes_moved=bytes_moved,
        )
        return _Form(name, _merit(variant), scope.arguments)


def _launch(forms: Sequence[_Form]) -> plan.Launch:
    """Returns the launch of the best of these kernels. One that has no alternative needs no merit."""
    first, *others = forms
    args = (arg for form in forms for arg in ([form.merit, *form.arguments] if others else form.arguments))
    return plan.Launch(first.name, tuple(args), tuple(form.name for form in others))


def _merit(variant: KernelVariant) -> plan.Computed:
    """Returns what is False at sizes that the variant cannot serve, and otherwise the greater the faster it is."""
    serves = sz.to_plain(variant.serves)
    return plan.Computed(serves if variant.time is None else ("and", serves, ("div", _NEVER, ("max", variant.time, 1))))
