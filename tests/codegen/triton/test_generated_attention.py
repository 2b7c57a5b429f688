"""Generated attention gives eager's values in the interpreter, and both devices' compilers accept it."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import harness, triton_checks

import npu_inductor
from npu_inductor.errors import OptionError

KERNEL = {"attention": "kernel"}
BF16 = {"rtol": 2e-2, "atol": 2e-2}


def heads(queries, keys, dtype=torch.float32, batch=1, group=2, depth=8, features=None):
    shapes = (2 * group, queries, depth), (2, keys, depth), (2, keys, features or depth)
    return tuple(torch.randn(batch, *shape).to(dtype) for shape in shapes)


def attend(q, k, v, mask=None):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3, enable_gqa=True)


def with_logsumexp(q, k, v, mask):
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask)


def between(first, end, keys):
    return (torch.arange(keys) >= first) & (torch.arange(keys) < end)


def additive(mask, hidden=-math.inf):
    return torch.randn(mask.shape).masked_fill(~mask, hidden)


def generated(function, *calls, target="ascend", options=KERNEL, **more):
    tolerance = BF16 if calls[0][0].itemsize == 2 else {"rtol": 1e-4, "atol": 1e-5}
    plan, report = triton_checks.run(function, *calls, target=target, options=options, **tolerance, **more)
    assert not plan.library_calls, str(report)
    return plan, report


BAND = torch.ones(70, 90, dtype=torch.bool).tril(3).triu(-2) & (torch.arange(70) != 5)[:, None]  # row 5 sees nothing
FORMS = {
    "causal": (causal, *heads(70, 75, torch.bfloat16, group=1)),
    "band": (attend, *heads(70, 90, group=1), BAND),
    "logsumexp": (with_logsumexp, *heads(6, 40, group=1), additive(BAND[:6, :40])),
    "plain": (attend, *heads(5, 7, torch.float16, batch=2)),
    "other features": (attend, *heads(3, 9, depth=24, features=5)),
    "long features": (attend, *heads(3, 9, depth=300, features=260)),
    "one key": (attend, *heads(1, 1, group=1)),
    "mask by head": (attend, *heads(1, 40, batch=2), torch.rand(2, 4, 1, 40) < 0.2),
    "mask by query": (attend, *heads(3, 40), torch.tensor([[True], [False], [True]])),
}
QUICK = ("causal", "band", "logsumexp")


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in FORMS])
def test_on_ascend(name):
    function, *args = FORMS[name]
    generated(function, args)


@pytest.mark.parametrize("name", [n if n == "causal" else pytest.param(n, marks=pytest.mark.slow) for n in FORMS])
def test_on_cuda(name):
    function, *args = FORMS[name]
    triton_checks.assert_compiles_for_sm90(generated(function, args, target="cuda")[0])


@pytest.mark.slow
def test_one_plan_serves_all_sizes():
    calls = [
        (*heads(q, k, batch=b, depth=d), torch.rand(b, 1, q, k) < 0.7) for b, q, k, d in ((3, 5, 37, 8), (5, 3, 9, 20))
    ]
    generated(attend, *calls, dynamic=True)


@pytest.mark.parametrize(
    ("target", "room", "kind", "launches"),
    [
        ("ascend", 64, "bool", 2),
        ("ascend", 16384, "least", 3),
        pytest.param("cuda", 16384, "-inf", 3, marks=pytest.mark.slow),
    ],
)
def test_decoding_reads_only_the_filled_part(target, room, kind, launches):
    """By default. One launch finds the visible keys for all layers, and a long room is shared among the cores."""
    q, k, v = heads(1, room, batch=1, group=4, depth=32)
    masked = {"bool": lambda m: m, "-inf": additive, "least": lambda m: additive(m, torch.finfo(torch.float32).min)}[
        kind
    ]
    torch._dynamo.reset()
    compiled = harness.compile_for(attend, target)
    with npu_inductor.record() as report:
        for first, end in ((0, 1), (3, 60), (room - 2, room), (0, 0))[: 4 if kind == "bool" else 3]:
            visible = between(first, end, room)
            mask, (bad_k, bad_v) = masked(visible[None]), (x.masked_fill(~visible[:, None], math.nan) for x in (k, v))
            torch.testing.assert_close(compiled(q, bad_k, bad_v, mask), attend(q, k, v, mask))
    assert report.launches_after == launches and len(report.plans) == 1, str(report)
    if target == "cuda":
        triton_checks.assert_compiles_for_sm90(report.plans[0])


def test_a_mask_of_least_numbers_that_hides_every_key_weighs_them_all():
    generated(attend, (*heads(1, 40), torch.full((1, 40), torch.finfo(torch.float32).min)), options={})


def test_the_library_keeps_long_queries_and_what_it_is_told_to():
    for queries, options in ((20, {}), (1, {"attention": "library"})):
        args = (*heads(queries, 40, group=1), torch.rand(queries, 40) < 0.8)
        assert len(triton_checks.run(attend, args, options=options)[0].library_calls) == 1


@pytest.mark.parametrize("target", ["host", pytest.param("ascend", marks=pytest.mark.slow)])
def test_no_batch_and_lengths_that_become_dynamic(target):
    """The second call gives the keys and the values a symbol each."""
    first, *more = (tuple(x[0] for x in heads(3, keys, group=1)) for keys in (40, 9, 20))
    report = harness.check(F.scaled_dot_product_attention, *first, more=more, target=target, options=KERNEL, graphs=2)
    assert not report.library_calls


def test_a_kernel_that_cannot_serve_says_why():
    def dropping(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.5)

    with pytest.raises(
        OptionError, match=r'attention="kernel" cannot serve .* at .*attention.py:\d+: it drops weights'
    ):
        harness.compile_for(dropping, "ascend", KERNEL)(*heads(3, 3, group=1))


@pytest.mark.parametrize("choice", ["library", "kernel"])
def test_the_host_can_be_forced_too(choice):
    def function(q, k, v, mask):
        return attend(q, k, v, mask) @ v[0, 0].T[:, :1]

    args, options = (*heads(3, 9), torch.rand(3, 9) < 0.8), {"attention": choice, "matmul": choice}
    assert len(harness.check(function, *args, options=options).library_calls) == (2 if choice == "library" else 0)
