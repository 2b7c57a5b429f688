"""Takes apart weights that are tensor subclasses, such as torchao's, so that an artifact holds only plain tensors."""

from collections.abc import Iterator

import torch
from torch import fx
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from npu_inductor.exporter import graph_edits

_ACCESS = "export.access_subclass_inner_tensor.default"


def plain_parts(node: fx.Node, name: str, weight: object) -> Iterator[tuple[fx.Node, str, object]]:
    """Replaces a weight's placeholder by one for each of its plain tensors that is used. Yields each with its name."""
    if not is_traceable_wrapper_subclass(weight):
        yield node, name, weight
        return
    graph, (fields, context) = node.graph, weight.__tensor_flatten__()
    with graph.inserting_before(node):
        parts = {field: graph.placeholder(f"{node.name}_{field}") for field in fields}
    for user in [user for user in node.users if str(user.target) == _ACCESS]:
        graph_edits.substitute(user, parts[str(user.args[1])])
    if node.users:  # the subclass dispatches these ops itself, so it is put together again for the trace
        unflatten, layout = weight.__tensor_unflatten__, (weight.shape, weight.stride())

        def rebuild(inner: dict[str, torch.Tensor]) -> torch.Tensor:
            return unflatten(dict(inner), context, *layout)

        with graph.inserting_before(next(other for other in graph.nodes if other.op != "placeholder")):
            node.replace_all_uses_with(graph.call_function(rebuild, (parts,)))
    graph.erase_node(node)
    for field, part in parts.items():
        if part.users:
            yield from plain_parts(part, f"{name}.{field}", getattr(weight, field))
        else:
            graph.erase_node(part)
