"""Rebuilds what AOTAutograd puts around compiled graphs, from its own notes on them and without tracing.

torch's cache does the same, but only for Inductor's output and in Inductor's folder. The notes are private classes
with no form but a pickle, so only those classes are written or read.
"""

import copy
import io
import pickle
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo  # AOTAutograd's modules import in a circle unless this comes first
from torch import fx
from torch._functorch._aot_autograd import runtime_wrappers, schemas
from torch._guards import TracingContext

from npu_inductor.frontend.fingerprint import Uncacheable

IS_SUPPORTED = str(torch.__version__).startswith("2.13.")
_PACKAGES = ("torch._functorch._aot_autograd.", "torch._C._functionalization")
_OTHERS = {("torch", "Size"), ("torch", "device")}
# The notes hold these too, such as each result's class. They are written by name.
_NAMED = {
    repr(value): value
    for value in (
        *(type(None), bool, int, float, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Tensor),
        *(torch._subclasses.FakeTensor, torch._subclasses.functional_tensor.FunctionalTensor),
        *(value for value in vars(torch).values() if type(value) in (torch.dtype, torch.memory_format, torch.layout)),
    )
}


class _Writer(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, type | torch.dtype | torch.memory_format | torch.layout) and repr(value) in _NAMED:
            return repr(value)
        if type(value).__name__ == "MetadataKey":  # a view's traced sizes, which only tracing compares
            return "dropped"
        if isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
            raise Uncacheable("AOTAutograd's notes on it hold a traced value")
        return None


class _Reader(pickle.Unpickler):
    def persistent_load(self, name: str) -> Any:
        return _NAMED.get(name)

    def find_class(self, module: str, name: str) -> Any:
        is_note = module.startswith(_PACKAGES) and "." not in name
        if not (is_note or (module, name) in _OTHERS) or not isinstance(kind := super().find_class(module, name), type):
            raise Uncacheable(f"AOTAutograd's notes on it hold a {module}.{name}")
        return kind


def current_notes() -> Any:
    return TracingContext.get().fw_metadata


def alias_guards() -> int:
    """How many guards AOTAutograd has added on the inputs' sharing of memory."""
    return len(TracingContext.get().guards_context.aotautograd_guards)


def dumps(notes: Any) -> bytes:
    if notes.tokens or notes.num_backward_tokens or notes.is_rng_op_functionalized or notes.num_graphsafe_rng_states:
        raise Uncacheable("it has effects")
    if any(given.mutates_metadata or given.mutates_storage_metadata for given in notes.input_info):
        raise Uncacheable("it changes an input's layout")
    notes = copy.copy(notes)
    notes.bw_donated_idxs = []  # plans overwrite no saved tensor, so a graph may be retained
    try:
        _Writer(file := io.BytesIO()).dump(notes)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise Uncacheable(f"AOTAutograd's notes on it cannot be written ({error})") from error
    loads(file.getvalue())
    return file.getvalue()


def loads(data: bytes) -> Any:
    return _Reader(io.BytesIO(data)).load()


def without_gradient(backward: fx.GraphModule, notes: Any) -> tuple[int, ...]:
    """The inputs that are detached before the forward, so that autograd does not visit what made them."""
    gradients: Any = backward.graph.output_node().args[0]
    return tuple(
        position
        for position, (gradient, given) in enumerate(zip(gradients, notes.input_info))
        if gradient is None and given.requires_grad and not given.is_leaf
    )


def adopt(notes: Any) -> None:
    """Compilers read them from the context, as when AOTAutograd calls."""
    TracingContext.get().fw_metadata = notes


def wrap(
    notes: Any, forward: Callable[..., Any], backward: Callable[..., Any] | None, detached: tuple[int, ...]
) -> Callable[..., Any]:
    """Both are boxed; the result is not."""
    config: Any = schemas.CacheableAOTConfig(num_params_buffers=0, aot_id=0, keep_inference_input_mutations=True)
    under_autocast = torch._C._is_any_autocast_enabled()
    if backward is None:
        wrapper = runtime_wrappers.RuntimeWrapper([], trace_joint=False, disable_amp=under_autocast)
        boxed = wrapper.post_compile(forward, config, runtime_metadata=notes)
    else:
        backward = torch._dynamo.disable(backward)
        backward._boxed_call = True  # type: ignore[union-attr]
        spec = runtime_wrappers.AOTDispatchAutogradCompileSpec(
            compiled_fw_func=forward,
            compiled_bw_func=backward,
            maybe_subclass_meta=None,
            num_symints_saved_for_bw=notes.num_symints_saved_for_bw,
            backward_state_indices=[],
            disable_amp=under_autocast,
            indices_of_inps_to_detach=list(detached),
            lazy_backward_info=None,
            bw_compiler=None,
            aot_config=config,
            fw_metadata=notes,
            try_save_cache_entry=None,
        )
        boxed = runtime_wrappers.AOTDispatchAutograd.post_compile(spec)
    return lambda *args: boxed(list(args))
