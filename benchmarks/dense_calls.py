"""Builds the kernels of dense.h on their own and calls them on tensors, for their tests and their benchmark."""

import ctypes
import functools
import math
import subprocess
from collections.abc import Callable, Sequence
from ctypes import c_double, c_int, c_int64, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from npu_inductor.codegen.cpp import emitter
from npu_inductor.codegen.cpp.weight_packing import pack, pack_convolution, packed_shape
from npu_inductor.runtime.host import native, toolchain

ELEMENTS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
METHODS = ["direct", "depthwise"]
NO_HINTS = (0, 0, 0, 0)  # two empty Touched
NO_FLEX = (0,) * 9  # an empty BlockMask, and no ScoreMod

Epilogue = ctypes.CFUNCTYPE(None, c_void_p, *[c_int64] * 5, c_void_p, c_int64)


def structure(*fields: Tensor | int | float | None) -> ctypes.Array:
    """Packs a struct of dense.h, whose fields are 8 bytes wide. A tensor stands for its address, and is kept alive."""
    words = (c_int64 * len(fields))()
    for index, field in enumerate(fields):
        if isinstance(field, float):
            c_double.from_buffer(words, 8 * index).value = field
        else:
            words[index] = field.data_ptr() if isinstance(field, Tensor) else field or 0
    words.fields = fields
    return words


def heads(*tensors: Tensor | None) -> list:
    return [field for t in tensors for field in ((0, 0, 0, 0) if t is None else (t, *t.stride()[:3]))]


class Context(ctypes.Structure):
    _fields_ = (("services", c_void_p), ("threads", c_int), ("fault", c_int), ("team", c_void_p))


class Dense:
    """Prepares calls of the routines. Each runs its kernel and returns the result."""

    def __init__(self, folder: Path, compiler: str, flags: Sequence[str], threads: int):
        self.folder, self.command = folder, [compiler, *toolchain.FLAGS, *flags]
        self.libraries: dict[str, ctypes.CDLL] = {}
        self.context = Context(native.services_address(), threads, 0)

    def library(self, name: str) -> ctypes.CDLL:
        if name not in self.libraries:
            text = emitter.header() + emitter.routine_unit(f"{name}.cpp")
            path = self.folder / f"{name}.so"
            command = [*self.command, "-fvisibility=default", "-shared", "-x", "c++", "-", "-o", path]
            subprocess.run(command, input=text, text=True, check=True)
            self.libraries[name] = ctypes.CDLL(str(path))
        return self.libraries[name]

    def prepare(self, library: str, function: str, result, *structures: ctypes.Array) -> Callable:
        run = functools.partial(getattr(self.library(library), function), ctypes.byref(self.context), *structures)

        def call():
            run()
            if self.context.fault:
                raise MemoryError(function)
            return result

        return call

    def matmul(self, a: Tensor, b: Tensor, packed=False, epilogue=None, out: Tensor | None = None) -> Callable:
        (batch, m, k), n = a.shape, b.shape[2]
        out = torch.full((batch, m, n), math.nan) if out is None else out
        if packed:
            b = torch.stack([*map(pack, b)]) if len(b) else b.new_empty(0, *packed_shape(k, n, b.dtype))
        operands = (a, *a.stride(), b, *b.stride()[:3], packed)
        problem = structure(
            ELEMENTS[a.dtype], batch, m, n, k, *operands, ctypes.cast(epilogue, c_void_p).value, out, *NO_HINTS
        )
        return self.prepare("matmul", "npu_matmul", out, problem)

    def convolution(self, x: Tensor, weight: Tensor, stride, padding, dilation, method: str, epilogue=None) -> Callable:
        geometry = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation)
        sides = [(side + 2 * pad - gap * (taps - 1) - 1) // step + 1 for side, taps, step, pad, gap in geometry]
        out = torch.full((x.shape[0], *sides, weight.shape[0]), math.nan)
        x = x.permute(0, 2, 3, 1)
        sizes = (*x.shape, *out.shape[1:], *weight.shape[2:], *stride, *padding, *dilation)
        operands = (x, *x.stride()[:3], METHODS.index(method), pack_convolution(weight))
        problem = structure(*sizes, *operands, ctypes.cast(epilogue, c_void_p).value, out, *NO_HINTS)
        return self.prepare("convolution", "npu_convolution", out.permute(0, 3, 1, 2), problem)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, mask=None, causal=False, scale=None) -> Callable:
        out, logsumexp = torch.full_like(q, math.nan), torch.full(q.shape[:3], math.nan)
        problem = attention_problem(q, k, v, out, logsumexp, mask, causal, scale)
        return self.prepare("attention", "npu_attention", (out, logsumexp), problem)

    def attention_backward(self, upstream, q, k, v, out, logsumexp, mask=None, causal=False, scale=None) -> Callable:
        gradients = [torch.full_like(tensor, math.nan) for tensor in (q, k, v)]
        problem = attention_problem(q, k, v, out, logsumexp, mask, causal, scale)
        tensors = structure(*heads(upstream, *gradients))
        return self.prepare("attention", "npu_attention_backward", gradients, problem, tensors)


def attention_problem(q, k, v, out, logsumexp, mask, causal, scale) -> ctypes.Array:
    batch, count, queries, features = q.shape
    mask = None if mask is None else mask.expand(batch, count, queries, k.shape[2])
    mask_format = (0, 0) if mask is None else (mask.stride(3), ELEMENTS[mask.dtype])
    sizes = (batch, count, k.shape[1], queries, k.shape[2], features)
    scale = features**-0.5 if scale is None else float(scale)
    tensors = heads(q, k, v, out, logsumexp, mask)
    return structure(ELEMENTS[q.dtype], *sizes, *tensors, *mask_format, causal, scale, 0.0, features, *NO_FLEX)
