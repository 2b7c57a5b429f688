"""Runs the source that a device would get in upstream Triton's interpreter, on host memory.

Upstream gets bf16, half atomics and fma wrong, lacks libdevice, and wants tiles that are powers of two. All that is
corrected here, for the length of a launch. An access outside the launch's tensors raises instead of touching memory.
"""

import builtins
import contextlib
import ctypes
import enum
import functools
import math
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter as upstream
from triton.runtime.interpreter import TensorHandle

from npu_inductor.errors import InternalError, ToolchainError
from npu_inductor.runtime import torch_internals
from npu_inductor.runtime.triton import compiler

_SCALARS = {"i32": np.int32, "i64": np.int64, "fp32": np.float32, "fp64": np.float64}
_TORCH_NAMES = {"rint": "round"}
_ABSENT = object()


class Dialect(NamedTuple):
    """How a device's Triton differs from the language, so that a kernel which is wrong there is wrong here too."""

    any_tile_size: bool = False
    divides_int32_in_fp32: bool = False
    libdevice: tuple[str, ...] | None = None  # the only functions that it computes accurately; None for all


# By the target that a plan was made for.
DIALECTS = {
    "ascend": Dialect(any_tile_size=True, divides_int32_in_fp32=True, libdevice=("pow", "tan", "atan", "tanh")),
    "cuda": Dialect(),
}


def build(
    source: str, name: str, signature: Mapping[str, str], constants: Mapping[str, int], dialect: Dialect
) -> compiler.Runner:
    """Returns a function that runs the kernel."""
    with compiler.LOCK:
        machine = interpreter_for(dialect)
        function = compiler.load(source, name, {"range": machine.range, "__import__": machine.importer}).fn

    def run(programs: int, args: Sequence[torch.Tensor | float]) -> None:
        with compiler.LOCK, machine.active(), np.errstate(all="ignore"):
            values = [machine.argument(kind, arg) for kind, arg in zip(signature.values(), args, strict=True)]
            storages = [arg.untyped_storage() for arg in args if isinstance(arg, torch.Tensor)]
            machine.builder.memory = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]
            machine.builder.kernel = name
            machine.builder.set_grid_dim(programs, 1, 1)
            for program in range(programs):
                machine.builder.set_grid_idx(program, 0, 0)
                function(*values, **constants)

    return run


def _widen_bf16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _round_bf16(values: np.ndarray) -> np.ndarray:
    bits = values.astype(np.float32).view(np.uint32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(values), 0x7FC0, nearest_even).astype(np.uint16)


def _numbers(value: TensorHandle) -> np.ndarray:
    return _widen_bf16(value.data) if value.dtype.scalar == tl.bfloat16 else value.data


def _stored(values: np.ndarray, dtype: tl.dtype) -> TensorHandle:
    data = _round_bf16(values) if dtype == tl.bfloat16 else values.astype(upstream._get_np_dtype(dtype))
    return TensorHandle(data, dtype)


def _through_torch(name: str, *arrays: np.ndarray) -> np.ndarray:
    with torch_internals.without_dispatch_modes(), torch_internals.without_function_modes():
        return getattr(torch, name)(*(torch.from_numpy(np.array(array)) for array in arrays)).numpy()


