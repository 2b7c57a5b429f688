"""The Ascend plans of the workloads. They are compiled and never launched: eager runs each graph in their place."""

import re
from collections.abc import Callable, Sequence

import torch
from functorch.compile import make_boxed_func
from torch import fx

from benchmarks import models
from benchmarks.ascend_counts import dry_run
from benchmarks.device_workloads import DEVICE_WORKLOADS
from benchmarks.measure import step_of
from benchmarks.workloads import WORKLOADS, Case, Workload
from npu_inductor import driver
from npu_inductor.frontend.dynamo import aot, torch_api
from npu_inductor.options import Options
from npu_inductor.plan import Plan


def _minilm_backward(batch: int, length: int) -> Case:
    model = models.load("minilm")
    model.model.pooler = None  # it has no part in the result
    return Case(_MeanSquare(model), models.inputs("minilm", batch, length), backward=True)


class _MeanSquare(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs).square().mean()


def matching(pattern: str) -> list[Workload]:
    workloads = [*WORKLOADS, Workload("models", "minilm_backward", (4, 48), _minilm_backward), *DEVICE_WORKLOADS]
    return [workload for workload in workloads if re.search(pattern, f"{workload.family} {workload.label}")]


def plans_of(workload: Workload, socs: Sequence[str]) -> dict[str, list[Plan]]:
    """Gives the plans for each SoC. The accelerator's workloads are too large to run, and get a dry run."""
    if workload not in DEVICE_WORKLOADS:
        return compile_plans(workload.case(), socs, workload.dynamic)
    options = {"target": "ascend", "cann_version": "9.2.0"}
    return {soc: list(dry_run(workload.case("meta"), options | {"soc": soc}).plans) for soc in socs}


def compile_plans(case: Case, socs: Sequence[str], dynamic: bool = False) -> dict[str, list[Plan]]:
    """Compiles each graph, the backward included, for each SoC."""
    plans: dict[str, list[Plan]] = {soc: [] for soc in socs}

    def compile_graph(graph: fx.GraphModule, inputs: Sequence[object]) -> Callable[..., object]:
        with torch_api.outside_tracing():
            for soc in socs:
                options = Options(target="ascend", soc=soc, cann_version="9.2.0")
                plans[soc].append(driver.compile_graph(graph, options)[0])
        return make_boxed_func(graph.forward)

    def backend(module: fx.GraphModule, inputs: Sequence[object]) -> Callable[..., object]:
        return aot.trace(module, inputs, compile_graph, compile_graph)

    torch.compiler.reset()
    with torch.set_grad_enabled(case.backward):
        step_of(torch.compile(case.converted, backend=backend, dynamic=dynamic), case)()
    return plans
