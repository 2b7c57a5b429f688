"""Implements the fused operators of a mixture of experts: gating, routing, the grouped matmul, and the way back."""

import functools
import itertools

import torch
from torch import Tensor

from npu_inductor.emulator.device.stacks import Stack
from npu_inductor.emulator.ops.fused.definition import FLOATS, Given, define, not_emulated, require
from npu_inductor.emulator.ops.fused.vector import quantise_rows
from npu_inductor.emulator.ops.vendor_library import VendorLibrary

_MOST_CHOSEN, _MOST_EXPERTS = 1024, 10240
_UNQUANTISED, _STATIC, _DYNAMIC = -1, 0, 1
_CUMULATIVE, _COUNTS, _PAIRS = 0, 1, 2  # the forms of a list of groups
_SCALES = "scale offset antiquant_scale antiquant_offset per_token_scale"
_ACTIVATIONS = "activation_input activation_quant_scale activation_quant_offset"
_TYPES = "output_dtype x_dtype weight_dtype scale_dtype per_token_scale_dtype"


def _gating(a: Given) -> tuple[Tensor, ...]:
    x, k = a.x, a.k
    require(x.dim() in (2, 3) and x.dtype in FLOATS, "takes 2 or 3 dims of fp32, fp16 or bf16")
    require(0 < k <= min(x.size(-1), _MOST_CHOSEN), f"needs k from 1 to the number of experts, or {_MOST_CHOSEN}")
    weights, chosen = (part[..., :k] for part in x.float().softmax(-1).sort(dim=-1, descending=True, stable=True))
    if a.finished is not None:
        chosen = chosen.masked_fill(a.finished.unsqueeze(-1), x.size(-1))
    return weights.to(x.dtype), chosen.int(), torch.arange(chosen.numel()).view(k, -1).T.reshape(chosen.shape).int()


def _gating_meta(a: Given) -> tuple[Tensor, ...]:
    return tuple(a.x.new_empty((*a.x.shape[:-1], a.k), dtype=dtype) for dtype in (a.x.dtype, torch.int32, torch.int32))


def _routed_rows(a: Given) -> int:
    return a.expert_idx.numel() if a.active_num <= 0 else min(a.active_num, a.expert_idx.numel())


def _route(a: Given) -> tuple[Tensor, ...]:
    """Sorts the rows by their experts. Those that a card leaves undefined, after the active experts', hold zeros."""
    x, (first, end) = a.x, a.active_expert_range or (0, a.expert_num)
    require(x.dim() == a.expert_idx.dim() == 2 and len(x) == len(a.expert_idx), "needs two matrices of equal rows")
    require(a.expert_idx.dtype == torch.int32, "needs expert_idx in int32")
    require(0 <= first < end <= _MOST_EXPERTS, "needs expert_num, or an active_expert_range")
    require(a.drop_pad_mode == 0 and -1 <= a.quant_mode <= 1, "is emulated only dropless, and up to quant_mode 1")
    experts = a.expert_idx.flatten().long() - first
    is_active = (experts >= 0) & (experts < end - first)
    experts, order = experts.masked_fill(~is_active, end).sort(stable=True)
    counts = torch.bincount(experts[experts < end - first], minlength=end - first)
    places = order if a.row_idx_type else order.argsort().masked_fill(~is_active, -1)

    kept = order[: min(_routed_rows(a), int(counts.sum()))] // a.expert_idx.size(1)
    rows, scales = x[kept], torch.zeros(len(kept)) if a.scale is None or a.quant_mode >= 0 else a.scale[kept]
    if a.quant_mode == _STATIC:
        require(a.scale is not None and a.offset is not None, "needs scale and offset with quant_mode 0")
        rows = (rows.half() * a.scale.half() + a.offset.half()).round().clamp(-128, 127).to(torch.int8)
    elif a.quant_mode == _DYNAMIC:
        smooth = 1 if a.scale is None else a.scale.expand(end - first, -1)[experts[: len(kept)]]
        rows, scales = quantise_rows(rows.float() * smooth)
    rows, scales = (torch.cat([t, t.new_zeros(_routed_rows(a) - len(t), *t.shape[1:])]) for t in (rows, scales))

    if a.expert_tokens_num_type == _PAIRS:
        pairs = torch.stack([torch.arange(first, end), counts], 1)[counts > 0]
        counts = torch.cat([pairs, pairs.new_zeros(a.expert_num - len(pairs), 2)])
    return rows, places.int(), counts.cumsum(0) if a.expert_tokens_num_type == _CUMULATIVE else counts, scales


def _route_meta(is_newer: bool, a: Given) -> tuple[Tensor, ...]:
    """Gives no dims to the results that were not asked for, unlike the kernel, except on 2.9."""
    x, (first, end) = a.x, a.active_expert_range or (0, a.expert_num)
    rows = _routed_rows(a) if is_newer else a.expert_idx.numel()
    counts = (a.expert_num, 2) if a.expert_tokens_num_type == _PAIRS else (end - first,)
    return (
        x.new_empty((rows, x.size(1)), dtype=x.dtype if a.quant_mode == _UNQUANTISED else torch.int8),
        x.new_empty(a.expert_idx.numel(), dtype=torch.int32),
        x.new_empty(counts if a.expert_tokens_num_flag or not is_newer else (), dtype=torch.int64),
        x.new_empty(() if a.quant_mode == _STATIC and is_newer else (rows,), dtype=torch.float32),
    )


