"""Does functionalised updates in place, by coalescing a buffer with the one that it is copied from or to.

Tracing turns `x[i] = v` into a copy of `x`, a write to the copy, and a copy back. Two buffers that a copy connects can
share memory if neither is ever read after a write to the other, unless such a copy has come in between. The copies then
do nothing, and go.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from npu_inductor.ir import index, nodes, rewriting, sizes
from npu_inductor.ir.buffers import Buffer, View
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.steps import Effect, Region, Resource, Step, all_steps
from npu_inductor.ir.values import Access, Load
from npu_inductor.passes import Context
from npu_inductor.passes.relocation import Immovable, relocated


class _Copy(NamedTuple):
    """A kernel that only moves elements from one buffer to another."""

    kernel: Kernel
    source: Access
    destination: Access

    def place_of(self, buffer: Buffer) -> View | None:
        """Gives the part of the other buffer that stands for this one, if the copy covers all of this one."""
        own, other = (self.source, self.destination)[:: 1 if buffer is self.source.buffer else -1]
        whole = buffer.whole
        if not sizes.product(self.kernel.sizes) == whole.numel == sizes.drop_empty_guard(buffer.span):
            return None
        if own.index == Index(other.index.strides) == Index(sizes.contiguous_strides(self.kernel.sizes)):
            return replace(whole, buffer=other.buffer, offset=other.index.offset)
        solution = index.solve(own.index, self.kernel.sizes, whole.index, whole.shape)
        if solution is None or solution[0].sizes != whole.shape:
            return None
        place = other.index.substitute(solution[1], whole.rank)
        strides = whole.strides if place.strides == whole.index.strides else place.strides
        return View(other.buffer, other.dtype, whole.shape, strides, place.offset)


def _as_copy(step: Step) -> _Copy | None:
    if not isinstance(step, Kernel) or len(step.stores) != 1 or step.inner_axes or step.scatters or step.when:
        return None
    destination, value, _ = step.stores[0]
    if not isinstance(value, Load) or not (source := value.access).is_plain or source.buffer is destination.buffer:
        return None
    same_type = source.dtype == source.buffer.dtype == destination.dtype == destination.buffer.dtype
    return _Copy(step, source, destination) if same_type else None


def update_in_place(program: Program, context: Context) -> Program:
    """Removes the copies by which an input, or the state of a loop, goes out to be updated and comes back."""
    following: dict[Buffer, set[Buffer]] = defaultdict(set)
    copies = [(step, copy) for step in all_steps(program.steps) if (copy := _as_copy(step))]
    for _, copy in copies:
        following[copy.source.buffer].add(copy.destination.buffer)

    def returns(copy: _Copy) -> bool:
        seen, pending = set[Buffer](), [copy.destination.buffer]
        while pending and copy.source.buffer not in seen:
            pending += (new := following[pending.pop()] - seen)
            seen |= new
        return copy.source.buffer in seen

    if not (circular := [step for step, copy in reversed(copies) if returns(copy)]):
        return program
    coalescer = _Coalescer(program)
    # A write through a view is scattered into a copy of the base, which must be gone first.
    for parts in (False, True):
        for step in circular:
            coalescer.remove(step, parts)
    return coalescer.result()


def reuse_intermediates(program: Program, context: Context) -> Program:
    """Updates an intermediate where it lies if nothing needs its old values, and fusion cannot drop its copy."""
    steps = list(all_steps(program.steps))
    if not (copies := [step for step in steps if _as_copy(step)]):
        return program
    coalescer = _Coalescer(program)

    def is_updated(buffer: Buffer) -> bool:
        users = coalescer.users_of(buffer)
        kernels = [step for step in users if isinstance(step, Kernel)]
        writers = [kernel for kernel in kernels if buffer in kernel.writes]
        # Other kernels can take a buffer that is written in slices part by part, and then it is never stored.
        is_stored = buffer in coalescer.results or len(kernels) < len(users) or any(map(_as_copy, kernels[2:]))
        whole = [sizes.product(kernel.sizes) == buffer.whole.numel for kernel in writers]
        return any(kernel.scatters for kernel in writers) or (is_stored and not all(whole))

    def is_computed_whole(buffer: Buffer) -> bool:
        writers = (step for step in coalescer.users_of(buffer) if buffer in step.own_writes)
        return any(not isinstance(step, Kernel) or step.scatters or step.inner_axes for step in writers)

    for parts in (False, True):
        for step in copies:
            if (copy := coalescer.copy(step)) and is_computed_whole(copy.source.buffer):
                if is_updated(copy.destination.buffer):
                    coalescer.remove(step, parts)
    return coalescer.result()


class _State(NamedTuple):
    """Says, of two buffers in one memory, which may have been written, and which may have lost values to the other."""

    written: frozenset[Resource]
    stale: frozenset[Resource]

    def join(self, other: "_State") -> "_State":
        return _State(self.written | other.written, self.stale | other.stale)


class _Coalescer:
    """Knows each step by what it was at the start, and holds what it has become."""

    def __init__(self, program: Program) -> None:
        self.program, self.outputs = program, program.outputs
        self.results = nodes.resources(program.outputs)
        self.references = dict(program.reference_values)
        self.now: dict[Step, Step | None] = {step: step for step in all_steps(program.steps)}
        self.order = {step: position for position, step in enumerate(self.now)}
        self.parents = {inner: step for step in self.now for region in step.regions for inner in region}
        self.users: dict[Resource, set[Step]] = defaultdict(set)
        for step in self.now:
            for used in step.own_reads | step.own_writes:
                self.users[used].add(step)

    def result(self) -> Program:
        def rebuilt(region: Iterable[Step]) -> Region:
            kept = ((step, now) for step in region if (now := self.now[step]))
            return tuple(now.with_regions(*map(rebuilt, step.regions)) for step, now in kept)

        steps = rebuilt(self.program.steps)
        return replace(self.program, steps=steps, outputs=self.outputs, reference_values=self.references)

    def copy(self, step: Step) -> _Copy | None:
        return _as_copy(now) if (now := self.now[step]) else None

    def users_of(self, buffer: Buffer) -> list[Step]:
        return [now for step in sorted(self.users[buffer], key=self.order.__getitem__) if (now := self.now[step])]

    def remove(self, step: Step, parts: bool) -> None:
        """Coalesces a copy's buffers if it can. With `parts` one may lie in a view of the other that it returns to."""
        if not (copy := self.copy(step)):
            return
        for buffer in (copy.destination.buffer, copy.source.buffer):
            if buffer in self.program.given or not (place := copy.place_of(buffer)):
                continue
            copies = {
                user: found
                for user in self.users[buffer] & self.users[place.buffer]
                if (found := self.copy(user)) and found.place_of(buffer) == place
            }
            # The destination of a copy does not overlap itself, as its source may.
            returns = any(found.source.buffer is buffer for found in copies.values()) and len(copies) > 1
            if place == place.buffer.whole == replace(buffer.whole, buffer=place.buffer) or (parts and returns):
                try:
                    return self._coalesce(buffer, place, copies)
                except Immovable:
                    continue

    def _coalesce(self, buffer: Buffer, place: View, copies: dict[Step, _Copy]) -> None:
        home, given = place.buffer, self.program.given
        is_visible = home in given or home in self.results
        if buffer in self.results and (is_visible or place != home.whole):
            raise Immovable
        end = _Walk(self, buffer, home, copies).run()
        if not end.stale.isdisjoint(given) or not end.stale.isdisjoint(self.results):
            raise Immovable
        users = [(step, now) for step in self.users[buffer] - copies.keys() if (now := self.now[step])]
        moved = {step: relocated(now, buffer, place) for step, now in users}
        self.now.update({**moved, **dict.fromkeys(copies)})
        self.users[home] |= self.users.pop(buffer)
        self.outputs = rewriting.rename(self.outputs, {buffer: home})
        self.results = nodes.resources(self.outputs) if buffer in self.results else self.results
        # `check_numerics` compares a buffer after its last write.
        last = self.references.pop(buffer, None)
        if home in end.stale:
            self.references.pop(home, None)
            if last and place == home.whole:
                self.references[home] = last._replace(view=replace(last.view, buffer=home))


