"""Guards which updated inputs share memory with others. Tracing settles that, and torch never checks it again."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._guards import TracingContext


def guard(module: fx.GraphModule, example_inputs: Sequence[Any]) -> None:
    """A later call in which they share otherwise compiles anew."""
    context = TracingContext.try_get()
    placeholders = module.graph.find_nodes(op="placeholder")
    if not (context and (facts := context.fw_metadata) and len(facts.input_info) == len(placeholders)):
        return
    watched = [
        (node.meta["grapharg"].source, value, given.mutates_data)
        for node, value, given in zip(placeholders, example_inputs, facts.input_info)
        if type(value) in (torch.Tensor, torch.nn.Parameter)
        and torch._C._has_storage(value)
        and "grapharg" in node.meta
    ]
    updated = [position for position, (_, _, is_updated) in enumerate(watched) if is_updated]
    if not updated or len(watched) < 2:
        return

    def sharers(*tensors: torch.Tensor) -> list[int]:
        storages = list(map(torch._C._storage_address, tensors))  # type: ignore[attr-defined]
        counts = Counter(storages)
        return [counts[storages[position]] for position in updated]

    def install(builder: Any, _: Any) -> None:
        names = ", ".join(builder.arg_ref(source.make_guard(install)) for source, _, _ in watched)
        code = [f"___sharers({names}) == {expected}"]
        builder.add_python_lambda_leaf_guard_to_root(code, code, {**_get_closure_vars(), "___sharers": sharers})

    expected = sharers(*(value for _, value, _ in watched))
    install_guard(watched[0][0].make_guard(install))
