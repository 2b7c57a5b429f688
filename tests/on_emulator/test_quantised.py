"""Quantised weights on the device: the vendor's ops where they take the form, and a generated matmul elsewhere."""

import pytest
import torch
from support.quantised_weights import SPELLINGS, Layer, assert_as_eager, integers

import npu_inductor
from npu_inductor import emulator
from npu_inductor.errors import DeviceError

WEIGHT_ONLY, BOTH = "npu::npu_weight_quant_batchmatmul", "npu::npu_quant_matmul"


def test_the_vendors_ops_are_captured(stack):
    layer = Layer("scale after", "int8 groups", "signed words", "_int_mm", "nibbles", depth=64, columns=32)
    calls = [torch.randn(3, 64).bfloat16() for _ in range(4)]
    wanted = [layer(x) for x in calls]
    compiled = torch.compile(layer.npu(), backend="npu_inductor", options={"graphs": True, "fallback": "error"})
    with torch.no_grad(), npu_inductor.record() as report:
        for x, results in zip([x.npu() for x in calls], wanted):
            before = emulator.counters()
            got = compiled(x)
            counts = emulator.counters() - before
            assert_as_eager(got, results)
    assert (counts.graph_replays, counts.host_syncs) == (1, 0)
    ops = [step.op for step in report.plans[0].steps if hasattr(step, "op")]
    assert sorted(ops) == [f"{name.replace('::', '.')}.default" for name in (BOTH, *[WEIGHT_ONLY] * 3)]


@pytest.mark.slow
def test_every_spelling():
    layer, x = (
        Layer(*(name for name in SPELLINGS if name != "int4 op"), depth=64, columns=32),
        torch.randn(3, 64).bfloat16(),
    )
    wanted = layer(x)
    with torch.no_grad():
        assert_as_eager(
            torch.compile(layer.npu(), backend="npu_inductor", options={"fallback": "error"})(x.npu()), wanted
        )


@pytest.mark.parametrize("transposed", [False, True])
def test_int4_as_the_vendor_packs_it(transposed):
    import torch_npu

    x, codes, scales = torch.randn(3, 64).half(), torch.randint(-8, 8, (64, 16)).int(), torch.rand(2, 16).half()
    packed = torch_npu.npu_convert_weight_to_int4pack((codes.T.contiguous() if transposed else codes).npu())
    first = codes[:8, 0] if transposed else codes[0, :8]
    assert packed[0, 0].item() % 2**32 == sum((code % 16) << 4 * k for k, code in enumerate(first.tolist()))

    def linear(x, packed, scales):
        return torch_npu.npu_weight_quant_batchmatmul(
            x, packed.T if transposed else packed, scales, antiquant_group_size=32
        )

    got = torch.compile(linear, backend="npu_inductor", options={"fallback": "error"})(x.npu(), packed, scales.npu())
    assert_as_eager({"": got}, {"": x @ (codes * scales.repeat_interleave(32, 0))})


def test_scales_of_tokens_and_columns():
    x, weight, columns, rows = integers(torch.int8, 3, 16), integers(torch.int8, 16, 8), torch.rand(8), torch.rand(3)
    got = torch.ops.npu.npu_quant_matmul(
        x.npu(), weight.npu(), columns.npu(), pertoken_scale=rows.npu(), output_dtype=torch.bfloat16
    )
    assert_as_eager({"": got}, {"": ((x.float() @ weight.float()) * columns * rows[:, None]).bfloat16()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(2, 64)}, "no such x"),
        ({"antiquant_scale": torch.ones(8)}, "bfloat16 scale"),
        ({"antiquant_group_size": 16}, "multiple of 32"),
        ({"antiquant_group_size": 64}, "less than k"),
        ({"bias": torch.ones(8).bfloat16()}, "float32 row"),
    ],
)
def test_the_vendors_limits(change, message):
    given = {
        "x": torch.ones(2, 64).bfloat16(),
        "weight": integers(torch.int8, 64, 8),
        "antiquant_scale": torch.ones(8).bfloat16(),
    }
    given = {name: value.npu() if torch.is_tensor(value) else value for name, value in (given | change).items()}
    with pytest.raises(DeviceError, match=message):
        torch.ops.npu.npu_weight_quant_batchmatmul(**given)
