"""Compiles a program without running it, by calling it on fake tensors, which have a layout and no memory."""

import contextlib
import copy
import gc
import pickle
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import fx
from torch._functorch import config as functorch_config
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

from npu_inductor.frontend import limits
from npu_inductor.frontend.dynamo import aot, torch_api
from npu_inductor.frontend.dynamo.torch_api import Compiled
from npu_inductor.frontend.higher_order_ops import graph_modules
from npu_inductor.options import Options

Value = TypeVar("Value")
Other = TypeVar("Other")
_MODE = FakeTensorMode(allow_non_fake_inputs=True)


def _fake(value: Any, device: torch.device, mode: FakeTensorMode = _MODE) -> Any:
    """Returns a fake tensor like this one, on `device` if it was on meta. A scalar gets its example's value."""
    if not isinstance(value, torch.Tensor):
        return torch_api.example_value(value)
    shape, strides = ([*map(torch_api.example_value, sizes)] for sizes in (value.shape, value.stride()))
    place = device if value.is_meta else value.device
    with mode:
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=place, requires_grad=value.requires_grad)


class FakeCopier(TorchFunctionMode):
    """Deep-copies the user's objects with fake tensors in them, so that nothing of theirs is changed."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.devices: list[torch.device] = []  # where the originals are

    def copy(self, function: Callable[..., object], args: Value, kwargs: Other) -> tuple[Any, Value, Other]:
        """Copies a call. A plain function also gets its own copies of its closure and of the globals that it names."""
        if not isinstance(function, types.FunctionType):
            return self._deep_copy((function, args, kwargs))
        named = {name: function.__globals__[name] for name in _names(function.__code__) & function.__globals__.keys()}
        held = [cell.cell_contents for cell in function.__closure__ or ()]
        named, held, defaults, args, kwargs = self._deep_copy((named, held, function.__defaults__, args, kwargs))
        cells = tuple(map(types.CellType, held))
        made = types.FunctionType(function.__code__, function.__globals__ | named, function.__name__, defaults, cells)
        made.__kwdefaults__ = function.__kwdefaults__
        return made, args, kwargs

    def _deep_copy(self, value: Value) -> Value:
        shared = _stand_ins(value, self.device)
        with self:
            return copy.deepcopy(value, shared)

    def __torch_function__(
        self, func: Any, kinds: object, args: Sequence[Any] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        if func not in (torch.Tensor.__deepcopy__, torch.Tensor.clone):  # a parameter copies itself by `clone`
            return func(*args, **kwargs or {})
        self.devices.append(args[0].device)
        made = _fake(args[0], self.device)
        if address := getattr(args[0], "_dynamo_static_input_type", None):
            made._dynamo_static_input_type = address
        return made


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


def _stand_ins(root: object, device: torch.device) -> dict[int, object]:
    """Maps by identity what is not copied: the meta device to `device`, and a lock or a Python module to itself."""
    shared, seen, pending = dict[int, object](), set(), [root]
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, torch.Tensor | type | types.FunctionType | str):
            continue
        seen.add(id(value))
        if isinstance(value, torch.device) and value.type == "meta":
            shared[id(value)] = device
        try:
            value.__reduce_ex__(4)
        except (TypeError, pickle.PickleError):
            if not hasattr(type(value), "__deepcopy__"):
                shared[id(value)] = value
        else:
            pending += gc.get_referents(value)
    return shared


def preferring(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Lets Dynamo trace tensors on this device together with meta tensors that no copy has reached."""
    return functorch_config.patch(fake_tensor_prefer_device_type=device.type)


def compile_graphs(
    module: fx.GraphModule,
    inputs: Sequence[object],
    device: torch.device,
    build: Callable[[fx.GraphModule], object],
    options: Options,
) -> Compiled:
    """Hands `build` each ATen graph as it would be on `device`. The returned function only makes fake tensors."""

    def compiler(graph: fx.GraphModule, _: Sequence[torch.Tensor]) -> Compiled:
        aot.mark_static_inputs(graph)
        with torch_api.outside_tracing():
            build(graph)
        results: Any = fx.map_arg(graph.graph.output_node().args[0], lambda node: node.meta["val"])
        return aot.boxed(lambda _: [_fake(result, device) for result in results])

    def placed(value: Any) -> Any:
        return device if isinstance(value, torch.device) and value.type == "meta" else value

    limits.check(module)
    for graph in graph_modules(module):
        for node in graph.graph.nodes:
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), placed)
        graph.recompile()
    mode = TracingContext.get().fake_mode
    assert mode
    faked = [_fake(value, device, mode) if isinstance(value, torch.Tensor) else value for value in inputs]
    traced = aot.trace(module, faked, compiler, compiler, options)
    return lambda *args: traced(*(arg if isinstance(arg, torch_api.FakeTensor) else _fake(arg, device) for arg in args))
