"""The vendor's fused ops agree with plain PyTorch. Compiled, they and declared custom ops are library calls."""

import pytest
import torch
import torch.nn.functional as F
from support.device_checks import compile_it, cond, same, spent, to_npu

import npu_inductor
from npu_inductor.errors import DeviceError, OptionError

npu = torch.ops.npu
HALF = {"rtol": 2e-3, "atol": 2e-3}


def fused_layer(x, gamma, cos, sin):
    y = npu.npu_rotary_mul(npu.npu_rms_norm(x, gamma)[0], cos, sin)
    return npu.npu_swiglu(npu.npu_rotary_mul(y, cos, sin, "interleave"))


def plain_layer(x, gamma, cos, sin):
    y = F.rms_norm(x, gamma.shape, gamma, 1e-6)
    y = y * cos + torch.cat([-y[..., 4:], y[..., :4]], -1) * sin
    y = y * cos + torch.view_as_real(torch.view_as_complex(y.unflatten(-1, (4, 2))) * 1j).flatten(-2) * sin
    return F.silu(y[..., :4]) * y[..., 4:]


def layer_operands():
    return torch.randn(2, 3, 5, 8).transpose(1, 2), torch.randn(8), torch.rand(1, 5, 1, 8), torch.rand(1, 5, 1, 8)


def fused_experts(x, residual, gamma, router, weights):
    x, _, residual = npu.npu_add_rms_norm(x, residual, gamma)
    probs, chosen, _ = npu.npu_moe_gating_top_k_softmax(x @ router, None, 2)
    settings = {"expert_num": 4, "expert_tokens_num_type": 1, "expert_tokens_num_flag": True, "quant_mode": -1}
    rows, places, counts, _ = npu.npu_moe_init_routing_v2(x, chosen, active_expert_range=[0, 4], **settings)
    (rows,) = npu.npu_grouped_matmul(
        [rows], [weights], group_list=counts, split_item=2, group_type=0, group_list_type=1
    )
    return npu.npu_moe_token_unpermute(npu.npu_swiglu(rows), places, probs) + residual


def plain_experts(x, residual, gamma, router, weights):
    residual = x + residual
    x = F.rms_norm(residual, gamma.shape, gamma, 1e-6)
    probs, chosen = (x @ router).softmax(-1).topk(2)
    gate, value = torch.einsum("td,tkdf->tkf", x, weights[chosen]).chunk(2, -1)
    return (F.silu(gate) * value * probs[..., None]).sum(1) + residual


def warm(compiled, calls):
    """Returns the results and the cost of the last call, and the report."""
    with npu_inductor.record() as report:
        outcomes = [spent(compiled, *to_npu(args)) for args in calls]
    return [result for result, _ in outcomes], outcomes[-1][1], report


def test_a_layer_and_its_gradients(stack):
    def gradients(layer, operands):
        result = layer(*(x.requires_grad_() for x in operands))
        return result, torch.autograd.grad(result, operands, torch.ones_like(result))

    operands = layer_operands()
    wanted = gradients(plain_layer, operands)
    same(gradients(fused_layer, to_npu(operands)), wanted)
    with npu_inductor.record() as report:
        same(gradients(compile_it(fused_layer), to_npu(operands)), wanted)
    assert len(report.library_calls) == 8 and not report.fallbacks


def test_a_mixture_of_experts_is_one_replay(stack):
    calls = [[torch.randn(shape) for shape in ((5, 8), (5, 8), (8,), (8, 4), (4, 8, 16))] for _ in range(5)]
    results, cost, report = warm(compile_it(fused_experts, graphs=True), calls)
    same(results, [plain_experts(*args) for args in calls])
    assert (cost.graph_replays, cost.host_syncs, report.fallbacks) == (1, 0, [])


def test_kernels_fuse_across_a_fused_op():
    def function(x, y):
        before = x.sin()
        other = npu.npu_swiglu(y)
        return before.cos(), other

    _, _, report = warm(compile_it(function), [(torch.randn(4, 8), torch.randn(4, 8))])
    assert report.launches_after == 2


def test_fused_ops_and_attention_go_into_conditional_nodes():
    def function(p, q):
        def attend(q):
            return npu.npu_fused_infer_attention_score(q, q, q, num_heads=2, input_layout="BNSD", scale=0.25)[0]

        return cond(p, attend, lambda q: F.scaled_dot_product_attention(q, q, q * 2), (q,))

    calls = [(torch.tensor(taken), torch.randn(1, 2, 3, 16).half()) for taken in (True, False) * 3]
    results, cost, report = warm(compile_it(function), calls)
    same(results, [F.scaled_dot_product_attention(q, q, q * (1 if p else 2)) for p, q in calls], **HALF)
    assert (cost.graph_replays, cost.host_syncs, report.branches[0].strategy) == (1, 0, "node")


