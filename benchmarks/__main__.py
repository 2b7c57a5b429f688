"""Times eager, Inductor and this compiler on every workload, and writes JSON, a table and a chart."""

import argparse
import json
import multiprocessing
import re
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch._inductor.compile_fx  # noqa: F401  (imported once here, and not in each child)
from tqdm import tqdm

from benchmarks import machine, summary
from benchmarks.measure import measure
from benchmarks.workloads import WORKLOADS


def apart(function: Callable[..., Any], *args: Any) -> Any:
    """In a process of its own, so that no workload inherits another's heap or graphs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def measure_one(position: int, *args: Any) -> dict[str, Any]:
    return measure(WORKLOADS[position], *args)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help='a regular expression on "family workload size"')
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "npu"])
    parser.add_argument("--seconds", type=float, default=1.5, help="spent on timing each workload, at least")
    parser.add_argument("--eager-only", action="store_true", help="leave out the peers that are slow to compile")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="the folder for the results")
    args = parser.parse_args()
    chosen = [k for k, w in enumerate(WORKLOADS) if re.search(args.pattern, f"{w.family} {w.label}")]
    if not chosen:
        parser.error(f"no workload matches {args.pattern!r}")

    facts = apart(machine.describe) if args.device == "cpu" else None
    args.out.mkdir(parents=True, exist_ok=True)
    results = []
    for position in (progress := tqdm(chosen, unit="workload", disable=None)):
        progress.set_description(WORKLOADS[position].label)
        try:
            results.append(apart(measure_one, position, args.device, args.seconds, not args.eager_only))
        except Exception:
            progress.write(f"{WORKLOADS[position].label} failed:\n{traceback.format_exc()}")
            continue
        progress.write(summary.row(results[-1], facts))
        sys.stdout.flush()
        (args.out / "results.json").write_text(json.dumps({"machine": facts, "results": results}, indent=1))
    if results:
        (args.out / "results.md").write_text(summary.table(results, facts))
        summary.chart(results, args.out / "results.png")
        print(", ".join(f"{name} {mean:.2f}×" for name, mean in summary.families(results).items()), f"(see {args.out})")
    return int(len(results) < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
