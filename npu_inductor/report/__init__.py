"""What was built: kernels, library calls, eager ops, branches and loops, and where Dynamo broke the graph."""

import collections
import dataclasses
import html
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from npu_inductor import plan as plans
from npu_inductor.autograph.graph_breaks import GraphBreak
from npu_inductor.plan import Plan
from npu_inductor.plan.reasons import Reason
from npu_inductor.report.estimate import Estimate
from npu_inductor.report.wording import count, short

# Each list in the summary stops here, so that it fits a screen. The page and the fields have everything.
_KERNELS_SHOWN, _LINES_SHOWN = 8, 4


class Report:
    def __init__(self, plans: Iterable[plans.Plan] = ()) -> None:
        self.plans = list(plans)
        self.graph_breaks: list[GraphBreak] = []
        self._runs: list[Sequence[Plan]] = []

    def add(self, plan: plans.Plan) -> None:
        if not any(plan is known for known in self.plans):
            self.plans.append(plan)

    def add_graph_break(self, found: GraphBreak) -> None:
        """Keeps the first for each line, since Dynamo meets it again in each function on the way there."""
        if all(found.location != known.location for known in self.graph_breaks):
            self.graph_breaks.append(found)

    def add_run(self, graph: Sequence[Plan]) -> None:
        """Notes one run of a graph's plans. The list may gain the backward's later."""
        self._runs.append(graph)
        for plan in graph:
            self.add(plan)

    @property
    def kernels(self) -> list[plans.Kernel]:
        """Lists each kernel once, wherever it runs. Each `source` is a whole module."""
        return [
            dataclasses.replace(kernel, source=plan.header + kernel.source)
            for plan in self.plans
            for kernel in plan.kernels
        ]

    @property
    def library_calls(self) -> list[plans.LibraryCall]:
        return [call for plan in self.plans for call in plan.library_calls if not call.op.startswith(plans.USER_KERNEL)]

    @property
    def user_kernels(self) -> list[plans.LibraryCall]:
        """Lists the launches of the user's own Triton kernels."""
        return [call for plan in self.plans for call in plan.library_calls if call.op.startswith(plans.USER_KERNEL)]

    @property
    def fallbacks(self) -> list[plans.Fallback]:
        return [fallback for plan in self.plans for fallback in plan.fallbacks]

    @property
    def branches(self) -> list[plans.Branch]:
        return [branch for plan in self.plans for branch in plan.branches]

    @property
    def loops(self) -> list[plans.Loop]:
        return [loop for plan in self.plans for loop in plan.loops]

    @property
    def launches_before(self) -> int:
        """Counts the traced ops that compute something. Both sides of a branch count, and a loop's body counts once."""
        return sum(plan.eager_launches for plan in self.plans)

    @property
    def launches_after(self) -> int:
        """Counts the runs of kernels, library calls and eager ops, in the same way."""
        entries = (entry for plan in self.plans for entry in plans.all_entries(plan.outline))
        return sum(len(entry.kernels) if entry.kind == "kernel" else not entry.regions for entry in entries)

    @property
    def estimate(self) -> Estimate | None:
        """Gives launches, syncs, bytes and a modelled time, for eager and for the compiled graphs."""
        runs = collections.Counter(id(plan) for graph in self._runs for plan in graph)
        return Estimate.of([plan for plan in self.plans for _ in range(runs[id(plan)] or 1)])

    def to_dict(self) -> dict[str, Any]:
        """Gives the report as plain data for JSON, without the kernels' sources."""
        kernels = [kernel for plan in self.plans for kernel in plan.kernels]
        estimate = self.estimate
        return {
            "graphs": len(self.plans),
            "targets": self.targets,
            "launches_before": self.launches_before,
            "launches_after": self.launches_after,
            "estimate": estimate and dataclasses.asdict(estimate),
            "kernels": [{"name": k.name, "ops": list(k.ops), "locations": list(k.locations)} for k in kernels],
            "library_calls": [dataclasses.asdict(call) for call in self.library_calls],
            "user_kernels": [dataclasses.asdict(call) for call in self.user_kernels],
            "fallbacks": [dataclasses.asdict(fallback) for fallback in self.fallbacks],
            "branches": [dataclasses.asdict(branch) for branch in self.branches],
            "loops": [dataclasses.asdict(loop) for loop in self.loops],
            "graph_breaks": [dataclasses.asdict(found) for found in self.graph_breaks],
        }

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """Renders one self-contained page. It is returned, and written to `path` if there is one."""
        from npu_inductor.report import page  # it imports Jinja and Pygments

        text = page.render(self, [(plan, Report([plan])) for plan in self.plans])
        if path is not None:
            Path(path).write_text(text, encoding="utf-8")
        return text

    def _repr_html_(self) -> str:
        """Shows the page in a frame, which keeps its styles and script apart from the notebook's."""
        frame = 'sandbox="allow-scripts" style="width: 100%; height: 640px; border: 1px solid #8884"'
        return f'<iframe {frame} srcdoc="{html.escape(self.to_html())}"></iframe>'

    @property
    def targets(self) -> list[str]:
        def describe(plan: plans.Plan) -> str:
            details = [plan.isa, plan.soc, plan.cann and f"CANN {plan.cann}"]
            details.append("interpreted" if not plan.is_native and plan.device == "cpu" else None)
            return f"{plan.target} ({', '.join(filter(None, details))})" if any(details) else plan.target

        return list(dict.fromkeys(map(describe, self.plans)))

    def eager_by_reason(self) -> dict[Reason, collections.Counter[tuple[str, str, str]]]:
        """Counts how often each op, location and detail comes up for each reason."""
        groups: dict[Reason, collections.Counter[tuple[str, str, str]]] = collections.defaultdict(collections.Counter)
        for fallback in self.fallbacks:
            detail = fallback.reason.removeprefix(fallback.cause.text).removeprefix(": ")
            groups[fallback.cause][fallback.op, fallback.location, detail] += 1
        return groups

    @property
    def why_nothing(self) -> str:
        """Gives the cause of a report that has no graph."""
        if self.graph_breaks:
            return "Nothing was compiled, and all ran eagerly: Dynamo gave up at a graph break."
        return (
            "Nothing was compiled. Either no tensor op ran under torch.compile with this backend, or it had been "
            "compiled before the recording began (torch.compiler.reset() forgets that)."
        )

    def __str__(self) -> str:
        if not self.plans:
            return _printable([self.why_nothing, *self._graph_break_lines()])
        heading = [
            f"{count(len(self.plans), 'graph')} for {' and '.join(self.targets)}",
            f"launches: {self.launches_before} before, {self.launches_after} after",
        ]
        if estimate := self.estimate:
            heading.append(f"estimate: {estimate.headline}")
        lines = [*heading, *self._kernel_lines(), *self._user_kernel_lines(), self._library_line()]
        lines += [*self._eager_lines(), *_strategy_lines("branches", self.branches)]
        lines += [*(_strategy_lines("loops", self.loops) if self.loops else ()), *self._graph_break_lines()]
        return _printable(lines)

    __repr__ = __str__

    def _kernel_lines(self) -> Iterator[str]:
        rows: list[tuple[int, plans.Kernel]] = []
        for plan in self.plans:
            runs = collections.Counter(name for entry in plans.all_entries(plan.outline) for name in entry.kernels)
            rows += [(runs[kernel.name], kernel) for kernel in plan.kernels]
        yield f"kernels: {len(rows) or 'none'}"
        rows.sort(key=lambda row: -row[0])
        width = max((len(kernel.name) for _, kernel in rows[:_KERNELS_SHOWN]), default=0)
        lines = [
            f"  {runs:>3} x {kernel.name:<{width}}  {short(next(iter(kernel.locations), ''))}".rstrip()
            for runs, kernel in rows
        ]
        yield from _first(lines, _KERNELS_SHOWN, "  ")

    def _user_kernel_lines(self) -> Iterator[str]:
        if launches := collections.Counter(self.user_kernels):
            yield f"your Triton kernels: {launches.total()}"
            lines = [f"  {_times(times)}{call.op}{_at(call.location)}" for call, times in launches.most_common()]
            yield from _first(lines, _KERNELS_SHOWN, "  ")

    def _library_line(self) -> str:
        calls = collections.Counter(call.op for call in self.library_calls)
        return f"library calls: {', '.join(f'{times} x {op}' for op, times in calls.most_common()) or 'none'}"

    def _eager_lines(self) -> Iterator[str]:
        yield f"eager ops: {len(self.fallbacks) or 'none'}"
        for reason, group in self.eager_by_reason().items():
            yield f"  {sum(group.values())} because {reason.text}. {reason.advice}"
            lines = [
                f"    {_times(times)}{op}{_at(location)}{f': {detail}' if detail else ''}"
                for (op, location, detail), times in group.most_common()
            ]
            yield from _first(lines, _LINES_SHOWN, "    ")

    def _graph_break_lines(self) -> Iterator[str]:
        if self.graph_breaks:
            yield f"graph breaks: {len(self.graph_breaks)}"
            lines = [f"  {short(found.location)}: {found.text}" for found in self.graph_breaks]
            yield from _first(lines, _KERNELS_SHOWN, "  ")


def _strategy_lines(title: str, decided: Sequence[plans.Branch | plans.Loop]) -> Iterator[str]:
    yield f"{title}: {len(decided) or 'none'}"
    lines = [
        f"  {_times(times)}{each.strategy}{_at(each.location)}{f': {each.reason}' if each.reason else ''}"
        for each, times in collections.Counter(decided).most_common()
    ]
    yield from _first(lines, _KERNELS_SHOWN, "  ")


def _printable(lines: Iterable[str]) -> str:
    """Joins lines. A file's name may hold anything, a terminal's control codes included."""
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def _at(location: str) -> str:
    return f" at {short(location)}" if location else ""


def _times(times: int) -> str:
    return f"{times} x " if times > 1 else ""


def _first(lines: list[str], most: int, indent: str) -> list[str]:
    return lines if len(lines) <= most + 1 else [*lines[:most], f"{indent}and {len(lines) - most} more"]
