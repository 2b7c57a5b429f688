"""Cache keys: all that a graph's compilation depends on, as text. What has no faithful text is not cached."""

import dataclasses
import enum
import functools
import hashlib
import operator
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._functorch import config as functorch_config
from torch._ops import OpOverloadPacket
from torch.fx.experimental import _config as symbolic_config
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from npu_inductor.errors import ToolchainError
from npu_inductor.frontend import torch_api
from npu_inductor.options import Options
from npu_inductor.runtime import toolchain, weights
from npu_inductor.targets import selection

_TORCH = os.path.dirname(torch.__file__) + os.sep
_LITERAL = (
    *(type(None), type(Ellipsis), bool, int, float, complex, str, bytes),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_SEQUENCES = (tuple, list, torch.Size, fx.immutable_collections.immutable_list)
# What these do is settled by the versions in the key. Anything else may run the user's code while it is traced.
_NAMESPACES = ("aten", "prims", "npu", "npu_inductor")
_MODULES = (
    *("_operator", "math", "torch", "torch.functional", "torch.nn.functional", "torch._tensor", "torch._C"),
    *("torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft", "torch.amp.autocast_mode"),
    *("torch.nn.attention", "torch.autograd.grad_mode"),
)
_HIGHER_ORDER = (
    *("cond", "while_loop", "while_loop_stack_output", "map_impl", "scan", "associative_scan", "wrap"),
    *("autograd_function_apply", "tag_activation_checkpoint"),
)
_NODE_FACTS = ("stack_trace", "custom", "recompute")
_STORAGE_SETTINGS = ("NPU_INDUCTOR_CACHE_DIR", "NPU_INDUCTOR_CACHE_MAX_MB", "NPU_INDUCTOR_PLAN_CACHE")


class Uncacheable(Exception):
    """It says why."""


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="backslashreplace")).hexdigest()[:40]


def _own_code() -> str:
    """A version number would miss an edited checkout."""
    package = Path(__file__).parents[1]
    roots = (package, package.parent / "codegen_templates")
    files = [path for root in roots for path in sorted(root.rglob("*")) if path.suffix in (".py", ".h", ".cpp", ".j2")]
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in files)).hexdigest()


_OWN_CODE = _own_code()  # now, while the files are those that were imported


def of_values(tensor: torch.Tensor) -> str:
    if not weights.is_storable(tensor):
        raise Uncacheable(f"it holds a {type(tensor).__name__} that cannot be stored")
    data = hashlib.sha256(weights.memory(tensor).view(torch.uint8).numpy().data)
    return f"{tensor.dtype} {tensor.device} {tensor.shape} {tensor.stride()} {data.hexdigest()}"


def of_aten_graph(module: fx.GraphModule, options: Options, sizes: str) -> str:
    """Every node's traced value is in it, so it is sound for custom ops too."""
    text = _Text("val")
    return digest(*text.graph(module), sizes, _settings(options, text.devices))


def of_dynamo_graph(module: fx.GraphModule, example_inputs: Sequence[Any], options: Options, sizes: str) -> str:
    _refuse_outside_influence()
    text, storages = _Text("example_value"), dict[int, int]()
    inputs = []
    for value in example_inputs:
        if type(value) in (torch.Tensor, torch.nn.Parameter) and weights.is_storable(value):
            shared = storages.setdefault(value.untyped_storage()._cdata, len(storages))
            facts = (value.requires_grad, value.is_leaf, value._is_view(), value.is_inference(), shared)
            inputs.append(f"{type(value).__name__} {facts}")
        elif type(value) in (int, torch.SymInt):
            inputs.append(text.value(value))
        else:
            raise Uncacheable(f"it takes a {type(value).__name__}")
    return digest(*text.graph(module), *inputs, sizes, _settings(options, text.devices), _modes())


def tensor_attributes(module: fx.GraphModule) -> Iterator[torch.Tensor]:
    for node in module.graph.find_nodes(op="get_attr"):
        value = operator.attrgetter(str(node.target))(module)
        if isinstance(value, fx.GraphModule):
            yield from tensor_attributes(value)
        elif isinstance(value, torch.Tensor):
            yield value


