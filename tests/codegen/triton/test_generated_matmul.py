"""Generated matmuls give eager's values in the interpreter, and both devices' compilers accept them."""

import pytest
import torch
import torch.nn.functional as F
from support import triton_checks

from npu_inductor.errors import OptionError

KERNEL = {"matmul": "kernel"}
BF16 = {"rtol": 2e-2, "atol": 2e-2}


def randn(*shape, dtype=torch.float32):
    return (torch.randn(*shape) / 2).to(dtype)


def generated(function, *calls, target="ascend", launches=1, options=KERNEL, **more):
    plan, report = triton_checks.run(function, *calls, target=target, options=options, **more)
    assert not plan.library_calls and report.launches_after == launches, str(report)
    assert any("tl.dot" in kernel.source for kernel in plan.kernels)
    return plan


def swiglu(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def residual(x, weight, bias, skip):
    return F.gelu(F.linear(x, weight, bias)) + skip


def by_head(x, weight):
    return (x @ weight).view(2, 33, 2, 32).transpose(1, 2).contiguous()


def in_place(x, weight, total):
    total.add_(x @ weight)


FORMS = {
    "ragged": (torch.mm, randn(19, 300), randn(300, 35)),
    "transposed": (torch.mm, randn(40, 19).T, randn(35, 40).T),
    "strided": (torch.mm, randn(5, 21)[:, ::3], randn(14, 18)[::2, ::2]),
    "one row": (F.linear, randn(1, 40, dtype=torch.bfloat16), randn(70, 40, dtype=torch.bfloat16)),
    "one column": (torch.mv, randn(20, 9), randn(9)),
    "outer": (torch.mm, randn(5, 1), randn(1, 7)),
    "dot": (torch.dot, randn(9), randn(9)),
    "broadcast batch": (lambda x, y: torch.bmm(x, y.expand(3, 6, 7)), randn(3, 5, 6).half(), randn(6, 7).half()),
    "scaled": (lambda c, x, y: c.baddbmm(x, y, beta=2, alpha=0.5), randn(2, 1, 7), randn(2, 5, 6), randn(2, 6, 7)),
    "residual": (residual, randn(2, 17, 8), randn(12, 8), randn(12), randn(2, 17, 12)),
    "swiglu": (swiglu, *(randn(rows, 24, dtype=torch.bfloat16) for rows in (3, 40, 40))),
    "by head": (by_head, randn(66, 8), randn(8, 64)),
    "in place": (in_place, randn(1, 6), randn(6, 7), randn(1, 7)),
}
QUICK = ("ragged", "one row", "residual", "swiglu", "in place")


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in FORMS])
def test_a_product_and_what_follows_it_are_one_launch(name):
    function, *args = FORMS[name]
    generated(function, args, **(BF16 if args[0].itemsize == 2 else {}))


@pytest.mark.parametrize("name", [n if n == "swiglu" else pytest.param(n, marks=pytest.mark.slow) for n in FORMS])
def test_on_cuda(name):
    function, *args = FORMS[name]
    plan = generated(function, args, target="cuda", **(BF16 if args[0].itemsize == 2 else {}))
    triton_checks.assert_compiles_for_sm90(plan)


def test_one_plan_serves_all_sizes():
    calls = [(randn(m, k), randn(n, k), randn(n), randn(m, n)) for m, k, n in ((3, 10, 7), (70, 45, 33))]
    generated(residual, *calls, dynamic=True)


def test_int8_sums_exactly():
    x, y = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((17, 72), (72, 8)))
    generated(torch._int_mm, (x, y))


def test_numerics_are_checked_through_a_consumer():
    function, *args = FORMS["residual"]
    generated(function, args, options=KERNEL | {"check_numerics": True})


def test_fp32_is_as_exact_as_eager_is_told_to_be(request):
    args = randn(3, 4), randn(4, 5)
    assert '"ieee"' in generated(torch.mm, args, target="cuda").kernels[0].source
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    torch.backends.cuda.matmul.allow_tf32 = True
    assert '"tf32"' in generated(torch.mm, args, target="cuda", rtol=1e-2, atol=1e-2).kernels[0].source


def test_few_rows_that_share_an_input_are_generated_and_others_are_not():
    weights = randn(40, 24), randn(40, 24)
    generated(swiglu, (randn(2, 24), *weights), options={})
    for rows, options in ((64, {}), (2, {"matmul": "library"})):
        plan, _ = triton_checks.run(swiglu, (randn(rows, 24), *weights), options=options)
        assert len(plan.library_calls) == 2


@pytest.mark.parametrize("target", ["host", "cuda"])
def test_a_kernel_that_cannot_serve_says_why(target):
    def wide(x):
        return x @ x

    with pytest.raises(OptionError, match=r'matmul="kernel" cannot serve aten.mm.default at .*matmul.py:\d+: .* take'):
        torch.compile(wide, backend="npu_inductor", options=KERNEL | {"target": target})(randn(3, 3).double())
