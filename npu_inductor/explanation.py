"""`explain`: compiles a function, and reports what was built."""

import functools
import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from npu_inductor import driver
from npu_inductor.autograph import wrappers
from npu_inductor.autograph.dynamo import break_log
from npu_inductor.backend import backend
from npu_inductor.errors import Error, OptionError
from npu_inductor.exporter import attention
from npu_inductor.frontend import whole_attention
from npu_inductor.frontend.dynamo import dry_run, error_wrapping, torch_api
from npu_inductor.options import Options
from npu_inductor.plan import Plan, codec
from npu_inductor.report import Report
from npu_inductor.report.recording import active, record
from npu_inductor.targets import selection

_Function = Callable[..., object]


def explain(
    function: _Function, *args: object, options: Mapping[str, object] | None = None, **kwargs: object
) -> Report:
    """Compiles a function or module, calls it once with these arguments, and reports what was built.

    With the option `dry_run` nothing is computed or changed, and tensors may be on the meta device.
    """
    parsed = Options.parse(options, explaining=True)
    settings: dict[str, Any] = dict(options or {})
    function = getattr(function, "_orig_mod", function)
    break_log.retry_skipped_frames()
    with record() as report, torch_api.unlimited_recompiles():
        if parsed.dry_run:
            _run_dry(function, args, kwargs, parsed)
        else:
            with torch_api.static_sizes((args, kwargs)):  # the report is of these sizes, whatever came before
                torch.compile(function, backend=_backend_to_explain(), options=settings or None)(*args, **kwargs)
    if report.graph_breaks:  # Dynamo tells of them only while it compiles, so these graphs must not be found again
        _backend_to_explain.cache_clear()
    return report


@functools.cache
def _backend_to_explain() -> Callable[..., _Function]:
    return lambda module, inputs, **settings: _explaining(module, inputs, **settings)


def _explaining(module: torch.fx.GraphModule, example_inputs: Sequence[object], **settings: Any) -> _Function:
    with record() as built:
        return _reporting(backend(module, example_inputs, **settings), built.plans)


def _reporting(compiled: _Function, plans: Sequence[Plan]) -> _Function:
    """Reports a graph whenever it runs, since Dynamo may have it from an earlier call, or run it in a loop."""

    def run(*args: object) -> object:
        for report in active():
            report.add_run(plans)
        return compiled(*args)

    return run


def _run_dry(function: _Function, args: Sequence[object], kwargs: Mapping[str, object], options: Options) -> None:
    original = wrappers.original(function)  # it is that one's closure and globals that have to be copied
    function = original or function
    survey = dry_run.FakeCopier(torch.device("cpu"))
    copies = survey.copy(function, args, kwargs)
    if (device := selection.main_device(survey.devices)) != survey.device:  # meta tensors join the others there
        copies = dry_run.FakeCopier(device).copy(function, args, kwargs)
    function, args, kwargs = copies
    function = wrappers.wrap(function) if original else function
    fused = selection.choose(options.target, (), options.soc, options.cann_version).fused_attention()

    def compile_graphs(module: torch.fx.GraphModule, inputs: Sequence[object]) -> _Function:
        plans: list[Plan] = []

        def build(graph: torch.fx.GraphModule) -> None:
            plan, _ = driver.compile_graph(graph, options)
            plans.append(codec.rewrite(plan, functools.partial(attention.with_vendors_op, fused)) if fused else plan)
            for report in active():
                report.add(plans[-1])

        try:
            whole_attention.keep_whole(module, options)
            if fused:
                attention.as_on_device(module, fused)
            return _reporting(dry_run.compile_graphs(module, inputs, device, build, options), plans)
        except Error as error:
            raise error_wrapping.through_dynamo(error, compile_graphs) from error

    try:
        with dry_run.preferring(device):
            torch.compile(function, backend=compile_graphs, dynamic=False)(*args, **kwargs)
    except torch_api.NEEDS_DATA as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = next(frame for frame in reversed(frames) if not frame.filename.startswith(torch.__path__[0] + os.sep))
        raise OptionError(
            f"dry_run has no values, but the program needs one at {frame.filename}:{frame.lineno}, for a branch, a "
            "number or a size. Leave dry_run out, or keep that in the graph, as autograph and torch.cond do a branch."
        ) from error
