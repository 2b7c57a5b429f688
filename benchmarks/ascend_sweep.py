"""Puts every Ascend kernel of the workloads and models through the vendor's compiler. It needs no device."""

import argparse
import re
import sys

from benchmarks.ascend_plans import matching, plans_of
from benchmarks.device_workloads import DEVICE_WORKLOADS
from npu_inductor.codegen.triton.ascend import vendor_check
from npu_inductor.errors import Error
from npu_inductor.plan import Kernel

# The ops that may pick or place single elements.
PER_ELEMENT = re.compile(r"gather|scatter|index|nll_loss|max_pool\w*backward")


def complaint(kernel: Kernel, verdict: vendor_check.Verdict) -> str | None:
    if verdict.error is not None:
        return f"refused: {verdict.error}"
    if not (verdict.double_buffered or vendor_check.may_be_single_buffered(kernel)):
        return "no double buffering"
    if verdict.scalar_accesses and not any(map(PER_ELEMENT.search, kernel.ops)):
        return "a loop over elements"
    return None


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ascend_sweep", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help='a regular expression on "family workload size"')
    parser.add_argument("--soc", nargs="+", default=["Ascend910B4", "Ascend910_9382"])
    parser.add_argument("--accelerator", action="store_true", help="only the workloads of an accelerator's sizes")
    args = parser.parse_args()
    workloads = [each for each in matching(args.pattern) if each in DEVICE_WORKLOADS or not args.accelerator]
    if not workloads:
        parser.error(f"no workload matches {args.pattern!r}")

    print(
        "| workload | SoC | kernels | accepted | double-buffered | with element loops | KiB estimated | KiB laid out |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    total, complaints = 0, []
    for workload in workloads:
        for soc, plans in plans_of(workload, args.soc).items():
            kernels = [kernel for plan in plans for kernel in plan.kernels + plan.alternatives]
            verdicts = vendor_check.check(kernels, soc)
            counts = [
                len(kernels),
                sum(verdict.error is None for verdict in verdicts),
                sum(verdict.double_buffered for verdict in verdicts),
                sum(verdict.scalar_accesses > 0 for verdict in verdicts),
                max((kernel.buffer_bytes for kernel in kernels), default=0) // 1024,
                max((verdict.buffer_bytes for verdict in verdicts), default=0) // 1024,
            ]
            print(f"| {workload.label} | {soc} | {' | '.join(map(str, counts))} |", flush=True)
            total += len(kernels)
            for kernel, verdict in zip(kernels, verdicts):
                if text := complaint(kernel, verdict):
                    complaints.append(f"{workload.label}, {soc}, {kernel.constants}: {text}\n{kernel.source}")
    print("", *complaints, f"{total - len(complaints)} of {total} kernels pass.", sep="\n")
    return int(bool(complaints))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Error as error:
        sys.exit(str(error))
