"""One compile serves every size, also those that depend on the data."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from support.harness import TARGETS, check

import npu_inductor


def attention(x):
    heads = x.unflatten(2, (2, -1)).transpose(1, 2)
    mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
    scores = (heads @ heads.mT / x.shape[1] ** 0.5).masked_fill(~mask, -torch.inf).softmax(-1)
    return F.layer_norm((scores @ heads).transpose(1, 2).flatten(2) + x, x.shape[2:])


def ragged(x):
    half = x[:, : x.shape[1] // 2] + 1
    return torch.cond(
        x.sum() > 0, lambda: F.pad(half, (0, 0, 1, 0)).flip(1).sum(1), lambda: x[:, -2] * x.shape[0]
    ).cumsum(1)


@pytest.mark.parametrize(
    "function, backward, target",
    [
        (attention, True, "host"),
        pytest.param(attention, True, "ascend", marks=pytest.mark.slow),
        *((ragged, False, target) for target in TARGETS),
    ],
)
def test_every_batch_and_length(function, backward, target):
    first, *more = ((torch.randn(b, n, 8) + shift,) for b, n, shift in ((3, 5, 1), (2, 37, -1), (7, 6, 1), (4, 4, -1)))
    check(
        function,
        *first,
        more=more,
        target=target,
        dynamic=True,
        backward=backward,
        graphs=1 + backward,
        rtol=1e-4,
        atol=1e-4,
    )


def test_arithmetic_on_sizes_needs_no_fp64_on_the_device():
    def function(x):
        return (x / x.shape[1] ** 0.5).sin()

    more = [(torch.randn(4, 37),)]
    check(function, torch.randn(3, 5), more=more, target="ascend", dynamic=True, backward=True, graphs=2)


def prefix(x, n):
    count = (n + 0).item()
    torch._check(count >= 0)
    torch._check(count <= x.shape[0])
    return x[:count] * count, torch.arange(count, device=x.device) + 1, x.new_ones(count, 2).sum(0)


def selected(x, n):
    rows = x[x[:, 0] > n - 3]
    return (rows * 2).softmax(1), rows.sum(0), rows.shape[0] + x


DATA_DEPENDENT = {
    "item as a size": (prefix, []),
    "item as a number": (lambda x, n: x * x.sum().item() + n.item(), []),
    "a mask": (selected, ["aten.index.Tensor"]),
    "nonzero": (lambda x, n: (torch.where(x > n - 3)[1] * 2 + 1, torch.where(n > 0)), ["aten.nonzero.default"] * 2),
    "in branches": (
        lambda x, n: torch.cond(n > 2, lambda: selected(x, n)[1], lambda: prefix(x, n)[0].sum(0)),
        ["aten.index.Tensor"],
    ),
    "in a loop": (
        lambda x, n: torch.while_loop(lambda k, t: k < n, lambda k, t: (k + 1, t + selected(t, k)[1] / 9), (n * 0, x)),
        ["aten.index.Tensor"],
    ),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", DATA_DEPENDENT)
def test_sizes_from_data(name, target):
    if name == "in branches" and torch.__version__ < "2.10":
        pytest.skip("torch 2.9 cannot trace a slice by `.item()` in a branch")
    function, fallbacks = DATA_DEPENDENT[name]
    first, *more = ((torch.randn(9, 3), torch.tensor(n)) for n in (3, 0, 1, 9))
    check(function, *first, more=more, target=target, fallbacks=fallbacks, graphs=1, rtol=1e-4, atol=1e-4)


def test_a_broken_promise_raises():
    fast = torch.compile(prefix, backend="npu_inductor", fullgraph=True)
    fast(torch.randn(4), torch.tensor(2))
    with pytest.raises(RuntimeError):
        fast(torch.randn(4), torch.tensor(5))


def small_gpt2():
    config = transformers.GPT2Config(vocab_size=99, n_embd=32, n_layer=1, n_head=2, initializer_range=0.5)
    return transformers.GPT2LMHeadModel(config)


def small_t5():
    config = transformers.T5Config(
        vocab_size=99,
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
        initializer_factor=5.0,
    )
    return transformers.T5ForConditionalGeneration(config)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        small_gpt2,
        small_t5,
        pytest.param(
            lambda: transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), id="distilgpt2"
        ),
        pytest.param(lambda: transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small"), id="t5-small"),
    ],
)
def test_greedy_generation(make):
    torch._dynamo.reset()
    model = make().eval()
    prompts = [torch.randint(2, 99, shape) for shape in ((2, 7), (3, 11), (4, 5))]

    def generate():
        settings = {"do_sample": False, "min_new_tokens": 10, "max_new_tokens": 10, "pad_token_id": 0}
        return [model.generate(ids, attention_mask=torch.ones_like(ids), **settings).tolist() for ids in prompts]

    wanted = generate()
    model.forward = torch.compile(model.forward, backend="npu_inductor", dynamic=True)
    with npu_inductor.record() as report:
        assert generate() == wanted
    assert report.kernels and len(report.plans) <= 5 and not report.fallbacks, str(report)
