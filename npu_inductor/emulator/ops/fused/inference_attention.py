"""Implements `npu_fused_infer_attention_score`, with sequences of several lengths and a paged cache."""

import itertools

import torch
from torch import Tensor

from npu_inductor.emulator.device.stacks import Stack
from npu_inductor.emulator.ops.fused.definition import HALVES, Given, define, not_emulated, require
from npu_inductor.emulator.ops.vendor_library import VendorLibrary

_UNLIMITED, _MOST_IN_GROUP, _LONGEST_PAGE, _COMPRESSED_MASK = 2**31 - 1, 64, 512, (2048, 2048)
_DEFAULT, _ALL, _TOP_LEFT, _BOTTOM_RIGHT, _BAND = range(5)  # the sparse modes
_LAYOUTS = ("BSH", "BSND", "BNSD", "BNSD_BSND", "TND")
_QUANTISING = (
    "dequant_scale1 quant_scale1 dequant_scale2 quant_scale2 quant_offset2 antiquant_scale antiquant_offset "
    "key_antiquant_scale key_antiquant_offset value_antiquant_scale value_antiquant_offset"
)
_PADDING_AND_PREFIX = "query_padding_size kv_padding_size key_shared_prefix value_shared_prefix"
_ROPE = "query_rope key_rope key_rope_antiquant_scale"


def _kv_heads(a: Given) -> int:
    return a.num_key_value_heads or a.num_heads


def _by_position(x: Tensor, layout: str, heads: int) -> Tensor:
    """Views a tensor as [batch or page, position, head, feature]."""
    if layout == "TND":
        return x.unsqueeze(0)
    return x.unflatten(2, (heads, -1)) if layout == "BSH" else x.transpose(1, 2) if layout[:4] == "BNSD" else x


def _cache(a: Given, x: Tensor) -> Tensor:
    paged_layout = "BSH" if x.dim() == 3 else "BNSD"
    return _by_position(x, a.input_layout if a.block_table is None else paged_layout, _kv_heads(a))


def _sequences(x: Tensor, lengths: list[int] | None, is_packed: bool) -> list[Tensor]:
    """Cuts out the positions that count. Packed lengths are running totals."""
    if is_packed:
        require(lengths and lengths[-1] <= x.size(1), "needs the running totals of the lengths with TND")
        return [x[0, start:stop] for start, stop in itertools.pairwise([0, *(lengths or ())])]
    lengths = lengths or [x.size(1)]
    require(len(lengths) == 1 or len(lengths) >= len(x), "needs one length, or one for each sequence")
    require(all(0 <= length <= x.size(1) for length in lengths), "was given a length beyond its tensor's")
    return [sequence[:length] for sequence, length in zip(x, itertools.cycle(lengths))]


def _cached_sequences(a: Given, x: Tensor) -> list[Tensor]:
    x, table = _cache(a, x), a.block_table
    require(x.size(2) == _kv_heads(a), "needs num_key_value_heads to be the heads of key and value")
    if table is None:
        return _sequences(x, a.actual_seq_lengths_kv, a.input_layout == "TND")
    require(table.dim() == 2 and table.dtype == torch.int32, "needs a block_table of 2 dims, in int32")
    require(a.block_size == x.size(1) <= _LONGEST_PAGE and a.block_size % 16 == 0, "does not take this block_size")
    require(a.actual_seq_lengths_kv, "needs actual_seq_lengths_kv with a block_table")
    pages = table.clamp(0, len(x) - 1)  # those past a sequence's end may hold anything
    return _sequences(x[pages].flatten(1, 2), a.actual_seq_lengths_kv, False)


def _hidden(a: Given, number: int, queries: int, keys: int, decodes: bool) -> Tensor:
    mask, mode = a.atten_mask, a.sparse_mode
    require(_DEFAULT <= mode <= _BAND, "has the sparse modes 0 to 4")
    if mask is None or (decodes and mode > _ALL):
        require(mode == _DEFAULT or decodes, f"needs atten_mask in sparse mode {mode}")
        return torch.tensor(False)
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries if mode >= _BOTTOM_RIGHT else 0)
    outside = (ahead > a.next_tokens) | (-ahead > a.pre_tokens)
    if mode > _ALL:
        require(mask.shape[-2:] == _COMPRESSED_MASK, f"needs a mask of {_COMPRESSED_MASK} in sparse mode {mode}")
        return outside if mode == _BAND else ahead > 0
    mask = (mask[:, None] if decodes else mask[None]) if mask.dim() == 2 else mask
    given = mask[number % len(mask)][..., :queries, :keys].bool()
    return given if decodes or mode == _ALL else given | outside


