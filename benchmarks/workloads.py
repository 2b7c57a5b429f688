"""What is timed, by family. Each workload comes in several sizes, from cache-resident to tens of megabytes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn, randn

import npu_inductor
from benchmarks import models
from examples import conjugate_gradient, early_exit, layer_skipping

_T = TypeVar("_T")
_State = tuple[Tensor, ...]


class Case(NamedTuple):
    function: Callable[..., Any]
    args: tuple[torch.Tensor, ...]
    backward: bool = False  # a step is then the forward and the gradients of the first result
    tolerance: float = 1e-4
    rewind: Callable[[], None] = lambda: None  # undoes what calls have changed, such as a cache's position
    weight_bytes: int = 0  # what a call must read beside its arguments, where that is what bounds it
    is_plain: bool = False  # it branches or loops on tensors in plain Python, where Dynamo alone breaks the graph

    @property
    def converted(self) -> Callable[..., Any]:
        """Gives the function that we compile. The peers get the same source, unconverted."""
        return npu_inductor.autograph(self.function) if self.is_plain else self.function


Maker = Callable[..., Case]


class Workload(NamedTuple):
    family: str
    name: str
    size: tuple[int, ...]
    make: Maker
    dynamic: bool = False

    @property
    def label(self) -> str:
        return f"{self.name} {'x'.join(map(str, self.size))}{' dynamic' * self.dynamic}"

    def case(self, device: str = "cpu") -> Case:
        torch.manual_seed(0)
        with torch.device(device):
            return self.make(*self.size)


WORKLOADS: list[Workload] = []


def workload(
    family: str, *sizes: tuple[int, ...], dynamic: tuple[int, ...] | None = None, into: list[Workload] = WORKLOADS
) -> Callable[[Maker], Maker]:
    def register(make: Maker) -> Maker:
        into.extend(Workload(family, make.__name__, size, make) for size in sizes)
        into.extend([Workload(family, make.__name__, dynamic, make, dynamic=True)] if dynamic else [])
        return make

    return register


@workload("fusion", (64, 768), (1021, 1003), (2048, 3072), dynamic=(509, 768))
def bias_gelu_residual(rows: int, columns: int) -> Case:
    return Case(
        lambda x, bias, skip: F.gelu(x + bias) + skip, (randn(rows, columns), randn(columns), randn(rows, columns))
    )


@workload("fusion", (32, 1000), (1021, 1003), (4096, 1536))
def where_add_chain(rows: int, columns: int) -> Case:
    def chain(x: torch.Tensor, y: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        x = torch.where(mask, x + y, x - 1.5)
        x = torch.where(x > 0, torch.add(x, y, alpha=0.5), y)
        return torch.where(y < x, x + 2, x * y) + 1

    return Case(chain, (randn(rows, columns), randn(rows, columns), torch.rand(rows, columns) > 0.5))


@workload("fusion", (128, 384), (1021, 1003), (8192, 768), dynamic=(509, 768))
def add_layer_norm(rows: int, columns: int) -> Case:
    def norm(x: torch.Tensor, skip: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return F.layer_norm(x + skip, weight.shape, weight, bias)

    return Case(norm, (randn(rows, columns), randn(rows, columns), randn(columns), randn(columns)))


@workload("fusion", (1, 12, 64), (4, 12, 197), (2, 12, 512), dynamic=(2, 12, 131))
def masked_softmax(batch: int, heads: int, length: int) -> Case:
    def softmax(scores: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        return (scores * 0.125).masked_fill(hidden, -torch.inf).softmax(-1)

    return Case(softmax, (randn(batch, heads, length, length), torch.rand(batch, 1, 1, length) > 0.8))


@workload("fusion", (16, 2048), (509, 1003), (2048, 4096))
def rms_norm_swiglu_bf16(rows: int, columns: int) -> Case:
    def gated(x: torch.Tensor, weight: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        wide = x.float()
        normed = weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
        return F.silu(normed) * up

    args = (randn(rows, columns), randn(columns), randn(rows, columns))
    return Case(gated, tuple(t.bfloat16() for t in args), tolerance=3e-2)


@workload("fusion", (256, 256), (1021, 1003), (8192, 1024))
def column_statistics(rows: int, columns: int) -> Case:
    return Case(lambda x: (x.mean(0), x.var(0), x.amax(0)), (randn(rows, columns),))


@workload("fusion", (192, 192), (1021, 1003), (2048, 2048))
def transpose_add(rows: int, columns: int) -> Case:
    return Case(lambda x, y: x + y.t(), (randn(rows, columns), randn(columns, rows)))


@workload("fusion", (64, 1000), (509, 5003), (128, 50257))
def cross_entropy(rows: int, classes: int) -> Case:
    args = (randn(rows, classes, requires_grad=True), torch.randint(classes, (rows,)))
    return Case(lambda logits, labels: F.cross_entropy(logits, labels), args, backward=True)


def branch(predicate: Tensor, then: Callable[..., _T], otherwise: Callable[..., _T], *operands: Tensor) -> _T:
    """Branches by `torch.cond`, or in eager by Python's own `if`, which is far faster there."""
    if torch.compiler.is_compiling():
        return torch.cond(predicate, then, otherwise, operands)
    return then(*operands) if predicate else otherwise(*operands)


