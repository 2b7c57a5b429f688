"""Captures a run of steps into device graphs, and picks the one that a call can replay.

A graph holds no tensor. A call allocates its results as eager code would, and replays the graph that was captured on
the addresses that its inputs and results have now. So results are the caller's own, and a graph touches only live
memory. A caching allocator gives a steady loop the same few addresses. A tensor whose address keeps changing is
*staged*: a slot with a fixed address stands in for it, at the cost of a copy. Where that is too dear, or the tensor is
one that the program updates, the call runs directly.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from npu_inductor.runtime.device_graphs import capture
from npu_inductor.runtime.device_graphs.memory import GraphMemory, copy_all, is_static
from npu_inductor.runtime.function_writer import Function
from npu_inductor.runtime.strides import empty_like

MAX_GRAPHS = 32  # for each segment
# For each set of sizes, this many graphs are captured at first sight. Later ones wait until their addresses recur.
_PROMPT_CAPTURES = 6
# So many of them stage nothing, in the hope that all addresses recur: `y = f(x)` in a loop alternates between two.
_HOPEFUL_CAPTURES = 2
# Once the cache is full, addresses must come this often before they push others out.
_HITS_WHEN_FULL = 4
# Slots are freed after this many calls without a copy. It doubles each time, so that they do not come and go for ever.
_IDLE_CALLS = 8

_Addresses = tuple[int, ...]
_Positions = tuple[int, ...]
_Sizes = tuple[str, bool]
_address = torch.Tensor.data_ptr


class Setup(NamedTuple):
    """Holds what a segment needs for one set of sizes."""

    kept: list[torch.Tensor]  # the results that only later steps read, which serve every call
    numbers: list[object]  # the symbols that it assigns
    spare: float  # the bytes that a call may stage; negative if no replay pays


class Code(NamedTuple):
    """Describes a segment's steps. Each of the generated functions takes the scalars first."""

    setup: Function  # gives the fields of `Setup`
    allocate: Function  # gives the results that leave the program
    captured: Function | None  # also takes the inputs and both kinds of result; None if the segment only allocates
    # A collective must be captured on every rank or on none, so no choice may then depend on what addresses repeat.
    communicates: bool