class _Walk:
    """Follows two buffers through the program as if `buffer` lay in `home`, and raises `Immovable` if that shows."""

    def __init__(self, coalescer: _Coalescer, buffer: Buffer, home: Buffer, copies: dict[Step, _Copy]) -> None:
        self.coalescer, self.buffer, self.home, self.copies = coalescer, buffer, home, copies
        self.both = frozenset[Resource]((buffer, home))
        self.steps = coalescer.users[buffer] | coalescer.users[home]
        pending = list(self.steps)
        while pending:
            if (parent := coalescer.parents.get(pending.pop())) and parent not in self.steps:
                self.steps.add(parent)
                pending.append(parent)
        # The result of a call has no memory until the call is made.
        self.is_assigned = any(
            home in step.own_writes and not isinstance(step, Kernel) for step in coalescer.users_of(home)
        )
        self.is_assigned &= home not in coalescer.program.given

    def run(self) -> _State:
        coalescer = self.coalescer
        top = sorted(self.steps - coalescer.parents.keys(), key=coalescer.order.__getitem__)
        return self._region(top, _State(self.both & coalescer.program.given, frozenset()))

    def _region(self, region: Iterable[Step], state: _State) -> _State:
        for step in region:
            if step in self.steps and (now := self.coalescer.now[step]):
                state = self._structured(step, now, state) if step.regions else self._step(step, now, state)
        return state

    def _structured(self, step: Step, now: Step, state: _State) -> _State:
        # A predicate is read again by every kernel under it, and a loop's history on every trip.
        if not self.both.isdisjoint(now.own_reads | now.own_writes):
            raise Immovable
        if isinstance(step, nodes.Switch):
            first, *others = (self._region(side, state) for side in step.regions)
            for other in others:
                first = first.join(other)
            return first
        while True:  # a loop may end before or after any of its regions
            after = joined = state
            for region in step.regions:
                joined = joined.join(after := self._region(region, after))
            if joined == state:
                return state
            state = joined

    def _step(self, step: Step, now: Step, state: _State) -> _State:
        reads, writes = now.reads & self.both, now.writes & self.both
        if reads & state.stale or Effect.ALIASES in now.effects or len(writes) > 1:
            raise Immovable
        if not writes:
            return state
        if not isinstance(now, Kernel):
            # A call's result is a tensor of its own, and only the library's is sure to be a new one.
            is_eager = isinstance(now, nodes.Call) and not now.is_library
            if self.buffer in writes or self.buffer in reads or is_eager:
                raise Immovable
        if self.buffer in writes and self.is_assigned and self.home not in state.written:
            raise Immovable
        if step in self.copies:
            return _State(self.both, frozenset())
        if writes & state.stale and not self._overwrites(now):
            raise Immovable
        return _State(state.written | writes, state.written - writes)

    def _overwrites(self, step: Step) -> bool:
        if not isinstance(step, Kernel):
            return True  # had it updated the buffer, it would have read it
        stores = [store for store in step.stores if store.access.buffer in self.both]
        access = stores[0].access
        count = sizes.product(step.sizes[axis] for axis in access.index.axes)
        is_whole = access.dtype == access.buffer.dtype and count == access.buffer.span
        return is_whole and step.when is None and not stores[0].scatters
