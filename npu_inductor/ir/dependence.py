"""Tells which steps may change places, and how often a program uses each resource."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from npu_inductor.ir.nodes import Program
from npu_inductor.ir.steps import Effect, Resource, Resources, Step, all_steps, resources, union


class Footprint:
    """Collects what a growing group of steps touches."""

    def __init__(self) -> None:
        self.reads: set[Resource] = set()
        self.writes: set[Resource] = set()
        self.effects = Effect.NONE

    def add(self, step: Step) -> None:
        self.reads |= step.reads
        self.writes |= step.writes
        self.effects |= step.effects


def conflict(first: Step | Footprint, second: Step | Footprint) -> bool:
    """Tells whether their order matters: one of them writes what the other reads or writes, or both communicate."""
    if first.effects and second.effects and Effect.COMMUNICATES in first.effects & second.effects:
        return True
    return not (
        first.writes.isdisjoint(second.reads)
        and first.writes.isdisjoint(second.writes)
        and first.reads.isdisjoint(second.writes)
    )


def predecessors(steps: Sequence[Step]) -> list[list[int]]:
    """Lists for each step the earlier ones that it conflicts with, without most that follow by transitivity."""
    since_last_write: dict[Resource, list[int]] = defaultdict(list)
    found, last_collective = [], set[int]()
    for position, step in enumerate(steps):
        touching = {k for used in step.writes for k in since_last_write[used]}
        touching.update(k for used in step.reads for k in since_last_write[used][:1])
        if Effect.COMMUNICATES in step.effects:
            touching, last_collective = touching | last_collective, {position}
        found.append(sorted(k for k in touching if conflict(steps[k], step)))
        for used in step.reads:
            since_last_write[used].append(position)
        since_last_write.update((used, [position]) for used in step.writes)
    return found


def has_aliases(program: Program) -> bool:
    """Tells whether an eager op makes a view. That is a buffer of its own, so writes to its base would go unseen."""
    return any(Effect.ALIASES in step.effects for step in program.steps)


def barrier_test(program: Program) -> Callable[[Step], bool]:
    """Returns a test for the steps that nothing may move across."""
    aliased = has_aliases(program)
    return lambda step: Effect.ORDERED in step.effects or (aliased and not step.writes.isdisjoint(program.given))


def written(region: Iterable[Step]) -> Resources:
    return union(step.writes for step in region)


def uses(region: Iterable[Step]) -> Counter[Resource]:
    """Counts the steps, at any depth, that touch each resource."""
    return Counter(used for step in all_steps(region) for used in step.own_reads | step.own_writes)


def all_uses(program: Program) -> Counter[Resource]:
    """Counts the uses of each resource, with one extra for an input, a constant or an output."""
    return uses(program.steps) + Counter(resources(program.outputs) | program.given)


def readers(program: Program) -> Counter[Resource]:
    """Counts the readers of each resource, with one extra for an input, a constant or an output."""
    counts = Counter(read for step in all_steps(program.steps) for read in step.own_reads)
    return counts + Counter(resources(program.outputs) | program.given)


def writers(program: Program) -> Counter[Resource]:
    """Counts the writers of each resource, with one extra for an input or a constant."""
    return Counter(made for step in all_steps(program.steps) for made in step.own_writes) + Counter(program.given)
