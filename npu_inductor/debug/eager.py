"""Runs an ATen graph op by op in eager, through its branches and loops, and keeps what `check_numerics` asks for."""

import collections
import itertools
import operator
import random
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from npu_inductor.frontend import higher_order_ops
from npu_inductor.frontend.decompositions import rng_ops
from npu_inductor.frontend.higher_order_ops import HigherOrderOp
from npu_inductor.frontend.lower import extern_calls, tensors, user_kernels
from npu_inductor.plan.steps import WAIT

# A node, after the control-flow nodes that lead to it; and the trip that each loop around it is on.
Path = tuple[fx.Node, ...]
Trips = tuple[int, ...]

_UNINITIALISED = {f"aten.{name}" for name in ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty")}


def identify(node: fx.Node) -> tuple[str, str]:
    """Identifies a node as a `Call` does, by its `op` and its origin's `node`."""
    return extern_calls.name_of(node.target), node.name


class EagerRun:
    """Keeps the values of the `wanted` paths, and the results of the `effects`, which must not run a second time."""

    def __init__(self, wanted: Collection[Path], effects: Collection[tuple[str, str]]) -> None:
        self.wanted, self.effects = wanted, effects
        self.values: dict[tuple[Path, Trips], list[torch.Tensor | None]] = {}
        self.results: dict[tuple[str, str], list[object]] = collections.defaultdict(list)
        self.has_undefined = False  # some elements hold `undefined`, since the graph asked for no value there
        self._seeds: random.Random | None = None

    def run(self, graph: fx.Graph, inputs: Sequence[Any], callers: Path = (), trips: Trips = ()) -> Any:
        env, seeds = dict(zip(graph.find_nodes(op="placeholder"), inputs)), self._seeds
        for node in graph.nodes:
            if node.op == "get_attr":
                env[node] = self.convert(operator.attrgetter(node.target)(graph.owning_module))
            elif node.op == "call_function":
                args, kwargs = fx.map_arg((node.args, node.kwargs), env.__getitem__)
                env[node] = self._call((*callers, node), trips, args, kwargs)
                self._keep((*callers, node), trips, env[node])
        self._seeds = seeds
        return fx.map_arg(graph.output_node().args[0], env.__getitem__)

    def convert(self, value: Any) -> Any:
        return value

    def effect(self, node: fx.Node, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        result = node.target(*args, **kwargs)  # type: ignore[operator]
        if extern_calls.name_of(node.target) in extern_calls.COLLECTIVES:  # its value is kept at once
            tensors.map_nest(operator.attrgetter(WAIT)(torch.ops), result)
        if self._seeds and node.target is rng_ops.ops.seed.default:
            result.fill_(self._seeds.getrandbits(63))
        self.results[identify(node)].append(result)
        return result

    def _keep(self, path: Path, trips: Trips, value: object) -> None:
        if path in self.wanted:
            parts = tensors.leaves(value)
            self.values[path, trips] = [part.clone() if isinstance(part, torch.Tensor) else None for part in parts]

    def _call(self, path: Path, trips: Trips, args: Any, kwargs: Any) -> object:
        node = path[-1]
        match kind := higher_order_ops.find(node.target):
            case HigherOrderOp.COND:
                return self.run(args[1 if args[0] else 2].graph, args[3], path, trips)
            case HigherOrderOp.SWITCH:
                return self.run(args[1][int(args[0])].graph, args[2], path, trips)
            case HigherOrderOp.SCAN:
                return self._scan(path, trips, *args)
            case HigherOrderOp.MAP:
                return self._scan(path, trips, args[0], (), *args[1:])
            case HigherOrderOp.INVOKE_SUBGRAPH:
                return self.run(args[0].graph, args[2:], path, trips)
            case HigherOrderOp.WHILE_LOOP | HigherOrderOp.WHILE_LOOP_STACK_OUTPUT:
                return self._loop(path, trips, kind is HigherOrderOp.WHILE_LOOP_STACK_OUTPUT, *args)
        name = extern_calls.name_of(node.target)
        if node.target is rng_ops.ops.reseed.default:  # a backward must draw what its forward drew
            self._seeds = random.Random(int(args[0]))
        if identify(node) in self.effects or name == user_kernels.LAUNCH:  # that has no wider form
            return self.effect(node, args, kwargs)
        args, kwargs = fx.node.map_aggregate((args, kwargs), self.convert)
        result = node.target(*args, **kwargs)  # type: ignore[operator]
        if name.rpartition(".")[0] in _UNINITIALISED:
            self.has_undefined = True
            result.fill_(undefined(result.dtype))
        return result

    def _scan(self, path: Path, trips: Trips, *args: Any) -> object:
        body, state, stacked, extra = args
        history = []
        for trip, rows in enumerate(zip(*stacked)):
            results = tensors.leaves(self.run(body.graph, (*state, *rows, *extra), path, (*trips, trip)))
            state = results[: len(state)]
            history.append(results[len(state) :])
        return [*state, *(None if parts[0] is None else torch.stack(parts) for parts in zip(*history))]

    def _loop(self, path: Path, trips: Trips, stack: bool, *args: Any) -> object:
        test, body, state, extra = args
        history = []
        for trip in itertools.count():
            if not tensors.leaves(self.run(test.graph, (*state, *extra), path, (*trips, trip)))[0]:
                break
            state = self.run(body.graph, (*state, *extra), path, (*trips, trip))
            history += [state] if stack else []
            self._keep(path, (*trips, trip), state)
        return [torch.stack(parts) for parts in zip(*history or [state])] if stack else state


class WideRun(EagerRun):
    """Repeats a run in float64. How far eager is from it tells how much of a difference is only rounding."""

    def __init__(self, first: EagerRun) -> None:
        super().__init__(first.wanted, first.effects)
        self.replays = {key: iter(results) for key, results in first.results.items()}

    def convert(self, value: object) -> object:
        if isinstance(value, torch.Tensor):
            return value.cpu().to(_widest(value.dtype))
        if isinstance(value, torch.dtype):
            return _widest(value)
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def effect(self, node: fx.Node, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        return next(self.replays[identify(node)])


def _widest(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def undefined(dtype: torch.dtype) -> float:
    if dtype.is_floating_point or dtype.is_complex:
        return float("nan")
    return 0 if dtype == torch.bool else torch.iinfo(dtype).max