def test_lengths_from_the_host_are_never_stale():
    def function(q, k, length):
        settings = {"num_heads": 4, "num_key_value_heads": 2, "input_layout": "BNSD", "scale": 0.25}
        return npu.npu_fused_infer_attention_score(q, k, k, actual_seq_lengths_kv=[length], **settings)[0]

    q, k = torch.randn(1, 4, 1, 16).half(), torch.randn(1, 2, 12, 16).half()
    lengths = (5, 5, 5, 9, 9, 9, 5, 7)
    results, _, _ = warm(compile_it(function, dynamic=True, graphs=True), [(q, k, n) for n in lengths])
    wanted = [F.scaled_dot_product_attention(q, k[:, :, :n], k[:, :, :n], enable_gqa=True) for n in lengths]
    same(results, wanted, **HALF)


def test_attention_on_packed_queries_and_a_paged_cache():
    q, pages, table = (
        torch.randn(5, 2, 16).half(),
        torch.randn(3, 128, 32).half(),
        torch.tensor([[2, 0], [1, -1]]).int(),
    )
    causal = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
    given = to_npu({"query": q, "key": pages, "value": pages, "block_table": table, "atten_mask": causal})
    settings = {"num_heads": 2, "input_layout": "TND", "sparse_mode": 3, "block_size": 128, "scale": 0.25}
    lengths = {"actual_seq_lengths": [3, 5], "actual_seq_lengths_kv": [130, 7]}
    got, _ = npu.npu_fused_infer_attention_score(**given, **settings, **lengths)
    for rows, keys in ((slice(0, 3), torch.cat([pages[2], pages[0, :2]])), (slice(3, 5), pages[1, :7])):
        queries, keys = q[rows].transpose(0, 1), keys.view(-1, 2, 16).transpose(0, 1)
        mask = ~causal[keys.size(1) - queries.size(1) : keys.size(1), : keys.size(1)]
        same(got[rows].transpose(0, 1), F.scaled_dot_product_attention(queries, keys, keys, mask), **HALF)


def test_dynamic_quantisation_and_groups_from_the_host(stack):
    x, weights = torch.randn(6, 16).half(), [torch.randn(16, 4).half() for _ in range(2)]

    def function(x, *weights):
        products = npu.npu_grouped_matmul([x], list(weights), group_list=[2, 6], split_item=1)
        return products, npu.npu_dynamic_quant(x), npu.npu_dynamic_quant(x, dst_type=torch.quint4x2)[0]

    products, (integers, scales), packed = compile_it(function)(*to_npu((x, *weights)))
    same(products, [x[:2] @ weights[0], x[2:] @ weights[1]], **HALF)
    largest = x.float().abs().amax(1, keepdim=True)
    same((integers, scales), ((x / (largest / 127)).round().char(), largest[:, 0] / 127))
    same(packed << 24 >> 28, (x / (largest / 7)).round().int()[:, 1::8])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: npu.npu_dynamic_quant(x), "fp16 or bf16"),
        (lambda x: npu.npu_swiglu(x, 0), "even size"),
        (lambda x: npu.npu_grouped_matmul([x], [x[None]], group_type=0), "split_item 2 or 3"),
        (lambda x: npu.npu_moe_gating_top_k_softmax(x, None, 5), "needs k"),
    ],
)
def test_the_vendors_limits(call, message):
    with pytest.raises(DeviceError, match=message):
        call(torch.ones(3, 4, device="npu"))


def test_a_declared_op_is_captured_and_updates_in_place(monkeypatch):
    monkeypatch.setenv("NPU_INDUCTOR_PLAN_CACHE", "1")
    addresses = []

    @torch.library.custom_op("fused_tests::append", mutates_args=("cache",))
    def append(cache: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        addresses.append(cache.data_ptr())
        return cache.add_(x).sum(0)

    append.register_fake(lambda cache, x: x.new_empty(x.shape[1:]))

    def function(cache, x):
        return append(cache[1], x.sin()).cos()

    def replays():
        torch.compiler.reset()
        compiled, mine, theirs = compile_it(function, graphs=True), torch.zeros(2, 3, 4).npu(), torch.zeros(2, 3, 4)
        for x in torch.randn(6, 3, 4):
            addresses.clear()
            result, cost = spent(compiled, mine, x.npu())
            assert set(addresses) <= {mine[1].data_ptr()}
            same((result, mine), (function(theirs, x), theirs))
        return cost.graph_replays

    assert replays() == 2
    assert npu_inductor.mark_capturable(append) is append
    assert replays() == 1


def test_what_cannot_be_declared():
    unsafe = torch.library.custom_op(
        "fused_tests::unsafe",
        torch.clone,
        mutates_args=(),
        schema="(Tensor x) -> Tensor",
        tags=[torch.Tag.cudagraph_unsafe],
    )
    for op, message in ((torch.relu, "takes a custom op"), (torch.ops.aten.nonzero, "own op"), (unsafe, "its tag")):
        with pytest.raises(OptionError, match=message):
            npu_inductor.mark_capturable(op)
