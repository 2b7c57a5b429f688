"""`flex_attention` is compiled, with its `score_mod` and block mask, and agrees with eager."""

import math

import pytest
import torch
from support import harness
from torch._higher_order_ops.flex_attention import flex_attention as flex_op
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import npu_inductor

pytestmark = pytest.mark.filterwarnings("ignore:.*(flex_attention called without|return_lse is deprecated)")
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def heads(queries=70, keys=100, batch=2, kv_batch=2, kv_heads=2, features=16, values=16, dtype=torch.float32):
    q = torch.randn(batch, queries, 4, features).transpose(1, 2)
    k, v = (torch.randn(kv_batch, kv_heads, keys, size) for size in (features, values))
    return q.to(dtype), k.to(dtype), v.to(dtype)


def causal(b, h, q, k):
    return q >= k


def by_documents(q, k, v, slopes, documents, block=32):
    """Has ALiBi, a soft cap, and documents of which one query is in none."""

    def score_mod(score, b, h, i, j):
        return 5 * torch.tanh(score / 5) + slopes[h] * (j - i)

    def mask_mod(b, h, i, j):
        return (documents[b, i] == documents[b, j]) & (i != 1)

    mask = create_block_mask(mask_mod, 2, None, q.shape[2], k.shape[2], "cpu", block)
    return lambda q, k, v: flex_attention(q, k, v, score_mod, mask, enable_gqa=True, return_lse=True)


def captured(keys=100):
    return torch.rand(4) / 8, torch.randint(3, (2, keys)).sort().values


def largest_tensor(report):
    """Counts the elements of the largest tensor that any step writes."""
    written = [text for plan in report.plans for entry in plan.outline for text in entry.writes]
    return max(math.prod(map(int, text[text.index("[") + 1 : -1].split(","))) for text in written)


@pytest.mark.parametrize(
    ("target", "queries", "block"),
    [
        ("host", 70, 32),
        ("host", 3, (16, 48)),
        pytest.param("host", 70, 10, marks=pytest.mark.slow),
        ("interpreter", 70, 32),
        ("ascend", 40, 32),
        pytest.param("cuda", 3, 16, marks=pytest.mark.slow),
    ],
)
def test_score_mod_and_block_mask(target, queries, block):
    args = heads(queries, values=24)
    report = harness.check(by_documents(*args, *captured(), block), *args, target=target, **CLOSE)
    if target != "interpreter" and queries > 3:
        assert largest_tensor(report) <= 2 * 4 * queries * 24


def test_a_block_mask_hides_the_blocks_that_it_does_not_list():
    """Eager goes by `mask_mod` alone, so the oracle is a dense mask. The NaNs show that hidden blocks are not read."""
    q, k, v = heads(64, 96)
    listed = torch.tensor([[0, 2], [2, 0], [2, 0], [0, 2]], dtype=torch.int32).repeat(1, 2, 1).view(1, 4, 2, 2)
    mask = BlockMask.from_kv_blocks(listed.new_ones(1, 4, 2), listed, BLOCK_SIZE=32, seq_lengths=(64, 96))
    dense = (listed[..., :1] == torch.arange(96) // 32).repeat_interleave(32, 2)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, dense, enable_gqa=True)
    k[:, :, 32:64] = v[:, :, 32:64] = math.nan
    got = harness.compile_for(flex_attention)(q, k, v, block_mask=mask, enable_gqa=True)
    torch.testing.assert_close(got, wanted, **CLOSE)


@pytest.mark.slow
def test_sizes_may_change():
    def attend(q, k, v, bias, mask):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + bias[h, i - j + 100], mask, enable_gqa=True)

    def call(queries, keys):
        mask = create_block_mask(causal, None, None, queries, keys, "cpu", 16)
        return *heads(queries, keys), torch.randn(4, 240), mask

    torch._dynamo.reset()
    compiled, calls = harness.compile_for(attend, dynamic=True), [call(88, 100), call(130, 70)]
    with npu_inductor.record() as report:
        results = [compiled(*args) for args in calls]
    torch.testing.assert_close(results, [attend(*args) for args in calls], **CLOSE)
    assert len(report.plans) == 1 and not report.fallbacks and not report.library_calls
    with pytest.raises(IndexError, match="index out of range"):
        compiled(*call(170, 70))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_other_types_and_keys_that_the_batch_shares(dtype):
    mask = create_block_mask(causal, 2, None, 70, 100, "cpu", 32)
    close = {"rtol": 2e-2, "atol": 2e-2} if dtype == torch.bfloat16 else {}

    def attend(q, k, v):
        return flex_attention(q, k, v, block_mask=mask, enable_gqa=True)

    harness.check(attend, *heads(kv_batch=1, dtype=dtype), target="interpreter", **close)


@pytest.mark.slow
def test_a_score_mod_that_is_no_scalar_function_gets_plain_kernels():
    levels = torch.randn(3)

    def attend(q, k, v):
        return flex_attention(q, k, v, lambda score, *_: (score * levels).sin().sum(), enable_gqa=True)

    harness.check(attend, *heads(9, 11), target="interpreter", **CLOSE)


def test_gradients_of_heads_and_captured_tensors():
    """The public function refuses gradients on the CPU, so this calls the op behind it."""
    mask = create_block_mask(lambda b, h, i, j: (i >= j) & (i != 1), None, None, 20, 40, "cpu", 16)

    def attend(q, k, v, slopes, bias):
        def score_mod(score, b, h, i, j):
            return score.tanh() * slopes[h] + bias[i, j] + bias[0, j]

        out, logsumexp, _ = flex_op(q, k, v, score_mod, mask.as_tuple(), 0.3, {})
        return out, logsumexp.clamp_min(-9)

    def eager(*args):
        return torch.compile(attend, backend="eager", fullgraph=True)(*args)

    torch._dynamo.reset()
    calls = [(*heads(20, 40, kv_batch=1), torch.rand(4), torch.randn(20, 40))]
    report = harness.compare(harness.compile_for(attend), eager, calls, backward=True, **CLOSE)
    assert len(report.plans) == 2 and not report.fallbacks, str(report)


@pytest.mark.slow
def test_it_is_exported_and_checked(tmp_path):
    args = heads(values=24)
    attend = by_documents(*args, *captured())
    harness.check(attend, *args, options={"check_numerics": True}, **CLOSE)
    npu_inductor.export(attend, args, tmp_path / "flex.npuz")
    torch.testing.assert_close(npu_inductor.load(tmp_path / "flex.npuz")(*args), attend(*args), **CLOSE)
