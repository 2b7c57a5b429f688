"""`freezing`: which inputs count as constants, and the guards that keep that true."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._guards import TracingContext


def weights(module: fx.GraphModule, example_inputs: Sequence[Any]) -> dict[int, torch.Tensor]:
    """The parameters and buffers among the inputs of Dynamo's graph, by position."""
    found = {}
    for position, (node, value) in enumerate(zip(module.graph.find_nodes(op="placeholder"), example_inputs)):
        is_buffer = type(value) is torch.Tensor and "_buffers_" in node.name
        traced = node.meta.get("example_value")
        if (type(value) is torch.nn.Parameter or is_buffer) and "grapharg" in node.meta and traced is not None:
            if all(isinstance(size, int) for size in traced.shape):
                found[position] = value
    return found


def freeze(module: fx.GraphModule, example_inputs: Sequence[Any]) -> dict[int, torch.Tensor]:
    """The weights that the graph being compiled leaves unchanged.

    Dynamo shares code between the instances of a class, so they are guarded: another one, or an update, recompiles.
    """
    facts = TracingContext.get().fw_metadata
    assert facts
    written = {k for k, given in enumerate(facts.input_info) if given.mutates_data or given.mutates_metadata}
    frozen = {position: value for position, value in weights(module, example_inputs).items() if position not in written}
    placeholders = module.graph.find_nodes(op="placeholder")
    for position, value in frozen.items():
        source = placeholders[position].meta["grapharg"].source
        install_guard(source.make_guard(GuardBuilder.ID_MATCH))
        if not value.is_inference():  # those keep no count of their updates
            install_guard(AttrSource(source, "_version").make_guard(GuardBuilder.EQUALS_MATCH))
    return frozen
