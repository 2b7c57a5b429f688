"""`freezing`: which inputs count as constants, and the guards that keep that true."""

import ctypes
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._guards import TracingContext

_SAMPLE_BYTES = 32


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
    if frozen:
        code, unchanged = ["___frozen_weights_unchanged()"], {"___frozen_weights_unchanged": _watch(frozen.values())}
        install_guard(
            source.make_guard(lambda builder, _: builder.add_python_lambda_leaf_guard_to_root(code, code, unchanged))
        )
    return frozen


def _watch(tensors: Iterable[torch.Tensor]) -> Callable[[], bool]:
    """Tells whether the weights lie where they did, and on the CPU, whether they begin with the same bytes.

    Fused optimizers, batch norm's statistics and writes through `.data` all pass by torch's count of updates.
    """
    references: list[Callable[[], Any]] = []
    addresses, memories = [], []
    for tensor in (tensor for tensor in tensors if tensor.layout == torch.strided):
        elements = tensor.numel() if tensor.is_contiguous() else 1
        length = min(elements * tensor.itemsize, _SAMPLE_BYTES) if tensor.is_cpu else 0
        references.append(weakref.ref(tensor))
        addresses.append(tensor.data_ptr())
        memories.append(memoryview((ctypes.c_char * length).from_address(tensor.data_ptr())))
    sample, address_of = b"".join(memories), torch.Tensor.data_ptr

    def unchanged() -> bool:
        try:  # the memory is read only once it is known to be there still
            return [address_of(reference()) for reference in references] == addresses and b"".join(memories) == sample
        except TypeError:  # a weight is gone
            return False

    return unchanged
