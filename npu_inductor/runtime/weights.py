"""Tensors as a safetensors file, and back again without a copy.

An entry holds the memory under a tensor, padded so that every entry starts on a cache line. Its layout travels apart.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy
import torch

from npu_inductor.runtime.interface import Weight
from npu_inductor.runtime.records import Malformed

ALIGNMENT = 64
# Any other dtype is stored as bytes.
_NAMED = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)


def is_storable(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_nested or value.is_meta or value.is_conj() or value.is_neg())
    )


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides)) if math.prod(shape) else 0


def memory(tensor: torch.Tensor) -> torch.Tensor:
    """The elements from a tensor's first to its last, on the CPU. Those that it skips are zero."""
    tensor = tensor.detach()
    span = _span(tuple(tensor.shape), tensor.stride())
    if tensor.is_cpu and span == tensor.numel() and 0 not in tensor.stride():
        return tensor.as_strided((span,), (1,))
    flat = torch.zeros(span, dtype=tensor.dtype, device="cpu")
    once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    flat.as_strided(tensor.shape, tensor.stride())[once].copy_(tensor.cpu()[once])
    return flat


def pack(tensors: Mapping[str, torch.Tensor]) -> tuple[dict[str, Weight], bytes]:
    """Tied tensors share an entry."""
    import safetensors.torch  # only writers pay for the import

    layouts, entries, places = {}, {}, dict[Any, str]()
    for name, tensor in tensors.items():
        shape, strides = tuple(tensor.shape), tensor.stride()
        place = (tensor.device, tensor.data_ptr(), tensor.dtype, sorted(zip(strides, shape)))
        if (entry := places.setdefault(repr(place), name)) == name:
            flat = memory(tensor)
            padded = torch.zeros(-(-flat.nbytes // ALIGNMENT) * ALIGNMENT, dtype=torch.uint8, device="cpu")
            padded[: flat.nbytes] = flat.view(torch.uint8)
            entries[name] = padded.view(tensor.dtype) if tensor.dtype in _NAMED and len(padded) else padded
        layouts[name] = Weight(entry, str(tensor.dtype).removeprefix("torch."), shape, strides, str(tensor.device))
    return layouts, safetensors.torch.save(entries)


def room(size: int, start: bytes) -> memoryview:
    """Memory to read a file into, given its first 8 bytes, placed so that its entries are aligned."""
    block = numpy.empty(size + ALIGNMENT, numpy.uint8)
    shift = -(block.ctypes.data + 8 + int.from_bytes(start[:8], "little")) % ALIGNMENT
    return block[shift : shift + size].data


def unpack(layouts: Mapping[str, Weight], data: memoryview) -> dict[str, torch.Tensor]:
    """CPU tensors that live in `data`, which `room` gave."""
    start = 8 + int.from_bytes(data[:8], "little")
    try:
        header = json.loads(bytes(data[8:start]))
        places = {weight.entry: header[weight.entry]["data_offsets"] for weight in layouts.values()}
        entries = {entry: data[start + first : start + stop] for entry, (first, stop) in places.items()}
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise Malformed(f"the header of the weights is not valid ({error!r})") from error
    with torch.inference_mode(False):
        return {name: _view(name, weight, entries[weight.entry]) for name, weight in layouts.items()}


def _view(name: str, weight: Weight, entry: memoryview) -> torch.Tensor:
    dtype, numbers = vars(torch).get(weight.dtype), (*weight.shape, *weight.strides)
    if not isinstance(dtype, torch.dtype):
        raise Malformed(f"the weight {name!r} has the dtype {weight.dtype!r}, which this torch lacks")
    span = _span(weight.shape, weight.strides)
    if len(weight.shape) != len(weight.strides) or not all(0 <= number < 1 << 62 for number in numbers):
        raise Malformed(f"the weight {name!r} has no valid layout")
    if span * dtype.itemsize > len(entry):
        raise Malformed(f"the weight {name!r} does not fit its entry")
    flat = torch.frombuffer(entry, dtype=dtype, count=span) if span else torch.empty(0, dtype=dtype, device="cpu")
    return flat.as_strided(weight.shape, weight.strides).detach()


def move(tensor: torch.Tensor, device: str) -> torch.Tensor:
    """With its strides, which kernels rely on."""
    if device == "cpu":
        return tensor
    with torch.inference_mode(False):
        flat = tensor.as_strided((_span(tuple(tensor.shape), tensor.stride()),), (1,))
        return flat.to(device).as_strided(tensor.shape, tensor.stride()).detach()
