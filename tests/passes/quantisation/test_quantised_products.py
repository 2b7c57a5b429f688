"""A product by a quantised weight gives what eager does, and never stores the weight any wider."""

import pytest
import torch
import torch.nn.functional as F
from support import harness, triton_checks
from support.quantised_weights import SPELLINGS, Layer, assert_as_eager, by_group, integers, neighbours

import npu_inductor
from npu_inductor import driver
from npu_inductor.ir import nodes, sizes
from npu_inductor.ir.steps import buffers_in
from npu_inductor.runtime.host import toolchain

# Each of these builds one instance of a routine, and between them they take every way through it.
QUICK = ("nibbles", "blocks", "gptq", "nibbles of rows", "nibbles of columns", "_int_mm", "_int_mm of rows")
# A reciprocal is not exact, and on a device the CPU's int4 op has its weights rounded for the matrix unit.
EXACT = [name for name in SPELLINGS if name != "divided"]
ON_DEVICES = [name for name in SPELLINGS if name != "int4 op"]


@pytest.fixture
def programs(monkeypatch):
    """Collects each program as the passes leave it."""
    found, run_passes = [], driver.run_passes
    monkeypatch.setattr(driver, "run_passes", lambda *args: found.append(run_passes(*args)) or found[-1])
    torch._dynamo.reset()
    with torch.no_grad():
        yield found


def largest_made(program):
    """The elements of the largest tensor that the program writes."""
    made = buffers_in(resource for step in nodes.all_steps(program.steps) for resource in step.writes)
    return max(sizes.hint(buffer.span) for buffer in made)


def hold_to_eager(layer, target, rows, options=None):
    compiled = harness.compile_for(layer, target, {"fallback": "error", **(options or {})})
    for count in rows:
        x = torch.randn(count, layer.int8.shape[1]).to(layer.scale.dtype)
        if count > 1 and len(rows) > 1:
            torch._dynamo.mark_dynamic(x, 0)
        assert_as_eager(compiled(x), layer(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)])
def test_every_spelling_is_understood(programs, dtype):
    layer = Layer(*(name for name in EXACT if name != "out_dtype"), dtype=dtype)
    hold_to_eager(layer, "interpreter", [3])
    assert largest_made(programs[-1]) < layer.nibbles.numel()


def test_the_routines(programs):
    hold_to_eager(Layer(*QUICK, depth=800, columns=88), "host", [2, 1, 13, 270])
    assert largest_made(programs[-1]) < 800 * 44


def test_one_row_by_whole_panels_of_int4():
    layer = Layer("int4 op", depth=4352, columns=192, group=64)
    compiled, x = harness.compile_for(layer, "host", {"fallback": "error"}), torch.randn(1, 4352).bfloat16()
    with torch.no_grad():
        assert_as_eager(compiled(x), layer(x))
        x[0, 4300] = torch.inf
        torch.testing.assert_close(compiled(x), layer(x), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)])
