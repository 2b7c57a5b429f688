"""What is timed on an accelerator, by family. Weights are random, so that nothing is downloaded."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn, randint, randn

from benchmarks import decoding, workloads
from benchmarks.workloads import Case, Workload, branch, repeat

DEVICE_WORKLOADS: list[Workload] = []
workload = functools.partial(workloads.workload, into=DEVICE_WORKLOADS)
bf16 = functools.partial(randn, dtype=torch.bfloat16)
_BF16_TOLERANCE = 3e-2


@workload("fusion", (16384, 3072))
def bias_gelu_residual_bf16(rows: int, columns: int) -> Case:
    args = (bf16(rows, columns), bf16(columns), bf16(rows, columns))
    return Case(lambda x, bias, skip: F.gelu(x + bias) + skip, args, tolerance=_BF16_TOLERANCE)


@workload("fusion", (16384, 5120))
def add_rms_norm_bf16(rows: int, columns: int) -> Case:
    def norm(x: Tensor, skip: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        wide = (total := x + skip).float()
        return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype), total

    return Case(norm, (bf16(rows, columns), bf16(rows, columns), bf16(columns)), tolerance=_BF16_TOLERANCE)


@workload("fusion", (32768, 1024))
def layer_norm_training(rows: int, columns: int) -> Case:
    def loss(x: Tensor, weight: Tensor, bias: Tensor, goal: Tensor) -> Tensor:
        return (F.layer_norm(x, weight.shape, weight, bias) * goal).mean(0).sum()

    learnt = (randn(shape, requires_grad=True) for shape in ((rows, columns), columns, columns))
    return Case(loss, (*learnt, randn(rows, columns)), backward=True)


@workload("fusion", (16, 12, 777))
def masked_softmax_bf16(batch: int, heads: int, length: int) -> Case:
    case = workloads.masked_softmax(batch, heads, length)
    return case._replace(args=(case.args[0].bfloat16(), case.args[1]), tolerance=1e-2)


@workload("fusion", (8, 2048, 32, 128))
def rotary_bf16(batch: int, length: int, heads: int, width: int) -> Case:
    def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat((-second, first), -1) * sin

    args = (bf16(batch, length, heads, width), bf16(length, 1, width), bf16(length, 1, width))
    return Case(rotate, args, tolerance=_BF16_TOLERANCE)


workload("fusion", (65536, 768))(workloads.column_statistics)
workload("fusion", (8000, 6000))(workloads.transpose_add)


@workload("fusion", (4096, 50257))
def cross_entropy_bf16(rows: int, classes: int) -> Case:
    args = (bf16(rows, classes, requires_grad=True), randint(classes, (rows,)))
    return Case(lambda logits, labels: F.cross_entropy(logits.float(), labels), args, backward=True, tolerance=1e-2)


workload("fusion", (32, 512))(workloads.where_add_chain)
workload("scatter", (200_000, 3_000_000, 96))(workloads.message_sum)
workload("scatter", (200_000, 3_000_000, 96))(workloads.message_amax)
workload("scatter", (10_007, 312_500, 64))(workloads.segment_mean)


@workload("scatter", (1_000_000, 320_000))
def index_put(size: int, writes: int) -> Case:
    # No index repeats, since eager keeps any one of the colliding writes on a GPU. The compiler cannot know that.
    args = (randn(size), torch.randperm(size)[:writes].clone(), randn(writes))
    return Case(lambda x, index, values: x.index_put((index,), values), args)


workload("control", (64, 1024))(workloads.twelve_conds)
workload("control", (64, 1024))(workloads.plain_classifier)
workload("control", (2, 128, 256))(workloads.plain_layer_skipping)
workload("control", (64,), (2048,))(workloads.plain_conjugate_gradient)
workload("control", (2, 128))(workloads.plain_generation)


class SkippableMlps(nn.Module):
    def __init__(self, width: int, depth: int = 8) -> None:
        super().__init__()
        layers = ((nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(depth))
        self.blocks = nn.ModuleList(nn.Sequential(*block) for block in layers)

    def forward(self, x: Tensor, scores: Tensor) -> Tensor:
        for block, score in zip(self.blocks, scores):
            x = branch(x.float().mean() + score > 0, lambda t, block=block: t + block(t), torch.clone, x)
        return x


@workload("control", (16, 1024))
def skippable_mlps_bf16(batch: int, width: int) -> Case:
    args = (bf16(batch, width), torch.tensor([1.0, -1.0] * 4))
    return Case(SkippableMlps(width).bfloat16().eval(), args, tolerance=_BF16_TOLERANCE)


@workload("control", (100, 64, 1024))
def damped_loop(trips: int, rows: int, columns: int) -> Case:
    def settle(x: Tensor, limit: Tensor) -> Tensor:
        def trip(count: Tensor, x: Tensor) -> tuple[Tensor, ...]:
            return count + 1, 0.99 * x.tanh() + 0.01 * x.mean(-1, keepdim=True)

        return repeat(lambda count, x: count < limit, trip, torch.zeros_like(limit), x)[1]

    return Case(settle, (randn(rows, columns), torch.tensor(trips)))


class _Output(nn.Module):
    """Gives the first result of a model of transformers, which is its loss if it has labels."""

    def __init__(self, model: nn.Module, labelled: bool = False) -> None:
        super().__init__()
        self.model, self.labelled = model.train(labelled), labelled

    def forward(self, x: Tensor) -> Tensor:
        if not self.labelled:
            return self.model(x)[0]
        with torch.autocast(x.device.type, torch.bfloat16):
            return self.model(x, labels=x)[0]


@workload("models", (8, 2048, 1024))
def llama_decode_bf16(layers: int, width: int, filled: int) -> Case:
    return decoding.case(decoding.llama(layers, width), room=2 * filled, filled=filled)


@workload("models", (6, 2048, 2048))
def llama_prefill_bf16(layers: int, width: int, length: int) -> Case:
    model = decoding.build(decoding.llama(layers, width, use_cache=False))
    return Case(_Output(model), (randint(1000, (1, length)),), tolerance=decoding.TOLERANCE)


@workload("models", (6, 1, 64))
def bert(layers: int, batch: int, length: int) -> Case:
    import transformers

    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=layers), add_pooling_layer=False)
    return Case(_Output(model), (randint(1000, (batch, length)),), tolerance=1e-3)


@workload("models", (6, 64, 128))
def bert_bf16(*size: int) -> Case:
    case = bert(*size)
    return case._replace(function=case.function.bfloat16(), tolerance=decoding.TOLERANCE)


@workload("models", (64, 224))
def resnet_bf16(batch: int, side: int) -> Case:
    import transformers

    config = transformers.ResNetConfig(layer_type="basic", hidden_sizes=[64, 128, 256, 512], depths=[2, 2, 2, 2])
    model = transformers.ResNetForImageClassification(config).bfloat16()
    return Case(_Output(model), (bf16(batch, 3, side, side),), tolerance=decoding.TOLERANCE)


@workload("models", (4, 16, 512))
def gpt2_training_autocast(layers: int, batch: int, length: int) -> Case:
    import transformers

    config = transformers.GPT2Config(n_layer=layers, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
    model = _Output(transformers.GPT2LMHeadModel(config), labelled=True)
    model.model.loss_type = "ForCausalLM"
    return Case(model, (randint(config.vocab_size, (batch, length)),), backward=True, tolerance=1e-2)
