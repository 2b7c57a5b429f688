"""Exported programs against eager, and what they say to wrong arguments."""

import collections
import copy
import dataclasses
import io
import linecache
import re

import pytest
import torch
from support.harness import assert_same
from torch import nn
from torch.export import Dim
from torch.nn import functional

import npu_inductor
from npu_inductor.errors import ArgumentError, ExportError, FallbackError, OptionError
from npu_inductor.runtime.artifact import archive

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Batch:
    values: torch.Tensor
    weights: torch.Tensor | None = None


torch.export.register_dataclass(Batch, serialized_type_name="test_export.Batch")


@torch.library.custom_op("export_test::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_fake(torch.empty_like)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("twin", self.total)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64), persistent=False)
        self.scale = torch.arange(8.0)[::2]

    def forward(self, x):
        self.total.add_(x.sum(0))
        self.calls += 1
        return x * self.scale + self.twin * self.calls


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Embedding(1000, 16), nn.Embedding(1000, 16)
        self.second.weight = self.first.weight

    def forward(self, ids):
        return self.first(ids) * self.second(999 - ids)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.norm = nn.Linear(16, 48), nn.LayerNorm(16)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return self.norm(
            x + functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )


def control_flow(x, limit):
    x = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 2, (x,))
    start = (torch.zeros((), dtype=torch.int64), x)
    return torch.while_loop(lambda i, x: i < limit, lambda i, x: (i + 1, x * 0.5 + 1), start)


def nested(pair, batch, scale=2.0, *, extra, mode="sum"):
    total = (pair.low + pair.high) * scale + extra["bias"][0] + batch.values
    return {"pair": Pair(total, extra["bias"][1]), "batch": Batch(-total), "rest": [None, 3, mode], "top": total.max(0)}


def updates(x, y):
    x.mul_(y)
    return x + 1


def sized(x, y, z, count):
    return x.sum(0) + x.mean(0), x.softmax(0).t().reshape(-1), y[1:] + count, z.reshape(2, -1) * 2, x.shape[0] * count


def r(*shape):
    return torch.randn(shape)


BATCH = Dim("batch", max=64)
SIZES = ({0: BATCH}, {0: 2 * Dim("half", min=2, max=10) - 1}, {0: Dim.AUTO(min=4)}, Dim.DYNAMIC)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")

    def export_and_load(model, args, **settings):
        return npu_inductor.load(npu_inductor.export(model, args, folder / "model.npuz", **settings), "cpu")

    export_and_load.path = folder / "model.npuz"
    return export_and_load


def agree(run, model, *calls, **tolerance):
    for args in calls:
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        with torch.no_grad():
            wanted = model(*theirs)
        assert_same((run(*ours), ours), (wanted, theirs), **tolerance)


@pytest.mark.parametrize("target", ["host", "ascend"])
def test_branches_and_loops(exported, target):
    calls = [(sign * r(rows, 4).abs(), torch.tensor(trips)) for sign, rows, trips in [(1, 3, 2), (-1, 5, 0), (1, 1, 4)]]
    run = exported(control_flow, calls[0], dynamic_shapes=({0: BATCH}, None), options={"target": target})
    agree(run, control_flow, *calls)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["host", "ascend"])
def test_attention_with_dynamic_sizes(exported, target):
    model = Block().eval()
    shapes = {"x": {0: BATCH, 1: Dim("length", min=1, max=128)}}
    run = exported(model, (r(2, 5, 16),), dynamic_shapes=shapes, options={"target": target})
    agree(run, model, (r(2, 5, 16),), (r(1, 1, 16),), (r(3, 37, 16),), (r(0, 4, 16),), rtol=1e-4, atol=1e-5)
    assert not [step for step in run.plan.steps if "for_cpu" in getattr(step, "op", "")]


@pytest.mark.parametrize("form", ["module", "program", "decomposed", "saved"])
def test_buffers_are_updated_from_call_to_call(exported, form):
    model, args = Stateful(), (r(3, 4),)
    given = model if form == "module" else torch.export.export(model, args)
    if form == "decomposed":
        del model.twin
        model.twin = torch.ones(4)
        given = torch.export.export(model, args).run_decompositions()
    if form == "saved":
        model.scale = model.scale.contiguous()
        torch.export.save(torch.export.export(model, args), file := io.BytesIO())
        given = torch.export.load(io.BytesIO(file.getvalue()))
    run = exported(given, args)
    assert model.calls == 0
    agree(run, model, (r(3, 4),), (r(3, 4),), (r(3, 4),))
    assert run.state["calls"] == 3
    assert npu_inductor.load(exported.path).state["calls"] == 0
    assert_same(run(x=args[0]), model(args[0]))