def repeat(test: Callable[..., Tensor], body: Callable[..., _State], *state: Tensor) -> _State:
    if torch.compiler.is_compiling():
        return torch.while_loop(test, body, state)
    while test(*state):
        state = body(*state)
    return state


@workload("control", (8, 64), (61, 1003))
def small_cond(rows: int, columns: int) -> Case:
    def choose(x: torch.Tensor) -> torch.Tensor:
        return branch(x.sum() > 0, lambda t: t.sin() * 2 + 1, lambda t: t.cos() - t, x) * 0.5

    return Case(choose, (randn(rows, columns),))


@workload("control", (8, 64), (61, 1003), (512, 1024), dynamic=(33, 257))
def twelve_conds(rows: int, columns: int) -> Case:
    def chain(x: torch.Tensor) -> torch.Tensor:
        for _ in range(12):
            x = branch(x.mean() > 0, lambda t: t * 0.9 - 0.3, lambda t: t.tanh() + 0.2, x)
        return x

    return Case(chain, (randn(rows, columns) + 0.5,))


class EarlyExit(nn.Module):
    def __init__(self, width: int, depth: int = 4) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth))
        self.heads = nn.ModuleList(nn.Linear(width, 10) for _ in range(depth))

    def forward(self, x: torch.Tensor, stage: int = 0) -> torch.Tensor:
        x = x + self.blocks[stage](x)
        scores = self.heads[stage](x).softmax(-1)
        if stage == len(self.blocks) - 1:
            return scores
        sure = scores.amax(-1).mean() > 0.6 - 0.2 * stage
        return branch(sure, lambda x, scores: scores.clone(), lambda x, scores: self.forward(x, stage + 1), x, scores)


@workload("control", (1, 128), (16, 256))
def early_exit_mlp(batch: int, width: int) -> Case:
    return Case(EarlyExit(width).eval(), (randn(batch, width),))


@workload("control", (32,), (251,))
def jacobi_solver(size: int) -> Case:
    def solve(matrix: torch.Tensor, goal: torch.Tensor) -> torch.Tensor:
        def improve(count: torch.Tensor, x: torch.Tensor, error: torch.Tensor) -> tuple[torch.Tensor, ...]:
            residual = goal - matrix @ x
            return count + 1, x + 0.5 * residual / matrix.diagonal(), residual.abs().max()

        start = (goal.new_zeros((), dtype=torch.int64), torch.zeros_like(goal), goal.new_ones(()))
        return repeat(lambda count, x, error: (count < 100) & (error > 1e-4), improve, *start)[1]

    return Case(solve, (randn(size, size) / size + 2 * torch.eye(size), randn(size)))


@workload("control", (4, 64))
def plain_classifier(batch: int, width: int) -> Case:
    model = early_exit.EarlyExit(width).eval()
    return Case(model, (early_exit.example_inputs(model, batch)["hard"],), is_plain=True)


@workload("control", (2, 16, 64))
def plain_layer_skipping(batch: int, length: int, width: int) -> Case:
    return Case(layer_skipping.transformer(width, heads=2, layers=6), (randn(batch, length, width),), is_plain=True)


@workload("control", (64,), (256,))
def plain_conjugate_gradient(size: int) -> Case:
    solve = inspect.unwrap(conjugate_gradient.solve)
    problem = conjugate_gradient.problem(size, 0.5, str(torch.get_default_device()))
    return Case(lambda a, b: solve(a, b)[0], problem, is_plain=True)


@workload("control", (2, 32))
def plain_generation(layers: int, tokens: int) -> Case:
    from examples import generation_loop  # it imports transformers

    generator = generation_loop.Generator(generation_loop.tiny_llama(layers), stop=-1)  # it samples every token
    return Case(generator, (torch.randint(3, 32, (1, 4)), torch.rand(tokens)), is_plain=True)