def test_few_rows_are_exact_whatever_their_range(dtype):
    """They go through integer dots where they fit fixed point. A selection shows any element that was changed."""
    select = torch.eye(333, dtype=torch.int8)[torch.randperm(333)[:150]] * -128
    mixed = torch.randint(-128, 128, (71, 333), dtype=torch.int8)
    codes, info = torch.cat([select, mixed]), torch.finfo(dtype)
    compiled = torch.compile(lambda x: F.linear(x, codes.to(dtype)), backend="npu_inductor", dynamic=True)
    for rows in (3, 12, 13):
        for scale, first in (
            (1, 1),
            (1, 0),
            (0, 0),
            (1e-3, 500),
            (1e-4, info.max / 256),
            (1, -torch.inf),
            (1, torch.nan),
        ):
            x = (torch.randn(rows, 333) * scale).to(dtype)
            x[-1, 5] = first
            got, wanted = compiled(x), (x.double() @ codes.double().T).to(dtype)
            torch.testing.assert_close(got[:, :150], wanted[:, :150], rtol=0, atol=0, equal_nan=True)
            torch.testing.assert_close(got, wanted, rtol=info.eps, atol=2e-3 * scale, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("isa", [isa for isa in toolchain.ISAS if toolchain.can_run(isa) and isa != "generic"])
@pytest.mark.parametrize(
    "form",
    [
        {"depth": 1152, "columns": 336},
        {"depth": 72, "columns": 24, "group": 24, "dtype": torch.float32},
        {"depth": 200, "columns": 1096, "group": 200, "dtype": torch.float16},
    ],
    ids=["bf16", "fp32 in odd groups", "fp16 with tails"],
)
def test_the_routines_in_every_spelling(programs, monkeypatch, isa, form):
    monkeypatch.setenv("NPU_INDUCTOR_ISA", isa)
    names = [name for name in EXACT if name != "int4 op" or "group" not in form]
    hold_to_eager(Layer(*names, **form), "host", [2, 1, 13, 270])


@pytest.mark.parametrize(
    ("target", "names"),
    [
        ("cuda", ["gptq", "nibbles of columns"]),
        pytest.param("cuda", ON_DEVICES, marks=pytest.mark.slow),
        pytest.param("ascend", ON_DEVICES, marks=pytest.mark.slow),
    ],
)
def test_generated_products(programs, target, names):
    layer = Layer(*names, depth=64, columns=32)
    with triton_checks.plans() as plans:
        hold_to_eager(layer, target, [3])
    assert largest_made(programs[-1]) < layer.nibbles.numel()
    if target == "cuda" and len(names) > 2:
        triton_checks.assert_compiles_for_sm90(*plans)


@pytest.mark.slow
def test_weights_of_any_size_as_arguments(programs):
    def linear(x, packed, scales):
        return {"": F.linear(x, by_group(neighbours(packed & 15, packed >> 4), scales, 8))}

    def int4_op(x, packed, factors):
        return {"": torch.ops.aten._weight_int4pack_mm_for_cpu(x, packed, 32, factors)}

    for function, shape in ((linear, lambda n, k: (n, k // 32, 1)), (int4_op, lambda n, k: (k // 32, n, 2))):
        compiled = harness.compile_for(function, "host", dynamic=True)
        for n, k in ((80, 192), (144, 96)):
            args = torch.randn(3, k).bfloat16(), integers(torch.uint8, n, k // 2), torch.rand(shape(n, k)).bfloat16()
            assert_as_eager(compiled(*args), function(*args))
            assert largest_made(programs[-1]) < 80 * 96


def test_experts_and_branches(programs):
    def experts(x, codes, scales):
        weights = codes.to(x.dtype) * scales
        return {"": torch.cond(x.sum() > 0, lambda: x @ weights, lambda: x.relu() @ weights)}

    args = torch.randn(4, 3, 64), integers(torch.int8, 4, 64, 48), torch.rand(4, 1, 48)
    assert_as_eager(harness.compile_for(experts, "interpreter")(*args), experts(*args))
    assert largest_made(programs[-1]) < 64 * 48


@pytest.mark.skipif(torch.__version__ < "2.10", reason="eager's grouped matmul wants aligned memory")
@pytest.mark.parametrize("target", ["cuda", pytest.param("ascend", marks=pytest.mark.slow)])
def test_routed_experts(programs, target):
    def experts(x, codes, packed, scales, ends, ids):
        int8 = codes * scales[:, :, 0]
        int4 = ((neighbours(packed & 15, packed >> 4).unflatten(2, (2, 32)).to(x.dtype) - 8) * scales).flatten(2)
        by_rows = {name: torch._grouped_mm(x, weights.mT, ends) for name, weights in (("int8", int8), ("int4", int4))}
        return by_rows | {"picked": x[:2, None] @ int4[ids].mT}

    weights = integers(torch.int8, 4, 48, 64), integers(torch.uint8, 4, 48, 32), torch.rand(4, 48, 2, 1).bfloat16()
    args = torch.randn(5, 64).bfloat16(), *weights, torch.tensor([2, 2, 3, 5]).int(), torch.tensor([3, 1])
    with triton_checks.plans() as plans:
        assert_as_eager(harness.compile_for(experts, target)(*args), experts(*args))
    assert largest_made(programs[-1]) < 48 * 32
    if target == "cuda":
        triton_checks.assert_compiles_for_sm90(*plans)


@pytest.mark.parametrize("target", ["interpreter", pytest.param("ascend", marks=pytest.mark.slow)])
def test_a_lookup_dequantises_only_its_rows(programs, target):
    def embed(ids, packed, scales):
        return F.embedding(ids, by_group(neighbours(packed & 15, packed >> 4), scales, 8))

    table = integers(torch.uint8, 50, 32), torch.rand(50, 2, 1).bfloat16()
    harness.check(embed, torch.tensor([[3, 49, 0]]), *table, target=target, exact=True)
    assert largest_made(programs[-1]) == 3 * 64
    with pytest.raises(IndexError):
        harness.compile_for(embed, target)(torch.tensor([[3, 50, 0]]), *table)


def test_a_scale_that_is_a_python_float():
    calls = [(torch.randn(3, 32), integers(torch.int8, 32, 16), scale) for scale in (0.01, 0.02, 0.03)]
    harness.check(lambda x, w, scale: x @ (w * scale), *calls[0], more=calls[1:], target="cuda", atol=1e-4, rtol=1e-5)


def test_codes_that_change_before_the_product():
    def updating(x, codes):
        weight = codes.float()
        codes.add_(1)
        return x @ weight

    harness.check(
        updating, torch.randn(3, 32), integers(torch.int8, 32, 16), target="interpreter", atol=1e-3, rtol=1e-5
    )


@pytest.mark.parametrize(
    "decode",
    [
        lambda w: (w & 15) * (w >> 4 & 15),
        lambda w: torch.where(w == 77777, 0, w & 15),
        lambda w: (w & 15).float().sqrt(),
    ],
    ids=["two fields", "one word apart", "no line"],
)
def test_what_is_no_bit_field_keeps_its_meaning(decode):
    words = integers(torch.int32, 32, 16).index_fill(0, torch.tensor(3), 77777)
    harness.check(
        lambda x, w: x @ decode(w).float(), torch.randn(3, 32), words, target="interpreter", atol=1e-3, rtol=1e-5
    )


def test_folding_widens_no_weight(tmp_path):
    """Neither one that a product reads, nor one that nothing recognises."""

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("codes", integers(torch.int8, 512, 512))
            self.register_buffer("packed", integers(torch.uint8, 512, 512))

        def forward(self, x):
            nibbles = (self.packed & 15) * x[0] + (self.packed >> 4) * x[1]
            return x @ (self.codes.to(x.dtype) * 0.01) + nibbles.amax(0)

    path = npu_inductor.export(Model(), torch.randn(2, 512).bfloat16(), tmp_path / "m.npuz", options={"target": "cuda"})
    assert path.stat().st_size < 1.1 * 2 * 512 * 512
