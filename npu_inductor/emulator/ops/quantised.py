"""Implements torch_npu's quantised matmuls and its int4 packing, with the limits that it documents for Atlas A2 and A3.

The forms that need `npu_trans_quant_param`, int4 activations or the 950's types are refused as not emulated.
"""

from typing import Any

import torch
from torch import Tensor

from npu_inductor.emulator.device.kernels import launch
from npu_inductor.emulator.device.stacks import Stack
from npu_inductor.emulator.ops.eager import by_name
from npu_inductor.emulator.ops.vendor_library import VendorLibrary
from npu_inductor.errors import DeviceError

_LONGEST, _NIBBLES, _GROUP_UNIT = 65_535, 8, 32
_HALVES = (torch.float16, torch.bfloat16)
# An argument that the schema calls an int arrives as the number of torch's ScalarType.
_RESULTS = {1: torch.int8, 3: torch.int32, 5: torch.float16, 15: torch.bfloat16}

_WEIGHT_ONLY = (
    "npu_weight_quant_batchmatmul(Tensor x, Tensor weight, Tensor antiquant_scale, Tensor? antiquant_offset=None, "
    "Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? bias=None, int antiquant_group_size=0, "
    "int inner_precise=0{}) -> Tensor"
)
_BOTH = (
    "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, Tensor? pertoken_scale=None, "
    "Tensor? bias=None, {}) -> Tensor"
)
_OLD_TYPES = "ScalarType? output_dtype=None, SymInt[]? group_sizes=None"
_NEW_TYPES = (
    "int? output_dtype=None, int? x1_dtype=None, int? x2_dtype=None, int? pertoken_scale_dtype=None, "
    "int? scale_dtype=None, int[]? group_sizes=None, Tensor? y_scale=None"
)


def _require(holds: object, message: str) -> None:
    if not holds:
        raise DeviceError(message)


def _require_emulated(name: str, others: dict[str, object]) -> None:
    given = [key for key, value in others.items() if value is not None]
    _require(not given, f"The emulator's {name} does not take {', '.join(given)}.")


def _shifts() -> Tensor:
    return torch.arange(0, 32, 4, dtype=torch.int32, device="cpu")


def _pack(weight: Tensor, inner_k_tiles: int = 0) -> Tensor:
    """Packs on the CPU as the vendor does, so it waits for the device and cannot be captured."""
    is_matrix = weight.dtype == torch.int32 and weight.dim() == 2 and weight.is_contiguous() and weight.numel()
    fits = is_matrix and weight.size(1) % _NIBBLES == 0
    _require(
        fits, "npu_convert_weight_to_int4pack takes a contiguous int32 matrix whose rows are a multiple of 8 long."
    )
    nibbles = weight.cpu().unflatten(1, (-1, _NIBBLES)) & 15
    return (nibbles << _shifts()).sum(-1, dtype=torch.int32).to(weight.device)