def _messages(reduce: str, nodes: int, edges: int, width: int) -> Case:
    def propagate(x: torch.Tensor, source: torch.Tensor, target: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        messages = x[source] * weight[:, None]
        rows = target[:, None].expand_as(messages)
        return torch.zeros_like(x).scatter_reduce(0, rows, messages, reduce, include_self=reduce == "sum")

    return Case(
        propagate, (randn(nodes, width), *(torch.randint(nodes, (edges,)) for _ in range(2)), torch.rand(edges))
    )


@workload("scatter", (1000, 8000, 32), (10007, 100003, 67), (50000, 200000, 128), dynamic=(5003, 40009, 64))
def message_sum(*size: int) -> Case:
    return _messages("sum", *size)


@workload("scatter", (1000, 8000, 32), (10007, 100003, 67))
def message_amax(*size: int) -> Case:
    return _messages("amax", *size)


@workload("scatter", (100, 5000, 32), (1009, 100003, 67))
def segment_mean(segments: int, rows: int, width: int) -> Case:
    def pool(x: torch.Tensor, segment: torch.Tensor) -> torch.Tensor:
        return x.new_zeros(segments, width).scatter_reduce(
            0, segment[:, None].expand_as(x), x, "mean", include_self=False
        )

    return Case(pool, (randn(rows, width), torch.randint(segments, (rows,)).sort().values))


def _images(shape: tuple[int, ...], channels_last: bool) -> torch.Tensor:
    return randn(shape).contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)


def _depthwise(channels_last: bool, *size: int) -> Case:
    *shape, window, stride = size
    layer = nn.Conv2d(shape[1], shape[1], window, stride, window // 2, groups=shape[1])
    return Case(layer.eval(), (_images(tuple(shape), channels_last),))


def _on_images(function: Callable[[Tensor], Tensor], channels_last: bool, *shape: int) -> Case:
    return Case(function, (_images(shape, channels_last),))


_IMAGES = (4, 3, 256, 256), (2, 64, 61, 67)
# Ops that have nothing to fuse with, against eager's own kernel for each.
_IMAGE_OPS: dict[str, tuple[Maker, tuple[tuple[int, ...], ...]]] = {
    "depthwise": (_depthwise, ((4, 144, 56, 56, 3, 2), (8, 576, 14, 14, 3, 1), (2, 96, 56, 56, 7, 1))),
    "reflection_pad": (functools.partial(_on_images, lambda x: F.pad(x, (3, 3, 3, 3), "reflect")), _IMAGES),
    "nearest": (functools.partial(_on_images, lambda x: F.interpolate(x, scale_factor=2)), _IMAGES),
    "bilinear": (functools.partial(_on_images, lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")), _IMAGES),
}
for _name, (_make, _sizes) in _IMAGE_OPS.items():
    for _suffix in ("", "_channels_last"):
        _maker = functools.partial(_make, bool(_suffix))
        WORKLOADS.extend(Workload("single", _name + _suffix, size, _maker) for size in _sizes)


@workload("single", (400003, 3), (200000, 8), (50000, 40))
def column_sum(rows: int, columns: int) -> Case:
    return Case(lambda x: x.sum(0), (randn(rows, columns),), tolerance=1e-3)


def _pretrained(name: str, batch: int, length: int) -> Case:
    return Case(models.load(name), models.inputs(name, batch, length), tolerance=1e-3)


for _name, _model in models.MODELS.items():
    WORKLOADS.extend(Workload("models", _name, size, functools.partial(_pretrained, _name)) for size in _model.sizes)


class Decoder(nn.Module):
    """Decodes one more token, given the keys and values of those before."""

    def __init__(self) -> None:
        super().__init__()
        import transformers

        self.model, self.cache_type = models.pretrained("distilgpt2"), transformers.DynamicCache

    def forward(self, token: torch.Tensor, *past: torch.Tensor) -> torch.Tensor:
        cache = self.cache_type()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2])):
            cache.update(keys, values, layer)
        return self.model(input_ids=token, past_key_values=cache).logits


@workload("models", (1, 64))
def distilgpt2_decode(batch: int, past: int) -> Case:
    cached = [randn(batch, 12, past, 64) for _ in range(12)]
    return Case(Decoder().eval(), (torch.randint(1000, (batch, 1)), *cached), tolerance=1e-3)


class Learner(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(2000, width), nn.Linear(width, 2000)
        settings = {"dropout": 0.0, "activation": "gelu", "batch_first": True}
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(width, 4, 4 * width, **settings) for _ in range(2)))

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.head(self.layers(self.embedding(tokens))).flatten(0, 1), labels.flatten())


@workload("models", (8, 128, 256))
def transformer_training(batch: int, length: int, width: int) -> Case:
    return Case(
        Learner(width), tuple(torch.randint(2000, (batch, length)) for _ in range(2)), backward=True, tolerance=1e-3
    )
