"""`record` and `explain`: how plans find their way into a report."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from npu_inductor.options import Options
from npu_inductor.report import Report

_active: contextvars.ContextVar[tuple[Report, ...]] = contextvars.ContextVar("npu_inductor_reports", default=())


def active() -> tuple[Report, ...]:
    return _active.get()


@contextlib.contextmanager
def record() -> Iterator[Report]:
    """A report of all that this thread compiles inside the block, and of the backwards of those graphs."""
    report = Report()
    token = _active.set((*active(), report))
    try:
        yield report
    finally:
        _active.reset(token)


def explain(
    function: Callable[..., Any], *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Report:
    """Compile a function or module, call it once with these arguments, and report what was built."""
    from npu_inductor.frontend import tracing

    Options.parse(options)
    function = getattr(function, "_orig_mod", function)
    with record() as report, tracing.unlimited_recompiles():
        torch.compile(function, backend=_explaining, options=dict(options or {}) or None)(*args, **kwargs)
    return report


def _explaining(module: torch.fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """A backend that reports a graph whenever it runs, since Dynamo may have it from an earlier `explain`."""
    from npu_inductor.backend import backend

    with record() as built:
        compiled = backend(module, example_inputs, **settings)

    def run(*args: Any) -> Any:
        for report in active():
            for plan in built.plans:
                report.add(plan)
        return compiled(*args)

    return run