def _pack_meta(weight: Tensor, inner_k_tiles: int = 0) -> Tensor:
    return weight.new_empty((weight.size(0), weight.size(1) // _NIBBLES))


def _unpacked(words: Tensor) -> Tensor:
    return (((words[..., None] >> _shifts() & 15) ^ 8) - 8).flatten(-2)


def _is_transposed(matrix: Tensor) -> bool:
    """Tells whether the vendor takes a matrix for a transposed one.

    The vendor sees a transposition only of a whole tensor, and not of a part of its storage.
    """
    return matrix.stride() == (1, matrix.size(0)) and matrix.nbytes == matrix.untyped_storage().nbytes()


def _weight_only(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
    weight_dtype: int | None = None,
) -> Tensor:
    name, group, scale = "npu_weight_quant_batchmatmul", antiquant_group_size, antiquant_scale
    _require_emulated(name, {"quant_scale": quant_scale, "quant_offset": quant_offset, "weight_dtype": weight_dtype})
    _require(
        x.dim() == weight.dim() == 2 and x.numel() and weight.numel(), f"{name} takes matrices that are not empty."
    )
    _require(x.dtype in _HALVES and weight.dtype in (torch.int8, torch.int32), f"{name} takes no such x or weight.")
    _require(all(t.is_contiguous() or t.T.is_contiguous() for t in (x, weight)), f"{name} takes no strided matrix.")
    is_packed, along_k = weight.dtype == torch.int32, _is_transposed(weight)
    depth = weight.size(0) * (_NIBBLES if is_packed and along_k else 1)
    columns = weight.size(1) * (_NIBBLES if is_packed and not along_k else 1)
    _require(x.size(1) == depth, f"{name}: x has a k of {x.size(1)}, and the weight of {depth}.")
    _require(max(depth, columns) <= _LONGEST, f"{name} takes a k and an n of at most {_LONGEST}.")
    is_group = group == 0 or (0 < group < depth and group % _GROUP_UNIT == 0)
    _require(is_group, f"{name} takes a group size of 0, or a multiple of {_GROUP_UNIT} that is less than k.")
    _require(inner_precise in (0, 1), f"{name} takes an inner_precise of 0 or 1.")
    shapes = [(-(-depth // group), columns)] if group else [(1,), (1, 1), (columns,), (1, columns)]
    _require((scale.dtype, scale.shape in shapes) == (x.dtype, True), f"{name} takes a {x.dtype} scale of {shapes}.")
    if antiquant_offset is not None:
        is_alike = (antiquant_offset.dtype, antiquant_offset.shape) == (scale.dtype, scale.shape)
        _require(is_alike, f"{name} takes an offset of the scale's type and shape.")
    if bias is not None:
        wanted = torch.float32 if x.dtype == torch.bfloat16 else x.dtype
        is_row = bias.shape in ((columns,), (1, columns)) and bias.is_contiguous()
        _require(is_row and bias.dtype == wanted, f"{name} takes a contiguous {wanted} row as the bias of {x.dtype}.")

    def kernel(x: Tensor, weight: Tensor, scale: Tensor, offset: Tensor | None, bias: Tensor | None) -> Tensor:
        def by_row(factor: Tensor) -> Tensor:
            return factor.repeat_interleave(group, 0)[:depth] if group else factor

        codes = weight if not is_packed else _unpacked(weight.T).T if along_k else _unpacked(weight)
        wide = (codes.to(x.dtype) + (0 if offset is None else by_row(offset))) * by_row(scale)
        return (x.float() @ wide.float() + (0 if bias is None else bias)).to(x.dtype)

    tensors = {"x": x, "weight": weight, "scale": scale, "offset": antiquant_offset, "bias": bias}
    return launch(f"npu::{name}", kernel, tensors)


def _weight_only_meta(*args: object, **kwargs: object) -> Tensor:
    given: dict[str, Any] = by_name(torch.ops.npu.npu_weight_quant_batchmatmul.default, args, kwargs)
    x, weight = given["x"], given["weight"]
    columns = weight.size(1) * (_NIBBLES if weight.dtype == torch.int32 and weight.is_contiguous() else 1)
    return x.new_empty((x.size(0), columns), dtype=x.dtype if given.get("quant_scale") is None else torch.int8)


def _result_type(named: torch.dtype | int | None) -> torch.dtype:
    dtype = _RESULTS.get(named) if isinstance(named, int) else named or torch.int8
    if dtype is None or dtype not in _RESULTS.values():
        raise DeviceError(f"npu_quant_matmul gives int8, int32, float16 or bfloat16, and not {named}.")
    return dtype


def _both(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype | int | None = None,
    **others: object,
) -> Tensor:
    name, dtype = "npu_quant_matmul", _result_type(output_dtype)
    _require_emulated(name, others)
    _require(x1.dtype == x2.dtype == torch.int8, f"The emulator's {name} takes only int8 matrices.")
    _require(all(2 <= t.dim() <= 6 and t.numel() for t in (x1, x2)), f"{name} takes 2 to 6 dims, and none empty.")
    _require(x1.size(-1) == x2.size(-2), f"{name}: x1 has a k of {x1.size(-1)}, and x2 of {x2.size(-2)}.")
    _require(max(x1.size(-1), x2.size(-1)) <= _LONGEST, f"{name} takes last dims of at most {_LONGEST}.")
    for factor in (scale, offset):
        _require(factor is None or factor.shape in ((1,), x2.shape[-1:]), f"{name} takes 1 or n scales and offsets.")
    scales_rows = dtype == torch.bfloat16 or (dtype == torch.float16 and pertoken_scale is not None)
    narrow_scale = scale.dtype == torch.bfloat16 and dtype in (torch.bfloat16, torch.int32)
    _require(scale.dtype == torch.float32 or narrow_scale, f"{name} takes no {scale.dtype} scale for {dtype}.")
    _require(offset is None or (offset.dtype, dtype) == (torch.float32, torch.int8), f"{name} takes no such offset.")
    if pertoken_scale is not None:
        fits = pertoken_scale.dtype == torch.float32 and pertoken_scale.shape == x1.shape[-2:-1]
        _require(fits and scales_rows, f"{name} takes m float32 scales of tokens, for a 16-bit result.")
    if bias is not None:
        fits = bias.dim() in (1, 3) and bias.size(-1) == x2.size(-1)
        is_typed = bias.dtype == torch.int32 or (scales_rows and bias.dtype.is_floating_point)
        _require(fits and is_typed, f"{name} takes no such bias for {dtype}.")

    def kernel(
        x1: Tensor, x2: Tensor, scale: Tensor, rows: Tensor | None, bias: Tensor | None, offset: Tensor | None
    ) -> Tensor:
        sums = (x1.double() @ x2.double()).int()
        if bias is not None and bias.dtype == torch.int32:
            sums, bias = sums + bias, None
        if dtype == torch.int32:
            return sums
        result = sums * scale.float() * (1 if rows is None else rows[:, None])
        result = sum((term for term in (bias, offset) if term is not None), result)
        return (result.round().clamp(-128, 127) if dtype == torch.int8 else result).to(dtype)

    tensors = {"x1": x1, "x2": x2, "scale": scale, "rows": pertoken_scale, "bias": bias, "offset": offset}
    return launch(f"npu::{name}", kernel, tensors)


def _both_meta(x1: Tensor, x2: Tensor, scale: Tensor, *, output_dtype: int | None = None, **others: object) -> Tensor:
    batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    return x1.new_empty((*batch, x1.size(-2), x2.size(-1)), dtype=_result_type(output_dtype))


def register(library: VendorLibrary, stack: Stack) -> None:
    is_new = stack.names_operand_types
    library.define(_WEIGHT_ONLY.format(", int? weight_dtype=None" * is_new), _weight_only, _weight_only_meta)
    library.define(_BOTH.format(_NEW_TYPES if is_new else _OLD_TYPES), _both, _both_meta)
    library.define("npu_convert_weight_to_int4pack(Tensor weight, int inner_k_tiles=0) -> Tensor", _pack, _pack_meta)
