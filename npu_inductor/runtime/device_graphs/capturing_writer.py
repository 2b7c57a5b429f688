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
        self.step: plans.Call | plans.If | plans.While | None = None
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

    def open(self, step: plans.If | plans.While, predicate: torch.Tensor) -> None:
        self.step, loops = step, isinstance(step, plans.While)
        if loops and not capture.has_while_calls(predicate.device):
            raise DeviceError("this runtime has no while nodes")
        if not capture.has_node_calls(predicate.device):
            raise DeviceError("this runtime has no conditional nodes")
        node = capture.node(predicate, self._streams, loops)
        node.__enter__()
        self._nodes.append(node)
        self.step = None

    def close(self, step: plans.If | plans.While, again: torch.Tensor | None = None) -> None:
        self.step = step
        if again is not None:
            capture.repeat_if(again)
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
                self._device_while(step)
            case plans.If() if self.is_on_device(step.predicate):
                self._device_if(step)
            case _:
                super().step(step)

    def _device_while(self, step: plans.While) -> None:
        if step.in_capture != "node":
            why = step.reason if step.strategy == "host" else ""
            return self._refuse(step, why or "there is no while node, so the host must read the condition")
        holds = again = self.argument(step.predicate)
        if self.plan.checks:  # past a fault the values are made up, and might never end the loop
            again = f"{self.hold(torch.gt)}({holds}, {self.hold(self.launcher)}.faults.word().view(()))"
        self.steps(step.test)
        self.line(f"recorder.open({self.hold(step)}, {holds})")
        self.steps(step.body + step.test)
        self.line(f"recorder.close({self.hold(step)}, {again})")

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
