"""Finds where a copy would be told from the tensor that Python would have passed on.

The results of `cond` and `while_loop` are new tensors, whereas `y = x` in a side makes one tensor of the two. That
shows only if one is later updated in place while the other can still be read.
"""

import dataclasses
from collections.abc import Iterable, Mapping

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

DATA = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]  # what `.data` is in Dynamo's graph


def storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def _storages(nodes: Iterable[fx.Node]) -> set[int]:
    values = tree_leaves([node.meta.get("example_value") for node in nodes])
    return {storage(value) for value in values if isinstance(value, torch.Tensor)}


@dataclasses.dataclass
class _Pair:
    """Holds two tensors that may be one in eager, from a node on."""

    location: str
    name: str
    since: fx.Node
    tensors: tuple[torch.Tensor, torch.Tensor]
    versions: tuple[int, int]


@dataclasses.dataclass
class Copy:
    """Says which tensors a result may stand for."""

    name: str
    tensor: torch.Tensor
    originals: list[torch.Tensor]


class Aliases:
    def __init__(self) -> None:
        self.tensors: dict[int, torch.Tensor] = {}  # by storage, which they keep from being reused
        self.originals: dict[int, set[int]] = {}
        self.pairs: list[_Pair] = []
        self.numbers: dict[int, tuple[str, str]] = {}  # tensors that stand for a Python number on some path

    def add(self, location: str, since: fx.Node, copies: list[Copy], versions: Mapping[int, int]) -> None:
        """Notes the results of a statement. `versions` has those of the tensors that have changed since the node."""
        for copy in copies:
            self.tensors.update((storage(tensor), tensor) for tensor in (copy.tensor, *copy.originals))
            self.originals[storage(copy.tensor)] = set(map(storage, copy.originals))
        reach = {place: self._reach(place) for place in self.tensors}
        for copy in copies:
            own = storage(copy.tensor)
            for place, other in self.tensors.items():
                if place != own and reach[own] & reach[place]:
                    then = versions.get(own, copy.tensor._version), versions.get(place, other._version)
                    self.pairs.append(_Pair(location, copy.name, since, (copy.tensor, other), then))

    def add_number(self, location: str, name: str, tensor: torch.Tensor) -> None:
        self.tensors[storage(tensor)] = tensor
        self.numbers[storage(tensor)] = location, name

    def _reach(self, start: int) -> set[int]:
        found, pending = {start}, [start]
        while pending:
            new = self.originals.get(pending.pop(), set()) - found
            found |= new
            pending += new
        return found

    def hazard(self, graph: fx.Graph, is_partial: bool) -> tuple[str, str] | None:
        """Returns a statement that has to stay Python, and why. After a partial graph, anything may be updated."""
        results = _storages(graph.output_node().all_input_nodes)
        for place in (place for result in results for place in self._reach(result) if place in self.numbers):
            location, name = self.numbers[place]
            return location, f"{name} is a tensor on one path and a Python number on another"
        outside = results | _storages(graph.find_nodes(op="placeholder")) if is_partial else set()
        aside = graph.find_nodes(op="call_function", target=DATA)
        written = _storages(node for node in aside if node.meta["example_value"]._version)  # `.data` counts for itself
        for pair in self.pairs:
            places = [storage(tensor) for tensor in pair.tensors]
            if outside.issuperset(places):
                return pair.location, f"{pair.name} may be another tensor, which code after a graph break could update"
            for tensor, version, other in zip(pair.tensors, pair.versions, reversed(places)):
                if (tensor._version != version or storage(tensor) in written) and other in _visible_after(pair.since):
                    return pair.location, f"{pair.name} may be another tensor, and one of the two is updated in place"
        return None


def _visible_after(start: fx.Node) -> set[int]:
    nodes = list(start.graph.nodes)
    read = [used for node in nodes[nodes.index(start) + 1 :] for used in node.all_input_nodes]
    return _storages([*start.graph.find_nodes(op="placeholder"), *read])
