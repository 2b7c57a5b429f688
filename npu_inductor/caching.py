"""Spares a compile its tracing and lowering when an earlier process has done them.

An ATen graph's key leads to its plan. A Dynamo graph's key leads to the keys of its ATen graphs, and to what
AOTAutograd noted about them. A graph with no entry of the second kind is traced again, and may still have the first.
"""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import fx

from npu_inductor import pipeline
from npu_inductor.debug.stages import DUMP_VARIABLE
from npu_inductor.frontend import calls, fingerprint, torch_api, tracing, wrappers
from npu_inductor.frontend.assumptions import Assumptions
from npu_inductor.frontend.fingerprint import Uncacheable
from npu_inductor.options import Options
from npu_inductor.runtime import capture, records, store, weights
from npu_inductor.runtime.executor import Executable
from npu_inductor.runtime.interface import CachedPlan, CachedTrace

log = logging.getLogger(__name__)
T = TypeVar("T")
Compiler = Callable[[Any, Sequence[Any]], Callable[..., Any]]


class _Miss(Exception):
    pass


@dataclasses.dataclass
class _Known:
    """Stands in for an ATen graph that was not traced."""

    key: str
    found: tuple[CachedPlan, memoryview] | None = None


class Cache:
    """For one graph of Dynamo's. `trace` stands in for `tracing.trace`, and `build` for `pipeline.build`."""

    def __init__(self, options: Options) -> None:
        self.options = options
        turned_off = os.environ.get("NPU_INDUCTOR_PLAN_CACHE") == "0" or torch_api.caches_are_disabled()
        # Dumps and checks need the stages to run.
        self.is_on = not (turned_off or options.check_numerics or os.environ.get(DUMP_VARIABLE))
        self._keys: list[str] = []  # of the graphs that were built and are in the cache

    def trace(
        self, module: fx.GraphModule, example_inputs: Sequence[Any], training: Compiler, inference: Compiler
    ) -> Callable[..., Any]:
        key = None
        if self.is_on and wrappers.IS_SUPPORTED:
            with _or_else("traced"):
                sizes = Assumptions()
                key = fingerprint.of_dynamo_graph(module, example_inputs, self.options, sizes.text())
        if key is not None:
            with contextlib.suppress(_Miss):
                return self._replay(key, sizes, example_inputs, training, inference)
        pipeline.anticipate(module, example_inputs, self.options)
        if key is None:
            return tracing.trace(module, example_inputs, training, inference)
        return self._record(key, sizes, module, example_inputs, training, inference)

    def _replay(
        self, key: str, sizes: Assumptions, inputs: Sequence[Any], training: Compiler, inference: Compiler
    ) -> Callable[..., Any]:
        entry, pickled = _read("graphs", key, CachedTrace)
        if not sizes.hold(entry.guards):
            raise _Miss
        notes = wrappers.loads(bytes(pickled))
        wrappers.adopt(notes)
        if len(entry.graphs) == 1:
            forward, backward = inference(_Known(entry.graphs[0]), inputs), None
        else:
            # Both are read now: by the time of the backward it would be too late to trace.
            first, second = (_Known(graph, _find(graph, sizes)) for graph in entry.graphs)
            forward, backward = training(first, inputs), _on_first_call(lambda: training(second, ()))
        sizes.install(entry.guards)
        log.info("found graph %s", key)
        return wrappers.wrap(notes, forward, backward, entry.detached)

    def _record(
        self,
        key: str,
        sizes: Assumptions,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        training: Compiler,
        inference: Compiler,
    ) -> Callable[..., Any]:
        """The entry is written once tracing has ended and all is built. A backward may wait until it first runs."""
        seen: dict[str, Any] = {}

        def save() -> None:
            if "guards" in seen and len(self._keys) == seen["graphs"]:
                with _or_else("traced"):
                    entry = CachedTrace(tuple(self._keys), seen["guards"], seen.get("detached", ()))
                    _write("graphs", key, entry, wrappers.dumps(seen["notes"]))

        def watched(compiler: Compiler, graphs: int) -> Compiler:
            def compile_and_note(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
                compiled = compiler(graph, inputs)
                if "notes" in seen:
                    seen["detached"] = wrappers.without_gradient(graph, seen["notes"])
                    save()
                else:
                    seen.update(notes=wrappers.current_notes(), graphs=graphs, inputs=len(inputs))
                return compiled

            return compile_and_note

        count, alias_guards = len(example_inputs), wrappers.alias_guards()
        wrapped = tracing.trace(module, example_inputs, watched(training, 2), watched(inference, 1))
        with _or_else("traced"):
            if seen.get("inputs") != count or wrappers.alias_guards() != alias_guards:
                raise Uncacheable("it updates an input that shares memory with another, or has effects")
            seen["guards"] = sizes.added()
            save()
        return wrapped

    def build(self, graph: Any, frozen: Mapping[int, torch.Tensor]) -> Executable:
        live = {f"input {position}": value for position, value in frozen.items()}
        if isinstance(graph, _Known):
            with _or_else("traced"):
                return _load(*(graph.found or _find(_with_values(graph.key, frozen), Assumptions())), live)
            raise _Miss
        name = None
        if self.is_on:
            with _or_else("lowered"):
                sizes = Assumptions()
                key = fingerprint.of_aten_graph(graph, self.options, sizes.text())
                name = _with_values(key, frozen)
        if name is None:
            return pipeline.build(graph, self.options, frozen)
        live |= {f"attribute {k}": value for k, value in enumerate(fingerprint.tensor_attributes(graph))}
        with contextlib.suppress(_Miss):
            executable = _load(*_find(name, sizes), live)
            self._keys.append(key)
            return executable
        executable = pipeline.build(graph, self.options, frozen)
        with _or_else("lowered"):
            _save(name, executable, sizes, live)
            self._keys.append(key)
        return executable


@contextlib.contextmanager
def _or_else(what: str) -> Iterator[None]:
    try:
        yield
    except Uncacheable as reason:
        log.info("this graph is %s in every process, as %s", what, reason)


def _on_first_call(make: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    made = functools.cache(make)
    return lambda args: made()(args)


def _with_values(key: str, frozen: Mapping[int, torch.Tensor]) -> str:
    values = [f"{position} {fingerprint.of_values(value)}" for position, value in frozen.items()]
    return fingerprint.digest(key, *values) if values else key


def _read(section: str, name: str, kind: type[T]) -> tuple[T, memoryview]:
    if (data := store.read(section, name)) is None:
        raise _Miss
    end = data.index(b"\n")
    return records.loads(data[:end], kind), memoryview(data)[end + 1 :]


def _write(section: str, name: str, entry: Any, rest: bytes) -> None:
    store.write(section, name, records.dumps(entry) + b"\n" + rest)


def _find(name: str, sizes: Assumptions) -> tuple[CachedPlan, memoryview]:
    entry, packed = _read("plans", name, CachedPlan)
    if not sizes.hold(entry.guards):
        raise _Miss
    # Only trying tells whether a device has conditional nodes, so that is no part of the key.
    made_for = entry.plan.has_nodes
    if made_for is not None and capture.probe_nodes(torch.device(entry.plan.device)) not in (None, made_for):
        raise _Miss
    sizes.install(entry.guards)
    log.info("found plan %s", name)
    return entry, packed


def _load(entry: CachedPlan, packed: memoryview, live: Mapping[str, torch.Tensor]) -> Executable:
    constants = {name: live[source].detach() for name, source in entry.live.items() if source in live}
    if stored := {name: weight for name, weight in entry.weights.items() if name not in constants}:
        aligned = weights.room(len(packed), bytes(packed[:8]))
        aligned[:] = packed
        for name, value in weights.unpack(stored, aligned).items():
            constants[name] = weights.move(value, stored[name].device)
    for fallback in entry.plan.fallbacks:
        if fallback.kind == "OLD_CANN":
            calls.warn_of_round_trip(fallback.op, fallback.location, fallback.reason)
    return Executable(entry.plan, constants)


def _save(name: str, executable: Executable, sizes: Assumptions, live: Mapping[str, torch.Tensor]) -> None:
    def place(tensor: torch.Tensor) -> tuple[Any, ...]:
        return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()

    constants = executable.constants
    if not all(map(weights.is_storable, constants.values())):
        raise Uncacheable("it calls Python, or holds an object that cannot be stored")
    sources = {place(value): source for source, value in live.items()}
    provided = {constant: sources[place(value)] for constant, value in constants.items() if place(value) in sources}
    # An attribute is stored too, for when its graph is not traced.
    stored = {key: value for key, value in constants.items() if not provided.get(key, "").startswith("input")}
    if sum(value.nbytes for value in stored.values()) > store.limit() / 2:
        raise Uncacheable("its constants would fill the cache")
    layouts, packed = weights.pack(stored) if stored else ({}, b"")
    _write("plans", name, CachedPlan(executable.plan, sizes.added(), layouts, provided), packed)
