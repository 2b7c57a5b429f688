"""Linear layers that dequantise their weights in the usual spellings."""

import torch
import torch.nn.functional as F
from torch._higher_order_ops.out_dtype import out_dtype

aten = torch.ops.aten


def integers(dtype, *shape):
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max + 1, shape).to(dtype)


def by_group(codes, scale, zero=None, offset=None):
    """Dequantises [n, k] with factors of [n, groups, 1]."""
    weight = codes.reshape(*scale.shape[:2], -1).to(scale.dtype)
    weight = (weight if zero is None else weight - zero) * scale
    return (weight if offset is None else weight + offset).flatten(1)


def neighbours(first, second):
    return torch.stack([first, second], -1).flatten(-2)


def assigned(packed):
    codes = packed.new_empty(packed.shape[0], 2 * packed.shape[1])
    codes[:, 0::2], codes[:, 1::2] = packed & 15, packed >> 4
    return codes


def shifts(words):
    return torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)


def signed_nibbles(words):
    return (((words[:, :, None] >> shifts(words) & 15) ^ 8) - 8).flatten(1)


def gptq(x, w):
    """Eight rows to a word of [k / 8, n], and zero points that are packed along n."""
    codes = (w.words[:, None] >> shifts(x)[:, None]).to(torch.int8) & 15
    zeros = ((w.packed_zeros[:, :, None] >> shifts(x)).to(torch.int8) & 15).flatten(1) + 1
    scales = w.row_scales[:, None]
    return x @ (scales * (codes.reshape(len(zeros), -1, codes.shape[-1]) - zeros[:, None])).flatten(0, 1)


def in_blocks(x, w):
    """As GGUF: the low nibbles of a group, and then its high ones."""
    blocks = w.nibbles.view(*w.scales.shape[:2], -1)
    return F.linear(x, by_group(torch.cat([blocks & 15, blocks >> 4], -1).to(torch.int8) - 8, w.scales))


def dynamic(multiply):
    def linear(x, w):
        codes = (x * 30).round().clamp(-128, 127).to(torch.int8)
        return (multiply(codes, w) * w.scale.float() / 30).to(x.dtype)

    return linear


SPELLINGS = {
    "scale after": lambda x, w: F.linear(x, w.int8.to(x.dtype)) * w.scale,
    "scale before": lambda x, w: F.linear(x, w.int8.to(x.dtype) * w.scale[:, None], w.bias),
    "scale in fp32": lambda x, w: F.linear(x, (w.int8 * (w.scale.float() * 1.01)[:, None]).to(x.dtype)),
    "one scale": lambda x, w: x @ (w.rows.to(x.dtype) * 0.003),
    "divided": lambda x, w: x @ (w.rows / (1 / w.scale)),
    "rows": lambda x, w: x @ (w.rows.to(x.dtype) * w.scale),
    "on the left": lambda x, w: ((w.int8 * w.scale[:, None]) @ x.T).T,
    "zero point": lambda x, w: F.linear(x, (w.uint8.to(x.dtype) - w.zeros[:, 0]) * w.scale[:, None]),
    "zero point that wraps": lambda x, w: F.linear(x, (w.uint8 - w.zeros[:, 0]) * w.scale[:, None]),
    "int8 groups": lambda x, w: F.linear(x, by_group(w.int8, w.scales, w.zeros.to(torch.int8))),
    "groups of columns": lambda x, w: F.pad(x, (0, len(w.int8) - x.shape[1])) @ by_group(w.int8, w.scales),
    "nibbles": lambda x, w: F.linear(x, by_group(neighbours(w.nibbles & 15, w.nibbles >> 4), w.scales, 8)),
    "high nibble first": lambda x, w: F.linear(
        x, by_group(neighbours(w.nibbles // 16, w.nibbles % 16), w.scales, w.zeros.to(x.dtype) * 0.06)
    ),
    "signed nibbles": lambda x, w: F.linear(x, by_group(neighbours(w.signed << 4 >> 4, w.signed >> 4), w.scales)),
    "halves": lambda x, w: F.linear(
        x, by_group(torch.cat([w.nibbles & 15, w.nibbles >> 4], 1), w.scales, offset=w.scales * -7.3)
    ),
    "assigned": lambda x, w: F.linear(x, ((assigned(w.nibbles).to(torch.int8) ^ 8) - 8) * w.scale[:, None]),
    "blocks": in_blocks,
    "gptq": gptq,
    "nibbles of rows": lambda x, w: x @ (torch.stack([w.pairs & 15, w.pairs >> 4], 1).flatten(0, 1) * w.scale),
    "nibbles of columns": lambda x, w: x @ (((w.columns[:, :, None] >> shifts(x) & 15) - 8).flatten(1) * w.scale),
    "signed words": lambda x, w: F.linear(x, by_group(signed_nibbles(w.lines), w.scales, w.zeros & 7), w.bias),
    "signed words of columns": lambda x, w: x @ (signed_nibbles(w.columns) * w.scale),
    "int8 op": lambda x, w: aten._weight_int8pack_mm(x, w.int8, w.scale),
    "int4 op": lambda x, w: aten._weight_int4pack_mm_for_cpu(x, w.nibbles, w.group, w.scales_and_zeros),
    "_int_mm": dynamic(lambda x, w: aten._int_mm(x, w.int8.T)),
    "_int_mm of rows": dynamic(lambda x, w: aten._int_mm(x, w.rows)),
    "out_dtype": dynamic(lambda x, w: out_dtype(aten.mm.default, torch.int32, x, w.int8.T)),
    "widened": dynamic(lambda x, w: x.int() @ w.int8.int().T),
}


class Layer(torch.nn.Module):
    """Holds a weight of [columns, depth] in each storage, and applies those that some spellings use."""

    def __init__(self, *names, dtype=torch.bfloat16, depth=128, columns=80, group=32):
        super().__init__()
        self.names, self.group, groups = names, group, depth // group

        def scales(*shape):
            return ((torch.rand(shape) + 0.5) / 300).to(dtype)

        for name, value in {
            "int8": integers(torch.int8, columns, depth),
            "uint8": integers(torch.uint8, columns, depth),
            "rows": integers(torch.int8, depth, columns),
            "nibbles": integers(torch.uint8, columns, depth // 2),
            "signed": integers(torch.int8, columns, depth // 2),
            "pairs": integers(torch.uint8, depth // 2, columns),
            "words": integers(torch.int32, depth // 8, columns),
            "columns": integers(torch.int32, depth, columns // 8),
            "lines": integers(torch.int32, columns, depth // 8),
            "zeros": integers(torch.uint8, columns, groups, 1),
            "packed_zeros": integers(torch.int32, groups, columns // 8),
            "scale": scales(columns),
            "scales": scales(columns, groups, 1),
            "row_scales": scales(groups, columns),
            "scales_and_zeros": scales(groups, columns, 2),
            "bias": torch.randn(columns).to(dtype),
        }.items():
            self.register_buffer(name, value)

    def forward(self, x):
        return {name: SPELLINGS[name](x, self) for name in self.names}


def assert_as_eager(got, wanted):
    """Allows a result's last bit, and fp32's error in the sums. A weight that is rounded otherwise fails."""
    for name, value in wanted.items():
        rtol, atol = torch.finfo(value.dtype).eps, 4e-6 * value.abs().max().item()
        torch.testing.assert_close(
            got[name].cpu(), value, rtol=rtol, atol=atol, msg=lambda text, name=name: f"{name}: {text}"
        )
