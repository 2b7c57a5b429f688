"""What was built: kernels, library calls, eager ops and branches."""

import dataclasses

from npu_inductor.runtime import plan as plans


class Report:
    def __init__(self) -> None:
        self.plans: list[plans.Plan] = []

    def add(self, plan: plans.Plan) -> None:
        if not any(plan is known for known in self.plans):
            self.plans.append(plan)

    @property
    def kernels(self) -> list[plans.Kernel]:
        """Each `source` is a whole module. A kernel that runs at several places is listed once."""
        return [
            dataclasses.replace(kernel, source=plan.header + kernel.source)
            for plan in self.plans
            for kernel in plan.kernels
        ]

    @property
    def library_calls(self) -> list[plans.LibraryCall]:
        return [call for plan in self.plans for call in plan.library_calls]

    @property
    def fallbacks(self) -> list[plans.Fallback]:
        return [fallback for plan in self.plans for fallback in plan.fallbacks]

    @property
    def branches(self) -> list[plans.Branch]:
        return [branch for plan in self.plans for branch in plan.branches]

    def __str__(self) -> str:
        lines = [
            f"{len(self.plans)} graphs, {len(self.kernels)} kernels, {len(self.library_calls)} library calls, "
            f"{len(self.fallbacks)} eager ops"
        ]
        lines += [f"  eager: {op.op} at {op.location}, as {op.reason}" for op in self.fallbacks]
        lines += [f"  branch at {branch.location}: {branch.strategy}, as {branch.reason}" for branch in self.branches]
        return "\n".join(lines)