def test_a_branch_does_not_narrow_the_range(exported):
    def model(x, weight):
        guess = torch.nn.functional.linear(x, weight)
        same = torch.cond(x.sum() > 0, lambda: guess.clone(), lambda: x.cos())
        return same, torch.cond(x.sum() > 0, lambda: guess.clone(), lambda: torch.cat([x, x]))

    run = exported(model, (r(3, 4), r(4, 4)), dynamic_shapes=({0: BATCH}, None), options={"target": "ascend"})
    agree(run, model, *((sign * r(rows, 4).abs(), r(4, 4)) for sign in (1, -1) for rows in (0, 1, 5)))


def test_what_a_function_closes_over(exported):
    module, steps = Stateful(), torch.zeros(())

    def model(x):
        return module(x) + steps.add_(1)

    run = exported(model, (r(3, 4),))
    assert module.calls == steps == 0
    agree(run, model, (r(3, 4),), (r(3, 4),))


def test_a_recurrent_layer(exported):
    model = nn.LSTM(4, 4).eval()
    agree(exported(model, (r(3, 2, 4),)), model, (r(3, 2, 4),))


def test_tied_weights_are_stored_once(exported):
    model, ids = Tied(), torch.tensor([[1, 999, 4]])
    run = exported(model, ids)
    agree(run, model, (ids,))
    assert archive.read(exported.path).members[archive.WEIGHTS] < 1.1 * model.first.weight.nbytes
    with pytest.raises(IndexError):
        run(ids + 1)


@pytest.fixture(scope="module")
def nested_run(exported):
    x = r(3, 4)  # the same tensor twice, which later calls do not repeat
    return exported(nested, (Pair(x, x), Batch(r(3, 4))), kwargs={"extra": {"bias": [r(4), r(2)]}})


def nested_arguments(**changes):
    return {"pair": Pair(r(3, 4), r(3, 4)), "batch": Batch(r(3, 4)), "extra": {"bias": [r(4), r(2)]}, **changes}


def test_nests_and_keywords(nested_run):
    given = nested_arguments()
    wanted = nested(**given)
    for got in (nested_run(**given), nested_run(given["pair"], given["batch"], 2.0, mode="sum", extra=given["extra"])):
        torch.testing.assert_close(got["top"].indices, wanted["top"].indices)
        torch.testing.assert_close(got["pair"].low, wanted["pair"].low)
        torch.testing.assert_close(got["batch"].values, wanted["batch"].values)
        assert got["pair"].high is given["extra"]["bias"][1] and got["rest"] == [None, 3, "sum"]


@pytest.mark.parametrize(
    "strided",
    [
        lambda: r(4, 3).t(),
        lambda: r(7, 9)[1::2, 1::2],
        lambda: r(4).expand(3, 4),
        lambda: r(5, 4)[2:],
        lambda: nn.Parameter(r(3, 4)),
        lambda: torch.randn(3, 4, dtype=torch.complex64).conj().imag,
    ],
)
def test_strided_inputs(nested_run, strided):
    given = nested_arguments(batch=Batch(strided()))
    torch.testing.assert_close(nested_run(**given)["pair"].low, nested(**given)["pair"].low)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batch": Batch(r(3, 4).double())}, "batch.values has dtype torch.float64, but must have dtype torch.float32"),
        ({"batch": Batch(r(3, 4).to("meta"))}, "batch.values has device meta"),
        ({"batch": Batch(r(3, 4).to_sparse())}, "batch.values must be a plain, dense tensor"),
        ({"batch": Batch(r(3, 4), r(3))}, "batch.weights must be None"),
        ({"batch": r(3, 4)}, "batch is a Tensor, but must be a Batch"),
        ({"pair": (r(3, 4), r(12))}, "pair.high has rank 1"),
        ({"pair": (r(3, 4),)}, "pair has 1 items"),
        ({"extra": {"bias": [r(5), r(2)]}}, "extra['bias'][0].shape[0] is 5, but that size must be 4"),
        ({"extra": {"bias": [1.0, r(2)]}}, "extra['bias'][0] is a float, but must be a tensor"),
        ({"extra": {"bais": []}}, "extra has the keys ['bais']"),
        ({"scale": 3.0}, "scale is 3.0, but the program was exported for 2.0"),
        ({"other": 1}, "other was not exported"),
    ],
)
def test_wrong_arguments_are_named(nested_run, changes, message):
    with pytest.raises(ArgumentError, match=re.escape(message)):
        nested_run(**nested_arguments(**changes))