class _Text:
    def __init__(self, traced: str) -> None:
        self.traced, self.is_dynamo = traced, traced == "example_value"
        self.devices: dict[torch.device, None] = {}
        self.expression = functools.cache(str)

    def graph(self, module: fx.GraphModule) -> Iterator[str]:
        if self.is_dynamo and "_checkpoint_context_fn" in module.meta:
            raise Uncacheable("it has a checkpointing policy")
        for node in module.graph.nodes:
            facts = [node.meta.get(name) for name in _NODE_FACTS]
            yield f"{node.name} = {self.target(module, node)} {self.value((node.args, node.kwargs, facts))}"
            traced = node.meta.get(self.traced)
            if isinstance(traced, torch.Tensor):
                self.devices[traced.device] = None
            # In Dynamo's graph the other values follow from these.
            is_given = node.op == "placeholder" or isinstance(traced, torch.SymFloat)
            if is_given or (node.op == "call_function" and not self.is_dynamo):
                yield self.value(traced)

    def target(self, module: fx.GraphModule, node: fx.Node) -> str:
        if node.op == "call_module":
            raise Uncacheable(f"it calls the module {node.target}")
        if node.op != "get_attr":
            return f"{node.op} {self.value(node.target)}"
        value = operator.attrgetter(str(node.target))(module)
        if isinstance(value, fx.GraphModule):
            return digest(*self.graph(value))
        # A tensor that Dynamo's graph holds is the user's own, and may change later.
        if self.is_dynamo or not isinstance(value, torch.Tensor):
            raise Uncacheable(f"it holds a {type(value).__name__}")
        return of_values(value)

    def value(self, value: Any) -> str:
        kind = type(value)
        if kind in _LITERAL or isinstance(value, enum.Enum) or kind is torch._C._SDPBackend:
            return repr(value)
        if kind is fx.Node:
            return f"%{value.name}"
        if kind in _SEQUENCES or kind.__module__ == "torch.return_types":
            return f"{kind.__name__}({', '.join(map(self.value, value))})"
        if kind is slice:
            return f"slice {self.value((value.start, value.stop, value.step))}"
        if isinstance(value, dict):
            return f"dict {self.value(tuple(value.items()))}"
        if isinstance(value, torch_api.SYMBOLIC):
            return self.symbolic(value)
        if kind is torch_api.FakeTensor or kind is torch.Tensor:
            if value.layout != torch.strided or value.is_nested or value.is_quantized:
                raise Uncacheable("it has a tensor that is not dense")
            layout = self.value((value.shape, value.stride(), value.storage_offset()))
            return f"{value.dtype} {value.device} {layout} {value.is_conj()} {value.is_neg()}"
        return self.function(value)

    def symbolic(self, value: Any) -> str:
        expr = torch_api.expression(value)
        # Tracing turns such a float into a tensor or a constant, and tells Dynamo which in ways that we cannot replay.
        if isinstance(value, torch.SymFloat) and any(symbol.name.startswith("zf") for symbol in expr.free_symbols):
            raise Uncacheable("it takes a float that varies")
        # An example's size steers tiling and threading, so sizes share a key only within a power of two.
        example = value.node.hint if isinstance(value, torch.SymInt) and expr.is_Symbol else None
        return f"{type(value).__name__}({self.expression(expr)}) {example and int(example).bit_length()}"

    def function(self, function: Any) -> str:
        if isinstance(function, torch_api.OpOverload | OpOverloadPacket):
            if str(function).partition(".")[0] in _NAMESPACES:
                return f"op {function}"
            if not self.is_dynamo and isinstance(function, torch_api.OpOverload):
                if torch_api.decomposition(function) is None:
                    return f"op {torch_api.schema(function)} {function.tags}"
        elif isinstance(function, torch_api.HigherOrderOperator):
            if function.name() in _HIGHER_ORDER or not self.is_dynamo:
                return f"higher order {function.name()}"
        elif any(function is builtin for builtin in (getattr, abs, round, pow, min, max, len, int, float, bool)):
            return repr(function)
        elif callable(function) and getattr(function, "__module__", None) in _MODULES:
            code = getattr(function, "__code__", None)  # a user's wrapper may have copied the name
            if code is None or code.co_filename.startswith(_TORCH):
                return f"{function.__module__}.{function.__name__} {code and code.co_firstlineno}"
        raise Uncacheable(f"it uses {function!r}")


def _refuse_outside_influence() -> None:
    from torch._dynamo import compiled_autograd

    if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
        raise Uncacheable("hooks for saved tensors are active")
    if torch._C._functorch.peek_interpreter_stack() is not None or torch.autograd.forward_ad._current_level >= 0:
        raise Uncacheable("a function transform is active")
    if _get_current_dispatch_mode_stack() or torch.overrides._get_current_function_mode_stack():
        raise Uncacheable("a torch mode is active")
    if torch._dynamo.config.compiled_autograd or compiled_autograd.compiled_autograd_enabled:
        raise Uncacheable("compiled autograd needs the backward's graph")
    if not torch._functorch.config.enable_autograd_cache:
        raise Uncacheable("torch's setting enable_autograd_cache is off")


def _modes() -> str:
    """The state that decides what tracing yields."""
    attention, kinds = torch.backends.cuda, ("cpu", "cuda", torch._C._get_privateuse1_backend_name())
    state = (
        *(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch._C._is_view_replay_enabled()),
        *((torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in kinds),
        *(torch.is_autocast_cache_enabled(), torch.is_anomaly_enabled(), torch._C._get_sdp_priority_order()),
        *(attention.flash_sdp_enabled(), attention.mem_efficient_sdp_enabled(), attention.math_sdp_enabled()),
        *(attention.cudnn_sdp_enabled(), attention.fp16_bf16_reduction_math_sdp_allowed()),
        *(torch._C._get_overrideable_sdp_enabled(), torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled()),
        torch.backends.opt_einsum.is_available()
        and (torch.backends.opt_einsum.enabled, torch.backends.opt_einsum.strategy),
    )
    return repr(state) + _configured(functorch_config)


def _configured(config: Any) -> str:
    changed = {name: getattr(config, name) for name in config._config}
    changed = {name: value for name, value in changed.items() if value != config._config[name].default}
    return _Text("example_value").value(changed)


def _settings(options: Options, devices: Any) -> str:
    target = selection.choose(options.target, devices, options.soc, options.cann_version)
    try:
        compiler = toolchain.compiler_identity() if target.name == "host" else ""
    except ToolchainError:  # a graph with no kernels needs none
        compiler = "missing"
    variables = {name: value for name, value in os.environ.items() if name.startswith("NPU_INDUCTOR_")}
    state = (
        *(_OWN_CODE, sys.version, torch.__version__, torch.version.git_version),
        getattr(sys.modules.get("torch_npu"), "__version__", None),
        *(dataclasses.astuple(options), target, compiler, sorted(toolchain.cpu_features())),
        sorted(item for item in variables.items() if item[0] not in _STORAGE_SETTINGS),
        *(torch.get_default_dtype(), torch.get_default_device(), torch.are_deterministic_algorithms_enabled()),
        *(
            torch.is_deterministic_algorithms_warn_only_enabled(),
            torch._C._get_deterministic_fill_uninitialized_memory(),
        ),
    )
    return repr(state) + _configured(symbolic_config)
