"""Wraps the private torch API that a running plan needs. No other module of the runtime uses that."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from npu_inductor.errors import KernelError
from npu_inductor.plan import Literal, LiteralKind
from npu_inductor.plan.steps import PYTHON_CALL
from npu_inductor.runtime import vendor_attention
from npu_inductor.runtime.strides import with_strides

_guards: Any = torch._C._dynamo.guards
empty_on_cpu = _guards._empty_strided_cpu
empty_on_current_gpu = _guards._empty_strided_cuda
# Unlike `as_strided`, its result is no autograd view, so users may update it in place.
_reinterpret = _guards._reinterpret_tensor
# The graph already holds what autograd and autocast had to add.
below_autograd = torch._C._AutoDispatchBelowAutograd
without_autocast = torch._C._DisableAutocast
without_dispatch_modes = torch._C._DisableTorchDispatch
without_function_modes = torch._C.DisableTorchFunction
copy_all = torch._foreach_copy_
negated_view = torch.ops.aten._neg_view
# A lookup in torch's extension module also searches what it was linked to, its OpenMP library included.
EXTENSION_PATH = torch._C.__file__
profiler_span = torch._C._profiler._RecordFunctionFast
# These two are read at every call, so they are partials, which need no Python frame.
is_profiling = functools.partial(getattr, torch.autograd.profiler, "_is_profiler_enabled")
dual_level = functools.partial(getattr, torch.autograd.forward_ad, "_current_level")
in_func_transform = torch._C._are_functorch_transforms_active
is_func_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph  # whether the running backward retains it
_LITERAL_KINDS: dict[type, LiteralKind] = {
    torch.dtype: "dtype",
    torch.device: "device",
    torch.layout: "layout",
    torch.memory_format: "memory_format",
}


def find_op(name: str) -> Callable[..., Any]:
    if name == PYTHON_CALL:
        return lambda function, *args, **kwargs: function(*args, **kwargs)
    if name in vendor_attention.RESULTS:
        return vendor_attention.find(name)
    if name == "aten._to_copy.default":  # Given no layout or device, an npu makes fp32 of fp64.
        return functools.partial(torch.ops.aten._to_copy.default, layout=torch.strided)
    return functools.reduce(getattr, name.split("."), torch.ops)  # type: ignore[return-value]


def to_literal(value: object) -> Literal | None:
    """Spells a dtype, device, layout or memory format as a plan holds it."""
    kind = _LITERAL_KINDS.get(type(value))
    return Literal(kind, str(value).removeprefix("torch.")) if kind else None


def literal(kind: LiteralKind, text: str) -> Any:
    makers: dict[str, Callable[[str], object]] = {"device": torch.device, "complex": complex, "op": find_op}
    return makers[kind](text) if kind in makers else getattr(torch, text)


def strided(base: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    return (_reinterpret if base.is_cpu or base.is_cuda else alias)(base, shape, strides, offset)


def fastest_view(device: torch.device) -> Callable[..., torch.Tensor]:
    """Gives what makes a view of a tensor that starts its storage. Other devices have their own kind of tensor."""
    return _reinterpret if device.type in ("cpu", "cuda") else torch.as_strided


def alias(base: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    """Makes a view that shares its base's version counter, so that autograd notices an update. `strided` is faster."""
    return base.as_strided(shape, strides, base.storage_offset() + offset).detach()


def bit_cast(
    base: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int, dtype: torch.dtype
) -> torch.Tensor:
    start = base.storage_offset() * base.dtype.itemsize // dtype.itemsize
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), start + offset, shape, strides)


def restride(
    result: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, op: str
) -> torch.Tensor:
    """Gives an op's result the layout that tracing predicted, which the kernels after it were built for."""
    if result.shape != shape or result.dtype != dtype:
        raise KernelError(
            f"{op} returned {result.dtype}{list(result.shape)}, but tracing predicted {dtype}{list(shape)}"
        )
    return with_strides(result, strides)


def upload(tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    """Copies from the CPU. One number goes as a kernel's argument, which neither blocks nor ends a capture."""
    if tensor.dim() or options.get("device", tensor.device).type == "cpu":
        return torch.ops.aten._to_copy.default(tensor, **options)
    dtype = options.get("dtype") or tensor.dtype
    return torch.full((), tensor.to(dtype).item(), dtype=dtype, device=options["device"])


def cuda_queries() -> tuple[Callable[[], int], Callable[[int], int]]:
    """Gives the fast queries for the current GPU's index, and for the handle of a GPU's current stream."""
    torch.cuda.init()
    return torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream


def cpu_has(feature: str) -> bool:
    """Asks for one of the few features that torch 2.9 has a query for."""
    return getattr(torch.cpu, f"_is_{feature}_supported")()


def storage_users(storage: torch.UntypedStorage) -> int:
    """Counts the tensors on a storage, and one more for its Python object."""
    return torch._C._storage_Use_Count(storage._cdata)


def tensor_users(tensor: torch.Tensor) -> int:
    """Counts the references to a tensor from C++, its Python object's among them."""
    return tensor._use_count()  # type: ignore[attr-defined]


def is_zero_by_flag(tensor: torch.Tensor) -> bool:
    """Says whether a flag stands in for the memory of a tensor of zeros."""
    return tensor._is_zerotensor()


def is_container(kind: type) -> bool:
    """Says whether a class is registered as one that holds tensors."""
    return kind in torch.utils._pytree.SUPPORTED_NODES


def dispatches_in_python(tensor: torch.Tensor) -> bool:
    """Says whether a tensor is of a subclass that need not keep its elements at its data pointer."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def has_static_address(tensor: torch.Tensor) -> bool:
    """Says whether Dynamo has marked it, as it does a module's buffers and what `mark_static_address` is given."""
    return hasattr(tensor, "_dynamo_static_input_type")


def inductor_options() -> list[str]:
    """Lists Inductor's option names. It imports Inductor, so it is for error messages alone."""
    return torch._inductor.list_options()