@dataclass(eq=False)
class _Sized:
    """Holds what is known about the calls with one set of sizes. Positions count the inputs, and then the results."""

    warmed: int | None = None  # the call that first ran directly, which builds and tunes the kernels
    setup: Setup | None = None
    prompt: int = _PROMPT_CAPTURES  # those that are left
    # For each position, its last few addresses, each with the call that first had it.
    history: defaultdict[int, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    slots: dict[int, torch.Tensor] = field(default_factory=dict)
    stagings: list[_Positions] = field(default_factory=list)  # those that have been captured, the shortest first
    last_staged: int = 0
    patience: int = _IDLE_CALLS

    def key(self, addresses: _Addresses, staged: _Positions) -> "_Key":
        placed = list(addresses)
        for k in staged:
            placed[k] = _address(self.slots[k]) if k in self.slots else -1
        return self, tuple(placed)

    def recurs(self, position: int, address: int, call: int) -> bool:
        """Notes an address, and tells whether an earlier call had it. The trips of a loop do not count."""
        seen = self.history[position]
        first = seen.setdefault(address, call)
        if len(seen) > MAX_GRAPHS:
            del seen[next(iter(seen))]
        return first != call


_Key = tuple[_Sized, _Addresses]


@dataclass
class _Captured:
    graph: capture.Graph | None
    last_call: int


@dataclass
class _Demand:
    first_call: int
    last_call: int
    earlier_calls: int = 0


class Segment:
    """Replays steps on scalars and tensors, or gives None, and the caller must then run them and call `ran`.

    It returns the tensors where they now are, then the results, and then the numbers. So what it wrote to a slot is
    seen by later steps, and they need not copy that tensor again. The inputs at `updated` are the caller's to see.
    """

    def __init__(self, memory: GraphMemory, code: Code, updated: frozenset[int], reads_storage: bool) -> None:
        self._memory, self._code, self._updated, self._reads_storage = memory, code, updated, reads_storage
        self._graphs: dict[_Key, _Captured] = {}
        self._sizes: OrderedDict[_Sizes, _Sized] = OrderedDict()
        self._demands: OrderedDict[_Key, _Demand] = OrderedDict()  # for graphs that have not been captured

    def __call__(self, scalars: tuple[object, ...], *tensors: torch.Tensor) -> list[object] | None:
        sizes, call = (repr(scalars), torch.are_deterministic_algorithms_enabled()), self._memory.call
        sized = self._sizes.get(sizes) or self._admit(sizes)
        self._sizes.move_to_end(sizes)
        if sized.warmed in (None, call):
            return None
        kept, numbers, spare = sized.setup or self._set_up(sized, scalars)
        if spare < 0:
            return None
        if sized.slots and call > sized.last_staged + sized.patience and self._memory.has_one_stream:
            sized.slots, sized.stagings = {}, []
            sized.patience *= 2
            sized.prompt = _PROMPT_CAPTURES  # freeing them moves other tensors
        placed = [*tensors, *self._code.allocate(*scalars)]
        addresses = tuple(map(_address, placed))
        found = self._graphs.get((sized, addresses)) or self._miss(sized, scalars, placed, addresses, len(tensors))
        if found is None:
            return None
        found.last_call = call
        if found.graph is not None:
            found.graph.replay()
        return [*placed, *kept, *numbers]

    def ran(self) -> None:
        """Notes that the steps have run directly, and so raise nothing at these sizes."""
        sized = self._sizes[next(reversed(self._sizes))]
        sized.warmed = sized.warmed or self._memory.call

    def _admit(self, sizes: _Sizes) -> _Sized:
        if len(self._sizes) >= 2 * MAX_GRAPHS:
            captured = {sized for sized, _ in self._graphs}
            del self._sizes[next(old for old, sized in self._sizes.items() if sized not in captured)]
        return self._sizes.setdefault(sizes, _Sized())

    def _set_up(self, sized: _Sized, scalars: tuple[object, ...]) -> Setup:
        with torch.inference_mode(False):  # they outlive this call, and an inference tensor is read-only outside one
            setup = Setup(*self._code.setup(*scalars))
        self._memory.own(setup.kept)
        sized.setup = setup._replace(kept=[]) if setup.spare < 0 else setup
        return sized.setup

    def _miss(
        self, sized: _Sized, scalars: tuple[object, ...], placed: list[torch.Tensor], addresses: _Addresses, inputs: int
    ) -> _Captured | None:
        """Finds or captures a graph for new addresses, and puts its slots among the tensors."""
        staged = (self._choose_as_all_ranks if self._code.communicates else self._choose)(sized, placed, addresses)
        if staged is None:
            if not self._has_graph(sized):
                sized.setup = None  # only sizes with a graph hold memory
            return None
        for k in staged:
            if k not in sized.slots:
                with torch.inference_mode(False):
                    sized.slots[k] = empty_like(placed[k])
                self._memory.own([sized.slots[k]])
        key, given = sized.key(addresses, staged), {k: placed[k] for k in staged if k < inputs}
        for k in staged:
            placed[k], sized.last_staged = sized.slots[k], self._memory.call
        found = self._graphs.get(key) or self._capture(key, staged, scalars, placed)
        stale = [k for k, tensor in given.items() if tensor is not placed[k]]
        copy_all([placed[k] for k in stale], [given[k] for k in stale])
        return found

    def _choose(self, sized: _Sized, placed: Sequence[torch.Tensor], addresses: _Addresses) -> _Positions | None:
        """Picks the fewest positions to stage with which there is a graph, or should be one now."""
        assert sized.setup
        call, spare = self._memory.call, sized.setup.spare
        served = next((staged for staged in sized.stagings if sized.key(addresses, staged) in self._graphs), None)
        suspects = served or range(len(placed))
        new = {k for k in suspects if not sized.recurs(k, addresses[k], call)}
        moved = served or tuple(k for k in suspects if len(sized.history[k]) > 1 and self._may_stage(k, placed[k]))
        moving = tuple(filter(new.__contains__, moved))

        def pays(staged: _Positions) -> bool:
            return sum(placed[k].nbytes for k in staged) <= spare

        is_prompt = sized.prompt > 0 and len(self._graphs) < MAX_GRAPHS
        if is_prompt and served is None and sized.prompt > _PROMPT_CAPTURES - _HOPEFUL_CAPTURES:
            sized.prompt -= 1
            return ()
        if len(self._graphs) >= MAX_GRAPHS and not self._has_graph(sized):
            return moving if pays(moving) and self._is_due((sized, ())) else None
        for staged in dict.fromkeys(((), moving, moved)):
            if staged == served or (pays(staged) and self._is_due(sized.key(addresses, staged))):
                return staged
        # Staging all that has ever moved gives the graph that serves most calls to come.
        chosen = next(filter(pays, (moved, moving)), None) if is_prompt else None
        sized.prompt -= chosen is not None
        return chosen

    def _choose_as_all_ranks(
        self, sized: _Sized, placed: Sequence[torch.Tensor], addresses: _Addresses
    ) -> _Positions | None:
        """Stages all that could move."""
        assert sized.setup
        if sized.stagings and sized.key(addresses, sized.stagings[0]) in self._graphs:
            return sized.stagings[0]
        staged = tuple(k for k, tensor in enumerate(placed) if self._may_stage(k, tensor))
        is_prompt, key = sized.prompt > 0 and len(self._graphs) < MAX_GRAPHS, sized.key(addresses, staged)
        if sum(placed[k].nbytes for k in staged) > sized.setup.spare or not (is_prompt or self._is_due(key)):
            return None
        sized.prompt -= is_prompt
        return staged

    def _has_graph(self, sized: _Sized) -> bool:
        return any(owner is sized for owner, _ in self._graphs)

    def _may_stage(self, position: int, tensor: torch.Tensor) -> bool:
        reaches_beyond = self._reads_storage and tensor.untyped_storage().nbytes() != tensor.nbytes
        return not (position in self._updated or reaches_beyond or is_static(tensor))

    def _is_due(self, key: _Key) -> bool:
        """Notes that a call could use this graph, and tells whether enough calls have."""
        call = self._memory.call
        demand = self._demands.setdefault(key, _Demand(call, call))
        demand.earlier_calls += demand.last_call != call
        demand.last_call = call
        self._demands.move_to_end(key)
        if len(self._demands) > 4 * MAX_GRAPHS:
            self._demands.popitem(last=False)
        if len(self._graphs) < MAX_GRAPHS:
            return demand.earlier_calls > 0
        if demand.earlier_calls < _HITS_WHEN_FULL:
            return False
        # A graph that has served in the same time stays, or a long cycle of addresses would be captured without end.
        del self._demands[key]
        return any(captured.last_call < demand.first_call for captured in self._graphs.values())

    def _capture(
        self, key: _Key, staged: _Positions, scalars: tuple[object, ...], placed: Sequence[torch.Tensor]
    ) -> _Captured:
        memory, sized, graph = self._memory, key[0], None
        assert sized.setup
        if self._code.captured:
            # What the device makes for a graph outlives this call's mode.
            own_mode = torch.inference_mode(torch.is_inference_mode_enabled())
            with torch.inference_mode(False), memory.capturing() as graph, own_mode, torch.no_grad():
                self._code.captured(*scalars, *placed, *sized.setup.kept)
        self._demands.pop(key, None)
        self._graphs[key] = made = _Captured(graph, memory.call)
        if staged and staged not in sized.stagings:
            sized.stagings = sorted([staged, *sized.stagings[: MAX_GRAPHS - 1]], key=len)
        if len(self._graphs) > MAX_GRAPHS:
            self._evict()
        return made

    def _evict(self) -> None:
        oldest = min(self._graphs, key=lambda key: self._graphs[key].last_call)
        torch.accelerator.current_stream(self._memory.device.index).synchronize()  # it may be running
        del self._graphs[oldest]
        if not self._has_graph(oldest[0]):
            oldest[0].setup, oldest[0].slots, oldest[0].stagings = None, {}, []