class _Builder(upstream.InterpreterBuilder):
    """Upstream's operations on tiles, with bounds checks and with the wrong ones corrected."""

    def __init__(self, dialect: Dialect) -> None:
        super().__init__()
        self.options = upstream.InterpreterOptions(sanitize_overflow=False)
        self.dialect = dialect
        self.memory: Sequence[tuple[int, int]] = ()
        self.kernel = ""

    def guard(self, pointers: TensorHandle, mask: TensorHandle) -> None:
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if addresses.size:
            width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
            low, high = int(addresses.min()), int(addresses.max()) + width
            if not any(start <= low and high <= end for start, end in self.memory):
                raise InternalError(f"The kernel {self.kernel} reaches outside its tensors.")

    def create_masked_load(
        self, pointers: TensorHandle, mask: TensorHandle, other: TensorHandle | None, *rest: object, **named: object
    ) -> TensorHandle:
        self.guard(pointers, mask)
        if other is None:
            # On a device such lanes hold anything. All bits set is a NaN, or an index out of range.
            dtype = pointers.get_element_ty()
            storage = upstream._get_np_dtype(dtype)
            other = TensorHandle(np.full(pointers.data.shape, -1, f"i{storage.itemsize}").view(storage), dtype)
        return super().create_masked_load(pointers, mask, other, *rest, **named)

    def create_masked_store(self, pointers: TensorHandle, value: object, mask: TensorHandle, *rest: object) -> None:
        self.guard(pointers, mask)
        return super().create_masked_store(pointers, value, mask, *rest)

    def create_atomic_rmw(
        self, operation: enum.Enum, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *rest: object
    ) -> TensorHandle:
        self.guard(pointers, mask)
        dtype = value.dtype.scalar
        if dtype not in (tl.float16, tl.bfloat16):
            return super().create_atomic_rmw(operation, pointers, value, mask, *rest)
        combine = {"FADD": np.add, "MAX": np.maximum, "MIN": np.minimum}[operation.name]
        before, operands = np.zeros_like(value.data), _numbers(value)
        for lane in map(tuple, np.argwhere(mask.data)):
            word = (ctypes.c_uint16 * 1).from_address(int(pointers.data[lane]))
            cell = np.ctypeslib.as_array(word).view(before.dtype)
            before[lane] = cell[0]
            cell[:] = _stored(combine(_numbers(TensorHandle(cell, dtype)), operands[lane]), dtype).data
        return TensorHandle(before, dtype)

    def get_bf16(self, value: float) -> TensorHandle:
        return _stored(np.array([value], np.float32), tl.bfloat16)

    def cast_impl(self, value: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        return _stored(_numbers(value), dtype.scalar)

    def binary_op(self, left: TensorHandle, right: TensorHandle, function: np.ufunc) -> TensorHandle:
        if left.dtype.scalar != tl.bfloat16:
            result = super().binary_op(left, right, function)
            # Upstream labels a comparison with its operands' type, and a broadcast would then convert it to that.
            return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result
        result = function(_numbers(left), _numbers(right))
        return _stored(result, tl.int1 if result.dtype == bool else tl.bfloat16)

    def create_dot(self, left: TensorHandle, right: TensorHandle, *rest: object) -> TensorHandle:
        if left.dtype.scalar == tl.bfloat16:  # upstream would multiply the bit patterns
            left, right = self.cast_impl(left, tl.float32), self.cast_impl(right, tl.float32)
        return super().create_dot(left, right, *rest)

    def create_fma(self, x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
        return _stored(_numbers(x).astype(np.longdouble) * _numbers(y) + _numbers(z), z.dtype.scalar)

    def create_erf(self, value: TensorHandle) -> TensorHandle:
        return TensorHandle(_through_torch("erf", value.data), value.dtype.scalar)

    def create_idiv(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        if self.dialect.divides_int32_in_fp32 and left.dtype.scalar == tl.int32 and left.data.size > 1:
            return _stored(left.data.astype(np.float32) / right.data.astype(np.float32), tl.int32)
        return super().create_idiv(left, right)


class KernelInterpreter:
    """The interpreter's state. Only the holder of `compiler.LOCK` may use it."""

    def __init__(self, dialect: Dialect) -> None:
        if not hasattr(upstream, "_LangPatchScope"):
            raise ToolchainError(
                f"Running kernels on host memory needs upstream triton 3.6 or later, not {triton.__version__}. "
                "Install npu-inductor[emulator] in an environment without triton-ascend."
            )
        self.dialect, self.builder = dialect, _Builder(dialect)
        self.patches = self._patches()

    def _patches(self) -> list[tuple[object, str, object]]:
        """Lists upstream's changes to the language, once because finding them is slow, and then our own."""
        patches: list[tuple[object, str, object]] = []
        recorder = types.SimpleNamespace(set_attr=lambda *patch: patches.append(patch))
        for owner in (tl, tl.core, tl.math, tl.tensor):
            upstream._patch_builtin(owner, self.builder, recorder)
        upstream._patch_lang_tensor(tl.tensor, recorder)
        upstream._patch_lang_core(tl, recorder)
        patches += [
            (upstream, "interpreter_semantic", upstream.TritonSemantic(self.builder)),
            (triton.JITFunction, "__call__", lambda jitted, *args, **named: jitted.fn(*args, **named)),
            *((owner, "reduce", self._reduce) for owner in (tl, tl.core)),
            *((owner, "associative_scan", self._scan) for owner in (tl, tl.core)),
            (tl.core, "validate_block_shape", math.prod),
            (tl, "range", lambda *bounds, **hints: self.range(*bounds)),
        ]
        if self.dialect.any_tile_size:
            patches.append((tl, "arange", self._arange))
        return patches

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        originals = [(owner, name, vars(owner).get(name, _ABSENT)) for owner, name, _ in self.patches]
        try:
            for owner, name, value in self.patches:
                setattr(owner, name, value)
            yield
        finally:
            for owner, name, original in originals:
                if original is not _ABSENT:
                    setattr(owner, name, original)
                elif name in vars(owner):
                    delattr(owner, name)

    def _tensor(self, data: np.ndarray, dtype: tl.dtype, scalar: bool = False) -> tl.tensor:
        kind = dtype if scalar else tl.block_type(dtype, list(data.shape))
        return tl.tensor(TensorHandle(data, dtype), kind)

    def argument(self, kind: str, value: torch.Tensor | float) -> tl.tensor:
        if isinstance(value, torch.Tensor):
            data = np.array([value.data_ptr()], np.uint64)
        else:
            data = np.array([value], _SCALARS[kind])
        return self._tensor(data, tl.str_to_ty(kind, None), scalar=True)

    def range(self, *bounds: tl.tensor | int) -> Iterator[tl.tensor]:
        """Counts in 32-bit or 64-bit scalars, which wrap as a loop's counter does on a device."""
        wide = any(getattr(bound, "dtype", None) == tl.int64 or int(bound) >= 2**31 for bound in bounds)
        return (self.argument("i64" if wide else "i32", count) for count in range(*bounds))

    def importer(self, name: str, *args: Any, **named: Any) -> object:
        if name.startswith("triton.language.extra"):
            return types.SimpleNamespace(libdevice=_Libdevice(self))
        return builtins.__import__(name, *args, **named)

    def _arange(self, start: int, end: int) -> tl.tensor:
        return self._tensor(np.arange(int(start), int(end), dtype=np.int32), tl.int32)

    def _combine(
        self, combiner: triton.JITFunction, left: np.ndarray, right: np.ndarray, dtype: tl.dtype
    ) -> np.ndarray:
        if combiner is tl.standard._sum_combine and dtype != tl.bfloat16:
            return left + right
        return combiner.fn(self._tensor(left, dtype), self._tensor(right, dtype)).handle.data

    def _reduce(self, value: tl.tensor, axis: int, combiner: triton.JITFunction, keep_dims: bool = False) -> tl.tensor:
        """Reduces as a tree, half an array at a time. Upstream calls an unknown combiner once for each element."""
        data = np.moveaxis(value.handle.data, int(axis), 0)
        while len(data) > 1:
            half = len(data) // 2
            joined = self._combine(combiner, data[:half], data[half : 2 * half], value.dtype)
            data = np.concatenate([joined, data[2 * half :]])
        if keep_dims:
            return self._tensor(np.moveaxis(data, 0, int(axis)), value.dtype)
        return self._tensor(data, value.dtype, scalar=True) if data.ndim == 1 else self._tensor(data[0], value.dtype)

    def _scan(self, value: tl.tensor, axis: int, combiner: triton.JITFunction, reverse: bool = False) -> tl.tensor:
        direction = -1 if reverse else 1
        data, distance = np.moveaxis(value.handle.data, int(axis), 0)[::direction], 1
        while distance < len(data):
            joined = self._combine(combiner, data[:-distance], data[distance:], value.dtype)
            data, distance = np.concatenate([data[:distance], joined]), 2 * distance
        return self._tensor(np.ascontiguousarray(np.moveaxis(data[::direction], 0, int(axis))), value.dtype)


class _Libdevice:
    def __init__(self, machine: KernelInterpreter) -> None:
        self._machine = machine

    def __getattr__(self, name: str) -> Callable[..., tl.tensor]:
        if (accurate := self._machine.dialect.libdevice) is not None and name not in accurate:
            raise AttributeError(f"The device's libdevice has no accurate {name}")
        return functools.partial(self._call, _TORCH_NAMES.get(name, name))

    def _call(self, name: str, *args: tl.tensor) -> tl.tensor:
        widest = max(args, key=lambda arg: len(arg.shape))
        result = _through_torch(name, *(arg.handle.data for arg in args))
        return self._machine._tensor(result, widest.dtype, scalar=not widest.shape)


@functools.cache
def interpreter_for(dialect: Dialect) -> KernelInterpreter:
    return KernelInterpreter(dialect)