def test_missing_and_surplus_arguments(nested_run):
    for args, kwargs, message in [
        ((), {}, "pair is missing"),
        ((1,) * 4, {}, "4 positional"),
        ((1,), {"pair": 1}, "twice"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            nested_run(*args, **kwargs)


@pytest.fixture(scope="module")
def sized_run(exported):
    return exported(sized, (r(3, 4), r(7), r(6), 4), dynamic_shapes=SIZES)


def test_every_declared_size(sized_run):
    calls = [(r(rows, 4), r(odd), r(even), rows + 1) for rows, odd, even in [(0, 3, 4), (1, 19, 8), (64, 5, 70)]]
    agree(sized_run, sized, *calls)


@pytest.mark.parametrize(
    ("sizes", "count", "message"),
    [
        ((65, 7, 6), 1, "x.shape[0] is 65, but was exported for the range from 0 to 64"),
        ((3, 8, 6), 1, "y.shape[0] is 8, but was exported for the range from 3 to 19 in steps of 2"),
        ((3, 7, 7), 1, "((z.shape[0] % 2) == 0), but z.shape[0] is 7"),
        ((3, 7, 6), 1.5, "count is a float"),
    ],
)
def test_sizes_out_of_range(sized_run, sizes, count, message):
    with pytest.raises(ArgumentError, match=re.escape(message)):
        sized_run(r(sizes[0], 4), r(sizes[1]), r(sizes[2]), count)


def test_arguments_updated_in_place(exported):
    example = (r(6, 8)[::2, ::2], r(4).expand(3, 4))  # its strides are no part of the program
    run = exported(updates, example, dynamic_shapes=({0: Dim("rows", min=2)},) * 2)
    agree(run, updates, (r(3, 4), r(3, 4)), (r(4, 5).t(), r(5, 4)))
    x = r(3, 4)
    run(x, r(3, 4))
    assert x._version > 0
    for args, message in [
        ((x, x), "x is updated in place, but overlaps y"),
        ((r(4).expand(3, 4), x), "expanded"),
        ((x, r(2, 4)), "y.shape[0] is 2, but that size must be x.shape[0], which is 3"),
        ((r(1, 4), r(1, 4)), "at least 2"),
    ]:
        with pytest.raises(ArgumentError, match=re.escape(message)):
            run(*args)


def test_eager_ops_and_sizes_that_depend_on_data(exported):
    def model(x):
        return triple(x[x > 0]).sort().values + torch.tensor([1.0])

    with npu_inductor.record() as report:
        run = exported(model, (r(9),))
    agree(run, model, (r(9),), (-r(9).abs(),))
    assert "export_test.triple.default" in [fallback.op for fallback in report.fallbacks]
    with pytest.raises(FallbackError):
        exported(model, (r(9),), options={"fallback": "error"})


def test_a_convolution_keeps_the_examples_layout(exported):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()).eval()
    x = r(2, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    run = exported(torch.compile(model, backend="npu_inductor"), (x,), dynamic_shapes=({0: BATCH},))
    agree(run, model, (x,), (r(1, 3, 8, 8),), (r(0, 3, 8, 8),), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "args", "settings", "error", "message"),
    [
        (3, (), {}, ExportError, "not a int"),
        (torch.sin, 3, {}, ExportError, "args must be a tuple"),
        (lambda x: x if x.sum() > 0 else -x, (r(2),), {}, ExportError, "could not trace"),
        (lambda x: x.t_() + 1, (r(2, 3),), {}, ExportError, "shape or strides"),
        (nn.Linear(2, 2, device="meta"), (r(2).to("meta"),), {}, ExportError, "weight is no plain tensor"),
        (torch.sin, (r(2),), {"options": {"traget": "host"}}, OptionError, "'target'"),
    ],
)
def test_what_cannot_be_exported(tmp_path, model, args, settings, error, message):
    (path := tmp_path / "model.npuz").write_bytes(b"before")
    with pytest.raises(error, match=message):
        npu_inductor.export(model, args, path, **settings)
    assert path.read_bytes() == b"before" and list(tmp_path.iterdir()) == [path]


class Owner:
    def method(self, x, scale=2, *, shift=1):
        return torch.linalg.det(x * scale + shift)


@pytest.mark.parametrize("function", [lambda x: torch.linalg.det(x), Owner().method])
def test_an_exported_function_is_reported_at_the_users_line(function, tmp_path):
    with npu_inductor.record() as report:
        npu_inductor.export(function, (torch.eye(3),), tmp_path / "f.npuz")
    (fallback,) = report.fallbacks
    file, line = fallback.location.rsplit(":", 1)
    assert file == __file__ and "linalg.det" in linecache.getline(file, int(line))


def test_eager_random_numbers(tmp_path):
    def noisy(x):
        return x + torch.rand_like(x)

    x, results = torch.ones(3, 4), []
    run = npu_inductor.load(npu_inductor.export(noisy, (x,), tmp_path / "a.npuz", options={"random": "eager"}))
    for function in (run, noisy):
        torch.manual_seed(3)
        results.append(function(x))
    torch.testing.assert_close(*results)
