"""Writes a plan's steps for a stream that is capturing, where the host can read nothing from the device."""

import contextlib
from collections.abc import Iterator
from types import TracebackType

import torch

from npu_inductor import plan as plans
from npu_inductor.errors import CaptureError, DeviceError, Error
from npu_inductor.runtime.device_graphs import capture
from npu_inductor.runtime.plan_writer import PlanWriter

_Refusable = plans.Call | plans.Assign | plans.ControlFlow


def _capture_error(step: _Refusable, why: str) -> CaptureError:
    names = {plans.If: "the cond", plans.While: "the while_loop", plans.Assign: "item()"}
    what = step.op if isinstance(step, plans.Call) else names[type(step)]
    error = CaptureError(f"{what} at {step.location or 'an unknown line'} cannot be captured in a device graph: {why}")
    error.step = step
    return error


class _Recorder:
    """Keeps the open nodes of one capture, and blames what the device refuses on the step under way."""

    def __init__(self) -> None:
        self.step: plans.Call | plans.If | None = None
        self._nodes: list[contextlib.AbstractContextManager[None]] = []
        self._streams: list[torch.Stream] = []

    def __enter__(self) -> "_Recorder":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        while self._nodes:
            self._nodes.pop().__exit__(kind, error, traceback)
        others = isinstance(error, Error | torch.OutOfMemoryError) and not isinstance(error, DeviceError)
        if self.step and isinstance(error, RuntimeError) and not others:
            known = self.step.obstacle if isinstance(self.step, plans.Call) else ""
            raise _capture_error(self.step, f"it {known}. {error}" if known else str(error)) from error

    def open(self, step: plans.If, predicate: torch.Tensor) -> None:
        self.step = step
        if not capture.has_node_calls(predicate.device):
            raise DeviceError("this runtime has no conditional nodes")
        node = capture.node(predicate, self._streams)
        node.__enter__()
        self._nodes.append(node)
        self.step = None

    def close(self, step: plans.If) -> None:
        self.step = step
        self._nodes.pop().__exit__(None, None, None)
        self.step = None


class CapturingWriter(PlanWriter):
    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        with super().guarded(), self.block(f"with {self.hold(_Recorder)}() as recorder:"):
            yield

    def _refuse(self, step: _Refusable, why: str) -> None:
        self.line(f"raise {self.hold(_capture_error)}({self.hold(step)}, {why!r})")

    def step(self, step: plans.Step) -> None:
        match step:
            case plans.Call(by_cpu=True):
                self._refuse(step, "it goes to the CPU and back")
            case plans.Launch() if self.plan.checks:
                self.line(f"{self.hold(self.launcher)}.faults.captured = True")
                super().step(step)
            case plans.Call():
                self.line(f"recorder.step = {self.hold(step)}")
                super().step(step)
                self.line("recorder.step = None")
            case plans.Assign() if self.is_on_device(step.value):
                self._refuse(step, "the host would have to wait for the value")
            case plans.While() if self.is_on_device(step.predicate):
                self._refuse(step, "there is no loop node, so the host must read the condition after each trip")
            case plans.If() if self.is_on_device(step.predicate):
                self._device_if(step)
            case _:
                super().step(step)

    def _device_if(self, step: plans.If) -> None:
        if step.in_capture == "both":
            self.steps(step.then + step.otherwise)
        elif step.in_capture == "node":
            # There is no else: a cond is two nodes. The first may overwrite the predicate, so negate it beforehand.
            holds, fails = self.argument(step.predicate), f"not_{self.hold(step)}"
            if step.negation:
                fails = self.argument(step.negation)
            elif step.otherwise:
                self.line(f"{fails} = {self.hold(torch.logical_not)}({holds})")
            for predicate, side in ((holds, step.then), (fails, step.otherwise)):
                if side:
                    self.line(f"recorder.open({self.hold(step)}, {predicate})")
                    self.steps(side)
                    self.line(f"recorder.close({self.hold(step)})")
        else:
            self._refuse(step, step.reason)
