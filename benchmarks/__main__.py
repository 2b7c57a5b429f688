"""Times eager, Inductor and this compiler on every workload, and writes JSON, a table and a chart."""

import argparse
import json
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch._inductor.compile_fx  # noqa: F401  (imported once here, and not in each child)
from tqdm import tqdm

from benchmarks import machine, summary
from benchmarks.processes import SUITES, context_for, measure_together


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help='a regular expression on "family workload size"')
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "npu"])
    parser.add_argument("--suite", choices=SUITES, help="whose sizes; by default the device's")
    parser.add_argument("--seconds", type=float, default=1.5, help="spent on timing each workload, at least")
    parser.add_argument("--eager-only", action="store_true", help="leave out the peers that are slow to compile")
    parser.add_argument("--jobs", type=int, default=1, help="how many workloads compile at once; each is timed alone")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="the folder for the results")
    args = parser.parse_args()
    suite = args.suite or ("host" if args.device == "cpu" else "accelerator")
    chosen = [(suite, k) for k, w in enumerate(SUITES[suite]) if re.search(args.pattern, f"{w.family} {w.label}")]
    if not chosen:
        parser.error(f"no workload matches {args.pattern!r}")
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")

    with ProcessPoolExecutor(1, context_for(args.device)) as pool:
        facts = pool.submit(machine.describe, args.device).result()
    args.out.mkdir(parents=True, exist_ok=True)
    results = []
    batches = (chosen[k : k + args.jobs] for k in range(0, len(chosen), args.jobs))
    outcomes = (o for batch in batches for o in measure_together(batch, args.device, args.seconds, not args.eager_only))
    for outcome, (_, k) in zip(progress := tqdm(outcomes, total=len(chosen), unit="workload", disable=None), chosen):
        if isinstance(outcome, str):
            progress.write(f"{SUITES[suite][k].label} failed:\n{outcome}")
            continue
        results.append(outcome)
        progress.write(summary.row(outcome, facts))
        sys.stdout.flush()
        (args.out / "results.json").write_text(json.dumps({"machine": facts, "results": results}, indent=1))
    if results:
        (args.out / "results.md").write_text(summary.table(results, facts))
        summary.chart(results, args.out / "results.png")
        print(", ".join(f"{name} {mean:.2f}×" for name, mean in summary.families(results).items()), f"(see {args.out})")
    return int(len(results) < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
