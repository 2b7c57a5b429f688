"""Counts launches, syncs, bytes and busy cores for the Triton targets, beside eager. It runs nothing.

The workloads are the accelerator's, and the counts are those of `explain` in a dry run. The time is a model.
"""

import argparse
import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch.utils import _pytree as pytree

import npu_inductor
from benchmarks import decoding
from benchmarks.device_workloads import DEVICE_WORKLOADS
from benchmarks.measure import step_of
from benchmarks.workloads import Case, Workload
from npu_inductor import plan as plans
from npu_inductor.targets import selection
from npu_inductor.targets.triton import TritonTarget

# The published configurations of two models.
_EIGHT_BILLION = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
DECODERS = {
    "llama": {"num_hidden_layers": 32, "intermediate_size": 14336, "vocab_size": 128256, **_EIGHT_BILLION},
    "qwen3": {"num_hidden_layers": 36, "intermediate_size": 12288, "vocab_size": 151936, **_EIGHT_BILLION},
}
_ROOM = 8192


def dry_run(case: Case, options: Mapping[str, object]) -> npu_inductor.Report:
    def step(function: torch.nn.Module, *args: torch.Tensor) -> object:
        result = function(*args)
        return result.backward() if case.backward else result

    torch.compiler.reset()
    with torch.set_grad_enabled(case.backward):
        return npu_inductor.explain(step, case.converted, *case.args, options={**options, "dry_run": True})


def _bytes(tree: object) -> int:
    return sum(leaf.nbytes for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor))


def least_bytes(case: Case) -> int:
    """Counts each input once, and once more in a backward, and each result and gradient once."""
    with torch.set_grad_enabled(case.backward):
        return _bytes(case.args) * (1 + case.backward) + _bytes(step_of(case.function, case)())


def launched(report: npu_inductor.Report) -> Iterator[plans.Kernel]:
    for plan in report.plans:
        kernels = {kernel.name: kernel for kernel in plan.kernels}
        yield from (kernels[step.kernel] for step in plans.all_steps(plan.steps) if isinstance(step, plans.Launch))


def share_of_cores(kernels: Iterable[plans.Kernel], target: TritonTarget) -> float:
    """Averages over time the share of its kind of cores that has a tile, where a kernel's time goes by its bytes."""
    spent = ideal = 0.0
    for kernel in kernels:
        cores = target.matrix_unit.cores if "tl.dot" in kernel.source else target.cores
        tiles = math.prod(-(-size // kernel.constants.get(tile, tile)) for size, tile in kernel.grid)
        rounds = -(-tiles // min(cores, kernel.max_programs))
        ideal += kernel.bytes_moved
        spent += kernel.bytes_moved * rounds * cores / tiles
    return ideal / spent if spent else 1.0


def _table(header: str, rows: Iterable[Iterable[object]]) -> None:
    print(f"| {header} |\n|---{'|--:' * header.count('|')}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()


def _workload_row(workload: Workload, options: Mapping[str, str]) -> list[object]:
    case = workload.case("meta")
    report = dry_run(case, options)
    eager, ours = report.estimate.eager, report.estimate.compiled
    target = selection.choose(options["target"], (), options["soc"], options["cann_version"])
    return [
        *(workload.label, eager.launches, ours.launches, ours.syncs, len(report.fallbacks)),
        *(f"{tally.bytes / 1e6:,.1f}" for tally in (eager, ours)),
        f"{ours.bytes / least_bytes(case):.2f}" if workload.family == "fusion" else "",
        f"{share_of_cores(launched(report), target):.0%}",
        *(f"{tally.time_us:,.0f}" for tally in (eager, ours)),
    ]


def _decoder_row(name: str, options: Mapping[str, str]) -> list[object]:
    """Counts a token with the cache full, since a dry run has no positions. A layer's launches are a difference."""
    import transformers

    def count(**changes: int) -> tuple[Case, npu_inductor.Report]:
        with torch.device("meta"):
            case = decoding.case(transformers.AutoConfig.for_model(name, **DECODERS[name] | changes), _ROOM, _ROOM - 1)
        return case, dry_run(case, options)

    (case, report), (_, shallow) = count(), count(num_hidden_layers=2)
    step, eager, ours = case.function, report.estimate.eager, report.estimate.compiled
    a_layer = (ours.launches - shallow.estimate.compiled.launches) / (DECODERS[name]["num_hidden_layers"] - 2)
    read = _bytes([*step.parameters(), *step.cached()]) - step.model.get_input_embeddings().weight.nbytes
    return [
        *(f"{name} 8B", eager.launches, ours.launches, f"{a_layer:.1f}", ours.replays, ours.syncs),
        len(report.fallbacks),
        *(f"{tally.bytes / read:.2f}" for tally in (eager, ours)),
        *(f"{tally.time_us:,.0f}" for tally in (eager, ours)),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ascend_counts", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help='a regular expression on "family workload size"')
    parser.add_argument("--target", nargs="+", default=["ascend", "cuda"], choices=["ascend", "cuda"])
    parser.add_argument("--soc", default="Ascend910B3")
    parser.add_argument("--cann-version", default="9.2.0")
    args = parser.parse_args()
    workloads = [each for each in DEVICE_WORKLOADS if re.search(args.pattern, f"{each.family} {each.label}")]
    decoders = [name for name in DECODERS if re.search(args.pattern, f"decode {name} 8B")]
    if not (workloads or decoders):
        parser.error(f"no workload matches {args.pattern!r}")

    for target in args.target:
        options = {"target": target, "soc": args.soc, "cann_version": args.cann_version}
        if workloads:
            counts = "launches: eager | ours | syncs | eager ops | MB: eager | ours | over the least | cores busy"
            _table(f"{target} | {counts} | modelled µs: eager | ours", (_workload_row(w, options) for w in workloads))
        if decoders:
            counts = "launches: eager | ours | a layer | replays | syncs | eager ops"
            costs = "bytes over weights and cache: eager | ours | modelled µs: eager | ours"
            _table(f"a token on {target} | {counts} | {costs}", (_decoder_row(name, options) for name in decoders))
    return 0


if __name__ == "__main__":
    sys.exit(main())
