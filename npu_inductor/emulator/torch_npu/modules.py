"""Builds what `import torch_npu` gives. Its modules exist only in `sys.modules`, so they never shadow real ones."""

import functools
import importlib
import importlib.abc
import importlib.machinery
import sys
import warnings
from collections.abc import Callable
from types import ModuleType

import torch
from torch._dynamo.backends import registry

from npu_inductor.emulator.device import graphs, machine, storage_formats, streams
from npu_inductor.emulator.torch_npu import conditional_nodes, format_cast, npu, testing

_global_npu_backend: dict[str, Callable[..., registry.CompiledFn]] = {}
_EXPOSED_OPS = ("_npu_dropout", *(f"npu_fusion_attention{suffix}" for suffix in ("", "_grad", "_v3", "_grad_v3")))
_EXPOSED_OPS += ("npu_weight_quant_batchmatmul", "npu_quant_matmul", "npu_convert_weight_to_int4pack")
_FUSED_OPS = """rms_norm add_rms_norm swiglu rotary_mul dynamic_quant fused_infer_attention_score grouped_matmul
    moe_gating_top_k_softmax moe_init_routing_v2 moe_token_unpermute"""
_EXPOSED_OPS += tuple(f"npu_{name}" for name in _FUSED_OPS.split())
_NODES_MODULE = "torch_npu.npu._npugraph_conditional_nodes"
_NODE_CALLS = {
    name: vars(graphs.NPUGraph)[name]
    for name in ("get_currently_capturing_graph", "begin_capture_to_if_node", "end_capture_to_conditional_node")
}
_WHILE_CALLS = {
    name: vars(graphs.NPUGraph)[name]
    for name in ("begin_capture_to_while_node", "set_conditional_handle_for_current_node")
}


def add_module(name: str, **members: object) -> ModuleType:
    """Makes a module importable, as a child of one that is already imported."""
    module = ModuleType(name, "A stand-in from npu_inductor.emulator. No Ascend hardware or software is behind it.")
    module.__spec__ = importlib.machinery.ModuleSpec(name, loader=None, origin="emulator", is_package=True)
    module.__path__ = []
    vars(module).update(members)
    publish(name, module)
    return module


def publish(name: str, module: ModuleType) -> None:
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


def _members(module: ModuleType, names: str) -> dict[str, object]:
    return {name: getattr(module, name) for name in names.split()}


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Builds the stand-in inside `import torch_npu`, so that hooks on that import run as they do for the real one."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        return (
            importlib.machinery.ModuleSpec(name, self, origin="emulator", is_package=True)
            if name == "torch_npu"
            else None
        )

    def exec_module(self, module: ModuleType) -> None:
        _fill(module)


def install() -> None:
    sys.modules.pop("torch_npu", None)  # It may be None there, to keep it from being imported.
    sys.meta_path.append(importer := _Importer())
    try:
        importlib.import_module("torch_npu")
    finally:
        sys.meta_path.remove(importer)


def _fill(root: ModuleType) -> None:
    vars(root).update(
        Format=storage_formats.Format,
        **_members(format_cast, "get_npu_format npu_format_cast npu_format_cast_"),
    )
    add_module(
        "torch_npu._C",
        _npu_getCurrentRawStream=streams.raw_stream,
        _NPUDeviceProperties=npu.DeviceProperties,
    )
    versions = _members(npu, "get_cann_version _is_gte_cann_version")
    add_module("torch_npu.utils", **versions)
    add_module("torch_npu.dynamo", _global_npu_backend=_global_npu_backend)

    publish("torch_npu.npu", npu)
    add_module("torch_npu.npu.utils", **versions, **_members(streams, "current_device current_stream synchronize"))
    add_module("torch_npu.npu.streams", **_members(streams, "Event Stream"))
    add_module(
        "torch_npu.npu.graphs", **_members(graphs, "NPUGraph graph graph_pool_handle is_current_stream_capturing")
    )
    seeding = "manual_seed manual_seed_all get_rng_state get_rng_state_all set_rng_state set_rng_state_all"
    add_module("torch_npu.npu.random", **_members(npu, seeding))
    add_module(
        "torch_npu.npu.amp",
        autocast=functools.partial(_autocast, "npu"),
        GradScaler=functools.partial(torch.amp.GradScaler, "npu"),
    )

    add_module("torch_npu.testing")
    add_module("torch_npu.testing.testcase", **_members(testing, "TestCase run_tests"))
    add_module("torch_npu.testing.common_utils", **_members(testing, "SupportedDevices create_common_tensor"))
    _take_backend_name()


def bind(played: machine.Machine) -> None:
    """Gives the modules the names that one release has, and takes away those that it lacks."""
    root = sys.modules["torch_npu"]
    vars(root)["__version__"] = f"{played.stack.torch_npu}+emulator"
    for name in _EXPOSED_OPS:
        _set_or_remove(root, name, getattr(torch.ops.npu, name, None))
    _set_or_remove(root._C, "_npu_getCurrentRawStreamNoWait", played.stack.has_nowait_stream and streams.raw_stream)
    for name, call in _NODE_CALLS.items():
        _set_or_remove(graphs.NPUGraph, name, played.binds_if_nodes and call)
    for name, call in _WHILE_CALLS.items():
        _set_or_remove(graphs.NPUGraph, name, played.while_nodes and call)
    if played.binds_if_nodes:
        publish(_NODES_MODULE, conditional_nodes)
    elif sys.modules.pop(_NODES_MODULE, None):
        delattr(npu, _NODES_MODULE.rpartition(".")[2])


def _set_or_remove(owner: object, name: str, value: object) -> None:
    if value:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)


def _autocast(device: str, enabled: bool = True, dtype: torch.dtype = torch.float16, **kwargs: bool) -> torch.autocast:
    return torch.autocast(device, dtype, enabled, **kwargs)


def _take_backend_name() -> None:
    registry._lazy_import()
    registry._COMPILER_FNS.pop("npu", None)  # Dynamo may have loaded our entry point under this name already.
    registry.register_backend(_vendor_backend, "npu")


def _vendor_backend(
    graph_module: torch.fx.GraphModule, example_inputs: list[torch.Tensor], **kwargs: object
) -> registry.CompiledFn:
    """Stands in for torchair, and like it gives way to an entry in `_global_npu_backend`."""
    if "npu" in _global_npu_backend:
        return _global_npu_backend["npu"](graph_module, example_inputs, **kwargs)
    _warn_once()
    return importlib.import_module("npu_inductor.backend").backend(graph_module, example_inputs, **kwargs)


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        'backend="npu" reaches npu_inductor on the emulator, but on a card it would not: there torch_npu owns that '
        'name. Call npu_inductor.register() first, or use backend="npu_inductor".',
        stacklevel=2,
    )
