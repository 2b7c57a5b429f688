"""Shows results as a table and a chart. A ratio is the fastest peer's time over ours."""

import statistics
from pathlib import Path

from benchmarks.machine import Machine
from benchmarks.measure import OURS, OURS_TUNED, READING, Result
from benchmarks.runtimes import RUNTIMES


def _fastest(result: Result) -> tuple[str, str]:
    """Names the fastest of our settings, and the fastest peer."""
    ranked = sorted(result["seconds"], key=result["seconds"].__getitem__)
    ours = [name for name in ranked if name in (OURS, OURS_TUNED)]
    return ours[0], next(name for name in ranked if name not in (*ours, *RUNTIMES, READING))


def ratio(result: Result) -> float:
    ours, peer = _fastest(result)
    return result["seconds"][peer] / result["seconds"][ours]


def _columns(family: str, machine: Machine) -> tuple[str, ...]:
    if "device" in machine:
        return "eager", "inductor", "inductor tuned", OURS, OURS_TUNED
    others = {"models": (*RUNTIMES,), "decode": (READING,)}
    return "eager", "inductor", "inductor tuned", OURS, *others.get(family, ())


def families(results: list[Result]) -> dict[str, float]:
    names = dict.fromkeys(result["family"] for result in results)
    return {name: statistics.geometric_mean(ratio(r) for r in results if r["family"] == name) for name in names}


def _time(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e6:.0f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.{2 if seconds < 0.01 else 1}f} ms"


def row(result: Result, machine: Machine) -> str:
    times, peaks, fastest = result["seconds"], result.get("peak_bytes", {}), _fastest(result)
    columns = _columns(result["family"], machine)
    cells = [
        result["workload"],
        *("fails" if name in result["failures"] else _time(times.get(name)) for name in columns),
    ]
    work, best = ("flops", "flops") if result["flops"] else ("bytes", "bandwidth")
    least = times.get(READING) or result[work] / machine[best]
    cells += [f"{ratio(result):.2f}×", f"{least / times[fastest[0]]:.0%} {best}"]
    if "device" in machine:
        cells.append(" / ".join(_time(result.get("kernel_seconds", {}).get(name)) for name in fastest))
    else:
        cells.append(" / ".join(f"{peaks[name] / 2**20:.1f}" if name in peaks else "-" for name in (OURS, "inductor")))
    return f"| {' | '.join(cells)} |"


def table(results: list[Result], machine: Machine) -> str:
    last = "kernel time, ours / the peer's" if "device" in machine else "peak MiB, ours / Inductor"
    lines = []
    for family, mean in families(results).items():
        header = ["workload", *_columns(family, machine), "ratio", "share of peak", last]
        lines += [f"### {family}: {mean:.2f}×", "", f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
        lines += [*(row(result, machine) for result in results if result["family"] == family), ""]
    return "\n".join(lines)


def chart(results: list[Result], path: Path) -> None:
    """Draws a row for each workload, with a dot for each of its sizes."""
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(result["workload"].split()[0] for result in results))
    figure = Figure(figsize=(8, 1.4 + 0.24 * len(names)), layout="constrained")
    axes = figure.subplots()
    for family, mean in families(results).items():
        members = [result for result in results if result["family"] == family]
        places = [names.index(result["workload"].split()[0]) for result in members]
        axes.scatter([ratio(result) for result in members], places, label=f"{family}: {mean:.2f}×", zorder=2)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    ticks = [0.5, 1, 1.5, 2, 3, 5, 10]
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(names)), [name.replace("_", " ") for name in names])
    axes.invert_yaxis()
    axes.grid(color="0.9")
    axes.set_xlabel("speed over the fastest of eager and Inductor; one dot a size")
    axes.legend(title="geometric mean", loc="lower right")
    figure.savefig(path, dpi=110)