def _attend(a: Given) -> tuple[Tensor, Tensor]:
    not_emulated(a, f"{_QUANTISING} {_PADDING_AND_PREFIX} {_ROPE}")
    layout, heads = a.input_layout, a.num_heads
    require(layout in _LAYOUTS, f"is emulated only in the layouts {', '.join(_LAYOUTS)}")
    require(a.query.dtype in HALVES and a.key.dtype == a.value.dtype == a.query.dtype, "takes fp16 or bf16")
    require(heads > 0 and heads % _kv_heads(a) == 0, "needs num_key_value_heads to divide num_heads")
    require(heads // _kv_heads(a) <= _MOST_IN_GROUP, f"takes groups of at most {_MOST_IN_GROUP} heads")
    q, is_packed = _by_position(a.query, layout, heads), layout == "TND"
    require(q.size(2) == heads, "needs num_heads to be the heads of query")
    decodes = q.size(1) == 1 and not is_packed
    out = q.new_zeros((*q.shape[:3], _cache(a, a.value).size(3)))
    logsumexp = torch.full((*q.shape[:3], 1), torch.inf)
    rows = (_sequences(x, None if decodes else a.actual_seq_lengths, is_packed) for x in (q, out, logsumexp))
    cached = (_cached_sequences(a, x) for x in (a.key, a.value))
    for number, (queries, result, statistic, *keys_and_values) in enumerate(zip(*rows, *cached, strict=True)):
        k, v = (x.float().transpose(0, 1).repeat_interleave(heads // _kv_heads(a), 0) for x in keys_and_values)
        scores = queries.float().transpose(0, 1) @ k.mT * a.scale
        if a.pse_shift is not None:
            scores += a.pse_shift[number % len(a.pse_shift), :, : len(queries), : k.size(1)]
        scores = scores.masked_fill(_hidden(a, number, len(queries), k.size(1), decodes), -torch.inf)
        is_empty = (scores == -torch.inf).all(-1, keepdim=True)
        result.copy_((scores.softmax(-1).masked_fill(is_empty, 0) @ v).transpose(0, 1))
        statistic.copy_(scores.logsumexp(-1, keepdim=True).masked_fill(is_empty, torch.inf).transpose(0, 1))
    return _results(a, out, logsumexp)


def _results(a: Given, out: Tensor, logsumexp: Tensor) -> tuple[Tensor, Tensor]:
    """Lays out results of [batch, position, head, feature] as the operator gives them."""
    layout = a.input_layout
    if layout == "TND":
        out, logsumexp = out[0], logsumexp[0]
    else:
        out = out.flatten(2) if layout == "BSH" else out.transpose(1, 2) if layout == "BNSD" else out
        logsumexp = logsumexp.transpose(1, 2)
    return out, logsumexp if a.softmax_lse_flag else logsumexp.new_empty(0)


def _meta(a: Given) -> tuple[Tensor, ...]:
    rows = _by_position(a.query, a.input_layout, a.num_heads).shape[:3]
    out = a.query.new_empty((*rows, _cache(a, a.value).size(3)))
    return tuple(x.new_empty(x.shape) for x in _results(a, out, out.new_empty((*rows, 1), dtype=torch.float32)))


def register(library: VendorLibrary, stack: Stack) -> None:
    def optional(kind: str, names: str) -> str:
        return "".join(f"{kind}? {name}=None, " for name in names.split())

    schema = (
        "npu_fused_infer_attention_score(Tensor query, Tensor key, Tensor value, *, "
        + optional("Tensor", "pse_shift atten_mask")
        + optional("SymInt[]", "actual_seq_lengths actual_seq_lengths_kv")
        + optional("Tensor", f"{_QUANTISING} block_table {_PADDING_AND_PREFIX}")
        + optional("SymInt[]", "actual_shared_prefix_len")
        + optional("Tensor", _ROPE)
        + f"int num_heads=1, float scale=1.0, int pre_tokens={_UNLIMITED}, int next_tokens={_UNLIMITED}, "
        'str input_layout="BSH", int num_key_value_heads=0, int sparse_mode=0, int inner_precise=0, int block_size=0, '
        "int antiquant_mode=0, int key_antiquant_mode=0, int value_antiquant_mode=0, bool softmax_lse_flag=False) "
        "-> (Tensor, Tensor)"
    )
    define(library, schema, _attend, _meta)