def _unpermute(a: Given) -> Tensor:
    tokens, places = a.permuted_tokens, a.sorted_indices
    require(tokens.dim() == 2 and places.dim() == 1 and places.dtype == torch.int32, "takes a matrix and int32 indices")
    require(not a.padded_mode, "has no padded mode")
    rows = tokens.index_select(0, places)
    if a.probs is None:
        return rows
    require(a.probs.dim() == 2 and a.probs.numel() == len(places), "needs probs of [tokens, k], one for each index")
    return (rows.unflatten(0, a.probs.shape).float() * a.probs.unsqueeze(-1).float()).sum(1).to(tokens.dtype)


def _unpermute_meta(a: Given) -> Tensor:
    chosen = 1 if a.probs is None else a.probs.size(1)
    return a.permuted_tokens.new_empty((a.sorted_indices.size(0) // chosen, a.permuted_tokens.size(-1)))


def _groups_of_rows(a: Given, count: int) -> list[Tensor]:
    if a.group_list is None:
        return a.x
    rows, listed = torch.cat(a.x), a.group_list
    if isinstance(listed, Tensor):
        require(listed.dtype == torch.int64 and listed.dim() == 1, "needs a group_list of one dim, in int64")
        require(a.group_type == 0 and a.group_list_type in (_CUMULATIVE, _COUNTS), "is emulated only along the rows")
        listed = (listed.cumsum(0) if a.group_list_type == _COUNTS else listed).tolist()
    bounds = list(itertools.pairwise([0, *listed]))
    require(len(bounds) == count, "needs an entry of group_list for each weight")
    require(all(start <= stop <= len(rows) for start, stop in bounds), "needs groups in order, within the rows of x")
    return [rows[start:stop] for start, stop in bounds]


def _grouped_matmul(a: Given) -> list[Tensor]:
    not_emulated(a, f"{_SCALES} {_ACTIVATIONS} {_TYPES}")
    is_stacked, is_joined = len(a.weight) == 1 and a.weight[0].dim() == 3, a.split_item in (2, 3)
    require(is_joined or not is_stacked, "needs split_item 2 or 3 with one weight of 3 dims")
    require(a.group_type in (-1, 0) or isinstance(a.group_list, list), "needs the group_type -1 or 0")
    require(all(t.dtype == a.x[0].dtype in FLOATS for t in (*a.x, *a.weight)), "is emulated only on one type of float")
    require(not a.act_type, "has no activation")
    weights = list(a.weight[0]) if is_stacked else a.weight
    biases = (list(a.bias[0]) if is_stacked else a.bias) if a.bias else [torch.zeros(())] * len(weights)
    groups = _groups_of_rows(a, len(weights))
    require(len(groups) == len(weights), "needs a group_list, or an x for each weight")
    products = [(x.float() @ w.float() + bias.float()).to(x.dtype) for x, w, bias in zip(groups, weights, biases)]
    if not is_joined:
        return products
    unwritten = sum(map(len, a.x)) - sum(map(len, products))
    return [torch.cat([*products, products[0].new_full((unwritten, products[0].size(1)), torch.nan)])]


def _grouped_matmul_meta(a: Given) -> list[Tensor]:
    x, columns = a.x, [weight.size(-1) for weight in a.weight]
    if a.split_item in (2, 3):
        return [x[0].new_empty((sum(part.size(0) for part in x), columns[0]))]
    if a.split_item == 0:
        return [part.new_empty((*part.shape[:-1], n)) for part, n in zip(x, columns)]
    return [
        x[0].new_empty((stop - start, n)) for (start, stop), n in zip(itertools.pairwise([0, *a.group_list]), columns)
    ]


def _grouped_matmul_schema(overload: str, group_list: str, last: str) -> str:
    before, after = ("".join(f"Tensor[]? {name}=None, " for name in names.split()) for names in (_SCALES, _ACTIVATIONS))
    return (
        f"npu_grouped_matmul{overload}(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, {before}"
        f"{group_list}? group_list=None, {after}int? split_item=0, int? group_type=None, int? group_list_type=0, "
        f"int? act_type=0, {last}) -> Tensor[]"
    )


def register(library: VendorLibrary, stack: Stack) -> None:
    is_newer = stack.has_newer_fused_ops
    define(
        library,
        "npu_moe_gating_top_k_softmax(Tensor x, Tensor? finished=None, int k=1) -> (Tensor, Tensor, Tensor)",
        _gating,
        _gating_meta,
    )
    define(
        library,
        "npu_moe_init_routing_v2(Tensor x, Tensor expert_idx, *, Tensor? scale=None, Tensor? offset=None, "
        "int active_num=-1, int expert_capacity=-1, int expert_num=-1, int drop_pad_mode=0, "
        f"int expert_tokens_num_type=0, bool expert_tokens_num_flag=False, int quant_mode={-1 if is_newer else 0}, "
        f"int[2] active_expert_range=[], int row_idx_type=0{', int? x_dtype=None' * is_newer}) "
        "-> (Tensor, Tensor, Tensor, Tensor)",
        _route,
        functools.partial(_route_meta, is_newer),
    )
    define(
        library,
        "npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None, "
        "bool padded_mode=False, int[]? restore_shape=None) -> Tensor",
        _unpermute,
        _unpermute_meta,
    )
    older = "ScalarType? output_dtype=None"
    newer = ", ".join(f"int? {name}=None" for name in _TYPES.split())
    for form in (
        ("", "Tensor", f"int[]? tuning_config=None, {newer if is_newer else older}"),
        (".List", "int[]", older),
    ):
        define(library, _grouped_matmul_schema(*form), _grouped_matmul, _grouped_matmul_meta)
